"""Compares an update's new rows with the training rows, column by column."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.log import Result
from esmm.data.parsing.columns import Batch, Names
from esmm.errors import DataError
from esmm.features.drift.checks import LEAST_ROWS, Origin
from esmm.features.drift.numbers import Change
from esmm.features.drift.sample import FileSample, Sample, unseen_shares
from esmm.features.encoded import Encoded
from esmm.features.encoder import Field
from esmm.features.joined_batches import encode_joined
from esmm.impressions.joined import Impressions
from esmm.model.model import Model
from esmm.runtime import progress

SAMPLE_ROWS = 20_000  # since most of the rows may have been learned before


class SampledImpressions(Impressions):
    """Impressions that are sampled as `old` encodes them, which saves another pass."""

    def __init__(self, impressions: Impressions, old: Model) -> None:
        super().__init__(impressions.log, impressions.sides, impressions.roles, reported=True)
        self.without_lists = replace(old.encoder, fields=old.encoder.singles)
        self.sample = FileSample(SAMPLE_ROWS)

    def map(
        self, label: str, work: Callable[[Batch], Result], also: Sequence[str] = ()
    ) -> Iterator[Result]:
        def with_sample(batch: Batch) -> tuple[Result, Sample, int]:
            return work(batch), self._sample_of(batch), len(batch)

        for result, piece, rows in super().map(label, with_sample, also):
            self.sample.add(piece, rows)
            yield result

    def of_new_rows(self, features: Encoded, is_new: NDArray[np.bool_]) -> Sample:
        """Return the sample's new rows. `features` has all the rows, and supplies the lists."""
        sample = self.sample.finish()
        sample = sample[is_new[sample[:, -1].astype(np.int64)]]
        rows, singles = sample[:, -1].astype(np.int64), len(self.without_lists.fields)
        lists = [unseen_shares(table, rows) for table in features.lists]
        return np.hstack([sample[:, :singles], *lists, sample[:, singles:-1]])

    def _sample_of(self, batch: Batch) -> Sample:
        """Sample a batch, and add each row's number as the last column."""
        rows = self.sample.rows_to_take(batch.start, len(batch))
        columns = {
            role.name: replace(batch[role.name], original=batch[role.name].original.take(rows))
            for role in self.without_lists.roles
        }
        few = Batch(columns, 0, len(rows), tuple(link[rows] for link in batch.links))
        piece = encode_joined(self.without_lists, few, self.sides, {}, np.arange(len(rows))).sample
        return np.column_stack([piece, batch.start + rows])


def check_columns(
    old: Model, sample: Sample, ids: Mapping[str, pa.Array], trusted: Names, log_name: str
) -> None:
    """Stop where a column has changed badly. `ids` has each column's ids in the new log."""
    if not len(sample):
        return
    changes = old.drift_check.changes(sample, Origin(is_log=len(sample) >= LEAST_ROWS))
    # New ids are what an update is for, unless they are another column's.
    unseen = [name for name, change in changes.items() if change.kind == "unseen"]
    changes = {name: change for name, change in changes.items() if name not in unseen}
    known = {field.role.name: field for field in old.encoder.fields}
    for pair in combinations([name for name in unseen if name in ids], 2):
        if all(_mostly_in(ids[one], known[other]) for one, other in (pair, pair[::-1])):
            for one, other in (pair, pair[::-1]):
                changes[one] = Change("swapped", f"Column {one!r} holds the values of {other!r}.")
    stops = [
        n for n, change in changes.items() if change.is_severe and not trusted.find_enclosing(n)
    ]
    if stops:
        causes = "\n".join(f"  {changes[name].message}" for name in stops)
        flags = " ".join(f"--trust {name}" for name in stops)
        raise DataError(
            f"The new rows of {log_name} differ from those that the model was trained on:\n"
            f"{causes}\nCorrect the log, and keep the old model meanwhile. If the change is real, "
            f"train without --init, or update anyway with {flags}."
        )
    for change in changes.values():
        progress.warn(change.message)


def medians(old: Model, sample: Sample) -> dict[str, float]:
    """Return the median of each numeric input that has values."""
    labels = [label for block in old.encoder.numeric_blocks for label in block.labels]
    present = (column[np.isfinite(column)] for column in sample[:, len(old.encoder.fields) :].T)
    inputs = zip(labels, present, strict=False)
    return {label: float(np.median(values)) for label, values in inputs if len(values)}


def _mostly_in(ids: pa.Array, field: Field) -> bool:
    return bool(2 * np.count_nonzero(field.index.codes(ids)) > len(ids))

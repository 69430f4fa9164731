"""A labelled log, encoded once to disk."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.columns import Batch
from esmm.dataset.delays import Delays, delays_of, maturity
from esmm.features.encoded import FOLDS, Encoded, Ragged, Rows, chunks
from esmm.features.encoder import Encoder, TableKey
from esmm.features.store import ArrayFiles, RaggedFile, written
from esmm.goals import Goal, depends_on_delay
from esmm.impressions.funnel import Funnel, Labels
from esmm.impressions.joined import Impressions
from esmm.impressions.labels import Labeller
from esmm.runtime.files import Scratch

NO_FOLD = FOLDS  # of rows that are not learned from, and so may see what every fold taught


@dataclass(frozen=True)
class Dataset:
    features: Encoded
    labels: Labels
    funnel: Funnel
    maturity: NDArray[np.float32]  # the chance that a row's conversion would have been seen by now
    folds: NDArray[np.uint8]
    # Where the folds are periods that can show a trend: the middle of each, then 1 for the end.
    periods: NDArray[np.float32] | None = None
    # In an update: clicks learned before, which only bring news of their conversion. The funnel
    # doesn't count them.
    revisited: NDArray[np.bool_] | None = None
    delays: Delays | None = None
    group: str | None = None  # the column that kept rows in one fold

    def __len__(self) -> int:
        return self.features.rows

    @property
    def goals(self) -> tuple[Goal, ...]:
        return self.funnel.goals

    @cached_property
    def has_pending_conversions(self) -> bool:
        return bool(self.maturity.min(initial=1) < 1)

    def first_seen(self, rows: Rows) -> Rows:
        return rows if self.revisited is None else rows[~self.revisited[rows]]

    def eligible(self, goal: int, rows: Rows) -> Rows:
        """Those of `rows` that are trials of a goal, because its parent is positive in them.

        A row that an update revisits is a new trial only of the delayed goal and its descendants.
        """
        if not depends_on_delay(self.goals, goal):
            rows = self.first_seen(rows)
        parent = self.goals[goal].parent
        return rows if parent is None else rows[self.labels.positive[:, parent][rows]]


def encode_dataset(
    encoder: Encoder, impressions: Impressions, labeller: Labeller, scratch: Scratch
) -> Dataset:
    shared = encoder.encode_shared(impressions.sides, scratch)
    files = _Files(len(encoder.list_tables), scratch)
    also = [*labeller.columns, *filter(impressions.log.names.find, encoder.optional_columns)]
    stand_ins = {key: own.take(np.empty(0, np.int64))[0] for key, own in shared.items()}

    def completed(key: TableKey, lists: Ragged) -> Ragged:
        return shared[key]._replace(owners=lists.owners) if key in shared else lists

    def encoded(batch: Batch) -> tuple[Encoded, Labels]:
        # Shared lists are large, and every worker has them.
        return encoder.encode(batch, stand_ins), labeller.read(batch)

    for features, labels in impressions.map("Encoding", encoded, also):
        files.append(
            features._replace(lists=list(map(completed, encoder.list_tables, features.lists))),
            labels,
        )
    labeller.finish()
    features, labels = files.finish()
    labeller.report(labels)
    no_folds = np.broadcast_to(np.uint8(NO_FOLD), features.rows)
    delays = delays_of(labels, labeller)
    row_maturity = maturity(labels, delays, labeller.end, scratch)
    return Dataset(features, labels, labeller.funnel, row_maturity, no_folds, delays=delays)


def subset(
    dataset: Dataset,
    pieces: Iterable[Rows],
    scratch: Scratch,
    revisited: NDArray[np.bool_] | None = None,
) -> Dataset:
    """A copy of some rows."""
    files, funnel = _Files(len(dataset.features.lists), scratch), Funnel(dataset.goals)
    more = ArrayFiles(scratch, 2)
    for rows in pieces:
        done, labels = more.lengths[0], Labels._make(array[rows] for array in dataset.labels)
        counted = slice(None) if revisited is None else ~revisited[done : done + len(rows)]
        funnel.add(Labels._make(array[counted] for array in labels))
        files.append(dataset.features.take(rows), labels)
        more.append([dataset.maturity[rows], dataset.folds[rows]])
    (features, labels), (row_maturity, folds) = files.finish(), more.finish()
    return Dataset(features, labels, funnel, row_maturity, folds, dataset.periods, revisited)


def without_columns(
    dataset: Dataset, of_codes: Collection[int], of_numbers: Collection[int], scratch: Scratch
) -> Dataset:
    def without(array: NDArray[Any], columns: Collection[int]) -> NDArray[Any]:
        pieces = (np.delete(array[at], list(columns), axis=1) for at in chunks(len(array)))
        return written(pieces, scratch) if columns else array

    own = dataset.features
    codes, numbers = without(own.codes, of_codes), without(own.numbers, of_numbers)
    return replace(dataset, features=own._replace(codes=codes, numbers=numbers))


class _Files:
    def __init__(self, list_tables: int, scratch: Scratch) -> None:
        self.lists = [RaggedFile(scratch) for _ in range(list_tables)]
        self.arrays = ArrayFiles(scratch, 3 + len(Labels._fields))

    def append(self, encoded: Encoded, labels: Labels) -> None:
        self.arrays.append([*encoded[:3], *labels])
        for file, lists in zip(self.lists, encoded.lists, strict=True):
            file.append(lists)

    def finish(self) -> tuple[Encoded, Labels]:
        codes, numbers, slots, *labels = self.arrays.finish()
        return Encoded(codes, numbers, slots, [file.finish() for file in self.lists]), Labels(
            *labels
        )

"""An encoder with its statistics and weights: all that scoring needs. It imports no PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.columns import Batch, Names
from esmm.data.records.nested import may_be_field
from esmm.features.drift.checks import DriftCheck
from esmm.features.drift.sample import Sample, sample_of, spread_over
from esmm.features.drift.watch import LOG_ROWS, DriftWatch
from esmm.features.encoded import Encoded, Ragged, Rows, chunks
from esmm.features.encoder import UNKNOWN, Encoder, TableKey
from esmm.features.given_lists import GivenLists, carried_lists, read_others, with_given_lists
from esmm.impressions.joined import joined
from esmm.impressions.side_tables import SideTable, StoredSideTable
from esmm.kinds.roles import Role
from esmm.model.record import Record
from esmm.runtime.files import Scratch
from esmm.runtime.threads import for_each
from esmm.settings import Settings
from esmm.stages.statistics import TargetStatistics

SCORES = "pctr", "pcvr", "pctcvr"
SCORING_ROWS = 1024
# Those that score with the paper's network.
PLAIN_METHODS = "esmm-plus", "esmm", "likelihood", "escm2-ips", "escm2-dr"

Floats = NDArray[np.float32]


class ModelInputs(NamedTuple):
    """What a network is given for some rows."""

    codes: NDArray[np.int32]  # [rows, fields with one id], each id's row among its embeddings
    lists: list[Ragged]
    numbers: Floats  # [rows, width]
    additive: Floats  # [2, rows], the additive model's logits
    slots: NDArray[np.uint8]


class Model:
    def __init__(
        self,
        settings: Settings,
        encoder: Encoder,
        sides: Sequence[StoredSideTable],
        target_statistics: TargetStatistics | None,
    ) -> None:
        self.settings, self.encoder, self.sides, self.target_statistics = (
            settings,
            encoder,
            sides,
            target_statistics,
        )
        self.usual_settings = settings.for_other_rows({})  # of a call that gives none
        self.weights: dict[str, Floats] = {}  # under PyTorch's names for them, once trained
        self.record = Record()
        # For updates: each id's updates since it was last seen, and what its rates are made from.
        self.idle = [np.zeros(field.size, np.uint16) for field in encoder.fields]
        self.sums = np.empty((0, 2, 3), np.float32)
        self.told_of_first_slot = False

        # A number that had no gaps in training has no flag, whose weights would never be trained.
        self.gapped = np.flatnonzero([scale.has_gaps for scale in encoder.scales])
        self.width = (
            len(encoder.scales)
            + len(self.gapped)
            + (target_statistics.width if target_statistics else 0)
        )
        # A mean forgets how long or heavy its list was, so that goes in as a number.
        self.mean = settings.pooling == "mean"
        self.list_totals = (len(encoder.fields) - len(encoder.singles)) * self.mean

    @property
    def embedding_rows(self) -> list[NDArray[np.int32]]:
        """For each field, each code's row among its embeddings."""
        rows = self.target_statistics.embedding_rows() if self.target_statistics else []
        return rows + [np.arange(f.size, dtype=np.int32) for f in self.encoder.fields[len(rows) :]]

    @property
    def embedding_sizes(self) -> list[int]:
        return [int(rows.max()) + 1 for rows in self.embedding_rows]

    @cached_property
    def columns(self) -> dict[str, Role | None]:
        """Those that a scored row must have. A side table's key that is no feature has no role."""
        roles = {role.name: role for role in self.encoder.roles if role.side is None}
        return dict.fromkeys(name for side in self.sides for name in side.key) | roles

    @cached_property
    def optional_columns(self) -> dict[str, Role | None]:
        """Those that a scored row may have: the slot, and the columns of the side tables."""
        kept = range(len(self.sides))
        roles = {role.name: role for role in self.encoder.roles if role.side in kept}
        return dict.fromkeys(self.encoder.optional_columns) | roles

    @cached_property
    def nested_columns(self) -> dict[str, int | None]:
        """Those that may lie in a record or a vector, with the vector's length."""
        needed = Names(self.columns)  # item_id.price lies in no record
        optional = {
            n: role for n, role in self.optional_columns.items() if not needed.find_holder(n)
        }
        roles = self.columns | optional
        return {
            name: role.vector_length if role else None
            for name, role in roles.items()
            if may_be_field(name)
        }

    @cached_property
    def drift(self) -> DriftWatch:
        """Of all its small calls in this process."""
        record, medians = self.record, self.record.learned.medians if self.record.learned else {}
        check = DriftCheck(self.encoder, self.sides, record.usual_gaps, record.profiles, medians)
        return DriftWatch(check)

    @cached_property
    def needs_records(self) -> bool:
        """Whether it was trained on Ali-CCP, whose common records come with each log."""
        return any(role.side == len(self.sides) for role in self.encoder.roles)

    @cached_property
    def shared_lists(self) -> dict[TableKey, Ragged]:
        """Those of its own side tables, encoded."""
        with Scratch(None) as scratch:
            return self.encoder.encode_shared(self.sides, scratch)

    @cached_property
    def scorer(self) -> Callable[[ModelInputs], Floats]:
        """It gives pCTR, pCVR and pCTCVR, [3, rows]."""
        if self.settings.method in PLAIN_METHODS:
            from esmm.model.plain import NumpyScorer

            return NumpyScorer(self)
        from esmm.model.trainable import Trainable

        return Trainable(self).score

    def encode(self, batch: Batch) -> Encoded:
        """Rows that have `columns`, with the model's own side tables."""
        return self.encode_and_sample(batch)[0]

    def encode_and_sample(
        self, batch: Batch, given: Mapping[str, GivenLists] | None = None
    ) -> tuple[Encoded, Sample]:
        """Also some of the rows, for `drift`. `given` go before the lists of `batch`."""
        batch = joined(batch, self.sides, self.encoder.roles)
        rows = spread_over(batch.rows, LOG_ROWS, 0)
        return encode_joined(self.encoder, batch, self.sides, self.shared_lists, rows, given)

    def look_up(
        self,
        encoded: Encoded,
        rows: Rows,
        lanes: NDArray[np.uint8] | None = None,
        hidden: Rows | None = None,
    ) -> ModelInputs:
        """In training, `lanes` are all rows' folds, and `hidden` the codes to take as unknown."""
        codes, scores = encoded.codes.take(rows, axis=0), encoded.numbers.take(rows, axis=0)
        if hidden is not None:
            codes.put(hidden, UNKNOWN)
        numbers, gaps = np.empty((len(rows), self.width), np.float32), np.isnan(scores)
        numbers[:, : scores.shape[1]] = np.where(gaps, 0, scores)  # a gap stands at the median
        numbers[:, scores.shape[1] :][:, : len(self.gapped)] = gaps[:, self.gapped]
        if self.target_statistics is None:
            additive = np.zeros((2, len(rows)), np.float32)
        else:
            lanes = np.zeros(len(rows), np.uint8) if lanes is None else lanes[rows]
            additive, codes = self.target_statistics.look_up(codes, scores, lanes, numbers)
        taken = [table.take(rows, mean=self.mean) for table in encoded.lists]
        if self.list_totals:
            numbers = np.hstack([numbers, *(np.log1p(totals) for _, totals in taken)])
        return ModelInputs(
            codes, [lists for lists, _ in taken], numbers, additive, encoded.slots[rows]
        )

    def score(self, encoded: Encoded) -> Floats:
        """[3, rows]."""
        scores, scorer = np.empty((len(SCORES), encoded.rows), np.float32), self.scorer

        def fill(at: slice) -> None:
            scores[:, at] = scorer(self.look_up(encoded, np.arange(at.start, at.stop)))

        in_kernels = self.settings.method in PLAIN_METHODS  # PyTorch has threads of its own
        for_each(fill, list(chunks(encoded.rows, SCORING_ROWS)), encoded.rows * in_kernels)
        return scores


def encode_joined(
    encoder: Encoder,
    batch: Batch,
    sides: Sequence[SideTable],
    shared: Mapping[TableKey, Ragged],
    sampled: Rows,
    given: Mapping[str, GivenLists] | None = None,
) -> tuple[Encoded, Sample]:
    """A batch that is joined with `sides`, whose lists are `shared`, and its rows `sampled`."""
    values = read_others(encoder, batch, given) if given else encoder.read(batch)
    encoded = encoder.encode(batch, shared, values)
    if shared or given:
        encoded = with_given_lists(
            encoder, encoded, {**carried_lists(encoder, batch), **(given or {})}
        )
    unmatched = [link == len(side) for side, link in zip(sides, batch.links, strict=True)]
    return encoded, sample_of(encoder, encoded, values, unmatched, sampled)

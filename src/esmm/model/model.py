"""A trained model: its encoder, side tables, statistics and weights. It imports no PyTorch."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.columns import Names
from esmm.data.records.nested import may_be_field
from esmm.features.drift.checks import DriftCheck
from esmm.features.encoded import Encoded, Ragged, Rows, chunks
from esmm.features.encoder import Encoder, TableKey
from esmm.goals import FUNNEL, Goal
from esmm.history.features import OUTDATED
from esmm.history.history import History
from esmm.history.level import Level
from esmm.history.rows import RowSet
from esmm.impressions.side_tables import SideTable, StoredSideTable
from esmm.kinds import Role
from esmm.model.record import Record
from esmm.runtime.files import Scratch
from esmm.runtime.threads import for_each
from esmm.settings import Settings
from esmm.stages import numpy_backend
from esmm.stages.architecture import Architecture
from esmm.stages.content import content_values
from esmm.stages.expected import Expectation
from esmm.stages.forward import LOOK_UP, Blocks, run
from esmm.stages.numpy_backend import NumpyBackend
from esmm.stages.request import RequestFeatures
from esmm.stages.statistics import TargetStatistics
from esmm.stages.trees import Trees
from esmm.stages.value import ValueModel

if TYPE_CHECKING:
    from esmm.stages.torch_backend import TorchBackend

SCORING_ROWS = 2048

Floats = NDArray[np.float32]


class Model:
    """It scores encoded rows. `Pipeline` takes raw rows to it."""

    def __init__(
        self,
        settings: Settings,
        encoder: Encoder,
        sides: Sequence[StoredSideTable],
        target_statistics: TargetStatistics | None,
        goals: Sequence[Goal] = FUNNEL,
    ) -> None:
        self.goals = tuple(goals)
        self.settings, self.encoder, self.sides = settings, encoder, sides
        self.target_statistics = target_statistics
        self.usual_settings = settings.for_other_rows({})  # for calls that override no setting
        self.weights: dict[str, Floats] = {}  # by their names in PyTorch; empty until trained
        self.record = Record()
        self.level: Level | None = None
        self.history: History | None = None  # a model that has one has a level too
        self.request: RequestFeatures | None = None
        self.trees: Trees | None = None
        self.value: ValueModel | None = None
        self.rows = RowSet()  # the rows that it was trained on
        # Only updates use these: how many updates have passed since each id was last seen, and
        # the counts from which its target encodings are computed.
        self.updates_since_seen = [np.zeros(field.size, np.uint16) for field in encoder.fields]
        self.running_counts = np.empty((0, len(goals), 3), np.float32)

    def set_weights(self, weights: dict[str, Floats], statistics: TargetStatistics | None) -> None:
        """Store the result of training."""
        self.weights, self.target_statistics = weights, statistics
        for name in ("_numpy_backend", "backend"):  # they are made again when they are next used
            vars(self).pop(name, None)

    def set_value_model(self, value: ValueModel) -> None:
        self.value = value
        self.set_weights(self.weights, self.target_statistics)

    @property
    def architecture(self) -> Architecture:
        history = self.history.features if self.history else None
        return Architecture(
            self.goals,
            self.settings,
            self.encoder,
            self.target_statistics,
            history,
            self.request,
            self.trees,
            self.value,
        )

    def lists_of(self, sides: Sequence[SideTable], scratch: Scratch) -> Mapping[TableKey, Ragged]:
        """The lists of the side tables that a log is joined with, which may be newer ones."""
        is_stored = list(sides) == list(self.sides)
        return self.shared_lists if is_stored else self.encoder.encode_shared(sides, scratch)

    @property
    def expectation(self) -> Expectation:
        """The additive model, by whose logits the rows of a request are compared."""
        base_rates = self.level.base_rates if self.level else [0.5] * len(self.goals)
        return Expectation(self.target_statistics, self.weights["position_terms"], base_rates)

    @cached_property
    def columns(self) -> dict[str, Role | None]:
        """The columns that a scored row must have. A join key that is not a feature has no role."""
        roles = {role.name: role for role in self.encoder.roles if role.side is None}
        if (time := self.encoder.time) and any(side.version for side in self.sides):
            roles[time.name] = time  # it picks the versions, even where it is no feature
        return dict.fromkeys(name for side in self.sides for name in side.key) | roles

    @cached_property
    def optional_columns(self) -> dict[str, Role | None]:
        """The columns that a scored row may have.

        They are the position, the request, the side tables' columns, and a time that only the
        history needs.
        """
        stored = range(len(self.sides))
        roles = {role.name: role for role in self.encoder.roles if role.side in stored}
        if self.history and (time := self.encoder.time) and time.name not in self.columns:
            roles[time.name] = time
        names = (name for name in self.encoder.optional_columns if name not in self.columns)
        return dict.fromkeys(names) | roles

    @cached_property
    def nested_columns(self) -> list[str]:
        """The columns that may be fields of a record."""
        # A side table's column such as item_id.price is not a field of the column item_id.
        required = Names(self.columns)
        optional = [name for name in self.optional_columns if not required.find_enclosing(name)]
        return list(filter(may_be_field, [*self.columns, *optional]))

    @cached_property
    def drift_check(self) -> DriftCheck:
        """It compares a sample of new rows with the training rows."""
        record, medians = self.record, self.record.learned.medians if self.record.learned else {}
        return DriftCheck(
            self.encoder, self.sides, record.unseen_or_missing_shares, record.profiles, medians
        )

    @cached_property
    def needs_records(self) -> bool:
        """Whether it was trained on Ali-CCP, whose common records come with each log."""
        return any(role.side == len(self.sides) for role in self.encoder.roles)

    @cached_property
    def shared_lists(self) -> dict[TableKey, Ragged]:
        """The list columns of the stored side tables, encoded once for all calls."""
        with Scratch(None) as scratch:
            return self.encoder.encode_shared(self.sides, scratch)

    @cached_property
    def _numpy_backend(self) -> NumpyBackend:
        return NumpyBackend(self.architecture, self.weights)

    @cached_property
    def backend(self) -> "NumpyBackend | TorchBackend":
        """What runs the network when rows are scored. Making it checks the weights' shapes."""
        if self.settings.method in numpy_backend.METHODS:
            self._numpy_backend.check_weights()
            return self._numpy_backend
        from esmm.stages.torch_backend import TorchBackend

        return TorchBackend(self.architecture, self.weights)

    def look_up(
        self, encoded: Encoded, rows: Rows, folds: NDArray[np.uint8] | None = None
    ) -> Blocks:
        """Run the stages that need no trained weights. Only training gives the rows' `folds`.

        Rows that were not looked up in the history are scored without it, at the latest level.
        Rows without request features are scored as typical of a typical request.
        """
        kernels = self._numpy_backend
        blocks = Blocks.of(encoded, rows, folds, mean=kernels.architecture.pools_by_mean)
        blocks.content = content_values(kernels.architecture.content, encoded, rows, folds)
        if self.history and blocks.history is None:
            blocks.history = np.tile(self.history.features.without_history, (len(rows), 1))
        if self.request and blocks.request is None:
            blocks.request = np.zeros((len(rows), self.request.width), np.float32)
        if blocks.history is not None and folds is None:
            blocks.is_blended = bool(blocks.history[:, OUTDATED].any())
        if self.level and blocks.levels is None:
            blocks.levels = self.level.final.astype(np.float32)[:, None]
        return run(LOOK_UP, kernels, blocks)

    def score(self, encoded: Encoded) -> Floats:
        """Run the forward pass. Returns the probabilities, [outputs, rows]."""
        kernels, backend = self._numpy_backend, self.backend
        scores = np.empty((len(kernels.architecture.output_names), encoded.rows), np.float32)

        def score_chunk(chunk: slice) -> None:
            blocks = self.look_up(encoded, np.arange(chunk.start, chunk.stop))
            scores[:, chunk] = backend.score(blocks)

        # PyTorch has threads of its own, so only the kernels' chunks are spread over threads.
        threaded_rows = encoded.rows if backend is kernels else 0
        for_each(score_chunk, list(chunks(encoded.rows, SCORING_ROWS)), threaded_rows)
        return scores

"""The forward pass's operations as Numba kernels on NumPy arrays.

Importing PyTorch takes longer than scoring most files, and on the few rows of a request its time
goes to call overhead. So the paper's network, with one tower for each goal, is scored here.
"""

from collections.abc import Mapping, Sequence, Sized
from functools import cached_property
from itertools import pairwise
from types import ModuleType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import Ragged
from esmm.ops.embeddings import Codes, Floats, Offsets, pool
from esmm.ops.towers import Towers
from esmm.stages.architecture import Architecture
from esmm.stages.forward import SCORE, Blocks, run

# The methods whose scores come from the paper's network.
METHODS = "esmm-plus", "esmm", "likelihood", "escm2-ips", "escm2-dr"


class _Table(NamedTuple):
    weights: Floats  # [embeddings, members * dim]
    starts: Offsets  # of each field's embeddings
    fields: slice


class NumpyBackend:
    """Without `weights`, it can run only the stages that look up statistics."""

    xp: ModuleType = np

    def __init__(self, architecture: Architecture, weights: Mapping[str, Floats]) -> None:
        self.architecture, self._weights = architecture, weights

    def score(self, blocks: Blocks) -> Floats:
        """Finish the forward pass for rows that have been looked up. Returns [outputs, rows]."""
        return np.asarray(run(SCORE, self, blocks).probabilities)

    def check_weights(self) -> None:
        """Raise ValueError or KeyError if a weight is absent or has the wrong shape."""
        _ = self.position_terms, self.calibration, self._tables, self._towers, self._list_gains

    @cached_property
    def position_terms(self) -> Floats:
        return self._weight("position_terms", self.architecture.encoder.slots)

    @cached_property
    def calibration(self) -> NDArray[np.float64]:
        return self._weight("calibration", len(self.architecture.goals), 3).astype(np.float64)

    def look_up_statistics(self, codes: Codes, blocks: Blocks) -> tuple[Floats, Floats, Codes]:
        statistics = self.architecture.statistics
        assert statistics is not None
        return statistics.look_up(codes, blocks.normal_scores, blocks.folds, blocks.content)

    def history_terms(self, features: Floats) -> Floats:
        return self._history_layer.outputs(features[None])[
            0, :, : 2 * len(self.architecture.goals)
        ].T

    def embed_ids(self, codes: Codes) -> list[Floats]:
        tables = self._tables[: self.architecture.id_tables]
        return [self._pool(table, len(codes), codes[:, table.fields].ravel()) for table in tables]

    def embed_lists(self, lists: list[Ragged]) -> list[Floats]:
        return list(map(self._pool_lists, self._tables[self.architecture.id_tables :], lists))

    def list_terms(self, embeddings: Floats) -> Floats:
        return self._by_goal(self._list_gains.logits(embeddings))

    def towers(self, blocks: Blocks, offsets: Floats) -> tuple[Sequence[Floats], None]:
        numbers = blocks.numeric_inputs[None].repeat(self.architecture.members, axis=0)
        inputs = np.concatenate([*blocks.embeddings, numbers], axis=2)
        return list(self._by_goal(self._towers.logits(inputs)) + offsets), None

    def trees(self, inputs: Floats) -> Floats:
        assert self.architecture.trees is not None
        linear = self._tree_layer.outputs(inputs[None])[0, :, : len(self.architecture.goals)]
        return self.architecture.trees.leaf_sums(inputs) + linear.T

    def _by_goal(self, logits: Floats) -> Floats:
        """[goals * members, rows] to [goals, members, rows]."""
        return logits.reshape(len(self.architecture.goals), self.architecture.members, -1)

    def _pool_lists(self, table: _Table, lists: Ragged) -> Floats:
        records = lists.records
        pooled = self._pool(table, records, lists.codes, lists.offsets, lists.weights)
        if lists.owners is None:
            return pooled
        if lists.owners.ndim == 1:
            return pooled[:, lists.owners]
        by_field = pooled.reshape(len(pooled), records, lists.fields, -1)
        by_row = by_field[:, lists.owners, np.arange(lists.fields)]
        return by_row.reshape(len(pooled), len(lists.owners), -1)

    def _pool(
        self,
        table: _Table,
        rows: int,
        codes: Codes,
        offsets: Offsets | None = None,
        weights: Floats | None = None,
    ) -> Floats:
        """Returns [members, rows, fields * dim]."""
        members, fields = self.architecture.members, len(table.starts)
        pooled = np.empty((rows * fields, table.weights.shape[1]), np.float32)
        pool(table.weights, table.starts, codes, offsets, weights, pooled)
        by_member = pooled.reshape(rows, fields, members, -1).transpose(2, 0, 1, 3)
        return by_member.reshape(members, rows, -1)

    @cached_property
    def _tables(self) -> list[_Table]:
        tables = []
        for index, (fields, sizes, dim) in enumerate(self.architecture.tables):
            shape = sum(sizes), self.architecture.members * dim
            weights = self._weight(f"network.embeddings.{index}.weight", *shape)
            tables.append(_Table(weights, np.cumsum([0, *sizes[:-1]]), fields))
        return tables

    @cached_property
    def _towers(self) -> Towers:
        architecture = self.architecture

        def of_all_goals(name: str, *shape: int) -> Floats:
            names = (f"{tower}.{name}" for tower in tower_names(architecture.goals))
            return np.concatenate([self._weight(n, architecture.members, *shape) for n in names])

        width = sum(field.dim for field in architecture.encoder.fields) + architecture.numeric_width
        layers = enumerate(pairwise([width, *architecture.settings.hidden, 1]))
        return Towers([
            (of_all_goals(f"weights.{n}", inputs, outputs), of_all_goals(f"biases.{n}", 1, outputs))
            for n, (inputs, outputs) in layers
        ])  # fmt: skip

    @cached_property
    def _list_gains(self) -> Towers:
        architecture = self.architecture
        gains = self._weight("list_gains", architecture.encoder.list_width, len(architecture.goals))
        return _linear(gains.T.repeat(architecture.members, axis=0)[:, :, None])

    @cached_property
    def _history_layer(self) -> Towers:
        assert self.architecture.history is not None
        return _linear(np.array([self.architecture.history.coefficients], np.float32))

    @cached_property
    def _tree_layer(self) -> Towers:
        assert self.architecture.trees is not None
        codes = len(self.architecture.encoder.singles)
        return _linear(np.pad(self.architecture.trees.linear, [(0, codes), (0, 0)])[None])

    def _weight(self, name: str, *shape: int) -> Floats:
        weight = self._weights[name]
        if weight.shape != shape or weight.dtype != np.float32:  # the kernels check no index
            raise ValueError(f"{name} has the wrong shape")
        return weight


def tower_names(goals: Sized) -> list[str]:
    """What the names of each goal's weights begin with."""
    further = (f"goal_towers.{index}" for index in range(2, len(goals)))
    return ["network.ctr_tower", "network.cvr_tower", *further]


def _linear(weights: Floats) -> Towers:
    """A layer with no bias. BLAS would let a row's last digits depend on the rest of its batch."""
    return Towers([(weights, np.zeros_like(weights, shape=(len(weights), 1, weights.shape[2])))])

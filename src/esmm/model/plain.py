"""Scoring the paper's network, two towers on shared embeddings, in kernels.

PyTorch takes longer to import than most files take to score, and a request's few rows cost it
little but calls. Other networks are scored by `Trainable`, to which tests also hold this.
"""

from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from esmm.features.encoded import Ragged
from esmm.model.model import Floats, Model, ModelInputs
from esmm.ops.embeddings import Codes, Places, pool
from esmm.ops.towers import Towers


class _Table(NamedTuple):
    weights: Floats  # [rows, members * dim]
    starts: Places
    columns: slice  # of the codes, where its fields have one id each


class NumpyScorer:
    def __init__(self, model: Model) -> None:
        def weights(name: str, *shape: int) -> Floats:
            found = model.weights[name]
            if found.shape != shape or found.dtype != np.float32:  # the kernels check no index
                raise ValueError(f"{name} has the wrong shape")
            return found

        encoder, self.members = model.encoder, model.settings.members or 1
        self.tables, sizes, first = list[_Table](), model.embedding_sizes, 0
        for index, (key, fields) in enumerate(groupby(field.table for field in encoder.fields)):
            own = slice(first, first := first + len(list(fields)))
            *starts, rows = np.cumsum([0, *sizes[own]])
            table = weights(f"network.embeddings.{index}.weight", rows, self.members * key.dim)
            self.tables.append(_Table(table, np.array(starts), own))

        def of_both(name: str, *shape: int) -> Floats:
            towers = (f"network.{task}_tower.{name}" for task in ("ctr", "cvr"))
            return np.concatenate([weights(tower, self.members, *shape) for tower in towers])

        width = sum(field.dim for field in encoder.fields) + model.width + model.list_totals
        self.towers = Towers([
            (of_both(f"weights.{at}", inputs, outputs), of_both(f"biases.{at}", 1, outputs))
            for at, (inputs, outputs) in enumerate(pairwise([width, *model.settings.hidden, 1]))
        ])  # fmt: skip
        gains = weights("correction.of_lists", encoder.list_width, 2).T.repeat(self.members, axis=0)
        self.of_lists = Towers([(gains[:, :, None], np.zeros((len(gains), 1, 1), np.float32))])
        self.slots = weights("correction.slots", encoder.slots)
        blend = weights("correction.blend", 2, 3).astype(np.float64)
        self.of_towers, self.of_offsets, self.constant = blend.T[:, :, None, None]

    def __call__(self, found: ModelInputs) -> Floats:
        rows, singles = len(found.codes), len(self.tables) - len(found.lists)
        parts = [
            self._pooled(table, rows, found.codes[:, table.columns].ravel())
            for table in self.tables[:singles]
        ]
        parts += map(self._pooled_lists, self.tables[singles:], found.lists)
        inputs = np.concatenate([*parts, found.numbers[None].repeat(self.members, 0)], axis=2)
        added = self.towers.logits(inputs)
        if found.lists:
            added += self.of_lists.logits(np.concatenate(parts[singles:], axis=2))
        added = added.reshape(2, -1, rows)

        offsets = found.additive
        if len(self.slots) > 1:
            offsets[0] += self.slots[found.slots]
        logits = self.of_towers * added + self.of_offsets * offsets[:, None] + self.constant
        scores = np.empty((3, rows), np.float32)
        scores[:2] = rates = (1 / (1 + np.exp(np.minimum(-logits, 700)))).sum(axis=1) / self.members
        scores[2] = rates[0] * rates[1]
        return scores

    def _pooled_lists(self, table: _Table, lists: Ragged) -> Floats:
        records = (len(lists.offsets) - 1) // lists.fields
        pooled = self._pooled(table, records, lists.codes, lists.offsets, lists.weights)
        if lists.owners is None:
            return pooled
        if lists.owners.ndim == 1:
            return pooled[:, lists.owners]
        by_field = pooled.reshape(self.members, records, lists.fields, -1)
        by_row = by_field[:, lists.owners, np.arange(lists.fields)]
        return by_row.reshape(self.members, len(lists.owners), -1)

    def _pooled(
        self,
        table: _Table,
        rows: int,
        codes: Codes,
        offsets: Places | None = None,
        weights: Floats | None = None,
    ) -> Floats:
        """[members, rows, fields * dim]."""
        pooled = np.empty((rows * len(table.starts), table.weights.shape[1]), np.float32)
        pool(table.weights, table.starts, codes, offsets, weights, pooled)
        by_member = pooled.reshape(rows, len(table.starts), self.members, -1).transpose(2, 0, 1, 3)
        return by_member.reshape(self.members, rows, -1)

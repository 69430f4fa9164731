"""Which rows of an encoded log make each batch."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from esmm.features.dataset import Dataset
from esmm.features.encoded import Rows
from esmm.features.folds import draw_folds, run_length

WINDOW = 1 << 18  # rows shuffled at a time


@dataclass(frozen=True)
class Split:
    """Some of a dataset's rows, held as runs of neighbours, which are read from disk together."""

    dataset: Dataset
    runs: NDArray[np.int64]

    @classmethod
    def whole(cls, dataset: Dataset) -> "Split":
        return cls(dataset, np.arange(-(-dataset.funnel.rows // run_length(dataset.funnel.rows))))

    @classmethod
    def by_fold(cls, dataset: Dataset, seed: int) -> tuple["Split", "Split"]:
        """Nine folds to train on, and one to validate on."""
        held_out = draw_folds(dataset.funnel.rows, seed) == 0
        return cls(dataset, np.flatnonzero(~held_out)), cls(dataset, np.flatnonzero(held_out))

    @property
    def run(self) -> int:
        return run_length(self.dataset.funnel.rows)

    def __len__(self) -> int:
        return (len(self.runs) - 1) * self.run + len(self._rows(self.runs[-1:]))

    def in_order(self, size: int) -> Iterator[Rows]:
        step = max(1, size // self.run)
        return (self._rows(self.runs[at : at + step]) for at in range(0, len(self.runs), step))

    def shuffled(self, size: int, rng: np.random.Generator) -> Iterator[Rows]:
        """One epoch's batches.

        Each window takes a run from every stretch of the log, so it has the whole log's mix even
        where the log is sorted by label, by user or by time.
        """
        windows = -(-len(self) // WINDOW)
        stretches = np.append(self.runs, np.full(-len(self.runs) % windows, -1))
        left_over = np.empty(0, np.int64)
        for runs in rng.permuted(stretches.reshape(-1, windows), axis=1).T:
            rows = np.append(left_over, rng.permutation(self._rows(runs[runs >= 0])))
            whole = len(rows) - len(rows) % size
            yield from rows[:whole].reshape(-1, size)
            left_over = rows[whole:]
        if len(left_over):
            yield left_over

    def _rows(self, runs: NDArray[np.int64]) -> Rows:
        rows = (runs[:, None] * self.run + np.arange(self.run)).ravel()
        return rows[rows < self.dataset.funnel.rows]

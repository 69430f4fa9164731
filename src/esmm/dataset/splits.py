"""Training and validation splits of an encoded log, and their shuffled batches."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset
from esmm.dataset.folds import run_length
from esmm.features.encoded import FOLDS, Rows, chunks, sample_of

WINDOW = 1 << 18  # rows shuffled at a time
TOGETHER = 8  # so many neighbours stay in one batch if they share lists, to pool those once


class Split:
    """The rows that any ensemble member uses.

    `uses` is [members, folds + 1], and says whether each member uses each fold.
    """

    def __init__(self, dataset: Dataset, uses: NDArray[np.bool_]) -> None:
        self.dataset, self.uses = dataset, uses
        self._used = np.asarray(uses.any(axis=0))
        self._rows = sum(
            int(self._used[dataset.validation_folds[c]].sum()) for c in chunks(len(dataset))
        )

    @classmethod
    def whole(cls, dataset: Dataset, members: int = 1) -> "Split":
        return cls(dataset, np.ones((members, FOLDS + 1), bool))

    @classmethod
    def by_fold(cls, dataset: Dataset, members: int) -> tuple["Split", "Split"]:
        """The training and validation splits. Each member holds out its own tenth or fifth.

        With a history, they all hold out the latest period instead.
        """
        folds_each = 2 if 1 < members <= FOLDS // 2 else 1
        held_out = np.arange(FOLDS + 1) // folds_each == np.arange(members)[:, None] % FOLDS
        if dataset.holds_out_latest:
            held_out[:] = np.arange(FOLDS + 1) == 0
        return cls(dataset, ~held_out), cls(dataset, held_out)

    def __len__(self) -> int:
        return self._rows

    def sample(self, most: int) -> Rows:
        """Up to about `most` rows from all over the log, in order."""
        return sample_of(len(self.dataset), self._used_rows, most / max(1, len(self)))

    def shuffled(self, size: int, rng: np.random.Generator) -> Iterator[Rows]:
        """One epoch's batches.

        Runs of neighbours are read together. Each window takes a run from every stretch of the
        log, so it has the whole log's mix even where that is sorted by label, user or time.
        """
        total, run = len(self.dataset), run_length(len(self.dataset))
        windows = -(-total // WINDOW)
        stretches = np.arange(-(-total // (run * windows)) * windows).reshape(-1, windows)
        together = TOGETHER if run % TOGETHER == 0 and self._neighbours_share_lists() else 1
        left_over = np.empty(0, np.int64)
        for runs in rng.permuted(stretches, axis=1).T:
            rows = (runs[:, None] * run + np.arange(run)).reshape(-1, together)
            rows = rows[rng.permutation(len(rows))].ravel()
            rows = np.append(left_over, self._used_rows(rows[rows < total]))
            whole = len(rows) - len(rows) % size
            yield from rows[:whole].reshape(-1, size)
            left_over = rows[whole:]
        if len(left_over):
            yield left_over

    def _neighbours_share_lists(self) -> bool:
        owners = (t.owners[:WINDOW] for t in self.dataset.features.lists if t.owners is not None)
        return any((owner[1:] == owner[:-1]).mean() > 0.5 for owner in owners)

    def _used_rows(self, rows: Rows) -> Rows:
        return rows[self._used[self.dataset.validation_folds[rows]]]

"""Each value's own click rate, conversion rate and count."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from esmm.distributed import current_process_group
from esmm.features.encoded import FOLDS, chunks
from esmm.features.encoder import OPEN_ENDED, UNKNOWN
from esmm.jit import kernel
from esmm.training.statistics.tasks import Task

LEAST_EMBEDDED = 30  # rows in the other folds
STRENGTHS = 2, 2000

Floats = NDArray[np.float32]


def fit_target_encodings(
    sizes: Sequence[int], tasks: Sequence[Task], before: Floats | None = None
) -> tuple[Floats, NDArray[np.int32], Floats]:
    """The tables `rates` and `embedded`, and the sums to go on from, as `before` is.

    Those are [entries, tasks, 3]: hits, tries and rows.
    """
    rates = np.zeros((sum(sizes), FOLDS + 1, 3), np.float32)
    embedded = np.zeros(rates.shape[:2], np.int32)
    sums = np.zeros((sum(sizes), len(tasks), 3), np.float32) if before is None else before.copy()
    by_fold = np.empty((sum(sizes), FOLDS + 1, 3))
    starts = np.cumsum([0, *sizes])[:-1]
    for index, task in enumerate(tasks):
        _sum_by_fold(task, starts, by_fold)
        for start, size in zip(starts, sizes, strict=True):
            own = slice(start, start + size)
            new = by_fold[own].transpose(2, 0, 1)  # hits, tries and rows, each [values, lanes]
            new[:, UNKNOWN] = 0
            others = (new.sum(axis=2, keepdims=True) - new).astype(np.float32, order="C")
            hits, tries, rows = found = others + sums[own, index].T[:, :, None]
            sums[own, index] = found[:, :, -1].T
            strength = _strength(hits[1:, -1], tries[1:, -1], task.rate)
            misses = np.maximum(tries - hits, 0)
            odds = (hits / task.rate + strength) / (misses / (1 - task.rate) + strength)
            rates[own, :, index] = np.log(odds)
            if task.is_click:
                # Each lane's as if it had all folds, or every value would look commoner in scoring.
                of_lanes = np.maximum(rows.sum(axis=0, dtype=np.float64), 1)
                counts = np.log1p(rows * (of_lanes[-1] / of_lanes))
                typical = np.average(counts[:, -1], weights=rows[:, -1] + 1e-9)
                rates[own, :, 2] = (counts - typical) / 3
                # Where no id is hidden, the towers never meet a count of none.
                if size <= OPEN_ENDED:
                    rates[start + UNKNOWN, :, 2] = 0
                frequent = rows >= LEAST_EMBEDDED
                embedded[own] = frequent * frequent[:, -1].cumsum()[:, None]
    return rates, embedded, sums


def _sum_by_fold(task: Task, starts: NDArray[np.int64], sums: NDArray[np.float64]) -> None:
    dataset, process_group = task.dataset, current_process_group()
    sums.fill(0)
    for at in list(chunks(len(dataset)))[process_group.share]:
        rows = task.own(np.arange(at.start, at.stop))
        hit, weight, maturity = task.trials(rows)
        codes = dataset.features.codes.take(rows, axis=0)
        _add(sums, starts, codes, dataset.folds[rows], hit * weight, maturity * weight)
    process_group.summed(sums)


@kernel
def _add(
    sums: NDArray[np.float64],
    starts: NDArray[np.int64],
    codes: NDArray[np.int32],
    folds: NDArray[np.uint8],
    hits: NDArray[np.float64],
    tries: NDArray[np.float64],
) -> None:
    for row, fold in enumerate(folds):
        for field, start in enumerate(starts):
            entry = start + codes[row, field]
            sums[entry, fold, 0] += hits[row]
            sums[entry, fold, 1] += tries[row]
            sums[entry, fold, 2] += 1


def _strength(hits: Floats, tries: Floats, rate: float) -> float:
    """How many rows at the base rate each value starts with: fewer, the more the values differ."""
    seen = tries > 1
    found, tried = hits[seen].astype(float), tries[seen].astype(float)
    weight = (np.minimum(tried, 50) / tried) ** 2
    excess = weight @ ((found - rate * tried) ** 2 / (rate * (1 - rate)) - tried)
    pairs = weight @ (tried * (tried - 1))
    return float(np.clip(pairs / excess - 1 if excess > 0 else np.inf, *STRENGTHS))

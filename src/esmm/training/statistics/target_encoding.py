"""Out-of-fold target encodings: each value's smoothed log odds of each goal, and its count."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from esmm.distributed import current_process_group
from esmm.features.encoded import FOLDS, chunks
from esmm.features.encoder import HIGH_CARDINALITY, UNKNOWN
from esmm.goals import CLICK
from esmm.jit import kernel
from esmm.training.statistics.tasks import Task

LEAST_EMBEDDED = 30  # the rows that a value needs, in the other folds, to get an embedding
STRENGTHS = 2, 2000  # the range of the smoothing strength

Floats = NDArray[np.float32]


def fit_target_encodings(
    sizes: Sequence[int], tasks: Sequence[Task], before: Floats | None = None
) -> tuple[Floats, NDArray[np.int32], Floats]:
    """Return the target encodings, the embedding index, and running counts for the next update.

    The counts are [entries, goals, 3]: positives, trials and rows. An update passes the old model's
    counts as `before`.
    """
    target_encodings = np.zeros((sum(sizes), FOLDS + 1, len(tasks) + 1), np.float32)
    embedding_index = np.zeros(target_encodings.shape[:2], np.int32)
    sums = np.zeros((sum(sizes), len(tasks), 3), np.float32) if before is None else before.copy()
    by_fold = np.empty((sum(sizes), FOLDS + 1, 3))
    starts = np.cumsum([0, *sizes])[:-1]
    for index, task in enumerate(tasks):
        _sum_by_fold(task, starts, by_fold)
        for start, size in zip(starts, sizes, strict=True):
            entries = slice(start, start + size)
            new = by_fold[entries].transpose(2, 0, 1)  # three counts, each [values, tables]
            new[:, UNKNOWN] = 0
            out_of_fold = (new.sum(axis=2, keepdims=True) - new).astype(np.float32, order="C")
            positives, trials, rows = totals = out_of_fold + sums[entries, index].T[:, :, None]
            sums[entries, index] = totals[:, :, -1].T
            target_encodings[entries, :, index] = smoothed_log_odds(
                positives, trials, rate=task.base_rate
            )
            if task.goal == CLICK:
                # Counts are scaled up to all folds. Otherwise, values would look commoner in
                # scoring than they did in training.
                table_rows = np.maximum(rows.sum(axis=0, dtype=np.float64), 1)
                counts = np.log1p(rows * (table_rows[-1] / table_rows))
                typical = np.average(counts[:, -1], weights=rows[:, -1] + 1e-9)
                target_encodings[entries, :, -1] = (counts - typical) / 3
                # Training hides no ids of a small field, so the towers never see its count of 0.
                if size <= HIGH_CARDINALITY:
                    target_encodings[start + UNKNOWN, :, -1] = 0
                frequent = rows >= LEAST_EMBEDDED
                embedding_index[entries] = frequent * frequent[:, -1].cumsum()[:, None]
    return target_encodings, embedding_index, sums


def smoothed_log_odds(positives: Floats, trials: Floats, *, rate: float) -> Floats:
    """Each value's log odds less those of `rate`, from counts of [values, tables]."""
    strength = _strength(positives[1:, -1], trials[1:, -1], rate)
    negatives = np.maximum(trials - positives, 0)
    return np.asarray(np.log((positives / rate + strength) / (negatives / (1 - rate) + strength)))


def _sum_by_fold(task: Task, starts: NDArray[np.int64], sums: NDArray[np.float64]) -> None:
    dataset, process_group = task.dataset, current_process_group()
    sums.fill(0)
    for chunk in chunks(len(dataset)):
        rows = task.eligible(process_group.own(np.r_[chunk]))
        positive, weight, maturity = task.trials(rows)
        codes = dataset.features.codes.take(rows, axis=0)
        _add(sums, starts, codes, dataset.folds[rows], positive * weight, maturity * weight)
    process_group.summed(sums)


@kernel
def _add(
    sums: NDArray[np.float64],
    starts: NDArray[np.int64],
    codes: NDArray[np.int32],
    folds: NDArray[np.uint8],
    positives: NDArray[np.float64],
    trials: NDArray[np.float64],
) -> None:
    for row, fold in enumerate(folds):
        for field, start in enumerate(starts):
            entry = start + codes[row, field]
            sums[entry, fold, 0] += positives[row]
            sums[entry, fold, 1] += trials[row]
            sums[entry, fold, 2] += 1


def _strength(positives: Floats, trials: Floats, rate: float) -> float:
    """The smoothing strength, which is the size of a beta prior, by the method of moments.

    The more the values' rates differ, the weaker the smoothing is.
    """
    seen = trials > 1
    observed, sizes = positives[seen].astype(float), trials[seen].astype(float)
    weight = (np.minimum(sizes, 50) / sizes) ** 2
    excess = weight @ ((observed - rate * sizes) ** 2 / (rate * (1 - rate)) - sizes)
    pairs = weight @ (sizes * (sizes - 1))
    return float(np.clip(pairs / excess - 1 if excess > 0 else np.inf, *STRENGTHS))

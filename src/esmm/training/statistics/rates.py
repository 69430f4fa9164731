"""Each value's own click rate, conversion rate and count."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from esmm.features.dataset import FOLDS
from esmm.features.encoded import chunks
from esmm.features.encoder import UNKNOWN
from esmm.team import current_team
from esmm.training.statistics.tasks import Task

LEAST_EMBEDDED = 30  # rows in the other folds
STRENGTHS = 2, 2000

Floats = NDArray[np.float32]


def fit_rates(
    sizes: Sequence[int], tasks: Sequence[Task], before: Floats | None = None
) -> tuple[Floats, NDArray[np.int32], Floats]:
    """The tables `rates` and `embedded`, and the sums to go on from, as `before` is.

    Those are [entries, tasks, 3]: hits, tries and rows.
    """
    rates = np.zeros((sum(sizes), FOLDS + 1, 3), np.float32)
    embedded = np.zeros(rates.shape[:2], np.int32)
    sums = np.zeros((sum(sizes), len(tasks), 3), np.float32) if before is None else before.copy()
    start = 0
    for column, size in enumerate(sizes):
        own = slice(start, start := start + size)
        for index, task in enumerate(tasks):
            hits, tries, rows = found = _sums(task, column, size) + sums[own, index].T[:, :, None]
            sums[own, index] = found[:, :, -1].T
            strength = _strength(hits[1:, -1], tries[1:, -1], task.rate)
            misses = np.maximum(tries - hits, 0)
            odds = (hits / task.rate + strength) / (misses / (1 - task.rate) + strength)
            rates[own, :, index] = np.log(odds)
            if task.is_click:
                counts = np.log1p(rows)
                typical = np.average(counts[:, -1], weights=rows[:, -1] + 1e-9)
                rates[own, :, 2] = (counts - typical) / 3
                frequent = rows >= LEAST_EMBEDDED
                embedded[own] = frequent * frequent[:, -1].cumsum()[:, None]
    return rates, embedded, sums


def _sums(task: Task, column: int, size: int) -> Floats:
    """Hits, tries and rows, each [values, lanes]."""
    dataset, sums = task.dataset, np.zeros((3, size, FOLDS + 1))
    team = current_team()
    for at in list(chunks(len(dataset)))[team.share]:
        rows = task.own(np.arange(at.start, at.stop))
        hit, weight, maturity = task.trials(rows)
        cells = (
            dataset.features.codes[rows, column].astype(np.int64) * (FOLDS + 1)
            + dataset.folds[rows]
        )
        for total, amount in zip(
            sums, (hit * weight, maturity * weight, np.ones_like(hit)), strict=True
        ):
            np.add.at(total.ravel(), cells, amount)
    team.summed(sums)[:, UNKNOWN] = 0
    return np.asarray(sums.sum(axis=2, keepdims=True) - sums, np.float32)


def _strength(hits: Floats, tries: Floats, rate: float) -> float:
    """How many rows at the base rate each value starts with: fewer, the more the values differ."""
    seen = tries > 1
    found, tried = hits[seen].astype(float), tries[seen].astype(float)
    weight = (np.minimum(tried, 50) / tried) ** 2
    excess = weight @ ((found - rate * tried) ** 2 / (rate * (1 - rate)) - tried)
    pairs = weight @ (tried * (tried - 1))
    return float(np.clip(pairs / excess - 1 if excess > 0 else np.inf, *STRENGTHS))

"""The level after training, from events that arrive in any order.

Their sums are kept by the period of the impression and the period in which they become visible. A
row sees the sums that became visible in the periods before its own.
"""

from collections.abc import Container
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.times import Seconds
from esmm.dataset.delays import Delays
from esmm.goals import trials_of
from esmm.history.events import Lags
from esmm.history.level import (
    EXPECTED,
    MOST_PERIODS,
    POSITIVES,
    TRIALS,
    Floats,
    Level,
    Periods,
    Series,
    sum_by,
)
from esmm.impressions.funnel import Labels

# Trials of a delayed goal count only as far as they have matured. Their sums follow the others:
# the trials, the expected positives, and the trials times the seconds since the period's start.
PENDING_TRIALS, PENDING_EXPECTED, PENDING_SECONDS, SUMS = range(3, 7)
WAITS = 1 << 20  # more periods than any event waits to become visible


class Cells(NamedTuple):
    keys: Periods  # ascending: the impression's period times `WAITS`, plus the periods waited
    sums: Floats  # [cells, goals, SUMS]


class LiveLevel:
    def __init__(self, level: Level, delays: Delays | None, cells: Cells | None = None) -> None:
        self.level, self.delays = level, delays
        self.cells = cells or Cells(np.empty(0, np.int64), np.empty((0, len(level.goals), SUMS)))

    def add(
        self,
        labels: Labels,
        counts: NDArray[np.float32],
        expected: NDArray[np.float32],
        lags: Lags,
        *,
        may_be_pending: Container[int],
    ) -> None:
        """`counts` is [rows, outcomes], and `expected` has each goal's rate given its parent."""
        goals, pieces = self.level.goals, [self.cells]

        def note(goal: int, rows: Periods, wait: Seconds | float, sums: dict[int, Floats]) -> None:
            periods = self.level.periods_of(labels.time[rows])
            visible = self.level.periods_of(labels.time[rows] + wait)
            keys, index = np.unique(periods * (WAITS - 1) + visible, return_inverse=True)
            pieces.append(Cells(keys, np.zeros((len(keys), len(goals), SUMS))))
            for column, values in sums.items():
                pieces[-1].sums[:, goal, column] = np.bincount(index, values, len(keys))

        for goal, trial in enumerate(trials_of(goals)):
            rows = np.flatnonzero((counts[:, trial] != 0) | (counts[:, goal + 1] != 0))
            # `counts` are in the first goal's unit of weight.
            scale = self.level.dynamics[0].unit_weight / self.level.dynamics[goal].unit_weight
            trials, positives = (scale * counts[rows, k].astype(float) for k in (trial, goal + 1))
            sums = {TRIALS: trials, EXPECTED: trials * expected[rows, goal], POSITIVES: positives}
            if goal not in may_be_pending:
                note(goal, rows, lags.untimed if goals[goal].delayed else lags.event, sums)
                continue
            seconds = trials * (labels.time[rows] % self.level.width)
            pending = trials, sums[EXPECTED], seconds
            note(goal, rows, lags.event, dict(enumerate(pending, PENDING_TRIALS)))
            rows = rows[positives > 0]
            waits = np.nan_to_num(labels.delay[rows, goal].round()) + lags.event
            note(goal, rows, waits, {POSITIVES: positives[positives > 0]})
        keys, index = np.unique(np.concatenate([p.keys for p in pieces]), return_inverse=True)
        self.cells = Cells(keys, sum_by(index, len(keys), np.concatenate([p.sums for p in pieces])))

    def forget_old(self, now: float) -> None:
        """Keep the periods nearest to `now`, which are more than the filter ever reads."""
        periods = np.unique(self.cells.keys // WAITS)
        if len(periods) > 4 * MOST_PERIODS:
            middle = int(periods.searchsorted(now // self.level.width))
            kept = periods[max(0, middle - 2 * MOST_PERIODS) : middle + MOST_PERIODS]
            is_kept = np.isin(self.cells.keys // WAITS, kept)
            self.cells = Cells._make(array[is_kept] for array in self.cells)

    def in_period(self, period: int) -> Floats:
        """Each goal's level for the rows of a period after the training log."""
        periods, waits = np.divmod(self.cells.keys, WAITS)
        if not (is_visible := periods + waits < period).any():
            return self.level.final
        series = Series.summed(periods[is_visible], self.cells.sums[is_visible])
        pending = series.sums[:, :, PENDING_TRIALS:]
        maturity = np.ones(pending.shape[:2])
        if self.delays is not None:
            # Conversions are complete up to the last period in which any event became visible.
            end = (periods + waits)[is_visible].max() + 1
            mean_seconds = pending[:, :, 2] / np.maximum(pending[:, :, 0], 1e-30)
            ages = (end - series.periods[:, None]) * self.level.width - mean_seconds
            for goal in self.delays.shares:
                maturity[:, goal] = self.delays.within(self.level.goals, ages[:, goal])[:, goal]
        series.sums[:, :, :POSITIVES] += pending[:, :, :2] * maturity[:, :, None]
        return self.level.after(Series(series.periods, series.sums[:, :, :PENDING_TRIALS]))

"""The level: how far each goal's log odds lie above what the additive model expects, over time.

Time is cut into periods, each with its trials and its expected and observed positives.
`level_filter` follows the level through them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.times import DAY, Seconds
from esmm.goals import Goal
from esmm.history.level_filter import filter_level

WIDTHS = (600, 3600, 3 * 3600, 6 * 3600, DAY)  # of a period, in seconds
USUAL_PERIODS, MOST_PERIODS = 150, 512
# The candidates for the standard deviations of a day's drift, and of a period's own noise.
DRIFTS, NOISES = (0.002, 0.01, 0.025, 0.05), (0.01, 0.04, 0.08, 0.16, 0.32)
VAGUE_STD = 0.5
SLANT_COST = 3  # in log-likelihood
LEAST_PENDING_FALL = 0.1  # in log odds
SHARED_FALL = 0.25  # a fall is real if the parent goal's level shows this much of it

Floats = NDArray[np.float64]
Periods = NDArray[np.int64]
TRIALS, EXPECTED, POSITIVES = range(3)


class Series(NamedTuple):
    periods: Periods  # ascending
    sums: Floats  # [periods, goals, 3]: the trials, and the expected and observed positives

    @classmethod
    def summed(cls, periods: Periods, sums: Floats) -> Self:
        distinct, index = np.unique(periods, return_inverse=True)
        return cls(distinct, sum_by(index, len(distinct), sums))

    def plus(self, other: "Series") -> "Series":
        return self.summed(
            np.append(self.periods, other.periods), np.vstack([self.sums, other.sums])
        )

    def latest(self, most: int = MOST_PERIODS) -> "Series":
        start = max(0, len(self.periods) - most)
        return Series(self.periods[start:], self.sums[start:])


def sum_by(index: NDArray[np.intp], size: int, values: Floats) -> Floats:
    """Add up the rows of `values` that have the same `index`."""
    columns = values.reshape(len(values), int(np.prod(values.shape[1:]))).T
    sums = np.stack([np.bincount(index, column, size) for column in columns], axis=1, dtype=float)
    return sums.reshape(size, *values.shape[1:])


class Dynamics(NamedTuple):
    """How one goal's level moves."""

    # How much of a shift in every row's log odds shows in the log odds of their mean rate.
    slope: float
    first_std: float  # of the level before the first period
    unit_weight: float  # the weight that counts as one trial
    bias: float = 0  # what the rest of the model adds to the additive model's log odds, at level 0
    drift: float = DRIFTS[0]
    noise: float = NOISES[0]
    slant: float = 0  # the mean change in a day, which keeps the filter from lagging a steady fall

    @property
    def of_filter(self) -> list[float]:
        return list(
            map(float, (self.slope, self.first_std, self.bias, self.drift, self.noise, self.slant))
        )


class Filtered(NamedTuple):
    """Each array is [periods, goals], and uses the periods up to and including its own."""

    mean: Floats
    lasting_mean: Floats  # if there has been no jump in the last days
    variance: Floats
    log_likelihood: Floats  # [goals]


@dataclass(frozen=True)
class Level:
    """A log without times has one period for each training run, which counts as a day."""

    goals: Sequence[Goal]
    width: float
    dynamics: Sequence[Dynamics]
    series: Series  # of the rows that the model was trained on
    base_rates: Sequence[float]  # what is expected of a row if there is no additive model
    # For each goal without times, its events of the last so many seconds may still be pending.
    pending: Sequence[float]
    has_times: bool = True
    # The first training log's last period. That log has had its own test for pending conversions.
    tested_until: int = 0

    @staticmethod
    def width_for(span: float) -> float:
        return next((width for width in WIDTHS if span / width <= USUAL_PERIODS), WIDTHS[-1])

    def periods_of(self, times: Seconds) -> Periods:
        return (times // self.width).astype(np.int64)

    def refitted(self, added: Series) -> Self:
        """Add a training run's rows, and choose the dynamics by their marginal likelihood."""
        series, best = self.series.plus(added).latest(), list(self.dynamics)
        most = np.full(len(self.goals), -np.inf)
        for drift, noise, slants in product(
            DRIFTS, NOISES, (np.zeros(len(best)), _slants(series, self.width))
        ):
            dynamics = [
                each._replace(drift=max(drift, abs(slant) / 2), noise=noise, slant=slant)
                for each, slant in zip(self.dynamics, slants.tolist(), strict=True)
            ]
            # A few periods can't tell the candidates apart, and then the simpler ones win.
            cost = np.log(drift * noise) / 2 + SLANT_COST * (slants != 0)
            score = self._filtered(series, dynamics).log_likelihood - cost
            for goal in np.flatnonzero(score > most):
                best[goal], most[goal] = dynamics[goal], score[goal]
        return replace(self, dynamics=best, series=series)

    @cached_property
    def smoothed(self) -> Floats:
        """Each period's level in hindsight, [periods, goals]. The network is trained on it."""
        periods, sums = self.series
        forward = self._forward
        vague = [each._replace(first_std=VAGUE_STD, slant=-each.slant) for each in self.dynamics]
        backward = self._filtered(Series(-periods[::-1], sums[::-1]), vague)
        # Each period is blended with what the periods after it say, so the last one stays as it is.
        later_mean, later_variance = backward.mean[::-1][1:], backward.variance[::-1][1:]
        share = forward.variance[:-1] / (forward.variance[:-1] + later_variance)
        levels = forward.mean.copy()
        levels[:-1] += share * (later_mean - levels[:-1])
        return levels

    @cached_property
    def final(self) -> Floats:
        """The level for rows after the training log, while no events come."""
        forward = self._forward
        return np.asarray(
            np.fmax(forward.lasting_mean[-1], self._floor(self.series.periods, forward))
        )

    @property
    def held_up(self) -> list[int]:
        """The goals in which a recent fall is being taken for pending events."""
        return [int(goal) for goal in np.flatnonzero(self.final > self._forward.lasting_mean[-1])]

    def in_hindsight(self, times: Seconds, *, with_pending: bool = True) -> Floats:
        """The level at times within the training log, [rows, goals].

        Training's labels lack the pending conversions, so it asks for the level without them.
        """
        periods, levels = self.series.periods, self.smoothed
        if with_pending and self.held_up:
            floor = self._floor(periods, self._forward)
            is_recent = periods[:, None] > periods[-1] - np.divide(self.pending, self.width)
            levels = np.where(is_recent, np.fmax(levels, floor), levels)
        if not self.has_times:
            return np.tile(levels[-1], (len(times), 1))
        # A missing time is sorted last.
        return levels[(periods[1:] * self.width).searchsorted(times, "right")]

    def after(self, later: Series) -> Floats:
        """The level once the events `later` have come too."""
        series = self.series.plus(later).latest()
        # A steady fall may end at any time, and fresh events leave little lag to make up for.
        dynamics = [
            each._replace(drift=max(each.drift, abs(each.slant)), slant=0) for each in self.dynamics
        ]
        filtered = self._filtered(series, dynamics)
        return np.asarray(np.fmax(filtered.mean[-1], self._floor(series.periods, filtered)))

    @cached_property
    def _forward(self) -> Filtered:
        return self._filtered(self.series, self.dynamics)

    def _floor(self, periods: Periods, filtered: Filtered) -> Floats:
        """Each goal's earlier level, if it has fallen since and its parent has not. Else NaN."""
        return np.array([self._floor_of(g, periods, filtered) for g in range(len(self.goals))])

    def _floor_of(self, goal: int, periods: Periods, filtered: Filtered) -> float:
        back = min(self.pending[goal] / self.width, (periods[-1] - periods[0]) * 2 / 3)
        if back < 1:
            return np.nan
        before, then = (periods.searchsorted(periods[-1] - n * back, "right") - 1 for n in (2, 1))
        then = max(0, then, periods.searchsorted(self.tested_until, "right") - 1)
        earlier = np.minimum(filtered.mean, filtered.lasting_mean)[then]
        fall, parent = earlier - filtered.mean[-1], self.goals[goal].parent
        is_clear = fall[goal] > max(LEAST_PENDING_FALL, 2 * filtered.variance[then, goal] ** 0.5)
        is_shared = parent is not None and fall[parent] >= SHARED_FALL * fall[goal]
        began_before = before >= 0 and filtered.mean[before, goal] - earlier[goal] > fall[goal] / 2
        return float(earlier[goal]) if is_clear and not (is_shared or began_before) else np.nan

    def _filtered(self, series: Series, dynamics: Sequence[Dynamics]) -> Filtered:
        days = series.periods.astype(float) * (self.width / DAY)
        results = [
            filter_level(days, np.ascontiguousarray(series.sums[:, goal]), *each.of_filter)
            for goal, each in enumerate(dynamics)
        ]
        moments, log_likelihoods = zip(*results, strict=True)
        return Filtered._make([*np.stack(moments, axis=2), np.array(log_likelihoods)])


def _slants(series: Series, width: float) -> Floats:
    """Each goal's weighted least-squares slope of observed over expected positives, per day."""
    expected, positives = series.sums[:, :, EXPECTED], series.sums[:, :, POSITIVES]
    days = (series.periods[:, None] - series.periods[-1]) * (width / DAY)
    days = days - (days * expected).sum(axis=0) / (expected.sum(axis=0) + 1e-9)
    rates = expected.sum(axis=0) / (series.sums[:, :, TRIALS].sum(axis=0) + 1e-9)
    ratios = positives.sum(axis=0) / (expected.sum(axis=0) + 1e-9)
    information = (days**2 * expected).sum(axis=0) * ratios * (1 - rates) + 1
    return np.asarray((days * positives).sum(axis=0) / information)

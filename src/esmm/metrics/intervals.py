"""95% confidence intervals from influence functions (the infinitesimal jackknife).

They are what a bootstrap of the rows, or of whole groups, would converge to.
"""

import math
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

LEVEL = 0.95
_Z = NormalDist().inv_cdf((1 + LEVEL) / 2)

Interval = tuple[float, float]


class InfluenceSums:
    """Accumulates influences, [metrics, rows]. With groups, the errors are clustered by group."""

    def __init__(self, metrics: int, groups: int) -> None:
        self._by_group, self._squares = np.zeros((metrics, groups)), np.zeros(metrics)
        self._rows = 0

    def add(
        self,
        influence: NDArray[np.float64],
        group: NDArray[np.int32] | None,
        counts: NDArray[np.floating[Any]] | None = None,
    ) -> None:
        """With `counts`, each row's influence is the sum of so many independent, equal ones."""
        if group is None:
            of_one = influence if counts is None else influence / counts.clip(1)
            self._squares += np.einsum("fr,fr->f", influence, of_one)
            self._rows += influence.shape[1] if counts is None else round(float(counts.sum()))
            return
        with np.errstate(invalid="ignore"):
            for sums, of_metric in zip(self._by_group, influence, strict=True):
                np.add.at(sums, group, of_metric)

    def margins(self) -> list[float]:
        if self._rows:
            return [_margin(float(squares), self._rows) for squares in self._squares]
        return [margin_of(sums) for sums in self._by_group]


def margin_of(influence: NDArray[np.float64]) -> float:
    """Half an interval's width, given each independent unit's influence."""
    return _margin(float(np.square(influence).sum()), int(np.count_nonzero(influence)))


def interval(metric: str, value: float, margin: float) -> Interval | None:
    """An interval on the logit or log scale, to stay in range. None if the rows don't vary."""
    if not (math.isfinite(value) and margin > 1e-12):
        return None
    sides = np.array([-margin, margin])
    if metric not in ("logloss", "calibration"):  # the others lie between 0 and 1
        odds = value / (1 - value) * np.exp((sides / value / (1 - value)).clip(-50, 50))
        low, high = odds / (1 + odds)
    else:
        low, high = value * np.exp((sides / value).clip(-50, 50))
    return float(low), float(high)


def _margin(squares: float, units: int) -> float:
    if not squares:
        return 0
    if units < 2:
        return math.nan
    # This is the quantile of Student's t, by Fisher's expansion. It gives 7.2 in place of 12.7 for
    # two units, and is within 2% from five units on.
    degrees = units - 1
    quantile = (
        _Z + (_Z**3 + _Z) / (4 * degrees) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * degrees**2)
    )
    return quantile * math.sqrt(squares * units / degrees)

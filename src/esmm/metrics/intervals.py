"""95% intervals from influences: what resampling the rows, or whole groups, would converge to."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

LEVEL = 0.95
_Z = NormalDist().inv_cdf((1 + LEVEL) / 2)

Interval = tuple[float, float]


class Spread:
    """Sums influences, [figures, rows]. The rows of a group err together."""

    def __init__(self, figures: int, groups: int) -> None:
        self._of_groups, self._squares = np.zeros((figures, groups)), np.zeros(figures)
        self._rows = 0

    def add(self, influence: NDArray[np.float64], group: NDArray[np.int32] | None) -> None:
        if group is None:
            self._squares += np.einsum("fr,fr->f", influence, influence)
            self._rows += influence.shape[1]
            return
        with np.errstate(invalid="ignore"):
            for sums, own in zip(self._of_groups, influence, strict=True):
                np.add.at(sums, group, own)

    def margins(self) -> list[float]:
        if self._rows:
            return [_margin(float(squares), self._rows) for squares in self._squares]
        return [margin_of(sums) for sums in self._of_groups]


def margin_of(influence: NDArray[np.float64]) -> float:
    """Half an interval's width, given each independent unit's influence."""
    return _margin(float(np.square(influence).sum()), int(np.count_nonzero(influence)))


def interval(figure: str, value: float, margin: float) -> Interval | None:
    """On a scale that keeps it within the figure's range. None where the rows show no spread."""
    if not (math.isfinite(value) and margin > 1e-12):
        return None
    sides = np.array([-margin, margin])
    if figure.endswith("auc"):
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
    # Student's quantile, by Fisher's expansion. Two units get 7.2 for 12.7, and five are within 2%.
    free = units - 1
    quantile = _Z + (_Z**3 + _Z) / (4 * free) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * free**2)
    return quantile * math.sqrt(squares * units / free)

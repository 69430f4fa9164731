"""Model selection for a rate over time: a constant, a linear trend, a step or another shape."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.times import last_time

SAMPLE_ROWS = 100_000
# The deviance that a shape must gain over a constant rate. A step costs more, as many are tried.
TREND_COST, STEP_COST = 8, 13
COLLAPSE = 0.1  # a rate that falls below this share of its level has lost its labels

Floats = NDArray[np.float64]


class AgeBins(NamedTuple):
    """Periods of equal length, from a log's end back."""

    end: float
    width: float
    size: int

    def sums(self, time: Floats, *values: NDArray[np.floating]) -> Floats:
        """Sum each array of `values` by bin, as [values, bins]. Rows in no bin are left out."""
        age = (self.end - time) / self.width
        bin_of_row = np.where((age >= 0) & (age < self.size), age, self.size).astype(np.int64)
        return np.array(
            [np.bincount(bin_of_row, array, self.size + 1)[:-1] for array in values], float
        )


class Shape(NamedTuple):
    cost: float
    factors: Floats  # the rate's multiplier in each bin, from the youngest
    length: int = 0  # how many of the youngest bins have a changed rate


def end_and_span(time: Floats) -> tuple[float, float]:
    """The log's end and length in seconds, ignoring outliers. The length is 0 without times."""
    if np.isinf(end := last_time(time)):
        return end, 0
    return end, end - float(np.nanquantile(time[:: len(time) // SAMPLE_ROWS + 1], 0.001))


def steps(trials: Floats, positives: Floats) -> Iterator[Shape]:
    """For each edge between bins, the shape whose rate changes there in one step."""
    for length in range(1, len(trials)):
        since, before = (
            (positives[side].sum() + 0.5) / (trials[side].sum() + 1)
            for side in (slice(length), slice(length, None))
        )
        yield Shape(STEP_COST, np.where(np.arange(len(trials)) < length, since / before, 1), length)


def best_shape(trials: Floats, positives: Floats, shapes: Sequence[Shape]) -> Shape:
    """One of `shapes`, or a flat one where a constant or a linear trend explains enough."""
    shapes = [Shape(0, np.ones(len(trials))), *shapes]
    exposures = trials * np.array([shape.factors for shape in shapes])  # [shapes, bins]
    deviances = np.array([_deviances(exposures, positives, trend=trend) for trend in (False, True)])
    costs = np.array([shape.cost for shape in shapes]) + np.array([[0], [TREND_COST]])
    # Real rates vary from day to day beyond chance, and some shape would always fit that noise.
    dispersion = max(1, deviances.min() / max(np.count_nonzero(trials) - 3, 1))
    return shapes[int((deviances / dispersion + costs).min(axis=0).argmin())]


def _deviances(exposures: Floats, positives: Floats, *, trend: bool) -> Floats:
    """The deviance of a Poisson regression, by Newton's method, for each row of `exposures`."""
    time, slopes = np.linspace(-1, 1, len(positives)), np.zeros((len(exposures), 1))
    for _ in range(9 if trend else 1):
        expected = exposures * np.exp(slopes * time)
        expected *= positives.sum() / expected.sum(axis=1, keepdims=True)
        centred = time - expected @ time[:, None] / positives.sum()
        information = (expected * centred**2).sum(axis=1, keepdims=True) + 1e-9
        slopes += ((positives - expected) @ time[:, None] / information).clip(-1, 1)
    ratios = np.where(positives > 0, positives, 1) / np.maximum(expected, 1e-12)
    return np.asarray(2 * np.log(ratios) @ positives)

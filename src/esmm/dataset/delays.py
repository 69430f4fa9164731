"""Delayed conversions (after Chapelle, KDD 2014): how much of its chance each click has had."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import chunks
from esmm.features.store import written
from esmm.impressions.funnel import Labels
from esmm.impressions.labels import Labeller
from esmm.runtime.files import Scratch

BINS = 48
LEAST = 1e-6  # keeps logarithms finite
_EDGES = np.linspace(0, 1, BINS + 1) ** 3  # of the window; finest where most conversions come


class Delays(NamedTuple):
    window: float
    shares: NDArray[np.float64]  # of the conversions within the window, up to each of `_EDGES`

    def within(self, ages: NDArray[np.float64]) -> NDArray[np.float32]:
        """F(E). It is exactly 1 only for the ages that reach the window or are unknown."""
        fresh = np.interp(ages, self.window * _EDGES, self.shares).clip(LEAST, 1 - LEAST)
        return np.where(ages < self.window, fresh, 1).astype(np.float32)


def delays_of(labels: Labels, labeller: Labeller) -> Delays | None:
    if not labeller.settings.converted_at:
        return None
    pieces = chunks(len(labels.click))
    rows = np.concatenate([at.start + labels.conversion[at].nonzero()[0] for at in pieces])
    rows = rows[~np.isnan(labels.delay[rows])]
    window, ages = labeller.settings.window_seconds, labeller.end - labels.time[rows]
    return Delays(
        window, delay_distribution(labels.delay[rows], ages, labels.weight[rows], window)[1]
    )


def maturity(
    labels: Labels, delays: Delays | None, end: float, scratch: Scratch
) -> NDArray[np.float32]:
    if delays is None:
        return np.broadcast_to(np.float32(1), len(labels.click))
    return written(
        (delays.within(end - labels.time[at]) for at in chunks(len(labels.click))), scratch
    )


def delay_distribution(
    delays: NDArray[np.float32],
    ages: NDArray[np.float64],
    weights: NDArray[np.float32],
    window: float,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Times, and the share of delays up to each.

    Long delays are under-counted, since young rows can't show them. So each bin's share of the
    delays up to its end is taken from rows at least that old (Lynden-Bell's estimator).
    """
    edges = window * _EDGES
    shares = np.ones(BINS + 1)
    for at in range(BINS, 0, -1):
        old_enough = ages >= edges[at]
        by_end, by_start = (weights[old_enough & (delays <= e)].sum() for e in edges[[at, at - 1]])
        # Half a conversion on each side keeps a thin bin from zeroing all below it.
        prior = weights.mean() / 2 if len(weights) else 1
        shares[at - 1] = shares[at] * (by_start + prior) / (by_end + prior)
    return edges, shares

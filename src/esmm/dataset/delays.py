"""Delayed feedback, after Chapelle (KDD 2014).

A row's maturity is the chance that its delayed goal, if it happens at all, has been seen by now. It
is the delay distribution's CDF at the row's age.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import chunks
from esmm.features.store import written
from esmm.goals import delayed_goal
from esmm.impressions.funnel import Labels
from esmm.impressions.labels import Labeller
from esmm.runtime.files import Scratch

BINS = 48
LEAST = 1e-6  # keeps logarithms finite
_EDGES = np.linspace(0, 1, BINS + 1) ** 3  # shares of the window, finest where most events come


class Delays(NamedTuple):
    window: float
    shares: NDArray[np.float64]  # the CDF at each of `_EDGES`, among the events within the window

    def within(self, ages: NDArray[np.float64]) -> NDArray[np.float32]:
        """The CDF at `ages`. It is exactly 1 only for ages that reach the window or are unknown."""
        fresh = np.interp(ages, self.window * _EDGES, self.shares).clip(LEAST, 1 - LEAST)
        fresh[ages < 0] = LEAST  # the row is later than the last recorded event
        return np.where(ages < self.window, fresh, 1).astype(np.float32)


def delays_of(labels: Labels, labeller: Labeller) -> Delays | None:
    """Estimate the delayed goal's delay distribution, if the log gives its events' times."""
    if not labeller.settings.converted_at or (goal := delayed_goal(labeller.goals)) is None:
        return None
    positive = labels.positive[:, goal]
    rows = np.concatenate([c.start + np.flatnonzero(positive[c]) for c in chunks(len(positive))])
    rows = rows[~np.isnan(labels.delay[rows])]
    window, ages = labeller.settings.window_seconds, labeller.end - labels.time[rows]
    return Delays(
        window, delay_distribution(labels.delay[rows], ages, labels.weight[rows], window)[1]
    )


def maturity(
    labels: Labels, delays: Delays | None, end: float, scratch: Scratch
) -> NDArray[np.float32]:
    """Each row's maturity, where events were seen until the time `end`."""
    if delays is None:
        return np.broadcast_to(np.float32(1), len(labels.time))
    return written(
        (delays.within(end - labels.time[chunk]) for chunk in chunks(len(labels.time))), scratch
    )


def delay_distribution(
    delays: NDArray[np.float32],
    ages: NDArray[np.float64],
    weights: NDArray[np.float32],
    window: float,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The bins' edges, and the delays' CDF at each.

    Long delays are under-counted, since young rows can't show them. So each bin's share of the
    delays up to its end is taken from rows edge least that old (Lynden-Bell's estimator).
    """
    edges = window * _EDGES
    shares = np.ones(BINS + 1)
    for edge in range(BINS, 0, -1):
        old_enough = ages >= edges[edge]
        by_end, by_start = (
            weights[old_enough & (delays <= e)].sum() for e in edges[[edge, edge - 1]]
        )
        # Half a conversion on each side keeps a thin bin from zeroing all below it.
        prior = weights.mean() / 2 if len(weights) else 1
        shares[edge - 1] = shares[edge] * (by_start + prior) / (by_end + prior)
    return edges, shares

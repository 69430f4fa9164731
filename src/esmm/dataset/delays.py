"""Delayed feedback, after Chapelle (KDD 2014).

A row's maturity is the chance that a goal, if it happens at all, has been seen by now. It is the
delay distribution's CDF at the row's age.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import chunks
from esmm.features.store import written
from esmm.goals import Goal
from esmm.impressions.funnel import Labels
from esmm.impressions.labels import Labeller
from esmm.runtime.files import Scratch

BINS = 48
LEAST = 1e-6  # keeps logarithms finite
_EDGES = np.linspace(0, 1, BINS + 1) ** 3  # shares of the window, finest where most events come


class Delays(NamedTuple):
    window: float
    # For each goal whose events have times: the CDF at each of `_EDGES`, among those in the window.
    shares: Mapping[int, Sequence[float]]

    def within(self, goals: Sequence[Goal], ages: NDArray[np.float64]) -> NDArray[np.float32]:
        """Each goal's maturity at `ages`, once its parent has been seen, [rows, goals].

        For a goal with times, it is exactly 1 only at ages that reach the window or are unknown.
        """
        maturity = np.ones((len(ages), len(goals)), np.float32)
        seen = {g: np.interp(ages, self.window * _EDGES, cdf) for g, cdf in self.shares.items()}
        for goal, share in seen.items():
            parent = goals[goal].parent
            of_parent = seen[parent].clip(LEAST) if parent in seen else 1
            fresh = (share / of_parent).clip(LEAST, 1 - LEAST)
            fresh[ages < 0] = LEAST  # the row is later than the last recorded event
            maturity[:, goal] = np.where(ages < self.window, fresh, 1)
        return maturity


def has_times(delays: Delays | None, goal: int) -> bool:
    return delays is not None and goal in delays.shares


def delays_of(labels: Labels, labeller: Labeller) -> Delays | None:
    """Estimate the delay distribution of each goal whose events' times the log gives."""
    window, shares = labeller.settings.window_seconds, {}
    for goal in labeller.timed_goals:
        positive, delay = labels.positive[:, goal], labels.delay[:, goal]
        rows = np.concatenate(
            [c.start + np.flatnonzero(positive[c]) for c in chunks(len(positive))]
        )
        rows = rows[~np.isnan(delay[rows])]
        ages = labeller.end - labels.time[rows]
        shares[goal] = delay_distribution(delay[rows], ages, labels.weight[rows], window)[
            1
        ].tolist()
    return Delays(window, shares) if shares else None


def maturity(
    labels: Labels, delays: Delays | None, labeller: Labeller, scratch: Scratch
) -> NDArray[np.float32]:
    """Each row's maturity for each goal, as of when the log's events were last seen."""
    if delays is None:
        return np.broadcast_to(np.float32(1), labels.positive.shape)
    ages = (labeller.end - labels.time[chunk] for chunk in chunks(len(labels.time)))
    return written((delays.within(labeller.goals, each) for each in ages), scratch)


def delay_distribution(
    delays: NDArray[np.float32],
    ages: NDArray[np.float64],
    weights: NDArray[np.float32],
    window: float,
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The bins' edges, and the delays' CDF at each.

    Long delays are under-counted, since young rows can't show them. So each bin's share of the
    delays up to its end is taken from rows at least that old (Lynden-Bell's estimator).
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

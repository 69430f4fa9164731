"""Delayed conversions (after Chapelle, KDD 2014): how much of its chance each click has had."""

import numpy as np
from numpy.typing import NDArray

from esmm import progress
from esmm.data.labels import Labeller, Labels
from esmm.features.encoded import chunks
from esmm.features.store import written
from esmm.files import Scratch

BINS = 48
LEAST = 1e-6  # keeps logarithms finite


def maturity(labels: Labels, labeller: Labeller, scratch: Scratch) -> NDArray[np.float32]:
    """F(E): the share of conversions within the window that come within each row's age E.

    It is exactly 1 for the rows that are as old as the window, and only for those.
    """
    rows = len(labels.click)
    if not labeller.settings.converted_at:
        return np.broadcast_to(np.float32(1), rows)
    window, end = labeller.settings.window_seconds, labeller.end
    converted = np.concatenate(
        [at.start + labels.conversion[at].nonzero()[0] for at in chunks(rows)]
    )
    if (oldest := end - labels.time.min()) < window:
        progress.notice(
            f"No row is as old as the window, so pCVR covers only the first {oldest / 3600:,.0f} h."
        )
    edges, shares = delay_distribution(
        labels.delay[converted], end - labels.time[converted], labels.weight[converted], window
    )

    def of(ages: NDArray[np.float64]) -> NDArray[np.float32]:
        fresh = np.interp(ages, edges, shares).clip(LEAST, 1 - LEAST)
        return np.where(ages >= window, 1, fresh).astype(np.float32)

    return written((of(end - labels.time[at]) for at in chunks(rows)), scratch)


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
    edges = window * np.linspace(0, 1, BINS + 1) ** 3  # finest where most conversions come
    shares = np.ones(BINS + 1)
    for at in range(BINS, 0, -1):
        old_enough = ages >= edges[at]
        by_end, by_start = (weights[old_enough & (delays <= e)].sum() for e in edges[[at, at - 1]])
        # Half a conversion on each side keeps a thin bin from zeroing all below it.
        prior = weights.mean() / 2 if len(weights) else 1
        shares[at - 1] = shares[at] * (by_start + prior) / (by_end + prior)
    return edges, shares

"""Conversions that have not come yet, in a log that doesn't say when conversions come.

Recent clicks then convert less, which looks like a falling rate. The two are told apart by shape:
pending conversions lower only the last `--window`, and leave the clicks alone.
"""

from dataclasses import replace

import numpy as np

from esmm.data.parsing.times import DAY
from esmm.dataset.dataset import Dataset
from esmm.dataset.delays import LEAST
from esmm.dataset.timeline import (
    STEP_COST,
    AgeBins,
    Floats,
    Shape,
    best_shape,
    end_and_span,
    steps,
)
from esmm.features.encoded import chunks
from esmm.features.store import written
from esmm.runtime import progress
from esmm.runtime.files import Scratch

BINS_IN_WINDOW, WINDOWS = 14, 4  # looked at, from the log's end back
SHORTEST_LOG = 2 * DAY  # in a shorter one, a fall can't be told from the hours' own rates
SETTLED = 0.99  # a row that has had this much of its chance to convert counts as mature
LEAST_LOSS = 0.1  # of the youngest rows' conversions
SHARED_FALL = 0.25  # of the conversions' fall, on the log scale, by which clicks share it
DELAY_COST = 10  # in deviance, as the other shapes' costs are


def with_pending_conversions(dataset: Dataset, window: float, scratch: Scratch) -> Dataset:
    """With each row's maturity estimated from the fall in conversions, where there is one."""
    time = dataset.labels.time
    end, span = end_and_span(time)
    if span < SHORTEST_LOG:
        return dataset
    width = min(window, 2 / 3 * span) / BINS_IN_WINDOW
    bins = AgeBins(end, width, int(min(WINDOWS * BINS_IN_WINDOW, np.ceil(span / width))))
    rows, clicks, conversions = _funnel_by_age(dataset, bins)
    if (seen := _recent_fall(clicks, conversions)) is None:
        return dataset
    of_clicks = _recent_fall(rows, clicks)
    if of_clicks is not None and np.log(of_clicks).sum() < SHARED_FALL * np.log(seen).sum():
        return dataset

    seen[seen > SETTLED] = 1
    progress.warn(
        f"Clicks of the last {np.count_nonzero(seen < 1) * width / DAY:.1f} days convert less, "
        f"down to {seen[0]:.0%} of the earlier rate, and the click rate has not fallen with them. "
        "Their conversions are probably still pending, so pCVR takes its level from the earlier "
        "rows. Give the conversions' times with --converted-at. If conversions come at once and "
        "the fall is real, say so with --window 1h."
    )
    ages = (np.arange(bins.size) + 0.5) * width
    pieces = (
        np.nan_to_num(np.interp(end - time[at], ages, seen), nan=1).clip(LEAST).astype(np.float32)
        for at in chunks(len(time))
    )
    return replace(dataset, maturity=written(pieces, scratch))


def _funnel_by_age(dataset: Dataset, bins: AgeBins) -> Floats:
    """Rows, clicks and conversions, [3, bins], in units of a typical click's weight."""
    labels, counts = dataset.labels, np.zeros((3, bins.size))
    for at in chunks(len(dataset)):
        weight = labels.weight[at]
        counts += bins.sums(
            labels.time[at], weight, weight * labels.click[at], weight * labels.conversion[at]
        )
    return counts * dataset.funnel.clicks / (dataset.funnel.click_weight or 1)


def _recent_fall(trials: Floats, positives: Floats) -> Floats | None:
    """Each bin's rate over the rate before the fall, if a fall within the window fits best."""
    if not positives[BINS_IN_WINDOW:].any():
        return None
    ages = np.arange(len(trials)) + 0.5
    delays = [
        Shape(
            DELAY_COST, 1 - share * np.exp(-ages / mean) * (ages < BINS_IN_WINDOW), BINS_IN_WINDOW
        )
        for share in np.linspace(0.2, 1, 5)  # of the conversions, that don't come at once
        for mean in np.geomspace(0.3, BINS_IN_WINDOW / 2, 16)
    ]
    long_slides = [
        Shape(STEP_COST, np.exp(-depth * np.maximum(1 - ages / length, 0)), length)
        for length in range(BINS_IN_WINDOW + 1, len(ages))
        for depth in (0.25, 0.5, 1, 1.5)
    ]
    best = best_shape(trials, positives, [*delays, *long_slides, *steps(trials, positives)])
    is_recent_fall = best.length <= BINS_IN_WINDOW and best.factors[0] < 1 - LEAST_LOSS
    return best.factors if is_recent_fall else None

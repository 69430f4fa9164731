"""Conversions that have not come yet, in a log that doesn't say when conversions come.

Recent clicks then convert less, which looks like a falling rate. The two are told apart by shape:
pending conversions lower only the last `--window`, and leave the clicks alone.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm import progress
from esmm.data.times import DAY, last_time
from esmm.features.dataset import Dataset
from esmm.features.delays import LEAST
from esmm.features.encoded import chunks
from esmm.features.store import written
from esmm.files import Scratch

BINS_IN_WINDOW, WINDOWS = 14, 4  # looked at, from the log's end back
SHORTEST_LOG = 2 * DAY  # in a shorter one, a fall can't be told from the hours' own rates
SETTLED = 0.99  # a row that has had this much of its chance to convert counts as mature
LEAST_LOSS = 0.1  # of the youngest rows' conversions
SHARED_FALL = 0.25  # of the conversions' fall, on the log scale, by which clicks share it
# What each shape must gain in deviance over a constant rate. A search of many steps asks more.
TREND_COST, DELAY_COST, STEP_COST = 8, 10, 13

Floats = NDArray[np.float64]


class _Shape(NamedTuple):
    cost: float
    factors: Floats  # of the rate, for each bin from the youngest
    is_recent: bool  # whether it lies within the window


def with_pending_conversions(dataset: Dataset, window: float, scratch: Scratch) -> Dataset:
    """With each row's maturity estimated from the fall in conversions, where there is one."""
    time = dataset.labels.time
    if np.isinf(end := last_time(time)):
        return dataset
    span = end - np.nanquantile(time[:: len(time) // 100_000 + 1], 0.001)
    if not span >= SHORTEST_LOG:
        return dataset
    width = min(window, 2 / 3 * span) / BINS_IN_WINDOW
    bins = int(min(WINDOWS * BINS_IN_WINDOW, np.ceil(span / width)))
    rows, clicks, conversions = _counts_by_age(dataset, end, width, bins)
    seen = _recent_fall(clicks, conversions)
    if seen is None:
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
    ages = (np.arange(bins) + 0.5) * width
    pieces = (
        np.nan_to_num(np.interp(end - time[at], ages, seen), nan=1).clip(LEAST).astype(np.float32)
        for at in chunks(len(time))
    )
    return replace(dataset, maturity=written(pieces, scratch))


def _counts_by_age(dataset: Dataset, end: float, width: float, bins: int) -> Floats:
    """Rows, clicks and conversions, [3, bins], in units of a typical click's weight."""
    labels, counts = dataset.labels, np.zeros((3, bins + 1))
    for at in chunks(len(dataset)):
        age = (end - labels.time[at]) / width
        of_row = np.where((age >= 0) & (age < bins), age, bins).astype(np.int64)
        reached = np.ones_like(labels.click[at]), labels.click[at], labels.conversion[at]
        counts += [np.bincount(of_row, labels.weight[at] * rows, bins + 1) for rows in reached]
    return counts[:, :bins] * dataset.funnel.clicks / (dataset.funnel.click_weight or 1)


def _recent_fall(trials: Floats, positives: Floats) -> Floats | None:
    """Each bin's rate over the rate before the fall, if a fall within the window fits best."""
    if not positives[BINS_IN_WINDOW:].any():
        return None
    shapes = list(_shapes(trials, positives))
    factors = np.array([shape.factors for shape in shapes])  # [shapes, bins]
    deviances = np.array([_deviances(trials * factors, positives, trend) for trend in (0, 1)])
    costs = np.array([shape.cost for shape in shapes]) + np.array([[0], [TREND_COST]])
    # Real rates vary from day to day beyond chance, and every shape would else fit that noise.
    dispersion = max(1, deviances.min() / max(np.count_nonzero(trials) - 3, 1))
    best = shapes[(deviances / dispersion + costs).min(axis=0).argmin()]
    return best.factors if best.is_recent and best.factors[0] < 1 - LEAST_LOSS else None


def _shapes(trials: Floats, positives: Floats) -> Iterator[_Shape]:
    ages = np.arange(len(trials)) + 0.5
    is_young = ages < BINS_IN_WINDOW
    yield _Shape(0, np.ones(len(ages)), False)
    for delayed in np.linspace(0.2, 1, 5):  # the share of conversions that don't come at once
        for mean_delay in np.geomspace(0.3, BINS_IN_WINDOW / 2, 16):
            yield _Shape(DELAY_COST, 1 - delayed * np.exp(-ages / mean_delay) * is_young, True)
    for start in range(1, len(ages)):
        since, before = (
            (positives[at].sum() + 0.5) / (trials[at].sum() + 1)
            for at in (slice(start), slice(start, None))
        )
        step = np.where(ages < start, since / before, 1)
        yield _Shape(STEP_COST, step, start <= BINS_IN_WINDOW)
        for depth in (0.25, 0.5, 1, 1.5) if start > BINS_IN_WINDOW else ():
            yield _Shape(STEP_COST, np.exp(-depth * np.maximum(1 - ages / start, 0)), False)


def _deviances(exposures: Floats, positives: Floats, trend: int) -> Floats:
    """Of a Poisson fit for each row of `exposures`, with a level and perhaps a linear trend."""
    time, slopes = np.linspace(-1, 1, len(positives)), np.zeros((len(exposures), 1))
    for _ in range(1 + 8 * trend):
        expected = exposures * np.exp(slopes * time)
        expected *= positives.sum() / expected.sum(axis=1, keepdims=True)
        centred = time - expected @ time[:, None] / positives.sum()
        information = (expected * centred**2).sum(axis=1, keepdims=True) + 1e-9
        slopes += (((positives - expected) @ time[:, None]) / information).clip(-1, 1)
    ratios = np.where(positives > 0, positives, 1) / np.maximum(expected, 1e-12)
    return np.asarray(2 * np.log(ratios) @ positives)

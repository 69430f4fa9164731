"""Conversions that have not come yet, in a log that doesn't say when conversions come.

Recent clicks then convert less, which looks like a falling rate. The two are told apart by shape:
pending conversions lower only the last `--window`, and leave the clicks alone.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.times import DAY
from esmm.dataset.dataset import Dataset
from esmm.dataset.delays import LEAST
from esmm.dataset.timeline import (
    COLLAPSE,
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
from esmm.goals import CONVERSION, title_of
from esmm.runtime import progress
from esmm.runtime.files import Scratch

BINS_IN_WINDOW, WINDOWS = 14, 4  # the test looks at the log's last `WINDOWS` windows
SHORTEST_LOG = 2 * DAY  # in a shorter log, a fall can't be told from the time of day's effect
SETTLED = 0.99  # a row that has had this much of its chance to convert counts as mature
LEAST_LOSS = 0.1  # a smaller fall in the youngest rows' rate is ignored
SHARED_FALL = 0.25  # the fall is real if the parent's rate shows this much of it, on the log scale
WEEKLY_FALL = 0.5  # it is the weekdays' effect if the same days of the week before show this much
DELAY_COST = 8  # in deviance, as the other shapes' costs are


def with_pending_conversions(
    dataset: Dataset, window: float, are_prompt: Mapping[int, bool], scratch: Scratch
) -> Dataset:
    """Estimate each row's maturity from a recent fall in a goal's rate, if it has one.

    `are_prompt` has the goals to test. Where a goal's events are known to be prompt, a fall is real
    unless they stop altogether.
    """
    time = dataset.labels.time
    end, span = end_and_span(time)
    if span < SHORTEST_LOG:
        return dataset
    width = min(window, 2 / 3 * span) / BINS_IN_WINDOW
    bins = AgeBins(end, width, int(min(WINDOWS * BINS_IN_WINDOW, np.ceil(span / width))))
    falls = {
        goal: _pending(dataset, goal, bins, are_prompt=are_prompt[goal]) for goal in are_prompt
    }
    if not (curves := {goal: seen for goal, seen in falls.items() if seen is not None}):
        return dataset
    ages = (np.arange(bins.size) + 0.5) * width

    def maturity_of(rows: slice) -> NDArray[np.float32]:
        maturity = dataset.maturity[rows].copy()
        for goal, seen in curves.items():
            maturity[:, goal] = np.nan_to_num(np.interp(end - time[rows], ages, seen), nan=1)
        return maturity.clip(LEAST)

    return replace(dataset, maturity=written(map(maturity_of, chunks(len(time))), scratch))


def _pending(dataset: Dataset, index: int, bins: AgeBins, *, are_prompt: bool) -> Floats | None:
    """The share of a goal's events that has been seen at each age, if some are pending."""
    (trials, positives), width = _counts_by_age(dataset, index, bins), bins.width
    seen = _recent_fall(trials, positives)
    if seen is None or (are_prompt and seen[0] > COLLAPSE):
        return None
    goal, parent_name = dataset.goals[index], "impression"
    if goal.parent is not None:
        parent_name = dataset.goals[goal.parent].name
        parent_trials, parent_positives = _counts_by_age(dataset, goal.parent, bins)
        if _shares_fall(seen, parent_trials, parent_positives, SHARED_FALL):
            return None
    week = round(7 * DAY / width)
    if 0 < week <= bins.size - 2 * BINS_IN_WINDOW + 1 and _shares_fall(
        seen[:-week], trials[week:], positives[week:], WEEKLY_FALL
    ):
        return None

    seen[seen > SETTLED] = 1
    flag = "--converted-at" if goal == CONVERSION else "--events"
    progress.warn(
        f"{parent_name.capitalize()}s of the last {np.count_nonzero(seen < 1) * width / DAY:.1f} "
        f"days convert less, down to {seen[0]:.0%} of the earlier rate, and the {parent_name} rate "
        f"has not fallen with them. Their {goal.plural} are probably still pending, so "
        f"p{title_of(goal.rate)} is calibrated on the earlier rows. Give their times with {flag}. "
        f"If {goal.plural} come at once and the fall is real, say so with --window 1h."
    )
    return seen


def days_without_clicks(dataset: Dataset) -> float:
    """For how many of its last days the log has next to no clicks."""
    end, span = end_and_span(dataset.labels.time)
    if span < SHORTEST_LOG:
        return 0
    bins = AgeBins(end, span / (WINDOWS * BINS_IN_WINDOW), WINDOWS * BINS_IN_WINDOW)
    trials, positives = _counts_by_age(dataset, 0, bins)
    if not positives.any():
        return 0
    best = best_shape(trials, positives, list(steps(trials, positives)))
    return best.length * bins.width / DAY if best.factors[0] < COLLAPSE else 0


def _counts_by_age(dataset: Dataset, goal: int, bins: AgeBins) -> Floats:
    """A goal's trials and positives, [2, bins], in units of a typical click's weight."""
    labels, funnel, counts = dataset.labels, dataset.funnel, np.zeros((2, bins.size))
    for chunk in chunks(len(dataset)):
        rows = dataset.eligible(goal, np.arange(chunk.start, chunk.stop))
        positive, weight, _ = dataset.trials(goal, rows)
        counts += bins.sums(labels.time[rows], weight, weight * positive)
    # Rows of counts are overdispersed, so each is worth far fewer than its clicks.
    return counts * funnel.clicks / (funnel.click_weight or 1)


def _shares_fall(factors: Floats, trials: Floats, positives: Floats, share: float) -> bool:
    """Whether this rate, too, is clearly lower in the bins where `factors` are below 1."""
    falls, earlier = -np.log(factors), slice(BINS_IN_WINDOW, None)
    weights = falls.clip(0, 1) / falls.clip(0, 1).max()
    observed = weights @ positives + 0.5
    earlier_positives = positives[earlier].sum() + 0.5
    expected = weights @ trials * earlier_positives / (trials[earlier].sum() + 1) + 0.5
    standard_error = np.sqrt(1 / expected + 1 / earlier_positives)
    least = max(share * np.average(falls, weights=weights), 2 * standard_error)
    return bool(np.log(expected / observed) > least)


def _recent_fall(trials: Floats, positives: Floats) -> Floats | None:
    """Each bin's rate over the rate before the fall, if a fall within the window fits best."""
    if not positives[BINS_IN_WINDOW:].any():
        return None
    ages = np.arange(len(trials)) + 0.5
    delays = [
        Shape(
            DELAY_COST, 1 - share * np.exp(-ages / mean) * (ages < BINS_IN_WINDOW), BINS_IN_WINDOW
        )
        for share in np.linspace(0.2, 1, 5)  # the share of events that don't come at once
        for mean in np.geomspace(0.3, BINS_IN_WINDOW / 2, 16)
    ]
    # No event comes sooner than `soonest`, as where an order counts only once it has shipped.
    ramps = [
        Shape(STEP_COST, ((ages - soonest) / (latest - soonest)).clip(0.01, 1), BINS_IN_WINDOW)
        for latest in range(2, BINS_IN_WINDOW + 1)
        for soonest in range(latest - 1)
    ]
    long_slides = [
        Shape(STEP_COST, np.exp(-depth * np.maximum(1 - ages / length, 0)), length)
        for length in range(BINS_IN_WINDOW + 1, len(ages))
        for depth in (0.25, 0.5, 1, 1.5)
    ]
    best = best_shape(trials, positives, [*delays, *ramps, *long_slides, *steps(trials, positives)])
    is_recent_fall = best.length <= BINS_IN_WINDOW and best.factors[0] < 1 - LEAST_LOSS
    return best.factors if is_recent_fall else None

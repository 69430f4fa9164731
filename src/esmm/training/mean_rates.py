"""A model's mean predicted rates, and the shifts that bring them to the observed ones."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.times import DAY
from esmm.dataset.dataset import NO_FOLD, Dataset
from esmm.dataset.splits import Split
from esmm.dataset.timeline import COLLAPSE, AgeBins, best_shape, end_and_span, steps
from esmm.features.encoded import chunks
from esmm.training.held_out import HeldOut, sigmoid
from esmm.training.statistics.tasks import Task, tasks_of
from esmm.training.trainable import Trainable

SAMPLE_ROWS = 40_000  # predictions vary far less than labels, so this many settle their mean
MOST_STEPS, MOST_BINS = 25, 60
SHORTEST_CHANGE = 2 * DAY  # a shorter change of rate may be just one odd day
SMALLEST_CHANGE = 0.1  # in the logarithm of the rate
LEAST_POSITIVES, LEAST_MATURITY = 10, 0.5
SHARED_STEP_COST = 2  # in deviance, as in Akaike's criterion

Floats = NDArray[np.float64]


class MeanRate(NamedTuple):
    """One goal's logits for a weighted sample of its eligible rows."""

    task: Task
    logits: Floats
    weights: Floats

    @property
    def predicted(self) -> float:
        return self._mean_and_slope(0)[0]

    def shift_to(self, rate: float) -> float:
        """What must be added to the logits to make their mean probability `rate`."""
        shift = 0.0
        for _ in range(MOST_STEPS):
            mean, slope = self._mean_and_slope(shift)
            shift += (step := min(0.5, max(-0.5, (rate - mean) / (slope + 1e-12))))
            if abs(step) < 1e-5:
                break
        return shift

    def _mean_and_slope(self, shift: float) -> tuple[float, float]:
        rates = sigmoid(self.logits + shift)
        mean, slope = np.average([rates, rates * (1 - rates)], axis=1, weights=self.weights)
        return float(mean), float(slope)


def mean_rates(trainable: Trainable, dataset: Dataset, calibration: Floats) -> dict[int, MeanRate]:
    """By the goal's index. A goal with no eligible rows is left out."""
    everything, means = Split.whole(dataset, trainable.network.members), {}
    for task in tasks_of(dataset):
        rows = task.sample(SAMPLE_ROWS)
        _, weight, maturity = task.trials(rows)
        if weight.any():
            logits = HeldOut.of(trainable, everything, rows).logits(task.index, calibration)
            means[task.index] = MeanRate(task, logits, weight * maturity)
    return means


def change_point_shifts(trainable: Trainable, dataset: Dataset, calibration: Floats) -> Floats:
    """What to add to each goal's logit where its rate has changed in one step, and stayed there.

    The additive model fits a linear trend, which falls short of a late step and overshoots an early
    one.
    """
    end, span = end_and_span(dataset.labels.time)
    width = max(span / MOST_BINS, DAY / 2)
    bins, shifts = AgeBins(end, width, int(np.ceil(span / width))), np.zeros(len(dataset.goals))
    # Rows are scored as later ones will be: with the statistics of all folds, at the log's end.
    as_scored = replace(dataset, folds=np.broadcast_to(np.uint8(NO_FOLD), len(dataset)))
    everything = Split.whole(as_scored, trainable.network.members)
    # An error in a young row's estimated maturity would look like a change. Without the events'
    # times, the maturity was estimated from these very rates.
    least_maturity = LEAST_MATURITY if trainable.settings.converted_at else 1
    lengths: dict[int | None, int] = {}  # of each goal's change, which its children may share
    for task in tasks_of(dataset):
        trials, positives = _counts_by_age(task, bins, least_maturity)
        of_parent = lengths.get(task.goal.parent, 0)
        # Scoring rows takes time, and most logs show no step even in their raw rates.
        if not positives.any() or not _bins_since_change(trials, positives, width, of_parent):
            continue
        rows = task.sample(SAMPLE_ROWS)
        (_, weight, maturity), time = task.trials(rows), dataset.labels.time[rows]
        logits = HeldOut.of(trainable, everything, rows).logits(task.index, calibration)
        weight = weight * maturity * (maturity >= least_maturity)
        sampled, predicted = bins.sums(time, weight, weight * sigmoid(logits))
        expected = trials * predicted / np.maximum(sampled, 1e-12)
        length = _bins_since_change(expected, positives * (expected > 0), width, of_parent)
        if length:
            is_recent = (time <= end) & (time > end - length * width)
            rate = positives[:length].sum() / trials[:length].sum()
            shifts[task.index] = MeanRate(task, logits[is_recent], weight[is_recent]).shift_to(rate)
            lengths[task.index] = length
    return shifts


def _counts_by_age(task: Task, bins: AgeBins, least_maturity: float) -> Floats:
    """The trials and the positives, [2, bins]."""
    counts = np.zeros((2, bins.size))
    for chunk in chunks(len(task.dataset)):
        rows = task.eligible(np.arange(chunk.start, chunk.stop))
        positive, weight, maturity = task.trials(rows)
        weight = weight * (maturity >= least_maturity)
        counts += bins.sums(task.dataset.labels.time[rows], weight * maturity, weight * positive)
    return counts


def _bins_since_change(trials: Floats, positives: Floats, width: float, of_parent: int) -> int:
    """Returns 0 where the rate has not changed in a step.

    Less evidence is needed for a step in the same bin as the parent goal's, `of_parent`.
    """
    candidates = [
        step._replace(cost=SHARED_STEP_COST) if step.length == of_parent else step
        for step in steps(trials, positives)
        if step.length * width >= SHORTEST_CHANGE
        and positives[: step.length].sum() >= LEAST_POSITIVES
        and step.factors[0] > COLLAPSE
    ]
    best = best_shape(trials, positives, candidates)
    return best.length if abs(np.log(best.factors[0])) > SMALLEST_CHANGE else 0

"""How high a model's rates lie over a whole log, beside how high they should."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.times import DAY
from esmm.dataset.dataset import NO_FOLD, Dataset
from esmm.dataset.splits import Split
from esmm.dataset.timeline import AgeBins, best_shape, end_and_span, steps
from esmm.features.encoded import chunks
from esmm.model.trainable import Trainable
from esmm.training.held_out import HeldOut, sigmoid
from esmm.training.statistics.tasks import Task, tasks_of

SAMPLE_ROWS = 40_000  # predictions vary far less than labels, so these settle their mean
MOST_BINS = 60
SHORTEST_LEVEL, LEAST_STEP = 2 * DAY, 0.1  # a briefer change may be one odd day; in log rate
STEPS = 25

Floats = NDArray[np.float64]


class Level(NamedTuple):
    """Of clicks, or of conversions."""

    task: Task
    logits: Floats
    weights: Floats

    @property
    def predicted(self) -> float:
        return self._means(0)[0]

    def shift_to(self, rate: float) -> float:
        """What the logits need added for that mean."""
        shift = 0.0
        for _ in range(STEPS):
            mean, fisher_weight = self._means(shift)
            shift += (step := min(0.5, max(-0.5, (rate - mean) / (fisher_weight + 1e-12))))
            if abs(step) < 1e-5:
                break
        return shift

    def _means(self, shift: float) -> tuple[float, float]:
        """Of the rates, and of their slopes."""
        rates = sigmoid(self.logits + shift)
        mean, fisher_weight = np.average([rates, rates * (1 - rates)], axis=1, weights=self.weights)
        return float(mean), float(fisher_weight)


def levels(trainable: Trainable, dataset: Dataset, blend: Floats) -> dict[int, Level]:
    """By the stage's index. A stage that no row has tried is left out."""
    everything, found = Split.whole(dataset, trainable.network.members), {}
    for stage, task in enumerate(tasks_of(dataset)):
        rows = task.sample(SAMPLE_ROWS)
        _, weight, maturity = task.trials(rows)
        if weight.any():
            logits = HeldOut.of(trainable, everything, rows).parts[stage] @ blend[stage]
            found[stage] = Level(task, logits, weight * maturity)
    return found


def recent_shifts(trainable: Trainable, dataset: Dataset, blend: Floats) -> Floats:
    """What each stage's logit needs added where its rate has stepped to a new level.

    The additive model follows a linear trend, which falls short of a late step and overshoots an
    early one.
    """
    end, span = end_and_span(dataset.labels.time)
    width = max(span / MOST_BINS, DAY / 2)
    bins, shifts = AgeBins(end, width, int(np.ceil(span / width))), np.zeros(2)
    # Rows are scored as later ones will be: with the statistics of all folds, at the log's end.
    as_scored = replace(dataset, folds=np.broadcast_to(np.uint8(NO_FOLD), len(dataset)))
    everything = Split.whole(as_scored, trainable.network.members)
    for stage, task in enumerate(tasks_of(dataset)):
        observed = np.zeros((2, bins.size))
        for at in chunks(len(dataset)):
            rows = task.own(np.arange(at.start, at.stop))
            hit, weight, maturity = task.trials(rows)
            observed += bins.sums(dataset.labels.time[rows], weight * maturity, weight * hit)
        trials, positives = observed
        # Scoring rows is dear, and most logs show no step even in their raw rates.
        if not positives.any() or not _step_length(trials, positives, width):
            continue
        rows = task.sample(SAMPLE_ROWS)
        (_, weight, maturity), time = task.trials(rows), dataset.labels.time[rows]
        logits = HeldOut.of(trainable, everything, rows).parts[stage] @ blend[stage]
        weight = weight * maturity
        sampled, predicted = bins.sums(time, weight, weight * sigmoid(logits))
        expected = trials * predicted / np.maximum(sampled, 1e-12)
        if length := _step_length(expected, positives * (expected > 0), width):
            since = (time <= end) & (time > end - length * width)
            rate = positives[:length].sum() / trials[:length].sum()
            shifts[stage] = Level(task, logits[since], weight[since]).shift_to(rate)
    return shifts


def _step_length(trials: Floats, positives: Floats, width: float) -> int:
    """How many bins a new level has lasted, or 0."""
    lasting = [step for step in steps(trials, positives) if step.length * width >= SHORTEST_LEVEL]
    best = best_shape(trials, positives, lasting)
    return best.length if abs(np.log(best.factors[0])) > LEAST_STEP else 0

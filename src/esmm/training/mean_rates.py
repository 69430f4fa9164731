"""A model's mean predicted rates, and the shifts that bring them to the observed ones."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import NO_FOLD, Dataset
from esmm.dataset.splits import Split
from esmm.training.held_out import HeldOut, sigmoid
from esmm.training.statistics.tasks import Task, tasks_of
from esmm.training.trainable import Trainable

SAMPLE_ROWS = 40_000  # predictions vary far less than labels, so this many settle their mean
MOST_STEPS = 25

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
    return {
        task.index: MeanRate(task, sample[0].logits(task.index, calibration), sample[1])
        for task in tasks_of(dataset)
        if (sample := scored_sample(trainable, task))
    }


def scored_sample(trainable: Trainable, task: Task) -> tuple[HeldOut, Floats] | None:
    """Score a sample of a goal's eligible rows, and return it with its weights."""
    dataset, rows = task.dataset, task.sample(SAMPLE_ROWS)
    _, weight, maturity = task.trials(rows)
    if not weight.any():
        return None
    if dataset.labels.has_counts:
        # A few large rows may hold most impressions. Out of fold, their luck would set the mean.
        all_folds = np.broadcast_to(np.uint8(NO_FOLD), len(dataset))
        features = dataset.features._replace(content=None)
        dataset = replace(dataset, folds=all_folds, features=features)
    everything = Split.whole(dataset, trainable.network.members)
    return HeldOut.of(trainable, everything, rows, goal=task.index), weight * maturity

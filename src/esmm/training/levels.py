"""How high a model's rates lie over a whole log, beside how high they should."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.dataset import Dataset
from esmm.model.model import Model
from esmm.training.held_out import HeldOut, sigmoid
from esmm.training.splits import Split
from esmm.training.statistics.tasks import Task, tasks_of

SAMPLE_ROWS = 40_000  # predictions vary far less than labels, so these settle their mean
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
            mean, sway = self._means(shift)
            shift += min(0.5, max(-0.5, (rate - mean) / (sway + 1e-12)))
        return shift

    def _means(self, shift: float) -> tuple[float, float]:
        rates, total = sigmoid(self.logits + shift), self.weights.sum()
        return float(self.weights @ rates / total), float(
            self.weights @ (rates * (1 - rates)) / total
        )


def levels(model: Model, dataset: Dataset, blend: Floats) -> dict[int, Level]:
    """By the stage's index. A stage that no row has tried is left out."""
    everything, found = Split.whole(dataset, model.network.members), {}
    for stage, task in enumerate(tasks_of(dataset)):
        rows = task.sample(SAMPLE_ROWS)
        _, weight, maturity = task.trials(rows)
        if weight.any():
            logits = HeldOut.of(model, everything, rows).parts[stage] @ blend[stage]
            found[stage] = Level(task, logits, weight * maturity)
    return found

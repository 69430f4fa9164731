"""How high a model's rates lie over a whole log, beside how high they should."""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.dataset import Dataset
from esmm.features.encoder import UNKNOWN
from esmm.model.trainable import Trainable
from esmm.training.held_out import HeldOut, sigmoid
from esmm.training.splits import Split
from esmm.training.statistics.tasks import Task, tasks_of

SAMPLE_ROWS = 40_000  # predictions vary far less than labels, so these settle their mean
PAIRED_ROWS = 4096  # where the same rows are scored in two ways
HIDDEN_WEIGHT = 0.01  # rows that truly have an unseen id are the better guide, where there are any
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
            shift += (step := min(0.5, max(-0.5, (rate - mean) / (sway + 1e-12))))
            if abs(step) < 1e-5:
                break
        return shift

    def _means(self, shift: float) -> tuple[float, float]:
        """Of the rates, and of their slopes."""
        rates = sigmoid(self.logits + shift)
        mean, sway = np.average([rates, rates * (1 - rates)], axis=1, weights=self.weights)
        return float(mean), float(sway)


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


def unseen_effects(trainable: Trainable, dataset: Dataset, blend: Floats) -> NDArray[np.float32]:
    """The two effects of each term's unknown value, such that hiding a field keeps the mean rates.

    Training comes near that, but few of its rows have an unknown id, and all later ones may.
    """
    model, everything = trainable.model, Split.whole(dataset, trainable.network.members)
    assert model.evidence is not None
    effects, starts = model.evidence.effects, model.evidence.terms.starts
    before = effects[starts]
    for stage, task in enumerate(tasks_of(dataset)):
        rows = task.sample(PAIRED_ROWS)
        _, weight, maturity = task.trials(rows)
        scored = partial(HeldOut.of, trainable, everything, rows)
        seen = scored().parts[stage] @ blend[stage]
        for field in model.encoder.open_ended if weight.any() else ():
            # To a row, a value that no other fold has is unseen: it has a count of none.
            counts, lanes = model.evidence.rates[starts[field] :, :, 2], dataset.folds[rows]
            is_unknown = (
                counts[dataset.features.codes[rows, field], lanes] == counts[UNKNOWN, lanes]
            )
            weights = weight * maturity * np.where(is_unknown, 1, HIDDEN_WEIGHT)
            wanted = Level(task, seen, weights).predicted
            for _ in range(2):  # the towers answer to the change too
                hidden = Level(task, scored(field).parts[stage] @ blend[stage], weights)
                effects[starts[field], :, stage] += hidden.shift_to(wanted)
    found = effects[starts, -1, :2]
    effects[starts] = before  # other runs share the table
    return found

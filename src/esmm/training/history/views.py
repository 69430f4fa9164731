"""Calibrating the three views of a row: with its ids shown, with them hidden, and with no history.

Training mixes them, and calibration sets only the mixture's mean. But a frozen model always uses
the first, and a live one mostly the second. So each view's mean is shifted to that of the additive
model and the level, on the same rows. The labels' noise then plays no part.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset
from esmm.dataset.splits import Split
from esmm.history.features import AGE, OUTDATED, WITHOUT_HISTORY
from esmm.history.history import History
from esmm.training.held_out import HeldOut
from esmm.training.mean_rates import MeanRate
from esmm.training.statistics.tasks import Task, tasks_of
from esmm.training.trainable import HistoryAs, Trainable

SAMPLE_ROWS, LATE_FOLDS = 16_000, 3
VIEWS: tuple[HistoryAs, ...] = "with ids shown", "absent", "with ids hidden"

Floats = NDArray[np.float64]


def calibrated_views(
    trainable: Trainable, dataset: Dataset, calibration: Floats, unseen: NDArray[np.float32] | None
) -> History:
    """Return the model's history with its biases set.

    `unseen` are the coefficients that the unknown ids will have, which hidden ids get too.
    """
    history, features = trainable.model.history, dataset.features.history
    assert history is not None
    assert features is not None
    everything, goals = Split.whole(dataset, trainable.network.members), len(dataset.goals)
    coefficients, biases = np.array(history.features.coefficients), np.zeros((len(VIEWS), goals))
    base_rates = history.level.base_rates
    for task in tasks_of(dataset):
        rows, goal = task.sample(SAMPLE_ROWS), task.index
        rows = rows[features[rows, WITHOUT_HISTORY] == 0]
        _, weight, maturity = task.trials(rows)
        if not (weights := weight * maturity).any():
            continue
        # With no history, the offsets are the additive model's, which the level has calibrated.
        scored = partial(HeldOut.of, trainable, everything, rows, goal=goal)
        additive = _offsets(scored(history="absent"), goal)
        wanted = additive
        if trainable.architecture.statistics is None:
            wanted = additive + np.log(base_rates[goal] / (1 - base_rates[goal]))
        with trainable.unknown_ids_at(unseen):
            views = [scored(history=view) for view in VIEWS]
        # Scored rows are most like the latest. A frozen model's history is old, a live one's fresh.
        ages, of_late = (
            features[rows, AGE].astype(float),
            weights * (dataset.folds[rows] < LATE_FOLDS),
        )
        of_old, of_fresh = of_late * (ages >= np.median(ages)), of_late * (ages <= np.median(ages))
        for index, of_view in enumerate([of_old, weights, of_fresh]):
            biases[index, goal] = _shift(
                task, views[index].logits(goal, calibration), wanted, of_view
            )
        # The offsets with ids shown and hidden are blended, so they need the same mean too.
        added = _shift(task, _offsets(views[-1], goal) + wanted - additive, wanted, of_fresh)
        coefficients[OUTDATED, goals + goal] += added
        biases[-1, goal] -= added * calibration[goal, 1]
    spec = history.features.replaced(coefficients=coefficients.tolist(), biases=biases.tolist())
    return replace(history, features=spec)  # the runs of a comparison share the old one


def _offsets(held_out: HeldOut, goal: int) -> Floats:
    return np.asarray(held_out.parts[goal, :, 1] + held_out.levels[goal], float)


def _shift(task: Task, logits: Floats, wanted: Floats, weights: Floats) -> float:
    """What to add to `logits` to give them the mean probability of the logits `wanted`."""
    if not weights.any():
        return 0
    return MeanRate(task, logits, weights).shift_to(MeanRate(task, wanted, weights).predicted)

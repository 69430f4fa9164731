"""Calibrating the three views of a row: with its ids shown, with them hidden, and with no history.

Training mixes them, and calibration sets only the mixture's mean. But a frozen model always uses the
first, and a live one mostly the second. The same rows are scored in each view, so that the labels'
noise plays no part, and each view is shifted to the mixture's mean.
"""

from dataclasses import replace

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

SAMPLE_ROWS = 12_000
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
    for task in tasks_of(dataset):
        rows, goal = task.sample(SAMPLE_ROWS), task.index
        rows = rows[features[rows, WITHOUT_HISTORY] == 0]
        _, weight, maturity = task.trials(rows)
        if not (weights := weight * maturity).any():
            continue
        mixture = HeldOut.of(trainable, everything, rows).logits(goal, calibration)
        with trainable.unknown_ids_at(unseen):
            views = [HeldOut.of(trainable, everything, rows, history=view) for view in VIEWS]
        shown, absent, hidden = (view.logits(goal, calibration) for view in views)
        for_absent = _shift(task, absent, mixture, weights)
        # A frozen model's history is old, and a live one's is fresh.
        ages = features[rows, AGE].astype(float)
        of_old, of_fresh = (
            weights * is_so for is_so in (ages >= np.median(ages), ages <= np.median(ages))
        )
        for_shown = _shift(task, shown, absent + for_absent, of_old)
        for_hidden = _shift(task, hidden, absent + for_absent, of_fresh)

        # The two views' offsets are blended, so they must have the same mean by themselves.
        with_ids, without_ids = (views[i].parts[goal, :, 1] + views[i].levels[goal] for i in (0, 2))
        coefficients[OUTDATED, goals + goal] += (
            added := _shift(task, without_ids, with_ids, of_fresh)
        )
        biases[:, goal] = for_shown, for_absent, for_hidden - added * calibration[goal, 1]
    spec = history.features.replaced(coefficients=coefficients.tolist(), biases=biases.tolist())
    return replace(history, features=spec)  # the runs of a comparison share the old one


def _shift(task: Task, logits: Floats, wanted: Floats, weights: Floats) -> float:
    """What to add to `logits` to give them the mean probability of the logits `wanted`."""
    if not weights.any():
        return 0
    return MeanRate(task, logits, weights).shift_to(MeanRate(task, wanted, weights).predicted)

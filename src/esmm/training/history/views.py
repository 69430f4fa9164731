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
from esmm.history.features import AGE, IDS_HIDDEN, WITHOUT_HISTORY
from esmm.history.history import History
from esmm.training.held_out import HeldOut
from esmm.training.mean_rates import MeanRate
from esmm.training.statistics.tasks import Task, tasks_of
from esmm.training.trainable import HistoryAs, Trainable

SAMPLE_ROWS = 12_000
LEAST_OFFSET_WEIGHT = 0.5
VIEWS: tuple[HistoryAs, ...] = "with ids shown", "absent", "with ids hidden"

Floats = NDArray[np.float64]


def calibrated_views(
    trainable: Trainable, dataset: Dataset, calibration: Floats, unseen: NDArray[np.float32] | None
) -> History:
    """Return the model's history with its intercepts set, and shift `calibration` in place.

    `unseen` are the coefficients that the unknown ids will have, which hidden ids get too.
    """
    history, features = trainable.model.history, dataset.features.history
    assert history is not None
    assert features is not None
    everything, goals = Split.whole(dataset, trainable.network.members), len(dataset.goals)
    coefficients, network_shifts = np.array(history.features.coefficients), np.zeros(goals)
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

        scale = max(calibration[goal, 1], LEAST_OFFSET_WEIGHT)
        calibration[goal, 2] += for_shown
        coefficients[WITHOUT_HISTORY, goal] += (for_absent - for_shown) / scale
        coefficients[IDS_HIDDEN, goals + goal] += (added := (for_hidden - for_shown) / scale)
        linear = views[-1].parts[goal, :, 1] + views[-1].levels[goal] + added
        network_shifts[goal] = _shift(task, linear, hidden + for_hidden, of_fresh)
    spec = history.features.replaced(
        coefficients=coefficients.tolist(), network_shifts=network_shifts.tolist()
    )
    return replace(history, features=spec)  # the runs of a comparison share the old one


def _shift(task: Task, logits: Floats, wanted: Floats, weights: Floats) -> float:
    """What to add to `logits` to give them the mean probability of the logits `wanted`."""
    if not weights.any():
        return 0
    return MeanRate(task, logits, weights).shift_to(MeanRate(task, wanted, weights).predicted)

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
from esmm.history.features import IDS_HIDDEN, WITHOUT_HISTORY
from esmm.history.history import History
from esmm.training.held_out import HeldOut
from esmm.training.mean_rates import MeanRate
from esmm.training.statistics.tasks import tasks_of
from esmm.training.trainable import HistoryAs, Trainable

SAMPLE_ROWS = 8000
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
        wanted = MeanRate(task, HeldOut.of(trainable, everything, rows).logits(goal, calibration), weights).predicted
        with trainable.unknown_ids_at(unseen):
            views = [HeldOut.of(trainable, everything, rows, history=view) for view in VIEWS]
        shown, absent, hidden = (
            MeanRate(task, view.logits(goal, calibration), weights).shift_to(wanted) for view in views
        )
        scale = max(calibration[goal, 1], LEAST_OFFSET_WEIGHT)
        calibration[goal, 2] += shown
        coefficients[WITHOUT_HISTORY, goal] += (absent - shown) / scale
        coefficients[IDS_HIDDEN, goals + goal] += (hidden - shown) / scale
        linear = views[-1].parts[goal, :, 1] + views[-1].levels[goal] + (hidden - shown) / scale
        network_shifts[goal] = MeanRate(task, linear, weights).shift_to(wanted)
    spec = history.features.replaced(
        coefficients=coefficients.tolist(), network_shifts=network_shifts.tolist()
    )
    return replace(history, features=spec)  # the runs of a comparison share the old one

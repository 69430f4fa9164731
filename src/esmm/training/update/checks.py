"""An update runs unattended, so rows that a broken pipeline wrote must not get into the model."""

from dataclasses import replace

import numpy as np

from esmm.data.parsing.columns import Names
from esmm.errors import DataError
from esmm.model.model import Model
from esmm.settings import Settings
from esmm.training.leaks import find_leaks, leaks_message
from esmm.training.mean_rates import mean_rates
from esmm.training.preparation import Prepared
from esmm.training.trainable import Trainable
from esmm.training.update.growth import grown_model

# The observed and the expected positives may differ by this factor, or by so many standard errors.
MOST_RATIO, MOST_ERRORS = 5, 5


def expected_rates(old: Model, prepared: Prepared, settings: Settings) -> dict[int, float]:
    """Check the new rows, and return each goal's rate in them as `old` predicts it."""
    name, encoder, dataset = prepared.name, prepared.encoder, prepared.dataset
    # A trained model has one table of target statistics, which every row must use.
    in_one_fold = replace(dataset, folds=np.broadcast_to(np.uint8(0), len(dataset)))
    calibration = old.weights["calibration"].astype(np.float64)
    means = mean_rates(Trainable(grown_model(old, encoder)), in_one_fold, calibration)
    for mean in means.values():
        task = mean.task
        observed, expected = task.total_trials * task.base_rate, task.total_trials * mean.predicted
        fewer, more = sorted([observed, expected])
        if more > MOST_RATIO * fewer and more - fewer > MOST_ERRORS * more**0.5:
            raise DataError(
                f"The new rows of {name} have about {observed:,.0f} {task.goal.plural} where the "
                f"model expects {expected:,.0f}. Check the labels and the weights, and keep the "
                "old model meanwhile. If conversions come late or the rates have truly changed, "
                "train without --init, and give any conversion times with --converted-at."
            )
    if leaks := find_leaks(encoder, dataset, Names(settings.trust)):
        raise DataError(leaks_message(name, leaks, can_ignore=False))
    return {goal: mean.predicted for goal, mean in means.items()}

"""An update runs unattended, so rows that a broken pipeline wrote must not get into the model."""

from dataclasses import replace

import numpy as np

from esmm.data.parsing.columns import Names
from esmm.errors import DataError
from esmm.model.model import Model
from esmm.model.trainable import Trainable
from esmm.settings import Settings
from esmm.training.leaks import find_leaks, leaks_message
from esmm.training.levels import levels
from esmm.training.preparation import Prepared
from esmm.training.update.growth import grown_model

MOST_RATIO, MOST_ERRORS = 5, 5  # between observed and expected; in standard errors
_STAGES = "clicks", "conversions"


def expected_rates(old: Model, prepared: Prepared, settings: Settings) -> dict[int, float]:
    """Each stage's rate in the new rows as `old` predicts it, once they are found to be sound."""
    name, encoder, dataset = prepared.name, prepared.encoder, prepared.dataset
    in_one_lane = replace(dataset, folds=np.broadcast_to(np.uint8(0), len(dataset)))
    blend = old.weights["correction.blend"].astype(np.float64)
    found = levels(Trainable(grown_model(old, encoder)), in_one_lane, blend)
    for stage, level in found.items():
        observed, expected = (level.task.tries * r for r in (level.task.rate, level.predicted))
        fewer, more = sorted([observed, expected])
        if more > MOST_RATIO * fewer and more - fewer > MOST_ERRORS * more**0.5:
            raise DataError(
                f"The new rows of {name} have about {observed:,.0f} {_STAGES[stage]} where the "
                f"model expects {expected:,.0f}. Check the labels and the weights, and keep the "
                "old model meanwhile. If the rates have truly changed, train without --init."
            )
    if leaks := find_leaks(encoder, dataset, Names(settings.trust)):
        raise DataError(leaks_message(name, leaks, can_ignore=False))
    return {stage: level.predicted for stage, level in found.items()}

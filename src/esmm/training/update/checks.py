"""An update runs unattended, so rows that a broken pipeline wrote must not get into the model."""

import numpy as np

from esmm.data.parsing.columns import Names
from esmm.dataset.dataset import Dataset
from esmm.dataset.delays import has_times
from esmm.errors import DataError
from esmm.model.model import Model
from esmm.settings import Settings
from esmm.training.leaks import find_leaks, leaks_message
from esmm.training.statistics.tasks import Task, tasks_of

SAMPLE_ROWS = 10_000
# The observed and the expected positives may differ by this factor, or by so many standard errors.
MOST_RATIO, MOST_ERRORS = 5, 5


def check_rates(old: Model, dataset: Dataset, name: str) -> None:
    """`old` takes the codes of `dataset`."""
    for task in tasks_of(dataset):
        observed = task.total_trials * task.base_rate
        expected = task.total_trials * mean_prediction(old, task)
        if not has_times(dataset.delays, task.index) and dataset.maturity[:, task.index].min() < 1:
            observed = min(observed, expected)  # late conversions come without their trials
        fewer, more = sorted([observed, expected])
        if more > MOST_RATIO * fewer and more - fewer > MOST_ERRORS * more**0.5:
            raise DataError(
                f"The new rows of {name} have about {observed:,.0f} {task.goal.plural} where the "
                f"model expects {expected:,.0f}. Check the labels and the weights, and keep the "
                "old model meanwhile. If conversions come late or the rates have truly changed, "
                "train without --init, and give any conversion times with --converted-at."
            )


def check_leaks(old: Model, dataset: Dataset, name: str, settings: Settings) -> None:
    if leaks := find_leaks(old.encoder, dataset, Names(settings.trust)):
        raise DataError(leaks_message(name, leaks, can_ignore=False))


def mean_prediction(model: Model, task: Task) -> float:
    rows = task.sample(SAMPLE_ROWS)
    _, weight, maturity = task.trials(rows)
    if not weight.any():
        return task.base_rate
    rates = model.score(task.dataset.features.take(rows))[task.index]
    return float(np.average(rates, weights=weight * maturity))

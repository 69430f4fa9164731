"""How strongly each list's embeddings reach the logits directly.

Through the towers alone, a list's ids take hundreds of steps to matter, and a small log ends first.
So one place in their embeddings is added to each logit, times a gain. Adagrad then moves an id's
effect about as Bayes' rule would, if the gain follows how much the list's effects vary.
"""

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset
from esmm.features.encoded import Ragged
from esmm.model.model import Model
from esmm.training.held_out import sigmoid
from esmm.training.statistics.tasks import slope_and_information, tasks_of

SAMPLE_ROWS, SAMPLE_IDS, SAMPLE_INPUTS = 100_000, 4_000_000, 20_000_000
LARGEST_VARIANCE = 1.0
PASSES = 3  # over the rows, after which an effect has moved that far

Floats = NDArray[np.float64]


def list_gains(model: Model, dataset: Dataset, rate: float) -> NDArray[np.float32]:
    """[the lists' embeddings side by side, 2], for embeddings that learn at `rate`."""
    features, gains = dataset.features, np.zeros((model.encoder.list_width, 2), np.float32)
    most = min(
        SAMPLE_ROWS,
        SAMPLE_IDS / (features.ids_per_row + 1),
        SAMPLE_INPUTS / (model.architecture.numeric_width + 1),
    )
    for stage, task in enumerate(tasks_of(dataset) if features.lists else ()):
        rows = task.sample(int(most))
        found, start = model.look_up(features, rows, dataset.folds), 0
        residuals = slope_and_information(sigmoid(found.offsets[stage]), *task.trials(rows))
        for key, lists in zip(model.encoder.list_tables, found.lists, strict=True):
            for field in range(lists.fields):
                variance = _variance(lists, field, *residuals)
                gains[start + stage % key.dim, stage] = np.sqrt(variance / rate / PASSES)
                start += key.dim
    return gains


def _variance(lists: Ragged, field: int, residual: Floats, information: Floats) -> float:
    """Of the ids' effects, from how alike the residuals are where two lists share an id."""
    records = np.arange((len(lists.offsets) - 1) // lists.fields)
    by_field = Ragged(1, lists.codes, lists.offsets, lists.weights)
    own, _ = by_field.take(records * lists.fields + field)
    # Rows with the same list count as one, since they are alike for being one user's. The sum of
    # its codes' sines tells one list from another.
    marks = np.bincount(records.repeat(np.diff(own.offsets)), np.sin(own.codes), len(records))
    _, firsts, of_record = np.unique(marks, return_index=True, return_inverse=True)
    of_row = of_record if lists.owners is None else of_record[lists.owners]
    own, _ = own.take(firsts)
    lengths = np.diff(own.offsets)
    slopes = own.weights * np.bincount(of_row, residual).repeat(lengths)
    curves = own.weights**2 * np.bincount(of_row, information).repeat(lengths)
    slope, curve = np.bincount(own.codes, slopes), np.bincount(own.codes, curves)
    weight = 1 / (1 + curve / 10) ** 2  # so that the commonest ids don't decide alone
    alike = weight * (slope**2 - np.bincount(own.codes, slopes**2))
    pairs = weight * (curve**2 - np.bincount(own.codes, curves**2))
    by_chance = np.sqrt(max(0, 2 * (weight * pairs).sum()))
    return float(np.clip((alike.sum() - by_chance) / (pairs.sum() + 1e-9), 0, LARGEST_VARIANCE))

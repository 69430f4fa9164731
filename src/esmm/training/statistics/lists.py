"""The gains of the lists' linear terms.

Through the towers alone, a list's ids take hundreds of steps to affect the scores, and training on
a small log ends before that. So one dimension of a list's pooled embedding, times a gain, is added
to each goal's logit. If the gain follows the variance of the ids' coefficients, Adagrad moves each
coefficient about as far as Bayes' rule would.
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
PASSES = 3  # over the rows, that a coefficient takes to move that far

Floats = NDArray[np.float64]


def list_gains(model: Model, dataset: Dataset, rate: float) -> NDArray[np.float32]:
    """The gains, [total width of the lists' embeddings, goals], for the learning rate `rate`."""
    features, gains = (
        dataset.features,
        np.zeros((model.encoder.list_width, len(model.goals)), np.float32),
    )
    most = min(
        SAMPLE_ROWS,
        SAMPLE_IDS / (features.ids_per_row + 1),
        SAMPLE_INPUTS / (model.architecture.numeric_width + 1),
    )
    for goal, task in enumerate(tasks_of(dataset) if features.lists else ()):
        rows = task.sample(int(most))
        blocks, start = model.look_up(features, rows, dataset.folds), 0
        residuals = slope_and_information(sigmoid(blocks.offsets[goal]), *task.trials(rows))
        for key, lists in zip(model.encoder.list_tables, blocks.lists, strict=True):
            for field in range(lists.fields):
                variance = _variance(lists, field, *residuals)
                gains[start + goal % key.dim, goal] = np.sqrt(variance / rate / PASSES)
                start += key.dim
    return gains


def _variance(lists: Ragged, field: int, residual: Floats, information: Floats) -> float:
    """Estimate the variance of the ids' coefficients by the method of moments.

    It follows from the covariance of the residuals of two lists that share an id.
    """
    records = np.arange((len(lists.offsets) - 1) // lists.fields)
    by_field = Ragged(1, lists.codes, lists.offsets, lists.weights)
    bags, _ = by_field.take(records * lists.fields + field)
    # Rows with the same list count as one, since they are probably one user's and so correlated
    # anyway. The sum of the sines of a list's codes serves as its hash.
    hashes = np.bincount(records.repeat(np.diff(bags.offsets)), np.sin(bags.codes), len(records))
    _, firsts, bag_of_record = np.unique(hashes, return_index=True, return_inverse=True)
    bag_of_row = bag_of_record if lists.owners is None else bag_of_record[lists.owners]
    bags, _ = bags.take(firsts)
    ids, lengths = bags.codes, np.diff(bags.offsets)
    gradients = bags.weights * np.bincount(bag_of_row, residual).repeat(lengths)
    curvatures = bags.weights**2 * np.bincount(bag_of_row, information).repeat(lengths)
    id_gradient, id_curvature = np.bincount(ids, gradients), np.bincount(ids, curvatures)
    weight = 1 / (1 + id_curvature / 10) ** 2  # so that the commonest ids don't decide alone
    covariance = weight * (id_gradient**2 - np.bincount(ids, gradients**2))
    pairs = weight * (id_curvature**2 - np.bincount(ids, curvatures**2))
    by_chance = np.sqrt(max(0, 2 * (weight * pairs).sum()))
    variance = (covariance.sum() - by_chance) / (pairs.sum() + 1e-9)
    return float(np.clip(variance, 0, LARGEST_VARIANCE))

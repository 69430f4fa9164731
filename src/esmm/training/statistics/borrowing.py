"""Letting each goal borrow from the others' coefficients.

A user who likes videos is likelier to follow their authors, and likes are ten times as common. So
each goal's coefficients get a multiple of the other goals' added. The multiples come from a ridge
regression on out-of-fold coefficients, since a row's own labels go together for other reasons too.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import chunks
from esmm.stages.content import content_values
from esmm.stages.statistics import TargetStatistics
from esmm.training.held_out import sigmoid
from esmm.training.statistics.tasks import Task, slope_and_information

SAMPLE_ROWS, SAMPLE_CELLS, STEPS = 200_000, 10_000_000, 6
# The prior standard deviations of the multiple that all terms share, and of a term's own.
COMMON_STD, TERM_STD = 0.2, 0.2

Floats = NDArray[np.float32]


def fit_multiples(statistics: TargetStatistics, tasks: Sequence[Task]) -> Floats:
    """Return [terms, lending goal, borrowing goal]."""
    return np.stack([_multiples(statistics, task, len(tasks)) for task in tasks], axis=2)


def add_multiples(
    coefficients: Floats, lent: Floats, sizes: Sequence[int], multiples: Floats
) -> None:
    """Add to the means in `coefficients`, in place. `lent` is [entries, tables, goals]."""
    for end, size, of_term in zip(np.cumsum(sizes), sizes, multiples, strict=False):
        coefficients[end - size : end, :, : len(of_term)] += lent[end - size : end] @ of_term


def _multiples(statistics: TargetStatistics, task: Task, goals: int) -> Floats:
    dataset, terms = task.dataset, len(statistics.terms.sizes)
    width = terms * goals
    rows = task.sample(min(SAMPLE_ROWS, SAMPLE_CELLS // max(width, 1)))
    if task.index == 0 or not len(rows):  # the click has the most to go on
        return np.zeros((terms, goals), np.float32)
    inputs, offsets = np.ones((len(rows), width + 1), np.float32), np.empty(len(rows))
    for chunk in chunks(len(rows), 1 << 14):
        some, features = rows[chunk], dataset.features
        content = content_values(statistics.content, features, some, dataset.folds)
        looked_up = statistics.look_up(
            features.codes[some], features.numbers[some], dataset.folds[some], content
        )
        inputs[chunk, :width], offsets[chunk] = looked_up[0][:, :width], looked_up[1][task.index]
    # Out of fold, a common value's coefficient is low just where its own fold has many positives.
    inputs[:, task.index : width : goals] = 0
    for fold in np.unique(folds := dataset.folds[rows]):
        inputs[folds == fold, :width] -= inputs[folds == fold, :width].mean(axis=0)
    covariance = np.eye(width + 1)
    covariance[:width, :width] = COMMON_STD**2 * np.tile(
        np.eye(goals), (terms, terms)
    ) + TERM_STD**2 * np.eye(width)
    precision, weights, trials = (
        np.linalg.inv(covariance),
        np.zeros(width + 1),
        task.discounted(rows),
    )
    for _ in range(STEPS):
        slopes, curvatures = slope_and_information(
            sigmoid(offsets + inputs @ weights.astype(np.float32)), *trials
        )
        scaled = inputs * np.sqrt(curvatures, dtype=np.float32)[:, None]
        gradient = slopes.astype(np.float32) @ inputs - precision @ weights
        weights += np.linalg.solve(scaled.T @ scaled + precision, gradient)
    multiples = weights[:width].reshape(terms, goals).astype(np.float32)
    multiples[:, task.index] = 0
    return multiples

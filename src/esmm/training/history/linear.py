"""Logistic regressions on the history features, with the additive model's logit as an offset.

There is one for the rows whose ids are shown, and one for those whose ids are hidden. The towers
could learn them too, but not from the few steps and the few conversions of a small log. Each key's
weights have a Gaussian prior, whose variance is chosen by MacKay's evidence updates.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import FOLDS, Rows
from esmm.history.features import AGE, OUTDATED, WITHOUT_HISTORY, HistoryFeatures
from esmm.training.held_out import sigmoid
from esmm.training.statistics.tasks import Task, slope_and_information

SAMPLE_ROWS = 100_000
RECENT = 0.75  # the share of histories that are at most a day old
FIRST_STD, TYPICAL_STD = 0.15, 0.03  # of a weight; the second counts as one observed weight
PERIODS, MEAN_PENALTY = 3, 10
NEWTON_STEPS, EVIDENCE_STEPS, HALVINGS = 5, 5, 10

Floats = NDArray[np.float64]


def fit_coefficients(
    spec: HistoryFeatures,
    tasks: Sequence[Task],
    expected: NDArray[np.float32],
    in_context: NDArray[np.float32],
) -> list[list[float]]:
    """Return [features, 2 * goals]: each goal's weights with the ids shown, and then hidden.

    `expected` and `in_context` are the additive model's rates in those two cases, [rows, goals].
    """
    groups = np.zeros(spec.width, np.int64)
    groups[OUTDATED] = 1
    for index, block in enumerate(spec.blocks, 2):
        groups[block] = index
    weights = [
        _fit(task, _sample(task, is_hidden), rates, groups, is_hidden)
        for is_hidden, rates in ((False, expected), (True, in_context))
        for task in tasks
    ]
    return list(np.transpose(weights).tolist())


def _sample(task: Task, is_hidden: bool) -> Rows:
    """Rows with a history. The latest period is left out, since it is for validation."""
    dataset, features = task.dataset, task.dataset.features.history
    assert features is not None
    rows = task.sample(SAMPLE_ROWS)
    rows = rows.compress((dataset.folds[rows] > 0) & (features[rows, WITHOUT_HISTORY] == 0))
    if is_hidden and len(rows):  # ids are hidden only while events come, so the history is recent
        ages = features[rows, AGE].astype(float)
        return rows.compress(ages <= np.quantile(ages, RECENT))
    return rows


def _fit(
    task: Task, rows: Rows, in_context: NDArray[np.float32], groups: Rows, is_hidden: bool
) -> Floats:
    encoded, trials = task.dataset.features, task.discounted(rows)
    positive, weight, maturity = trials
    assert encoded.history is not None
    assert encoded.levels is not None
    features = encoded.history[rows].astype(np.float32)
    features[:, OUTDATED] = is_hidden  # this is then an intercept
    rates = in_context[rows, task.index].astype(float)
    offsets = np.log(rates / (1 - rates + 1e-9)) + encoded.levels[rows, task.index]
    weights, precisions = np.zeros(len(groups)), np.full(len(groups), FIRST_STD**-2)

    # A frozen model meets older histories, and later ones, than most training rows have. Neither
    # can change the mean rate, so a penalty keeps the weights from fitting noise along them.
    ages, periods = features[:, AGE], task.dataset.folds[rows] * PERIODS // FOLDS
    cells = np.eye(2 * PERIODS)[
        2 * periods + (ages > np.quantile(ages, RECENT) if len(rows) else 0)
    ].T
    rates_before = sigmoid(offsets)
    sizes = cells @ (weight * maturity * rates_before * (1 - rates_before)) + 1
    cells *= weight * maturity * np.sqrt((0 if is_hidden else MEAN_PENALTY) / sizes)[:, None]

    def rates_of(weights: Floats) -> Floats:
        return sigmoid(offsets + features @ weights.astype(np.float32))

    def loss(weights: Floats) -> float:
        rates = rates_of(weights)
        moved = cells @ (rates - rates_before)
        return float((precisions @ weights**2 + moved @ moved) / 2 - trials.likelihood(rates))

    for number in range(NEWTON_STEPS):
        rates = rates_of(weights)
        slopes, curvatures = slope_and_information(rates, positive, weight, maturity)
        scaled = features * np.sqrt(curvatures, dtype=np.float32)[:, None]
        jacobian = (cells * rates * (1 - rates)).astype(np.float32) @ features
        information = (scaled.T @ scaled + jacobian.T @ jacobian).astype(float)
        gradient = slopes.astype(np.float32) @ features - cells @ (rates - rates_before) @ jacobian
        target = information @ weights + gradient
        if number > 1:
            precisions = _by_evidence(precisions, information, target, groups)
        step = np.linalg.solve(information + np.diag(precisions), target) - weights
        before, steps = loss(weights), (weights + step / 2**count for count in range(HALVINGS))
        weights = next((each for each in steps if loss(each) <= before), weights)
    return weights


def _by_evidence(precisions: Floats, information: Floats, target: Floats, groups: Rows) -> Floats:
    """Update the priors' precisions. The posterior mean is the covariance times `target`."""
    for _ in range(EVIDENCE_STEPS):
        covariance = np.linalg.inv(information + np.diag(precisions))
        determined = np.bincount(groups, 1 - precisions * covariance.diagonal())
        squares = np.bincount(groups, (covariance @ target) ** 2)
        precisions = ((determined + 1) / (squares + TYPICAL_STD**2))[groups]
        precisions[OUTDATED] = 1
    return precisions

"""Calibration: for each goal, a logistic regression on the network's logit and the offset."""

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset, Trials
from esmm.training.held_out import HeldOut, sigmoid
from esmm.training.mean_rates import SAMPLE_ROWS, mean_rates
from esmm.training.statistics.tasks import Task, slope_and_information
from esmm.training.trainable import Trainable

# The prior standard deviations of the network's weight, the offset's weight and the bias. They keep
# a few held-out conversions from moving the calibration far.
PRIOR_STD = np.array([0.5, 0.2, 0.05])
BIASED_PRIOR_STD = np.array([0.5, 0.2, 2])  # for a loss whose rates are too high or low by design
MOST_STEPS, BLOCKS = 25, 30

Floats = NDArray[np.float64]


def fit_calibration(
    trainable: Trainable,
    start: Floats,
    held_out: HeldOut,
    dataset: Dataset,
) -> Floats:
    """Returns [goals, 3]. `start` is the calibration so far, and the centre of the prior."""
    is_biased = trainable.method.biased or trainable.settings.objective is not None
    prior_std = BIASED_PRIOR_STD if is_biased else PRIOR_STD
    calibration = start.copy()
    for goal in range(len(dataset.goals)):
        task = Task(held_out.split.dataset, goal, unit_weight=1, base_rate=0)
        rows = task.eligible(held_out.rows)
        places = held_out.rows.searchsorted(rows)
        parts, levels = held_out.parts[goal, places], held_out.levels[goal, places]
        calibration[goal] = _logistic_regression(
            parts, levels, task.discounted(rows), start[goal], prior_std, dataset.labels.has_counts
        )

    # One held-out fold is enough for the weights, but the whole log settles the bias far better.
    is_partial = held_out.split.dataset is dataset and len(held_out.split) < len(dataset)
    if is_partial or dataset.labels.has_counts:  # the regression has discounted the large counts
        for goal, mean in mean_rates(trainable, dataset, calibration).items():
            task, prior = mean.task, mean.predicted
            information = task.total_trials / (1 / prior + task.negative_weight / (1 - prior))
            observed = task.base_rate
            if dataset.labels.has_counts:  # a few rows may hold most impressions, sampled or not
                positive, weight, maturity = task.trials(task.sample(SAMPLE_ROWS))
                observed = float(weight @ positive / (weight @ maturity))
            prior_precision = prior_std[2] ** -2
            shrinkage = information / (information + prior_precision)
            calibration[goal, 2] += mean.shift_to(prior + shrinkage * (observed - prior))
    return calibration


def _logistic_regression(
    parts: NDArray[np.float32],
    levels: NDArray[np.float32],
    trials: Trials,
    prior_mean: Floats,
    prior_std: Floats,
    has_counts: bool,
) -> Floats:
    """Find the posterior mode by Fisher scoring."""
    positive, weight, maturity = trials
    if not (weights_of_positives := weight[positive > 0]).any():
        return prior_mean
    if not has_counts:
        weight = weight * weights_of_positives.sum() / (weights_of_positives**2).sum()
    logits = parts @ prior_mean + levels
    rate = maturity * sigmoid(logits)
    fisher_weight = weight * rate * sigmoid(-logits) + 1e-30
    weight = weight / _design_effect(weight * (positive - rate), fisher_weight)
    # With the parts centred like this, a change of their weights leaves the mean rate alone.
    centre = np.append(np.average(parts[:, :2], axis=0, weights=fisher_weight), 0)
    centred, change = parts - centre, np.zeros(3)
    for _ in range(MOST_STEPS):
        rate = sigmoid(logits + centred @ change)
        gradients, curvatures = slope_and_information(rate, positive, weight, maturity)
        gradient = gradients @ centred - change / prior_std**2
        information = (centred.T * curvatures) @ centred + np.diag(prior_std**-2)
        change += (step := np.linalg.solve(information, gradient).clip(-0.5, 0.5))
        if np.abs(step).max() < 1e-4:
            break
    return np.asarray(prior_mean + change - [0, 0, centre @ change])


def _design_effect(residuals: Floats, variances: Floats) -> float:
    """How many rows are worth one independent row, since neighbouring rows may err together."""
    block = np.arange(len(residuals)) * BLOCKS // len(residuals)
    sums, expected = np.bincount(block, residuals), np.bincount(block, variances)
    deviations = sums - expected * sums.sum() / expected.sum()
    return max(1.0, float(deviations @ deviations / expected.sum()))

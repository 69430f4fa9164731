"""The last correction: how far to trust the network and the additive model, and a constant."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset
from esmm.model.trainable import Trainable
from esmm.training.held_out import HeldOut, sigmoid
from esmm.training.levels import levels
from esmm.training.statistics.tasks import slope_and_information
from esmm.training.step import novelty

# How far the network's weight, the offsets' and the constant are expected to move. Few held-out
# conversions then move them little.
PRIOR_STD = np.array([0.5, 0.2, 0.05])
BIASED_PRIOR_STD = np.array([0.5, 0.2, 2])  # for an objective that aims at other rates
BETWEEN_UPDATES = 0.03  # how far the overall logit is expected to move
STEPS, BLOCKS = 25, 30

Floats = NDArray[np.float64]


def calibrated(
    trainable: Trainable,
    start: Floats,
    held_out: HeldOut,
    dataset: Dataset,
    expected: Mapping[int, float],
) -> Floats:
    """The blend. An update's rates move from the `expected` ones as far as its rows warrant."""
    biased = trainable.method.biased or trainable.settings.objective is not None
    prior_std = (BIASED_PRIOR_STD if biased else PRIOR_STD) * novelty(
        trainable.model, dataset.funnel
    ) ** 0.5
    (split, rows, parts, _), first = held_out, held_out.first_seen()
    (click, conversion, weight), maturity = (
        split.dataset.labels.at(rows),
        split.dataset.maturity[rows],
    )
    of_click = parts[0, first], click[first], weight[first], np.ones_like(weight[first])
    of_conversion = parts[1, click], conversion[click], weight[click], maturity[click]
    blend = np.stack(
        [_fit(start[0], prior_std, *of_click), _fit(start[1], prior_std, *of_conversion)]
    )

    # A tenth of a log says what to trust. All of it says far better how high the rates lie.
    if split.dataset is dataset and (expected or len(split) < len(dataset)):
        for stage, level in levels(trainable, dataset, blend).items():
            prior = expected.get(stage, level.predicted)
            information = level.task.tries / (1 / prior + level.task.miss_unit / (1 - prior))
            trust = information / (
                information + (BETWEEN_UPDATES if expected else prior_std[2]) ** -2
            )
            blend[stage, 2] += level.shift_to(prior + trust * (level.task.rate - prior))
    return blend


def _fit(
    start: Floats,
    prior_std: Floats,
    parts: NDArray[np.float32],
    hit: NDArray[np.bool_],
    weight: NDArray[np.float32],
    maturity: NDArray[np.float32],
) -> Floats:
    """Logistic regression on the parts, drawn towards `start`, by Fisher scoring."""
    if not (hits := weight[hit].astype(float)).any():
        return start
    scaled = weight * (hits.sum() / (hits**2).sum())
    uncorrected = parts @ start
    # Centred so, a change of weight leaves the overall rate alone.
    rate = maturity * sigmoid(uncorrected)
    fisher_weight = scaled * rate * sigmoid(-uncorrected) + 1e-30
    scaled = scaled / _clumping(scaled * (hit - rate), fisher_weight)
    centre = np.append(np.average(parts[:, :2], axis=0, weights=fisher_weight), 0)
    centred, change = parts - centre, np.zeros(3)
    for _ in range(STEPS):
        rate = sigmoid(uncorrected + centred @ change)
        of_rows, curves = slope_and_information(rate, hit, scaled, maturity)
        slope = of_rows @ centred - change / prior_std**2
        information = (centred.T * curves) @ centred + np.diag(prior_std**-2)
        change += (step := np.linalg.solve(information, slope).clip(-0.5, 0.5))
        if np.abs(step).max() < 1e-4:
            break
    return np.asarray(start + change - [0, 0, centre @ change])


def _clumping(residuals: Floats, variances: Floats) -> float:
    """How many rows count as one, where neighbours err together, as one user's do."""
    block = np.arange(len(residuals)) * BLOCKS // len(residuals)
    sums, expected = np.bincount(block, residuals), np.bincount(block, variances)
    own = sums - expected * sums.sum() / expected.sum()
    return max(1.0, float(own @ own / expected.sum()))

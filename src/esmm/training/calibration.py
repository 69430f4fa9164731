"""The last correction, and the figures of the rows that it is fitted on."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from esmm.features.dataset import Dataset
from esmm.features.encoded import Rows, chunks
from esmm.metrics.evaluation import Evaluation, evaluation
from esmm.metrics.tasks import Outcomes
from esmm.model.model import SCORING_ROWS, Model
from esmm.team import current_team
from esmm.training.splits import Split
from esmm.training.statistics.tasks import slope_and_information, tasks_of

# How far the network's weight, the offsets' and the constant are expected to move. Few held-out
# conversions then move them little.
LEEWAY = np.array([0.5, 0.2, 0.05])
BIASED_LEEWAY = np.array([0.5, 0.2, 2])  # for an objective that aims at other rates
STEPS, BLOCKS, LEVEL_ROWS = 25, 30, 40_000

Floats = NDArray[np.float64]


class HeldOut(NamedTuple):
    """Validation rows, each scored by the members that never trained on it."""

    split: Split
    rows: Rows
    parts: NDArray[np.float32]  # [2, rows, 3]: what `Correction.blend` weighs

    @classmethod
    @torch.no_grad()
    def of(cls, model: Model, split: Split, rows: Rows) -> "HeldOut":
        dataset, parts = split.dataset, np.zeros((2, len(rows), 3), np.float32)
        team = current_team()
        for at in list(chunks(len(rows), SCORING_ROWS))[team.share]:
            folds = dataset.folds[rows[at]]
            inputs = model.inputs(dataset.features, rows[at], folds)
            logits = torch.stack(model.heads(inputs).logits).cpu().numpy()
            shares = split.uses[:, folds] / split.uses[:, folds].sum(0)
            parts[:, at, 1] = inputs.offsets.cpu().numpy()
            parts[:, at, 0] = np.einsum("tmr,mr->tr", logits, shares) - parts[:, at, 1]
        team.summed(parts)[:, :, 2] = 1
        return cls(split, rows, parts)

    def blend(self, start: Floats, leeway: Floats) -> Floats:
        dataset = self.split.dataset
        (click, conversion, weight), first = dataset.labels.at(self.rows), self._first_seen()
        maturity = dataset.maturity[self.rows][click]
        of_click = self.parts[0, first], click[first], weight[first], np.ones_like(weight[first])
        of_conversion = self.parts[1, click], conversion[click], weight[click], maturity
        return np.stack([_fit(start[0], leeway, *of_click), _fit(start[1], leeway, *of_conversion)])

    def figures(self, blend: Floats) -> Evaluation:
        dataset, first = self.split.dataset, self._first_seen()
        pctr, pcvr = _sigmoid(np.einsum("trk,tk->tr", self.parts[:, first], blend)).astype(
            np.float32
        )
        rows = self.rows[first]
        return evaluation(Outcomes(*dataset.labels.at(rows), pctr, pcvr, dataset.maturity[rows]))

    def _first_seen(self) -> NDArray[np.bool_] | slice:
        revisited = self.split.dataset.revisited
        return slice(None) if revisited is None else ~revisited[self.rows]


def calibrated(model: Model, held_out: HeldOut, training: Split, novelty: float) -> Floats:
    """`novelty` is the new rows' share of all that the model has learned from."""
    biased = model.method.biased or model.settings.objective is not None
    leeway = (BIASED_LEEWAY if biased else LEEWAY) * novelty**0.5
    blend = held_out.blend(model.correction.blend.cpu().double().numpy(), leeway)
    dataset = training.dataset
    if held_out.split.dataset is dataset and len(held_out.split) < len(dataset):
        return _levelled(model, dataset, blend, leeway[2])
    return blend


def _levelled(model: Model, dataset: Dataset, blend: Floats, leeway: float) -> Floats:
    """With the constants at which the mean rates are the whole log's.

    A tenth of a log says what to trust. All of it says far better how high the rates lie.
    """
    blend, everything = blend.copy(), Split.whole(dataset, model.network.members)
    for index, task in enumerate(tasks_of(dataset)):
        if not task.hits:
            continue
        rows = task.sample(LEVEL_ROWS)
        logits = HeldOut.of(model, everything, rows).parts[index] @ blend[index]
        _, weight, maturity = task.trials(rows)
        shift = 0.0
        for _ in range(STEPS):
            rates = _sigmoid(logits + shift)
            mean, sway = np.average([rates, rates * (1 - rates)], 1, weight * maturity + 1e-30)
            shift += np.clip((task.rate - mean) / (sway + 1e-12), -0.5, 0.5)
        information = task.hits * (1 - task.rate)
        blend[index, 2] += shift * information / (information + leeway**-2)
    return blend


def _fit(
    start: Floats,
    leeway: Floats,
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
    rate = maturity * _sigmoid(uncorrected)
    sway = scaled * rate * _sigmoid(-uncorrected) + 1e-30
    scaled = scaled / _clumping(scaled * (hit - rate), sway)
    centre = np.append(np.average(parts[:, :2], axis=0, weights=sway), 0)
    centred, change = parts - centre, np.zeros(3)
    for _ in range(STEPS):
        rate = _sigmoid(uncorrected + centred @ change)
        of_rows, curves = slope_and_information(rate, hit, scaled, maturity)
        slope = of_rows @ centred - change / leeway**2
        information = (centred.T * curves) @ centred + np.diag(leeway**-2)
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


def _sigmoid(logits: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))

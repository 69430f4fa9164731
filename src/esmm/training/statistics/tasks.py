"""Each goal as a binary task on its eligible rows, which are those where its parent is positive."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from esmm.dataset.dataset import Dataset, Trials
from esmm.features.encoded import Rows, chunks, sample_of
from esmm.goals import Goal
from esmm.jit import inlined


@dataclass(frozen=True)
class Task:
    dataset: Dataset
    index: int  # of the goal
    unit_weight: float  # the weight that counts as one row, so that the weights' scale is ignored
    base_rate: float
    total_trials: float = 0  # in units of `unit_weight`
    negative_weight: float = 1  # of a typical negative, in the same units; above 1 if down-sampled

    @property
    def goal(self) -> Goal:
        return self.dataset.goals[self.index]

    def eligible(self, rows: Rows) -> Rows:
        """Those of `rows` that are trials of this goal."""
        return self.dataset.eligible(self.index, rows)

    def sample(self, most: int) -> Rows:
        """About `most` of the eligible rows, from all over the log, in order."""
        share = most / max(self.dataset.funnel.eligible(self.index), 1)
        return sample_of(len(self.dataset), self.eligible, share)

    def trials(self, rows: Rows) -> Trials:
        """The rows' trials, with weights in units of `unit_weight`."""
        trials = self.dataset.trials(self.index, rows)
        return trials._replace(weight=trials.weight / self.unit_weight)

    def discounted(self, rows: Rows) -> Trials:
        """The trials, each with a weight that says how much it can teach."""
        trials, discounts = self.trials(rows), self.dataset.discounts
        return (
            trials
            if discounts is None
            else trials._replace(weight=trials.weight * discounts[rows, self.index])
        )

    @property
    def negatives_kept(self) -> float:
        return 1 / max(self.negative_weight, 1)

    def trials_as_sampled(self, rows: Rows) -> Trials:
        """The trials without down-sampling's weights. Divide the odds by `negatives_kept` to match.

        A Bayesian update would take a negative of weight 10 for ten independent rows.
        """
        positive, weight, maturity = self.discounted(rows)
        return Trials(positive, np.where(positive, weight, weight * self.negatives_kept), maturity)


def tasks_of(dataset: Dataset) -> list[Task]:
    """A task for each goal, with its base rate and its weights' scale measured on all rows."""
    return [_measured_task(dataset, index) for index in range(len(dataset.goals))]


def _measured_task(dataset: Dataset, index: int) -> Task:
    unscaled, sums = Task(dataset, index, unit_weight=1, base_rate=0), np.zeros(4)
    for chunk in chunks(len(dataset)):
        rows = unscaled.eligible(np.arange(chunk.start, chunk.stop))
        positive, weight, maturity = unscaled.trials(rows)
        terms = positive * weight, positive * weight**2, maturity * weight, maturity * weight**2
        sums += [term.sum() for term in terms]
    positives, positive_squares, trials, trial_squares = sums
    base_rate = float(np.clip(positives / (trials or 1), 1e-9, 0.999))
    if dataset.labels.has_counts:  # each impression is one trial
        return Task(dataset, index, 1, base_rate, trials)
    mean_weight = (dataset.funnel.row_weight or 1) / max(dataset.funnel.rows, 1)
    unit = positive_squares / positives if positives else mean_weight
    negative_weight = 1.0
    if trials > 1.01 * positives:
        negative_weight = max((trial_squares - positive_squares) / (trials - positives) / unit, 0)
    return Task(dataset, index, unit, base_rate, trials / unit, negative_weight)


@inlined
def slope_and_information(rate: Any, positive: Any, weight: Any, maturity: Any) -> tuple[Any, Any]:
    """The log-likelihood's gradient and Fisher information with respect to the logit of `rate`.

    It takes numbers or arrays.
    """
    seen = rate * maturity
    scale = weight * (1 - rate) / (1 - seen + 1e-12)
    return scale * (positive - seen), scale * seen * (1 - rate)


@inlined
def quick_exp(x: Any) -> Any:
    """exp(x) to within 0.01% from -20 to 20. It uses only arithmetic, so that it vectorises."""
    small = x * (1 / 256)
    result = 1 + small * (1 + small * (1 / 2 + small * (1 / 6 + small * (1 / 24))))
    for _ in range(8):
        result = result * result
    return result

"""One goal's trees, fitted by LightGBM on a sample and weighed against the network."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Trials
from esmm.dataset.splits import Split
from esmm.features.encoded import Rows, sample_of, sampling_rng
from esmm.jit.threads import threads
from esmm.training.held_out import HeldOut, sigmoid
from esmm.training.mean_rates import MeanRate
from esmm.training.statistics.tasks import Task
from esmm.training.trees.inputs import Table, TreeInputs

if TYPE_CHECKING:
    from lightgbm import Booster

PARAMETERS = {
    "objective": "binary",
    "learning_rate": 0.15,
    "num_leaves": 15,
    "max_depth": 6,
    "min_data_in_leaf": 10,
    "feature_fraction": 0.6,
    "lambda_l2": 80,
    "max_bin": 63,
    "bin_construct_sample_cnt": 10_000,
    "enable_bundle": False,  # It is for sparse columns, and takes time to find that these are not.
    "max_cat_to_onehot": 1000,  # so a split on a category tests for one value
    "use_missing": False,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}
MOST_ROWS, MOST_CELLS, MOST_VALIDATED = 120_000, 20_000_000, 40_000
NEGATIVES_A_POSITIVE, FEW_ROWS = 4, 20_000  # beyond so many rows, the negatives are down-sampled
CROSS_VALIDATED_ROWS = 50_000  # in all folds' models together
LEAST_POSITIVES = 50  # to validate on
TREES_A_ROUND, MOST_ROUNDS, PATIENCE, TRIAL_ROUNDS = 10, 30, 2, 3
SHARES, USUAL_SHARE, SHARE_STD = np.linspace(0, 1, 11), 0.4, 0.25  # and its prior
LEAST_GAIN = 1.5  # in validation log-likelihood

Floats = NDArray[np.float64]


class Boosted(NamedTuple):
    booster: "Booster"
    share: float
    changes: Floats  # what the blend adds to the held-out rows' logits


class _Sample(NamedTuple):
    table: Table
    positive: Floats
    weight: Floats
    folds: NDArray[np.uint8]


def boosted(
    inputs: TreeInputs, task: Task, training: Split, held_out: HeldOut, network: Floats
) -> Boosted | None:
    """Returns None unless a blend beats `network`, the logits of the held-out rows."""
    rows = _sampled_rows(task, min(MOST_ROWS, MOST_CELLS // len(inputs.columns)))
    # A small log is cross-validated on the members' folds. Otherwise the first member's will do.
    members = np.sort(np.unique(held_out.split.uses, axis=0, return_index=True)[1])
    members = members[: max(1, CROSS_VALIDATED_ROWS // max(len(rows), 1))]
    validation = Task(held_out.split.dataset, task.index, task.unit_weight, task.base_rate)
    checked = validation.eligible(held_out.rows)
    member_of = held_out.split.uses[members][:, validation.dataset.validation_folds[checked]]
    checked, member_of = checked[member_of.any(0)], member_of[:, member_of.any(0)].argmax(0)
    step = len(checked) // MOST_VALIDATED + 1
    checked, member_of = checked[::step], member_of[::step]
    trials, places = validation.discounted(checked), held_out.rows.searchsorted(checked)
    if np.count_nonzero(trials.positive * trials.weight) < LEAST_POSITIVES:
        return None

    sample = _sample(inputs, task, rows)
    values, logits = inputs.table(validation.dataset, task.index, checked)
    seed = inputs.trainable.settings.seed
    boosters = [_booster(inputs, sample, training.uses[m][sample.folds], seed) for m in members]
    blend = _Blend(task, trials, network[places])
    losses, best = [], (0, 0.0, 0.0, logits)
    for number in range(MOST_ROUNDS):
        logits = logits.copy()
        for index, booster in enumerate(boosters):
            logits[member_of == index] += _grow(booster, values[member_of == index], TREES_A_ROUND)
        losses.append(blend.loss(logits, 1))
        if losses[-1] == min(losses):
            best = (number + 1) * TREES_A_ROUND, *blend.best_share(logits), logits
        is_hopeless = number + 1 >= TRIAL_ROUNDS and best[2] < LEAST_GAIN / 2
        if is_hopeless or min(losses) < min(losses[-PATIENCE:]):
            break
    count, share, gain, logits = best
    if gain < LEAST_GAIN:
        return None
    final = _booster(inputs, sample, np.ones(len(rows), bool), seed)
    _grow(final, values[:1], count)
    changes = np.zeros(len(network))
    changes[places] = blend.logits(logits, share) - blend.network
    return Boosted(final, share, changes)


class _Blend(NamedTuple):
    task: Task
    trials: Trials
    network: Floats

    def logits(self, trees: Floats, share: float) -> Floats:
        """The blend keeps the network's mean rate, which has been calibrated."""
        logits = self.network + share * (trees - trees.mean() + self.network.mean() - self.network)
        weights = self.trials.weight * self.trials.maturity
        wanted = MeanRate(self.task, self.network, weights).predicted
        return np.asarray(logits + MeanRate(self.task, logits, weights).shift_to(wanted))

    def loss(self, trees: Floats, share: float) -> float:
        return -self.trials.likelihood(sigmoid(self.logits(trees, share)))

    def best_share(self, trees: Floats) -> tuple[float, float]:
        """Return the likeliest share and its gain. The loss is close to a parabola in the share."""
        none, half, whole = (self.loss(trees, share) for share in (0, 0.5, 1))
        gains = (3 * none - 4 * half + whole) * SHARES - (
            2 * none - 4 * half + 2 * whole
        ) * SHARES**2
        best = np.argmax(gains - ((SHARES - USUAL_SHARE) / SHARE_STD) ** 2 / 2)
        return float(SHARES[best]), float(gains[best])


def _sampled_rows(task: Task, most: int) -> Rows:
    """About `most` rows or fewer. Leaving out negatives only shifts the logit by a constant."""
    funnel, labels = task.dataset.funnel, task.dataset.labels
    positives = funnel.positives[task.index]
    negatives = max(funnel.eligible(task.index) - positives, 1)
    if labels.has_counts:  # a row with a positive has negatives too
        return task.sample(most)
    kept, rng = min(1, max(NEGATIVES_A_POSITIVE * positives, FEW_ROWS) / negatives), sampling_rng(1)

    def thinned(rows: Rows) -> Rows:
        rows = task.eligible(rows)
        return np.compress(labels.positive[rows, task.index] | (rng.random(len(rows)) < kept), rows)

    return sample_of(len(task.dataset), thinned, most / (positives + kept * negatives))


def _sample(inputs: TreeInputs, task: Task, rows: Rows) -> _Sample:
    values, offsets = inputs.table(task.dataset, task.index, rows)
    positive, weight, maturity = task.trials_as_sampled(rows)
    # This weight gives a pending row the gradient that it has at the base rate.
    pending = maturity * (1 - task.base_rate) / (1 - maturity * task.base_rate)
    positives, weight = weight * positive, weight * (positive + (1 - positive) * pending)
    positive = positives / np.where(weight > 0, weight, 1)
    rate = float(np.average(positive, weights=weight))
    offsets += np.log(rate / (1 - rate + 1e-9)) - offsets.mean()
    offsets += MeanRate(task, offsets, weight).shift_to(rate)
    return _Sample(Table(values, offsets), positive, weight, task.dataset.validation_folds[rows])


def _booster(inputs: TreeInputs, sample: _Sample, used: NDArray[np.bool_], seed: int) -> "Booster":
    import lightgbm  # it is slow to import, and a small log needs none

    parameters = PARAMETERS | {"seed": seed % 2**31, "num_threads": threads()}
    if (sample.positive % 1).any():
        parameters["objective"] = "cross_entropy"  # it takes shares as labels
    values, offsets = (array[used] for array in sample.table)
    rows = lightgbm.Dataset(
        values,
        sample.positive[used],
        weight=sample.weight[used],
        init_score=offsets,
        categorical_feature=inputs.categorical,
        params=parameters,
    )
    return lightgbm.Booster(parameters, rows)


def _grow(booster: "Booster", values: NDArray[np.float32], count: int) -> Floats:
    """Add up to `count` trees, and return what they add to the logits of `values`."""
    start = booster.current_iteration()
    for _ in range(count):
        booster.update()
    if booster.current_iteration() == start or not len(values):
        return np.zeros(len(values))
    return np.asarray(booster.predict(values, start, count, raw_score=True, num_threads=threads()))

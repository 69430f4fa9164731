"""How out-of-vocabulary ids are scored. They all share their field's unknown id."""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset, Trials
from esmm.dataset.splits import Split
from esmm.features.encoded import Rows, sampling_rng
from esmm.features.encoder import UNKNOWN, Encoder
from esmm.stages.statistics import TargetStatistics
from esmm.training.held_out import HeldOut
from esmm.training.mean_rates import MeanRate
from esmm.training.statistics.tasks import tasks_of
from esmm.training.trainable import Trainable

SAMPLE_ROWS = 100_000
PAIRED_ROWS = 3000  # that are scored both with their id and without it
HIDDEN_WEIGHT = 0.01  # rows that truly have an unseen id are the better guide, where there are any
MOST_ROUNDS, SETTLED = 4, 0.05
RESIDUAL_STD = 0.05  # the prior of how far typical ids are from their predictions, in logits
FEW_UNSEEN = 0.2  # as a share of the weight
HEAVY = 8  # times the mean id's rows
LEAST_PAIRS, NEARLY_ALWAYS = 50, 0.95

Floats = NDArray[np.float64]


class HeavyIds(NamedTuple):
    """The ids with far more rows than the others, such as bots. No new id is like them."""

    starts: NDArray[np.int64]  # of each high-cardinality field in `is_heavy`
    is_heavy: NDArray[np.bool_]

    @classmethod
    def of(cls, encoder: Encoder, dataset: Dataset) -> "HeavyIds":
        codes, flags = _sample_codes(dataset), [np.zeros(0, bool)]
        for field in encoder.high_cardinality:
            counts = np.bincount(codes[:, field], minlength=encoder.singles[field].size)
            flags.append(counts * np.count_nonzero(counts) > HEAVY * len(codes))
        return cls(np.cumsum(list(map(len, flags))), np.concatenate(flags))


def unseen_coefficients(
    trainable: Trainable, dataset: Dataset, calibration: Floats
) -> NDArray[np.float32]:
    """The coefficients of each term's unknown value, such that hiding an id keeps the mean rates.

    Training comes close to that, but few of its rows have an unknown id, and all later rows may.
    It is measured without the history, which would still know a hidden id. Returns [terms, goals].
    """
    statistics, everything = (
        trainable.architecture.statistics,
        Split.whole(dataset, trainable.network.members),
    )
    assert statistics is not None
    coefficients, starts = statistics.coefficients, statistics.terms.starts
    before, nested = coefficients[starts], _nested_fields(trainable.model.encoder, dataset)
    for task in tasks_of(dataset):
        candidates, goal = task.sample(SAMPLE_ROWS), task.index
        trials = task.trials(candidates)
        _, weight, maturity = trials
        # A field goes after those within it, which are unknown whenever it is.
        for field in sorted(nested, key=lambda field: len(nested[field])) if weight.any() else ():
            likeness = _likeness_to_new_ids(statistics, dataset, field, candidates)
            rows, weights = _importance_sample(candidates, weight * maturity * likeness)
            scored = partial(HeldOut.of, trainable, everything, rows, history="absent", goal=goal)
            shown = MeanRate(task, scored().logits(goal, calibration), weights)
            wanted = _typical_rate(shown.predicted, trials, likeness)
            for _ in range(MOST_ROUNDS):  # the towers take the coefficient as an input, and react
                hidden = MeanRate(task, scored(nested[field]).logits(goal, calibration), weights)
                coefficients[starts[field], :, goal] += (shift := hidden.shift_to(wanted))
                if abs(shift) < SETTLED:
                    break
    calibrated = coefficients[starts, -1, : len(dataset.goals)]
    coefficients[starts] = before  # the runs of a comparison share this table
    return calibrated


def _typical_rate(predicted: float, trials: Trials, likeness: Floats) -> float:
    """Correct the mean prediction for the rows that are like new ids by the labels of known ids.

    Where a few heavy ids fill the log, they pull the predictions for all the others their way.
    Truly unseen ids get no such correction, since the history accounts for their being new.
    """
    weight = trials.weight * likeness
    if weight @ (likeness == 1) > FEW_UNSEEN * weight.sum():
        return predicted
    total = weight @ trials.maturity
    information = total**2 / (weight**2 @ trials.maturity) * predicted * (1 - predicted)
    shrinkage = information / (information + RESIDUAL_STD**-2)
    return float(predicted + shrinkage * (weight @ trials.positive / total - predicted))


def _likeness_to_new_ids(
    statistics: TargetStatistics, dataset: Dataset, field: int, rows: Rows
) -> Floats:
    """Each row's weight. An id counts at most as an average one, and a heavy id hardly at all."""
    start, size = statistics.terms.starts[field], statistics.terms.sizes[field]
    # The table holds (log1p(count) - a constant) / 3, for each value and fold.
    log_counts = statistics.target_encodings[start : start + size, :, -1]
    counts = np.expm1(3 * (log_counts[:, -1] - log_counts[UNKNOWN, -1]).astype(float))
    codes, folds = dataset.features.codes[rows, field], dataset.folds[rows]
    # To a row, a value that no other fold has is unseen: it has a count of none.
    is_unseen = log_counts[codes, folds] == log_counts[UNKNOWN, folds]
    mean = counts.sum() / max(np.count_nonzero(counts), 1)
    per_row = mean / np.maximum(counts[codes], mean + 1e-9)
    per_row[counts[codes] > HEAVY * mean] *= HIDDEN_WEIGHT
    return np.where(is_unseen, 1, HIDDEN_WEIGHT * per_row)


def _importance_sample(rows: Rows, weights: Floats) -> tuple[Rows, Floats]:
    """About `PAIRED_ROWS` of the rows, drawn by their weights, which are adjusted to match."""
    chances = np.minimum(1, weights * PAIRED_ROWS / weights.sum())
    drawn = sampling_rng().random(len(rows)) < chances
    return rows[drawn], weights[drawn] / chances[drawn]


def _nested_fields(encoder: Encoder, dataset: Dataset) -> dict[int, list[int]]:
    """For each high-cardinality field, itself and those nested in it, as searches are in users.

    A new visitor can only have new searches.
    """
    fields = encoder.high_cardinality
    codes = _sample_codes(dataset, SAMPLE_ROWS // 4)[:, fields]
    is_id = (codes != UNKNOWN) & (codes != encoder.missing_codes[fields])
    by_chance = (codes == np.roll(codes, len(codes) // 2, axis=0)).mean(axis=0)
    nested = {int(field): [int(field)] for field in fields}
    for inner, field in enumerate(fields.tolist()):
        order = np.flatnonzero(is_id[:, inner])
        order = order[codes[order, inner].argsort(kind="stable")]
        pairs = np.flatnonzero(np.diff(codes[order, inner]) == 0)[: PAIRED_ROWS * 4]
        if len(pairs) >= LEAST_PAIRS:
            agreement = (codes[order[pairs]] == codes[order[pairs + 1]]).mean(axis=0)
            for outer in fields[(agreement >= NEARLY_ALWAYS) & (by_chance < 0.5)].tolist():
                nested[outer] += [field] * (outer != field)
    return nested


def _sample_codes(dataset: Dataset, most: int = SAMPLE_ROWS) -> NDArray[np.int32]:
    return dataset.features.codes[:: len(dataset) // most + 1]

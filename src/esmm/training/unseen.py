"""How an id that training never saw is scored."""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset
from esmm.dataset.splits import Split
from esmm.features.encoded import Rows, sampling_rng
from esmm.features.encoder import UNKNOWN, Encoder
from esmm.model.trainable import Trainable
from esmm.training.held_out import HeldOut
from esmm.training.levels import Level
from esmm.training.statistics.tasks import tasks_of

SAMPLE_ROWS = 100_000
PAIRED_ROWS = 3000  # that are scored both with their id and without it
HIDDEN_WEIGHT = 0.01  # rows that truly have an unseen id are the better guide, where there are any
MOST_ROUNDS, SETTLED = 4, 0.05
HEAVY = 30  # times the mean id's rows
LEAST_PAIRS, NEARLY_ALWAYS = 50, 0.95

Floats = NDArray[np.float64]


class HeavyIds(NamedTuple):
    """Those with far more rows than the others, such as bots. No new id is like them."""

    starts: NDArray[np.int64]  # of each open-ended field in `is_heavy`
    is_heavy: NDArray[np.bool_]

    @classmethod
    def of(cls, encoder: Encoder, dataset: Dataset) -> "HeavyIds":
        codes, flags = _sample_codes(dataset), [np.zeros(0, bool)]
        for field in encoder.open_ended:
            counts = np.bincount(codes[:, field], minlength=encoder.singles[field].size)
            flags.append(counts * np.count_nonzero(counts) > HEAVY * len(codes))
        return cls(np.cumsum(list(map(len, flags))), np.concatenate(flags))


def unseen_coefficients(
    trainable: Trainable, dataset: Dataset, blend: Floats
) -> NDArray[np.float32]:
    """The two effects of each term's unknown value, such that hiding an id keeps the mean rates.

    Training comes near that, but few of its rows have an unknown id, and all later ones may.
    """
    model, everything = trainable.model, Split.whole(dataset, trainable.network.members)
    assert model.target_statistics is not None
    coefficients, starts = (
        model.target_statistics.coefficients,
        model.target_statistics.terms.starts,
    )
    before, nested = coefficients[starts], _nested_fields(model.encoder, dataset)
    for stage, task in enumerate(tasks_of(dataset)):
        candidates = task.sample(SAMPLE_ROWS)
        _, weight, maturity = task.trials(candidates)
        # A field goes after those within it, which are unknown whenever it is.
        for field in sorted(nested, key=lambda field: len(nested[field])) if weight.any() else ():
            likeness = _likeness_to_new_ids(trainable, dataset, field, candidates)
            rows, weights = _thinned(candidates, weight * maturity * likeness)
            scored = partial(HeldOut.of, trainable, everything, rows)
            wanted = Level(task, scored().parts[stage] @ blend[stage], weights).predicted
            for _ in range(MOST_ROUNDS):  # the towers answer to the change too
                hidden = Level(task, scored(nested[field]).parts[stage] @ blend[stage], weights)
                coefficients[starts[field], :, stage] += (shift := hidden.shift_to(wanted))
                if abs(shift) < SETTLED:
                    break
    calibrated = coefficients[starts, -1, :2]
    coefficients[starts] = before  # other runs share the table
    return calibrated


def _likeness_to_new_ids(trainable: Trainable, dataset: Dataset, field: int, rows: Rows) -> Floats:
    """Each row's weight. An id counts at most as an average one, however many rows it has."""
    target_statistics = trainable.model.target_statistics
    assert target_statistics is not None
    start, size = target_statistics.terms.starts[field], target_statistics.terms.sizes[field]
    log_counts = target_statistics.rates[
        start : start + size, :, 2
    ]  # [values, folds + 1], shifted and scaled
    of_all = np.expm1(3 * (log_counts[:, -1] - log_counts[UNKNOWN, -1]).astype(float))
    codes, folds = dataset.features.codes[rows, field], dataset.folds[rows]
    # To a row, a value that no other fold has is unseen: it has a count of none.
    is_unseen = log_counts[codes, folds] == log_counts[UNKNOWN, folds]
    mean = of_all.sum() / max(np.count_nonzero(of_all), 1)
    return np.where(is_unseen, 1, HIDDEN_WEIGHT * mean / np.maximum(of_all[codes], mean + 1e-9))


def _thinned(rows: Rows, weights: Floats) -> tuple[Rows, Floats]:
    """About `PAIRED_ROWS` of the rows, drawn by their weights, which are adjusted to match."""
    chances = np.minimum(1, weights * PAIRED_ROWS / weights.sum())
    drawn = sampling_rng().random(len(rows)) < chances
    return rows[drawn], weights[drawn] / chances[drawn]


def _nested_fields(encoder: Encoder, dataset: Dataset) -> dict[int, list[int]]:
    """For each open-ended field, those that lie within it, as a visitor's searches do, and itself.

    A new visitor can only have new searches.
    """
    fields = encoder.open_ended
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

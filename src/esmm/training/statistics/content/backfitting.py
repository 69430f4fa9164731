"""Fitting one goal's content terms in turn, by Newton steps, for all per-fold tables at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import FOLDS, Ragged, Rows, sampling_rng
from esmm.features.encoder import Encoder
from esmm.jit import kernel
from esmm.jit.vectors import load, store
from esmm.stages.content import NO_FIELD, Features, Source
from esmm.training.statistics.content.ridge import (
    FIRST_VARIANCE,
    LANES,
    PARTS,
    Floats,
    Matrix,
    Problem,
    sums_by,
)
from esmm.training.statistics.tasks import Task, quick_exp, slope_and_information

ALL_FOLDS = FOLDS  # the index of the table that is made from all folds
MANY_RECORDS, LEAST_SHARING = 200, 1.5  # the second is the records that an entry is in, on average
MOST_SWEEPS, LONGEST_STEP, SETTLED = 8, 2, 0.1  # the last two are in logits
# The per-fold tables are padded to the SIMD width, `LANES`.
# For each fold, these are the tables that its rows inform.
_INFORMS = 1 - np.eye(FOLDS, LANES, dtype=np.float32)


@dataclass
class RandomEffects:
    """What each group adds beyond its content. The additive model fits that again afterwards."""

    variances: Floats  # [groups]
    means: Floats  # [groups, tables]

    @classmethod
    def of(cls, groups: int, variance: float | Floats) -> "RandomEffects":
        return cls(np.full(groups, variance, np.float32), np.zeros((groups, LANES), np.float32))


@dataclass
class Block:
    """A term while it is fitted. A unit is the rows that have the same content and group."""

    matrix: Matrix
    unit_of_row: Rows
    groups: Rows  # each unit's
    random: RandomEffects
    effects: Floats  # [units, tables], the term's part of the logits
    prior_precisions: Floats  # [entries]
    prior_means: Floats  # [entries, tables]
    weights: Floats  # [entries, tables], less their prior means

    @property
    def has_groups(self) -> bool:
        return len(self.random.variances) > PARTS


class Fitted(NamedTuple):
    """A block's result, for the entries that its rows have."""

    entries: Rows
    weights: Floats  # [entries, tables]
    information: Floats  # [entries], which the rows have added to the prior's precision


class Counts(NamedTuple):
    entries: Rows
    sums: Floats  # [2, entries, tables]: the positives and the trials of the rows with each entry


class Backfit:
    """A goal's rows, and their logits under each fold's table."""

    def __init__(self, encoder: Encoder, task: Task, rows: Rows, offsets: Floats) -> None:
        """`offsets`, [rows] or [rows, tables], are the other terms' logits, without weights."""
        self.encoder, self.task, self.rows = encoder, task, rows
        self.logits = np.empty((len(rows), LANES), np.float32)
        self.logits[:] = offsets if offsets.ndim == 2 else offsets[:, None]
        self.folds, self.trials = task.dataset.folds[rows], task.trials_as_sampled(rows)
        self.of_owners: dict[int, RandomEffects] = {}  # the caller fills it

    def thinned(self, step: int) -> "Backfit":
        return Backfit(self.encoder, self.task, self.rows[::step], self.logits[::step])

    def block(self, source: Source, owner: int = NO_FIELD) -> Block:
        encoded, size = self.task.dataset.features, source.size(self.encoder)
        features = source.features(encoded, self.rows, source.matches(self.encoder))
        records, of_row = _without_repeats(features, size)
        count = int(of_row.max(initial=0)) + 1
        if owner != NO_FIELD:
            groups, random = encoded.codes[self.rows, owner], self.of_owners[owner]
        elif MANY_RECORDS <= count <= len(of_row) / 2 and _share_entries(records):
            # Each record is an item without an id.
            groups, random = of_row, RandomEffects.of(count, FIRST_VARIANCE)
        else:  # the rows are independent, and the groups are the parts of the cross-validation
            groups, random = self.folds * PARTS // FOLDS, RandomEffects.of(PARTS, FIRST_VARIANCE)
        units, unit_of_row = np.unique(of_row << 31 | groups, return_inverse=True)
        matrix = Matrix(records, units >> 31)
        effects = np.zeros((len(units), LANES), np.float32)
        means, weights = np.zeros((2, len(matrix.entries), LANES), np.float32)
        precisions = np.ones(len(matrix.entries), np.float32)
        return Block(
            matrix, unit_of_row, units & 2**31 - 1, random, effects, precisions, means, weights
        )

    def parts(self, block: Block) -> Rows:
        """Each unit's part in a cross-validation, which holds out whole groups, as new items are.

        In a log with times the parts are periods too, since a word's appeal may be short-lived.
        """
        if not (self.task.dataset.has_periods and block.has_groups):
            return block.groups % PARTS
        of_row = block.groups[block.unit_of_row]
        rows = np.bincount(of_row)
        present = np.flatnonzero(rows)
        order = (np.bincount(of_row, self.folds)[present] / rows[present]).argsort(kind="stable")
        parts = np.zeros_like(rows)
        parts[present[order]] = np.arange(len(order)) * PARTS // len(order)
        return parts[block.groups]

    def problem(self, block: Block) -> Problem:
        gradient, information = _unit_sums(
            block.unit_of_row, len(block.groups), self.logits, self.folds, *self.trials
        )
        targets = gradient + information * (block.effects + block.random.means[block.groups])
        return Problem(block.matrix, block.groups, information, targets, block.random.variances)

    def step(self, block: Block, *, with_weights: bool = True) -> float:
        """Move the random effects and the weights. Returns the logits' typical change."""
        problem, effects = self.problem(block), block.effects
        if with_weights:
            rest = problem.less(block.matrix.times(block.prior_means))
            block.weights = rest.solve(block.prior_precisions[:, None], block.weights)
            effects = block.matrix.times(block.prior_means + block.weights)
        means = problem.group_effects(problem.less(effects).targets, problem.group_precisions())
        of_term, of_groups = effects - block.effects, means - block.random.means
        change = of_term + of_groups[block.groups]
        sizes = np.abs(change[:, ALL_FOLDS])
        # Far from the optimum, a whole Newton step would overshoot it.
        share = np.float32(LONGEST_STEP / max(np.quantile(sizes, 0.999), LONGEST_STEP))
        block.effects += share * of_term
        block.random.means += share * of_groups
        self.logits += (share * change).take(block.unit_of_row, axis=0)
        return float(np.sqrt(np.mean(sizes**2))) if share == 1 else LONGEST_STEP

    def fit(self, blocks: Sequence[Block]) -> list[Fitted]:
        for _ in range(MOST_SWEEPS):
            if max(map(self.step, blocks), default=0) < SETTLED:
                break
        return [
            Fitted(
                b.matrix.entries,
                b.prior_means + b.weights,
                self.problem(b).diagonal()[:, ALL_FOLDS],
            )
            for b in blocks
        ]

    def release(self, block: Block) -> None:
        """Take the block's random effects out of the logits, for later terms to explain."""
        self.logits -= block.random.means[block.groups[block.unit_of_row]]

    def counts(self, block: Block) -> Counts:
        positive, weight, maturity = self.task.trials(self.rows)
        counts = []
        for terms in positive * weight, maturity * weight:
            of_rows = _INFORMS[self.folds] * terms.astype(np.float32)[:, None]
            of_units = sums_by(block.unit_of_row, of_rows, len(block.groups))
            counts.append(block.matrix.transposed_times(of_units, power=0))
        return Counts(block.matrix.entries, np.array(counts))


def _share_entries(records: Ragged | Floats) -> bool:
    """Whether records can learn from each other. Lists of one id each can't."""
    if not isinstance(records, Ragged):
        return True
    entries = np.count_nonzero(np.bincount(records.codes))
    return bool(np.count_nonzero(records.weights) > LEAST_SHARING * entries)


def _without_repeats(features: Features, size: int) -> Features:
    """Merge equal lists, which a log repeats in each row. Vectors were merged when encoded."""
    if not isinstance(features.records, Ragged):
        return features
    directions = sampling_rng().standard_normal((size, 2), np.float32)
    hashes = features.times(directions).view(np.uint64)[:, 0]
    _, firsts, of_record = np.unique(hashes, return_index=True, return_inverse=True)
    return Features(features.records.take(firsts)[0], of_record[features.of_row])


@kernel
def _unit_sums(
    unit_of_row: Rows,
    units: int,
    logits: Floats,
    folds: NDArray[np.uint8],
    positive: NDArray[np.float64],
    weight: NDArray[np.float64],
    maturity: NDArray[np.float64],
) -> tuple[Floats, Floats]:
    """Each unit's gradient and information, [units, tables], without the table's own fold."""
    gradient, information = (
        np.zeros((units, LANES), np.float32),
        np.zeros((units, LANES), np.float32),
    )
    bounded = np.empty(LANES, np.float32)
    for row, unit in enumerate(unit_of_row):
        for table in range(LANES):
            bounded[table] = min(max(logits[row, table], -15), 15)
        rate = 1 / (1 + quick_exp(0 - load(LANES, bounded, 0)))
        weights = weight[row] * load(LANES, _INFORMS, folds[row], 0)
        slope, curvature = slope_and_information(rate, positive[row], weights, maturity[row])
        store(load(LANES, gradient, unit, 0) + slope, gradient, unit, 0)
        store(load(LANES, information, unit, 0) + curvature, information, unit, 0)
    return gradient, information

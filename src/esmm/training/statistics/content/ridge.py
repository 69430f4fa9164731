"""Ridge regression with a random effect for each group, solved by conjugate gradients.

The rows of one item share its title, and also whatever else is special about the item. With that as
a random effect, an item counts as about one observation of its words, however many rows it has.
`LANES` problems are solved side by side, in SIMD: one for each fold's table, or for each prior.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import Ragged, Rows
from esmm.jit import kernel
from esmm.jit.vectors import load, store, zeros

LANES = 16
MOST_STEPS, TOLERANCE = 40, 0.01
PARTS, GRID = 3, 4.0 ** np.arange(-2, 3)  # of the cross-validation, and its priors' variances
FIRST_VARIANCE, MOST_GRIDS = 0.1, 4

Floats = NDArray[np.float32]


class Matrix:
    """A design matrix with a row for each unit. Units may share a record."""

    def __init__(self, records: Ragged | Floats, of_unit: Rows) -> None:
        self.of_unit = of_unit
        if isinstance(records, Ragged):  # only the entries that occur are solved for
            is_used = np.bincount(records.codes) > 0
            self.entries, self.count = np.flatnonzero(is_used), len(records.offsets) - 1
            records = records._replace(codes=(is_used.cumsum(dtype=np.int32) - 1)[records.codes])
        else:
            self.entries, self.count = np.arange(records.shape[1]), len(records)
        self.records = records

    def times(self, weights: Floats) -> Floats:
        """[entries, lanes] to [units, lanes]."""
        records = self.records
        by_record = (
            _times(*records[1:4], weights) if isinstance(records, Ragged) else records @ weights
        )
        return np.asarray(by_record.take(self.of_unit, axis=0))

    def transposed_times(self, values: Floats, power: int = 1) -> Floats:
        """[units, lanes] to [entries, lanes]. The matrix's cells are first raised to `power`."""
        records, by_record = self.records, sums_by(self.of_unit, values, self.count)
        if isinstance(records, Ragged):
            cells = records.weights if power == 1 else records.weights**power
            return _transposed_times(*records[1:3], cells, by_record, len(self.entries))
        return np.ascontiguousarray((by_record.T @ (records if power == 1 else records**power)).T)


class Problem(NamedTuple):
    """A quadratic approximation of the log-likelihood, as a function of the units' effects."""

    matrix: Matrix
    groups: Rows  # each unit's
    information: Floats  # [units, lanes]
    targets: Floats  # [units, lanes]: the information times the effect that the unit's rows suggest
    group_variances: Floats  # [groups]

    def group_precisions(self) -> Floats:
        summed = sums_by(self.groups, self.information, len(self.group_variances))
        return np.asarray(summed + 1 / self.group_variances[:, None])

    def group_effects(self, targets: Floats, precisions: Floats) -> Floats:
        return sums_by(self.groups, targets, len(precisions)) / precisions

    def beyond_groups(self, targets: Floats, precisions: Floats) -> Floats:
        """What is left of `targets` once the random effects have taken their share."""
        effects = self.group_effects(targets, precisions)
        return targets - self.information * effects.take(self.groups, axis=0)

    def less(self, effects: Floats) -> "Problem":
        return self._replace(targets=self.targets - self.information * effects)

    def diagonal(self) -> Floats:
        """The information about each weight, with each unit taken as a group of its own."""
        bounded = self.information / (
            1 + self.information * self.group_variances[self.groups, None]
        )
        return self.matrix.transposed_times(np.asarray(bounded), power=2)

    def solve(self, prior_precisions: Floats, start: Floats | None = None) -> Floats:
        """Return the posterior means of weights whose prior mean is 0, [entries, lanes]."""
        matrix, precisions = self.matrix, self.group_precisions()

        def apply(weights: Floats) -> Floats:
            left = self.beyond_groups(self.information * matrix.times(weights), precisions)
            return matrix.transposed_times(left) + prior_precisions * weights

        diagonal = self.diagonal() + prior_precisions
        residual = matrix.transposed_times(self.beyond_groups(self.targets, precisions))
        enough = TOLERANCE**2 * _dots(residual, residual / diagonal)
        weights = np.zeros_like(residual) if start is None else start.copy()
        if start is not None:
            residual -= apply(weights)
        direction = residual / diagonal
        size = _dots(residual, direction)
        for _ in range(MOST_STEPS):
            if (size <= enough).all():
                break
            change = apply(direction)
            step = size / (_dots(direction, change) + 1e-30)
            weights += step * direction
            residual -= step * change
            scaled, before = residual / diagonal, size
            size = _dots(residual, scaled)
            direction = scaled + size / (before + 1e-30) * direction
        return weights

    def evidence_for(self, effects: Floats) -> tuple[Floats, Floats]:
        """The log-likelihood's gradient and curvature in a factor on `effects`, for each lane."""
        precisions = self.group_precisions()
        left = self.beyond_groups(self.information * effects, precisions)
        return _dots(self.beyond_groups(self.targets, precisions), effects), _dots(left, effects)


class Choice(NamedTuple):
    variance: float  # of the weights' prior
    gain: float  # in log-likelihood, on groups that were held out
    effects: Floats  # [units, 1], each predicted without its own group


def cross_validated(
    problem: Problem, parts: Rows, least_gain: float, centre: float = FIRST_VARIANCE
) -> Choice:
    """Choose the prior that best predicts each of the units' `parts` from the others.

    All of the problem's lanes must be equal.
    """
    lanes, units = np.arange(LANES), np.arange(len(parts))
    is_held_out = parts[:, None] == lanes % PARTS

    def part(chosen: NDArray[np.bool_]) -> Problem:
        return problem._replace(
            information=problem.information * chosen, targets=problem.targets * chosen
        )

    for _ in range(MOST_GRIDS):
        variances = centre * np.resize(GRID.repeat(PARTS), LANES)
        effects = problem.matrix.times(part(~is_held_out).solve((1 / variances).astype(np.float32)))
        gradient, curvature = part(is_held_out).evidence_for(effects)
        gains = (gradient - curvature / 2)[: PARTS * len(GRID)].reshape(-1, PARTS).sum(axis=1)
        best = int(gains.argmax())
        held_out = effects[units, best * PARTS + parts, None]
        choice = Choice(float(centre * GRID[best]), float(gains[best]), held_out)
        if best < len(GRID) - 1 or gains[-1] - gains[-2] < least_gain / 2:
            break
        centre = choice.variance * GRID[-2]
    return choice


def _dots(one: Floats, other: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->j", one, other))


@kernel
def sums_by(index: Rows, values: Floats, size: int) -> Floats:
    """Add up the rows of `values`, [rows, lanes], that have the same index."""
    sums = np.zeros((size, LANES), np.float32)
    for row, target in enumerate(index):
        store(load(LANES, sums, target, 0) + load(LANES, values, row, 0), sums, target, 0)
    return sums


@kernel
def _times(codes: NDArray[np.int32], offsets: Rows, cells: Floats, weights: Floats) -> Floats:
    products = np.empty((len(offsets) - 1, LANES), np.float32)
    for record in range(len(products)):
        total = zeros(LANES)
        for entry in range(offsets[record], offsets[record + 1]):
            total = total + load(LANES, weights, codes[entry], 0) * cells[entry]
        store(total, products, record, 0)
    return products


@kernel
def _transposed_times(
    codes: NDArray[np.int32], offsets: Rows, cells: Floats, values: Floats, size: int
) -> Floats:
    products = np.zeros((size, LANES), np.float32)
    for record in range(len(values)):
        value = load(LANES, values, record, 0)
        for entry in range(offsets[record], offsets[record + 1]):
            code = codes[entry]
            store(load(LANES, products, code, 0) + value * cells[entry], products, code, 0)
    return products

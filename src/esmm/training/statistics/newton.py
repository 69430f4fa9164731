"""Block coordinate descent for the additive model on a sample: a Newton step for each column."""

import numpy as np
from numba import prange
from numpy.typing import NDArray

from esmm.dataset.dataset import Trials
from esmm.jit import inlined, kernel
from esmm.jit.threads import parallel_kernel, threads
from esmm.jit.vectors import load, store
from esmm.training.statistics.tasks import quick_exp, slope_and_information

BLOCK = 512  # rows at a time, so that their terms stay in the cache
WORTH_A_THREAD = 10_000  # rows
FEW_VALUES = 32
SPACER = 8  # unused sums, so that no two threads write to one cache line

Codes = NDArray[np.int32]
Doubles = NDArray[np.float64]
Floats = NDArray[np.float32]


class RowRates:
    """Each row's label, weight and maturity, and its odds under the current coefficients."""

    def __init__(self, trials: Trials, odds: float) -> None:
        self.rows = np.array([*trials, np.full_like(trials.positive, odds)], np.float32)
        parts = min(threads(), len(trials.positive) // WORTH_A_THREAD + 1)
        self.ends = np.linspace(0, len(trials.positive), parts + 1).astype(np.int64)

    def step(
        self,
        codes: Codes,
        covariate: Floats,
        coefficients: Doubles,
        prior_means: Doubles,
        prior_variance: float,
    ) -> Doubles:
        """Move one column's `coefficients` and the intercept together.

        The coefficients' prior has the means `prior_means` and the variance `prior_variance`.
        `covariate` is empty unless the column is a slope. Returns the Fisher information that the
        rows hold about each coefficient.
        """
        # With few values, consecutive rows would wait on the same sum, so four sums take turns.
        turns = 4 if len(coefficients) < FEW_VALUES else 1
        sums = np.zeros((len(self.ends) - 1, turns, len(coefficients) + SPACER, 4), np.float32)
        _add_up(self.ends, codes, covariate, self.rows, sums)
        information, steps, shift = _solve(
            sums.reshape(-1, *sums.shape[2:]), coefficients, prior_means, prior_variance
        )
        _move(codes, covariate, steps, shift, np.exp(steps + shift), self.rows[3])
        return information


@parallel_kernel
def _add_up(
    ends: NDArray[np.int64], codes: Codes, covariate: Floats, rows: Floats, sums: Floats
) -> None:
    for part in prange(len(sums)):
        span = slice(ends[part], ends[part + 1])
        positive, weight = rows[0][span], rows[1][span]
        maturity, odds = rows[2][span], rows[3][span]
        _add_part(codes[span], covariate[span], positive, weight, maturity, odds, sums[part])


@inlined
def _add_part(
    codes: Codes,
    covariate: Floats,
    positive: Floats,
    weight: Floats,
    maturity: Floats,
    odds: Floats,
    sums: Floats,
) -> None:
    """Sum by code the gradient, the information, and the cross term with the intercept.

    Code 0 has no coefficient, so its place holds the intercept's gradient and information.
    """
    gradients, curvatures = np.empty(BLOCK, np.float32), np.empty(BLOCK, np.float32)
    terms, total_gradient, total_curvature = np.zeros((BLOCK, 4), np.float32), 0.0, 0.0
    for first in range(0, len(codes), BLOCK):
        count = min(BLOCK, len(codes) - first)
        for i in range(count):
            row = np.uint64(first + i)
            rate = odds[row] / (np.float32(1) + odds[row])
            gradients[i], curvatures[i] = slope_and_information(
                rate, positive[row], weight[row], maturity[row]
            )
        for i in range(count):
            x = covariate[np.uint64(first + i)] if len(covariate) else np.float32(1)
            terms[i, 0], terms[i, 1] = gradients[i] * x, curvatures[i] * x * x
            terms[i, 2] = curvatures[i] * x
        for i in range(count):
            total_gradient, total_curvature = (
                total_gradient + gradients[i],
                total_curvature + curvatures[i],
            )
        for i in range(count):
            turn, code = i & (len(sums) - 1), codes[np.uint64(first + i)]
            store(load(4, sums, turn, code, 0) + load(4, terms, i, 0), sums, turn, code, 0)
    sums[:, 0] = 0
    sums[0, 0, 0], sums[0, 0, 1] = total_gradient, total_curvature


@kernel
def _solve(
    sums: Floats, coefficients: Doubles, prior_means: Doubles, prior_variance: float
) -> tuple[Doubles, Doubles, float]:
    """Update `coefficients`, and return their information, their steps and the intercept's."""
    gradient, information, cross_term = np.zeros((3, len(coefficients)))
    for part in sums:
        for code in range(len(coefficients)):
            gradient[code] += part[code, 0]
            information[code] += part[code, 1]
            cross_term[code] += part[code, 2]
    total_gradient, total_curvature, information[0] = gradient[0], information[0] + 1e-3, 0
    for code in range(1, len(coefficients)):
        gradient[code] -= (coefficients[code] - prior_means[code]) / prior_variance
        ratio = cross_term[code] / (information[code] + 1 / prior_variance)
        total_gradient, total_curvature = (
            total_gradient - ratio * gradient[code],
            total_curvature - ratio * cross_term[code],
        )
    shift, steps = (
        min(1.0, max(-1.0, total_gradient / max(total_curvature, 1e-3))),
        np.zeros(len(coefficients)),
    )
    for code in range(1, len(coefficients)):
        step = (gradient[code] - cross_term[code] * shift) / (
            information[code] + 1 / prior_variance
        )
        steps[code] = min(1.0, max(-1.0, step))
        coefficients[code] += steps[code]
    return information, steps, shift


@parallel_kernel
def _move(
    codes: Codes, covariate: Floats, steps: Doubles, shift: float, factors: Doubles, odds: Floats
) -> None:
    if len(covariate):
        for row in prange(len(codes)):
            odds[row] *= quick_exp(steps[np.uint32(codes[row])] * covariate[row] + shift)
    else:
        for row in prange(len(codes)):
            odds[row] *= factors[np.uint32(codes[row])]

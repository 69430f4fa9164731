"""Newton steps for the additive model on a sample of rows, one column at a time."""

import numpy as np
from numba import prange
from numpy.typing import NDArray

from esmm.jit import inlined, kernel
from esmm.jit.threads import parallel_kernel, threads
from esmm.jit.vectors import load, store
from esmm.training.statistics.tasks import Trials, quick_exp, slope_and_information

BLOCK = 512  # rows, whose terms stay in the cache
WORTH_A_THREAD = 10_000  # rows
FEW_VALUES = 32
SPACER = 8  # unused sums, so that no two threads write to one cache line

Codes = NDArray[np.int32]
Doubles = NDArray[np.float64]
Floats = NDArray[np.float32]


class RowRates:
    """Each row's hit, weight and maturity, and the odds that the effects so far give it."""

    def __init__(self, trials: Trials, rate: float) -> None:
        self.rows = np.array(
            [*trials, np.full_like(trials.positive, rate / (1 - rate))], np.float32
        )
        parts = min(threads(), len(trials.positive) // WORTH_A_THREAD + 1)
        self.ends = np.linspace(0, len(trials.positive), parts + 1).astype(np.int64)

    def step(
        self, codes: Codes, amounts: Floats, coefficients: Doubles, centres: Doubles, prior: float
    ) -> Doubles:
        """Move one column's `coefficients` and the intercept together.

        `amounts` is empty unless the column is a slope. Returns the information that the rows hold
        about each effect.
        """
        # Rows take turns at several sets of sums, where each would else wait for the one before.
        turns = 4 if len(coefficients) < FEW_VALUES else 1
        sums = np.zeros((len(self.ends) - 1, turns, len(coefficients) + SPACER, 4), np.float32)
        _add_up(self.ends, codes, amounts, self.rows, sums)
        information, steps, shift = _solve(
            sums.reshape(-1, *sums.shape[2:]), coefficients, centres, prior
        )
        _move(codes, amounts, steps, shift, np.exp(steps + shift), self.rows[3])
        return information


@parallel_kernel
def _add_up(
    ends: NDArray[np.int64], codes: Codes, amounts: Floats, rows: Floats, sums: Floats
) -> None:
    for part in prange(len(sums)):
        at = slice(ends[part], ends[part + 1])
        _add_part(
            codes[at], amounts[at], rows[0][at], rows[1][at], rows[2][at], rows[3][at], sums[part]
        )


@inlined
def _add_part(
    codes: Codes,
    amounts: Floats,
    hit: Floats,
    weight: Floats,
    maturity: Floats,
    odds: Floats,
    sums: Floats,
) -> None:
    """By code: the effect's slope and information, and what that shares with the intercept.

    Code 0 has no effect, so its place holds the intercept's own slope and information.
    """
    slopes, curves = np.empty(BLOCK, np.float32), np.empty(BLOCK, np.float32)
    terms, pull, stiffness = np.zeros((BLOCK, 4), np.float32), 0.0, 0.0
    for first in range(0, len(codes), BLOCK):
        count = min(BLOCK, len(codes) - first)
        for at in range(count):
            row = np.uint64(first + at)
            rate = odds[row] / (np.float32(1) + odds[row])
            slopes[at], curves[at] = slope_and_information(
                rate, hit[row], weight[row], maturity[row]
            )
        for at in range(count):
            amount = amounts[np.uint64(first + at)] if len(amounts) else np.float32(1)
            terms[at, 0], terms[at, 1] = slopes[at] * amount, curves[at] * amount * amount
            terms[at, 2] = curves[at] * amount
        for at in range(count):
            pull, stiffness = pull + slopes[at], stiffness + curves[at]
        for at in range(count):
            turn, code = at & (len(sums) - 1), codes[np.uint64(first + at)]
            store(load(4, sums, turn, code, 0) + load(4, terms, at, 0), sums, turn, code, 0)
    sums[:, 0] = 0
    sums[0, 0, 0], sums[0, 0, 1] = pull, stiffness


@kernel
def _solve(
    sums: Floats, coefficients: Doubles, centres: Doubles, prior: float
) -> tuple[Doubles, Doubles, float]:
    """The information, the effects' steps, which are taken here, and the intercept's."""
    slope, information, shared = np.zeros((3, len(coefficients)))
    for part in sums:
        for code in range(len(coefficients)):
            slope[code] += part[code, 0]
            information[code] += part[code, 1]
            shared[code] += part[code, 2]
    pull, stiffness, information[0] = slope[0], information[0] + 1e-3, 0
    for code in range(1, len(coefficients)):
        slope[code] -= (coefficients[code] - centres[code]) / prior
        share = shared[code] / (information[code] + 1 / prior)
        pull, stiffness = pull - share * slope[code], stiffness - share * shared[code]
    shift, steps = min(1.0, max(-1.0, pull / max(stiffness, 1e-3))), np.zeros(len(coefficients))
    for code in range(1, len(coefficients)):
        step = (slope[code] - shared[code] * shift) / (information[code] + 1 / prior)
        steps[code] = min(1.0, max(-1.0, step))
        coefficients[code] += steps[code]
    return information, steps, shift


@parallel_kernel
def _move(
    codes: Codes, amounts: Floats, steps: Doubles, shift: float, factors: Doubles, odds: Floats
) -> None:
    if len(amounts):
        for row in prange(len(codes)):
            odds[row] *= quick_exp(steps[np.uint32(codes[row])] * amounts[row] + shift)
    else:
        for row in prange(len(codes)):
            odds[row] *= factors[np.uint32(codes[row])]

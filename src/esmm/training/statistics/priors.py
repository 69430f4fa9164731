"""How much each column's effects vary, which pairs interact and what drifts, all from a sample."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dispersion import dispersion
from esmm.features.encoded import Rows, chunks
from esmm.jit import kernel
from esmm.runtime.threads import for_each
from esmm.stages.terms import Cross, crossed_codes
from esmm.training.statistics.design import FIRST_TERM, INTERCEPT, SLOT, Design
from esmm.training.statistics.newton import RowRates
from esmm.training.statistics.tasks import Task

SAMPLE_ROWS, SAMPLE_CELLS = 300_000, 10_000_000
ROUNDS = 10
INTERCEPT_VARIANCE, FIRST_VARIANCE = 0.1, 0.05
TYPICAL_VARIANCE = 0.003  # counts as one more effect. Most terms have next to none.
FEW_NUMBERS = 10  # more of them share the typical variance of these, since more are then noise
COMMON_TRANSFER, OWN_TRANSFER = 0.25, 0.08  # variances
CROSSED_TERMS = 24  # the strongest, whose pairs are tried
MOST_TRENDS = 4
LEAST_DISPERSION = 3

Floats = NDArray[np.float64]
Candidate = TypeVar("Candidate")


class Prior(NamedTuple):
    """For each column: an effect is drawn around `transfer` times its click effect."""

    variances: Floats
    transfer: Floats


def fit_priors(
    design: Design, tasks: Sequence[Task], most_crosses: int, may_trend: Sequence[int]
) -> tuple[Design, list[Prior]]:
    """`design` with crosses and trends, and each task's prior."""
    most_rows = min(SAMPLE_ROWS, SAMPLE_CELLS // len(design.sizes))
    samples = [task.sample(most_rows) for task in tasks]

    def fits(design: Design) -> list["_Fit"]:
        of_clicks = _Fit(tasks[0], samples[0], design)
        return [of_clicks, _Fit(tasks[1], samples[1], design, of_clicks.coefficients)]

    fitted = fits(design)
    crosses = sorted({cross for fit in fitted for cross in fit.crosses(most_crosses)})
    trending = sorted({column for fit in fitted for column in fit.trends(may_trend)})
    if crosses or trending:
        del fitted  # its sample is as large as the next
        design = replace(design, terms=design.terms.crossed(crosses), trending=tuple(trending))
        fitted = fits(design)
    return design, [fit.prior for fit in fitted]


class _Fit:
    """The additive model on a sample, with each column's prior fitted too (empirical Bayes)."""

    def __init__(
        self, task: Task, rows: Rows, design: Design, of_clicks: Sequence[Floats] = ()
    ) -> None:
        self.task, self.rows, self.design = task, rows, design
        sizes = design.sizes
        self.codes = np.empty((len(sizes), len(rows)), np.int32)
        self.amounts = np.empty((len(sizes) - design.first_slope, len(rows)), np.float32)
        for at in chunks(len(rows), 1 << 14):
            codes, amounts = design.columns(task, rows[at])
            self.codes[:, at], self.amounts[:, at] = codes.T, amounts.T
        self.rates = RowRates(task.trials(rows), task.rate)
        self.coefficients = [np.zeros(size) for size in sizes]
        self.prior = Prior(np.full(len(sizes), FIRST_VARIANCE), np.zeros(len(sizes)))
        self.prior.variances[INTERCEPT] = INTERCEPT_VARIANCE
        self.explained, self.alone, self.votes = np.zeros((3, len(sizes)))
        self.typical = np.full(len(sizes), TYPICAL_VARIANCE)
        self.typical[design.of_numbers] *= min(1, FEW_NUMBERS / max(design.terms.numbers, 1))
        # Slopes go first, so that bins are left with only what bends.
        order = [*range(design.first_slope, len(sizes)), *range(SLOT, design.first_slope)]
        for column in order * ROUNDS:
            transfers = of_clicks and column != SLOT
            self._refit(column, of_clicks[column] if transfers else np.zeros(sizes[column]))

    def _refit(self, column: int, of_clicks: Floats) -> None:
        variance, transfer = self.prior.variances[column], self.prior.transfer[column]
        coefficients, centres = self.coefficients[column], transfer * of_clicks
        slope = column - self.design.first_slope
        amounts = self.amounts[slope] if slope >= 0 else np.empty(0, np.float32)
        information = self.rates.step(self.codes[column], amounts, coefficients, centres, variance)
        determined, own = information / (information + 1 / variance), coefficients - centres
        self.prior.variances[column] = (_dot(own, own) + self.typical[column]) / (
            determined.sum() + 1
        )
        self._refit_transfer(
            column, _dot(of_clicks, own) / variance, _dot(determined, of_clicks**2) / variance
        )
        self.explained[column] = _dot(information, coefficients**2)

    def _refit_transfer(self, column: int, pull: float, information: float) -> None:
        """Each column's lies around one that all share, which few conversions can still settle."""
        transfer = self.prior.transfer[column]
        self.alone[column] = transfer + pull / (information + 1e-9)
        self.votes[column] = information / (1 + information * OWN_TRANSFER)
        common = self.votes @ self.alone / (self.votes.sum() + 1 / COMMON_TRANSFER)
        pull -= (transfer - common) / OWN_TRANSFER
        self.prior.transfer[column] += pull / (information + 1 / OWN_TRANSFER)

    def crosses(self, most: int) -> list[Cross]:
        """The pairs of terms between whose values the residuals vary most."""
        design, residuals = self.design, self._residuals()
        ranked = np.argsort(-self.explained[FIRST_TERM : design.first_slope], kind="stable")
        if len(design.terms.bins) > 1:  # the finest are too fine to be crossed
            ranked = ranked[~np.isin(FIRST_TERM + ranked, design.sloped)]
        pairs = combinations(sorted(ranked[:CROSSED_TERMS].tolist()), 2) if most else ()
        crosses = [Cross.of(*pair, design.terms.sizes) for pair in pairs]

        def score(cross: Cross) -> float:
            one, other = (self.codes[FIRST_TERM + term] for term in cross[:2])
            crossed = _crossed(one, other, cross.stride, cross.buckets)
            return dispersion(crossed, cross.buckets + 1, *residuals)

        scores = for_each(score, crosses, len(self.rows))
        return _highest(dict(zip(crosses, scores, strict=True)), most)

    def trends(self, columns: Sequence[int]) -> list[int]:
        """Those of `columns` whose values' residuals rise or fall with time."""
        dataset = self.task.dataset
        if dataset.periods is None:
            return []
        when, (residual, variance) = dataset.periods[dataset.folds[self.rows]], self._residuals()
        residual, variance = residual * when, variance * when**2

        def score(column: int, residual: Floats) -> float:
            codes = self.codes[column].astype(np.int64)
            return dispersion(codes, self.design.sizes[column], residual, variance)

        overall = _highest({INTERCEPT: score(INTERCEPT, residual)}, 1)
        own = residual - variance * residual.sum() / max(variance.sum(), 1e-30)
        return overall + _highest({column: score(column, own) for column in columns}, MOST_TRENDS)

    def _residuals(self) -> tuple[Floats, Floats]:
        """Each row's, and its variance."""
        hit, weight, maturity, odds = self.rates.rows[:4].astype(np.float64)
        rate = maturity * odds / (1 + odds)
        residual, variance = weight * (hit - rate), weight * rate * (1 - rate)
        # Weights make it vary more.
        return residual, variance * (residual**2).sum() / max(variance.sum(), 1e-30)


@kernel
def _crossed(
    one: NDArray[np.int32], other: NDArray[np.int32], stride: int, buckets: int
) -> NDArray[np.int64]:
    codes = np.empty(len(one), np.int64)
    for row in range(len(one)):
        codes[row] = crossed_codes(np.int64(one[row]), other[row], stride, buckets)
    return codes


def _dot(one: Floats, other: Floats) -> float:
    """`@` would wake the threads of NumPy's BLAS, which then spin and slow the kernels' own."""
    return float(np.einsum("i,i", one, other))


def _highest(scores: Mapping[Candidate, float], most: int) -> list[Candidate]:
    best = sorted(scores, key=scores.__getitem__, reverse=True)[:most]
    return [candidate for candidate in best if scores[candidate] > LEAST_DISPERSION]

"""Choosing the additive model's priors and crosses on a sample, by empirical Bayes."""

from collections.abc import Container, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dispersion import dispersion
from esmm.features.encoded import Rows, chunks
from esmm.jit import kernel
from esmm.runtime.threads import for_each
from esmm.stages.content import ContentTerm
from esmm.stages.terms import Cross, crossed_codes
from esmm.training.statistics.design import (
    FIRST_TERM,
    INTERCEPT,
    PERIOD,
    SLOT,
    Design,
    content_offsets,
)
from esmm.training.statistics.newton import RowRates
from esmm.training.statistics.tasks import Task

SAMPLE_ROWS, SAMPLE_CELLS = 300_000, 10_000_000
ROUNDS = 10
INTERCEPT_VARIANCE, FIRST_VARIANCE = 0.1, 0.05
# A column's variance is shrunk towards this with the weight of one coefficient. Most are near 0.
TYPICAL_VARIANCE = 0.003
FEW_NUMBERS = 10  # with more numbers, each one's typical variance shrinks, as most are noise
# The prior variances of the transfer that all columns share, and of a column's deviation from it.
COMMON_TRANSFER, COLUMN_TRANSFER = 0.25, 0.08
CROSSED_TERMS = 24  # all pairs of this many of the strongest terms are tried as crosses
LEAST_DISPERSION = 3  # the z-score that a cross needs

Floats = NDArray[np.float64]
Candidate = TypeVar("Candidate")


class Prior(NamedTuple):
    """One goal's Gaussian priors, with an entry for each column.

    A coefficient's prior mean is `transfer` times the same coefficient of the goal's parent.
    """

    variances: Floats
    transfer: Floats


def sample_fits(
    design: Design, tasks: Sequence[Task], samples: Sequence[Rows], content: Sequence[ContentTerm]
) -> list["SampleFit"]:
    """Fit each goal on its sample, with the terms of `content` as they are."""
    fits: list[SampleFit] = []
    for task, rows in zip(tasks, samples, strict=True):
        parent = task.goal.parent
        parent_coefficients = () if parent is None else fits[parent].coefficients
        fits.append(SampleFit(task, rows, design, content, parent_coefficients))
    return fits


def samples_for(design: Design, tasks: Sequence[Task]) -> list[Rows]:
    return [task.sample(min(SAMPLE_ROWS, SAMPLE_CELLS // len(design.sizes))) for task in tasks]


class SampleFit:
    """One goal's additive model on a sample, fitted together with each column's prior."""

    def __init__(
        self,
        task: Task,
        rows: Rows,
        design: Design,
        content: Sequence[ContentTerm],
        parent_coefficients: Sequence[Floats],
    ) -> None:
        self.task, self.rows, self.design = task, rows, design
        sizes = design.sizes
        self.codes = np.empty((len(sizes), len(rows)), np.int32)
        self.covariates = np.empty((len(sizes) - design.first_slope, len(rows)), np.float32)
        for chunk in chunks(len(rows), 1 << 14):
            codes, covariates = design.columns(task, rows[chunk])
            self.codes[:, chunk], self.covariates[:, chunk] = codes.T, covariates.T
        odds = task.base_rate / (1 - task.base_rate) / task.negatives_kept
        self.rates = RowRates(task.trials_as_sampled(rows), odds)
        for chunk in chunks(len(rows), 1 << 14) if content else ():
            self.rates.rows[3, chunk] *= np.exp(content_offsets(content, task, rows[chunk])[:, -1])
        self.coefficients = [np.zeros(size) for size in sizes]
        self.prior = Prior(np.full(len(sizes), FIRST_VARIANCE), np.zeros(len(sizes)))
        self.prior.variances[INTERCEPT] = INTERCEPT_VARIANCE
        self.explained, self.unpooled_transfer, self.transfer_precision = np.zeros((3, len(sizes)))
        self.typical = np.full(len(sizes), TYPICAL_VARIANCE)
        numbers = range(design.terms.numbers)
        self.typical[design.number_columns(numbers)] *= min(1, FEW_NUMBERS / max(len(numbers), 1))
        # Slopes go first, so that the bins are left with only the non-linear part.
        order = [*range(design.first_slope, len(sizes)), *range(SLOT, design.first_slope)]
        if not task.dataset.has_periods:
            order.remove(PERIOD)
        for column in order * ROUNDS:
            transfers = parent_coefficients and column != SLOT
            self._refit(
                column, parent_coefficients[column] if transfers else np.zeros(sizes[column])
            )

    def logits(self, rows: Rows, left_out: Container[int]) -> NDArray[np.float32]:
        """The logits of any rows as they were logged, without the columns `left_out`."""

        def sums(rows: Rows, left_out: Container[int]) -> Floats:
            codes, covariates = self.design.columns(self.task, rows)
            total, first_slope = np.zeros(len(rows)), self.design.first_slope
            for column, coefficients in enumerate(self.coefficients):
                if column not in left_out:
                    scale = covariates[:, column - first_slope] if column >= first_slope else 1
                    total += coefficients[codes[:, column]] * scale
            return total

        # The intercept is kept only in the rows' odds.
        intercepts = np.log(self.rates.rows[3, :100]) - sums(self.rows[:100], ())
        pieces = [sums(rows[chunk], left_out) for chunk in chunks(len(rows), 1 << 14)]
        return (np.concatenate(pieces) + np.median(intercepts)).astype(np.float32)

    def _refit(self, column: int, parent_coefficients: Floats) -> None:
        variance, transfer = self.prior.variances[column], self.prior.transfer[column]
        coefficients, prior_means = self.coefficients[column], transfer * parent_coefficients
        slope = column - self.design.first_slope
        covariates = self.covariates[slope] if slope >= 0 else np.empty(0, np.float32)
        information = self.rates.step(
            self.codes[column], covariates, coefficients, prior_means, variance
        )
        # The share of each coefficient that the data determine. Their sum is the effective number
        # of parameters, as in MacKay's update of a prior variance.
        determined = information / (information + 1 / variance)
        deviations = coefficients - prior_means
        squares = np.dot(deviations, deviations) + self.typical[column]
        self.prior.variances[column] = squares / (determined.sum() + 1)
        self._refit_transfer(
            column,
            np.dot(parent_coefficients, deviations) / variance,
            np.dot(determined, parent_coefficients**2) / variance,
        )
        self.explained[column] = np.dot(information, coefficients**2)

    def _refit_transfer(self, column: int, gradient: float, information: float) -> None:
        """Update a column's transfer, which is shrunk towards one that all columns share.

        The shared transfer can be estimated even from few positives.
        """
        transfer = self.prior.transfer[column]
        self.unpooled_transfer[column] = transfer + gradient / (information + 1e-9)
        self.transfer_precision[column] = information / (1 + information * COLUMN_TRANSFER)
        total_precision = self.transfer_precision.sum() + 1 / COMMON_TRANSFER
        common = self.transfer_precision @ self.unpooled_transfer / total_precision
        gradient -= (transfer - common) / COLUMN_TRANSFER
        self.prior.transfer[column] += gradient / (information + 1 / COLUMN_TRANSFER)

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
        return highest(dict(zip(crosses, scores, strict=True)), most)

    def _residuals(self) -> tuple[Floats, Floats]:
        """Each row's weighted residual, and that residual's variance."""
        positive, weight, maturity, odds = self.rates.rows[:4].astype(np.float64)
        rate = maturity * odds / (1 + odds)
        residual, variance = weight * (positive - rate), weight * rate * (1 - rate)
        # Weights inflate the variance, so it is rescaled to match the observed residuals.
        return residual, variance * (residual**2).sum() / max(variance.sum(), 1e-30)


@kernel
def _crossed(
    one: NDArray[np.int32], other: NDArray[np.int32], stride: int, buckets: int
) -> NDArray[np.int64]:
    codes = np.empty(len(one), np.int64)
    for row in range(len(one)):
        codes[row] = crossed_codes(np.int64(one[row]), other[row], stride, buckets)
    return codes


def highest(scores: Mapping[Candidate, float], most: int) -> list[Candidate]:
    best = sorted(scores, key=scores.__getitem__, reverse=True)[:most]
    return [candidate for candidate in best if scores[candidate] > LEAST_DISPERSION]

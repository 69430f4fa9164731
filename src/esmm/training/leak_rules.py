"""The rules that decide whether one column leaks a label. `docs/checks.md` lists them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.metrics.measures import Measure, Scored

MISSING = 0  # the other values count up from 1
LEAST_ROWS = 10
LEAKING_AUC = 0.97  # an honest column has been seen to reach 0.92
RESTATING_CORRELATION = 0.99
BINS, FEW_VALUES = 32, 40
LEAST_IN_RANGE = (
    10  # distinct values in a range; fewer may be a few users' ids, written as numbers.
)
# The share of the negatives that may depart from a column's usual value, through tracking noise. It
# is smaller for a column of few values, which may well be a strong and honest flag.
RARE, RARE_FOR_A_FLAG = 0.1, 0.02
DECISIVE_RATIO, RULING_OUT_RATIO = 200, 30
_QUANTILES = np.linspace(0, 1, 51)  # of the positives' values, between which ranges are tried

Floats = NDArray[np.float64]


class Sample(NamedTuple):
    values: NDArray[np.int64]
    label: NDArray[np.bool_]
    weight: Floats  # how many rows each stands for
    positives_are: str  # what messages call the positives, such as "conversions"
    rows_are: str  # and what they call all the rows, such as "clicks"


class _Thresholds(NamedTuple):
    """The thresholds that a set of rows must reach to imply the label."""

    precision: float  # the share of positives among them
    precision_bound: float  # its lower confidence bound
    ratio: float  # a lower confidence bound on their likelihood ratio
    share: float  # of the positives


# Thousands of values and ranges are tried for each column, so one of them must be nearly pure.
# It must not be tiny either: a small placement whose every impression counts as a click is honest.
_FOR_ANY_VALUES = _Thresholds(0.98, 0.9, 8, 0.02)
# An outcome has one value, such as 0 or empty, wherever nothing happened. That is a single test.
_FOR_DEPARTURES = _Thresholds(0.8, 0.5, 6, 0)


class _Counts:
    """Counts of the negatives and positives with each of a column's sorted distinct values."""

    def __init__(self, sample: Sample) -> None:
        size = 2 * (sample.values.max() + 1)
        rows = np.bincount(2 * sample.values + sample.label, minlength=size).reshape(-1, 2)
        occurs = rows.any(axis=1)
        self.values, self.rows = np.flatnonzero(occurs), rows[occurs]  # [values], [values, 2]
        self.of_row = (occurs.cumsum() - 1)[sample.values]
        self.totals = self.rows.sum(axis=0)
        self.weights = (
            np.bincount(sample.label, sample.weight) / self.totals
        )  # of a row of each class

    def imply(self, rows: NDArray[Any], least: _Thresholds) -> NDArray[np.bool_]:
        """Whether each set of rows, [sets, 2], is nearly all positives, beyond chance."""
        negatives, positives = rows.T
        most_negatives = _upper_bound(negatives)
        ratio = positives / most_negatives * self.totals[0] / self.totals[1]
        is_certain = self.precision(most_negatives, positives) >= least.precision_bound
        is_pure = self.precision(negatives, positives) >= least.precision
        is_clear = (ratio >= least.ratio) & (is_certain | (ratio >= DECISIVE_RATIO))
        return np.asarray(is_pure & is_clear & (positives >= least.share * self.totals[1]))

    def precision(self, negatives: Any, positives: Any) -> Any:
        weighted = positives * self.weights[1]
        return weighted / (weighted + negatives * self.weights[0] + 1e-12)


def leak_reason(sample: Sample, *, is_ordered: bool) -> str | None:
    """Say how the column leaks the label, as the end of a sentence, or return None."""
    if min(sample.label.sum(), (~sample.label).sum()) < LEAST_ROWS:
        return None
    counts = _Counts(sample)
    return (
        _being_set(sample, counts)
        or _separation(sample, counts, is_ordered=is_ordered)
        or _implication(sample, counts, is_ordered=is_ordered)
    )


def restated_count(
    values: NDArray[np.int64], shares: Floats, trials: Floats, positives_are: str
) -> str | None:
    """The rules for a number in rows of counts, where a larger row has a positive more often.

    No honest column follows the rows' observed rates or counts with all their sampling noise.
    """
    is_set, has_any = values > values[values != MISSING].min(initial=2**62), shares > 0
    if min(has_any.sum(), (~has_any).sum()) >= FEW_VALUES:
        is_set = is_set if (values[~has_any] != MISSING).any() else values != MISSING
        if min(is_set[has_any].mean(), 1 - is_set[~has_any].mean()) >= 1 - RARE_FOR_A_FLAG:
            return f"is zero or empty in just the rows without {positives_are}"
    rows = (values != MISSING) & has_any
    for what, observed in ("rates", shares), ("numbers", (shares * trials).round(3)):
        ours, theirs = (
            np.unique(each[rows], return_inverse=True)[1] for each in (values, observed)
        )
        if min(ours.max(initial=0), theirs.max(initial=0)) >= FEW_VALUES:
            correlation = abs(np.corrcoef(_mid_ranks(ours), _mid_ranks(theirs)).item(0, 1))
            if correlation >= RESTATING_CORRELATION:
                of_labels = f"the {what} of {positives_are}"
                return f"has a rank correlation of {correlation:.3f} with {of_labels}"
    return None


def _mid_ranks(codes: NDArray[np.intp]) -> Floats:
    counts = np.bincount(codes)
    return np.asarray((counts.cumsum() - counts / 2)[codes])


def _being_set(sample: Sample, counts: _Counts) -> str | None:
    rows = counts.rows[counts.values != MISSING].sum(axis=0)
    negative_share, positive_share = rows / counts.totals
    rules_out = negative_share > RULING_OUT_RATIO * _upper_bound(rows[1]) / counts.totals[1]
    implies = counts.imply(rows, _FOR_DEPARTURES if negative_share < RARE else _FOR_ANY_VALUES)
    if not (implies or rules_out or abs(positive_share - negative_share) >= 2 * LEAKING_AUC - 1):
        return None
    return (
        f"is set in {_percent(positive_share)} of {sample.positives_are} and "
        f"{_percent(negative_share)} of other {sample.rows_are}"
    )


def _separation(sample: Sample, counts: _Counts, *, is_ordered: bool) -> str | None:
    value, label, weight = counts.of_row, sample.label, sample.weight
    if is_ordered and len(counts.values) > BINS:
        rows = counts.rows.sum(axis=1)
        bins = 1 + (rows.cumsum() - rows / 2) * BINS // len(label)
        value = np.where(counts.values == MISSING, 0, bins).astype(np.int64)[value]
    # Each half is scored by the other's rates, so that an id seen once tells nothing.
    half = np.where(label, label.cumsum(), (~label).cumsum()) % 2
    positives, negatives = (
        np.bincount(2 * value + half, weight * rows, 2 * (value.max() + 1)).reshape(-1, 2)
        for rows in (label, ~label)
    )
    floor = 1 / len(label)
    odds = (positives / positives.sum() + floor) / (negatives / negatives.sum() + floor)
    # The rows of one value, half and label have one score, so each such set counts as one row.
    weights = np.array([negatives, positives], np.float64)  # [label, value, half]
    is_positive, cell_value, cell_half = cells = np.nonzero(weights)
    scores = (odds / (1 + odds))[cell_value, 1 - cell_half]
    auc = Measure(lambda: [Scored(is_positive == 1, scores, weights[cells])]).values[0]
    if auc < LEAKING_AUC:
        return None
    return (
        f"alone tells {sample.positives_are} from other {sample.rows_are} with an AUC of {auc:.3f}"
    )


def _implication(sample: Sample, counts: _Counts, *, is_ordered: bool) -> str | None:
    usual = counts.rows[:, 0].argmax()
    departures = counts.totals - counts.rows[usual]
    has_few = len(counts.values) <= FEW_VALUES
    most_departing = RARE_FOR_A_FLAG if has_few else RARE
    if departures[0] < most_departing * counts.totals[0] and counts.imply(
        departures, _FOR_DEPARTURES
    ):
        implying = departures
    else:
        # In a column of many ids, a few that always click are bots or regulars, and no outcomes.
        sets = counts.rows if has_few else counts.rows[counts.values == MISSING]
        if is_ordered:
            sets = np.vstack([sets, _ranges(counts, 1 if has_few else LEAST_IN_RANGE)])
        if not len(sets := sets[counts.imply(sets, _FOR_ANY_VALUES)]):
            return None
        implying = sets[sets[:, 1].argmax()]
    return (
        f"has values whose rows are {counts.precision(*implying):.1%} {sample.positives_are}, "
        f"and hold {_percent(implying[1] / counts.totals[1])} of them all"
    )


def _ranges(counts: _Counts, least_values: int) -> NDArray[np.int64]:
    """Count the negatives and positives between each two quantiles, [ranges, 2]."""
    below = np.vstack([[0, 0], counts.rows[counts.values != MISSING].cumsum(axis=0)])
    positions = below[1:, 1].searchsorted(np.maximum(_QUANTILES * below[-1, 1], 1))
    edges = np.unique([positions, positions + 1]).clip(max=len(below) - 1)
    low, high = np.nonzero(edges - edges[:, None] >= least_values)
    return np.asarray(below[edges[high]] - below[edges[low]])


def _upper_bound(count: Any) -> Any:
    """Return an upper bound on a Poisson mean: three standard deviations on the root scale."""
    return (np.sqrt(count + 1) + 1.5) ** 2


def _percent(share: float) -> str:
    return f"{share:.2%}" if 0 < share < 0.01 else f"{share:.0%}"

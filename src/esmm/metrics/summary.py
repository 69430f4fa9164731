"""One task's figures with their intervals, alone and against another score on the same rows."""

import math
from dataclasses import dataclass

import numpy as np

from esmm.metrics.intervals import Interval, Spread, interval, margin_of
from esmm.metrics.measures import Chunks, Measure, group_auc


@dataclass(frozen=True)
class TaskMetrics:
    """An undefined figure is None, and `undefined` says why."""

    rows: int
    positives: int
    auc: float | None
    logloss: float | None
    calibration: float | None  # predicted over observed positives
    group_auc: float | None  # within groups, where there are any
    intervals: dict[str, Interval | None]  # 95%, by the figure's name
    undefined: str | None


@dataclass(frozen=True)
class Difference:
    """This model's figure less the other's."""

    other: float | None
    difference: float | None
    interval: Interval | None
    comparable: bool = True  # False for a log loss that only one model is told the slot for

    @property
    def is_clear(self) -> bool:
        return (
            self.comparable
            and self.interval is not None
            and self.interval[0] * self.interval[1] > 0
        )


def task_metrics(chunks: Chunks, groups: int, rows_are: str, positives_are: str) -> TaskMetrics:
    """The words go into the reason for an undefined AUC."""
    measure, spread = Measure(chunks), Spread(len(Measure.NAMES), groups)
    for chunk in chunks():
        spread.add(measure.influence(chunk), chunk.group)
    found = dict(
        zip(Measure.NAMES, zip(measure.values.tolist(), spread.margins(), strict=True), strict=True)
    )
    if groups:
        mean, influence = group_auc(chunks, groups)
        found["group_auc"] = mean, margin_of(influence)

    undefined = None
    if not measure.positive_weight:
        lacking = positives_are if measure.negative_weight else rows_are
        count = measure.positives if measure.negative_weight else measure.rows
        undefined = f"there are no {lacking}" + " with a weight" * bool(count)
    elif not measure.negative_weight:
        undefined = f"all {rows_are} are {positives_are}"
    values = {"group_auc": None} | {name: _defined(value) for name, (value, _) in found.items()}
    intervals = {name: interval(name, *pair) for name, pair in found.items()}
    return TaskMetrics(
        measure.rows, measure.positives, **values, intervals=intervals, undefined=undefined
    )


def differences(ours: Chunks, theirs: Chunks, groups: int) -> dict[str, Difference]:
    """Paired: what the two scores get wrong alike cancels."""
    one, other, spread = Measure(ours), Measure(theirs), Spread(len(Measure.NAMES), groups)
    for own, its in zip(ours(), theirs(), strict=True):
        with np.errstate(invalid="ignore"):
            spread.add(one.influence(own) - other.influence(its), own.group)
    triples = zip(one.values.tolist(), other.values.tolist(), spread.margins(), strict=True)
    found = dict(zip(Measure.NAMES, triples, strict=True))
    if groups:
        (mean, influence), (its_mean, its_influence) = (
            group_auc(c, groups) for c in (ours, theirs)
        )
        found["group_auc"] = mean, its_mean, margin_of(influence - its_influence)
    return {name: _difference(*triple) for name, triple in found.items()}


def _difference(ours: float, theirs: float, margin: float) -> Difference:
    gap = ours - theirs
    ends = (
        (gap - margin, gap + margin)
        if math.isfinite(gap + margin) and (margin or not gap)
        else None
    )
    return Difference(_defined(theirs), _defined(gap), ends)


def _defined(value: float) -> float | None:
    return value if math.isfinite(value) else None

"""One task's metrics with their intervals, alone or against another score on the same rows."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from esmm.metrics.intervals import InfluenceSums, Interval, interval, margin_of
from esmm.metrics.measures import Chunks, Floats, Measure, group_auc
from esmm.metrics.ranking import Ranking

Within = Literal["nothing", "auc", "ranking"]  # what is computed within groups; ranking has AUC too


@dataclass(frozen=True)
class TaskMetrics:
    """An undefined metric is None, and `undefined` says why."""

    rows: int
    positives: int
    auc: float | None
    logloss: float | None
    calibration: float | None  # predicted over observed positives
    group_auc: float | None  # within groups, where there are any
    intervals: dict[str, Interval | None]  # 95%, by the metric's name
    undefined: str | None
    # These are computed only with groups, and for the rates per impression.
    ranked_groups: int | None = None  # the groups with a positive and at least one other row
    ndcg_at_5: float | None = None
    ndcg_at_10: float | None = None
    mrr: float | None = None


@dataclass(frozen=True)
class Difference:
    """This model's metric minus the other model's."""

    other: float | None
    difference: float | None
    interval: Interval | None
    comparable: bool = True  # False for log loss if the two models score different slots

    @property
    def is_clear(self) -> bool:
        return (
            self.comparable
            and self.interval is not None
            and self.interval[0] * self.interval[1] > 0
        )


def task_metrics(
    chunks: Chunks, groups: int, within: Within, row_noun: str, positive_noun: str
) -> TaskMetrics:
    """Compute the metrics. The two plural nouns are used to say why an AUC is undefined."""
    measure, influences = Measure(chunks), InfluenceSums(len(Measure.NAMES), groups)
    for chunk in chunks():
        influences.add(measure.influence(chunk), chunk.group, chunk.counts)
    estimates = dict(
        zip(
            Measure.NAMES,
            zip(measure.values.tolist(), influences.margins(), strict=True),
            strict=True,
        )
    )
    within_groups, ranked_groups = _within_groups(chunks, groups, within)
    for name, (mean, influence) in within_groups.items():
        estimates[name] = mean, margin_of(influence)

    undefined = None
    if not measure.positive_weight:
        lacking = positive_noun if measure.negative_weight else row_noun
        count = measure.positives if measure.negative_weight else measure.rows
        undefined = f"there are no {lacking}" + " with a weight" * bool(count)
    elif not measure.negative_weight:
        undefined = f"all {row_noun} are {positive_noun}"
    values = {"group_auc": None} | {name: _defined(value) for name, (value, _) in estimates.items()}
    intervals = {name: interval(name, *pair) for name, pair in estimates.items()}
    return TaskMetrics(
        measure.rows,
        measure.positives,
        **values,
        intervals=intervals,
        undefined=undefined,
        ranked_groups=ranked_groups,
    )


def differences(ours: Chunks, theirs: Chunks, groups: int, within: Within) -> dict[str, Difference]:
    """Paired differences by metric. Errors that both scores share cancel out of the intervals."""
    one, other, influences = (
        Measure(ours),
        Measure(theirs),
        InfluenceSums(len(Measure.NAMES), groups),
    )
    for our_chunk, their_chunk in zip(ours(), theirs(), strict=True):
        with np.errstate(invalid="ignore"):
            influence = one.influence(our_chunk) - other.influence(their_chunk)
        influences.add(influence, our_chunk.group, our_chunk.counts)
    triples = zip(one.values.tolist(), other.values.tolist(), influences.margins(), strict=True)
    estimates = dict(zip(Measure.NAMES, triples, strict=True))
    our_means, their_means = (_within_groups(c, groups, within)[0] for c in (ours, theirs))
    for name, (mean, influence) in our_means.items():
        their_mean, their_influence = their_means[name]
        estimates[name] = mean, their_mean, margin_of(influence - their_influence)
    return {name: _difference(*triple) for name, triple in estimates.items()}


def _within_groups(
    chunks: Chunks, groups: int, within: Within
) -> tuple[dict[str, tuple[float, Floats]], int | None]:
    """Each mean over groups with the groups' influences, and how many groups were ranked."""
    means = {"group_auc": group_auc(chunks, groups)} if within != "nothing" else {}
    if within != "ranking":
        return means, None
    ranking = Ranking(chunks, groups)
    return means | ranking.estimates, ranking.groups


def _difference(ours: float, theirs: float, margin: float) -> Difference:
    difference = ours - theirs
    ends = (
        (difference - margin, difference + margin)
        if math.isfinite(difference + margin) and (margin or not difference)
        else None
    )
    return Difference(_defined(theirs), _defined(difference), ends)


def _defined(value: float) -> float | None:
    return value if math.isfinite(value) else None

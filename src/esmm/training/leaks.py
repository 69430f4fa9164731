"""The check for columns that give a label away, because they were written after it was known."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.columns import Names
from esmm.data.text import Distinct
from esmm.data.threads import for_each
from esmm.features.dataset import Dataset
from esmm.features.encoded import Encoded, Ragged, Rows, chunks
from esmm.features.encoder import Encoder
from esmm.metrics.measures import Measure, Scored

SAMPLE = 20_000  # rows of each class
LEAST_ROWS = 10
LEAKING_AUC = 0.97  # an honest column has been seen to reach 0.92
BINS = 32
# A value of a column with few values leaks if it is common, and all but implies the label.
FEW_VALUES, IMPLIES, LEAST_IMPLIED, LEAST_SHARE = BINS + 2, 0.99, 100, 0.1

MISSING = -1


class Leak(NamedTuple):
    column: str
    evidence: str


class _Column(NamedTuple):
    name: str
    values: Callable[[], NDArray[Any]]  # from MISSING up: bins, codes, or a list's first code


def find_leaks(encoder: Encoder, dataset: Dataset, trusted: Names) -> list[Leak]:
    click, conversion = dataset.labels.click, dataset.labels.conversion
    funnel, rng = dataset.funnel, np.random.default_rng(0)
    classes = funnel.rows - funnel.clicks, funnel.clicks - funnel.conversions, funnel.conversions
    chance = np.minimum(1, SAMPLE / np.maximum(classes, 1))
    sampled = []
    for at in chunks(len(dataset)):
        stage = click[at].astype(np.uint8) + conversion[at]
        sampled.append(at.start + np.flatnonzero(rng.random(len(stage)) < chance[stage]))
    rows = dataset.first_seen(np.concatenate(sampled))
    clicked, converted = click[rows], conversion[rows]
    weight = 1 / chance[clicked.astype(np.uint8) + converted]

    def evidence(column: _Column) -> str | None:
        values = column.values()
        return _evidence(values, clicked, weight, "clicks") or _evidence(
            values[clicked], converted[clicked], weight[clicked], "conversions"
        )

    columns = [
        own for own in _columns(encoder, dataset.features, rows) if not trusted.find(own.name)
    ]
    leaks: dict[str, Leak] = {}
    for (name, _), found in zip(columns, for_each(evidence, columns, len(rows)), strict=True):
        if found:
            leaks.setdefault(name, Leak(name, found))
    return sorted(leaks.values())


def leaks_message(log: str, leaks: Sequence[Leak], *, can_ignore: bool = True) -> str:
    flags = " ".join(f"--ignore {shlex.quote(leak.column)}" for leak in leaks)
    lines = [
        f"In {log}, these columns all but give a label away:",
        *(f"  {leak.column!r} {leak.evidence}" for leak in leaks),
        "A column written after the click or the conversion won't be there when you score.",
        f"Leave them out with: {flags}" if can_ignore else "Check what writes them.",
        "Keep one that is known when the impression is shown with --trust.",
    ]
    return "\n".join(lines)


def _columns(encoder: Encoder, encoded: Encoded, rows: Rows) -> Iterator[_Column]:
    def binned(index: int) -> NDArray[Any]:
        scores = encoded.numbers[rows, index]
        present = np.sort(scores[~np.isnan(scores)])
        edges = np.unique(present[:: len(present) // BINS + 1])
        return np.where(np.isnan(scores), MISSING, edges.searchsorted(scores))

    def coded(index: int) -> NDArray[Any]:
        codes = encoded.codes[rows, index]
        return np.where(codes == encoder.missing_codes[index], MISSING, codes)

    def first_coded(lists: Ragged, index: int) -> NDArray[Any]:
        bag = (rows if lists.owners is None else lists.owners[rows]) * lists.fields + index
        first = lists.codes.take(lists.offsets[bag], mode="clip")
        return np.where(lists.offsets[bag] == lists.offsets[bag + 1], MISSING, first)

    for index, scale in enumerate(encoder.scales):
        yield _Column(scale.role.name, partial(binned, index))
    for index, field in enumerate(encoder.singles):
        yield _Column(field.role.name, partial(coded, index))
    for fields, lists in zip(encoder.list_tables.values(), encoded.lists, strict=True):
        for index, field in enumerate(fields):
            yield _Column(field.role.name, partial(first_coded, lists, index))


def _evidence(
    values: NDArray[Any], label: NDArray[np.bool_], weight: NDArray[np.float64], positives: str
) -> str | None:
    if min(label.sum(), (~label).sum()) < LEAST_ROWS:
        return None
    others = "other rows" if positives == "clicks" else "other clicks"
    is_set = values != MISSING
    set_shares = [np.average(is_set[rows], weights=weight[rows]) for rows in (label, ~label)]
    if abs(set_shares[0] - set_shares[1]) >= 2 * LEAKING_AUC - 1:
        return f"is set in {set_shares[0]:.0%} of {positives} and {set_shares[1]:.0%} of {others}"

    distinct, value = Distinct.of(pa.array(values))
    # Each half is scored by the other's rates, so that an id seen once tells nothing.
    half = np.where(label, label.cumsum(), (~label).cumsum()) % 2
    hits, misses = (
        np.bincount(2 * value + half, weight * rows, 2 * len(distinct)).reshape(-1, 2)
        for rows in (label, ~label)
    )
    odds = (hits / hits.sum() + 1 / len(label)) / (misses / misses.sum() + 1 / len(label))
    auc = Measure(lambda: [Scored(label, (odds / (1 + odds))[value, 1 - half], weight)]).values[0]
    if auc >= LEAKING_AUC:
        return f"alone tells {positives} from {others} with an AUC of {auc:.3f}"

    hit, miss = hits.sum(axis=1), misses.sum(axis=1)
    implying = (hit >= IMPLIES * (hit + miss)) & (np.bincount(value) >= LEAST_IMPLIED)
    share = hit[implying].sum() / hit.sum()
    rest_is_rare = hit[~implying].sum() < miss[~implying].sum()
    if len(distinct) <= FEW_VALUES and share >= LEAST_SHARE and rest_is_rare:
        rate = hit[implying].sum() / (hit + miss)[implying].sum()
        return f"has values whose rows are {rate:.1%} {positives}, and hold {share:.0%} of them all"
    return None

"""The check for columns that give a label away, because they were written after it was known."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.columns import Names
from esmm.dataset.dataset import Dataset
from esmm.features.encoded import Encoded, Ragged, Rows, chunks, sampling_rng
from esmm.features.encoder import Encoder
from esmm.kinds.roles import Role
from esmm.runtime.threads import for_each
from esmm.training.leak_rules import MISSING, Sample, leak_reason

SAMPLE_ROWS = 50_000  # of each class
STEPS_PER_DEVIATION, LARGEST_SCORE = 1024, 6  # normal scores are rounded to whole steps
MOSTLY = 0.9


class Leak(NamedTuple):
    column: str
    reason: str
    is_conversion_time: bool = False


class _Column(NamedTuple):
    role: Role
    is_ordered: bool
    values: Callable[[], NDArray[Any]]  # from MISSING up


def find_leaks(encoder: Encoder, dataset: Dataset, trusted: Names) -> list[Leak]:
    rows, weight = _stratified_sample(dataset)
    clicked, converted = dataset.labels.click[rows], dataset.labels.conversion[rows]

    def leak_of(column: _Column) -> Leak | None:
        role, values = column.role, column.values().astype(np.int64)
        samples = [
            Sample(values[clicked], converted[clicked], weight[clicked], "conversions", "clicks"),
            Sample(values, clicked, weight, "clicks", "rows"),
        ]
        for sample in samples:
            if reason := leak_reason(sample, is_ordered=column.is_ordered):
                is_set = values != MISSING
                is_conversion_time = (
                    (role.kind, role.side) == ("date", None)
                    and is_set[converted].all()
                    and is_set[clicked & ~converted].mean() < 1 - MOSTLY
                )
                return Leak(role.name, reason, bool(is_conversion_time))
        return None

    columns = _columns(encoder, dataset.features, rows)
    checked = [column for column in columns if not trusted.find_holder(column.role.name)]
    leaks = filter(None, for_each(leak_of, checked, len(rows)))
    return sorted({leak.column: leak for leak in reversed(list(leaks))}.values())


def leaks_message(
    log: str, leaks: Sequence[Leak], *, can_ignore: bool = True, has_delays: bool = False
) -> str:
    """`has_delays` says that the conversions' times are known already."""
    lines = [
        f"In {log}, these columns give a label away:",
        *(f"  {leak.column!r} {leak.reason}" for leak in leaks),
        "A column written after the click or the conversion won't be there when you score.",
    ]
    times = [leak.column for leak in leaks if leak.is_conversion_time and not has_delays]
    others = [leak.column for leak in leaks if leak.column not in times[:1]]
    if not can_ignore:
        lines.append("Check what writes them.")
    if can_ignore and times:
        lines.append(
            f"If {times[0]!r} is when the conversion came, it keeps recent clicks from counting as "
            f"failures. Use it with: --converted-at {shlex.quote(times[0])}"
        )
    if can_ignore and others:
        flags = " ".join(f"--ignore {shlex.quote(name)}" for name in others)
        lines.append(f"Leave {'the others' if times else 'them'} out with: {flags}")
    return "\n".join([*lines, "Keep one that is known when the impression is shown with --trust."])


def _stratified_sample(dataset: Dataset) -> tuple[Rows, NDArray[np.float64]]:
    """Rows from each stage of the funnel, and how many rows each stands for."""
    click, conversion, funnel = dataset.labels.click, dataset.labels.conversion, dataset.funnel
    classes = funnel.rows - funnel.clicks, funnel.clicks - funnel.conversions, funnel.conversions
    chance, rng = np.minimum(1, SAMPLE_ROWS / np.maximum(classes, 1)), sampling_rng()
    sampled = []
    for at in chunks(len(dataset)):
        stage = click[at].astype(np.uint8) + conversion[at]
        sampled.append(at.start + np.flatnonzero(rng.random(len(stage)) < chance[stage]))
    rows = dataset.first_seen(np.concatenate(sampled))
    return rows, 1 / chance[click[rows].astype(np.uint8) + conversion[rows]]


def _columns(encoder: Encoder, encoded: Encoded, rows: Rows) -> Iterator[_Column]:
    def amounts(index: int) -> NDArray[Any]:
        steps = (encoded.numbers[rows, index] + LARGEST_SCORE) * STEPS_PER_DEVIATION
        return np.where(np.isnan(steps), MISSING, steps.clip(1))

    def codes(index: int) -> NDArray[Any]:
        values = encoded.codes[rows, index]
        return np.where(values == encoder.missing_codes[index], MISSING, values + 1)

    def list_end(lists: Ragged, index: int, *, last: bool) -> NDArray[Any]:
        bag = (rows if lists.owners is None else lists.owners[rows]) * lists.fields + index
        start, stop = lists.offsets[bag], lists.offsets[bag + 1]
        ids = lists.codes.take(stop - 1 if last else start, mode="clip")
        return np.where(start == stop, MISSING, ids + 1)

    for index, scale in enumerate(encoder.scales):
        yield _Column(scale.role, True, partial(amounts, index))
    for index, field in enumerate(encoder.singles):
        yield _Column(field.role, False, partial(codes, index))
    # An event that follows the impression is added at one end of a list.
    for fields, lists in zip(encoder.list_tables.values(), encoded.lists, strict=True):
        for index, field in enumerate(fields):
            for last in (False, True):
                yield _Column(field.role, False, partial(list_end, lists, index, last=last))

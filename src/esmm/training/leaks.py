"""Finds columns that leak a label, because they were written after the label was known."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.columns import Names
from esmm.dataset.dataset import Dataset
from esmm.features.encoded import Encoded, Rows, chunks, sampling_rng
from esmm.features.encoder import Encoder
from esmm.kinds import Role, kind_of
from esmm.kinds.base import Vectors
from esmm.runtime.threads import for_each
from esmm.training.leak_rules import MISSING, Sample, leak_reason, restated_count

SAMPLE_ROWS = 50_000  # for each depth that a row can reach in the funnel
STEPS_PER_DEVIATION, LARGEST_SCORE = 1024, 6  # normal scores are rounded to whole steps
MOSTLY = 0.9


class Leak(NamedTuple):
    column: str
    reason: str
    is_conversion_time: bool = False


class _Column(NamedTuple):
    role: Role
    is_ordered: bool
    values: Callable[[], NDArray[Any]]  # whole numbers from MISSING up


def find_leaks(encoder: Encoder, dataset: Dataset, trusted: Names) -> list[Leak]:
    rows, weight = _stratified_sample(dataset)
    goals, positive = dataset.goals, dataset.labels.positive[rows].T.copy()
    eligible = [
        np.ones(len(rows), bool) if goal.parent is None else positive[goal.parent] for goal in goals
    ]

    def is_event_time(role: Role, is_set: NDArray[np.bool_]) -> bool:
        """Whether a column is a time that is set only where the conversion happened."""
        if not kind_of(role).is_age:
            return False
        negatives = is_set[eligible[1] & ~positive[1]]
        is_rare_elsewhere = negatives.sum() < (1 - MOSTLY) * len(negatives)
        return bool(role.side is None and is_set[positive[1]].all() and is_rare_elsewhere)

    def leak_of(column: _Column) -> Leak | None:
        values = column.values().astype(np.int64)
        for index, goal in reversed(list(enumerate(goals))):
            trials = slice(None) if goal.parent is None else eligible[index]
            rows_are = "rows" if goal.parent is None else goals[goal.parent].plural
            labels = positive[index][trials]
            if dataset.labels.has_counts:
                shares, counts, _ = dataset.trials(index, rows[trials])
                reason = restated_count(values[trials], shares, counts, goal.plural)
                reason = reason if column.is_ordered else None
            else:
                sample = Sample(values[trials], labels, weight[trials], goal.plural, rows_are)
                reason = leak_reason(sample, is_ordered=column.is_ordered)
            if reason:
                return Leak(column.role.name, reason, is_event_time(column.role, values != MISSING))
        return None

    columns = _columns(encoder, dataset.features, rows, positive)
    checked = [column for column in columns if not trusted.find_enclosing(column.role.name)]
    leaks = filter(None, for_each(leak_of, checked, len(rows)))
    return sorted({leak.column: leak for leak in reversed(list(leaks))}.values())


def leaks_message(
    log: str, leaks: Sequence[Leak], *, can_ignore: bool = True, has_delays: bool = False
) -> str:
    """Explain the leaks. `has_delays` says that the conversions' times are known already."""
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
        lines.append("To predict one instead, name it with --goal, or as the conversion's --value.")
        lines.append("Look for other outcomes too, since the check misses rare ones.")
    return "\n".join([*lines, "Keep one that is known when the impression is shown with --trust."])


def _stratified_sample(dataset: Dataset) -> tuple[Rows, NDArray[np.float64]]:
    """Sample rows by their number of positive goals, and return each one's sampling weight."""
    positive, funnel = dataset.labels.positive, dataset.funnel
    # In a chain of goals, these are the numbers of rows that reach each depth and go no further.
    reached = np.array([funnel.rows, *sorted(funnel.positives, reverse=True), 0])
    chance, rng = np.minimum(1, SAMPLE_ROWS / np.maximum(-np.diff(reached), 1)), sampling_rng()

    def depths(rows: slice | Rows) -> NDArray[np.uint8]:
        return np.asarray(reduce(np.add, positive[rows].view(np.uint8).T))

    sampled = [
        chunk.start + np.flatnonzero(rng.random(chunk.stop - chunk.start) < chance[depths(chunk)])
        for chunk in chunks(len(dataset))
    ]
    rows = dataset.first_seen(np.concatenate(sampled))
    return rows, 1 / chance[depths(rows)]


def _columns(
    encoder: Encoder, encoded: Encoded, rows: Rows, positive: NDArray[np.bool_]
) -> Iterator[_Column]:
    def numbers(index: int) -> NDArray[Any]:
        steps = (encoded.numbers[rows, index] + LARGEST_SCORE) * STEPS_PER_DEVIATION
        return np.where(np.isnan(steps), MISSING, steps.clip(1))

    def codes(index: int) -> NDArray[Any]:
        values = encoded.codes[rows, index]
        return np.where(values == encoder.missing_codes[index], MISSING, values + 1)

    def list_end(index: int, *, last: bool) -> NDArray[Any]:
        lists, bag = encoded.bags(index, rows)
        start, stop = lists.offsets[bag], lists.offsets[bag + 1]
        ids = lists.codes.take(stop - 1 if last else start, mode="clip") if lists.entries else start
        return np.where(start == stop, MISSING, ids + 1)

    for index, scale in enumerate(encoder.scales):
        yield _Column(scale.role, True, partial(numbers, index))
    for index, field in enumerate(encoder.singles):
        yield _Column(field.role, False, partial(codes, index))
    # An event that follows the impression is added at one end of a list.
    for index, field in enumerate(encoder.fields[len(encoder.singles) :]):
        for last in (False, True):
            yield _Column(field.role, False, partial(list_end, index, last=last))
    for role, vectors in zip(encoder.vector_roles, encoded.vectors, strict=True):
        for label in positive:
            yield _Column(role, True, partial(_telling_entry, vectors, rows, label))


def _telling_entry(vectors: Vectors, rows: Rows, label: NDArray[np.bool_]) -> NDArray[Any]:
    """The ranks of a long vector's entry that differs most between the positives and the rest."""
    owners = vectors.owners[rows]
    contrast = np.bincount(owners, label - label.mean())
    records = np.flatnonzero(contrast)
    pieces = (records[chunk] for chunk in chunks(len(records), 1024))
    differences = sum(contrast[piece] @ vectors.values[piece] for piece in pieces)
    entries = vectors.values[owners, np.argmax(np.abs(differences))]
    return np.unique(entries, return_inverse=True)[1] + 1

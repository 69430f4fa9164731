"""Labelled rows as events, each of which becomes visible at a time of its own.

An *outcome* is the impression itself, or one of the goals. An array with a value for each outcome
has the impression first, so the goal `g` is the outcome `g + 1`.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.times import Seconds
from esmm.distributed import SINGLE_PROCESS, ProcessGroup
from esmm.features.encoded import Rows
from esmm.features.hashes import Hashes
from esmm.features.store import ArrayFiles
from esmm.goals import Goal, delayed_goals, trials_of
from esmm.impressions.funnel import Labels
from esmm.runtime.files import Scratch


class Lags(NamedTuple):
    """How many seconds an event takes to be known."""

    event: float
    untimed: float  # for a delayed goal that has no time of its own


class Events(NamedTuple):
    time: Seconds  # of the impression, from which the counts decay
    happened: Seconds  # the event's own time; NaN for a delayed goal that has none
    # The weight that it adds to each outcome, and then to each goal's expected positives.
    counts: NDArray[np.float32]
    ids: Hashes  # [events, key columns], 0 where an id is missing

    @classmethod
    def none(cls, outcomes: int, columns: int) -> Self:
        counts, ids = (
            np.empty((0, count_columns(outcomes)), np.float32),
            np.empty((0, columns), np.uint64),
        )
        return cls(np.empty(0), np.empty(0), counts, ids)

    @classmethod
    def of(
        cls,
        goals: Sequence[Goal],
        labels: Labels,
        weights: NDArray[np.float32],
        expected: NDArray[np.float32],
        ids: Hashes,
    ) -> Self:
        """Make an event for each impression with its click, and one for each later goal.

        `weights` is [rows, outcomes], and is 0 for an outcome that was counted before. `expected`
        is [rows, goals], each goal's rate given its parent and the row's context.
        """
        trials = trials_of(goals)
        counts = np.hstack([weights, weights[:, trials] * expected])
        # Each column belongs to the event of an outcome. The click comes with the impression.
        outcomes, has_time = np.array([*range(len(goals) + 1), *trials]), ~np.isnan(labels.time)
        delayed = delayed_goals(goals)
        columns = [outcomes <= 1, *(outcomes == goal + 1 for goal in delayed)]
        sizes = np.abs(counts)  # a restated row of counts may take some back
        parts = [np.flatnonzero(has_time & (sizes @ c.astype(np.float32) > 0)) for c in columns]
        rows, ends = np.concatenate(parts), np.cumsum(list(map(len, parts)))
        time, counts = labels.time[rows], counts.take(rows, axis=0)
        happened = time.copy()
        for part, end, own, goal in zip(parts, ends, columns, [None, *delayed], strict=True):
            counts[end - len(part) : end, ~own] = 0
            if goal is not None:
                # A float32 delay is off by a fraction of a second, which would shift visibility.
                happened[end - len(part) : end] += labels.delay[part, goal].round()
        return cls(time, happened, counts, ids.take(rows, axis=0))

    @classmethod
    def written(
        cls,
        pieces: Iterable["Events"],
        scratch: Scratch | None,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> Self:
        """Join at least one piece. With `scratch`, they are on disk, and sharded over `group`."""
        if scratch is None:
            return cls._make(map(np.concatenate, zip(*pieces, strict=True)))
        times, others = ArrayFiles(scratch, 2), ArrayFiles(scratch, 2, group)  # all sort the times
        for piece in pieces:
            times.append(piece[:2])
            others.append(piece[2:])
        return cls._make([*times.finish(), *others.finish()])

    def visible(self, lags: Lags, events: slice = slice(None)) -> Seconds:
        """The earliest time of a row that sees each event."""
        time, happened = self.time[events], self.happened[events]
        return np.where(np.isnan(happened), time + lags.untimed, happened + lags.event)

    def take(self, rows: Rows | slice) -> "Events":
        if isinstance(rows, slice):
            return Events._make(array[rows] for array in self)
        return Events._make(array.take(rows, axis=0) for array in self)

    def joined(self, other: "Events") -> "Events":
        return Events.written([self, other], None)


def count_columns(outcomes: int) -> int:
    return 2 * outcomes - 1

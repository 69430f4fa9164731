"""All keys' counts, with the recent events that a scored row may be too early to see.

Old events are *settled*: they are in the counts for good. Recent ones wait in a buffer, in the
order in which they become visible. Reading the counts at some time first adds or takes back
buffered events, so that exactly those visible at that time are in.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import Self

import numpy as np

from esmm.data.parsing.times import Seconds, last_time
from esmm.features.encoded import Rows
from esmm.features.hashes import Hashes
from esmm.history.counts import ALL_SCALES, MOST_ENTRIES, PAIR_SCALES, Counts, Entries
from esmm.history.events import Events, Lags
from esmm.runtime.threads import for_each

BUFFERED = 30_000  # so many of the visible events stay in the buffer, and all of the last minute's
MOST_BUFFERED = 2_000_000
ARRIVALS = 10_000  # the latest arrivals set the clock, so that stray future times can't

Key = tuple[int, ...]  # indices of key columns. The empty key counts all events together.


def hashes_of(key: Key, ids: Hashes) -> Hashes:
    """Each row's hash of a key, which is 0 if an id is missing. ONNX can compute it too."""
    if len(key) < 2:
        return np.ascontiguousarray(ids[:, key[0]]) if key else np.ones(len(ids), np.uint64)
    parts = ids[:, key]
    return np.asarray(np.bitwise_xor.reduce(parts, axis=1) * parts.all(axis=1))


class Stream:
    """`tables[0]` counts all events, and the others follow `keys`. It is not thread-safe."""

    def __init__(
        self, keys: Sequence[Key], outcomes: int, sizes: Sequence[int], lags: Lags
    ) -> None:
        """`sizes` are the key columns' vocabulary sizes, which a column's table has room for."""
        self.keys, self.lags = [(), *keys], lags
        self.tables = [
            Counts(PAIR_SCALES, outcomes)
            if len(key) > 1
            else Counts(ALL_SCALES, outcomes, max([MOST_ENTRIES, *(2 * sizes[c] for c in key)]))
            for key in self.keys
        ]
        self.buffer, self.visible = Events.none(outcomes, len(sizes)), np.empty(0)
        self.settled_until = -np.inf  # a row of this time or earlier is from the past
        self.arrivals = np.empty(0)
        self._added = 0  # how many of the buffer's events are in the counts

    def copy(self, lags: Lags) -> Self:
        self._rewind(0)
        other = deepcopy(self)
        other.lags, other.visible = lags, self.visible[:0]
        other.buffer = self.buffer.take(slice(0))
        other.add(self.buffer)
        return other

    @property
    def clock(self) -> float:
        """The time that the stream has reached."""
        return last_time(self.arrivals)

    def note_arrivals(self, times: Seconds) -> None:
        sample = times[:: len(times) // ARRIVALS + 1]
        self.arrivals = np.append(self.arrivals, sample[~np.isnan(sample)])[-ARRIVALS:]

    def add(self, events: Events) -> None:
        """Put `events` in the buffer. Only its part after the earliest of them is sorted again."""
        if not len(visible := events.visible(self.lags)):
            return
        start = int(self.visible.searchsorted(visible.min(), "right"))
        self._rewind(start)
        visible = np.append(self.visible[start:], visible)
        order = visible.argsort(kind="stable")
        later = self.buffer.take(slice(start, None)).joined(events).take(order)
        self.buffer = self.buffer.take(slice(start)).joined(later)
        self.visible = np.append(self.visible[:start], visible[order])

    def overall(self) -> Entries:
        """The entry of all the events that have been added so far, [1, width]."""
        return self.tables[0].read(np.ones(1, np.uint64))

    def read_added(self, ids: Hashes) -> list[Entries]:
        """The overall entry, and each key's entry for each row, with the events added so far."""
        pairs = zip(self.keys[1:], self.tables[1:], strict=True)
        return [self.overall(), *(table.read(hashes_of(key, ids)) for key, table in pairs)]

    def read(self, ids: Hashes, times: Seconds) -> list[Entries]:
        """Each table's entry for each row, as it stands at the row's time. `times` ascend.

        If all rows see the same events, there is one overall entry for them all.
        """
        seen = self.visible.searchsorted(times, "right")
        self._rewind(int(seen[0]))
        if seen[0] < seen[-1]:
            return self._advance(int(seen[-1]), ids, seen, undoable=True)
        if seen[0] > self._added:
            self._advance(int(seen[0]), ids[:0], seen[:0], undoable=True)
        return self.read_added(ids)

    def read_once(self, ids: Hashes, times: Seconds) -> list[Entries]:
        """Do what `read` does, and empty each table once it has been read, to save memory."""
        seen = self.visible.searchsorted(times, "right")

        def read(index: int) -> Entries:
            table, self.tables[index] = self.tables[index], Counts(ALL_SCALES, 1)
            of_events, of_rows = (
                hashes_of(self.keys[index], each) for each in (self.buffer.ids, ids)
            )
            return table.advance(self.buffer, of_events, of_rows, seen, undoable=False)

        return for_each(read, range(len(self.keys)), len(self.visible))

    def settle(
        self, until: float, ids: Hashes | None = None, times: Seconds | None = None
    ) -> list[Entries]:
        """Settle the events that are visible at `until`, and on the way do what `read` does."""
        self._rewind(0)
        # Workers read for different rows, and must still evict the same entries.
        may_evict = ids is None
        if ids is None or times is None:
            ids, times = self.buffer.ids[:0], self.visible[:0]
        count, seen = (self.visible.searchsorted(each, "right") for each in (until, times))
        entries = self._advance(int(count), ids, seen, undoable=False)
        if count:
            just_before = float(np.nextafter(self.visible[count - 1], -np.inf))
            self.settled_until = max(self.settled_until, just_before)
        self.buffer, self.visible = self.buffer.take(slice(count, None)), self.visible[count:]
        self._added = 0
        for table in self.tables if may_evict else ():
            table.shrink_if_full()
        return entries

    def overdue(self) -> float | None:
        """Until when to settle, so that the buffer stays bounded. None if there is little to do."""
        if len(self.visible) <= 2 * BUFFERED:
            return None
        clock = self.clock
        now, minute_ago = self.visible.searchsorted([clock, clock - 60]).tolist()
        shown = int(np.count_nonzero(self.buffer.time <= clock))
        count = max(min(now - BUFFERED, minute_ago), shown - MOST_BUFFERED)
        return float(self.visible[count - 1]) if count >= BUFFERED else None

    def drop_excess(self) -> None:
        """Only stray times can fill the buffer this far. The furthest in the future go first."""
        self._rewind(limit := 2 * MOST_BUFFERED)
        self.buffer, self.visible = self.buffer.take(slice(limit)), self.visible[:limit]

    def close(self, end: float) -> None:
        """Settle every event of the impressions up to `end`, and drop those of later ones."""
        self._rewind(0)
        rows = np.flatnonzero(self.buffer.time <= end)
        self.buffer, self.visible = self.buffer.take(rows), self.visible[rows]
        self.settle(np.inf)
        self.settled_until, self.arrivals = end, self.arrivals[:0]

    def settled(self) -> list[tuple[Hashes, Entries]]:
        """Each table's contents, without the buffer's events."""
        self._rewind(0)
        return [table.contents() for table in self.tables]

    def _advance(self, until: int, ids: Hashes, seen: Rows, *, undoable: bool) -> list[Entries]:
        events, seen = self.buffer.take(slice(self._added, until)), seen - self._added
        self._added = until

        def advance(index: int) -> Entries:
            of_events, of_rows = (hashes_of(self.keys[index], each) for each in (events.ids, ids))
            return self.tables[index].advance(events, of_events, of_rows, seen, undoable=undoable)

        return for_each(advance, range(len(self.keys)), len(ids) + len(events.time))

    def _rewind(self, until: int) -> None:
        if until < self._added:
            for table in self.tables:
                table.rewind(self._added - until)
            self._added = until

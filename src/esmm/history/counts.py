"""One key's exponentially decayed counts, in a hash table.

A key is an id column or a pair of them. Each value of the key has an *entry*, which holds:

- for each timescale, the sums of its events' `counts`, decayed to the time of its last event;
- for each outcome, the time of its last event;
- the time of its first event.
"""

import secrets

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.times import DAY, Seconds
from esmm.features.encoded import Rows
from esmm.features.hashes import Hashes
from esmm.history.events import Events, count_columns
from esmm.jit import inlined, kernel
from esmm.jit.vectors import prefetch

# An event's weight falls to 1/e after each of these times.
TIMESCALES = np.array([3600, DAY, 7 * DAY, 180 * DAY], float)
ALL_SCALES, PAIR_SCALES = np.arange(4), np.array([1, 3])  # pairs are many and sparse
MOST_ENTRIES, KEPT_SHARE = 1 << 20, 0.75  # a full table drops its least recently seen entries
AHEAD = 8  # rows between a prefetch and its use

Entries = NDArray[np.float64]  # [entries, width]
Places = NDArray[np.int32]  # in a table's entries; place 0 is always empty


class Counts:
    """A table of entries, found by the hash of their value. The hash 0 stands for a missing id."""

    def __init__(self, scales: NDArray[np.int64], outcomes: int, most: int = MOST_ENTRIES) -> None:
        self.most, self._sums = most, len(scales) * count_columns(outcomes)
        self._decay_rates = 1 / TIMESCALES[scales]
        self.empty = np.concatenate([np.zeros(self._sums), np.full(outcomes, -np.inf), [np.inf]])
        # A random multiplier keeps anyone from crafting ids that all collide.
        self._multiplier = np.uint64(secrets.randbits(64) | 1)
        self.replace(np.empty(0, np.uint64), self.empty[None][:0])

    def replace(self, hashes: Hashes, entries: Entries) -> None:
        """Make these the table's only entries."""
        self._hashes = np.append(np.uint64(0), hashes)
        self._entries = np.vstack([self.empty, entries])
        self._size, self._undoable = len(self._hashes), 0
        self._undo_places, self._undo_entries = np.empty(0, np.int32), self._entries[:0]
        self._build_slots()

    def contents(self) -> tuple[Hashes, Entries]:
        """The hashes and the entries of the values that have had an event."""
        places = np.flatnonzero(np.isfinite(self._entries[: self._size, -1]))
        return self._hashes[places], self._entries[places]

    def last_seen(self, entries: Entries) -> Seconds:
        return entries[:, self._sums]

    def keep_since(self, time: float) -> None:
        """Drop the entries whose last event is no later than `time`."""
        places = np.flatnonzero(self.last_seen(self._entries[: self._size]) > time)
        self.replace(self._hashes[places], self._entries[places])

    def shrink_if_full(self) -> None:
        if self._size > self.most:
            last_seen = self.last_seen(self._entries[: self._size])
            newest = np.sort(last_seen.argsort(kind="stable")[-int(KEPT_SHARE * self.most) :])
            self.replace(self._hashes[newest], self._entries[newest])

    def read(self, hashes: Hashes) -> Entries:
        return self._entries.take(self._find(hashes, insert=False), axis=0)

    def advance(
        self, events: Events, event_hashes: Hashes, hashes: Hashes, seen: Rows, *, undoable: bool
    ) -> Entries:
        """Add `events` in order, and read each of `hashes` after the first `seen` of them."""
        count = len(event_hashes)
        if self._size + count > len(self._hashes):
            self._grow(self._size + count)
        event_places = self._find(event_hashes, insert=True)
        undo = self._push(event_places) if undoable else self._undo_entries[:0]
        places = self._find(hashes, insert=False)
        return _advance(
            self._entries, self._decay_rates, event_places, events.time, events.counts, undo,
            places, seen,
        )  # fmt: skip

    def rewind(self, count: int) -> None:
        """Take back the last `count` undoable events."""
        span = slice(self._undoable - count, self._undoable)
        _restore(self._entries, self._undo_places[span], self._undo_entries[span])
        self._undoable -= count

    def _push(self, places: Places) -> Entries:
        """Make room for the entries that the events at `places` will overwrite."""
        start, self._undoable = self._undoable, self._undoable + len(places)
        if self._undoable > len(self._undo_places):
            room = 2 * self._undoable
            self._undo_places = np.resize(self._undo_places, room)
            self._undo_entries = np.resize(self._undo_entries, (room, len(self.empty)))
        self._undo_places[start : self._undoable] = places
        return self._undo_entries[start : self._undoable]

    def _find(self, hashes: Hashes, *, insert: bool) -> Places:
        before = self._size
        places, self._size = _find(
            self._slots, self._multiplier, self._hashes, before, hashes, insert
        )
        if insert:
            self._entries[before : self._size] = self.empty
        return places

    def _grow(self, least: int) -> None:
        capacity = max(least, min(2 * least, self.most + self.most // 8))
        hashes, entries = np.empty(capacity, np.uint64), np.empty((capacity, len(self.empty)))
        hashes[: self._size] = self._hashes[: self._size]
        entries[: self._size] = self._entries[: self._size]
        self._hashes, self._entries = hashes, entries
        self._build_slots()

    def _build_slots(self) -> None:
        self._slots = np.zeros(1 << (3 * len(self._hashes) // 2).bit_length(), np.int32)
        known = self._hashes[1 : self._size].copy()
        if _find(self._slots, self._multiplier, self._hashes, 1, known, True)[1] != self._size:
            raise ValueError("a history has two entries for one value")


@kernel
def _find(
    slots: Places, multiplier: np.uint64, known: Hashes, size: int, hashes: Hashes, insert: bool
) -> tuple[Places, int]:
    """Probe linearly for each hash. A new one gets the next place, or 0 without `insert`."""
    places, mask, shift = np.zeros(len(hashes), np.int32), len(slots) - 1, np.uint64(32)
    for row, value in enumerate(hashes):
        soon, later = (
            np.int64(hashes[min(row + AHEAD, len(hashes) - 1)] * multiplier >> shift) & mask,
            np.int64(hashes[min(row + 2 * AHEAD, len(hashes) - 1)] * multiplier >> shift) & mask,
        )
        prefetch(slots, later)
        prefetch(known, slots[soon])
        slot = np.int64(value * multiplier >> shift) & mask
        while slots[slot] and known[slots[slot]] != value:
            slot = (slot + 1) & mask
        if insert and value and not slots[slot]:
            slots[slot], known[size] = size, value
            size += 1
        places[row] = slots[slot]
    return places, size


@kernel
def _advance(
    entries: Entries,
    decay_rates: NDArray[np.float64],
    event_places: Places,
    times: Seconds,
    counts: NDArray[np.float32],
    undo: Entries,
    places: Places,
    seen: Rows,
) -> Entries:
    result, event = np.empty((len(places), entries.shape[1])), 0
    for row in range(len(places) + 1):
        while event < (seen[row] if row < len(places) else len(times)):
            _prefetch_entry(entries, event_places[min(event + AHEAD, len(times) - 1)])
            if len(undo):
                _copy(entries, event_places[event], undo, event)
            if event_places[event]:
                _add(entries[event_places[event]], decay_rates, times[event], counts[event])
            event += 1
        if row < len(places):
            _prefetch_entry(entries, places[min(row + AHEAD, len(places) - 1)])
            _copy(entries, places[row], result, row)
    return result


@inlined
def _add(
    entry: Entries, decay_rates: NDArray[np.float64], time: float, counts: NDArray[np.float32]
) -> None:
    """Whichever is older, the entry or the event, decays to the time of the other."""
    last = len(decay_rates) * len(counts)
    gap = time - entry[last]
    for scale in range(len(decay_rates)):
        decay = np.exp(-abs(gap) * decay_rates[scale])
        kept, added = (decay, 1.0) if gap > 0 else (1.0, decay)
        for index in range(len(counts)):
            column = scale * len(counts) + index
            entry[column] = kept * entry[column] + added * counts[index]
    for outcome in range(len(entry) - 1 - last):
        if outcome == 0 or counts[outcome] > 0:
            entry[last + outcome] = max(entry[last + outcome], time)
    entry[-1] = min(entry[-1], time)


@inlined
def _copy(source: Entries, source_row: int, target: Entries, target_row: int) -> None:
    for column in range(source.shape[1]):
        target[target_row, column] = source[source_row, column]


@inlined
def _prefetch_entry(entries: Entries, place: int) -> None:
    for column in range(0, entries.shape[1], 8):  # a cache line holds eight doubles
        prefetch(entries, place, column)


@kernel
def _restore(entries: Entries, places: Places, old: Entries) -> None:
    for index in range(len(places) - 1, -1, -1):
        _copy(old, index, entries, places[index])

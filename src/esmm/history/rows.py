"""Recognising rows that are sent again, by a 64-bit hash of their content or of their id.

The k-th of several identical rows in one file or batch gets an identity of its own. So they all
count, and across batches the larger multiplicity does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.times import Seconds
from esmm.features.encoded import Rows
from esmm.features.hashes import Hashes, mixed
from esmm.features.order import in_order
from esmm.features.store import writable
from esmm.impressions.funnel import Labels
from esmm.runtime.files import Scratch

# So many of the latest unclicked rows are recognised one by one, and as many clicked rows. Those
# reach further back, which lets a late conversion find its impression.
MOST_ROWS = 1_000_000
UNCLICKED = 1  # as outcomes
HOUR = 3600

Bits = NDArray[np.uint16]  # bit k is set if a row has the outcome k
# Under --counts, each row's count of each outcome, [rows, outcomes]. Otherwise it has no columns.
Counts = NDArray[np.float32]


class Identified(NamedTuple):
    """Rows of a log in the order of their identities, without the copies among them."""

    identities: Hashes
    outcomes: Bits
    rows: Rows


class Segment(NamedTuple):
    identities: Hashes  # ascending and distinct
    outcomes: Bits
    hours: NDArray[np.int32]  # of the impressions, by which the oldest are forgotten
    counts: Counts


@dataclass(frozen=True)
class RowSet:
    """The rows that have been counted. A new set shares its larger segments with the old one."""

    segments: Sequence[Segment] = ()
    # The hours from which rows were forgotten. Any row of such an hour is taken as counted.
    forgotten_hours: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    floor: float = -np.inf  # the same goes for any row up to this time

    def outcomes(self, identities: Hashes) -> Bits:
        """The outcomes that have been counted for each row, which are none for a new row."""
        bits = np.zeros(len(identities), np.uint16)
        for segment in self.segments:
            places = segment.identities.searchsorted(identities).clip(max=len(segment.hours) - 1)
            bits |= segment.outcomes[places] * (segment.identities[places] == identities)
        return bits

    def counts(self, identities: Hashes, default: Counts) -> Counts:
        """The counts with which each row was last stated, or `default` for a new row."""
        for segment in self.segments if default.size else ():
            places = segment.identities.searchsorted(identities).clip(max=len(segment.hours) - 1)
            is_known = segment.identities[places] == identities
            default = np.where(is_known[:, None], segment.counts[places], default)
        return default

    def is_too_old(self, times: Seconds) -> NDArray[np.bool_]:
        """Whether each row is too old to be recognised."""
        is_old = times <= self.floor
        if len(self.forgotten_hours):
            is_old |= np.isin(hours_of(times), self.forgotten_hours) & ~np.isnan(times)
        return is_old

    def plus(self, segment: Segment, *, now: float | None) -> Self:
        """Add rows. `now` is the stream's time, or None if the hours are not real ones."""
        if len(self.forgotten_hours):
            is_kept = (segment.outcomes > UNCLICKED) | ~np.isin(segment.hours, self.forgotten_hours)
            segment = Segment._make(array[is_kept] for array in segment)
        if not len(segment.hours):
            return self
        segments = list(self.segments)
        # Segments at least halve in size from each to the next, so there are few of them.
        while segments and len(segments[-1].hours) <= 2 * len(segment.hours):
            segment = _merged([segments.pop(), segment])
        grown = replace(self, segments=[*segments, segment])
        is_full = (
            len(segment.hours) > MOST_ROWS // 4
            and sum(len(s.hours) for s in grown.segments) > MOST_ROWS
        )
        return grown.compacted(now=now) if is_full else grown

    def compacted(self, *, now: float | None) -> Self:
        """Merge the segments, and forget the oldest rows beyond `MOST_ROWS`."""
        if not self.segments:
            return self
        whole, forgotten = _merged(self.segments), self.forgotten_hours
        is_kept, is_clicked = np.ones(len(whole.hours), bool), whole.outcomes > UNCLICKED
        for is_of_sort in is_clicked, ~is_clicked:
            if (excess := np.count_nonzero(is_of_sort) - MOST_ROWS) > 0:
                hours = whole.hours[is_of_sort]
                last = np.partition(hours, excess - 1)[excess - 1]
                is_kept &= ~is_of_sort | (whole.hours >= last)
                ties = np.flatnonzero(is_of_sort & (whole.hours == last))
                is_kept[ties[: excess - np.count_nonzero(hours < last)]] = False
        if not is_kept.all():
            if now is not None:  # the current hour stays open, or its new rows would be skipped
                hours = np.unique(whole.hours[~is_kept])
                forgotten = np.union1d(forgotten, hours[hours < now // HOUR])
            whole = Segment._make(array[is_kept] for array in whole)
        return replace(self, segments=[whole], forgotten_hours=forgotten)


def hours_of(times: Seconds, missing: float = 0) -> NDArray[np.int32]:
    return (np.nan_to_num(times, nan=missing) // HOUR).clip(-(2**31), 2**31 - 1).astype(np.int32)


def stated_counts(labels: Labels, rows: Rows) -> Counts:
    return labels.take(rows).outcome_weights if labels.has_counts else labels.counts[rows]


class Changes(NamedTuple):
    """What each row of a log adds to the rows that were counted before."""

    outcomes: Bits
    counts: Counts  # a restated row replaces the old one, so these may be negative

    @classmethod
    def none(cls, labels: Labels, scratch: Scratch | None) -> Self:
        rows, width = len(labels.time), (labels.counts.shape[1] + 1) * labels.has_counts
        return cls(
            writable((rows,), np.uint16, scratch), writable((rows, width), np.float32, scratch)
        )

    def note(
        self, rows: Rows, bits: Bits, counts: Counts, is_skipped: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """Record what some rows add, unless they are skipped. Returns which add anything."""
        self.outcomes[rows] = bits = np.where(is_skipped, 0, bits)
        if not counts.size:
            return np.asarray(bits > 0)
        self.counts[rows] = counts = counts * ~is_skipped[:, None]
        return np.asarray((bits > 0) | counts.any(axis=1))

    def weights(self, labels: Labels, rows: slice) -> NDArray[np.float32]:
        """What these rows add to each outcome, [rows, outcomes]."""
        if labels.has_counts:
            return self.counts[rows].copy()
        flags = as_flags(self.outcomes[rows], labels.positive.shape[1] + 1)
        return flags * labels.weight[rows, None]


def as_flags(bits: Bits, outcomes: int) -> NDArray[np.bool_]:
    """[rows] to [rows, outcomes]."""
    return np.asarray(bits[:, None] & (1 << np.arange(outcomes, dtype=np.uint16)) > 0)


def identified(
    hashes: Hashes, labels: Labels, batch_ends: Rows | None, scratch: Scratch | None
) -> Iterator[Identified]:
    """Give each row its identity. Of a row's copies, the one with the most outcomes is kept.

    Of the statements of a row of counts, the last is kept.

    `batch_ends` has the row at which each file or batch ends. It is None if the hashes are those of
    the rows' own ids, so that equal ones are copies wherever they stand.
    """
    for rows in in_order(hashes, scratch):
        identities, bits = hashes[rows], np.ones(len(rows), np.uint16)
        for goal, positive in enumerate(labels.positive.take(rows, axis=0).T, 1):
            bits |= positive.astype(np.uint16) << goal
        is_repeat = identities[1:] == identities[:-1]
        if not is_repeat.any():
            yield Identified(identities, bits, rows)
            continue
        preference = -rows if labels.has_counts else ~bits
        tied = np.flatnonzero(np.append(is_repeat, False) | np.append(False, is_repeat))
        if batch_ends is not None:
            batches = batch_ends.searchsorted(rows[tied], "right")
            order = np.lexsort((rows[tied], preference[tied], batches, identities[tied]))
            batches, same = batches[order], identities[tied]
            is_first = np.append(True, (same[1:] != same[:-1]) | (batches[1:] != batches[:-1]))
            places = np.arange(len(tied))
            occurrence = places - np.maximum.accumulate(places * is_first)
            identities[tied[order]] ^= mixed(occurrence.astype(np.uint64))  # 0 for the first
        tied = tied[np.lexsort((rows[tied], preference[tied], identities[tied]))]
        is_kept = np.ones(len(rows), bool)
        is_kept[tied[1:][identities[tied[1:]] == identities[tied[:-1]]]] = False
        kept = np.flatnonzero(is_kept)
        kept = kept[identities[kept].argsort(kind="stable")]
        yield Identified(identities[kept], bits[kept], rows[kept])


def batch_ends_of(labels: Labels, part_rows: Sequence[int]) -> Rows:
    """Each file is a batch, unless rows have no time, or impressions only a date or an hour.

    Separate rows may then be identical, and a large table is often written as many files.
    """
    sample = labels.time[:: len(labels.time) // 10_000 + 1]
    are_distinct = ~np.isnan(sample) if labels.has_counts else sample % HOUR > 0
    return np.cumsum(part_rows if are_distinct.any() else [sum(part_rows)])


def _merged(segments: Sequence[Segment]) -> Segment:
    if len(segments) == 1:
        return segments[0]
    identities = np.concatenate([segment.identities for segment in segments])
    order = identities.argsort(kind="stable").astype(
        np.int32
    )  # it merges sorted runs in linear time
    identities.sort(kind="stable")
    outcomes = np.concatenate([segment.outcomes for segment in segments])[order]
    hours = np.concatenate([segment.hours for segment in segments])[order]
    counts = np.concatenate([segment.counts for segment in segments])
    counts = counts[order] if counts.size else counts
    if not len(repeats := 1 + np.flatnonzero(identities[1:] == identities[:-1])):
        return Segment(identities, outcomes, hours, counts)
    firsts = identities.searchsorted(identities[repeats])
    np.bitwise_or.at(outcomes, firsts, outcomes[repeats])
    counts[firsts] = counts[identities.searchsorted(identities[repeats], "right") - 1]
    return Segment._make(
        np.delete(array, repeats, 0) for array in (identities, outcomes, hours, counts)
    )

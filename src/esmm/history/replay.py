"""Running a log of any size through a stream, in time order and with bounded memory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from esmm.data.parsing.times import Seconds
from esmm.features.encoded import Rows, chunks
from esmm.features.hashes import Hashes
from esmm.features.order import in_order
from esmm.features.store import written
from esmm.history.counts import Entries
from esmm.history.events import Events
from esmm.history.stream import Stream
from esmm.runtime.files import Scratch

EVENTS_AT_ONCE, ROWS_AT_ONCE = 1 << 15, 1 << 14


class Queries(NamedTuple):
    """The rows whose history is wanted."""

    ids: Hashes
    times: Seconds  # at which each row reads the history


def by_visibility(events: Events, stream: Stream, scratch: Scratch | None) -> Iterator[Events]:
    """Yield the events in pieces, in the order in which they become visible."""
    if len(events.time):
        pieces = (events.visible(stream.lags, chunk) for chunk in chunks(len(events.time)))
        for rows in in_order(written(pieces, scratch), scratch):
            yield from (events.take(rows[chunk]) for chunk in chunks(len(rows), EVENTS_AT_ONCE))


def replay(
    stream: Stream, events: Events, queries: Queries, scratch: Scratch
) -> Iterator[tuple[Rows, list[Entries]]]:
    """Add `events` to `stream`, and yield the queries' rows with each table's entries for them."""
    buckets, waiting = in_order(queries.times, scratch), np.empty(0, np.int64)

    def answer_before(limit: float) -> Iterator[tuple[Rows, list[Entries]]]:
        nonlocal waiting
        while len(waiting) or len(waiting := next(buckets, waiting)):
            times = queries.times[waiting[:ROWS_AT_ONCE]]
            if not (count := int(times.searchsorted(limit))):
                return
            rows, times, waiting = waiting[:count], times[:count], waiting[count:]
            yield rows, stream.settle(times[-1], queries.ids.take(rows, axis=0), times)

    for piece in by_visibility(events, stream, scratch):
        stream.add(piece)
        until = piece.visible(stream.lags)[-1]  # the next piece may have more events of this time
        yield from answer_before(until)
        stream.settle(until)
    yield from answer_before(np.inf)

"""Finding the rows of each request, wherever in a log they lie."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.columns import Batch
from esmm.data.parsing.ids import ids
from esmm.data.parsing.times import Seconds
from esmm.errors import DataError
from esmm.features.encoded import Encoded, Rows
from esmm.features.hashes import Hashes, id_hashes, mixed, name_hash
from esmm.features.order import in_order
from esmm.features.store import writable
from esmm.runtime.files import Scratch

ALONE = 0  # the id of a row whose cell is empty, which is a request by itself
LARGEST_REQUEST = 100_000  # rows
ROWS_AT_ONCE = 8192


class Requests(NamedTuple):
    """Some whole requests."""

    rows: Rows  # request after request
    bounds: Rows  # where in `rows` each request starts, and where the last one ends

    def with_any(self, is_wanted: NDArray[np.bool_]) -> "Requests":
        """The requests that have a wanted row."""
        is_kept, sizes = np.logical_or.reduceat(is_wanted, self.bounds[:-1]), np.diff(self.bounds)
        return Requests(self.rows[is_kept.repeat(sizes)], np.append(0, sizes[is_kept].cumsum()))


def request_ids(batch: Batch, column: str) -> Hashes:
    """Hash each row's request id. A batch without the column is one request."""
    if column not in batch.columns:
        return np.ones(batch.rows, np.uint64)
    distinct = ids(batch[column])
    hashes = id_hashes(distinct.values, name_hash(""))[distinct.of_row]
    return np.resize(hashes, batch.rows)  # one cell may stand for all rows


def whole_requests(ids: Hashes, scratch: Scratch | None) -> Iterator[Requests]:
    """Yield every request once, about `ROWS_AT_ONCE` rows at a time."""
    for rows in in_order(ids, scratch):
        ordered = ids[rows]
        is_first = (ordered[1:] != ordered[:-1]) | (ordered[1:] == ALONE)
        bounds = np.concatenate([[0], 1 + np.flatnonzero(is_first), [len(rows)]])
        if len(rows) > LARGEST_REQUEST and (most := np.diff(bounds).max()) > LARGEST_REQUEST:
            raise DataError(
                f"One request has {most:,} rows, and the limit is {LARGEST_REQUEST:,}. The column "
                "of --request must name the rows that were ranked together, and a table without "
                "that column is one request."
            )
        first = 0
        while first < len(bounds) - 1:
            last = min(int(bounds.searchsorted(bounds[first] + ROWS_AT_ONCE)), len(bounds) - 1)
            yield Requests(
                rows[bounds[first] : bounds[last]], bounds[first : last + 1] - bounds[first]
            )
            first = last


def request_times(ids: Hashes | None, times: Seconds, scratch: Scratch | None) -> Seconds:
    """The time as of which each row reads the history: the earliest of its request, if it has one.

    A later row's history may hold an earlier row's click, which a comparison would pass back.
    """
    if ids is None:
        return times
    earliest = writable(times.shape, np.float64, scratch)
    for rows, bounds in whole_requests(ids, scratch):
        earliest[rows] = np.fmin.reduceat(times[rows], bounds[:-1]).repeat(np.diff(bounds))
    return np.asarray(earliest)


def row_draws(encoded: Encoded, rows: slice, rng: np.random.Generator, seed: int) -> Seconds:
    """A uniform number for each row. The rows of a request share one, which `seed` decides."""
    draws, ids = rng.random(rows.stop - rows.start), encoded.request_ids
    if ids is None:
        return np.asarray(draws)
    shared = (mixed(ids[rows] + np.uint64(seed % 2**64)) >> np.uint64(11)) / 2**53
    return np.asarray(np.where(ids[rows] == ALONE, draws, shared))

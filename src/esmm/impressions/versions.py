"""Side tables with versions, which are joined as of each impression's time."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.database import database
from esmm.data.parsing.columns import Batch
from esmm.data.parsing.text import Distinct, as_numpy
from esmm.data.parsing.times import DAY, STAMPS
from esmm.data.profiling.numbering import name_words
from esmm.data.profiling.profile import profile_columns
from esmm.errors import DataError
from esmm.impressions.side_tables import SideTable, StoredSideTable, row_keys
from esmm.jit import kernel
from esmm.kinds import Role, kind_of, role_of
from esmm.kinds.base import Times
from esmm.kinds.date import Date
from esmm.runtime.files import Scratch

MICROSECONDS = 1e6  # times are compared to this precision, which a double's rounding doesn't reach
_NEARLY_ALL = 0.9
_CURRENT_WORDS = {"current", "latest", "newest", "active"}
_DIFFERENT_ROWS = "SELECT min(row), count(*) FROM pairs WHERE later IS DISTINCT FROM earlier"

Rows = NDArray[np.int64]


class VersionedSideTable(StoredSideTable):
    """A stored side table with a row for each version of a key, sorted by key and then by time.

    Its column `version` holds the time from which each row applies, in Unix microseconds. `time`
    is the impressions' time column.
    """

    version: str

    def __init__(self, values: pa.Table, key: Sequence[str], version: str, time: Role) -> None:
        super().__init__(values, key)
        self.version, self.time = version, time
        self.version_times = np.array(as_numpy(self.values[version].chunk(0)), np.float64)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def log_columns(self) -> tuple[str, ...]:
        return *self.key, self.time.name

    @cached_property
    def keys(self) -> pa.Array:
        """The distinct keys, as text, in the table's order."""
        return self._key_runs.values

    @cached_property
    def starts(self) -> Rows:
        """Key k has the rows from starts[k] to starts[k + 1]. An unknown key is last, with none."""
        ends = as_numpy(self._key_runs.run_ends)
        return np.concatenate([[0], ends, [len(self)]], dtype=np.int64)

    @cached_property
    def _key_runs(self) -> pa.RunEndEncodedArray:
        return pc.run_end_encode(row_keys(self.table, self.key), run_end_type=pa.int64())

    def link(self, batch: Batch) -> Rows:
        """Find each impression's latest version. The key or the time may have one cell for all."""
        now = np.round(kind_of(self.time).times(batch[self.time.name], self.time) * MICROSECONDS)
        keys = super().link(batch)
        if len(keys) != len(now):
            keys, now = map(np.array, np.broadcast_arrays(keys, now))
        return _latest_versions(keys, now, self.starts, self.version_times)

    def only(self, roles: Sequence[Role]) -> Self:
        names = [*self.key, self.version, *(role.source for role in roles)]
        return type(self)(self.values.select(names), self.key, self.version, self.time)

    def tells_of_later_versions(self, role: Role) -> bool:
        """Whether a column is rewritten when the next version comes, like valid_to or is_current.

        Such a column would tell a training row about its future.
        """
        is_last = np.zeros(len(self), bool)
        is_last[self.starts[1:] - 1] = True
        if is_last.all() or role.width > 1 or kind_of(role).has_lists:
            return False
        column = self.column(role, np.arange(len(self)))
        if kind_of(role).is_time:
            following = self.version_times[1:] / MICROSECONDS
            gaps = (following - kind_of(role).times(column, role)[:-1])[~is_last[:-1]]
            # A version ends as the next one starts, just before that, or on the day before.
            return bool(((np.abs(gaps) <= 1) | (gaps == DAY)).mean() >= _NEARLY_ALL)
        if _CURRENT_WORDS.isdisjoint(name_words(role.source)):
            return False
        earlier, last = pc.unique(column.original.filter(~is_last)), column.original.filter(is_last)
        return len(earlier) == 1 and bool(pc.is_in(last, earlier).false_count > len(last) / 2)


def stored_side(side: SideTable, roles: Sequence[Role], time: Role | None) -> StoredSideTable:
    """Read a side table into the form in which a model keeps it. `time` is the impressions'."""
    if side.version is None:
        return StoredSideTable.of(side, roles)
    if time is None:
        raise DataError(
            f"{side.table.name} is joined as of {side.version!r}, which needs the time of each "
            "impression, and the training log has none. Train with --time to name that column."
        )
    values = StoredSideTable.of(side, roles).values
    times, keys = _version_times(side, side.version, time), Distinct.of(side.keys).of_row
    order = np.lexsort((times, keys))
    is_repeat = (np.diff(keys[order]) == 0) & (np.diff(times[order]) == 0)
    if is_repeat.any():
        features = values.select([role.source for role in roles])
        _refuse_conflicts(side, features, order[:-1][is_repeat], order[1:][is_repeat])
    values = values.append_column(side.version, pa.array(times))
    distinct_rows = order[np.append(True, ~is_repeat)]
    return VersionedSideTable(values.take(distinct_rows), side.key, side.version, time)


def _version_times(side: SideTable, name: str, time: Role) -> Times:
    """Parse the version times as microseconds, on the same clock as the impressions' `time`."""
    table = side.table
    profile = profile_columns(table, [name])[name]
    if time.relative and profile.words:
        raise DataError(
            f"The impressions' {time.name!r} counts seconds from an unknown start, and {name!r} of "
            f"{table.name} does not. Write both as dates, or both as seconds from the same start."
        )
    time_format = role_of(name, profile, Date.name, table.date_order).date_order
    if time.relative or time_format == "seconds" or not (time_format or profile.words):
        # A few numbers don't show their format, so they are read as the log's numbers are.
        time_format = time.date_order if time.date_order in (*STAMPS, "seconds") else None
    role = time.model_copy(update={"date_order": time_format})
    chunks = []
    for batch in table.batches([name]):
        chunks.append(kind_of(role).times(batch[name], role))
        batch[name].refuse(
            np.isnan(chunks[-1]),
            "is no time for a version. Give the time from which the row applies; for a row that "
            "has always applied, give a time before the log's start.",
        )
    return np.round(np.concatenate(chunks) * MICROSECONDS)


def _refuse_conflicts(side: SideTable, features: pa.Table, earlier: Rows, later: Rows) -> None:
    """Refuse two rows of one key and time, unless they have the same features."""
    if not features.num_columns:
        return
    # DuckDB compares lists too, and takes two NaNs as equal.
    rows = features.rename_columns([f"c{n}" for n in range(features.num_columns)]).to_struct_array()
    pairs = pa.table({"row": later, "later": rows.take(later), "earlier": rows.take(earlier)})
    with Scratch(None) as scratch, database(scratch, pairs=pairs) as db:
        [(first, count)] = db.execute(_DIFFERENT_ROWS).fetchall()
    if count:
        side.refuse(
            first,
            f"has the same key and {side.version!r} as an earlier row, but other values, as "
            f"{count:,} rows do in all. Keep one row for each key and time, or give finer times.",
        )


@kernel
def _latest_versions(keys: Rows, now: Times, starts: Rows, version_times: Times) -> Rows:
    """Search each key's versions. A missing time is NaN, which no version is at or before."""
    rows = np.empty(len(keys), np.int64)
    for index, key in enumerate(keys):
        low, high = starts[key], starts[key + 1]
        while low < high:
            middle = (low + high) // 2
            if version_times[middle] <= now[index]:
                low = middle + 1
            else:
                high = middle
        rows[index] = low - 1 if low > starts[key] else len(version_times)
    return rows

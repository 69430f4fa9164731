"""Labels from a table of events, such as a warehouse's clicks or orders."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, NoReturn, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.database import database, on_disk
from esmm.data.log import Log
from esmm.data.parsing.columns import Batch
from esmm.data.parsing.ids import KEY_SEPARATOR, keys, with_canonical_times
from esmm.data.parsing.times import DAY, seconds
from esmm.data.profiling.profile import profile_columns
from esmm.errors import DataError
from esmm.impressions.impression_time import LEAST_FILLED
from esmm.impressions.label_cells import amounts
from esmm.kinds import Role, looks_like_time, role_of
from esmm.kinds.date import Date
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.settings import DateOrder
from esmm.settings.values import KeyedTable

_KEYED = pa.schema(
    {
        "key": pa.string(),
        "time": pa.float64(),
        "row": pa.int64(),
        # Under --value: an event's amount, and all its cells, by which a copy is told from another
        # order of the same amount.
        "amount": pa.float64(),
        "cells": pa.string(),
    }
)

_REPEATED_KEY = """
    SELECT key, count(*) FROM impressions WHERE key <> '' AND key IN (SELECT key FROM events)
    GROUP BY key HAVING count(*) > 1 ORDER BY key LIMIT 1
"""
_CANDIDATES = "CREATE TEMP VIEW candidates AS FROM impressions WHERE key <> ''"
_AMONG_PARENTS = " AND row IN (FROM parents)"
_BY_KEY = """
    SELECT row, 0.0::DOUBLE AS time, 0.0::DOUBLE AS delay, event.amount
    FROM (SELECT DISTINCT key, amount, cells FROM events) AS event LEFT JOIN candidates USING (key)
"""
_BY_KEY_AND_TIME = """
    SELECT shown.row, event.time, event.time - shown.time AS delay, event.amount
    FROM (SELECT DISTINCT key, time, time + $slack AS latest, amount, cells FROM events) AS event
    ASOF LEFT JOIN (SELECT key, time, max(row) AS row FROM candidates GROUP BY key, time) AS shown
    ON event.key = shown.key AND event.latest >= shown.time
"""


class Matches(NamedTuple):
    """The events that found an impression, in the order of those and then of their own times."""

    rows: NDArray[np.int64]  # each event's impression
    times: NDArray[np.float64]  # NaN where it is not known
    delays: NDArray[np.float64]  # seconds from the impression to the event
    amounts: NDArray[np.float64]  # NaN where it is not known
    time_column: str | None = None  # the event table's time column, if events were matched by time

    def take(self, chosen: slice | NDArray[np.bool_]) -> "Matches":
        rows, times, delays, amounts, time_column = self
        return Matches(rows[chosen], times[chosen], delays[chosen], amounts[chosen], time_column)

    def of(self, batch: Batch) -> "Matches":
        """The events of a batch's impressions, whose rows then count from the batch's first."""
        ends = np.searchsorted(self.rows, [batch.start, batch.start + len(batch)])
        return (within := self.take(slice(*ends)))._replace(rows=within.rows - batch.start)

    def firsts(self) -> "Matches":
        """Each impression's first event."""
        return self.take(np.diff(self.rows, prepend=-1) > 0)


class Matcher:
    """Attributes each event to the latest impression of `log` before it that has the same key."""

    def __init__(self, log: Log, time: Role | None, scratch: Scratch) -> None:
        self.log, self.scratch = log, scratch
        self.time = time if time and log.names.find(time.name) else None
        self._impressions: dict[tuple[Sequence[str], bool], pa.Table] = {}

    def match(
        self,
        table: Log,
        key: Sequence[str],
        time_column: str | None = None,
        amount_column: str | None = None,
        parents: tuple[str, Matches] | None = None,
    ) -> Matches:
        """Match the events of `table`, and say what became of them.

        Args:
            time_column: the events' time. Without it, the column is detected as the log's is.
            parents: another goal's name and events. Only their impressions can get these events.
        """
        log, time = self.log, self.time
        for name in key:
            table.require(name, "It is named as the events' key. ")
            log.require(name, f"It is the key of {table.name}. ")
        if next(table.batches(key), None) is None:  # as on a day with no orders
            progress.notice(f"{table.name} has no events.")
            return Matches(np.empty(0, np.int64), *np.empty((3, 0)))
        event_time, has_clock = _time_of(table, time, key, time_column)
        timed = time is not None and event_time is not None

        # An event without a time is given to its key's last impression. An impression without a
        # time counts as its key's first.
        keyed = _keyed(table, key, event_time if timed else None, np.inf, amount_column)
        events = on_disk(keyed, _KEYED, self.scratch)
        if (key, timed) not in self._impressions:
            keyed = _keyed(log, key, time if timed else None, -np.inf)
            self._impressions[key, timed] = on_disk(keyed, _KEYED, self.scratch)
        tables = {"events": events, "impressions": self._impressions[key, timed]}
        tables |= {"parents": pa.table({"row": parents[1].rows})} if parents else {}
        with database(self.scratch, **tables) as db:
            db.execute(_CANDIDATES + _AMONG_PARENTS * bool(parents))
            repeated = next(iter(db.execute(_REPEATED_KEY).fetchall()), None)
            if repeated and not timed:
                self._refuse_repeated_key(table, *repeated)
            # A date stands for the end of its day. Where the key alone names the impression, a day
            # is allowed for clocks and zones that differ.
            slack = (0 if has_clock else DAY - 1e-3) + (0 if repeated else DAY)
            query = db.sql(_BY_KEY_AND_TIME, params={"slack": slack}) if timed else db.sql(_BY_KEY)
            matched = query.to_arrow_table()

        unmatched = matched["row"].null_count
        matched = matched.filter(matched["row"].is_valid())
        matched = matched.sort_by([(name, "ascending") for name in ("row", "time", "amount")])
        rows, *floats = (column.to_numpy() for column in matched.columns)
        if not len(rows) and not parents:
            raise DataError(
                f"None of the {len(events):,} events in {table.name} matches an impression of "
                f"{log.name} on {', '.join(key)}. Check the key, and that the periods agree."
            )
        marked = len(np.unique(rows))
        wanted = f"impression with a {parents[0]}" if parents else "impression"
        before = f" before their {event_time.name!r}" if event_time else ""
        (progress.warn if unmatched else progress.notice)(
            f"{table.name}: {len(events):,} events mark {marked:,} impressions; "
            f"{len(events) - marked - unmatched:,} are repeats and "
            f"{unmatched:,} have no {wanted}{before}."
        )
        times, delays, amounts = (np.where(np.isfinite(array), array, np.nan) for array in floats)
        return Matches(
            rows, times, delays, amounts, event_time.name if event_time and timed else None
        )

    def _refuse_repeated_key(self, table: Log, key: str, impressions: int) -> NoReturn:
        lacking = (
            f"{table.name} needs one time column, for when each event happened "
            "(among several, give it the name of the log's)"
        )
        if self.time is None:
            lacking = f"{self.log.name} needs a time column: name it with --time"
        raise DataError(
            f"The key {', '.join(key.split(KEY_SEPARATOR))!r} of {table.name} matches "
            f"{impressions:,} impressions. To find the latest one before the event, {lacking}. Or "
            "use a key that names one impression."
        )


def _time_of(
    table: Log, time: Role | None, key: Sequence[str], named: str | None
) -> tuple[Role | None, bool]:
    """The events' time column, and whether it has a time of day."""
    key_columns = {table.require(name) for name in key}
    columns = [name for name in table.columns if name not in key_columns | table.from_folders]
    if named and not table.names.find(named):
        # A model keeps the name from its training table, and a later table may use another.
        role, has_clock = _time_of(table, time, key, None)
        if role is None:
            table.require(named, "It is the time of the conversion, as --converted-at names it. ")
        return role, has_clock
    if named:
        columns = [table.require(named)]
    profiles = profile_columns(table, columns) if time else {}
    namesake = table.names.find(named or time.name) if time else None
    roles = {
        name: role_of(name, profile, Date.name, table.date_order)
        for name, profile in profiles.items()
        if name == namesake or looks_like_time(name, profile)
    }
    complete = [
        role
        for name, role in roles.items()
        if profiles[name].filled >= LEAST_FILLED * profiles[name].rows
    ]
    if named and not complete:
        raise DataError(f"{table.name} has no time in many rows of {named!r}.")
    # Among several time columns, only one named like the log's is sure to be the event's time.
    complete = [role for role in complete if role.name == namesake] or complete
    if len(complete) != 1:
        return None, False
    [role] = complete
    profile = profiles[role.name]
    # Numeric times take the log's format, since a few events are not enough to detect it from.
    if time and time.date_order not in (None, *get_args(DateOrder)) and not profile.words:
        role = role.model_copy(update={"date_order": time.date_order})
    return role, profile.has_clock or not looks_like_time(role.name, profile)


def _keyed(
    log: Log, key: Sequence[str], time: Role | None, missing_time: float, amount: str | None = None
) -> Iterator[pa.RecordBatch]:
    def keyed(batch: Batch) -> pa.RecordBatch:
        times = seconds(batch[time.name], time.date_order) if time else np.zeros(len(batch))
        arrays = [
            with_canonical_times(keys([batch[name] for name in key]).expand()),
            np.where(np.isnan(times), missing_time, times),
            np.arange(batch.start, batch.start + len(batch)),
            amounts(batch[amount]) if amount else pa.nulls(len(batch), pa.float64()),
            _all_cells(batch) if amount else pa.nulls(len(batch), pa.string()),
        ]
        return pa.record_batch(arrays, _KEYED)

    columns = [*key, *([time.name] if time else []), *([amount] if amount else [])]
    others = [name for name in log.columns if amount and name not in map(log.require, columns)]
    log.optional.update(others)
    return log.map("Matching events", keyed, list(dict.fromkeys([*columns, *others])))


def _all_cells(batch: Batch) -> pa.Array:
    values = (column.values for column in batch.columns.values())
    texts = (array.cast(pa.string()) for array in values if not pa.types.is_nested(array.type))
    return pc.binary_join_element_wise(*texts, KEY_SEPARATOR, null_handling="replace")


def has_event_times(table: Log, source: KeyedTable, time: Role | None) -> bool:
    """Whether an event table has one evident time column."""
    return _time_of(table, time, source.keys, None)[0] is not None

"""Labels from a table of events, such as a warehouse's clicks or orders."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, get_args

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.database import database, on_disk
from esmm.data.log import Log
from esmm.data.parsing.columns import Batch
from esmm.data.parsing.ids import KEY_SEPARATOR, keys, with_canonical_times
from esmm.data.parsing.times import DAY, seconds
from esmm.data.profiling.profile import profile_columns
from esmm.errors import DataError
from esmm.impressions.impression_time import LEAST_FILLED
from esmm.kinds import Role, looks_like_time, role_of
from esmm.kinds.date import Date
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.settings import DateOrder, Settings
from esmm.settings.values import KeyedTable

_KEYED = pa.schema({"key": pa.string(), "time": pa.float64(), "row": pa.int64()})

_REPEATED_KEY = """
    SELECT key, count(*) FROM impressions WHERE key <> '' AND key IN (SELECT key FROM events)
    GROUP BY key HAVING count(*) > 1 ORDER BY key LIMIT 1
"""
_BY_KEY = """
    SELECT any_value(row) AS row, 0.0::DOUBLE AS time, 0.0::DOUBLE AS delay
    FROM (SELECT DISTINCT key FROM events)
    LEFT JOIN (FROM impressions WHERE key <> '') USING (key) GROUP BY key
"""
_BY_KEY_AND_TIME = """
    SELECT shown.row, event.time, event.time - shown.time AS delay
    FROM (SELECT DISTINCT key, time, time + $slack AS latest FROM events) AS event
    ASOF LEFT JOIN (
        SELECT key, time, max(row) AS row FROM impressions WHERE key <> '' GROUP BY key, time
    ) AS shown ON event.key = shown.key AND event.latest >= shown.time
"""


class Matches(NamedTuple):
    rows: NDArray[np.int64]  # the impressions that have an event, in order
    times: NDArray[np.float64]  # the time of each one's first event; NaN where it is not known
    delays: NDArray[np.float64]  # seconds from the impression to that event
    time_column: str | None  # the event table's time column, if events were matched by time


def match(
    log: Log,
    time: Role | None,
    source: KeyedTable,
    settings: Settings,
    scratch: Scratch,
    time_column: str | None = None,
) -> Matches:
    """Attribute each event to the latest impression before it that has the same key.

    `time_column` names the events' time. Without it, the column is detected as the log's is.
    """
    table = Log.open(source.table, settings, "the event table")
    for name in source.keys:
        table.require(name, "It is named as the events' key. ")
        log.require(name, f"It is the key of {table.name}. ")
    if next(table.batches(source.keys), None) is None:  # as on a day with no orders
        progress.notice(f"{table.name} has no events.")
        return Matches(np.empty(0, np.int64), np.empty(0), np.empty(0), None)
    time = time if time and log.names.find(time.name) else None
    event_time, has_clock = _time_of(table, time, source.keys, time_column)
    timed = time is not None and event_time is not None

    # An event without a time is given to its key's last impression. An impression without a time
    # counts as its key's first.
    events = on_disk(
        _keyed(table, source.keys, event_time if timed else None, np.inf), _KEYED, scratch
    )
    impressions = on_disk(
        _keyed(log, source.keys, time if timed else None, -np.inf), _KEYED, scratch
    )
    with database(scratch, events=events, impressions=impressions) as db:
        repeated = next(iter(db.execute(_REPEATED_KEY).fetchall()), None)
        if repeated and not timed:
            lacking = (
                f"{table.name} needs one time column, for when each event happened "
                "(among several, give it the name of the log's)"
            )
            if time is None:
                lacking = f"{log.name} needs a time column: name it with --time"
            key = ", ".join(repeated[0].split(KEY_SEPARATOR))
            raise DataError(
                f"The key {key!r} of {table.name} matches {repeated[1]:,} impressions. To find the "
                f"latest one before the event, {lacking}. Or use a key that names one impression."
            )
        if timed:
            # A date stands for the end of its day. Where the key alone names the impression, a day
            # is allowed for clocks and zones that differ.
            slack = (0 if has_clock else DAY - 1e-3) + (0 if repeated else DAY)
            matched = db.sql(_BY_KEY_AND_TIME, params={"slack": slack}).to_arrow_table()
        else:
            matched = db.sql(_BY_KEY).to_arrow_table()

    unmatched = matched["row"].null_count
    matched = matched.drop_null().sort_by("time")
    rows, first = np.unique(matched["row"].to_numpy(), return_index=True)
    if not len(rows):
        raise DataError(
            f"None of the {len(events):,} events in {table.name} matches an impression of "
            f"{log.name} on {', '.join(source.keys)}. Check the key, and that the periods agree."
        )
    before = f" before their {event_time.name!r}" if event_time else ""
    (progress.warn if unmatched else progress.notice)(
        f"{table.name}: {len(events):,} events mark {len(rows):,} impressions; "
        f"{len(events) - len(rows) - unmatched:,} are repeats and "
        f"{unmatched:,} have no impression{before}."
    )
    times, delays = (matched[name].to_numpy()[first] for name in ("time", "delay"))
    times, delays = (np.where(np.isfinite(array), array, np.nan) for array in (times, delays))
    return Matches(rows, times, delays, event_time.name if event_time and timed else None)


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
    log: Log, key: Sequence[str], time: Role | None, missing_time: float
) -> Iterator[pa.RecordBatch]:
    def keyed(batch: Batch) -> pa.RecordBatch:
        times = seconds(batch[time.name], time.date_order) if time else np.zeros(len(batch))
        times = np.where(np.isnan(times), missing_time, times)
        row = np.arange(batch.start, batch.start + len(batch))
        return pa.record_batch(
            [with_canonical_times(keys([batch[name] for name in key]).expand()), times, row], _KEYED
        )

    columns = list(dict.fromkeys([*key, *([time.name] if time else [])]))
    return log.map("Matching events", keyed, columns)


def has_event_times(table: Log, source: KeyedTable, time: Role | None) -> bool:
    """Whether an event table has one evident time column."""
    return _time_of(table, time, source.keys, None)[0] is not None

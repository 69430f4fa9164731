"""A log that has been read once into scratch space, and gives the rows between any two times."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from esmm.data.database import on_disk
from esmm.data.log import Log
from esmm.data.parsing.columns import Batch
from esmm.data.parsing.times import Seconds, seconds
from esmm.data.readers.part import Part, Piece, one_batch
from esmm.errors import DataError
from esmm.features.store import written
from esmm.impressions.events import Matches
from esmm.impressions.labels import Labeller
from esmm.impressions.matched_log import MatchedLog
from esmm.impressions.schema import find_schema
from esmm.runtime.files import Scratch
from esmm.settings import Settings


class _Sorted(NamedTuple):
    """One batch of the log in time order. Rows without a time come last."""

    start: int  # of the batch in the log
    cells: pa.Table
    order: pa.Table  # each row's `time`, and its `place` in the batch as it was read


class LogByTime:
    def __init__(self, log: Log, settings: Settings, scratch: Scratch) -> None:
        self.log, self.settings, labeller = log, settings, Labeller(log, settings)
        labeller.check_first_rows()
        time = find_schema(log, labeller.without_event_columns(settings)).time
        if time is None:
            raise DataError("A backtest needs the time of the impression. Name it with --time.")
        labeller.start(time, scratch)
        self.time, self.events, self._decimal_comma = (
            time,
            labeller.events,
            log.parts[0].decimal_comma,
        )
        timed = {goal for goal, events in self.events.items() if events.time_column}
        timed |= {labeller.goals[index] for index in labeller.timed_goals}
        self.has_untimed_goals = any(goal.delayed and goal not in timed for goal in labeller.goals)

        def stored(columns: dict[str, pa.Array]) -> pa.Table:
            batch = pa.record_batch(columns)
            return on_disk([batch], batch.schema, scratch)

        def sort(batch: Batch) -> _Sorted:
            times = seconds(batch[time.name], time.date_order)
            order = times.argsort(kind="stable")
            cells = {name: column.original.take(order) for name, column in batch.columns.items()}
            return _Sorted(
                batch.start, stored(cells), stored({"time": times[order], "place": order})
            )

        # A column that only some files have can be left out, as in training.
        wanted = [
            name for name in log.columns if all(Log([part]).names.find(name) for part in log.parts)
        ]
        self._batches = list(log.map("Reading", sort, wanted))
        self.times: Seconds = written((b.order["time"].to_numpy() for b in self._batches), scratch)

    def between(self, start: float, end: float, known_until: float = np.inf) -> MatchedLog | None:
        """The rows from `start` to before `end`, with the events from before `known_until`."""
        slices, rows = [], 0
        events: dict[object, list[Matches]] = {goal: [] for goal in self.events}
        for first, cells, order in self._batches:
            low, high = order["time"].to_numpy().searchsorted([start, end])
            renumbered = np.full(len(cells), -1)
            renumbered[order["place"].to_numpy()[low:high]] = rows + np.arange(high - low)
            for goal, every in self.events.items():
                some = every.of(Batch({}, first, len(cells)))
                some = some._replace(rows=renumbered[some.rows])
                events[goal].append(some.take((some.rows >= 0) & ~(some.times >= known_until)))
            slices += [cells[low:high]] if high > low else []
            rows += high - low
        if not slices:
            return None
        part = _Slices(slices, f"{self.log.name} from {self.shown(start)}", self._decimal_comma)
        return MatchedLog(
            [part], self.settings, {goal: _joined(events[goal]) for goal in self.events}
        )

    def shown(self, time: float) -> str:
        """A time as --as-of takes it."""
        time = float(np.nanmin(self.times)) if np.isinf(time) else time
        return f"{time:.15g}" if self.time.relative else str(np.datetime64(int(time), "s"))


class _Slices(Part):
    def __init__(self, tables: Sequence[pa.Table], name: str, decimal_comma: bool | None) -> None:
        self.tables, self.name, self.decimal_comma = tables, name, decimal_comma
        self.columns, self.rows = tables[0].column_names, sum(map(len, tables))

    def pieces(self, columns: Sequence[str]) -> Iterator[Piece]:
        for table in self.tables:
            yield one_batch(table.select(columns or self.columns[:1])).slice


def _joined(pieces: Sequence[Matches]) -> Matches:
    rows, times, delays, amounts = map(
        np.concatenate, zip(*(piece[:4] for piece in pieces), strict=True)
    )
    order = rows.argsort(kind="stable")
    return Matches(rows[order], times[order], delays[order], amounts[order], pieces[0].time_column)

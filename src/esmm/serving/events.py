"""Turns the rows of a request to /events into labelled rows for the history."""

from functools import cached_property

import pydantic_core

from esmm.data.parsing.columns import Batch, Names
from esmm.data.records.nested import may_be_field
from esmm.errors import DataError
from esmm.goals import CONVERSION, FUNNEL
from esmm.history.observing import LabelledRows, Observed, observe
from esmm.impressions.long_log import as_columns
from esmm.model.labelled_rows import history_of, labelled_events
from esmm.model.model import Model
from esmm.serving.requests import MOST_BYTES, Row, TooLargeError, batch_of, column_of, flattened


class EventReader:
    """Knows the columns that events have beside those of a scored row. The model has a history."""

    def __init__(self, model: Model) -> None:
        self.model = model
        settings, time = as_columns(model.settings), model.encoder.time
        assert time is not None
        self.time, self.id, self.weight = time.name, settings.id, settings.weight
        self.counts = settings.counts
        self.labels = {
            goal: getattr(settings, goal.name) if goal in FUNNEL else goal.name
            for goal in self.model.goals
        }
        # An event table may have called its time as the log calls the impression's.
        is_distinct = settings.converted_at and not Names([self.time]).find(settings.converted_at)
        self.converted_at = settings.converted_at if is_distinct else None

    @cached_property
    def _nested_columns(self) -> list[str]:
        names = filter(None, [*self.labels.values(), self.id, self.weight, self.converted_at])
        return [*self.model.nested_columns, *filter(may_be_field, names)]

    def whole_rows(self, rows: list[Row], context: Row) -> list[Row]:
        """Copy the context into each row. A row's value takes precedence."""
        rows, context = flattened(rows, context, self._nested_columns)
        if not context:
            return rows
        if len(pydantic_core.to_json(context)) * len(rows) > MOST_BYTES:
            raise TooLargeError(
                f"With the context in each, the rows may have {MOST_BYTES >> 20} MB. Send fewer "
                "rows at a time."
            )
        row_names = Names(set().union(*rows))
        overridden = [name for name in context if row_names.find(name)]
        shared = {name: value for name, value in context.items() if name not in overridden}
        whole = [shared | row for row in rows]
        for name in overridden:
            for row in whole:
                if not Names(row).find(name):
                    row[name] = context[name]
        return whole

    def read(self, rows: list[Row]) -> LabelledRows:
        """Parse and check at least one of `whole_rows`, and change nothing."""
        names = Names(set().union(*rows))
        if (events := self.model.settings.events) and not all(
            map(names.find, self.labels.values())
        ):
            raise DataError(
                "The server can't match an event to an earlier impression. Send the impression's "
                f"own row again, with the labels {', '.join(self.labels.values())} as 0 or 1, in "
                f"place of a row for each {events.table!r}."
            )
        columns = batch_of(rows, {}, self.model)[0].columns
        is_required = dict.fromkeys(filter(None, [self.time, self.id, self.counts]), True)
        has_times = bool(self.converted_at and names.find(self.converted_at))
        for goal, name in self.labels.items():
            if names.find(name):
                is_required[name] = goal.parent is None  # others may be left out as well as null
            elif not (goal == CONVERSION and has_times):
                is_required[name] = True
        for name in filter(None, [self.weight, self.converted_at]):
            if names.find(name):
                is_required[name] = False
        for name, required in is_required.items():
            columns[name] = column_of(rows, name, is_required=required)
        return labelled_events(self.model, Batch(columns, 0, len(rows)))

    def observe(self, events: LabelledRows) -> Observed:
        """Add rows from `read` to the model's history. Every later score sees them."""
        return observe(history_of(self.model), self.model.rows, events)

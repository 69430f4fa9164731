"""Gives a newly loaded model the journal's events. Its history skips those that it has learned."""

from itertools import compress

import numpy as np

from esmm.data.parsing.columns import Names
from esmm.data.parsing.times import DAY
from esmm.errors import DataError
from esmm.history.history import History
from esmm.model.labelled_rows import history_of
from esmm.runtime import progress
from esmm.serving.events import EventReader
from esmm.serving.journal import Journal
from esmm.serving.requests import Row, parse

ROWS_AT_ONCE = 2000  # small batches are read together, since each call has a fixed cost


def clock_of(history: History) -> float:
    """The time that a history has reached, in the events' own times."""
    return max(history.end, history.live.stream.clock) if history.live else history.end


class Replay:
    def __init__(self, reader: EventReader, journal: Journal, after_batch: int) -> None:
        self.reader, self.journal, self.history = reader, journal, history_of(reader.model)
        self.last_batch, self.bytes = after_batch, 0
        self._known_until, self._has_gap = clock_of(self.history), False
        self._lacking, self._unreadable_rows, self._first_error = set[str](), 0, ""

    def catch_up(self) -> None:
        """Add the batches that have come since the last call."""
        group, group_names, rows_in_group = list[list[Row]](), set[str](), 0
        with progress.warnings_to(lambda _: None):  # they were given when the events came
            try:
                for number, body, size in self.journal.batches_after(self.last_batch):
                    self._has_gap |= number > self.last_batch + 1
                    self.last_batch, self.bytes = number, self.bytes + size
                    rows = self.reader.whole_rows(*parse(body))
                    names = set[str]().union(*rows)
                    if group and (names != group_names or rows_in_group >= ROWS_AT_ONCE):
                        full, group, rows_in_group = group, [], 0
                        self._add(full)  # If this fails, `finally` must not add it again.
                    group.append(rows)
                    group_names, rows_in_group = names, rows_in_group + len(rows)
            finally:  # `last_batch` counts these, even if the journal could not be read further.
                if group:
                    self._add(group)

    def warnings(self) -> list[str]:
        """Say which acknowledged events the model has neither learned nor been given in full."""
        messages, reached = [], clock_of(self.history)
        # Dropped events that lie far ahead of all others had a wrong time.
        last_dropped = self.journal.last_dropped(reached + 30 * DAY)
        if self._has_gap and last_dropped > self._known_until:
            messages.append(
                f"Events from the {(last_dropped - self._known_until) / 3600:,.1f} hours after the "
                "model's last row are missing from its history, since the journal had dropped "
                "them. Send them again. To avoid this, update the model more often or raise "
                "--journal-mb."
            )
        if self._unreadable_rows:
            messages.append(
                f"{self._unreadable_rows:,} stored events are missing from the history, since this "
                "model can't read their batches. Send them again. The first problem: "
                f"{self._first_error}"
            )
        if self._lacking:
            messages.append(
                f"Stored events lack this model's {', '.join(map(repr, sorted(self._lacking)))}. "
                "They were added to its history with missing values there."
            )
        return messages

    def _add(self, batches: list[list[Row]]) -> None:
        try:
            self._add_together(batches)
        except DataError as error:
            if len(batches) > 1:
                for batch in batches:
                    self._add([batch])
            else:
                self._unreadable_rows += len(batches[0])
                self._first_error = self._first_error or str(error)

    def _add_together(self, batches: list[list[Row]]) -> None:
        reader, rows = self.reader, [row for batch in batches for row in batch]
        ends, names = np.cumsum(list(map(len, batches))), Names(set().union(*rows))
        lacking = {name for name in reader.model.columns if not names.find(name)}
        if lacking := lacking - {reader.time, reader.id}:
            rows = [row | dict.fromkeys(lacking) for row in rows]
        events = reader.read(rows)
        if lacking and not reader.id:
            # Their content differs from the training rows', so only the time tells what is new.
            is_new = events.labels.time > self._known_until
            if not is_new.any():
                return
            events, ends = reader.read(list(compress(rows, is_new))), is_new.cumsum()[ends - 1]
        self._lacking |= lacking
        # Identical rows all count within a batch, and are taken as retries across batches.
        reader.observe(events if reader.id else events._replace(batch_ends=ends))

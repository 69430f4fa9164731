"""One long log of events (--events). Its impressions are the rows, and the others label them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from esmm.data.log import Log, Selection
from esmm.data.parsing.ids import ids
from esmm.display.tables import Table
from esmm.errors import DataError, suggest_names
from esmm.goals import FUNNEL, Goal
from esmm.impressions.matched_log import MatchedLog
from esmm.runtime import progress
from esmm.settings import Settings

MOST_KINDS = 10_000
SHOWN_KINDS = 20  # of those that are not used


def open_labelled(data: Any, settings: Settings, *, is_first: bool = False) -> tuple[Log, Settings]:
    """Open a labelled log as its impressions, and return it with the settings to read it by.

    After a model's first training, a log without the column of --events has a row for each
    impression, with its labels in columns.
    """
    if isinstance(data, MatchedLog):
        return data, settings
    log = Log.open(data, settings)
    if settings.events is None:
        return log, settings
    column = settings.events.table
    if not (is_first or "events" in settings.given or log.names.find(column)):
        return log, as_columns(settings)
    log.require(column, "--events names it. ")
    return log.where(Selection(column, _values(settings.impression))), settings


def as_columns(settings: Settings) -> Settings:
    """The settings for rows that carry their own labels, for a model that learned from events."""
    if settings.events is None:
        return settings
    names = {goal.name: goal.name for goal in FUNNEL if goal.name not in settings.given}
    untimed = {} if "converted_at" in settings.given else {"converted_at": None}
    return settings.model_copy(update={"events": None} | names | untimed)


def events_of(log: Log, goal: Goal, settings: Settings) -> Log:
    """The events that mark `goal`, in the log whose impressions are `log`."""
    assert log.selection is not None
    events = log.whole.where(Selection(log.selection.column, values_of(goal, settings)))
    events.name = f"{log.name} ({', '.join(values_of(goal, settings))})"
    return events


def values_of(goal: Goal, settings: Settings) -> list[str]:
    return _values(getattr(settings, goal.name) if goal in FUNNEL else goal.name)


def report_kinds(log: Log, goals: Sequence[Goal], settings: Settings, *, is_first: bool) -> None:
    """Say what each kind of event is taken as. In a first training, each named one must occur."""
    assert log.selection is not None
    column, counts = log.selection.column, Counter[str]()
    for batch in log.whole.batches([column]):
        kinds, of_row = ids(batch[column])
        for kind, count in zip(kinds.to_pylist(), np.bincount(of_row).tolist(), strict=False):
            counts[kind] += count  # Two spellings may give the same kind.
        if len(counts) > MOST_KINDS:
            raise DataError(
                f"--events needs the kinds of event, and {column!r} has too many values."
            )
    uses = {"impression": ("--impression", log.selection)}
    uses |= {g.name: (g.flag, Selection(column, values_of(g, settings))) for g in goals}
    for name, (flag, selection) in uses.items():
        absent = [v for v in selection.values if not any(map(Selection(column, [v]).holds, counts))]
        if absent and (is_first or (name == "impression" and absent == selection.values)):
            raise DataError(
                f"{flag} names {absent[0]!r}, and no row of {log.name} has that in {column!r}. "
                + suggest_names(absent[0], counts)
            )
    rows, unused = [], list[int]()
    for kind, count in counts.most_common():
        taken_as = [name for name, (_, selection) in uses.items() if selection.holds(kind)]
        if taken_as or len(unused) < SHOWN_KINDS:
            rows.append(["", kind or "(empty)", " and ".join(taken_as) or "not used", f"{count:,}"])
        unused += [] if taken_as else [count]
    if others := unused[SHOWN_KINDS:]:
        rows.append(["", f"{len(others):,} other kinds", "not used", f"{sum(others):,}"])
    progress.notice(f"Events:\n{Table([], rows, labels=3)}")


def _values(named: str) -> list[str]:
    return [value.strip() for value in named.split(",")]

"""Reading, checking and counting each row's labels and weight."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from esmm.data.log import Log
from esmm.data.parsing.columns import Batch
from esmm.data.parsing.times import DAY, seconds
from esmm.distributed import current_process_group
from esmm.errors import DataError, SettingsError
from esmm.goals import CLICK, CONVERSION, FUNNEL, Goal
from esmm.impressions import cutoff, label_cells, long_log
from esmm.impressions.events import Matcher, Matches
from esmm.impressions.funnel import Funnel, Labels
from esmm.impressions.matched_log import MatchedLog
from esmm.impressions.overrides import label_columns
from esmm.impressions.sampling import share_kept
from esmm.kinds import Role
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.settings import Settings
from esmm.settings.values import KeyedTable

# Delays matter once they leave this share of a log's conversions pending.
LEAST_PENDING = 0.005
LEAST_MISNAMED = 20  # rows, before impossible counts in most of them stop a run
_REMEDIES = {
    "click label": "Name the click label with --click, or its events with --clicks. ",
    "conversion label": "Name it with --conversion, or its events with --conversions. ",
    "action label": "--action names it. ",
    "time of the conversion": "--converted-at names it. ",
    "conversion's value": "--value names it. ",
    "row weight": "--weight names it. ",
    "count of impressions": "--counts names it. ",
}

Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]


class Labeller:
    """Reads the labels of one pass over `log`, from its own columns or from events.

    Without `goals`, they are those of `settings`, and `log` is a model's first.
    """

    def __init__(self, log: Log, settings: Settings, goals: Sequence[Goal] | None = None) -> None:
        self.log, self.settings, self.goals = log, settings, tuple(goals or settings.goals)
        self.funnel, self._is_first = Funnel(self.goals), goals is None
        self.events: dict[Goal, Matches] = {}
        self.time: Role | None = None
        self.as_of = cutoff.as_of(settings)
        self._has_default_cutoff = not settings.as_of and "window" not in settings.model_fields_set
        self.end = self.as_of  # the time until which conversions were seen; `report` may set it

        wanted = label_columns(settings, self.goals)  # the columns' names, by what they hold
        if conversions_have(log, settings, settings.converted_at):
            del wanted["time of the conversion"]
        elif (
            settings.converted_at
            and settings.conversion == "conversion"
            and not log.names.find(settings.conversion)
        ):
            wanted.pop("conversion label", None)  # a row converted if it has a conversion time
        if conversions_have(log, settings, settings.value):
            del wanted["conversion's value"]
        # These two are None unless they are columns of the impressions.
        self.conversion_time = wanted.get("time of the conversion")
        self.value = wanted.get("conversion's value")
        in_log = [
            log.require(name, _REMEDIES.get(what, "--goal names it. "))
            for what, name in wanted.items()
        ]
        if len(set(in_log)) < len(in_log):
            raise SettingsError(f"The {', the '.join(wanted)} need a column each.")
        self.columns = list(wanted.values())
        # Labels that come from events have no entry.
        self._label_columns = {
            goal: column
            for goal in self.goals
            if (
                column := wanted.get(
                    f"{goal.name} label" if goal in FUNNEL else f"label of {goal.name}"
                )
            )
        }

    @property
    def timed_goals(self) -> list[int]:
        """The goals whose events' own times are used."""
        timed = (
            goal == CONVERSION or (goal.delayed and goal in self.events) for goal in self.goals
        )
        return [
            index for index, is_timed in enumerate(timed) if is_timed and self.settings.converted_at
        ]

    def without_event_columns(self, settings: Settings) -> Settings:
        """`settings` without the columns that are the events', and not the impressions'."""
        return settings.model_copy(
            update={"converted_at": self.conversion_time, "value": self.value}
        )

    def check_first_rows(self) -> None:
        """Find a wrong label column now, and not after a pass over a large log."""
        if self.log.selection:
            long_log.report_kinds(self.log, self.goals, self.settings, is_first=self._is_first)
        for batch in () if self.settings.counts else self.log.batches(self.columns):
            for name in filter(None, [*self._label_columns.values(), self.settings.action]):
                label_cells.binary(batch[name])
            return

    def start(
        self,
        time: Role | None,
        scratch: Scratch,
        *,
        read_time: bool = False,
        usual_ctr: float | None = None,
    ) -> None:
        """Match the event tables to the impressions, now that their `time` column is known.

        `usual_ctr` is a model's training click rate. It is used to tell a full log from one that
        is down-sampled as the training log was.
        """
        settings = self.settings
        if settings.converted_at and time is None:
            raise DataError("--converted-at needs the time of the impression. Name it with --time.")
        if time and (read_time or settings.converted_at):
            self.time = time
            self.columns.append(time.name)
        self.as_of = self.end = cutoff.as_of(settings, time)
        matcher = Matcher(self.log, time, scratch)
        for goal in self.goals:
            if settings.events or event_table(settings, goal):
                self.events[goal] = self._matches(goal, matcher)
        if usual_ctr and settings.unclicked_kept < 1 and not settings.weight:
            batches = self.log.batches(self.columns)
            clicks = sum(int(self._label(batch, CLICK)[0].sum()) for batch in batches)
            counts = self.log.rows or 0, clicks
            kept = share_kept(self.log.name, *counts, settings.unclicked_kept, usual_ctr)
            self.settings = settings.model_copy(update={"unclicked_kept": kept})

    def _matches(self, goal: Goal, matcher: Matcher) -> Matches:
        if isinstance(self.log, MatchedLog):
            return self.log.events[goal]
        settings = self.settings
        amount = settings.value if goal == CONVERSION and not self.value else None
        if settings.events:
            # A purchase belongs to the view that was clicked, even if the item was shown again.
            parent = None if goal.parent is None else self.goals[goal.parent]
            parents = (parent.name, self.events[parent]) if parent else None
            table, time = long_log.events_of(self.log, goal, settings), matcher.time
            return matcher.match(
                table, settings.events.keys, time.name if time else None, amount, parents
            )
        source = event_table(settings, goal)
        if source is None or source.table is None:
            raise SettingsError(
                f"The model's {goal.plural} came from a table. Give {goal.plural}=."
            )
        table = Log.open(source.table, settings, "the event table")
        if amount:
            table.require(amount, "--value names it. ")
        has_time = goal.delayed and not self.conversion_time
        return matcher.match(
            table, source.keys, settings.converted_at if has_time else None, amount
        )

    def take_up_event_times(self) -> dict[str, str]:
        """Use the events' own times as if --converted-at named them.

        Returns the settings that this changes, which the model must keep.
        """
        settings = self.settings
        timed = [e.firsts() for goal, e in self.events.items() if goal.delayed and e.time_column]
        if settings.converted_at or not (timed and self.time):
            return {}
        timed = [events.take(~np.isnan(events.delays)) for events in timed]
        chosen = {"converted_at": timed[0].time_column or ""}
        if "window" not in settings.model_fields_set:
            is_prompt = all(
                not len(e.delays) or e.delays.mean() <= LEAST_PENDING * np.ptp(e.times - e.delays)
                for e in timed
            )
            if is_prompt and not settings.as_of:
                return {}
            chosen["window"] = f"{max(cutoff.window_for(e.delays / DAY) for e in timed)}d"
        self.settings = settings.model_copy(update=chosen)
        return chosen

    def read(self, batch: Batch) -> Labels:
        """Read one batch's labels, and count them in `funnel`."""
        time = np.full(len(batch), np.nan)
        if self.time is not None:
            time = seconds(batch[self.time.name], self.time.date_order)
        labels = (
            self._of_counts(batch, time)
            if self.settings.counts
            else self._of_impressions(batch, time)
        )
        if self.settings.value:
            labels = labels._replace(amount=self._amounts(batch, labels))
        self.funnel.add(labels)
        return labels

    def _of_impressions(self, batch: Batch, time: Floats) -> Labels:
        funnel, timed, settings = self.funnel, self.timed_goals, self.settings
        # Each is [goals, rows]. An event that happened is not a positive if it came too late.
        happened, positive = np.empty((2, len(self.goals), len(batch)), bool)
        delay = np.full(positive.shape, np.nan, np.float32)
        for index, goal in enumerate(self.goals):
            parent = goal.parent
            condition = None if parent is None else (self.goals[parent], positive[parent])
            marked, event_time = self._label(batch, goal, condition)
            happened[index] = positive[index] = marked
            if index in timed:
                if goal == CONVERSION and self.conversion_time:
                    marked, event_time = self._conversion_times(batch, marked, time)
                delay[index], is_late = self._delays(event_time, time)
                funnel.late[index] += int((marked & is_late).sum())
                happened[index], positive[index] = marked, marked & ~is_late
            elif goal.delayed and goal in self.events and self.events[goal].time_column:
                delay[index] = self._delays(event_time, time)[0]  # only the history uses it
            elif parent is not None and goal.delayed:  # it can't be known before its parent is
                lag, conversion_lag = settings.lag_seconds
                delay[index] = np.maximum(delay[parent], conversion_lag - lag)
            if parent is not None:
                funnel.without_parent[index] += int((positive[index] & ~happened[parent]).sum())
                happened[index] &= happened[parent]
                positive[index] &= positive[parent]
        click, acted = positive[0], np.zeros(len(batch), bool)
        if settings.action:
            acted = label_cells.marked(batch[settings.action], (CLICK, click))
            funnel.actions_without_click += int((acted & ~click).sum())
        weight = np.where(click, 1, 1 / settings.unclicked_kept)
        if settings.weight is not None:
            weight = weight * label_cells.sizes(batch[settings.weight], "weight")
        by_row = (
            np.stack(list(positive), 1),
            weight.astype(np.float32),
            time,
            np.stack(list(delay), 1),
        )
        no_amount = np.full(len(batch), np.nan, np.float32)
        return Labels(*by_row, acted & click, no_amount, np.empty((len(batch), 0), np.float32))

    def _of_counts(self, batch: Batch, time: Floats) -> Labels:
        """Each count is capped at its parent's. An empty cell is 0 where that is."""
        assert self.settings.counts is not None
        impressions = label_cells.sizes(batch[self.settings.counts], "count")
        counts = np.empty((len(batch), len(self.goals)), np.float32)
        for index, goal in enumerate(self.goals):
            most = impressions if goal.parent is None else counts[:, goal.parent]
            given = label_cells.sizes(batch[self._label_columns[goal]], "count", most == 0)
            self.funnel.without_parent[index] += int((given > most * (1 + 1e-6)).sum())
            counts[:, index] = np.minimum(given, most)
        unknown, no_action = np.full_like(counts, np.nan), np.zeros(len(batch), bool)
        weight = impressions.astype(np.float32)
        return Labels(counts > 0, weight, time, unknown, no_action, unknown[:, 0].copy(), counts)

    def _delays(self, event_time: Floats, time: Floats) -> tuple[Floats, Flags]:
        """Also returns which events are too late to count. One with only a date is at noon."""
        delay = np.maximum(event_time + DAY / 2 * (event_time % DAY == 0) - time, 0)
        return delay, (delay > self.settings.window_seconds) | (event_time > self.as_of)

    def _amounts(self, batch: Batch, labels: Labels) -> NDArray[np.float32]:
        """Several orders of one impression are added up, as far as they came in time."""
        converted = labels.positive[:, 1]
        if self.value:
            amounts = label_cells.amounts(batch[self.value])
            self.funnel.stray_amounts += int(np.count_nonzero(np.nan_to_num(amounts[~converted])))
        else:
            orders = self.events[CONVERSION].of(batch)
            is_late = self._delays(orders.times, labels.time[orders.rows])[1]
            orders = orders.take(~np.isnan(orders.amounts) & ~(is_late & bool(self.timed_goals)))
            amounts = np.full(len(batch), np.nan)
            amounts[orders.rows] = np.bincount(orders.rows, orders.amounts)[orders.rows]
        self.funnel.unknown_amounts += int(np.count_nonzero(np.isnan(amounts[converted])))
        conversions = np.where(converted, labels.counts[:, 1] if labels.has_counts else 1, np.nan)
        return (amounts / conversions).astype(np.float32)

    def finish(self) -> None:
        """Add up all workers' counts, once every row has been read."""
        self.funnel = sum(current_process_group().gather(self.funnel), Funnel(self.goals))
        if self.log.selection and not self.funnel.rows:
            raise DataError(f"{self.log.name} has no impressions. Check --impression.")
        if not self.funnel.rows:
            raise DataError(f"{self.log.name} has a header and no rows.")

    def report(self, labels: Labels) -> None:
        """Tell the user of rows whose labels were changed, and set `end` if --as-of did not."""
        if self.settings.as_of and not self.settings.converted_at:
            raise SettingsError(
                "--as-of needs each conversion's time. Name it with --converted-at."
            )
        self.report_missing_parents()
        if self.timed_goals:
            self.end = cutoff.end_of_conversions(labels, self.as_of, self.log.name)
            if np.isinf(self.end):
                raise DataError(
                    f"{self.log.name} has no impression times, which --converted-at needs."
                )
        for index in self.timed_goals:
            late, counted = self.funnel.late[index], self.funnel.positives[index]
            is_many = 0 < counted < cutoff.COVERED * (counted + late) and self._has_default_cutoff
            (progress.warn if is_many else progress.notice)(
                f"{self.log.name}: {self.goals[index].plural} are as of "
                f"{np.datetime64(int(self.end), 's')}; {late:,} came after that or after the "
                f"window of {self.settings.window}, and count as none."
            )
        if count := self.funnel.unknown_amounts:
            progress.warn(
                f"{self.log.name}: {count:,} converted rows have no {self.settings.value!r}. "
                "Their amounts are taken as unknown; write 0 where there was none."
            )
        if count := self.funnel.stray_amounts:
            progress.warn(
                f"{self.log.name}: {count:,} rows have a {self.settings.value!r} and no conversion "
                "that counts, so those amounts are left out."
            )
        if (kept := self.settings.unclicked_kept) < 1:
            progress.notice(
                f"{self.log.name} is taken to hold {kept:g} of its unclicked rows. For a full log, "
                "give --unclicked-kept 1."
            )

    def report_missing_parents(self) -> None:
        for goal, count in zip(self.goals, self.funnel.without_parent, strict=True):
            parent = None if goal.parent is None else self.goals[goal.parent]
            if count and self.settings.counts:
                most = parent.plural if parent else "impressions"
                problem = f"{self.log.name}: {count:,} rows have more {goal.plural} than {most}"
                if 2 * count > max(self.funnel.rows, LEAST_MISNAMED):
                    raise DataError(f"{problem}. Check {goal.flag} and --counts.")
                progress.warn(f"{problem}, so their {goal.plural} are capped at that number.")
            elif count and parent:
                remedy = f" If they need none, give --goal {goal.name}:impression."
                progress.warn(
                    f"{self.log.name}: {count:,} {goal.plural} have no {parent.name}. ESMM can't "
                    "express them, so they count as impressions with neither."
                    + remedy
                    * (goal not in FUNNEL)
                )
        if count := self.funnel.actions_without_click:
            action = self.settings.action
            problem = f"{self.log.name}: {count:,} rows have the action {action!r} without a click"
            if count > self.funnel.actions:
                raise DataError(
                    f"{problem}, and {self.funnel.actions:,} with one. --action names a stage that "
                    "follows the click."
                )
            progress.warn(f"{problem}. It follows the click, so they count as having neither.")

    def _label(
        self, batch: Batch, goal: Goal, condition: tuple[Goal, Flags] | None = None
    ) -> tuple[Flags, Floats]:
        """The rows that are marked with `goal`, and their events' times if those are known.

        `condition` is the goal's parent, with its positive rows.
        """
        marked, event_time = np.zeros(len(batch), bool), np.full(len(batch), np.nan)
        if goal in self.events:
            rows, times, *_ = self.events[goal].of(batch).firsts()
            marked[rows], event_time[rows] = True, times
        elif name := self._label_columns.get(goal):
            marked = label_cells.marked(batch[name], condition)
        return marked, event_time

    def _conversion_times(self, batch: Batch, marked: Flags, time: Floats) -> tuple[Flags, Floats]:
        """Take the conversions' times from the log's column, and check them."""
        assert self.time is not None
        column = batch[self.conversion_time or ""]
        event_time = seconds(column, self.time.date_order)
        if CONVERSION not in self._label_columns and CONVERSION not in self.events:
            marked = ~np.isnan(event_time)
        column.refuse(marked & np.isnan(event_time), "is no time, though the row converted.")
        column.refuse(
            marked & (event_time < time - DAY),
            "is over a day before its impression. Give the conversion's time, not its delay.",
        )
        column.refuse(
            marked & (event_time > time + 3650 * DAY),
            "is over ten years after its impression. Empty the cell if nothing converted.",
        )
        return marked, event_time


def event_table(settings: Settings, goal: Goal) -> KeyedTable | None:
    """The table that a goal's labels come from (--clicks, --conversions), if there is one."""
    return getattr(settings, goal.plural) if goal in FUNNEL else None


def conversions_have(log: Log, settings: Settings, name: str | None) -> bool:
    """Whether a setting names a column of the conversion events, and not of the impressions.

    If both have the column, as with one called `time`, the events' is meant.
    """
    events = settings.conversions
    if not (name and events):
        return bool(name and settings.events)
    if events.table is None or not log.names.find(name):
        return True
    return bool(Log.open(events.table, settings, "the event table").names.find(name))

"""Reading, checking and counting each row's labels and weight."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.log import Log
from esmm.data.parsing.columns import Batch, Column
from esmm.data.parsing.numbers import try_numbers
from esmm.data.parsing.text import as_numpy
from esmm.data.parsing.times import DAY, last_time, seconds
from esmm.distributed import current_process_group
from esmm.errors import DataError, SettingsError
from esmm.goals import CLICK, CONVERSION, FUNNEL, Goal, delayed_goal
from esmm.impressions.events import Matches, match
from esmm.impressions.funnel import Funnel, Labels
from esmm.impressions.overrides import label_columns
from esmm.impressions.sampling import share_kept
from esmm.kinds import Role
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.settings import Settings
from esmm.settings.values import KeyedTable

LARGEST_WEIGHT = 1e15  # so that sums of weights stay finite in float32
# Delays matter once they leave this share of a log's conversions pending.
LEAST_PENDING = 0.005
SHORT_WINDOWS, LONG_WINDOWS = (1, 3), (7, 14, 30, 60, 90)  # days
COVERED = 0.95  # the share of conversions that a window should cover
# Events have stopped being recorded if none came for this long, and as long before had this many.
SHORTEST_SILENCE, LEAST_MISSED = DAY / 2, 20
_WORDS = {"yes": 1.0, "y": 1.0, "t": 1.0, "no": 0.0, "n": 0.0, "f": 0.0}
_ADVICE = "Use 0 and 1, true and false, or yes and no."
_NO_LABEL = f"is not a label. {_ADVICE}"
_REMEDIES = {
    "click label": "Name the click label with --click, or its events with --clicks. ",
    "conversion label": "Name it with --conversion, or its events with --conversions. ",
    "action label": "--action names it. ",
    "time of the conversion": "--converted-at names it. ",
    "row weight": "--weight names it. ",
}


class Labeller:
    """Reads the labels of one pass over `log`, from its own columns or from event tables."""

    def __init__(self, log: Log, settings: Settings, goals: Sequence[Goal] = FUNNEL) -> None:
        self.log, self.settings, self.goals = log, settings, tuple(goals)
        self.funnel = Funnel(self.goals)
        self.events: dict[str, Matches] = {}  # by the goal's name
        self.time: Role | None = None
        self.as_of = _as_of(settings)
        self._has_default_cutoff = not settings.as_of and "window" not in settings.model_fields_set
        self.end = self.as_of  # the time until which conversions were seen; `report` may set it

        wanted = label_columns(settings)  # the columns' names, by what they hold
        wanted |= {f"{goal.name} label": goal.name for goal in goals if goal not in FUNNEL}
        if _events_have_the_time(log, settings):
            del wanted["time of the conversion"]
        elif (
            settings.converted_at
            and settings.conversion == "conversion"
            and not log.names.find(settings.conversion)
        ):
            wanted.pop("conversion label", None)  # a row converted if it has a conversion time
        self.conversion_time = wanted.get("time of the conversion")  # a column of the log
        in_log = [log.require(name, _REMEDIES.get(what, "")) for what, name in wanted.items()]
        if len(set(in_log)) < len(in_log):
            raise SettingsError(f"The {', the '.join(wanted)} need a column each.")
        self.columns = list(wanted.values())
        # By the name of a goal or "action". Labels that come from elsewhere have no entry.
        self._label_columns = {
            label: column
            for label in (*(goal.name for goal in goals), "action")
            if (column := wanted.get(f"{label} label"))
        }

    def check_first_rows(self) -> None:
        """Find a wrong label column now, and not after a pass over a large log."""
        for batch in self.log.batches(self.columns):
            for name in self._label_columns.values():
                _binary(batch[name])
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
        self.as_of = self.end = _as_of(settings, time)
        for goal in self.goals:
            if source := event_table(settings, goal):
                if source.table is None:
                    raise SettingsError(
                        f"The model's {goal.plural} came from a table. Give {goal.plural}=."
                    )
                has_time = goal.delayed and not self.conversion_time
                event_time = settings.converted_at if has_time else None
                self.events[goal.name] = match(
                    self.log, time, source, settings, scratch, event_time
                )
        if usual_ctr and settings.unclicked_kept < 1 and not settings.weight:
            batches = self.log.batches(self.columns)
            clicks = sum(int(self._label(batch, CLICK.name)[0].sum()) for batch in batches)
            counts = self.log.rows or 0, clicks
            kept = share_kept(self.log.name, *counts, settings.unclicked_kept, usual_ctr)
            self.settings = settings.model_copy(update={"unclicked_kept": kept})

    def take_up_event_times(self) -> dict[str, str]:
        """Use the conversion table's own times as if --converted-at named them.

        Returns the settings that this changes, which the model must keep.
        """
        settings, events = self.settings, self.events.get(CONVERSION.name)
        if settings.converted_at or not (events and events.time_column and self.time):
            return {}
        is_known = ~np.isnan(events.delays)
        delays, shown = events.delays[is_known], (events.times - events.delays)[is_known]
        chosen = {"converted_at": events.time_column}
        if "window" not in settings.model_fields_set:
            is_prompt = not len(delays) or delays.mean() <= LEAST_PENDING * np.ptp(shown)
            if is_prompt and not settings.as_of:
                return {}
            chosen["window"] = f"{_window_for(delays / DAY)}d"
        self.settings = settings.model_copy(update=chosen)
        return chosen

    def read(self, batch: Batch) -> Labels:
        """Read one batch's labels, and count them in `funnel`."""
        funnel, time = self.funnel, np.full(len(batch), np.nan)
        if self.time is not None:
            time = seconds(batch[self.time.name], self.time.date_order)
        delay = np.full(len(batch), np.nan, np.float32)
        # Each is [goals, rows]. An event that happened is not a positive if it came too late.
        happened, positive = np.empty((2, len(self.goals), len(batch)), bool)
        for index, goal in enumerate(self.goals):
            parent = goal.parent
            condition = None if parent is None else (self.goals[parent], positive[parent])
            marked, event_time = self._label(batch, goal.name, condition)
            happened[index] = positive[index] = marked
            if goal.delayed and self.settings.converted_at:
                marked, event_time = self._timed(batch, goal, marked, event_time, time)
                # An event that has only a date is taken to be at noon.
                delay[:] = np.maximum(event_time + DAY / 2 * (event_time % DAY == 0) - time, 0)
                is_late = (delay > self.settings.window_seconds) | (event_time > self.as_of)
                funnel.late_conversions += int((marked & is_late).sum())
                happened[index], positive[index] = marked, marked & ~is_late
            if parent is not None:
                funnel.without_parent[index] += int((positive[index] & ~happened[parent]).sum())
                happened[index] &= happened[parent]
                positive[index] &= positive[parent]
        click = positive[self.goals.index(CLICK)]
        acted, _ = self._label(batch, "action", (CLICK, click))
        weight = self._weight(batch, click)
        funnel.add(
            labels := Labels(np.stack(list(positive), 1), weight, time, delay, acted & click)
        )
        funnel.actions_without_click += int((acted & ~click).sum())
        return labels

    def finish(self) -> None:
        """Add up all workers' counts, once every row has been read."""
        self.funnel = sum(current_process_group().gather(self.funnel), Funnel(self.goals))
        if not self.funnel.rows:
            raise DataError(f"{self.log.name} has a header and no rows.")

    def report(self, labels: Labels) -> None:
        """Tell the user of rows whose labels were changed, and set `end` if --as-of did not."""
        if self.settings.as_of and not self.settings.converted_at:
            raise SettingsError(
                "--as-of needs each conversion's time. Name it with --converted-at."
            )
        self.report_missing_parents()
        if self.settings.converted_at and (delayed := delayed_goal(self.goals)) is not None:
            self.end = self._end_of_events(labels, delayed)
            late, counted = self.funnel.late_conversions, self.funnel.positives[delayed]
            is_many = 0 < counted < COVERED * (counted + late) and self._has_default_cutoff
            (progress.warn if is_many else progress.notice)(
                f"{self.log.name}: {self.goals[delayed].plural} are as of "
                f"{np.datetime64(int(self.end), 's')}; {late:,} came after that or after the "
                f"window of {self.settings.window}, and count as none."
            )
        if (kept := self.settings.unclicked_kept) < 1:
            progress.notice(
                f"{self.log.name} is taken to hold {kept:g} of its unclicked rows. For a full log, "
                "give --unclicked-kept 1."
            )

    def _end_of_events(self, labels: Labels, goal: int) -> float:
        """Until when the delayed goal's events were recorded."""
        last, is_positive = last_time(labels.time), labels.positive[:, goal]
        shown = labels.time[is_positive]
        times = (shown + labels.delay[is_positive])[shown <= last].round()
        if not len(times := times[~np.isnan(times)]):
            return last if np.isinf(self.as_of) else self.as_of
        latest = float(times.max())
        if np.mean(times % DAY == DAY / 2) > 0.5:  # they are dates, so their last day is whole
            latest = (latest // DAY + 1) * DAY
        if np.isfinite(self.as_of):
            return max(self.as_of, latest) if latest % DAY == 0 else self.as_of
        silence = last - latest
        if silence < SHORTEST_SILENCE or np.count_nonzero(times > latest - silence) < LEAST_MISSED:
            return max(last, latest)
        progress.warn(
            f"{self.log.name}: the {self.goals[goal].plural} end {silence / DAY:.1f} days before "
            "the impressions do, so later ones are taken as not recorded yet. If they were "
            "recorded and none came, give the time of the labels with --as-of."
        )
        return latest

    def report_missing_parents(self) -> None:
        for goal, count in zip(self.goals, self.funnel.without_parent, strict=True):
            if count and goal.parent is not None:
                progress.warn(
                    f"{self.log.name}: {count:,} {goal.plural} have no "
                    f"{self.goals[goal.parent].name}. ESMM can't express them, so they count as "
                    "impressions with neither."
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
        self, batch: Batch, label: str, condition: tuple[Goal, NDArray[np.bool_]] | None = None
    ) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
        """The rows that are marked with `label`, and their events' times if a table gives them.

        `condition` is the label's parent goal, with its positive rows.
        """
        marked, event_time = np.zeros(len(batch), bool), np.full(len(batch), np.nan)
        if label in self.events:
            rows, times, *_ = self.events[label]
            in_batch = slice(*np.searchsorted(rows, [batch.start, batch.start + len(batch)]))
            rows = rows[in_batch] - batch.start
            marked[rows], event_time[rows] = True, times[in_batch]
        elif name := self._label_columns.get(label):
            values = _binary(batch[name])
            marked, is_empty = values == 1, np.isnan(values)
            if condition is None:
                batch[name].refuse(is_empty, _NO_LABEL)
            else:  # a left join leaves the label empty where its parent didn't happen
                parent, has_parent = condition
                state = "was clicked" if parent == CLICK else f"has a {parent.name}"
                batch[name].refuse(
                    is_empty & has_parent, f"is no label, and the row {state}. {_ADVICE}"
                )
        return marked, event_time

    def _timed(
        self,
        batch: Batch,
        goal: Goal,
        marked: NDArray[np.bool_],
        event_time: NDArray[np.float64],
        time: NDArray[np.float64],
    ) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
        """Take the delayed goal's times from the log's column, if it has one, and check them."""
        assert self.time is not None
        if name := self.conversion_time:
            column = batch[name]
            event_time = seconds(column, self.time.date_order)
            if goal.name not in self._label_columns and goal.name not in self.events:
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

    def _weight(self, batch: Batch, click: NDArray[np.bool_]) -> NDArray[np.float32]:
        weight = np.where(click, 1, 1 / self.settings.unclicked_kept)
        if self.settings.weight is not None:
            column = batch[self.settings.weight]
            values = try_numbers(column).values
            column.refuse(
                ~((values >= 0) & (values <= LARGEST_WEIGHT)),
                f"is not a weight. Give each row a number from 0 to {LARGEST_WEIGHT:g}.",
            )
            weight = weight * values
        return weight.astype(np.float32)


def event_table(settings: Settings, goal: Goal) -> KeyedTable | None:
    """The table that a goal's labels come from (--clicks, --conversions), if there is one."""
    return getattr(settings, goal.plural) if goal in FUNNEL else None


def _events_have_the_time(log: Log, settings: Settings) -> bool:
    """Whether --converted-at names a column of the conversion table, and not of the log.

    If both have the column, as with one called `time`, the conversion table's is meant.
    """
    name, events = settings.converted_at, settings.conversions
    if not (name and events):
        return False
    if events.table is None or not log.names.find(name):
        return True
    return bool(Log.open(events.table, settings, "the event table").names.find(name))


def _as_of(settings: Settings, time: Role | None = None) -> float:
    if settings.as_of is None:
        return np.inf
    column = Column("--as-of", pa.array([settings.as_of]), date_order=settings.date_order)
    with suppress(DataError):
        if np.isfinite(as_of := float(seconds(column, time.date_order if time else None)[0])):
            return as_of
    raise SettingsError(f"--as-of can't be {settings.as_of!r}. Write it as 2024-02-13 08:30:00.")


def _binary(column: Column) -> NDArray[np.float64]:
    """Parse a label column to 0 or 1, with NaN for an empty cell."""
    values, is_word, *_ = try_numbers(column)
    if is_word.any() and column.is_text:
        words = pc.ascii_lower(pc.utf8_trim_whitespace(column.values))
        meanings = pa.array(_WORDS.values()).take(pc.index_in(words, pa.array(_WORDS)))
        values = np.where(is_word, as_numpy(meanings), values)
    column.refuse((values != 0) & (values != 1) & (is_word | ~np.isnan(values)), _NO_LABEL)
    return values


def _window_for(days: NDArray[np.float64]) -> int:
    """The shortest of the usual windows that loses few of these delays."""
    longest, covering = np.quantile(days, [1, COVERED]) if len(days) else (np.inf, 0)
    fitting = [window for window in SHORT_WINDOWS if window >= 2 * longest]
    fitting += [window for window in LONG_WINDOWS if window >= covering]
    return min(fitting, default=LONG_WINDOWS[-1])

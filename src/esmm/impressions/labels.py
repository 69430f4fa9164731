"""Each row's click, conversion and weight, checked and counted."""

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
from esmm.impressions.events import Matches, match
from esmm.impressions.funnel import Funnel, Labels
from esmm.impressions.overrides import label_columns
from esmm.impressions.sampling import share_kept
from esmm.kinds.roles import Role
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.settings import Settings

LARGEST_WEIGHT = 1e15  # so that sums of weights stay finite in float32
# Delays matter once they leave this share of a log's conversions pending.
LEAST_PENDING = 0.005
SHORT_WINDOWS, LONG_WINDOWS, COVERED = (1, 3), (7, 14, 30, 60, 90), 0.95  # days; of the delays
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

    def __init__(self, log: Log, settings: Settings) -> None:
        self.log, self.settings, self.funnel = log, settings, Funnel()
        self.events: dict[str, Matches] = {}
        self.time: Role | None = None
        self.as_of = _as_of(settings)
        self._has_default_cutoff = not settings.as_of and "window" not in settings.model_fields_set
        self.end = self.as_of  # until when conversions were seen; see `report`

        wanted = label_columns(settings)
        if _events_have_the_time(log, settings):
            del wanted["time of the conversion"]
        elif (
            settings.converted_at
            and settings.conversion == "conversion"
            and not log.names.find(settings.conversion)
        ):
            wanted.pop("conversion label", None)  # the time stands in for it
        self.conversion_time = wanted.get("time of the conversion")  # a column of the log
        found = [log.require(name, _REMEDIES[what]) for what, name in wanted.items()]
        if len(set(found)) < len(found):
            raise SettingsError(f"The {', the '.join(wanted)} need a column each.")
        self.columns = list(wanted.values())

    def check_first_rows(self) -> None:
        """Find a wrong label column now, and not after a pass over a large log."""
        for batch in self.log.batches(self.columns):
            for name in self.columns:
                if name in (self.settings.click, self.settings.conversion, self.settings.action):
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
        """Match the event tables, now that the impressions' `time` is known.

        With a model's `usual_ctr`, a full log is told from a down-sampled one.
        """
        settings = self.settings
        if settings.converted_at and time is None:
            raise DataError("--converted-at needs the time of the impression. Name it with --time.")
        if time and (read_time or settings.converted_at):
            self.time = time
            self.columns.append(time.name)
        self.as_of = self.end = _as_of(settings, time)
        own_time = None if self.conversion_time else settings.converted_at
        for label, event_time in (("click", None), ("conversion", own_time)):
            if source := getattr(settings, f"{label}s"):
                if source.table is None:
                    raise SettingsError(f"The model's {label}s came from a table. Give {label}s=.")
                self.events[label] = match(self.log, time, source, settings, scratch, event_time)
        if usual_ctr and settings.unclicked_kept < 1 and not settings.weight:
            batches = self.log.batches(self.columns)
            clicks = sum(int(self._label(batch, "click")[0].sum()) for batch in batches)
            counts = self.log.rows or 0, clicks
            kept = share_kept(self.log.name, *counts, settings.unclicked_kept, usual_ctr)
            self.settings = settings.model_copy(update={"unclicked_kept": kept})

    def take_up_event_times(self) -> dict[str, str]:
        """Use the conversion table's own times as if --converted-at named them.

        Returns the settings that this changes, which the model must keep.
        """
        settings, events = self.settings, self.events.get("conversion")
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
        click, _ = self._label(batch, "click")
        converted, when = self._label(batch, "conversion", click)
        time = np.full(len(batch), np.nan)
        if self.time is not None:
            time = seconds(batch[self.time.name], self.time.date_order)
        delay = np.full(len(batch), np.nan, np.float32)
        funnel = self.funnel
        if self.settings.converted_at:
            converted, when = self._timed(batch, converted, when, time)
            delay[:] = np.maximum(when - time, 0)
            late = converted & ((delay > self.settings.window_seconds) | (when > self.as_of))
            funnel.late_conversions += int(late.sum())
            converted = converted & ~late
        acted, _ = self._label(batch, "action", click)
        weight = self._weight(batch, click)
        funnel.add(
            labels := Labels(
                np.stack([click, converted & click], 1), weight, time, delay, acted & click
            )
        )
        funnel.without_parent[1] += int((converted & ~click).sum())
        funnel.actions_without_click += int((acted & ~click).sum())
        return labels

    def finish(self) -> None:
        """Once every row has been read: add up all workers' counts."""
        self.funnel = sum(current_process_group().gather(self.funnel), Funnel(self.funnel.goals))
        if not self.funnel.rows:
            raise DataError(f"{self.log.name} has a header and no rows.")

    def report(self, labels: Labels) -> None:
        """Tell of odd rows. Without --as-of, `labels` say where the log ends."""
        if self.settings.as_of and not self.settings.converted_at:
            raise SettingsError(
                "--as-of needs each conversion's time. Name it with --converted-at."
            )
        if self.settings.converted_at and np.isinf(self.as_of):
            last, time = last_time(labels.time), labels.time[labels.conversion]
            seen = (time + labels.delay[labels.conversion])[time <= last].round()
            self.end = float(np.nanmax(seen, initial=last))
        if stray := self.funnel.conversions_without_click:
            progress.warn(
                f"{self.log.name}: {stray:,} conversions have no click. ESMM can't express them, "
                "so they count as impressions with neither."
            )
        if stray := self.funnel.actions_without_click:
            action = self.settings.action
            found = f"{self.log.name}: {stray:,} rows have the action {action!r} without a click"
            if stray > self.funnel.actions:
                raise DataError(
                    f"{found}, and {self.funnel.actions:,} with one. --action names a stage that "
                    "follows the click."
                )
            progress.warn(f"{found}. It follows the click, so they count as having neither.")
        if self.settings.converted_at:
            late, counted = self.funnel.late_conversions, self.funnel.conversions
            is_many = 0 < counted < COVERED * (counted + late) and self._has_default_cutoff
            (progress.warn if is_many else progress.notice)(
                f"{self.log.name}: conversions are as of {np.datetime64(int(self.end), 's')}; "
                f"{self.funnel.late_conversions:,} came after that or after the window of "
                f"{self.settings.window}, and count as none."
            )
        if (kept := self.settings.unclicked_kept) < 1:
            progress.notice(
                f"{self.log.name} is taken to hold {kept:g} of its unclicked rows. For a full log, "
                "give --unclicked-kept 1."
            )

    def _label(
        self, batch: Batch, label: str, click: NDArray[np.bool_] | None = None
    ) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
        """Which rows are positive and, from an event table, since when."""
        marked, when = np.zeros(len(batch), bool), np.full(len(batch), np.nan)
        if label in self.events:
            rows, times, *_ = self.events[label]
            own = slice(*np.searchsorted(rows, [batch.start, batch.start + len(batch)]))
            marked[rows[own] - batch.start], when[rows[own] - batch.start] = True, times[own]
        elif (name := getattr(self.settings, label)) in self.columns:
            values = _binary(batch[name])
            marked, is_empty = values == 1, np.isnan(values)
            if click is None:
                batch[name].refuse(is_empty, _NO_LABEL)
            else:  # a left join leaves a later stage empty where there was no click
                batch[name].refuse(
                    is_empty & click, f"is no label, and the row was clicked. {_ADVICE}"
                )
        return marked, when

    def _timed(
        self,
        batch: Batch,
        converted: NDArray[np.bool_],
        when: NDArray[np.float64],
        time: NDArray[np.float64],
    ) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
        assert self.time is not None
        if name := self.conversion_time:
            column = batch[name]
            when = seconds(column, self.time.date_order)
            if self.settings.conversion not in self.columns and not self.settings.conversions:
                converted = ~np.isnan(when)
            column.refuse(converted & np.isnan(when), "is no time, though the row converted.")
            column.refuse(
                converted & (when < time - DAY),
                "is over a day before its impression. Give the conversion's time, not its delay.",
            )
            column.refuse(
                converted & (when > time + 3650 * DAY),
                "is over ten years after its impression. Empty the cell if nothing converted.",
            )
        return converted, when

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


def _events_have_the_time(log: Log, settings: Settings) -> bool:
    """Where both tables have the column, as with one called `time`, it is the events'."""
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
    """0 or 1, and NaN for an empty cell."""
    values, is_word, *_ = try_numbers(column)
    if is_word.any() and column.is_text:
        words = pc.ascii_lower(pc.utf8_trim_whitespace(column.values))
        meanings = pa.array(_WORDS.values()).take(pc.index_in(words, pa.array(_WORDS)))
        values = np.where(is_word, as_numpy(meanings), values)
    column.refuse((values != 0) & (values != 1) & (is_word | ~np.isnan(values)), _NO_LABEL)
    return values


def _window_for(days: NDArray[np.float64]) -> int:
    """The shortest of the usual windows that loses few of these delays."""
    longest, most = np.quantile(days, [1, COVERED]) if len(days) else (np.inf, 0)
    fitting = [window for window in SHORT_WINDOWS if window >= 2 * longest]
    fitting += [window for window in LONG_WINDOWS if window >= most]
    return min(fitting, default=LONG_WINDOWS[-1])

"""Times other than the impression's, such as a sign-up. Each gives its age as a numeric input."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.parsing import times
from esmm.data.parsing.columns import Column
from esmm.data.parsing.numbers import try_numbers
from esmm.data.parsing.times import DAY, EARLIEST, seconds
from esmm.data.profiling.numbering import has_id_name, name_words
from esmm.data.profiling.profile import ColumnProfile
from esmm.data.profiling.stamps import YEAR_1995, YEAR_2050, follows_calendar, format_of
from esmm.kinds.base import Aspect, CheckSource, JsonValue, Kind, NumericKeys, Role, Times, Values
from esmm.kinds.graph import Graph, Value
from esmm.kinds.number import as_input
from esmm.settings import DateOrder

_TIME_WORDS = {"time", "timestamp", "ts", "date", "datetime", "dt", "day", "at", "epoch"}


class TimeKind(Kind):
    """The parsing and storage that all columns of times share."""

    is_time = True
    onnx_type = np.float64

    def configure(
        self, name: str, profile: ColumnProfile, date_order: DateOrder | None, *, requested: bool
    ) -> dict[str, Any]:
        numeric_format = None if profile.words else format_of(profile.sample)
        time_format = numeric_format or date_order or _date_order(profile)
        return {"date_order": time_format, "relative": time_format == "seconds"}

    def times(self, column: Column, role: Role) -> Times:
        parsed = seconds(column, role.date_order)
        if not role.relative and np.count_nonzero(early := (parsed > 0) & (parsed < EARLIEST)):
            is_number = np.isfinite(try_numbers(column).values)
            column.refuse(
                early & is_number, "is no date, in a column of dates. Write it as 2024-02-13."
            )
        return parsed

    def store(self, column: Column, role: Role) -> pa.Array:
        microseconds = pa.array(seconds(column, role.date_order) * 1e6, from_pandas=True)
        return microseconds.cast(pa.int64(), safe=False).cast(pa.timestamp("us"))

    def onnx_keys(self, texts: pa.Array, role: Role) -> NumericKeys:
        readings = times.readings(Column(role.name, texts), role.date_order).values()
        best = min(readings, key=lambda reading: reading.bad.sum()).seconds
        return NumericKeys(texts.filter(np.isfinite(best)), best[np.isfinite(best)])

    def export_test_column(self, values: NDArray[Any]) -> pa.Array:
        # The column is typed, because Python would read some numbers in another time format.
        return pa.array(values, from_pandas=True).cast(pa.int64()).cast(pa.timestamp("s"))


class Date(TimeKind):
    name = "date"
    has_numbers = True
    is_age = True

    def detect(self, name: str, profile: ColumnProfile) -> bool:
        return not profile.typed_list and looks_like_time(name, profile)

    def read(self, column: Column, role: Role, now: Times) -> Values:
        return Values({}, as_input((now - self.times(column, role)) / DAY))

    def describe(self, role: Role, id_counts: Mapping[Aspect, int], *, has_numbers: bool) -> str:
        return "time, as its age at the impression"

    def json_value(self, role: Role) -> JsonValue:
        return JsonValue(["string", "number"], "A time, in ISO 8601 or Unix seconds.", "2025-01-31")

    def onnx_numbers(self, graph: Graph, raw: Value, role: Role, now: Value | None) -> Value:
        return graph.Div(graph.Sub(now, raw), float(DAY))

    def export_test_input(self, role: Role, source: CheckSource) -> NDArray[Any]:
        return np.where(source.missing, np.nan, (source.now - DAY * source.numbers[:, 0]).round())


def looks_like_time(name: str, profile: ColumnProfile) -> bool:
    if profile.words:
        return max(profile.times.values(), default=0) >= profile.filled / 2
    if not profile.numbers or profile.low < times.SERIALS[0]:
        return False
    sample, words = profile.sample, name_words(name)
    if (time_format := format_of(sample)) == "seconds":
        return False
    dates = times.from_numbers(sample, time_format)
    if time_format:
        dates = dates[~np.isnan(dates)]  # a bad timestamp is refused later, with its line
    if not (YEAR_1995 < dates[0] <= dates[-1] < YEAR_2050):
        return False
    # Ten digits may as well be an id, so numbers need a time's name or a calendar's pattern.
    if not _TIME_WORDS.isdisjoint(words) or (time_format and "hour" in words):
        return time_format is not None or profile.high < 2 * profile.low
    in_order = profile.increasing
    return not has_id_name(name) and follows_calendar(sample, time_format, in_order=in_order)


def _date_order(profile: ColumnProfile) -> DateOrder | None:
    """Return the order of day, month and year, or None if every order reads the same."""
    if not profile.times:
        return None
    best = max(profile.times, key=profile.times.__getitem__)
    if profile.times[best] < profile.filled and best in profile.first_non_time:
        profile.first_non_time[best].fail(
            f"is not a time, though {profile.times[best]:,} of the column's {profile.filled:,} "
            "values are. Correct it or empty the cell; if these are labels, name the column "
            "with --categorical."
        )
    if min(profile.times.values()) < profile.times[best]:
        return best
    if profile.ambiguous_date is not None:
        profile.ambiguous_date.fail(times.AMBIGUOUS)
    return None

"""Times as Unix seconds, from typed columns, whole numbers or any common spelling.

A time with a zone is moved to UTC, and one without is taken as it stands.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from esmm.data.columns import Column
from esmm.data.numbers import try_numbers
from esmm.data.text import Distinct, as_numpy, cast_warily, matches, tidy, without
from esmm.settings import DateOrder

DAY = 86_400
EARLIEST = 1.6e8  # 1975. A smaller number counts from some other start than Unix time's.
AMBIGUOUS = (
    "could be day first or month first. Write it as 2024-02-13, or give --date-order dmy or mdy."
)
_SAMPLE = 500_000
_EMPTY, _NAIVE, _ZONED = pa.array([""]), pa.timestamp("us"), pa.timestamp("us", "UTC")
_MICROSECONDS = np.dtype("datetime64[us]")
_EPOCH, _SECOND = np.datetime64(0, "us"), np.timedelta64(1_000_000, "us")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?:{'|'.join(_MONTHS)})[a-z]*"
_PATTERN = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<first>\d{{4}}|\d\d?|{_MONTH})(?P<mark>[-/. 年]) ?(?P<second>\d\d?|{_MONTH})"
    r"(?:[-/. 月]|, ) ?(?P<third>\d{4}|\d\d?)日?"
    r"(?:(?:t|,? +)(?P<hours>\d\d?):(?P<minutes>\d\d)(?::(?P<seconds>\d\d(?:\.\d+)?))?"
    r"[ \x{202f}]?(?P<half>[ap]m)? ?(?:z|utc|gmt)?"
    r"(?:(?P<sign>[-+])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?)?$"
)

Seconds = NDArray[np.float64]


class Reading(NamedTuple):
    """A column's times under one order of day and month."""

    seconds: Seconds  # NaN where missing or bad
    bad: NDArray[np.bool_]


def seconds(column: Column, order: DateOrder | None) -> Seconds:
    """NaN where missing. `order` is the one seen in training; without any, the values settle it."""
    if (plain := _without_order(column)) is not None and not np.count_nonzero(plain.bad):
        return plain.seconds
    options = sorted(
        readings(column, column.date_order or order).values(), key=lambda reading: reading.bad.sum()
    )
    best, other = options[0], options[-1]
    column.refuse(best.bad, "is not a time. Write it as 2024-02-13 08:30:00, or empty the cell.")
    if not other.bad.any():
        column.refuse(differ(best, other), AMBIGUOUS)
    return best.seconds


def last_time(times: Seconds) -> float:
    """The end of a log, which a few stray dates beyond a gap don't move. -inf if there is none."""
    sample = times[:: len(times) // _SAMPLE + 1]
    if np.isnan(sample).all():
        return -np.inf
    start, nearly = np.nanquantile(sample, [0.01, 0.99], method="lower")
    pieces = (times[at : at + _SAMPLE] for at in range(0, len(times), _SAMPLE))
    tail = np.unique(np.concatenate([np.unique(own[own >= nearly]) for own in pieces]))
    gaps = np.diff(tail, append=np.inf) > max(3600, (nearly - start) / 10)
    return float(tail[gaps.argmax()])


def differ(one: Reading, other: Reading) -> NDArray[np.bool_]:
    return np.asarray(np.abs(one.seconds - other.seconds) > 0)


def is_time(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def any_written_as_time(text: pa.Array) -> bool:
    return bool(matches(pc.ascii_lower(pc.utf8_trim_whitespace(text)), _PATTERN).any())


def readings(column: Column, order: DateOrder | None) -> dict[DateOrder, Reading]:
    orders: list[DateOrder] = [order] if order else ["dmy", "mdy"]
    if (plain := _without_order(column)) is not None:
        return dict.fromkeys(orders, plain)
    text, of_row = Distinct.of(column.values)
    text = pc.ascii_lower(tidy(text, amounts=True))
    parts = pc.extract_regex(text, _PATTERN)
    filled = as_numpy(text.is_valid())
    found = {order: _from_parts(parts, order) for order in orders}
    if (is_number := matches(text, r"^\d{8,19}(\.\d+)?$")).any():  # as JSON may mix them
        unix = from_numbers(as_numpy(pc.if_else(is_number, text, None).cast(pa.float64())))
        found = {order: np.where(unix > EARLIEST, unix, own) for order, own in found.items()}
    return {
        order: Reading(times[of_row], (filled & np.isnan(times))[of_row])
        for order, times in found.items()
    }


def from_numbers(numbers: ArrayLike) -> Seconds:
    """Dates from 20240213 to 20240213083000, or Unix times in seconds down to nanoseconds."""
    values = np.asarray(numbers, np.float64)
    unit = np.select([values >= 1e17, values >= 1e14, values >= 1e11], [1e9, 1e6, 1e3], 1)
    times = np.where(np.isfinite(values), values / unit, np.nan)
    for length in (8, 10, 12, 14):
        is_date = (values >= 1.9 * 10 ** (length - 1)) & (values < 2.2 * 10 ** (length - 1))
        digits = values[is_date] * 10 ** (14 - length)
        month, day, hour, minute, second = (digits // 100**at % 100 for at in (4, 3, 2, 1, 0))
        dates = _midnight(digits // 100**5, month, day) + hour * 3600 + minute * 60 + second
        # Ten digits are Unix seconds too, from 2030 on.
        if length != 10 or (np.isfinite(dates) & (hour < 24)).all():
            times[is_date] = dates
    return times


def _without_order(column: Column) -> Reading | None:
    """Typed times, numbers and ISO 8601 text."""
    array, nothing_bad = column.values, np.zeros(len(column), bool)
    if is_time(array.type):
        return Reading(_from_typed(array), nothing_bad)
    if column.is_text and (times := _from_iso(array)) is not None:
        return Reading(times, nothing_bad)
    if not column.is_text or not any_written_as_time(array[:64]):
        values, bad, _ = try_numbers(column)
        if not column.is_text or bad.sum() <= np.isfinite(values).sum():
            times = from_numbers(values)
            return Reading(times, bad | (np.isnan(times) & ~np.isnan(values)))
    return None


def _from_iso(text: pa.Array) -> Seconds | None:
    text = without(text, _EMPTY)
    for kind in _NAIVE, _ZONED:
        with suppress(pa.ArrowInvalid):
            return _from_typed(cast_warily(text, kind))
    return None


def _from_typed(array: pa.Array) -> Seconds:
    return np.asarray((as_numpy(array).astype(_MICROSECONDS, copy=False) - _EPOCH) / _SECOND)


def _from_parts(parts: pa.StructArray, order: DateOrder) -> Seconds:
    names = (field.name for field in parts.type)
    text = {name: part.fill_null("") for name, part in zip(names, parts.flatten(), strict=True)}

    def number(name: str) -> NDArray[np.float64]:
        digits = pc.if_else(matches(text[name], r"^\d"), text[name], "0").cast(pa.float64())
        month = pc.index_in(pc.utf8_slice_codeunits(text[name], 0, 3), pa.array(_MONTHS))
        return np.asarray(as_numpy(digits) + as_numpy(month.fill_null(-1)) + 1)

    def has(name: str, pattern: str) -> NDArray[np.bool_]:
        return matches(text[name], pattern)

    first, second, third = number("first"), number("second"), number("third")
    dotted, short = has("mark", r"\."), ~has("first", r"\d{4}") & ~has("third", r"\d{4}")
    year_first = has("first", r"\d{4}") | (short & (order == "ymd"))
    # Dates with dots are day first wherever they are written.
    month_first = has("first", "[a-z]") | ((order == "mdy") & ~dotted & ~has("second", "[a-z]"))
    year = np.where(year_first, first, third)
    year = np.where(short, year + np.where(year < 69, 2000, 1900), year)
    month = np.where(month_first & ~year_first, first, second)
    day = np.select([year_first, month_first], [third, second], first)

    hours, minutes, past = number("hours"), number("minutes"), number("seconds")
    hours = np.where(has("half", "m"), hours % 12 + 12 * has("half", "p"), hours)
    zone = (number("zone_hours") * 60 + number("zone_minutes")) * np.where(has("sign", "-"), -1, 1)
    times = _midnight(year, month, day) + hours * 3600 + (minutes - zone) * 60 + past
    version = short & (
        ~has("third", r"\d\d") | (dotted & ~(has("first", r"\d\d") & has("second", r"\d\d")))
    )
    return np.where((hours > 24) | (minutes > 59) | (past >= 61) | version, np.nan, times)


def _midnight(year: NDArray[Any], month: NDArray[Any], day: NDArray[Any]) -> Seconds:
    """NaN where there is no such day."""
    months = ((year - 1970) * 12 + month - 1).astype(np.int64).astype("datetime64[M]")
    start, end = (edge.astype("datetime64[D]").astype(np.int64) for edge in (months, months + 1))
    real = (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start)
    return np.where(real, (start + day - 1) * DAY, np.nan)

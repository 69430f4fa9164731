"""Times as Unix seconds, parsed from typed columns, numbers or any common text format.

A time with a zone is converted to UTC, and one without a zone is taken to be in UTC.
"""

from contextlib import suppress
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from esmm.data.parsing.columns import Column
from esmm.data.parsing.numbers import try_numbers
from esmm.data.parsing.text import (
    Distinct,
    as_numpy,
    cast_failing_fast,
    matches,
    normalize_text,
    null_out,
)
from esmm.settings import DateOrder

Stamp = Literal["yyMMdd", "yyMMddHH", "yyMMddHHmm", "yyMMddHHmmss"]
# A time format records what the values alone may leave open: the order of day and month, a run of
# digits with a two-digit year, or numbers that count seconds from an arbitrary start.
TimeFormat = DateOrder | Stamp | Literal["seconds"]

ORDERS: dict[TimeFormat | None, DateOrder] = {order: order for order in get_args(DateOrder)}
STAMPS: tuple[Stamp, ...] = get_args(Stamp)
LONG_STAMPS = 8, 10, 12, 14  # the lengths of yyyyMMdd to yyyyMMddHHmmss
DAY = 86_400
# This is in 1975. A smaller number is not Unix time, and counts from another start.
EARLIEST = 1.6e8
SERIALS = 10_000, 73_051  # Excel's day numbers, from 1927 to 2099
_SERIAL_1970 = 25_569
AMBIGUOUS = (
    "could be day first or month first. Write it as 2024-02-13, or give --date-order dmy or mdy."
)
_SAMPLE_ROWS = 500_000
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
    """A column's times, as parsed with one order of day and month."""

    seconds: Seconds  # NaN where missing or bad
    bad: NDArray[np.bool_]


def seconds(column: Column, time_format: TimeFormat | None) -> Seconds:
    """Parse a column as Unix seconds, with NaN where missing. Bad or ambiguous times are errors.

    `time_format` is the format seen in training. If it is None, the values must determine it.
    """
    if (reading := _parse_unambiguous(column, time_format)) is not None and not np.count_nonzero(
        reading.bad
    ):
        return reading.seconds
    candidates = sorted(
        readings(column, time_format).values(), key=lambda reading: reading.bad.sum()
    )
    best, other = candidates[0], candidates[-1]
    column.refuse(best.bad, "is not a time. Write it as 2024-02-13 08:30:00, or empty the cell.")
    if not other.bad.any():
        column.refuse(differ(best, other), AMBIGUOUS)
    return best.seconds


def last_time(times: Seconds) -> float:
    """Return the end of a log, ignoring a few stray later dates, or -inf if it has no times."""
    sample = times[:: len(times) // _SAMPLE_ROWS + 1]
    if np.isnan(sample).all():
        return -np.inf
    # The further off they are, the more rows may be strays, as when one source has a wrong clock.
    sample = np.sort(sample[~np.isnan(sample)])
    for share, least_gap in (0.25, 30 * DAY), (0.05, 2 * DAY):
        start, most = (
            sample[len(sample) // 100],
            int((len(sample) - 1) * (1 - share)) + (len(sample) > 1),
        )
        is_far = np.diff(sample[most:], append=np.inf) > max(least_gap, sample[most] - start)
        sample = sample[: most + int(is_far.argmax()) + 1]
    start, near_end = np.quantile(sample, [0.01, 0.99], method="lower")
    chunks = (
        times[offset : offset + _SAMPLE_ROWS] for offset in range(0, len(times), _SAMPLE_ROWS)
    )
    tail = np.unique(np.concatenate([np.unique(chunk[chunk >= near_end]) for chunk in chunks]))
    precedes_jump = np.diff(tail, append=np.inf) > max(3600, (near_end - start) / 10)
    return float(tail[precedes_jump.argmax()])


def differ(one: Reading, other: Reading) -> NDArray[np.bool_]:
    """Flag the rows that two readings parse as different times."""
    return np.asarray(np.abs(one.seconds - other.seconds) > 0)


def is_time(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(dtype) or pa.types.is_date(dtype))


def any_written_as_time(text: pa.Array) -> bool:
    return bool(matches(pc.ascii_lower(pc.utf8_trim_whitespace(text)), _PATTERN).any())


def readings(column: Column, time_format: TimeFormat | None) -> dict[DateOrder, Reading]:
    """Parse a column once for each order of day and month that is still possible."""
    known_order = column.date_order or ORDERS.get(time_format)
    orders: list[DateOrder] = [known_order] if known_order else ["dmy", "mdy"]
    if (reading := _parse_unambiguous(column, time_format)) is not None:
        return dict.fromkeys(orders, reading)
    text, indices = Distinct.of(column.values)
    text = pc.ascii_lower(normalize_text(text, numeric=True))
    parts = pc.extract_regex(text, _PATTERN)
    is_present = as_numpy(text.is_valid())
    times_by_order = {order: _from_parts(parts, order) for order in orders}
    # JSON and Excel can mix numbers with text in one column.
    if (is_number := matches(text, r"^\d{5,19}(\.\d+)?$")).any():
        numbers = as_numpy(pc.if_else(is_number, text, None).cast(pa.float64()))
        unix_times = from_numbers(numbers, time_format)
        is_date = (unix_times > EARLIEST) | (np.abs(unix_times - numbers) > 0)
        times_by_order = {
            order: np.where(is_date, unix_times, times) for order, times in times_by_order.items()
        }
    return {
        order: Reading(times[indices], (is_present & np.isnan(times))[indices])
        for order, times in times_by_order.items()
    }


def from_numbers(numbers: ArrayLike, time_format: TimeFormat | None = None) -> Seconds:
    """Parse digits like 20240213083000, Unix times in any unit, or Excel's day numbers."""
    values = np.asarray(numbers, np.float64)
    unit = np.select([values >= 1e17, values >= 1e14, values >= 1e11], [1e9, 1e6, 1e3], 1)
    times = np.where(np.isfinite(values), values / unit, np.nan)
    for length in LONG_STAMPS:
        if np.count_nonzero(is_date := has_year(values, length)):
            dates, is_valid_clock = _from_digits(values[is_date] * 10 ** (14 - length))
            # From 2030 on, Unix seconds also look like ten-digit dates.
            if length != 10 or (np.isfinite(dates) & is_valid_clock).all():
                times[is_date] = dates
    if time_format != "seconds":
        is_serial = (values >= SERIALS[0]) & (values < SERIALS[1])
        # Round to the second, because no float holds a fraction such as 08:00 exactly.
        times[is_serial] = np.round((values[is_serial] - _SERIAL_1970) * DAY)
    if time_format in STAMPS:
        stamps = from_stamps(values, time_format)
        times[(times > 0) & (times < EARLIEST)] = np.nan
        times = np.where(np.isnan(stamps), times, stamps)
    return times


def has_year(values: NDArray[np.float64], length: int) -> NDArray[np.bool_]:
    """Flag the numbers that have `length` digits and begin with a year from 1900 to 2199."""
    return np.asarray((values >= 1.9 * 10 ** (length - 1)) & (values < 2.2 * 10 ** (length - 1)))


def from_stamps(values: NDArray[np.float64], stamp: Stamp) -> Seconds:
    """Parse digits with a two-digit year, which may have lost its zero. Bad ones become NaN."""
    fits = (values >= 10 ** (len(stamp) - 1) / 2) & (values < 10 ** len(stamp))
    fits &= values == np.floor(values)
    times, is_valid_clock = _from_digits(2e13 + np.where(fits, values, 0) * 10 ** (12 - len(stamp)))
    return np.where(fits & is_valid_clock, times, np.nan)


def _from_digits(digits: NDArray[np.float64]) -> tuple[Seconds, NDArray[np.bool_]]:
    """Parse yyyyMMddHHmmss, and also flag the rows whose time of day is valid."""
    month, day, hour, minute, second = (digits // 100**power % 100 for power in (4, 3, 2, 1, 0))
    times = _midnight(digits // 100**5, month, day) + hour * 3600 + minute * 60 + second
    return times, (hour < 24) & (minute < 60) & (second < 60)


def _parse_unambiguous(column: Column, time_format: TimeFormat | None) -> Reading | None:
    """Parse typed times, numbers or ISO 8601 text. Return None for any other text."""
    array, nothing_bad = column.values, np.zeros(len(column), bool)
    if is_time(array.type):
        return Reading(_from_typed(array), nothing_bad)
    if column.is_text and (times := _from_iso(array)) is not None:
        return Reading(times, nothing_bad)
    if not column.is_text or not any_written_as_time(array[:64]):
        values, bad, _ = try_numbers(column)
        if not column.is_text or (
            bad.sum() <= np.isfinite(values).sum()
            and not (bad.any() and any_written_as_time(array.filter(bad)[:64]))
        ):
            times = from_numbers(values, time_format)
            return Reading(times, bad | (np.isnan(times) & ~np.isnan(values)))
    return None


def _from_iso(text: pa.Array) -> Seconds | None:
    text = null_out(text, _EMPTY)
    for dtype in _NAIVE, _ZONED:
        with suppress(pa.ArrowInvalid):
            return _from_typed(cast_failing_fast(text, dtype))
    return None


def _from_typed(array: pa.Array) -> Seconds:
    return np.asarray((as_numpy(array).astype(_MICROSECONDS, copy=False) - _EPOCH) / _SECOND)


def _from_parts(parts: pa.StructArray, order: DateOrder) -> Seconds:
    """Compute times from the groups that `_PATTERN` captured. Invalid ones become NaN."""
    names = (field.name for field in parts.type)
    text = {name: part.fill_null("") for name, part in zip(names, parts.flatten(), strict=True)}

    def number(name: str) -> NDArray[np.float64]:
        digits = pc.if_else(matches(text[name], r"^\d"), text[name], "0").cast(pa.float64())
        month = pc.index_in(pc.utf8_slice_codeunits(text[name], 0, 3), pa.array(_MONTHS))
        return np.asarray(as_numpy(digits) + as_numpy(month.fill_null(-1)) + 1)

    def has(name: str, pattern: str) -> NDArray[np.bool_]:
        return matches(text[name], pattern)

    first, second, third = number("first"), number("second"), number("third")
    is_dotted, has_short_year = (
        has("mark", r"\."),
        ~has("first", r"\d{4}") & ~has("third", r"\d{4}"),
    )
    year_first = has("first", r"\d{4}") | (has_short_year & (order == "ymd"))
    # Dates with dots have the day first in every locale.
    month_first = has("first", "[a-z]") | ((order == "mdy") & ~is_dotted & ~has("second", "[a-z]"))
    year = np.where(year_first, first, third)
    year = np.where(has_short_year, year + np.where(year < 69, 2000, 1900), year)
    month = np.where(month_first & ~year_first, first, second)
    day = np.select([year_first, month_first], [third, second], first)

    hours, minutes, clock_seconds = number("hours"), number("minutes"), number("seconds")
    hours = np.where(has("half", "m"), hours % 12 + 12 * has("half", "p"), hours)
    zone_minutes = (number("zone_hours") * 60 + number("zone_minutes")) * np.where(
        has("sign", "-"), -1, 1
    )
    times = (
        _midnight(year, month, day) + hours * 3600 + (minutes - zone_minutes) * 60 + clock_seconds
    )
    looks_like_version = has_short_year & (
        ~has("third", r"\d\d") | (is_dotted & ~(has("first", r"\d\d") & has("second", r"\d\d")))
    )
    return np.where(
        (hours > 24) | (minutes > 59) | (clock_seconds >= 61) | looks_like_version, np.nan, times
    )


def _midnight(year: NDArray[Any], month: NDArray[Any], day: NDArray[Any]) -> Seconds:
    """Return the Unix time at which each day starts, or NaN where there is no such day."""
    months = ((year - 1970) * 12 + month - 1).astype(np.int64).astype("datetime64[M]")
    start, end = (edge.astype("datetime64[D]").astype(np.int64) for edge in (months, months + 1))
    is_valid = (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start)
    return np.where(is_valid, (start + day - 1) * DAY, np.nan)

"""Times as Unix seconds, from typed columns, whole numbers or any common spelling.

A time with a zone is moved to UTC, and one without is taken as it stands.
"""

from contextlib import suppress
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from esmm.data.parsing.columns import Column
from esmm.data.parsing.numbers import try_numbers
from esmm.data.parsing.text import Distinct, as_numpy, cast_warily, matches, tidy, without
from esmm.settings import DateOrder

Stamp = Literal["yyMMdd", "yyMMddHH", "yyMMddHHmm", "yyMMddHHmmss"]
# What a column's values can't always say for themselves: the order of day and month in text, that
# its digits have a two-digit year, or that its numbers count seconds from some start.
TimeFormat = DateOrder | Stamp | Literal["seconds"]

ORDERS: dict[TimeFormat | None, DateOrder] = {order: order for order in get_args(DateOrder)}
STAMPS: tuple[Stamp, ...] = get_args(Stamp)
LONG_STAMPS = 8, 10, 12, 14  # digits, with a year of four
DAY = 86_400
EARLIEST = 1.6e8  # 1975. A smaller number counts from some other start than Unix time's.
SERIALS = 10_000, 73_051  # Excel's counts of days, from 1927 to 2099
_SERIAL_1970 = 25_569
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


def seconds(column: Column, written: TimeFormat | None) -> Seconds:
    """NaN where missing. `written` is what training saw; without it, the values settle it."""
    if (plain := _without_order(column, written)) is not None and not np.count_nonzero(plain.bad):
        return plain.seconds
    options = sorted(readings(column, written).values(), key=lambda reading: reading.bad.sum())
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


def readings(column: Column, written: TimeFormat | None) -> dict[DateOrder, Reading]:
    known = column.date_order or ORDERS.get(written)
    orders: list[DateOrder] = [known] if known else ["dmy", "mdy"]
    if (plain := _without_order(column, written)) is not None:
        return dict.fromkeys(orders, plain)
    text, of_row = Distinct.of(column.values)
    text = pc.ascii_lower(tidy(text, amounts=True))
    parts = pc.extract_regex(text, _PATTERN)
    filled = as_numpy(text.is_valid())
    found = {order: _from_parts(parts, order) for order in orders}
    if (is_number := matches(text, r"^\d{5,19}(\.\d+)?$")).any():  # JSON and Excel may mix them
        numbers = as_numpy(pc.if_else(is_number, text, None).cast(pa.float64()))
        unix = from_numbers(numbers, written)
        is_date = (unix > EARLIEST) | (np.abs(unix - numbers) > 0)
        found = {order: np.where(is_date, unix, own) for order, own in found.items()}
    return {
        order: Reading(times[of_row], (filled & np.isnan(times))[of_row])
        for order, times in found.items()
    }


def from_numbers(numbers: ArrayLike, written: TimeFormat | None = None) -> Seconds:
    """Dates from 20240213 to 20240213083000, Unix seconds to nanoseconds, or Excel's serials."""
    values = np.asarray(numbers, np.float64)
    unit = np.select([values >= 1e17, values >= 1e14, values >= 1e11], [1e9, 1e6, 1e3], 1)
    times = np.where(np.isfinite(values), values / unit, np.nan)
    for length in LONG_STAMPS:
        if np.count_nonzero(is_date := has_year(values, length)):
            dates, on_clock = _from_digits(values[is_date] * 10 ** (14 - length))
            # Ten digits are Unix seconds too, from 2030 on.
            if length != 10 or (np.isfinite(dates) & on_clock).all():
                times[is_date] = dates
    if written != "seconds":
        is_serial = (values >= SERIALS[0]) & (values < SERIALS[1])
        # To the second, since 08:00 is a fraction that no float holds exactly.
        times[is_serial] = np.round((values[is_serial] - _SERIAL_1970) * DAY)
    if written in STAMPS:
        stamps = from_stamps(values, written)
        times[(times > 0) & (times < EARLIEST)] = np.nan
        times = np.where(np.isnan(stamps), times, stamps)
    return times


def has_year(values: NDArray[np.float64], length: int) -> NDArray[np.bool_]:
    """Which have so many digits, and begin with a year from 1900 to 2199."""
    return np.asarray((values >= 1.9 * 10 ** (length - 1)) & (values < 2.2 * 10 ** (length - 1)))


def from_stamps(values: NDArray[np.float64], stamp: Stamp) -> Seconds:
    """NaN where the digits are no time of this century. A year's leading zero may be lost."""
    fits = (values >= 10 ** (len(stamp) - 1) / 2) & (values < 10 ** len(stamp))
    fits &= values == np.floor(values)
    times, on_clock = _from_digits(2e13 + np.where(fits, values, 0) * 10 ** (12 - len(stamp)))
    return np.where(fits & on_clock, times, np.nan)


def _from_digits(digits: NDArray[np.float64]) -> tuple[Seconds, NDArray[np.bool_]]:
    """Of yyyyMMddHHmmss. Also whether a clock shows such a time of day."""
    month, day, hour, minute, second = (digits // 100**at % 100 for at in (4, 3, 2, 1, 0))
    times = _midnight(digits // 100**5, month, day) + hour * 3600 + minute * 60 + second
    return times, (hour < 24) & (minute < 60) & (second < 60)


def _without_order(column: Column, written: TimeFormat | None) -> Reading | None:
    """Typed times, numbers and ISO 8601 text."""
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
            times = from_numbers(values, written)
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

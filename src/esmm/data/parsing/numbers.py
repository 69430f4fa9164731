"""Numbers, parsed from numeric columns or from text with a decimal point or a decimal comma."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.columns import Column
from esmm.data.parsing.text import (
    Distinct,
    as_numpy,
    cast_failing_fast,
    characters,
    matches,
    normalize_text,
    null_out,
)

LARGEST_EXACT = 2**53  # From this size on, a float64 can't tell adjacent integers apart.
_COMMON_MISSING = pa.array(["", "NULL"])
_UNIT = r"^([-+]?)[$€£¥￥] ?|[ \x{a0}]?[$€£¥%]$"
_BOUND = r"^[<>] ?([\d.,]+[ \x{a0}]?%)$"
# The offset is in percentage points. The Google Ads API gives "< 10%" as 0.0999.
_BOUND_OFFSET = 0.01
# This is how pandas writes a timedelta to CSV and to JSON.
_DURATION = (
    r"^P?(?P<days>-?\d+)(?: days?,?|D)(?:[ T]\+?(?P<hours>\d+)[:H](?P<minutes>\d+)[:M]"
    r"(?P<seconds>\d+(?:\.\d+)?)S?)?$"
)
_SPACES = r" '\x{a0}\x{202f}"


class Numbers(NamedTuple):
    """A column's parsed numbers, and which of its cells could not be parsed."""

    values: NDArray[np.float64]  # NaN where missing or bad
    bad: NDArray[np.bool_]
    # Decimal commas were used, though the file gave no sign of them.
    unexpected_comma: bool = False


def numbers(column: Column, decimal_comma: bool = False) -> NDArray[np.float64]:
    """Parse a column as floats, with NaN where missing. Any other non-number is an error.

    `decimal_comma` is the notation seen in training. It decides how to read 1,125 and 1.250 where
    the file itself does not.
    """
    if isinstance(column.original, pa.FloatingPointArray | pa.IntegerArray):
        return as_numpy(column.original).astype(np.float64, copy=False)
    parsed = try_numbers(with_trained_notation(column, decimal_comma))
    column.refuse(parsed.bad, "is not a number. Correct it, or empty the cell.")
    return parsed.values


def with_trained_notation(column: Column, decimal_comma: bool) -> Column:
    """Apply training's decimal commas to a column, unless it shows that it doesn't use them."""
    has_commas = decimal_comma and column.is_text and matches(column.values, ",").any()
    if has_commas or (decimal_comma and column.decimal_comma is None):
        return replace(column, decimal_comma=True)
    return column


def try_numbers(column: Column) -> Numbers:
    """Parse a column as floats, and flag the cells that are not numbers instead of failing.

    Text may have thousands separators, a currency or percent sign, a bound ("< 10%") or a duration.
    """
    if not column.is_text:
        return _from_typed(column.values)
    if not column.decimal_comma:
        with suppress(pa.ArrowInvalid):
            values = as_numpy(
                cast_failing_fast(null_out(column.values, _COMMON_MISSING), pa.float64())
            )
            return Numbers(values, np.zeros(len(column), bool))
    distinct = Distinct.of(column.values)
    text = normalize_text(distinct.values, numeric=True)
    # PostgreSQL writes booleans as t and f.
    if not pc.is_in(text.drop_null(), pa.array(["t", "f"])).false_count:
        text = pc.if_else(pc.equal(text, "t"), "1", "0")
    divisors = np.where(matches(text, "%$"), 100, 1)
    all_bytes, bound_offsets = characters(text), np.zeros(len(text))
    if b"<" in all_bytes or b">" in all_bytes:
        bound_offsets = _BOUND_OFFSET * matches(text, _BOUND) * np.where(matches(text, "^<"), -1, 1)
        text = pc.replace_substring_regex(text, _BOUND, r"\1")
    text = pc.replace_substring_regex(text, _UNIT, r"\1")
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    values, bad, _ = _from_notation(text, bool(column.decimal_comma))
    unexpected_comma = False
    if column.unrelated:
        other_notation = _from_notation(text, not column.decimal_comma)
        only_points = bool(column.decimal_comma) & ~matches(text, ",") & ~other_notation.bad
        values, bad = (
            np.where(bad | only_points, other_notation.values, values),
            bad & other_notation.bad,
        )
    elif (
        bad.any()
        and (other_notation := _from_notation(text, not column.decimal_comma)).bad.sum() < bad.sum()
    ):
        values, bad, unexpected_comma = (
            other_notation.values,
            other_notation.bad,
            not column.decimal_comma,
        )
    values = (values + bound_offsets) / divisors
    if (b" day" in all_bytes or b"DT" in all_bytes) and (
        is_duration := matches(text, _DURATION)
    ).any():
        values, bad = np.where(is_duration, _duration_seconds(text), values), bad & ~is_duration
    return Numbers(values[distinct.of_row], bad[distinct.of_row], unexpected_comma)


def _duration_seconds(text: pa.Array) -> NDArray[np.float64]:
    parts = pc.extract_regex(text, _DURATION).flatten()
    counts = [as_numpy(null_out(part, _COMMON_MISSING).cast(pa.float64())) for part in parts]
    return np.asarray(np.nan_to_num(counts).T @ [86_400, 3600, 60, 1])


def any_written_as_duration(text: pa.Array) -> bool:
    return bool(matches(pc.utf8_trim_whitespace(text), _DURATION).any())


def _from_typed(array: pa.Array) -> Numbers:
    if pa.types.is_decimal(array.type):
        array = array.cast(pa.string())  # This rounds as the same digits in a text file would.
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        return Numbers(as_numpy(array).astype(np.float64, copy=False), np.zeros(len(array), bool))
    try:
        return Numbers(as_numpy(array.cast(pa.float64(), safe=False)), np.zeros(len(array), bool))
    except pa.ArrowNotImplementedError:
        return Numbers(np.full(len(array), np.nan), as_numpy(array.is_valid()))


def _from_notation(text: pa.Array, decimal_comma: bool) -> Numbers:
    point, thousands = (",", f"[.{_SPACES}]") if decimal_comma else (r"\.", f"[,{_SPACES}]")
    integer_part = rf"(\d+|[1-9]\d{{0,2}}({thousands}\d{{3}})+)"
    is_number = matches(
        text, rf"(?i)^[-+]?(({integer_part}({point}\d*)?|{point}\d+)(e[-+]?\d+)?|inf(inity)?)$"
    )
    ungrouped = pc.replace_substring_regex(pc.if_else(is_number, text, None), thousands, "")
    values = as_numpy(pc.replace_substring(ungrouped, ",", ".").cast(pa.float64()))
    return Numbers(values, ~is_number & as_numpy(text.is_valid()))


def is_zero_padded(column: Column) -> bool:
    """Whether any value has a leading zero, like 007, which suggests a code and not a quantity."""
    if not column.is_text:
        return False
    text = pc.utf8_ltrim_whitespace(column.values)
    return bool(matches(text.filter(pc.starts_with(text, "0")).unique(), r"^0\d").any())

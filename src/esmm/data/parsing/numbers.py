"""Numbers, from numeric columns or from text in either decimal notation."""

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
    cast_warily,
    characters,
    matches,
    tidy,
    without,
)

LARGEST_EXACT = 2**53  # from here on, a float can't tell neighbouring whole numbers apart
_USUAL_GAPS = pa.array(["", "NULL"])
_UNIT = r"^([-+]?)[$€£¥￥] ?|[ \x{a0}]?[$€£¥%]$"
_BOUND = r"^[<>] ?([\d.,]+[ \x{a0}]?%)$"
_PAST_BOUND = 0.01  # percentage points: Google Ads' API gives "< 10%" as 0.0999
_DURATION = (  # as pandas writes a timedelta to CSV and to JSON
    r"^P?(?P<days>-?\d+)(?: days?,?|D)(?:[ T]\+?(?P<hours>\d+)[:H](?P<minutes>\d+)[:M]"
    r"(?P<seconds>\d+(?:\.\d+)?)S?)?$"
)
_SPACES = r" '\x{a0}\x{202f}"


class Numbers(NamedTuple):
    values: NDArray[np.float64]  # NaN where missing or bad
    bad: NDArray[np.bool_]
    unexpected_comma: bool = False  # read with decimal commas, which the file gave no sign of


def numbers(column: Column, decimal_comma: bool = False) -> NDArray[np.float64]:
    """NaN where missing; anything else that is no number is an error.

    `decimal_comma` is what training saw. It settles 1,125 and 1.250 where the file doesn't.
    """
    if isinstance(column.original, pa.FloatingPointArray | pa.IntegerArray):
        return as_numpy(column.original).astype(np.float64, copy=False)
    parsed = try_numbers(in_notation(column, decimal_comma))
    column.refuse(parsed.bad, "is not a number. Correct it, or empty the cell.")
    return parsed.values


def in_notation(column: Column, decimal_comma: bool) -> Column:
    """With the decimal commas that training saw, unless the column shows that it has none."""
    has_commas = decimal_comma and column.is_text and matches(column.values, ",").any()
    if has_commas or (decimal_comma and column.decimal_comma is None):
        return replace(column, decimal_comma=True)
    return column


def try_numbers(column: Column) -> Numbers:
    if not column.is_text:
        return _from_typed(column.values)
    if not column.decimal_comma:
        with suppress(pa.ArrowInvalid):
            values = as_numpy(cast_warily(without(column.values, _USUAL_GAPS), pa.float64()))
            return Numbers(values, np.zeros(len(column), bool))
    distinct = Distinct.of(column.values)
    text = tidy(distinct.values, amounts=True)
    if not pc.is_in(text.drop_null(), pa.array(["t", "f"])).false_count:  # PostgreSQL's booleans
        text = pc.if_else(pc.equal(text, "t"), "1", "0")
    units = np.where(matches(text, "%$"), 100, 1)
    marks, past_bound = characters(text), np.zeros(len(text))
    if b"<" in marks or b">" in marks:
        past_bound = _PAST_BOUND * matches(text, _BOUND) * np.where(matches(text, "^<"), -1, 1)
        text = pc.replace_substring_regex(text, _BOUND, r"\1")
    text = pc.replace_substring_regex(text, _UNIT, r"\1")
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    values, bad, _ = _from_notation(text, bool(column.decimal_comma))
    unexpected_comma = False
    if column.unrelated:
        other = _from_notation(text, not column.decimal_comma)
        only_points = bool(column.decimal_comma) & ~matches(text, ",") & ~other.bad
        values, bad = np.where(bad | only_points, other.values, values), bad & other.bad
    elif (
        bad.any()
        and (other := _from_notation(text, not column.decimal_comma)).bad.sum() < bad.sum()
    ):
        values, bad, unexpected_comma = other.values, other.bad, not column.decimal_comma
    values = (values + past_bound) / units
    if (b" day" in marks or b"DT" in marks) and (is_duration := matches(text, _DURATION)).any():
        values, bad = np.where(is_duration, _duration_seconds(text), values), bad & ~is_duration
    return Numbers(values[distinct.of_row], bad[distinct.of_row], unexpected_comma)


def _duration_seconds(text: pa.Array) -> NDArray[np.float64]:
    parts = pc.extract_regex(text, _DURATION).flatten()
    counts = [as_numpy(without(part, _USUAL_GAPS).cast(pa.float64())) for part in parts]
    return np.asarray(np.nan_to_num(counts).T @ [86_400, 3600, 60, 1])


def any_written_as_duration(text: pa.Array) -> bool:
    return bool(matches(pc.utf8_trim_whitespace(text), _DURATION).any())


def _from_typed(array: pa.Array) -> Numbers:
    if pa.types.is_decimal(array.type):
        array = array.cast(pa.string())  # rounds as the same digits in a text file do
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        return Numbers(as_numpy(array).astype(np.float64, copy=False), np.zeros(len(array), bool))
    try:
        return Numbers(as_numpy(array.cast(pa.float64(), safe=False)), np.zeros(len(array), bool))
    except pa.ArrowNotImplementedError:
        return Numbers(np.full(len(array), np.nan), as_numpy(array.is_valid()))


def _from_notation(text: pa.Array, decimal_comma: bool) -> Numbers:
    point, thousands = (",", f"[.{_SPACES}]") if decimal_comma else (r"\.", f"[,{_SPACES}]")
    whole = rf"(\d+|[1-9]\d{{0,2}}({thousands}\d{{3}})+)"
    good = matches(text, rf"(?i)^[-+]?(({whole}({point}\d*)?|{point}\d+)(e[-+]?\d+)?|inf(inity)?)$")
    plain = pc.replace_substring_regex(pc.if_else(good, text, None), thousands, "")
    values = as_numpy(pc.replace_substring(plain, ",", ".").cast(pa.float64()))
    return Numbers(values, ~good & as_numpy(text.is_valid()))


def is_zero_padded(column: Column) -> bool:
    """Whether a value is written as a code is, like 007."""
    if not column.is_text:
        return False
    text = pc.utf8_ltrim_whitespace(column.values)
    return bool(matches(text.filter(pc.starts_with(text, "0")).unique(), r"^0\d").any())

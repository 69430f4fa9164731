"""An id has one spelling: 123, "123" and 123.0 are the same, and "007" is not "7"."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.columns import Column
from esmm.data.parsing.numbers import (
    LARGEST_EXACT,
    in_notation,
    is_zero_padded,
    numbers,
    try_numbers,
)
from esmm.data.parsing.text import NOTHING, Distinct, as_numpy, characters, matches, tidy
from esmm.data.parsing.times import readings

TEXT = pa.StringArray, pa.LargeStringArray
KEY_SEPARATOR = "\x1f"
SCIENTIFIC = r"^-?\d(\.\d+[eE][-+]?|[eE][-+])\d\d?$"  # but 12e45 may be hexadecimal
ISO_TIME = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6}0*)?)? ?(Z|UTC|[-+]\d\d(:?\d\d)?)?)?$"
SHORTENED = 1e11  # from here on, Excel writes only six digits of a number
_LARGEST_EXACT = {16: 2**11, 32: 2**24, 64: LARGEST_EXACT}  # by a float's bits


def ids(column: Column) -> Distinct:
    """Each row's id as text, "" where it is missing."""
    return spelled(raw_ids(column))


def raw_ids(column: Column) -> pa.Array:
    """The column's values, once it is certain that they can be ids."""
    if isinstance(column.original, TEXT):
        return column.original
    kind = column.values.type
    if pa.types.is_nested(kind):
        column.refuse(
            as_numpy(column.values.is_valid()),
            "is a list or a record, not one id. In training, use --list or --ignore.",
        )
        return pa.repeat("", len(column))
    if pa.types.is_floating(kind):
        column.refuse(
            has_lost_digits(column.values),
            "is an id that has lost digits as a float. Load the column as integers or text.",
        )
    return column.values


def has_lost_digits(ids: pa.Array) -> NDArray[np.bool_]:
    """Which floats, typed or as text such as 1.23457E+17, stand for several whole numbers."""
    if pa.types.is_floating(ids.type):
        sizes = np.abs(as_numpy(ids).astype(np.float64, copy=False))
        return np.asarray(np.isfinite(sizes) & (sizes >= _LARGEST_EXACT[ids.type.bit_width]))
    if not isinstance(ids, TEXT) or b"e" not in characters(ids).lower():
        return np.zeros(len(ids), bool)
    sizes = np.abs(as_numpy(_scientific(ids)))
    is_short = matches(ids, r"^-?\d(\.\d{1,5})?[eE]")
    return np.asarray(sizes >= np.where(is_short, SHORTENED, LARGEST_EXACT))


def whole_ids(column: Column, amounts: NDArray[np.float64]) -> pa.Array:
    """The raw ids of a column that is also read as `amounts`, so that "1,000" is 1000 in both."""
    if pa.types.is_integer(column.values.type) or is_zero_padded(column):
        return column.values
    floats = pa.array(amounts, from_pandas=True)
    if column.is_text and np.count_nonzero(is_long := np.abs(amounts) >= LARGEST_EXACT):
        return _partly_as_written(floats, column, is_long)
    return floats


def _partly_as_written(raw: pa.Array, column: Column, rows: NDArray[np.bool_]) -> pa.Array:
    return pc.if_else(rows, column.values, spelled(raw).expand())


def numbered_ids(column: Column, decimal_comma: bool) -> tuple[pa.Array, NDArray[np.float64]]:
    """The raw ids and the amounts of numbered ids. A word, such as "guest", has no amount."""
    if not column.is_text:
        return raw_ids(column), numbers(column)
    amounts, is_word, _ = try_numbers(in_notation(column, decimal_comma))
    raw = whole_ids(column, amounts)
    if np.count_nonzero(amounts >= SHORTENED):  # kept as written, for the warning that names them
        is_word = is_word | has_lost_digits(column.values)
    if np.count_nonzero(is_word):
        raw = _partly_as_written(raw, column, is_word)
    return raw, amounts


def spelled(raw: pa.Array) -> Distinct:
    """Spelling an id twice changes nothing."""
    values, of_row = Distinct.of(raw)
    values = _spell(values)
    return Distinct(values.fill_null(NOTHING) if values.null_count else values, of_row)


def keys(columns: Sequence[Column]) -> Distinct:
    """Each row's key over one or more columns, "" where any part of it is missing."""
    if len(columns) == 1:
        return ids(columns[0])
    parts = [ids(column).expand() for column in columns]
    parts = [pc.if_else(pc.equal(part, ""), None, part) for part in parts]
    return Distinct.of(pc.binary_join_element_wise(*parts, KEY_SEPARATOR).fill_null(""))


def by_part(keys: pa.Array, rewrite: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Rewrite each id in keys of one or more columns."""
    keys = keys.cast(pa.string())
    if KEY_SEPARATOR.encode() not in characters(keys):
        return rewrite(keys)
    parts = pc.split_pattern(keys, KEY_SEPARATOR)
    rewritten = pa.ListArray.from_arrays(parts.offsets, rewrite(parts.values), mask=keys.is_null())
    return pc.binary_join(rewritten, KEY_SEPARATOR)


def with_plain_times(keys: pa.Array) -> pa.Array:
    """With ISO 8601 text spelled as a typed time is."""

    def rewrite(text: pa.Array) -> pa.Array:
        iso = pc.if_else(matches(text, ISO_TIME), text, None)
        if iso.null_count == len(text):
            return text
        microseconds = np.round(readings(Column("", iso), "ymd")["ymd"].seconds * 1e6)
        typed = pa.array(microseconds, from_pandas=True).cast(pa.int64()).cast(pa.timestamp("us"))
        return pc.coalesce(_spell_times(typed), text)

    return by_part(keys, rewrite) if b":" in characters(keys) else keys


def with_plain_numbers(keys: pa.Array, *, trim: bool) -> pa.Array:
    """With 1.2345678E7 written out where no digit is lost and, under `trim`, 1.50 as 1.5."""

    def rewrite(text: pa.Array) -> pa.Array:
        exact = pc.if_else(has_lost_digits(text), None, _scientific(text))
        text = text if exact.null_count == len(text) else pc.coalesce(_spell(exact), text)
        return _trimmed(text) if trim else text

    return by_part(keys, rewrite)


def _scientific(text: pa.Array) -> pa.Array:
    """The numbers that are written with an exponent, and null for all else."""
    return pc.if_else(matches(text, SCIENTIFIC), text, None).cast(pa.float64())


def _trimmed(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, r"^(-?\d+)(?:\.0+|(\.\d*[1-9])0+)$", r"\1\2")


def _spell_times(times: pa.Array) -> pa.Array:
    """In UTC and as short as can be, so that the unit doesn't show and midnight is its date."""
    text = times.cast(pa.timestamp(times.type.unit)).cast(pa.string())
    return pc.replace_substring_regex(text, r"(?: 00:00:00(?:\.0+)?|\.0+|(\.\d*[1-9])0+)$", r"\1")


def _spell_decimals(decimals: pa.Array) -> pa.Array:
    text = decimals.cast(pa.string())
    if b"E" in characters(text):  # as Arrow writes 0 and tiny values
        written = [None if value is None else f"{value:f}" for value in decimals.to_pylist()]
        text = pa.array(written, pa.string())
    return _trimmed(text) if decimals.type.scale > 0 else text


def _spell(values: pa.Array) -> pa.Array:
    if pa.types.is_integer(values.type):
        return values.cast(pa.string())
    if isinstance(values, pa.TimestampArray):
        return _spell_times(values)
    if pa.types.is_decimal(values.type):
        return _spell_decimals(values)
    if pa.types.is_floating(values.type):
        amounts = as_numpy(values.cast(pa.float64()))
        whole = (amounts == np.floor(amounts)) & (np.abs(amounts) < LARGEST_EXACT)
        digits = pa.array(np.where(whole, amounts, 0).astype(np.int64)).cast(pa.string())
        return digits if whole.all() else pc.if_else(whole, digits, tidy(values.cast(pa.string())))
    text = tidy(values if values.type == pa.string() else values.cast(pa.string()))
    if b".0" in (written := characters(text)) or b",0" in written:
        text = pc.replace_substring_regex(text, r"^(-?\d+)[.,]0+$", r"\1")
    return text

"""The canonical spelling of ids: 123, "123" and 123.0 are one id, but "007" is not "7"."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.columns import Column
from esmm.data.parsing.numbers import (
    LARGEST_EXACT,
    is_zero_padded,
    numbers,
    try_numbers,
    with_trained_notation,
)
from esmm.data.parsing.text import (
    EMPTY_STRING,
    MISSING_VALUES,
    Distinct,
    as_numpy,
    characters,
    matches,
    normalize_text,
)
from esmm.data.parsing.times import readings

TEXT = pa.StringArray, pa.LargeStringArray
KEY_SEPARATOR = "\x1f"  # joins the components of a composite key
SCIENTIFIC = r"^-?\d(\.\d+[eE][-+]?|[eE][-+])\d\d?$"  # It excludes 12e45, which may be hex.
ISO_TIME = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6}0*)?)? ?(Z|UTC|[-+]\d\d(:?\d\d)?)?)?$"
SHORTENED = 1e11  # From this size on, Excel writes only six digits of a number.
_SPECIAL_WORDS = map(re.escape, filter(None, ("true", "false", *MISSING_VALUES)))
_MAY_NOT_BE_CANONICAL = re.compile("|".join([r"[^\w-]", *_SPECIAL_WORDS]).encode())
_LARGEST_EXACT = {16: 2**11, 32: 2**24, 64: LARGEST_EXACT}  # by the float's width in bits


def ids(column: Column) -> Distinct:
    """Return each row's canonical id as text, with "" where it is missing."""
    return canonical_ids(raw_ids(column))


def raw_ids(column: Column) -> pa.Array:
    """Return the column's values unchanged, after checking that they can be ids."""
    if isinstance(column.original, TEXT):
        return column.original
    dtype = column.values.type
    if pa.types.is_nested(dtype):
        column.refuse(
            as_numpy(column.values.is_valid()),
            "is a list or a record, not one id. In training, use --list or --ignore.",
        )
        return pa.repeat("", len(column))
    if pa.types.is_floating(dtype):
        column.refuse(
            has_lost_digits(column.values),
            "is an id that has lost digits as a float. Load the column as integers or text.",
        )
    return column.values


def has_lost_digits(ids: pa.Array) -> NDArray[np.bool_]:
    """Flag floats that could stand for several integers, whether typed or text like 1.23457E+17."""
    if pa.types.is_floating(ids.type):
        magnitudes = np.abs(as_numpy(ids).astype(np.float64, copy=False))
        return np.asarray(
            np.isfinite(magnitudes) & (magnitudes >= _LARGEST_EXACT[ids.type.bit_width])
        )
    if not isinstance(ids, TEXT) or b"e" not in characters(ids).lower():
        return np.zeros(len(ids), bool)
    magnitudes = np.abs(as_numpy(_parse_scientific(ids)))
    has_few_digits = matches(ids, r"^-?\d(\.\d{1,5})?[eE]")
    return np.asarray(magnitudes >= np.where(has_few_digits, SHORTENED, LARGEST_EXACT))


def integer_ids(column: Column, numeric_values: NDArray[np.float64]) -> pa.Array:
    """Return the raw ids of a column that is also numeric, so that "1,000" is 1000 in both uses."""
    if pa.types.is_integer(column.values.type) or is_zero_padded(column):
        return column.values
    floats = pa.array(numeric_values, from_pandas=True)
    if column.is_text and np.count_nonzero(is_long := np.abs(numeric_values) >= LARGEST_EXACT):
        return _keep_original_text(floats, column, is_long)
    return floats


def _keep_original_text(raw: pa.Array, column: Column, rows: NDArray[np.bool_]) -> pa.Array:
    """Spell `raw` canonically, except that `rows` keep the column's own text."""
    return pc.if_else(rows, column.values, canonical_ids(raw).expand())


def numbered_ids(column: Column, decimal_comma: bool) -> tuple[pa.Array, NDArray[np.float64]]:
    """Return the raw ids and the numeric values of ids that are assigned in sequence.

    A word among them, such as "guest", is a valid id whose numeric value is NaN.
    """
    if not column.is_text:
        return raw_ids(column), numbers(column)
    numeric_values, is_word, _ = try_numbers(with_trained_notation(column, decimal_comma))
    raw = integer_ids(column, numeric_values)
    # Ids that have lost digits keep their text, so that a warning can quote them.
    if np.count_nonzero(numeric_values >= SHORTENED):
        is_word = is_word | has_lost_digits(column.values)
    if np.count_nonzero(is_word):
        raw = _keep_original_text(raw, column, is_word)
    return raw, numeric_values


def canonical_ids(raw: pa.Array) -> Distinct:
    """Convert raw ids to their canonical text. Doing so twice changes nothing."""
    values, indices = Distinct.of(raw)
    values = _canonical_text(values)
    return Distinct(values.fill_null(EMPTY_STRING) if values.null_count else values, indices)


def is_surely_canonical(text: pa.Array) -> bool:
    """Check all the ids' bytes at once. If this is true, every id is already canonical."""
    return not text.null_count and not _MAY_NOT_BE_CANONICAL.search(characters(text).lower())


def keys(columns: Sequence[Column]) -> Distinct:
    """Return each row's key over one or more columns, with "" where any component is missing."""
    if len(columns) == 1:
        return ids(columns[0])
    parts = [ids(column).expand() for column in columns]
    parts = [pc.if_else(pc.equal(part, ""), None, part) for part in parts]
    return Distinct.of(pc.binary_join_element_wise(*parts, KEY_SEPARATOR).fill_null(""))


def map_components(keys: pa.Array, rewrite: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Apply `rewrite` to each component of keys that may be composite."""
    keys = keys.cast(pa.string())
    if KEY_SEPARATOR.encode() not in characters(keys):
        return rewrite(keys)
    parts = pc.split_pattern(keys, KEY_SEPARATOR)
    rewritten = pa.ListArray.from_arrays(parts.offsets, rewrite(parts.values), mask=keys.is_null())
    return pc.binary_join(rewritten, KEY_SEPARATOR)


def with_canonical_times(keys: pa.Array) -> pa.Array:
    """Rewrite ISO 8601 text in the canonical spelling of a typed timestamp."""

    def rewrite(text: pa.Array) -> pa.Array:
        iso = pc.if_else(matches(text, ISO_TIME), text, None)
        if iso.null_count == len(text):
            return text
        microseconds = np.round(readings(Column("", iso), "ymd")["ymd"].seconds * 1e6)
        typed = pa.array(microseconds, from_pandas=True).cast(pa.int64()).cast(pa.timestamp("us"))
        return pc.coalesce(_canonical_times(typed), text)

    return map_components(keys, rewrite) if b":" in characters(keys) else keys


def with_canonical_numbers(keys: pa.Array, *, trim: bool) -> pa.Array:
    """Write out 1.2345678E7 where it has lost no digit. `trim` also turns 1.50 into 1.5."""

    def rewrite(text: pa.Array) -> pa.Array:
        exact = pc.if_else(has_lost_digits(text), None, _parse_scientific(text))
        text = text if exact.null_count == len(text) else pc.coalesce(_canonical_text(exact), text)
        return _trim_trailing_zeros(text) if trim else text

    return map_components(keys, rewrite)


def _parse_scientific(text: pa.Array) -> pa.Array:
    """Parse the numbers that are written with an exponent. All other values become null."""
    return pc.if_else(matches(text, SCIENTIFIC), text, None).cast(pa.float64())


def _trim_trailing_zeros(text: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(text, r"^(-?\d+)(?:\.0+|(\.\d*[1-9])0+)$", r"\1\2")


def _canonical_times(times: pa.Array) -> pa.Array:
    """Write times in UTC without trailing zeros, so that their unit doesn't affect the text."""
    text = times.cast(pa.timestamp(times.type.unit)).cast(pa.string())
    return pc.replace_substring_regex(text, r"(?: 00:00:00(?:\.0+)?|\.0+|(\.\d*[1-9])0+)$", r"\1")


def _canonical_decimals(decimals: pa.Array) -> pa.Array:
    text = decimals.cast(pa.string())
    if b"E" in characters(text):  # Arrow writes 0 and tiny values with an exponent.
        written = [None if value is None else f"{value:f}" for value in decimals.to_pylist()]
        text = pa.array(written, pa.string())
    return _trim_trailing_zeros(text) if decimals.type.scale > 0 else text


def _canonical_text(values: pa.Array) -> pa.Array:
    if pa.types.is_integer(values.type):
        return values.cast(pa.string())
    if isinstance(values, pa.TimestampArray):
        return _canonical_times(values)
    if pa.types.is_decimal(values.type):
        return _canonical_decimals(values)
    if pa.types.is_floating(values.type):
        numeric_values = as_numpy(values.cast(pa.float64()))
        is_whole = (numeric_values == np.floor(numeric_values)) & (
            np.abs(numeric_values) < LARGEST_EXACT
        )
        digits = pa.array(np.where(is_whole, numeric_values, 0).astype(np.int64)).cast(pa.string())
        return (
            digits
            if is_whole.all()
            else pc.if_else(is_whole, digits, normalize_text(values.cast(pa.string())))
        )
    text = normalize_text(values if values.type == pa.string() else values.cast(pa.string()))
    if b".0" in (all_bytes := characters(text)) or b",0" in all_bytes:
        text = pc.replace_substring_regex(text, r"^(-?\d+)[.,]0+$", r"\1")
    return text

"""An id has one spelling: 123, "123" and 123.0 are the same, and "007" is not "7"."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.columns import Column
from esmm.data.numbers import LARGEST_EXACT, in_notation, is_zero_padded, numbers, try_numbers
from esmm.data.text import NOTHING, Distinct, as_numpy, characters, tidy

TEXT = pa.StringArray, pa.LargeStringArray
KEY_SEPARATOR = "\x1f"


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
        amounts = as_numpy(column.values.cast(pa.float64()))
        column.refuse(
            np.isfinite(amounts) & (np.abs(amounts) >= LARGEST_EXACT),
            "is an id that has lost digits as a float. Load the column as integers or text.",
        )
    return column.values


def whole_ids(column: Column, amounts: NDArray[np.float64]) -> pa.Array:
    """The raw ids of a column that is also read as `amounts`, so that "1,000" is 1000 in both."""
    if pa.types.is_integer(column.values.type) or is_zero_padded(column):
        return column.values
    return pa.array(amounts, from_pandas=True)


def numbered_ids(column: Column, decimal_comma: bool) -> tuple[pa.Array, NDArray[np.float64]]:
    """The raw ids and the amounts of numbered ids. A word, such as "guest", has no amount."""
    if not column.is_text:
        return raw_ids(column), numbers(column)
    amounts, is_word, _ = try_numbers(in_notation(column, decimal_comma))
    raw = whole_ids(column, amounts)
    if np.count_nonzero(is_word):
        raw = pc.if_else(is_word, column.values, spelled(raw).expand())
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


def _spell(values: pa.Array) -> pa.Array:
    if pa.types.is_integer(values.type):
        return values.cast(pa.string())
    if pa.types.is_floating(values.type):
        amounts = as_numpy(values.cast(pa.float64()))
        whole = (amounts == np.floor(amounts)) & (np.abs(amounts) < LARGEST_EXACT)
        digits = pa.array(np.where(whole, amounts, 0).astype(np.int64)).cast(pa.string())
        return digits if whole.all() else pc.if_else(whole, digits, tidy(values.cast(pa.string())))
    text = tidy(values if values.type == pa.string() else values.cast(pa.string()))
    if any(mark in characters(text) for mark in (b".0", b",0")):
        text = pc.replace_substring_regex(text, r"^(-?\d+)[.,]0+$", r"\1")
    return text

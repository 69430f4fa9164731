"""An id has one spelling: 123, "123" and 123.0 are the same, and "007" is not "7"."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.columns import Column
from esmm.data.numbers import LARGEST_EXACT, is_zero_padded
from esmm.data.text import Distinct, as_numpy, tidy


def ids(column: Column) -> Distinct:
    """Each row's id as text, "" where it is missing."""
    kind = column.values.type
    if pa.types.is_nested(kind):
        column.refuse(
            as_numpy(column.values.is_valid()),
            "is a list or a record, not one id. Use --list or --ignore.",
        )
        return Distinct.of(pa.repeat("", len(column)))
    if pa.types.is_floating(kind):
        amounts = as_numpy(column.values.cast(pa.float64()))
        column.refuse(
            np.isfinite(amounts) & (np.abs(amounts) >= LARGEST_EXACT),
            "is an id that has lost digits as a float. Load the column as integers or text.",
        )
    distinct = Distinct.of(column.values)
    return distinct._replace(values=_spell(distinct.values).fill_null(""))


def whole_ids(column: Column, amounts: NDArray[np.float64]) -> Distinct:
    """The ids of a column that is also read as `amounts`, so that "1,000" is 1000 in both."""
    if pa.types.is_integer(column.values.type) or is_zero_padded(column):
        return ids(column)
    return ids_of_numbers(amounts)


def ids_of_numbers(amounts: NDArray[np.float64]) -> Distinct:
    distinct = Distinct.of(pa.array(amounts, from_pandas=True))
    return distinct._replace(values=_spell(distinct.values).fill_null(""))


def keys(columns: Sequence[Column]) -> Distinct:
    """Each row's key over one or more columns, "" where any part of it is missing."""
    if len(columns) == 1:
        return ids(columns[0])
    parts = [ids(column).expand() for column in columns]
    parts = [pc.if_else(pc.equal(part, ""), None, part) for part in parts]
    return Distinct.of(pc.binary_join_element_wise(*parts, "\x1f").fill_null(""))


def positions(wanted: pa.Array, ordered: pa.Array) -> NDArray[np.int64]:
    """Where each of `wanted` stands in the sorted strings `ordered`, or -1."""
    if not len(ordered):
        return np.full(len(wanted), -1)
    wanted = wanted.cast(ordered.type)
    at = np.minimum(as_numpy(pc.search_sorted(ordered, wanted)).astype(np.int64), len(ordered) - 1)
    return np.where(as_numpy(pc.equal(ordered.take(at), wanted)), at, -1)


def _spell(values: pa.Array) -> pa.Array:
    if pa.types.is_integer(values.type):
        return values.cast(pa.string())
    if pa.types.is_floating(values.type):
        amounts = as_numpy(values.cast(pa.float64()))
        whole = (amounts == np.floor(amounts)) & (np.abs(amounts) < LARGEST_EXACT)
        digits = pa.array(np.where(whole, amounts, 0).astype(np.int64)).cast(pa.string())
        return digits if whole.all() else pc.if_else(whole, digits, tidy(values.cast(pa.string())))
    text = tidy(values.cast(pa.string()))
    if pc.ends_with(text, "0").true_count and any(
        pc.match_substring(text, ending).true_count for ending in (".0", ",0")
    ):
        text = pc.replace_substring_regex(text, r"^(-?\d+)[.,]0+$", r"\1")
    return text

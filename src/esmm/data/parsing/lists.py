"""Weighted lists of ids, parsed from list columns or from text such as `a|b` and `a:3,b:1`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.columns import Column
from esmm.data.parsing.ids import ids
from esmm.data.parsing.numbers import try_numbers
from esmm.data.parsing.text import Distinct, as_numpy, characters, matches, normalize_text
from esmm.data.parsing.types import as_weighted_lists

LONGEST_LIST = 100_000
BRACKETED = r"(?s)^(\[.*\]|\{.*\})$"  # This is how JSON, Python, NumPy and PostgreSQL print a list.
WEIGHT = r":\s*(?P<weight>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*$"
# JSON-style escapes let an id in a list's text contain characters that would otherwise split it.
ESCAPES = {ord(character): f"\\u{ord(character):04x}" for character in ",|'\""}


class Lists(NamedTuple):
    """A ragged array of ids, with a weight for each."""

    lengths: NDArray[np.int64]  # [rows]
    items: Distinct  # the ids of all the lists, concatenated
    weights: NDArray[np.float32]

    def to_arrow(self) -> pa.Array:
        entries = pa.StructArray.from_arrays([self.items.expand(), self.weights], ["id", "weight"])
        return pa.LargeListArray.from_arrays(np.append(0, self.lengths.cumsum()), entries)


def lists(column: Column, *, commas: bool, weighted: bool, separator: str = "") -> Lists:
    """Parse a column as lists of ids. A missing list is an empty one.

    `|` always separates ids. So does `separator`, and so does a comma if `commas` is set.
    `weighted` says that an id's text may end in a weight, such as `:3`.
    """
    nested = split(column, commas=commas, separator=separator)
    lengths = as_numpy(pc.list_value_length(nested).fill_null(0)).astype(np.int64)
    column.refuse(lengths > LONGEST_LIST, f"has over {LONGEST_LIST:,} ids, the limit for a list.")
    entries = nested.flatten()

    def row_of(entry: int) -> int:
        return int(np.searchsorted(lengths.cumsum(), entry, side="right"))

    flat = Column(column.name, entries, lambda entry: column.place(row_of(entry)))
    if pa.types.is_struct(entries.type):
        items, weights = _from_records(flat)
    elif weighted and flat.is_text:
        items, weights = _from_weighted_text(flat)
    else:
        items, weights = ids(flat), np.ones(len(entries), np.float32)
    flat.refuse(~np.isfinite(weights), "has a weight that is not a finite number.")

    is_blank = as_numpy(pc.equal(items.values, ""))
    if is_blank.any():
        kept = ~is_blank[items.of_row]
        lengths = np.diff(np.append(0, kept.cumsum())[np.append(0, lengths.cumsum())])
        items, weights = items._replace(of_row=items.of_row[kept]), weights[kept]
    return Lists(lengths, items, weights)


def is_list(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_large_list(dtype))  # `Column.values` has no other list type.


def split(column: Column, *, commas: bool, separator: str = "") -> pa.Array:
    """Return the column as an Arrow list array, splitting its text if it is not one already."""
    if is_list(column.values.type):
        return column.values
    # Polars makes structs of dicts with varying keys.
    if isinstance(column.values, pa.StructArray):
        return as_weighted_lists(column.values)
    text = normalize_text(column.values if column.is_text else ids(column).expand())
    if commas:
        text = pc.replace_substring(text, ",", "|")
    if pc.starts_with(text, "[").true_count or pc.starts_with(text, "{").true_count:
        unbracketed = pc.replace_substring_regex(text, r"""^[\[{]\s*['"]?|['"]?\s*[\]}]$""", "")
        unbracketed = pc.replace_substring_regex(
            unbracketed, r"""['"]?\s*[,|]\s*['"]?|['"]\s+['"]""", "|"
        )
        is_space_separated = matches(text, r"^\[[-\d\s.]*\]$")
        unbracketed = pc.if_else(
            is_space_separated, pc.replace_substring_regex(unbracketed, r"\s+", "|"), unbracketed
        )
        text = pc.if_else(matches(text, BRACKETED), unbracketed, text)
    if separator:
        text = pc.replace_substring(text, separator, "|")
    nested = pc.split_pattern(text, "|")
    if b"\\u00" not in characters(text):
        return nested
    items = nested.values
    for character, escape in ESCAPES.items():
        items = pc.replace_substring(items, escape, chr(character))
    return pa.ListArray.from_arrays(nested.offsets, items)


def _from_records(entries: Column) -> tuple[Distinct, NDArray[np.float32]]:
    parts = [replace(entries, original=part) for part in entries.values.flatten()]
    if len(parts) != 2:
        entries.refuse(
            np.ones(len(entries), bool),
            "is not a pair of an id and a weight. Leave the column out with --ignore.",
        )
        return ids(entries), np.empty(0, np.float32)
    return ids(parts[0]), _as_weights(try_numbers(parts[1]).values)


def _from_weighted_text(entries: Column) -> tuple[Distinct, NDArray[np.float32]]:
    text, indices = Distinct.of(entries.values)
    [weight_text] = pc.extract_regex(text, WEIGHT).flatten()
    weights = _as_weights(as_numpy(weight_text.fill_null("1").cast(pa.float64())))
    items = ids(replace(entries, original=pc.replace_substring_regex(text, WEIGHT, "")))
    return items._replace(of_row=items.of_row[indices]), weights[indices]


def _as_weights(values: NDArray[np.float64]) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):  # An infinite weight is refused later, with its row.
        return values.astype(np.float32)

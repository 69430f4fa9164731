"""Vectors, such as embeddings: lists of numbers that have one length. Each entry is a column."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.columns import Column
from esmm.data.parsing.lists import is_list
from esmm.data.parsing.numbers import try_numbers
from esmm.data.parsing.text import as_numpy, matches, tidy

MOSTLY = 0.9  # the share of lists that have the usual length, so that a faulty one is named
_OPENING = r"^\s*[\[{]"


class Vectors(NamedTuple):
    lengths: NDArray[np.int64]  # [rows]; 0 where the vector is missing
    entries: NDArray[np.float64]  # of all the vectors, end to end
    bad: NDArray[np.bool_]  # [rows], where the cell is no list of numbers

    @classmethod
    def of(cls, column: Column) -> "Vectors":
        lists = _split(column.values) if column.is_text else column.values
        if not is_list(lists.type):
            is_set = ~as_numpy(lists.is_null(nan_is_null=True))
            return cls(np.zeros(len(lists), np.int64), np.empty(0), is_set)
        lengths = as_numpy(pc.list_value_length(lists).fill_null(0)).astype(np.int64)
        numbers = try_numbers(Column(column.name, lists.flatten()))
        bad = np.zeros(len(lists), bool)
        bad[lengths.cumsum().searchsorted(np.flatnonzero(numbers.bad), "right")] = True
        return cls(lengths, numbers.values, bad)


def vector_entries(column: Column, length: int) -> NDArray[np.float64]:
    """[length, rows], with NaN for a missing vector."""
    lengths, entries, bad = Vectors.of(column)
    remedy = "Give null for a missing one. If these are ids, train with --list for the column."
    column.refuse(bad, f"is not a vector of {length:,} numbers. {remedy}")
    if (wrong := (lengths != length) & (lengths > 0)).any():
        column.refuse(
            wrong,
            f"has length {lengths[wrong][0]:,}, where vectors have {length:,} numbers. {remedy}",
        )
    matrix = np.full((length, len(column)), np.nan)
    matrix[:, lengths > 0] = entries.reshape(-1, length).T
    return matrix


def may_be_vectors(array: pa.Array) -> bool:
    """A quick look at a few values that `plain` has narrowed."""
    if is_list(array.type):
        return not pa.types.is_nested(array.type.value_type)
    if not isinstance(array, pa.StringArray):
        return False
    return bool(matches(array, r"^\s*([\[{]\s*[-+.\d]|[-+]?\d*\.\d\S*?[|,\s]+[-+.\d])").any())


def usual_length(column: Column, *, whole_numbers: bool) -> int | None:
    """The length of these vectors; 0 if they are none, and None if the rows don't tell.

    Lists of whole numbers are ids, unless `whole_numbers` says that they are vectors.
    """
    lengths, entries, bad = Vectors.of(column)
    is_set = (lengths > 0) | bad
    if not (bad.any() or np.nan_to_num(entries).any()):  # zeros stand in for a missing vector
        return None
    length = int(np.bincount(lengths[is_set]).argmax())
    is_usual = (lengths == length) & ~bad
    if not length or is_usual.sum() < MOSTLY * is_set.sum():
        return 0
    usual = entries[is_usual.repeat(lengths)].reshape(-1, length)
    has_fractions = (np.floor(usual) < usual).any(axis=0)
    if column.is_text and not matches(column.values, _OPENING).any():
        # Without brackets, 1.234,56 is one number.
        return length * (length > 1 and bool(has_fractions.sum() >= 2))
    is_typed_text = not column.is_text and pa.types.is_string(column.values.type.value_type)
    return length * bool(whole_numbers or (has_fractions.any() and not is_typed_text))


def _split(text: pa.Array) -> pa.Array:
    """As JSON, Python, NumPy and PostgreSQL print a vector, or as 0.1|0.2."""
    text = tidy(pc.ascii_trim(text, "[]{} \t\r\n"), amounts=True)
    text = pc.replace_substring(pc.replace_substring(text, ", ", "|"), ",", "|")
    if pc.match_substring(text, " ").true_count:
        text = pc.replace_substring_regex(text, r"\s*\|\s*|\s+", "|")
    return pc.split_pattern(text, "|").cast(pa.large_list(pa.string()))

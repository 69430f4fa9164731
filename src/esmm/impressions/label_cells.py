"""Parsing the cells of label columns: 0 or 1, a count, or a weight."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.columns import Column
from esmm.data.parsing.numbers import numbers, try_numbers
from esmm.data.parsing.text import as_numpy
from esmm.goals import CLICK, Goal

LARGEST = 1e15  # so that sums stay finite in float32
_WORDS = {"yes": 1.0, "y": 1.0, "t": 1.0, "no": 0.0, "n": 0.0, "f": 0.0}
_ADVICE = "Use 0 and 1, true and false, or yes and no."
_NO_LABEL = f"is not a label. {_ADVICE}"

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


def binary(column: Column) -> Floats:
    """Parse a label column to 0 or 1, with NaN for an empty cell."""
    values, is_word, *_ = try_numbers(column)
    if is_word.any() and column.is_text:
        words = pc.ascii_lower(pc.utf8_trim_whitespace(column.values))
        meanings = pa.array(_WORDS.values()).take(pc.index_in(words, pa.array(_WORDS)))
        values = np.where(is_word, as_numpy(meanings), values)
    is_bad = (values != 0) & (values != 1) & (is_word | ~np.isnan(values))
    advice = " If the rows hold counts, name the impressions' with --counts."
    column.refuse(is_bad, _NO_LABEL + advice * bool((values[is_bad][:1] > 1).any()))
    return values


def marked(column: Column, condition: tuple[Goal, Flags] | None) -> Flags:
    """The rows whose label is 1. `condition` is the label's parent goal, with its positive rows."""
    values = binary(column)
    if condition is None:
        column.refuse(np.isnan(values), _NO_LABEL)
    else:  # a left join leaves the label empty where its parent didn't happen
        parent, has_parent = condition
        state = "was clicked" if parent == CLICK else f"has a {parent.name}"
        column.refuse(np.isnan(values) & has_parent, f"is no label, and the row {state}. {_ADVICE}")
    return np.asarray(values == 1)


def sizes(column: Column, what: str, may_be_empty: Flags | bool = False) -> Floats:
    """Parse weights or counts. A platform that shares out credit gives fractions of a count."""
    values, is_word, *_ = try_numbers(column)
    values = np.where(np.isnan(values) & ~is_word & may_be_empty, 0, values)
    column.refuse(
        ~((values >= 0) & (values <= LARGEST)),
        f"is not a {what}. Give each row a number from 0 to {LARGEST:g}.",
    )
    return values


def amounts(column: Column) -> Floats:
    """Parse conversions' values, with NaN for an empty cell."""
    values = numbers(column)
    column.refuse(np.abs(values) > LARGEST, f"is not an amount, since it is beyond {LARGEST:g}.")
    return values

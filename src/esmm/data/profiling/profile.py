"""The first pass over a table, which records what each column's values look like."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.log import Log
from esmm.data.parsing import times
from esmm.data.parsing.columns import Batch, Cell, Column
from esmm.data.parsing.ids import SHORTENED, has_lost_digits
from esmm.data.parsing.lists import is_list
from esmm.data.parsing.numbers import (
    LARGEST_EXACT,
    any_written_as_duration,
    is_zero_padded,
    try_numbers,
)
from esmm.data.parsing.text import as_numpy, matches
from esmm.data.profiling.stamps import format_of
from esmm.data.records.nested import FieldOfLists
from esmm.distributed import current_process_group
from esmm.errors import DataError
from esmm.runtime.threads import for_each
from esmm.settings import DateOrder

EXAMPLES = 2000
FEW_NUMBERS = 20
SAMPLED_NUMBERS, SAMPLED_TEXTS = 20_000, 1000


@dataclass
class ColumnProfile:
    """A summary of all of a column's rows. A word is a value that is present and no number."""

    rows: int = 0
    numbers: int = 0
    words: int = 0
    first_word: Cell | None = None
    examples: dict[str, None] = field(default_factory=dict)  # the first distinct words
    # The first words or lists, as the table has them, that hold more than zeros and punctuation.
    first_cells: pa.Array | None = None

    low: float = np.inf
    high: float = -np.inf
    last: float = -np.inf
    increasing: bool = True
    fractional: bool = False
    code_like: bool = False  # zero-padded, or too long for a float
    rounded: int = 0  # floats that stand for several whole numbers
    first_rounded: Cell | None = None
    decimal_comma: bool = False
    some_numbers: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))  # distinct
    formatted: set[str] = field(default_factory=set)  # some that have a unit or grouped digits

    with_bar: int = 0
    with_comma: int = 0
    typed_list: bool = False
    typed_weights: bool = False
    in_list_of_records: bool = False  # the column is a field of a list of records

    times: dict[DateOrder, int] = field(default_factory=dict)  # how many parse, in each order
    first_non_time: dict[DateOrder, Cell] = field(default_factory=dict)
    ambiguous_date: Cell | None = None
    written_clock: bool = False

    @property
    def filled(self) -> int:
        return self.numbers + self.words

    @property
    def sample(self) -> NDArray[np.float64]:
        """A sorted sample of distinct numbers, which includes the lowest and the highest."""
        return np.union1d(self.some_numbers, [self.low, self.high] if self.numbers else [])

    @property
    def has_clock(self) -> bool:
        """Whether the values, taken as times, have a time of day."""
        written = format_of(self.sample)
        dated = written != "seconds" and times.from_numbers(self.sample, written) % times.DAY > 0
        return self.written_clock or bool(np.any(dated))

    def add(self, column: Column) -> None:
        self.rows += len(column)
        self.in_list_of_records |= isinstance(column, FieldOfLists)
        if column.is_duration:  # a duration is a quantity, and never an id or a time
            column, self.fractional = column.in_seconds(), True
        if is_list(column.values.type):
            self.typed_list = True
            self.typed_weights |= pa.types.is_struct(column.values.type.value_type)
            self.words += len(column)
            self._keep_first_cells(column.values)
            if pa.types.is_string(column.values.type.value_type):
                self._keep_examples(column.values[:EXAMPLES].flatten())
            return
        values, is_word, unexpected_comma = try_numbers(column)
        self.decimal_comma |= unexpected_comma or bool(column.decimal_comma)
        if unexpected_comma:  # "1,5" may as well be a list, which the whole column must decide
            is_word = is_word | matches(column.values, ",")
            values = np.where(is_word, np.nan, values)
        self._add_numbers(column, values)
        if is_word.any():
            self._add_words(column, is_word)
        elif self.numbers and not self.first_non_time:
            cell = column.cell(int(np.isnan(values).argmin()))
            self.first_non_time = dict.fromkeys(("dmy", "mdy", "ymd"), cell)

    def merge(self, other: "ColumnProfile") -> None:
        """Add another worker's profile, whose rows are interleaved with this one's."""
        for name in ("rows", "numbers", "words", "rounded", "with_bar", "with_comma"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for name in (
            "fractional",
            "code_like",
            "decimal_comma",
            "typed_list",
            "typed_weights",
            "in_list_of_records",
            "first_cells",
            "written_clock",
            "first_word",
            "first_rounded",
            "ambiguous_date",
        ):
            setattr(self, name, getattr(self, name) or getattr(other, name))
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.increasing &= other.increasing
        self.some_numbers = np.union1d(self.some_numbers, other.some_numbers)
        self.formatted |= other.formatted
        self.examples = dict.fromkeys(islice(self.examples | other.examples, EXAMPLES))
        self.first_non_time = other.first_non_time | self.first_non_time
        for order, count in other.times.items():
            self.times[order] = self.times.get(order, 0) + count

    def _add_numbers(self, column: Column, values: NDArray[np.float64]) -> None:
        present = values[~np.isnan(values)]
        if not len(present):
            return
        self.numbers += len(present)
        low, high = present.min(), present.max()
        self.low, self.high = min(self.low, low), max(self.high, high)
        if self.increasing:
            self.increasing = present[0] >= self.last and bool((present[1:] >= present[:-1]).all())
            self.last = present[-1]
        room = SAMPLED_NUMBERS - (self.numbers - len(present))
        if room > 0:
            self.some_numbers = np.union1d(self.some_numbers, pc.unique(present[:room]))
        if len(self.some_numbers) <= FEW_NUMBERS and room < len(present):
            self.some_numbers = np.union1d(self.some_numbers, pc.unique(present)[: FEW_NUMBERS + 1])
        if room > 0 and column.is_text:
            text = column.values[:SAMPLED_TEXTS].filter(~np.isnan(values[:SAMPLED_TEXTS]))
            is_plain = matches(text, r"(?i)^\s*[-+]?\d*([.,]0+|\.\d*)?(e[-+]?\d+)?\s*$")
            self.formatted.update(text.filter(~is_plain).to_pylist())
            self.fractional |= any_written_as_duration(text.filter(~is_plain))
        if max(-low, high) >= SHORTENED and (lost := has_lost_digits(column.values)).any():
            self.rounded += int(lost.sum())
            self.first_rounded = self.first_rounded or column.cell(int(lost.argmax()))
        if self.fractional:
            return
        self.fractional = bool((present != np.floor(present)).any())
        if max(-low, high) >= LARGEST_EXACT:
            exact = not pa.types.is_floating(column.values.type)
            if column.is_text:
                exact = bool(matches(column.values, r"^\s*-?\d{16}").any())
            self.code_like |= exact
            self.fractional |= not exact
        self.code_like = self.code_like or is_zero_padded(column)

    def _add_words(self, column: Column, is_word: NDArray[np.bool_]) -> None:
        self.words += int(is_word.sum())
        self.first_word = self.first_word or column.cell(int(is_word.argmax()))
        if column.is_text:
            words = column.values.filter(is_word)
            self._keep_examples(words)
            self._keep_first_cells(words)
            self.with_bar += pc.match_substring(words, "|").true_count
            self.with_comma += pc.match_substring(words, ",").true_count
            if self.times or times.any_written_as_time(words[:64]):
                self._add_times(column)
        elif times.is_time(column.values.type):
            self._add_times(column)

    def _add_times(self, column: Column) -> None:
        readings = times.readings(column, column.date_order)
        for order, (seconds, bad) in readings.items():
            self.times[order] = self.times.get(order, 0) + int(np.isfinite(seconds).sum())
            self.written_clock |= bool((seconds % times.DAY > 0).any())
            if bad.any():
                self.first_non_time.setdefault(order, column.cell(int(bad.argmax())))
        if len(readings) == 2 and (differ := times.differ(*readings.values())).any():
            self.ambiguous_date = self.ambiguous_date or column.cell(int(differ.argmax()))

    def _keep_first_cells(self, cells: pa.Array) -> None:
        if self.first_cells:
            return
        if not is_list(cells.type):
            rows = np.flatnonzero(matches(cells, r"[^][{}0.,|\s-]"))
        elif pa.types.is_floating(cells.type.value_type):
            is_nonzero = np.abs(as_numpy(cells.flatten())) > 0
            lengths = as_numpy(pc.list_value_length(cells).fill_null(0))
            filled = np.flatnonzero(lengths)
            rows = filled[np.logical_or.reduceat(is_nonzero, (lengths.cumsum() - lengths)[filled])]
        else:
            rows = np.flatnonzero(as_numpy(pc.list_value_length(cells).fill_null(0)))
        self.first_cells = cells.take(rows[:SAMPLED_TEXTS])

    def _keep_examples(self, words: pa.Array) -> None:
        if len(self.examples) < EXAMPLES:
            new = words.drop_null().unique()[:EXAMPLES].to_pylist()
            self.examples = dict.fromkeys(islice(self.examples | dict.fromkeys(new), EXAMPLES))


def profile_columns(log: Log, columns: Sequence[str]) -> dict[str, ColumnProfile]:
    profiles = {name: ColumnProfile() for name in columns}

    def add(batch: Batch) -> None:
        for_each(lambda name: profiles[name].add(batch[name]), columns, len(batch))

    deque(log.map("Reading", add, columns), maxlen=0)
    if not log.rows:
        raise DataError(f"{log.name} has a header and no rows.")
    first, *others = current_process_group().gather(profiles)
    for name, profile in first.items():
        for other in others:
            profile.merge(other[name])
    return first

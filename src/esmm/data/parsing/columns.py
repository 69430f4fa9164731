"""Batches of raw columns, which can say where a bad value came from, and column name lookup."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NoReturn

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.parsing.types import duration_seconds, is_duration, normalize_type
from esmm.errors import DataError, excerpt
from esmm.settings import DateOrder


@dataclass
class Column:
    """One batch's cells of a column, with what the parsers need to know about their source."""

    name: str
    original: pa.Array  # The cells in the source's own type. A text file gives only strings.
    # This gives a row's location for an error message. It may read the file again, so it is slow.
    place: Callable[[int], str] = "row {}".format
    decimal_comma: bool | None = False  # None if the format allows either notation
    date_order: DateOrder | None = None  # the user's --date-order
    # If true, each row may use its own notation, as the rows of an HTTP request do.
    unrelated: bool = False
    # For a frame's column of dicts, which `original` holds as list text, this gives them as JSON.
    as_json: Callable[[], pa.Array] | None = None
    _values: pa.Array | None = field(default=None, init=False)

    def __len__(self) -> int:
        return len(self.original)

    @property
    def values(self) -> pa.Array:
        """The cells, with Arrow's many types reduced to the few that the parsers handle."""
        try:
            if self._values is None:
                self._values = normalize_type(self.original)
        except pa.ArrowException as error:
            raise DataError(
                f"{self.place(0)}: column {self.name!r} can't be read: {error}"
            ) from None
        return self._values

    def for_output(self) -> pa.Array:
        """Return the cells as `keep` writes them."""
        return self.original if self.as_json is None else self.as_json()

    @property
    def is_text(self) -> bool:
        return isinstance(self.values, pa.StringArray)

    @property
    def is_duration(self) -> bool:
        return is_duration(self.original)

    def in_seconds(self) -> "Column":
        """Convert a column of durations to seconds. Any other column is returned unchanged."""
        return replace(self, original=duration_seconds(self.original)) if self.is_duration else self

    def cell(self, row: int) -> "Cell":
        return Cell(self.name, self.values[row].as_py(), row, self.place)

    def refuse(self, bad: NDArray[np.bool_], problem: str) -> None:
        """Raise an error about the first row where `bad` is true, if there is one."""
        if np.count_nonzero(bad):  # This is faster than `any` on a few rows.
            self.cell(int(bad.argmax())).fail(problem)


@dataclass(frozen=True)
class Cell:
    """One value with its location, kept so that an error can be raised about it later."""

    column: str
    value: object
    row: int
    place: Callable[[int], str]

    def fail(self, problem: str) -> NoReturn:
        value = "an empty cell" if self.value in (None, "") else excerpt(self.value)
        raise DataError(f"{self.place(self.row)}, column {self.column!r}: {value} {problem}")


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of a log, as raw columns by name."""

    columns: dict[str, Column]
    start: int  # the index of the first row in the whole log
    rows: int
    links: tuple[NDArray[np.int64], ...] = ()  # for each side table, the row that each row joins

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]


def encodable(text: str) -> str:
    """Escape any lone surrogate, such as half of a cut emoji, which UTF-8 can't represent."""
    return text.encode(errors="backslashreplace").decode()


def normalize_name(name: str) -> str:
    """Normalise a column name's letter case, Unicode form and padding, for loose matching."""
    if name.isascii():
        return name.strip().lower()
    return unicodedata.normalize("NFKC", encodable(name)).strip().casefold()


def enclosing_names(name: str) -> Iterator[str]:
    """Yield `name` and then the columns that could contain it. For a.b.c, those are a.b and a."""
    end = len(name)
    while end > 0:
        yield name[:end]
        end = name.rfind(".", 0, end)


class Names:
    """A set of column names, which matches the exact spelling first and then any letter case."""

    def __init__(self, names: Iterable[str]) -> None:
        self.exact = dict.fromkeys(names)

    @cached_property
    def _by_normalized(self) -> dict[str, str]:
        return {normalize_name(name): name for name in reversed(self.exact)}

    def find(self, name: str) -> str | None:
        """Return this set's spelling of `name`, or None if it has no such name."""
        return name if name in self.exact else self._by_normalized.get(normalize_name(name))

    def find_enclosing(self, name: str) -> str | None:
        """Find `name`, or else the nested column that contains it."""
        return next(filter(None, map(self.find, enclosing_names(name))), None)

"""A batch of raw columns, each able to say where a bad value came from."""

import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NoReturn

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.parsing.types import duration_seconds, is_duration, plain
from esmm.errors import DataError, excerpt
from esmm.settings import DateOrder


@dataclass
class Column:
    name: str
    original: pa.Array  # as the source holds it; all text from a text file
    place: Callable[[int], str] = "row {}".format  # may read the file again: call it to fail only
    decimal_comma: bool | None = False
    date_order: DateOrder | None = None  # where the user has said it
    unrelated: bool = False  # whether one row says nothing of how another is written
    _values: pa.Array | None = field(default=None, init=False)

    def __len__(self) -> int:
        return len(self.original)

    @property
    def values(self) -> pa.Array:
        """With Arrow's many types narrowed to the few that the parsers know."""
        try:
            if self._values is None:
                self._values = plain(self.original)
        except pa.ArrowException as error:
            raise DataError(
                f"{self.place(0)}: column {self.name!r} can't be read: {error}"
            ) from None
        return self._values

    @property
    def is_text(self) -> bool:
        return isinstance(self.values, pa.StringArray)

    @property
    def is_duration(self) -> bool:
        return is_duration(self.original)

    def in_seconds(self) -> "Column":
        """A column of durations as seconds, where `values` has microseconds. Any other as it is."""
        return replace(self, original=duration_seconds(self.original)) if self.is_duration else self

    def cell(self, row: int) -> "Cell":
        return Cell(self.name, self.values[row].as_py(), row, self.place)

    def refuse(self, bad: NDArray[np.bool_], problem: str) -> None:
        """Fail at the first bad row, if there is one."""
        if np.count_nonzero(bad):  # quicker than `any` on a few rows
            self.cell(int(bad.argmax())).fail(problem)


@dataclass(frozen=True)
class Cell:
    column: str
    value: object
    row: int
    place: Callable[[int], str]

    def fail(self, problem: str) -> NoReturn:
        value = "an empty cell" if self.value in (None, "") else excerpt(self.value)
        raise DataError(f"{self.place(self.row)}, column {self.column!r}: {value} {problem}")


@dataclass(frozen=True)
class Batch:
    columns: dict[str, Column]
    start: int  # the first row's number in the whole log, from 0
    rows: int
    links: tuple[NDArray[np.int64], ...] = ()  # each row's row in each side table

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]


def folded(name: str) -> str:
    """A column's name without what differs between saves of one table."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def holders(name: str) -> Iterator[str]:
    """`name`, then the records and vectors that it may lie in: a.b[0], a.b and a."""
    end = len(name)
    while end > 0:
        yield name[:end]
        end = max(name.rfind(".", 0, end), name.rfind("[", 0, end))


class Names:
    """Column names, found by their exact spelling or else in any letter case."""

    def __init__(self, names: Iterable[str]) -> None:
        self.exact = dict.fromkeys(names)

    @cached_property
    def _loose(self) -> dict[str, str]:
        return {folded(name): name for name in reversed(self.exact)}

    def find(self, name: str) -> str | None:
        return name if name in self.exact else self._loose.get(folded(name))

    def find_holder(self, name: str) -> str | None:
        """As `find`, or else the record or vector that `name` lies in."""
        return next(filter(None, map(self.find, holders(name))), None)

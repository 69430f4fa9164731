"""The interface that every reader implements."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from esmm.data.parsing.columns import Names

MAX_COLUMNS = 5000
BATCH_ROWS = 1 << 17
BATCH_VALUES = 1 << 22  # This limit gives wide rows and long lists shorter batches.

Piece = Callable[[], pa.RecordBatch]  # a batch that is not parsed until it is called


class Part(ABC):
    """One file or frame of a log."""

    name: str
    path: Path  # Only files have a path.
    columns: list[str]
    rows: int | None = None  # An estimate is enough, since it only feeds progress bars.
    decimal_comma: bool | None = False  # None if the format allows either notation
    folders: Mapping[str, str] = {}  # the partition columns in the file's path, with their values

    @cached_property
    def names(self) -> Names:
        return Names(self.columns)

    @abstractmethod
    def pieces(self, columns: Sequence[str]) -> Iterator[Piece]:
        """Yield all the rows in order, with at least `columns`.

        A piece is parsed only when it is called, so a worker can skip the pieces of other workers.
        It must be called before the next piece is requested.
        """

    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return (piece() for piece in self.pieces(columns))

    def nested_columns(self) -> list[str]:
        """Return the columns that may hold records. A text file has none."""
        return []

    @property
    def distinct_columns(self) -> list[str]:
        """The columns whose names occur once. Repeated unnamed columns can't be selected."""
        return [name for name, count in Counter(self.columns).items() if count == 1]

    def place(self, row: int) -> str:
        """Describe where the user can find the row with this index, for an error message."""
        return f"{self.name}, row {row + 1:,}"


def one_batch(table: pa.Table) -> pa.RecordBatch:
    batches = table.combine_chunks().to_batches()
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


def batch_rows(rows: int, values: int) -> int:
    """Choose the batch size for a table that has this many rows and values."""
    return max(1, min(BATCH_ROWS, BATCH_VALUES * rows // max(values, 1)))

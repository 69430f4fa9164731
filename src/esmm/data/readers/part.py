"""What every reader offers."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

import pyarrow as pa

from esmm.data.parsing.columns import Names
from esmm.data.records.layout import may_nest

MOST_COLUMNS = 5000
BATCH_ROWS = 1 << 17
BATCH_VALUES = 1 << 22  # so that wide rows and long lists come in shorter batches

Piece = Callable[[], pa.RecordBatch]


class Part(ABC):
    """One file or frame of a log."""

    name: str
    path: Path  # of a file
    columns: list[str]
    rows: int | None = None  # an estimate is enough: it only feeds progress bars
    decimal_comma: bool | None = False  # None where the file's form allows it, and shows none
    folders: Mapping[str, str] = {}  # columns that the file's path holds

    @cached_property
    def names(self) -> Names:
        return Names(self.columns)

    @abstractmethod
    def pieces(self, columns: Sequence[str]) -> Iterator[Piece]:
        """All the rows in order, with at least `columns`.

        A piece is parsed only when it is called, which must be before the next is asked for. So a
        worker can pass over those of the others.
        """

    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return (piece() for piece in self.pieces(columns))

    def nested_columns(self, *, in_text: bool) -> list[str]:
        """Those that may hold records or vectors. `in_text` asks for a look at text as well.

        That takes reading the first rows, so a log asks it of its first part alone.
        """
        for batch in islice(self.read(self.distinct_columns), in_text):
            return [name for name in self.distinct_columns if may_nest(batch[name])]
        return []

    @property
    def distinct_columns(self) -> list[str]:
        """Without the unnamed ones that repeat, which can't be asked for."""
        return [name for name, count in Counter(self.columns).items() if count == 1]

    def place(self, row: int) -> str:
        """Where a person finds the row with this number, counted from 0."""
        return f"{self.name}, row {row + 1:,}"


def one_batch(table: pa.Table) -> pa.RecordBatch:
    batches = table.combine_chunks().to_batches()
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)


def batch_rows(rows: int, values: int) -> int:
    return max(1, min(BATCH_ROWS, BATCH_VALUES * rows // max(values, 1)))

"""Tables in memory, in and out: pandas, Polars, Arrow, and plain dicts of columns or of rows."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import count
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.paths import is_path
from esmm.data.readers.jsonlines import as_text
from esmm.data.readers.part import Part, Piece, batch_rows, one_batch
from esmm.errors import DataError

FEW_ROWS = 1024  # go as one batch, however wide
_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64()}  # Arrow is slow to infer them


class FramePart(Part):
    rows: int

    def __init__(self, frame: Any, name: str, labels: Sequence[Any], rows: int) -> None:
        self.frame, self.name, self.rows = frame, name, rows
        self.columns = list(map(str, labels))
        self.labels = dict(zip(self.columns, labels, strict=True))

    @abstractmethod
    def column(self, label: Any) -> pa.Array | pa.ChunkedArray: ...

    def from_table(self, table: pa.Table) -> Any:
        return table

    def like(self, kept: pa.Table | None, names: Sequence[str], scores: NDArray[np.float32]) -> Any:
        """The same kind of frame, with the `kept` of this one's columns, and then the scores."""
        own = {} if kept is None else dict(zip(kept.column_names, kept.columns, strict=True))
        arrays = (pa.array(row, pa.float32()) for row in scores)
        return self.from_table(pa.table(own | dict(zip(names, arrays, strict=True))))

    def array(self, name: str) -> pa.Array:
        column = self.column(self.labels[name])
        if not isinstance(column, pa.ChunkedArray):
            return column
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()

    def pieces(self, columns: Sequence[str]) -> Iterator[Piece]:
        names = columns or self.columns[:1]
        table = pa.Table.from_arrays([self.column(self.labels[name]) for name in names], names)
        rows = FEW_ROWS if self.rows <= FEW_ROWS else batch_rows(self.rows, table.nbytes // 8)
        for start in range(0, self.rows, rows):
            yield partial(one_batch, table.slice(start, rows))


def frame_part(frame: Any, name: str) -> FramePart:
    """Arrow and pandas go without Narwhals, whose checks take longer than scoring a few rows."""
    if isinstance(frame, FramePart):
        return frame
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return ArrowPart(frame, name, frame.column_names, len(frame))
    if type(frame).__module__.partition(".")[0] == "pandas" and hasattr(frame, "columns"):
        return PandasPart(frame, name)
    if isinstance(frame, Mapping):
        lengths = {
            len(v) if hasattr(v, "__len__") and not isinstance(v, str) else -1
            for v in frame.values()
        }
        if len(lengths) != 1 or -1 in lengths:
            raise DataError("A dict must hold columns of one length. For one row, give [row].")
        return ColumnsPart(frame, name, list(frame), lengths.pop())
    if is_rows(frame):
        return RowsPart(frame, name, list({label: 0 for row in frame for label in row}), len(frame))
    return OtherPart(frame, name)


def is_frame(data: Any) -> bool:
    return is_rows(data) or not (is_path(data) or isinstance(data, list | tuple))


def is_rows(data: Any) -> bool:
    return isinstance(data, list) and bool(data) and all(isinstance(row, dict) for row in data)


class ArrowPart(FramePart):
    def column(self, label: Any) -> pa.Array | pa.ChunkedArray:
        return self.frame.column(label)


class PandasPart(FramePart):
    def __init__(self, frame: Any, name: str) -> None:
        super().__init__(frame, name, labels := frame.columns.tolist(), len(frame.index))
        self.places = dict(zip(labels, count()))

    def column(self, label: Any) -> pa.Array | pa.ChunkedArray:
        cells = self._cells(label)
        try:
            return pa.array(cells, from_pandas=True)
        except (pa.ArrowException, OverflowError):
            # pandas lets one column mix numbers and text, as a text file does.
            return _mixed(cells.tolist())

    def _cells(self, label: Any) -> Any:
        """Making a Series of each column would take as long as the rest of a small call."""
        if stored := getattr(self.frame, "_get_column_array", None):  # pandas doesn't promise it
            cells = stored(self.places[label])
            if isinstance(cells.dtype, np.dtype):
                return np.asarray(cells)
            if hasattr(cells, "__arrow_array__"):
                return cells
        return self.frame[label]

    def like(self, kept: pa.Table | None, names: Sequence[str], scores: NDArray[np.float32]) -> Any:
        if scores.shape[1] != self.rows:  # it was one of several
            return super().like(kept, names, scores).to_pandas()
        # Through Arrow, pandas would lose its index, and turn integers with gaps into floats.
        make = self.frame.__class__
        found = make(scores.T, self.frame.index, _pandas_index(make, *names).view(), copy=False)
        for at, name in enumerate([] if kept is None else kept.column_names):
            found.insert(at, self.labels[name], self.frame[self.labels[name]].array)
        return found


@cache
def _pandas_index(make: Any, *names: str) -> Any:
    """It takes longer to make than the rest of a small frame."""
    return make(columns=names).columns


class ColumnsPart(FramePart):
    def column(self, label: Any) -> pa.Array | pa.ChunkedArray:
        return from_values(self.frame[label])

    def from_table(self, table: pa.Table) -> Any:
        return table.to_pydict()


class RowsPart(FramePart):
    """A row that lacks a column has a missing value there."""

    def column(self, label: Any) -> pa.Array | pa.ChunkedArray:
        return from_values([row.get(label) for row in self.frame])

    def from_table(self, table: pa.Table) -> Any:
        return table.to_pylist()


class OtherPart(FramePart):
    def __init__(self, native: Any, name: str) -> None:
        import narwhals as nw

        try:
            frame = nw.from_native(native)
        except TypeError:
            raise DataError(
                f"Expected a path or a pandas, Polars or Arrow table, not {type(native).__name__}."
            ) from None
        frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
        super().__init__(frame, name, frame.columns, len(frame))

    def column(self, label: Any) -> pa.Array | pa.ChunkedArray:
        import narwhals as nw

        series = self.frame.get_column(label)
        # Polars reads ids from 2^63 up as 128-bit integers, which Arrow doesn't have.
        if series.dtype in (nw.Int128, nw.UInt128):
            series = series.cast(nw.String)
        return series.to_arrow()

    def from_table(self, table: pa.Table) -> Any:
        import narwhals as nw

        return nw.from_arrow(table, backend=self.frame.implementation).to_native()


def from_values(values: Any) -> pa.Array:
    """Python's own values. Those of mixed kinds go as text, as in a JSON Lines file."""
    kinds = set(map(type, values)) - {type(None)} if isinstance(values, list | tuple) else set()
    if dict not in kinds and len(kinds) <= 1:
        with suppress(pa.ArrowException, OverflowError):
            return pa.array(values, _TYPES.get(kinds.pop()) if kinds else None)
    return _mixed(values)


def _mixed(values: Any) -> pa.Array:
    return pa.array(map(as_text, values), pa.string())

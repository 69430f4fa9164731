"""Readers for in-memory tables: pandas, Polars, Arrow, dicts of columns and lists of rows.

Each reader can also return results as the kind of table that it was given.
"""

import json
import math
import struct
import sys
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import count, islice
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.parsing.columns import encodable
from esmm.data.readers.part import Part, Piece, batch_rows, one_batch
from esmm.data.readers.paths import is_path
from esmm.data.records.layout import SAMPLE, may_nest
from esmm.data.records.objects import as_text, cell_array, text_array, undivided
from esmm.errors import DataError

FEW_ROWS = 1024  # A frame with up to this many rows is one batch, however wide it is.
_OBJECT = np.dtype(object)
_encode_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode
# Arrow is slow to infer a type, so the common ones are looked up.
_TYPES: dict[type | None, pa.DataType] = {
    str: pa.string(),
    int: pa.int64(),
    float: pa.float64(),
    np.int64: pa.int64(),
    np.float64: pa.float64(),
}


class FramePart(Part):
    """An in-memory table. `labels` maps column names to the frame's own keys, of any type."""

    rows: int

    def __init__(self, frame: Any, name: str, labels: Sequence[Any], rows: int) -> None:
        self.frame, self.name, self.rows = frame, name, rows
        self.columns = list(map(str, labels))
        if not "".join(self.columns).isascii():
            self.columns = list(map(encodable, self.columns))
        self.labels = dict(zip(self.columns, labels, strict=True))

    @abstractmethod
    def column(self, label: Any) -> pa.Array | pa.ChunkedArray: ...

    @abstractmethod
    def first_rows(self) -> Any:
        """Return the first `SAMPLE` rows, as a frame."""

    def from_table(self, table: pa.Table) -> Any:
        """Convert an Arrow table to this kind of frame."""
        return table

    def of_this_kind(self, table: pa.Table, *, same_rows: bool = False) -> Any:
        """Convert any table. With `same_rows`, it keeps a pandas frame's index."""
        return self.from_table(table)

    def nested_columns(self) -> list[str]:
        head, nested = frame_part(self.first_rows(), self.name), []
        for name in self.distinct_columns:
            # Such an error is reported later, if the column is used.
            with suppress(pa.ArrowException):
                array = head.whole(name) if name in head.labels else pa.nulls(0)
                if may_nest(array if array.null_count < len(array) else self.whole(name)):
                    nested.append(name)
        return nested

    def like(self, kept: pa.Table | None, names: Sequence[str], scores: NDArray[np.float32]) -> Any:
        """Return a frame of this kind, with the `kept` columns followed by the scores."""
        kept_columns = (
            {} if kept is None else dict(zip(kept.column_names, kept.columns, strict=True))
        )
        arrays = (pa.array(row, pa.float32()) for row in scores)
        return self.from_table(pa.table(kept_columns | dict(zip(names, arrays, strict=True))))

    def array(self, name: str) -> pa.Array:
        """Return a column with each dict as one value, which is a weighted list's text."""
        return undivided(self.whole(name))

    def whole(self, name: str) -> pa.Array:
        """Return a column as one contiguous array."""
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
    """Choose the reader for a frame.

    Arrow and pandas bypass Narwhals, whose checks take longer than scoring a few rows.
    """
    if isinstance(frame, FramePart):
        return frame
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return ArrowPart(frame, name, frame.column_names, len(frame))
    if (pandas := sys.modules.get("pandas")) and isinstance(frame, pandas.DataFrame):
        return PandasPart(frame, name)
    if isinstance(frame, Mapping):
        lengths = {
            len(cells) if hasattr(cells, "__len__") and not isinstance(cells, str) else -1
            for cells in frame.values()
        }
        if len(lengths) != 1 or -1 in lengths:
            raise DataError("A dict must hold columns of one length. For one row, give [row].")
        return ColumnsPart(frame, name, list(frame), lengths.pop())
    if is_rows(frame):
        return RowsPart(frame, name, list({label: 0 for row in frame for label in row}), len(frame))
    return NarwhalsPart(frame, name)


def is_frame(data: Any) -> bool:
    return is_rows(data) or not (is_path(data) or isinstance(data, list | tuple))


def is_rows(data: Any) -> bool:
    """Whether `data` is a list of dicts, each of which is a row."""
    return isinstance(data, list) and bool(data) and all(isinstance(row, dict) for row in data)


class ArrowPart(FramePart):
    def column(self, label: Any) -> pa.Array | pa.ChunkedArray:
        return self.frame.column(label)

    def first_rows(self) -> Any:
        return self.frame[:SAMPLE]


class PythonPart(FramePart):
    """A frame whose cells can be any Python objects."""

    @abstractmethod
    def cells(self, label: Any) -> Any: ...

    def column(self, label: Any) -> pa.Array | pa.ChunkedArray:
        return _from_cells(self.cells(label))

    def json_cells(self, name: str, start: int, rows: int) -> pa.Array:
        """Return a range of a column's cells as text, with dicts and lists as JSON."""
        cells = islice(self.cells(self.labels[name]), start, start + rows)
        return text_array(map(_json_text, cells))

    def with_dicts(self, table: pa.Table) -> dict[str, list[Any]]:
        """Convert `table` to lists, with the original dicts in place of a kept column's text."""
        columns = dict(table.to_pydict())
        for name in columns if len(table) == self.rows else ():
            if name in self.labels and _begins_with_dict(cells := self.cells(self.labels[name])):
                columns[name] = list(cells)
        return columns


class PandasPart(PythonPart):
    def __init__(self, frame: Any, name: str) -> None:
        super().__init__(frame, name, labels := frame.columns.tolist(), len(frame.index))
        self.positions = dict(zip(labels, count()))

    def column(self, label: Any) -> pa.Array | pa.ChunkedArray:
        if self.rows == 1 and (array := self._only_cell(label)) is not None:
            return array
        series = self.frame[label]
        if isinstance(series.dtype, np.dtype):
            cells = series.values
        elif not hasattr(cells := series.array, "__arrow_array__"):
            cells = series
        if not (cells.dtype is _OBJECT and _begins_with_dict(cells)):
            try:
                return pa.array(cells, from_pandas=True)
            except (pa.ArrowException, OverflowError, UnicodeEncodeError):
                pass
        # pandas lets one column mix numbers and text, as a text file does.
        return cell_array(series.tolist())

    def cells(self, label: Any) -> Any:
        return self.frame[label]

    def _only_cell(self, label: Any) -> pa.Array | None:
        """Read the cell of a one-row frame directly, since making a Series is much slower."""
        cell = self.frame.iat[0, self.positions[label]]
        if (dtype := _TYPES.get(type(cell))) is None:
            is_time = type(cell) is sys.modules["pandas"].Timestamp and cell.tz is None
            return pa.array(np.array([cell.asm8])) if is_time else None
        try:
            # Wrapping the cell's bytes is several times quicker than Arrow's conversion of a list.
            if isinstance(cell, str):
                text = cell.encode()
                bounds = pa.py_buffer(struct.pack("ii", 0, len(text)))
                return pa.Array.from_buffers(dtype, 1, [None, bounds, pa.py_buffer(text)])
            if isinstance(cell, np.number) and not math.isnan(cell):
                return pa.Array.from_buffers(dtype, 1, [None, pa.py_buffer(cell.tobytes())])
            return pa.array([cell], dtype, from_pandas=True)
        except (OverflowError, UnicodeEncodeError):
            return None

    def first_rows(self) -> Any:
        return self.frame.head(SAMPLE)

    def of_this_kind(self, table: pa.Table, *, same_rows: bool = False) -> Any:
        frame = table.to_pandas()
        return frame.set_axis(self.frame.index) if same_rows and len(frame) == self.rows else frame

    def like(self, kept: pa.Table | None, names: Sequence[str], scores: NDArray[np.float32]) -> Any:
        if scores.shape[1] != self.rows:  # This frame was one of several in the log.
            return super().like(kept, names, scores).to_pandas()
        # Going through Arrow would lose the index, and turn integers with missing values into
        # floats.
        # The frame's own class is not used, since a subclass may need other arguments or columns.
        frame_class = sys.modules["pandas"].DataFrame
        result = frame_class(
            scores.T, self.frame.index, _pandas_index(frame_class, *names).view(), copy=False
        )
        for position, name in enumerate([] if kept is None else kept.column_names):
            assert kept is not None
            label = self.labels.get(name, name)
            cells = self.frame[label] if name in self.labels else kept[name].to_pandas()
            result.insert(position, label, cells.array)
        return result


def _begins_with_dict(cells: Any) -> bool:
    """Whether the first value is a dict. Arrow would make a field of every key of every dict."""
    filled = (cell for cell in cells if cell is not None and not isinstance(cell, float))
    return isinstance(next(filled, None), dict)


@cache
def _pandas_index(frame_class: Any, *names: str) -> Any:
    """Cache the column index, which takes longer to build than the rest of a small frame."""
    return frame_class(columns=names).columns


class ColumnsPart(PythonPart):
    """A dict of columns."""

    def cells(self, label: Any) -> Any:
        return self.frame[label]

    def first_rows(self) -> Any:
        return {label: list(islice(cells, SAMPLE)) for label, cells in self.frame.items()}

    def from_table(self, table: pa.Table) -> Any:
        return self.with_dicts(table)


class RowsPart(PythonPart):
    """A list of dicts. A row that lacks a column has a missing value there."""

    def cells(self, label: Any) -> Any:
        return [row.get(label) for row in self.frame]

    def first_rows(self) -> Any:
        return self.frame[:SAMPLE]

    def from_table(self, table: pa.Table) -> Any:
        columns = self.with_dicts(table)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


class NarwhalsPart(FramePart):
    """Any other frame that Narwhals supports, such as a Polars one."""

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

    def first_rows(self) -> Any:
        return self.frame.head(SAMPLE)

    def from_table(self, table: pa.Table) -> Any:
        import narwhals as nw

        return nw.from_arrow(table, backend=self.frame.implementation).to_native()


def _json_text(cell: Any) -> str | None:
    if not isinstance(cell, dict | list | tuple | np.ndarray):
        return as_text(_json_value(cell))
    with suppress(TypeError, ValueError, RecursionError):
        return _encode_json(cell)
    with suppress(RecursionError):  # A dict that contains itself has no JSON.
        return _encode_json(_json_value(cell))
    return as_text(cell)


def _json_value(value: Any) -> Any:
    """Replace what JSON can't hold: NumPy values, NaN, and objects such as dates."""
    if isinstance(value, np.ndarray | np.number | np.bool_):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_json_value, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int) else str(value)


def from_values(values: Any) -> pa.Array:
    """Convert Python values. If their types are mixed, they become text, as in JSON Lines."""
    typed = _try_typed_array(values)
    return text_array(values) if typed is None else typed


def _from_cells(values: Any) -> pa.Array:
    """Do what `from_values` does, except that dicts keep their fields."""
    typed = _try_typed_array(values)
    return cell_array(list(values)) if typed is None else typed


def _try_typed_array(values: Any) -> pa.Array | None:
    """Convert values of one type. Return None if they are mixed, are dicts or don't fit."""
    if isinstance(values, np.ndarray) and values.ndim > 1:  # Each row holds a vector.
        values = list(values)
    if isinstance(values, list | tuple):
        cell_types = set(map(type, values)) - {type(None)}
        dtype = _TYPES.get(next(iter(cell_types), None))
        if len(cell_types) > 1 or (
            dtype is None and any(issubclass(cell_type, dict) for cell_type in cell_types)
        ):
            return None
    elif getattr(values, "dtype", None) is _OBJECT and _begins_with_dict(values):
        return None
    else:
        dtype = None
    with suppress(pa.ArrowException, OverflowError, UnicodeEncodeError):
        return pa.array(values, dtype)
    return None

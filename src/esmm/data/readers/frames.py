"""pandas, Polars and Arrow tables, in and out."""

from collections.abc import Iterator, Sequence
from typing import Any

import narwhals as nw
import pyarrow as pa

from esmm.data.readers.part import Part, batch_rows
from esmm.errors import DataError


class FramePart(Part):
    rows: int

    def __init__(self, native: Any, name: str = "the table") -> None:
        if isinstance(native, pa.RecordBatch):
            native = pa.table(native)
        try:
            frame = nw.from_native(native)
        except TypeError:
            raise DataError(
                f"Expected a path or a pandas, Polars or Arrow table, not {type(native).__name__}."
            ) from None
        except nw.exceptions.DuplicateError as error:
            raise DataError(f"The table repeats a column's name. {error}") from None
        self.frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
        self._labels = {str(label): label for label in self.frame.columns}
        self.name, self.columns, self.rows = name, list(self._labels), len(self.frame)

    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        table = pa.table({name: self._arrow(name) for name in columns or self.columns[:1]})
        rows = batch_rows(self.rows, table.nbytes // 8)
        for start in range(0, self.rows, rows):
            yield from table.slice(start, rows).combine_chunks().to_batches()

    def _arrow(self, name: str) -> pa.Array:
        series = self.frame.get_column(self._labels[name])
        try:
            return series.to_arrow()
        except (pa.ArrowException, OverflowError):
            # pandas lets one column mix numbers and text, as a text file does.
            return pa.array([None if value is None else str(value) for value in series.to_list()])

    def like(self, table: pa.Table, kept: int) -> Any:
        """`table`, whose first `kept` columns are this frame's, as the same kind of frame."""
        backend = self.frame.implementation
        if not backend.is_pandas_like() or len(table) != self.rows:
            return nw.from_arrow(table, backend=backend).to_native()
        # Through Arrow, pandas would lose its index, and turn integers with gaps into floats.
        own = self.frame.to_native()[[self._labels[name] for name in table.column_names[:kept]]]
        return own.assign(**{name: table[name].to_numpy() for name in table.column_names[kept:]})

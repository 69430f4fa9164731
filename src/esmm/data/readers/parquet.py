"""Parquet files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from esmm.data.readers.part import Part, Piece, batch_rows, one_batch
from esmm.errors import DataError


class ParquetPart(Part):
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)
        with self._open() as file:
            self.columns, self.rows = file.schema_arrow.names, file.metadata.num_rows

    def pieces(self, columns: Sequence[str]) -> Iterator[Piece]:
        with self._open() as file:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                values = sum(group.column(leaf).num_values for leaf in range(group.num_columns))
                rows = batch_rows(group.num_rows, values)
                if 0 < group.num_rows <= rows:
                    yield partial(self._whole_group, file, index, columns)
                else:  # it can only be decoded from its start, so every worker does that
                    yield from (batch.slice for batch in file.iter_batches(rows, [index], columns))

    def _whole_group(
        self, file: pq.ParquetFile, index: int, columns: Sequence[str]
    ) -> pa.RecordBatch:
        with self._blamed():
            return one_batch(file.read_row_group(index, columns))

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with pa.OSFile(self.name) as source, self._blamed():
            # Buffered reads keep a huge row group out of memory.
            yield pq.ParquetFile(source, buffer_size=1 << 16, pre_buffer=False)

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{self.name} is damaged, or is not Parquet: {error}") from None

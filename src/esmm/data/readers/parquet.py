"""Parquet files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from esmm.data.readers.part import Part, batch_rows
from esmm.errors import DataError


class ParquetPart(Part):
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)
        with self._open() as file:
            self.columns, self.rows = file.schema_arrow.names, file.metadata.num_rows

    def read(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with self._open() as file:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                values = sum(group.column(leaf).num_values for leaf in range(group.num_columns))
                yield from file.iter_batches(batch_rows(group.num_rows, values), [index], columns)

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with pa.OSFile(self.name) as source:
            try:
                # Buffered reads keep a huge row group out of memory.
                yield pq.ParquetFile(source, buffer_size=1 << 16, pre_buffer=False)
            except (pa.ArrowException, OSError) as error:
                raise DataError(f"{self.name} is damaged, or is not Parquet: {error}") from None

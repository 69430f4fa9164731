"""A reader for Parquet files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from esmm.data.readers.part import Part, Piece, batch_rows, one_batch
from esmm.data.records.layout import may_nest
from esmm.errors import DataError


class ParquetPart(Part):
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, str(path)
        with self._open() as file:
            self._schema, self.rows = file.schema_arrow, file.metadata.num_rows
        self.columns = self._schema.names

    def nested_columns(self) -> list[str]:
        types = {name: self._schema.field(name).type for name in self.distinct_columns}
        return [name for name, dtype in types.items() if may_nest(pa.nulls(0, dtype))]

    def pieces(self, columns: Sequence[str]) -> Iterator[Piece]:
        with self._open() as file:
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                values = sum(group.column(leaf).num_values for leaf in range(group.num_columns))
                rows = batch_rows(group.num_rows, values)
                if 0 < group.num_rows <= rows:
                    yield partial(self._whole_group, file, index, columns)
                # A large row group can only be decoded from its start, so every worker decodes all
                # of it.
                else:
                    yield from (batch.slice for batch in file.iter_batches(rows, [index], columns))

    def _whole_group(
        self, file: pq.ParquetFile, index: int, columns: Sequence[str]
    ) -> pa.RecordBatch:
        with self._reporting_damage():
            return one_batch(file.read_row_group(index, columns))

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with pa.OSFile(self.name) as source, self._reporting_damage():
            yield pq.ParquetFile(
                source,
                buffer_size=1 << 16,  # This keeps a huge row group out of memory.
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",  # Nanoseconds overflow on Spark's 9999-12-31.
                page_checksum_verification=True,
            )

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{self.name} is damaged, or is not Parquet: {error}") from None

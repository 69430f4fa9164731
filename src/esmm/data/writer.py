"""Writing a table in batches, as CSV, TSV or Parquet according to the file's extension."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from esmm.data.parsing.types import decoded, normalize_type
from esmm.data.readers.paths import PARQUET
from esmm.errors import DataError, SettingsError
from esmm.runtime.files import atomic_write, check_output
from esmm.runtime.object_storage import Location

SEPARATORS = {".csv": ",", ".tsv": "\t"}


def check_table_output(path: Location, inputs: Iterable[Location] = ()) -> None:
    check_output(path, inputs)
    if path.suffix.lower() not in PARQUET | set(SEPARATORS):
        raise SettingsError(
            f"Can't tell what to write to {path}. End it in .csv, .tsv or .parquet."
        )


class TableWriter:
    """Writes batches on a background thread. Create one with `table_writer`."""

    def __init__(self, file: BinaryIO, suffix: str, stack: ExitStack, thread: Executor) -> None:
        self.file, self.separator, self.stack = file, SEPARATORS.get(suffix), stack
        self.writer: Any = None
        self._thread = thread
        self._pending: Future[None] | None = None

    def write(self, batch: pa.RecordBatch) -> None:
        """Start writing `batch`, so that the caller can compute the next one meanwhile."""
        self.wait()
        self._pending = self._thread.submit(self._write, batch)

    def wait(self) -> None:
        """Wait for the last batch to be written, and raise any error from writing it."""
        if self._pending is not None:
            self._pending.result()

    def _write(self, batch: pa.RecordBatch) -> None:
        if self.separator:
            batch = pa.record_batch(list(map(as_text_cells, batch.columns)), batch.schema.names)
        if self.writer is None:
            self.writer = self.stack.enter_context(self._open(batch.schema))
        self.writer.write_batch(batch)

    def _open(self, schema: pa.Schema) -> Any:
        if self.separator is None:
            # Scores never repeat, so dictionary-encoding them would only cost time.
            repeating = [field.name for field in schema if not pa.types.is_floating(field.type)]
            return pq.ParquetWriter(self.file, schema, use_dictionary=repeating)
        header = io.StringIO()  # The header is written here, since Arrow would quote every name.
        csv.writer(header, delimiter=self.separator, lineterminator="\n").writerow(schema.names)
        self.file.write(header.getvalue().encode())
        options = pyarrow.csv.WriteOptions(include_header=False, delimiter=self.separator)
        return pyarrow.csv.CSVWriter(self.file, schema, write_options=options)


@contextmanager
def table_writer(path: Location) -> Iterator[TableWriter]:
    """Yield a writer whose file appears at `path` only if the block succeeds."""
    check_table_output(path)
    with atomic_write(path) as file, ExitStack() as stack, ThreadPoolExecutor(1) as thread:
        yield (writer := TableWriter(file, path.suffix.lower(), stack, thread))
        writer.wait()


def as_text_cells(array: pa.Array) -> pa.Array:
    """Convert nested cells for a text file: a list becomes `a|b`, and a record becomes JSON."""
    try:
        if isinstance(array := decoded(array), pa.StructArray):
            dump = partial(json.dumps, ensure_ascii=False, default=str)
            return pa.array([record and dump(record) for record in array.to_pylist()], pa.string())
        array = normalize_type(array)
        if pa.types.is_nested(array.type):
            items = array.cast(pa.large_list(pa.string()))
            filled = pa.LargeListArray.from_arrays(items.offsets, items.values.fill_null(""))
            return pc.binary_join(filled, "|")
    except pa.ArrowException:
        raise DataError(
            f"A column of {array.type} can't go in a text file. Write Parquet."
        ) from None
    return array

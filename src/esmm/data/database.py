"""DuckDB connections, for counts and joins that don't fit in memory."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import pyarrow as pa

from esmm.runtime.files import Scratch, memory_map

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

MAX_THREADS = 4  # Each thread adds to the memory limit.


def on_disk(batches: Iterable[pa.RecordBatch], schema: pa.Schema, scratch: Scratch) -> pa.Table:
    """Write `batches` to scratch space, and return a memory-mapped table that DuckDB can scan."""
    file = scratch.file()
    with pa.ipc.new_stream(file, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return pa.ipc.open_stream(pa.py_buffer(memory_map(file))).read_all()


@contextmanager
def database(scratch: Scratch, **tables: pa.Table) -> Iterator["DuckDBPyConnection"]:
    """Open a connection that can query `tables`, downloads nothing and spills to `scratch`."""
    import duckdb  # It is imported here because scoring never needs it.

    threads = min(MAX_THREADS, pa.cpu_count())
    with duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "temp_directory": str(scratch.unused_name()),
            "threads": threads,
            "memory_limit": f"{256 * (threads + 1)}MB",
        }
    ) as connection:
        # In a notebook without ipywidgets, the bar is off and any attempt to set it fails.
        if connection.sql("SELECT current_setting('enable_progress_bar')").fetchall()[0][0]:
            connection.execute("SET enable_progress_bar = false")
        for name, table in tables.items():
            connection.register(name, table)
        try:
            yield connection
        except duckdb.OutOfMemoryException as error:
            raise MemoryError(str(error)) from None
        except duckdb.IOException as error:
            raise OSError(errno.EIO, str(error)) from None
        except RuntimeError as error:
            if "interrupted" in str(error):  # This is how DuckDB reports Ctrl-C.
                raise KeyboardInterrupt from None
            raise

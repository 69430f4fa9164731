"""A reader for JSON Lines and JSON files. Values are kept as text, as in a CSV file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from esmm.data.parsing.columns import encodable
from esmm.data.readers.jsonrecords import JsonRecords, Record
from esmm.data.readers.part import MAX_COLUMNS, Piece
from esmm.data.readers.textfile import LONGEST_LINE, TextPart
from esmm.data.records.layout import may_nest
from esmm.data.records.objects import cell_array
from esmm.runtime.files import Scratch


class _Block(NamedTuple):
    """The location of one parsed batch in the temporary file."""

    byte_range: slice
    schema: pa.Schema
    rows: int


class JsonLinesPart(TextPart):
    """A JSON file. Parsing in Python is slow, so it is done once, into a temporary Arrow file."""

    def __init__(self, path: Path, encoding: str | None, scratch: Path | None) -> None:
        super().__init__(path, encoding)
        names: dict[str, None] = {}
        self._nested: set[str] = set()
        with Scratch(scratch) as scratch_space:
            (folder := scratch_space.unused_name()).mkdir(mode=0o700)
            file, self._blocks = scratch_space.enter_context((folder / "rows").open("wb")), []
            for objects in self._chunks():
                # Writers leave out a key whose value is missing, so any line may bring a new one.
                names |= (keys := dict.fromkeys(chain.from_iterable(objects)))
                if len(names) > MAX_COLUMNS:  # `Log` then refuses the file.
                    break
                batch = pa.record_batch(
                    {encodable(key): _array([row.get(key) for row in objects]) for key in keys}
                )
                self._nested.update(name for name in batch.schema.names if may_nest(batch[name]))
                byte_range = slice(file.tell(), file.tell() + file.write(batch.serialize()))
                self._blocks.append(_Block(byte_range, batch.schema, len(objects)))
            file.flush()
            # The map outlives the file. Python's mmap would hold a descriptor for each of a log's
            # files.
            with pa.memory_map(file.name) as stored:
                self._parsed_rows = stored.read_buffer()
        self.columns = list(map(encodable, names))
        self.rows = sum(block.rows for block in self._blocks)

    def __getstate__(self) -> dict[str, Any]:
        """A profile's cells take their part to the other workers, which need only `place`."""
        return self.__dict__ | {"_parsed_rows": None}

    def nested_columns(self) -> list[str]:
        return [name for name in self.columns if name in self._nested]

    def place(self, row: int) -> str:
        with self._records() as records:
            next(islice(records, row, None))
            on_line = f"{self.name}, line {records.line:,}"
            return on_line if records.line > row else f"{on_line}, record {row + 1:,}"

    def pieces(self, columns: Sequence[str]) -> Iterator[Piece]:
        return (partial(self._read, block, columns or self.columns[:1]) for block in self._blocks)

    def _read(self, block: _Block, names: Sequence[str]) -> pa.RecordBatch:
        batch = pa.ipc.read_record_batch(self._parsed_rows[block.byte_range], block.schema)
        present, absent = set(block.schema.names), pa.nulls(block.rows, pa.string())
        return pa.record_batch({name: batch[name] if name in present else absent for name in names})

    @contextmanager
    def _records(self) -> Iterator[JsonRecords]:
        is_lines = not {".jsonl", ".ndjson"}.isdisjoint(map(str.lower, self.path.suffixes))
        with self.open_text() as file:
            yield JsonRecords(file, self.name, is_lines=is_lines)

    def _chunks(self) -> Iterator[list[Record]]:
        objects, end = [], LONGEST_LINE
        with self._records() as records:
            for record in records:
                objects.append(record)
                if records.characters > end:
                    yield objects
                    objects, end = [], records.characters + LONGEST_LINE
        if objects:
            yield objects


def _array(values: list[Any]) -> pa.Array:
    if isinstance(next((value for value in values if value is not None), None), bool):
        with suppress(pa.ArrowException):
            return pa.array(values, pa.bool_())
    return cell_array(values)

"""JSON Lines: one object a line. Values are kept as text, as in a CSV file."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import pyarrow as pa

from esmm.data.lists import ESCAPES
from esmm.data.readers.part import MOST_COLUMNS, Piece
from esmm.data.readers.textfile import LONGEST_LINE, TextPart
from esmm.errors import DataError, excerpt
from esmm.files import Scratch

# Numbers stay as written, so that neither a 64-bit id nor a late 1.6 among integers is rounded.
_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str).decode


class _Block(NamedTuple):
    at: slice
    schema: pa.Schema
    rows: int


class JsonLinesPart(TextPart):
    """Python parses it, which is slow. So that is done once, into a temporary file."""

    def __init__(self, path: Path, encoding: str | None, scratch: Path | None) -> None:
        super().__init__(path, encoding)
        names: dict[str, None] = {}
        with Scratch(scratch) as space:
            (folder := space.unused_name()).mkdir(mode=0o700)
            file, self._blocks = space.enter_context((folder / "rows").open("wb")), []
            for objects in self._chunks():
                # Writers leave out a key whose value is missing, so any line may bring a new one.
                names |= (keys := dict.fromkeys(chain.from_iterable(objects)))
                if len(names) > MOST_COLUMNS:  # the log refuses it
                    break
                batch = pa.record_batch({k: _array([own.get(k) for own in objects]) for k in keys})
                at = slice(file.tell(), file.tell() + file.write(batch.serialize()))
                self._blocks.append(_Block(at, batch.schema, len(objects)))
            file.flush()
            # The map outlives the file. Python's own would keep it open, and a log may have many.
            with pa.memory_map(file.name) as stored:
                self._stored = stored.read_buffer()
        self.columns, self.rows = list(names), sum(block.rows for block in self._blocks)

    def pieces(self, columns: Sequence[str]) -> Iterator[Piece]:
        return (partial(self._read, block, columns or self.columns[:1]) for block in self._blocks)

    def _read(self, block: _Block, names: Sequence[str]) -> pa.RecordBatch:
        batch = pa.ipc.read_record_batch(self._stored[block.at], block.schema)
        own, absent = set(block.schema.names), pa.nulls(block.rows, pa.string())
        return pa.record_batch({name: batch[name] if name in own else absent for name in names})

    def _chunks(self) -> Iterator[list[dict[str, Any]]]:
        objects, size = [], 0
        for number, line in self.filled_lines():
            try:
                record = _decode(line)
            except (ValueError, RecursionError):
                self._refuse(number, line)
            if not isinstance(record, dict):
                self._refuse(number, line)
            objects.append(record)
            size += len(line)
            if size > LONGEST_LINE:
                yield objects
                objects, size = [], 0
        if objects:
            yield objects

    def _refuse(self, number: int, line: str) -> NoReturn:
        raise DataError(
            f"{self.name}, line {number:,}: {excerpt(line.strip())} is not one whole JSON object. "
            "Write one object on each line, and nothing else."
        ) from None


def _array(values: list[Any]) -> pa.Array:
    for kind in (pa.string(), pa.bool_()):
        try:
            return pa.array(values, kind)
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            continue
    return pa.array(map(as_text, values), pa.string())


def as_text(value: Any) -> str | None:
    """An array becomes a list's text, and an object a weighted list's."""
    if isinstance(value, dict):
        value = [f"{name}:{weight}" for name, weight in value.items()]
    if isinstance(value, list):
        return f"[{'|'.join(str(item).translate(ESCAPES) for item in value if item is not None)}]"
    return None if value is None else str(value)

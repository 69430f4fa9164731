"""From a request's body to a batch of columns, or to a refusal that names the row and column."""

import re
from collections.abc import AsyncIterator
from operator import itemgetter
from typing import Any

import numpy as np
import pydantic_core

from esmm.data.columns import Batch, Column, Names
from esmm.data.readers.frames import from_values
from esmm.errors import DataError, excerpt
from esmm.model.model import Model

MOST_BYTES, MOST_ROWS = 16 << 20, 10_000
MOST_CONTEXT = 64 << 20  # bytes, once it is repeated for each row
_STRINGS = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_SHAPE = 'Send {"rows": [{column: value, ...}, ...]}, with an optional "context": {column: value}.'

Row = dict[str, Any]


class TooLargeError(DataError):
    """A request is past a limit."""


class MalformedError(DataError):
    """A body is not JSON."""


async def read_body(length: str | None, chunks: AsyncIterator[bytes]) -> bytes:
    """It stops as soon as the body shows itself to be too large."""
    too_long = TooLargeError(f"A body may have {MOST_BYTES >> 20} MB. Send fewer rows at a time.")
    if int(length or 0) > MOST_BYTES:
        raise too_long
    body, braces, looked_at = bytearray(), 0, 0
    async for chunk in chunks:
        body += chunk
        braces += chunk.count(b"{")
        if len(body) > MOST_BYTES:
            raise too_long
        if braces > MOST_ROWS and len(body) > 1.5 * looked_at:
            _check_count(_rows_begun(body))
            looked_at = len(body)
    return bytes(body)


def parse(body: bytes) -> tuple[list[Row], Row]:
    """The rows and the context."""
    try:
        request = pydantic_core.from_json(body)
    except ValueError as error:
        raise MalformedError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(request, dict) or not isinstance(rows := request.get("rows"), list):
        raise DataError(f"The body has no list of rows. {_SHAPE}")
    context = request.get("context")
    if not isinstance(context, dict | None):
        raise DataError(f"The context is not an object. {_SHAPE}")
    for key in request.keys() - {"rows", "context"}:
        raise DataError(f"The body has an unknown key, {excerpt(key)}. {_SHAPE}")
    _check_count(len(rows))
    if set(map(type, rows)) - {dict}:
        index = next(at for at, row in enumerate(rows) if not isinstance(row, dict))
        raise DataError(f"{_place(index)} is not an object. {_SHAPE}")
    if context and len(pydantic_core.to_json(context)) * len(rows) > MOST_CONTEXT:
        raise TooLargeError(f"The context times the rows may come to {MOST_CONTEXT >> 20} MB.")
    return rows, context or {}


def batch_of(rows: list[Row], context: Row, model: Model) -> tuple[Batch, set[str]]:
    """Also the columns that came from the context alone. A row's own value goes before that."""
    own, given = Names(set().union(*rows)), Names(context)
    columns, shared, needed = {}, set(), model.columns
    keys = Names(name for side in model.sides for name in side.key)
    for name in (*needed, *model.encoder.optional_columns):
        in_rows, in_context = own.find(name), given.find(name)
        if in_rows is None and in_context is not None:
            values, role = from_values([context[in_context]]), needed.get(name)
            if role is None or role.kind == "list" or keys.find(name):
                values = values.take(np.zeros(len(rows), np.int32))
            columns[name] = Column(name, values, lambda _: "the context")
            shared.add(name)
        elif in_rows is not None or name in needed:
            try:
                cells = list(map(itemgetter(in_rows or name), rows))
            except KeyError:
                default = (
                    {}
                    if in_context is None and name in needed
                    else {name: context.get(in_context or name)}
                )
                cells = [_cell(row, index, name, default) for index, row in enumerate(rows)]
            columns[name] = Column(name, from_values(cells), _place, unrelated=True)
    return Batch(columns, 0, len(rows)), shared


def _cell(row: Row, index: int, name: str, default: Row) -> Any:
    if (key := Names(row).find(name)) is not None:
        return row[key]
    if not default:
        raise DataError(f"{_place(index)} has no column {name!r}. Give null for a missing value.")
    return default[name]


def _place(index: int) -> str:
    return f"row {index} (from 0)"


def _check_count(rows: int) -> None:
    if rows > MOST_ROWS:
        raise TooLargeError(f"A request may have {MOST_ROWS:,} rows. Send fewer at a time.")


def _rows_begun(body: bytearray) -> int:
    """In the beginning of a body: the objects that open in a list in the outermost object."""
    marks = np.frombuffer(re.sub(rb"[^][{}]+", b"", _STRINGS.sub(b"", body)), np.uint8)
    depth = np.where(np.isin(marks, list(b"[{")), np.int8(1), np.int8(-1)).cumsum(dtype=np.int32)
    return int(((marks == ord("{")) & (depth == 3)).sum())

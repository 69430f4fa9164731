"""From a request's body to a batch of columns, or to a refusal that names the row and column."""

import asyncio
import re
from collections.abc import AsyncIterator
from operator import itemgetter
from typing import Any

import numpy as np
import pydantic_core

from esmm.data.parsing.columns import Batch, Column, Names
from esmm.data.readers.frames import from_values
from esmm.data.records.nested import with_fields
from esmm.errors import DataError, excerpt
from esmm.features.given_lists import GivenLists
from esmm.model.model import Model

MOST_BYTES, MOST_ROWS = 16 << 20, 10_000
STALL_SECONDS = 8  # without a byte of a request that has begun
_ABSENT, _REQUIRED, _CONTEXT = object(), object(), "the context"
_STRINGS = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_SHAPE = 'Send {"rows": [{column: value, ...}, ...]}, with an optional "context": {column: value}.'

Row = dict[str, Any]


class TooLargeError(DataError):
    """A request is past a limit."""


class MalformedError(DataError):
    """A body is not JSON."""


class StalledError(DataError):
    """A client has stopped sending its body."""


async def read_body(length: str | None, chunks: AsyncIterator[bytes]) -> bytes:
    """It stops as soon as the body shows itself to be too large."""
    too_long = TooLargeError(f"A body may have {MOST_BYTES >> 20} MB. Send fewer rows at a time.")
    if int(length or 0) > MOST_BYTES:
        raise too_long
    body, braces, looked_at = bytearray(), 0, 0
    try:
        async with asyncio.timeout(STALL_SECONDS) as limit:
            async for chunk in chunks:
                body += chunk
                braces += chunk.count(b"{")
                if len(body) > MOST_BYTES:
                    raise too_long
                if braces > MOST_ROWS and len(body) > 1.5 * looked_at:
                    _check_count(_rows_begun(body))
                    looked_at = len(body)
                if chunk:  # a slow upload may take any time in all
                    limit.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
    except TimeoutError:
        raise StalledError(f"No part of the body came for {STALL_SECONDS} s.") from None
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
    return rows, context or {}


def batch_of(rows: list[Row], context: Row, model: Model) -> tuple[Batch, dict[str, GivenLists]]:
    """A row's own value goes before the context's. The context's lists come apart, and once."""
    own, given = Names(set().union(*rows)), Names(context)
    if any(own.find_holder(name) or given.find_holder(name) for name in model.nested_columns):
        rows, context = with_fields(rows, context, model.nested_columns, _place)
        own, given = Names(set().union(*rows)), Names(context)
    columns, lists, needed = {}, {}, model.columns
    # The parts of a key are joined row by row, unless the context alone has them all.
    row_keys = Names(n for side in model.sides if any(map(own.find, side.key)) for n in side.key)
    for name, role in (needed | model.optional_columns).items():
        in_rows, in_context = own.find(name), given.find(name)
        if in_context is None:
            if in_rows is not None or name in needed:
                default = _REQUIRED if name in needed else None
                columns[name] = _column(name, _cells(rows, in_rows or name, default))
            continue
        shared = context[in_context]
        cells = [] if in_rows is None else _cells(rows, in_rows, _ABSENT)
        if role is not None and role.kind == "list":
            lists[name] = _given_lists(name, shared, cells, len(rows))
        elif cells or row_keys.find(name):
            _check_repeats(name, shared, len(rows))
            cells = cells or [_ABSENT] * len(rows)
            columns[name] = _column(name, [shared if cell is _ABSENT else cell for cell in cells])
        else:
            columns[name] = Column(name, from_values([shared]), lambda _: _CONTEXT)
    return Batch(columns, 0, len(rows)), lists


def _cells(rows: list[Row], name: str, default: Any) -> list[Any]:
    try:
        return list(map(itemgetter(name), rows))
    except KeyError:
        keys = [Names(row).find(name) for row in rows]
    if default is _REQUIRED and None in keys:
        place = _place(keys.index(None))
        raise DataError(f"{place} has no column {name!r}. Give null for a missing value.")
    return [default if key is None else row[key] for row, key in zip(rows, keys, strict=True)]


def _column(name: str, cells: list[Any]) -> Column:
    return Column(name, from_values(cells), _place, unrelated=True)


def _given_lists(name: str, shared: Any, cells: list[Any], rows: int) -> GivenLists:
    """The context's list, and then those of the rows that have their own."""
    with_own = [row for row, cell in enumerate(cells) if cell is not _ABSENT]
    cell_of_row = np.zeros(rows, np.int64)
    cell_of_row[with_own] = 1 + np.arange(len(with_own))
    values = from_values([shared, *(cells[row] for row in with_own)])

    def place(cell: int) -> str:
        return _place(with_own[cell - 1]) if cell else _CONTEXT

    return GivenLists(Column(name, values, place, unrelated=True), cell_of_row)


def _check_repeats(name: str, value: Any, rows: int) -> None:
    if len(pydantic_core.to_json(value)) * rows > MOST_BYTES:
        raise TooLargeError(f"{_CONTEXT}, column {name!r}: it is too long for one id or number.")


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

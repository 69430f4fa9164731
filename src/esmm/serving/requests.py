"""Turns a request's body into a batch of columns. An error names the row and the column."""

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
from esmm.kinds import kind_of
from esmm.model.model import Model
from esmm.settings import MOST_EXPLAINED

MOST_BYTES, MOST_ROWS = 16 << 20, 10_000
STALL_SECONDS = 8  # how long to wait for the next byte of a request
_ABSENT, _REQUIRED, _CONTEXT = object(), object(), "the context"
_STRINGS = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_SHAPE = 'Send {"rows": [{column: value, ...}, ...]}, with an optional "context": {column: value}.'

Row = dict[str, Any]


class TooLargeError(DataError):
    """A request exceeds a size limit."""


class MalformedError(DataError):
    """A body is not JSON."""


class StalledError(DataError):
    """A client has stopped sending its body."""


async def read_body(length: str | None, chunks: AsyncIterator[bytes]) -> bytes:
    """Read a request's body, and stop as soon as it proves to be too large."""
    too_long = TooLargeError(f"A body may have {MOST_BYTES >> 20} MB. Send fewer rows at a time.")
    if int(length or 0) > MOST_BYTES:
        raise too_long
    body, braces, checked_bytes = bytearray(), 0, 0
    try:
        async with asyncio.timeout(STALL_SECONDS) as limit:
            async for chunk in chunks:
                body += chunk
                braces += chunk.count(b"{")
                if len(body) > MOST_BYTES:
                    raise too_long
                if braces > MOST_ROWS and len(body) > 1.5 * checked_bytes:
                    _check_count(_rows_begun(body))
                    checked_bytes = len(body)
                if chunk:  # a slow upload may take any total time, as long as data keeps coming
                    limit.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)
    except TimeoutError:
        raise StalledError(f"No part of the body came for {STALL_SECONDS} s.") from None
    return bytes(body)


def parse(body: bytes) -> tuple[list[Row], Row]:
    """Return the rows and the context of a request to /events."""
    return _rows_and_context(_decoded(body))


def parse_predict(body: bytes) -> tuple[list[Row], Row, int]:
    """Also returns how many contributions to give for each row."""
    request = _decoded(body)
    explained = request.pop("explain", None) if isinstance(request, dict) else None
    if (
        type(explained := 0 if explained is None else explained) is not int
        or not 0 <= explained <= MOST_EXPLAINED
    ):
        raise DataError(f'"explain" must be a whole number from 0 to {MOST_EXPLAINED}.')
    return *_rows_and_context(request), explained


def _decoded(body: bytes) -> Any:
    try:
        return pydantic_core.from_json(body)
    except ValueError as error:
        raise MalformedError(f"The body is not valid JSON: {error}.") from None


def _rows_and_context(request: Any) -> tuple[list[Row], Row]:
    if not isinstance(request, dict) or not isinstance(rows := request.get("rows"), list):
        raise DataError(f"The body has no list of rows. {_SHAPE}")
    context = request.get("context")
    if not isinstance(context, dict | None):
        raise DataError(f"The context is not an object. {_SHAPE}")
    for key in request.keys() - {"rows", "context"}:
        raise DataError(f"The body has an unknown key, {excerpt(key)}. {_SHAPE}")
    _check_count(len(rows))
    if set(map(type, rows)) - {dict}:
        index = next(index for index, row in enumerate(rows) if not isinstance(row, dict))
        raise DataError(f"{_place(index)} is not an object. {_SHAPE}")
    return rows, context or {}


def batch_of(rows: list[Row], context: Row, model: Model) -> tuple[Batch, dict[str, GivenLists]]:
    """Build a request's batch. A row's value takes precedence over the context's.

    The context's lists are returned separately, so that each is encoded once and not for each row.
    """
    rows, context = flattened(rows, context, model.nested_columns)
    row_names, context_names = Names(set().union(*rows)), Names(context)
    columns, lists, needed = {}, {}, model.columns
    # The parts of a key are joined row by row, unless the context alone has them all.
    row_keys = Names(
        n for side in model.sides if any(map(row_names.find, side.key)) for n in side.key
    )
    for name, role in (needed | model.optional_columns).items():
        in_rows, in_context = row_names.find(name), context_names.find(name)
        if in_context is None:
            if in_rows is not None or name in needed:
                default = _REQUIRED if name in needed else None
                columns[name] = _column(name, _cells(rows, in_rows or name, default))
            continue
        shared = context[in_context]
        cells = [] if in_rows is None else _cells(rows, in_rows, _ABSENT)
        if role is not None and kind_of(role).has_lists:
            lists[name] = _given_lists(name, shared, cells, len(rows))
        elif cells or row_keys.find(name):
            _check_repeats(name, shared, len(rows))
            cells = cells or [_ABSENT] * len(rows)
            columns[name] = _column(name, [shared if cell is _ABSENT else cell for cell in cells])
        else:
            columns[name] = Column(name, from_values([shared]), lambda _: _CONTEXT)
    return Batch(columns, 0, len(rows)), lists


def flattened(rows: list[Row], context: Row, fields: list[str]) -> tuple[list[Row], Row]:
    """Give a flat key to each of `fields` that the request holds in a record."""
    if fields and any(map(Names(set(context).union(*rows)).find_enclosing, fields)):
        return with_fields(rows, context, fields)
    return rows, context


def column_of(rows: list[Row], name: str, *, is_required: bool) -> Column:
    return _column(name, _cells(rows, name, _REQUIRED if is_required else None))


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
    """The first cell is the context's list, and the others are the lists that rows bring."""
    rows_with_list = [row for row, cell in enumerate(cells) if cell is not _ABSENT]
    cell_of_row = np.zeros(rows, np.int64)
    cell_of_row[rows_with_list] = 1 + np.arange(len(rows_with_list))
    values = from_values([shared, *(cells[row] for row in rows_with_list)])

    def place(cell: int) -> str:
        return _place(rows_with_list[cell - 1]) if cell else _CONTEXT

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
    """Count the rows in a partial body: the objects that open in a list of the outermost object."""
    marks = np.frombuffer(re.sub(rb"[^][{}]+", b"", _STRINGS.sub(b"", body)), np.uint8)
    depth = np.where(np.isin(marks, list(b"[{")), np.int8(1), np.int8(-1)).cumsum(dtype=np.int32)
    opened, closed = (marks == ord("[")) & (depth == 2), (marks == ord("]")) & (depth == 1)
    is_in_list = opened.cumsum(dtype=np.int32) > closed.cumsum(dtype=np.int32)
    return int(((marks == ord("{")) & (depth == 3) & is_in_list).sum())

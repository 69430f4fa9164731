"""The value types of settings. Each is parsed the same way from a flag, from TOML and in Python."""

import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, PlainSerializer


class KeyedTable(NamedTuple):
    """A table, and the columns on which its rows match impressions."""

    table: Any  # a path or a frame; None in a stored model, where it was a frame
    keys: tuple[str, ...]  # a side table's last key may end in @TIME


def key_readings(keys: Sequence[str]) -> list[tuple[tuple[str, ...], str | None]]:
    """List the ways to read KEY[,KEY][@TIME] as a key and a time. A column's name may contain @."""
    last = keys[-1] if keys else ""
    marks = [index for index, character in enumerate(last) if character == "@"]
    return [(tuple(keys), None), *(((*keys[:-1], last[:at]), last[at + 1 :]) for at in marks)]


def many(value: Any) -> Any:
    """Accept a single value where a list is expected."""
    return [value] if isinstance(value, str | int) else value


def comma_separated(value: Any) -> Any:
    return value.split(",") if isinstance(value, str) else many(value)


def keyed_tables(value: Any) -> Any:
    """Accept a single table with its key where a list is expected. 'TABLE:KEY' has a colon."""
    is_pair = isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], str)
    return [value] if is_pair and ":" not in value[1] else many(value)


def _keyed_table(value: Any) -> Any:
    if isinstance(value, str):
        value = value.rpartition(":")[::2]
        if not all(value) or value[1].startswith("//"):  # The colon may be a URL's.
            raise ValueError("write it with its key after a colon, as in NAME:KEY or NAME:KEY,KEY")
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError("give 'TABLE:KEY', or a pair of a table and its key")
    return KeyedTable(value[0], comma_separated(value[1]))


def _without_frame(keyed: KeyedTable) -> tuple[str | None, tuple[str, ...]]:
    return str(keyed.table) if isinstance(keyed.table, str | os.PathLike) else None, keyed.keys


def as_text(value: Any) -> Any:
    return None if value is None else str(value)  # TOML and Python may give a datetime


def dims(value: Any) -> Any:
    """Parse the entries N and COL=N into a dict from column to embedding size."""
    if isinstance(value, Mapping):
        return value
    widths: dict[str, str] = {}
    for entry in many(value):
        column, _, width = str(entry).rpartition("=")
        if widths.setdefault(column, width) != width:
            raise ValueError("a column has one width in a run, so give N once and each COL=N once")
    return widths


def named_columns(value: Any) -> Any:
    """Parse NAME=COL,NAME=COL into a dict."""
    if isinstance(value, Mapping):
        return value
    pairs = [str(entry).split("=", 1) for entry in comma_separated(value)]
    if any(len(pair) < 2 for pair in pairs) or len(dict(pairs)) < len(pairs):
        raise ValueError("write it as pctr=COL,pcvr=COL, with each score once")
    return {name.strip(): column for name, column in pairs}


Names = Annotated[tuple[str, ...], BeforeValidator(many)]
Keyed = Annotated[KeyedTable, BeforeValidator(_keyed_table), PlainSerializer(_without_frame)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Flag(NamedTuple):
    """How a setting appears on the command line."""

    group: str
    placeholder: str
    repeats: bool = False

"""Finds the fields of records by paths such as `user.device.os`.

The name alone says how a column is read. So a model that has `prefs` as a weighted list reads the
object whole, and one that has `prefs.sport` reads that field.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.columns import Column, Names, enclosing_names
from esmm.data.parsing.lists import is_list
from esmm.data.parsing.text import Distinct, as_numpy, normalize_text
from esmm.data.parsing.types import decoded, normalize_type
from esmm.data.records.objects import as_object, holds_objects, is_list_of_objects, undivided

Row = dict[str, Any]


def may_be_field(name: str) -> bool:
    return "." in name


def first_step(names: Names, path: str) -> tuple[str, str] | None:
    """Return the one of `names` that `path` is or lies in, and the rest, such as "" or ".os"."""
    for holder in enclosing_names(path):
        if (name := names.find(holder)) is not None:
            return name, path[len(holder) :]
    return None


class FieldOfLists(Column):
    """A field of a list of records. Its own lists have one entry for each record."""


class Pairs(NamedTuple):
    """The keys and values of a column of objects or maps, end to end."""

    rows: NDArray[np.int64]
    keys: Distinct
    values: pa.Array

    @classmethod
    def of(cls, array: pa.Array) -> "Pairs | None":
        lists = array.flatten()[1] if holds_objects(array) else array
        if isinstance(lists, pa.StructArray) or not is_list((lists := normalize_type(lists)).type):
            return None
        kind = lists.type.value_type
        if not (pa.types.is_struct(kind) and sorted(kind.names) == ["key", "value"]):
            return None
        lengths, pairs = as_numpy(pc.list_value_length(lists).fill_null(0)), lists.flatten()
        keys, values = (pc.struct_field(pairs, name) for name in ("key", "value"))
        keys = Distinct.of(normalize_type(keys).cast(pa.string()).fill_null(""))
        return cls(np.arange(len(lists)).repeat(lengths), keys, values)


def by_field(array: pa.Array) -> pa.StructArray | None:
    """Turn a list of records, such as a basket's items, into a record with a list per field."""
    if isinstance(array, pa.StructArray) or not is_list((lists := normalize_type(array)).type):
        return None
    if not pa.types.is_struct(kind := lists.type.value_type) or not kind.names:
        return None
    fields = [
        pa.LargeListArray.from_arrays(lists.offsets, values) for values in lists.values.flatten()
    ]
    return pa.StructArray.from_arrays(fields, kind.names, mask=lists.is_null())


def not_records(array: pa.Array) -> NDArray[np.bool_]:
    """In a column that is not typed as records, mark the present cells that are no objects."""
    values = normalize_type(undivided(array))
    if isinstance(values, pa.StringArray):
        values = normalize_text(pc.if_else(pc.equal(values, "[]"), None, values), numeric=True)
    elif is_list(values.type):
        return as_numpy(pc.list_value_length(values).fill_null(0)) > 0
    is_set = ~as_numpy(values.is_null(nan_is_null=True))
    return is_set & as_numpy(array.flatten()[1].is_null()) if holds_objects(array) else is_set


class Nested:
    """One batch's column, taken apart as far as the names asked for go. Each step is done once."""

    def __init__(self, column: Column) -> None:
        self.column = column
        self._fields: dict[str, Nested] = {}

    def inner(self, rest: str) -> Column:
        """Follow the path that `first_step` gave. A field that no row has is missing in all."""
        column = self.column
        if not rest:
            return replace(column, original=undivided(column.original))
        if not (step := first_step(self._keys, rest[1:])):
            missing = pa.nulls(len(column), pa.string())
            return replace(column, name=column.name + rest, original=missing)
        key, rest = step
        if key not in self._fields:
            column_type = FieldOfLists if self._is_listed else type(column)
            spelling = column.decimal_comma, column.date_order, column.unrelated
            field = column_type(f"{column.name}.{key}", self._field(key), column.place, *spelling)
            self._fields[key] = Nested(field)
        return self._fields[key].inner(rest)

    @cached_property
    def _is_listed(self) -> bool:
        array = decoded(self.column.original)
        if holds_objects(array):
            return is_list_of_objects(array)
        return not isinstance(array, pa.StructArray)

    @cached_property
    def _records(self) -> pa.StructArray | Pairs | None:
        array = decoded(self.column.original)
        if not holds_objects(array):
            if isinstance(array, pa.StructArray):
                return array
            if pairs := Pairs.of(array):
                return pairs
            if (lists := by_field(array)) is not None:
                return lists
        self.inner("").refuse(
            not_records(array), "is not a record, as other values are. Give null for a missing one."
        )
        return Pairs.of(array)

    @cached_property
    def _keys(self) -> Names:
        if isinstance(records := self._records, Pairs):
            return Names(records.keys.values.to_pylist())
        return Names([] if records is None else records.type.names)

    def _field(self, key: str) -> pa.Array:
        records = self._records
        if isinstance(records, pa.StructArray):
            return pc.struct_field(records, [records.type.names.index(key)])
        assert records is not None
        positions = np.full(len(self.column), -1)
        chosen = np.flatnonzero(records.keys.of_row == list(self._keys.exact).index(key))
        positions[records.rows[chosen]] = chosen
        return records.values.take(pa.array(positions, mask=positions < 0))


def with_fields(rows: list[Row], context: Row, fields: Collection[str]) -> tuple[list[Row], Row]:
    """Give a request a flat key for each of `fields` that its records hold.

    As in a file, a field that only some of the records leave out is missing there, unless the
    context has it.
    """
    [context] = _flattened([context], fields, {})
    return _flattened(rows, fields, context), context


_ABSENT, _LEFT_OUT = object(), object()  # a row has no such record; its record has no such field


def _is_given(value: Any) -> bool:
    return value is not _ABSENT and value is not _LEFT_OUT


def _flattened(rows: list[Row], fields: Collection[str], context: Row) -> list[Row]:
    in_rows, in_context = Names(set().union(*rows)), Names(context)
    flat = [dict(row) for row in rows]
    for name in fields:
        values = [_value(row, name) for row in rows]
        has_some = any(map(_is_given, values))
        left_out = None if has_some and not in_context.find(name) else _ABSENT
        key = in_rows.find(name) or name
        for row, value in zip(flat, values, strict=True):
            if (value := left_out if value is _LEFT_OUT else value) is not _ABSENT:
                row.setdefault(key, value)
    return flat


def _value(record: Mapping[str, Any], path: str, absent: object = _ABSENT) -> Any:
    if path in record:
        return record[path]
    head, _, tail = path.partition(".")
    step = (head, f".{tail}") if head in record else first_step(Names(record), path)
    if step is None:
        return absent
    value, rest = record[step[0]], step[1]
    if not rest:
        return value
    if value in (None, "", {}, []):
        return None
    if (inner := as_object(value)) is None:
        return _ABSENT
    # A list of keys and values holds only those keys that apply to the row.
    return _value(inner, rest[1:], _LEFT_OUT if inner is value else None)

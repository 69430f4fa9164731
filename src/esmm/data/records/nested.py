"""The fields of records and the entries of vectors, found by names such as `user.vector[3]`.

The name alone says how a column is read. So a model that has `prefs` as a weighted list reads the
object whole, and one that has `prefs.sport` reads that field.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.columns import Column, Names, holders
from esmm.data.parsing.lists import is_list
from esmm.data.parsing.text import Distinct, as_numpy, tidy
from esmm.data.parsing.types import decoded, plain
from esmm.data.records.objects import as_object, holds_objects, text_array, undivided
from esmm.data.records.vectors import vector_entries

Row = dict[str, Any]


def may_be_field(name: str) -> bool:
    return "." in name or "[" in name


def first_step(names: Names, path: str) -> tuple[str, str] | None:
    """The one of `names` that `path` is or lies in, and the rest: "", ".os" or "[3]"."""
    for holder in holders(path):
        if (name := names.find(holder)) is not None:
            return name, path[len(holder) :]
    return None


def entry_index(rest: str) -> int | None:
    """3 for "[3]"."""
    return int(rest[1:-1]) if rest[:1] + rest[-1:] == "[]" and rest[1:-1].isdecimal() else None


class Pairs(NamedTuple):
    """The keys and values of a column of objects or maps, end to end."""

    rows: NDArray[np.int64]
    keys: Distinct
    values: pa.Array

    @classmethod
    def of(cls, array: pa.Array) -> "Pairs | None":
        lists = array.flatten()[1] if holds_objects(array) else array
        if isinstance(lists, pa.StructArray) or not is_list((lists := plain(lists)).type):
            return None
        kind = lists.type.value_type
        if not (pa.types.is_struct(kind) and sorted(kind.names) == ["key", "value"]):
            return None
        lengths, pairs = as_numpy(pc.list_value_length(lists).fill_null(0)), lists.flatten()
        keys, values = (pc.struct_field(pairs, name) for name in ("key", "value"))
        keys = Distinct.of(plain(keys).cast(pa.string()).fill_null(""))
        return cls(np.arange(len(lists)).repeat(lengths), keys, values)


def by_field(array: pa.Array) -> pa.StructArray | None:
    """A list of records, such as a basket's items, as a record with a list for each field."""
    if isinstance(array, pa.StructArray) or not is_list((lists := plain(array)).type):
        return None
    if not pa.types.is_struct(kind := lists.type.value_type) or not kind.names:
        return None
    fields = [
        pa.LargeListArray.from_arrays(lists.offsets, values) for values in lists.values.flatten()
    ]
    return pa.StructArray.from_arrays(fields, kind.names, mask=lists.is_null())


def not_records(array: pa.Array) -> NDArray[np.bool_]:
    """Of a column that is not typed as records: the rows with neither an object nor a gap."""
    values = plain(undivided(array))
    if isinstance(values, pa.StringArray):
        values = tidy(pc.if_else(pc.equal(values, "[]"), None, values), amounts=True)
    elif is_list(values.type):
        return as_numpy(pc.list_value_length(values).fill_null(0)) > 0
    is_set = ~as_numpy(values.is_null(nan_is_null=True))
    return is_set & as_numpy(array.flatten()[1].is_null()) if holds_objects(array) else is_set


class Nested:
    """One batch's column, taken apart as far as the names asked for go. Each step is done once."""

    def __init__(self, column: Column) -> None:
        self.column = column
        self._fields: dict[str, Nested] = {}
        self._entries: dict[int, NDArray[np.float64]] = {}  # by the vectors' length

    def inner(self, rest: str, vector_length: int | None) -> Column:
        """`rest` is what `first_step` gave. A field that no row has is missing in all."""
        column = self.column
        if not rest:
            return replace(column, original=undivided(column.original))
        if (index := entry_index(rest)) is not None:
            length = max(vector_length or 0, index + 1)
            if length not in self._entries:
                self._entries[length] = vector_entries(self.inner("", None), length)
            values = pa.array(self._entries[length][index], from_pandas=True)
        elif step := first_step(self._keys, rest[1:]):
            key, rest = step
            if key not in self._fields:
                field = replace(column, name=f"{column.name}.{key}", original=self._field(key))
                self._fields[key] = Nested(field)
            return self._fields[key].inner(rest, vector_length)
        else:
            values = pa.nulls(len(column), pa.string())
        return replace(column, name=column.name + rest, original=values)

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
        self.inner("", None).refuse(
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
        places = np.full(len(self.column), -1)
        chosen = np.flatnonzero(records.keys.of_row == list(self._keys.exact).index(key))
        places[records.rows[chosen]] = chosen
        return records.values.take(pa.array(places, mask=places < 0))


def with_fields(
    rows: list[Row], context: Row, fields: Mapping[str, int | None], place: Callable[[int], str]
) -> tuple[list[Row], Row]:
    """A request, with a flat key for each of `fields` that its records and vectors hold.

    `fields` gives the length of each entry's vector. As in a file, a field that only some of the
    records leave out is missing there, unless the context has it.
    """
    [context] = _flattened([context], fields, {}, lambda _: "the context")
    return _flattened(rows, fields, context, place), context


_ABSENT, _LEFT_OUT = object(), object()  # a row has no such record; its record has no such field


def _is_given(value: Any) -> bool:
    return value is not _ABSENT and value is not _LEFT_OUT


def _flattened(
    rows: list[Row], fields: Mapping[str, int | None], context: Row, place: Callable[[int], str]
) -> list[Row]:
    given, shared = Names(set().union(*rows)), Names(context)
    flat, vectors = [dict(row) for row in rows], dict[str, tuple[list[Any], Any]]()
    for name, length in fields.items():
        holder, bracket, index = name.rpartition("[")
        if length and bracket:
            if holder not in vectors:
                vectors[holder] = _vectors(rows, holder, length, place)
            cells, matrix = vectors[holder]
            entries = zip(cells, matrix[int(index[:-1])].tolist(), strict=True)
            values = [entry if _is_given(cell) else cell for cell, entry in entries]
        else:
            values = [_value(row, name) for row in rows]
        has_some = any(map(_is_given, values))
        left_out = None if has_some and not shared.find(name) else _ABSENT
        key = given.find(name) or name
        for row, value in zip(flat, values, strict=True):
            if (value := left_out if value is _LEFT_OUT else value) is not _ABSENT:
                row.setdefault(key, value)
    return flat


def _vectors(
    rows: list[Row], name: str, length: int, place: Callable[[int], str]
) -> tuple[list[Any], NDArray[np.float64]]:
    cells = [_value(row, name) for row in rows]
    given = [cell if _is_given(cell) else None for cell in cells]
    try:
        array = pa.array(given, pa.large_list(pa.float64()))
    except (pa.ArrowException, OverflowError):  # text, or a fault that needs its place
        array = text_array(given)
    return cells, vector_entries(Column(name, array, place), length)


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

"""Decides which columns a nested column gives: a record's fields, or else the column itself."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from esmm.data.parsing.columns import Column, Names, enclosing_names
from esmm.data.parsing.numbers import try_numbers
from esmm.data.parsing.types import decoded
from esmm.data.records.nested import Pairs, by_field, first_step, not_records
from esmm.data.records.objects import DEEPEST, holds_objects, is_list_of_objects
from esmm.runtime import progress
from esmm.settings import Settings

SAMPLE = 1000  # the rows of a frame that show whether a column is nested
MOST_FIELDS = 1000
MOST_OPTIONAL_FIELDS = 100
FIXED = 0.99  # the share of objects that have a fixed key


def may_nest(array: pa.Array) -> bool:
    """Whether a column's type allows it to hold records."""
    with suppress(pa.ArrowException):  # that is reported if the column is used
        return bool(pa.types.is_nested(decoded(array).type))
    return False


def _is_weighted_list(lists: pa.StructArray) -> bool:
    """Whether the fields are an id and its weight."""
    if len(lists.type) != 2:
        return False
    weights = lists.field(1).values
    return not (pa.types.is_nested(weights.type) or try_numbers(Column("", weights)).bad.any())


class Overrides:
    """What the settings say about nested columns."""

    def __init__(self, settings: Settings | None) -> None:
        def names(*options: str) -> list[str]:
            values = [getattr(settings, option, None) or () for option in options]
            return [n for value in values for n in ([value] if isinstance(value, str) else value)]

        self.lists, self.numeric = Names(names("list")), Names(names("numeric"))
        self.ignored = Names(names("ignore"))
        named = names("click", "conversion", "action", "converted_at", "weight", "time", "group")
        named += names("position", "feature", "ignore", "categorical", "numeric", "list")
        named += names("text", "vector")
        tables = settings and (settings.clicks, settings.conversions, *settings.join)
        keys = [key for table in tables or () if table for key in table.keys]
        named += [*keys, *(key.rpartition("@")[2] for key in keys)]
        # A column with a field that the user names is a record, whatever its keys are.
        self.records = Names(holder for name in named for holder in list(enclosing_names(name))[1:])


@dataclass
class Layout:
    """What the rows so far show of a column, or of a field in one."""

    name: str
    overrides: Overrides
    depth: int = 0
    fields: dict[str, "Layout"] = field(default_factory=dict)
    key_counts: Counter[str] = field(default_factory=Counter)
    objects: int = 0  # objects with at least one key
    others: int = 0  # values that are neither objects nor missing
    is_struct: bool = False
    is_map: bool = False  # typed pairs of a key and a value
    is_listed: bool = False  # written as a list of records, so keys and lengths vary by design
    has_text: bool = False  # some value is no number, and so no weight

    def add(self, array: pa.Array) -> None:
        array = decoded(array)
        if isinstance(array, pa.StructArray) and not holds_objects(array):
            self._add_struct(array)
        elif pairs := Pairs.of(array):
            self._add_pairs(array, pairs)
        elif (lists := by_field(array)) is not None and not _is_weighted_list(lists):
            self.is_listed = True
            self._add_struct(lists)
        else:
            self.others += int(not_records(array).sum())

    @property
    def is_settled(self) -> bool:
        """Whether further rows can't change the layout. A later object may bring a new key."""
        if len(self.key_counts) > MOST_FIELDS or self.depth > DEEPEST:
            return True
        if self.objects:
            return self.is_map and not self.has_text
        if self.is_struct:
            return all(inner.is_settled for inner in self.fields.values())
        return self.others > 0

    def columns(self) -> Iterator[str]:
        """Yield the names of the columns that this one gives."""
        name, overrides = self.name, self.overrides
        if overrides.lists.find(name):
            yield name
        elif self._is_record() and self.depth < DEEPEST:
            for inner in self.fields.values():
                yield from inner.columns()
        elif self._is_record():
            if not overrides.ignored.find_enclosing(name):
                progress.warn(
                    f"{name!r} is left out, since records may nest only {DEEPEST} deep. Move the "
                    "fields that matter up, or name it with --ignore."
                )
        else:
            yield name

    def find(self, rest: str) -> str | None:
        """Return the full name of the field that a path such as ".os" leads to in this column."""
        if not rest:
            return self.name
        if step := first_step(Names(self.fields), rest[1:]):
            return self.fields[step[0]].find(step[1])
        is_empty = not (self.is_struct or self.objects or self.others)
        has_any_key = (self.is_listed and not self.is_struct) or len(self.key_counts) > MOST_FIELDS
        return self.name + rest if is_empty or has_any_key else None

    def _is_record(self) -> bool:
        if self.is_struct:
            return True
        if not 0 < len(self.key_counts) <= MOST_FIELDS or self.others > self.objects:
            return False
        if self.overrides.records.find(self.name) or self.overrides.numeric.find(self.name):
            return True
        if self.is_map:
            return self.has_text
        if self.is_listed or (self.has_text and len(self.key_counts) <= MOST_OPTIONAL_FIELDS):
            return True
        fixed = sum(count >= FIXED * self.objects for count in self.key_counts.values())
        return fixed > len(self.key_counts) / 2

    def _add_struct(self, array: pa.StructArray) -> None:
        self.is_struct = True
        self._add_fields(zip(array.type.names, array.flatten(), strict=True))

    def _add_pairs(self, array: pa.Array, pairs: Pairs) -> None:
        keys, key_of_pair = pairs.keys.values.to_pylist(), pairs.keys.of_row
        counts = np.bincount(key_of_pair, minlength=len(keys))
        self.key_counts.update(dict(zip(keys, counts.tolist(), strict=True)))
        self.objects += int(np.count_nonzero(np.bincount(pairs.rows)))
        if holds_objects(array):
            self.others += int(not_records(array).sum())
            self.is_listed |= is_list_of_objects(array)
        else:
            self.is_map = self.is_listed = True
        if len(self.key_counts) > MOST_FIELDS:
            return
        values = decoded(pairs.values)
        if not self.has_text:
            is_nested = pa.types.is_nested(values.type)
            self.has_text = is_nested or bool(try_numbers(Column("", values)).bad.any())
        if self.has_text:
            values = values.take(key_of_pair.argsort(kind="stable"))
        self._add_fields(
            (key, values[end - count : end] if self.has_text else None)
            for key, end, count in zip(keys, counts.cumsum(), counts, strict=True)
        )

    def _add_fields(self, fields: Iterable[tuple[str, pa.Array | None]]) -> None:
        """As with columns, a name's case may differ between files, and a blank name is skipped."""
        known = Names(self.fields)
        for key, values in fields:
            if not (key := known.find(key) or key).strip():
                continue
            if key not in self.fields:
                self.fields[key] = Layout(f"{self.name}.{key}", self.overrides, self.depth + 1)
            if values is not None and self.depth < DEEPEST:
                self.fields[key].add(values)

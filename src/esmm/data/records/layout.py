"""Which columns a nested column gives: a record's fields, a vector's entries, or itself."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from esmm.data.parsing.columns import Column, Names, holders
from esmm.data.parsing.lists import is_list
from esmm.data.parsing.numbers import try_numbers
from esmm.data.parsing.text import as_numpy
from esmm.data.parsing.types import decoded, plain
from esmm.data.records.nested import Pairs, by_field, entry_index, first_step, not_records
from esmm.data.records.objects import DEEPEST, holds_objects, undivided
from esmm.data.records.vectors import may_be_vectors, usual_length
from esmm.runtime import progress
from esmm.settings import Settings

SAMPLE = 1000  # values that show whether a column holds vectors
MOST_FIELDS = 1000
MOST_OPTIONAL_FIELDS = 100
FIXED = 0.99  # the share of objects that have a fixed key


def first_values(array: pa.Array) -> pa.Array:
    array = decoded(array)
    if not array.null_count:
        return array[:SAMPLE]
    return array.take(np.flatnonzero(as_numpy(array.is_valid()))[:SAMPLE])


def may_nest(array: pa.Array) -> bool:
    """Whether a column is worth a closer look for records or vectors."""
    with suppress(pa.ArrowException):  # that is reported if the column is used
        return pa.types.is_nested(decoded(array).type) or may_be_vectors(plain(first_values(array)))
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
        self.categorical, self.ignored = Names(names("categorical")), Names(names("ignore"))
        named = names("click", "conversion", "action", "converted_at", "weight", "time", "group")
        named += names("position", "feature", "ignore", "categorical", "numeric", "list")
        tables = settings and (settings.clicks, settings.conversions, *settings.join)
        named += [key for table in tables or () if table for key in table.keys]
        # Those with a field that is named, and so are records whatever their keys.
        self.records = Names(holder for name in named for holder in list(holders(name))[1:])


@dataclass
class Layout:
    """What the rows so far show of a column, or of a field in one."""

    name: str
    overrides: Overrides
    depth: int = 0
    fields: dict[str, "Layout"] = field(default_factory=dict)
    key_counts: Counter[str] = field(default_factory=Counter)
    objects: int = 0  # with a key or more
    others: int = 0  # values that are neither objects nor gaps
    is_struct: bool = False
    is_map: bool = False  # typed pairs of a key and a value
    is_listed: bool = False  # written as a list of records, so keys and lengths vary by design
    in_list: bool = False  # it lies in such a list, and so is no vector
    has_text: bool = False  # some value is no number, and so no weight
    vector_length: int | None = None  # 0 if the values are no vectors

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
            if self.vector_length is None:
                self.vector_length = self._length(plain(first_values(array)))

    @property
    def is_settled(self) -> bool:
        """Whether more rows can't change it. Any later object may bring a new key."""
        if len(self.key_counts) > MOST_FIELDS or self.depth > DEEPEST:
            return True
        if self.objects:
            return self.is_map and not self.has_text
        if self.is_struct:
            return all(inner.is_settled for inner in self.fields.values())
        return self.vector_length is not None

    def columns(self) -> Iterator[tuple[str, int | None]]:
        """Each with the length of its vector, if it is an entry of one."""
        name, overrides = self.name, self.overrides
        is_ignored = overrides.ignored.find_holder(name)
        if overrides.lists.find(name):
            yield name, None
        elif self._is_record() and self.depth < DEEPEST:
            for inner in self.fields.values():
                yield from inner.columns()
        elif self._is_record():
            if not is_ignored:
                progress.warn(
                    f"{name!r} is left out, since records may nest only {DEEPEST} deep. Move the "
                    "fields that matter up, or name it with --ignore."
                )
        elif self.vector_length and not (is_ignored or overrides.categorical.find(name)):
            yield from ((f"{name}[{at}]", self.vector_length) for at in range(self.vector_length))
        else:
            yield name, None

    def find(self, rest: str) -> str | None:
        """The full name of what `rest`, such as ".os", names in this column."""
        if not rest or entry_index(rest) is not None:
            return self.name + rest
        if step := first_step(Names(self.fields), rest[1:]):
            return self.fields[step[0]].find(step[1])
        is_empty = not (self.is_struct or self.objects or self.others)
        has_any_key = (self.is_listed and not self.is_struct) or len(self.key_counts) > MOST_FIELDS
        return self.name + rest if rest[0] == "." and (is_empty or has_any_key) else None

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
        keys, of_pair = pairs.keys.values.to_pylist(), pairs.keys.of_row
        counts = np.bincount(of_pair, minlength=len(keys))
        self.key_counts.update(dict(zip(keys, counts.tolist(), strict=True)))
        self.objects += int(np.count_nonzero(np.bincount(pairs.rows)))
        if holds_objects(array):
            self.others += int(not_records(array).sum())
            self.is_listed |= bool(pc.starts_with(undivided(array), "[{").true_count)
        else:
            self.is_map = self.is_listed = True
        if len(self.key_counts) > MOST_FIELDS:
            return
        values = decoded(pairs.values)
        if not self.has_text:
            is_nested = pa.types.is_nested(values.type)
            self.has_text = is_nested or bool(try_numbers(Column("", values)).bad.any())
        if self.has_text:
            values = values.take(of_pair.argsort(kind="stable"))
        self._add_fields(
            (key, values[end - count : end] if self.has_text else None)
            for key, end, count in zip(keys, counts.cumsum(), counts, strict=True)
        )

    def _add_fields(self, fields: Iterable[tuple[str, pa.Array | None]]) -> None:
        """As with columns, letter case may differ between files, and one with no name is none."""
        known = Names(self.fields)
        for key, values in fields:
            if not (key := known.find(key) or key).strip():
                continue
            if key not in self.fields:
                self.fields[key] = Layout(f"{self.name}.{key}", self.overrides, self.depth + 1)
                self.fields[key].in_list = self.in_list or self.is_listed
            if values is not None and self.depth < DEEPEST:
                self.fields[key].add(values)

    def _length(self, values: pa.Array) -> int | None:
        if self.in_list:
            return 0
        if may_be_vectors(values):
            whole_numbers = self.overrides.numeric.find(self.name) is not None
            return usual_length(Column(self.name, values), whole_numbers=whole_numbers)
        may_come = isinstance(values, pa.StringArray) or is_list(values.type)
        return None if may_come and not self.others else 0

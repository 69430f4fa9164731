"""The fitted encoder: raw values to codes and normal scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.parsing.columns import Batch
from esmm.data.parsing.index import Index
from esmm.data.parsing.numbers import numbers
from esmm.features.encoded import Encoded, Ragged
from esmm.features.store import RaggedFile
from esmm.impressions.joined import records
from esmm.impressions.side_tables import SideTable
from esmm.jit import kernel
from esmm.kinds.roles import Role
from esmm.kinds.values import CYCLIC, Aspect, Values, is_shared, read_values
from esmm.runtime.files import Scratch
from esmm.runtime.threads import for_each

UNKNOWN = 0  # the code of every value that is not in its field's vocabulary
OPEN_ENDED = 200  # a field with more values than this will meet new ones


class TableKey(NamedTuple):
    """Fields that agree in this share an embedding table."""

    is_list: bool
    shared_side: int  # -1 where the ids lie in the impressions' own rows
    dim: int


@dataclass(frozen=True)
class Field:
    """Something that gets an embedding: a column's ids, or an aspect of a time."""

    role: Role
    aspect: Aspect
    dim: int
    vocabulary: pa.Array  # "" stands for a missing value, and a null for a code that is free

    @property
    def size(self) -> int:
        return len(self.vocabulary) + 1

    @property
    def count(self) -> int:
        return int(len(self.vocabulary) - self.vocabulary.null_count)

    @cached_property
    def table(self) -> TableKey:
        side = self.role.side if is_shared(self.role) else None
        return TableKey(self.role.kind == "list", -1 if side is None else side, self.dim)

    @cached_property
    def index(self) -> Index:
        return Index(self.vocabulary, self.role.name)

    @cached_property
    def missing_code(self) -> int:
        """-1 where gaps were too rare for a code of their own."""
        return int(self.index.codes(pa.array([""]))[0]) or -1

    @cached_property
    def cyclic_codes(self) -> NDArray[np.int32]:
        return self.index.codes(CYCLIC)

    def codes(self, values: Values) -> NDArray[np.int32]:
        ids = values.ids[self.aspect]
        return self.index.codes(ids) if self.aspect == "value" else self.cyclic_codes[ids.of_row]


@dataclass(frozen=True)
class Scale:
    """A column's amounts as normal scores, so that neither skew nor outliers matter."""

    role: Role
    knots: NDArray[np.float64]  # quantiles
    scores: NDArray[np.float64]
    has_gaps: bool

    def apply(self, values: Values) -> NDArray[np.float32]:
        assert values.amounts is not None
        return _interpolated(values.amounts, self.knots, self.scores)


@dataclass(frozen=True)
class Position:
    """The slots in which an impression can be shown."""

    column: str
    slots: NDArray[np.float64]  # in order; each stands for the positions up to the next

    def apply(self, batch: Batch) -> NDArray[np.uint8]:
        """The first slot, wherever the batch doesn't say."""
        if self.column not in batch.columns:
            return np.zeros(len(batch), np.uint8)
        shown = np.nan_to_num(numbers(batch[self.column]), nan=-np.inf)
        return self.slots[1:].searchsorted(shown, "right").astype(np.uint8)


@dataclass(frozen=True)
class Encoder:
    fields: Sequence[Field]  # in the order of their tables, so those with one id come first
    scales: Sequence[Scale]
    time: Role | None
    position: Position | None

    @cached_property
    def roles(self) -> list[Role]:
        """The columns that scoring needs."""
        used = [field.role for field in self.fields] + [scale.role for scale in self.scales]
        if self.time is not None and any(role.kind == "date" for role in used):
            used.append(self.time)
        return list(dict.fromkeys(used))

    @cached_property
    def _own_roles(self) -> list[Role]:
        return [role for role in self.roles if not is_shared(role)]

    @cached_property
    def singles(self) -> list[Field]:
        return [field for field in self.fields if not field.table.is_list]

    @cached_property
    def open_ended(self) -> NDArray[np.int64]:
        return np.flatnonzero([field.size > OPEN_ENDED for field in self.singles])

    @cached_property
    def missing_codes(self) -> NDArray[np.int32]:
        return np.array([field.missing_code for field in self.singles], np.int32)

    @cached_property
    def list_tables(self) -> dict[TableKey, list[Field]]:
        lists = self.fields[len(self.singles) :]
        return {key: list(run) for key, run in groupby(lists, lambda field: field.table)}

    @property
    def list_width(self) -> int:
        return sum(field.dim for field in self.fields[len(self.singles) :])

    @property
    def slots(self) -> int:
        return len(self.position.slots) if self.position else 1

    @cached_property
    def optional_columns(self) -> list[str]:
        return [self.position.column] if self.position else []

    def read(self, batch: Batch) -> dict[str, Values]:
        """Each column's ids and amounts, except for a side table's lists."""
        return read_values(self._own_roles, batch)

    def encode(
        self,
        batch: Batch,
        shared: Mapping[TableKey, Ragged],
        values: Mapping[str, Values] | None = None,
    ) -> Encoded:
        """`shared` is what `encode_shared` gave, and `values` what `read` gave, if it was called.

        A column that is no list or key may have one value, which then holds for all rows.
        """
        rows = len(batch)
        values = self.read(batch) if values is None else values
        codes = for_each(lambda field: field.codes(values[field.role.name]), self.singles, rows)
        scores = for_each(lambda scale: scale.apply(values[scale.role.name]), self.scales, rows)
        return Encoded(
            _side_by_side(codes, rows, np.int32),
            _side_by_side(scores, rows, np.float32),
            self.position.apply(batch) if self.position else np.zeros(rows, np.uint8),
            [
                shared[key]._replace(owners=batch.links[key.shared_side])
                if key in shared
                else _ragged(fields, values, rows)
                for key, fields in self.list_tables.items()
            ],
        )

    def encode_shared(self, sides: Sequence[SideTable], scratch: Scratch) -> dict[TableKey, Ragged]:
        """The side tables' lists, once for all the impressions that link to them."""
        shared = {}
        for key, fields in self.list_tables.items():
            if key.shared_side < 0:
                continue
            file, roles = RaggedFile(scratch), [field.role for field in fields]
            for batch in records("Encoding shared lists", sides[key.shared_side], roles):
                file.append(_ragged(fields, read_values(roles, batch), len(batch)))
            nothing = np.empty(0, np.int32), np.zeros(len(fields) + 1, np.int64)
            file.append(Ragged(len(fields), *nothing, np.empty(0, np.float32)))  # for unknown keys
            shared[key] = file.finish()
        return shared


@kernel
def _interpolated(
    amounts: NDArray[np.float32], knots: NDArray[np.float64], scores: NDArray[np.float64]
) -> NDArray[np.float32]:
    """As `numpy.interp`, whose search is several times slower on values in no order."""
    below, last = np.zeros(len(amounts), np.uint32), len(knots) - 1
    left = last
    while left > 1:  # all rows take each halving together, so that none waits for a branch
        half = np.uint32(left // 2)
        for row in range(len(amounts)):
            below[row] += half * np.uint32(knots[below[row] + half] <= amounts[row])
        left -= left // 2
    found = np.empty_like(amounts)
    for row, amount in enumerate(amounts):
        low, high = below[row], min(below[row] + 1, last)
        if amount <= knots[0] or amount >= knots[last]:
            found[row] = scores[0 if amount <= knots[0] else last]
        else:  # a gap comes here too, and stays one
            slope = (scores[high] - scores[low]) / (knots[high] - knots[low])
            found[row] = slope * (amount - knots[low]) + scores[low]
    return found


def _side_by_side(columns: Sequence[NDArray[Any]], rows: int, kind: type) -> NDArray[Any]:
    matrix: NDArray[Any] = np.empty((len(columns), rows), kind)
    for index, column in enumerate(columns):
        matrix[index] = column
    return np.ascontiguousarray(matrix.T)


def _ragged(fields: Sequence[Field], values: Mapping[str, Values], rows: int) -> Ragged:
    """The fields' lists, interleaved row by row."""
    codes = for_each(lambda field: field.codes(values[field.role.name]), fields, rows)
    lists = [found for field in fields if (found := values[field.role.name].lists) is not None]
    offsets = np.append(0, np.column_stack([found.lengths for found in lists]).cumsum())
    all_codes, weights = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.float32)
    for index, (lengths, _, own_weights) in enumerate(lists):
        shift = offsets[index : -1 : len(fields)] - (lengths.cumsum() - lengths)
        places = np.repeat(shift, lengths) + np.arange(len(own_weights))
        all_codes[places], weights[places] = codes[index], own_weights
    return Ragged(len(fields), all_codes, offsets, weights)

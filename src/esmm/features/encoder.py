"""The fitted encoder: raw values to codes and normal scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.columns import Batch
from esmm.data.ids import positions
from esmm.data.impressions import Impressions
from esmm.data.roles import Role
from esmm.data.threads import for_each
from esmm.features.encoded import Encoded, Ids
from esmm.features.store import IdsFile
from esmm.features.values import Aspect, Values, is_shared, read_values
from esmm.files import Scratch

UNKNOWN = 0  # the code of every value that is not in its field's vocabulary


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
    vocabulary: pa.Array  # sorted; "" stands for a missing value

    @property
    def size(self) -> int:
        return len(self.vocabulary) + 1

    @property
    def table(self) -> TableKey:
        side = self.role.side if is_shared(self.role) else None
        return TableKey(self.role.kind == "list", -1 if side is None else side, self.dim)

    def codes(self, values: Values) -> NDArray[np.int32]:
        distinct, of_row = values.ids[self.aspect]
        return (positions(distinct, self.vocabulary) + 1).astype(np.int32)[of_row]


@dataclass(frozen=True)
class Scale:
    """A column's amounts as normal scores, so that neither skew nor outliers matter."""

    role: Role
    knots: NDArray[np.float64]  # quantiles
    scores: NDArray[np.float64]
    has_gaps: bool

    def apply(self, values: Values) -> NDArray[np.float32]:
        assert values.amounts is not None
        scores = np.interp(values.amounts, self.knots, self.scores)
        return np.where(np.isnan(values.amounts), np.nan, scores).astype(np.float32)


@dataclass(frozen=True)
class Encoder:
    fields: Sequence[Field]  # in the order of their tables
    scales: Sequence[Scale]
    time: Role | None

    @cached_property
    def roles(self) -> list[Role]:
        """The columns that scoring needs."""
        used = [field.role for field in self.fields] + [scale.role for scale in self.scales]
        if self.time is not None and any(role.kind == "date" for role in used):
            used.append(self.time)
        return list(dict.fromkeys(used))

    @cached_property
    def tables(self) -> dict[TableKey, list[Field]]:
        return {key: list(run) for key, run in groupby(self.fields, lambda field: field.table)}

    def encode(self, batch: Batch, shared: Mapping[TableKey, Ids]) -> Encoded:
        """`shared` is what `encode_shared` gave."""
        values = read_values([role for role in self.roles if not is_shared(role)], batch)
        tables = [
            shared[key]._replace(owners=batch.links[key.shared_side])
            if key in shared
            else _table_ids(fields, values, len(batch))
            for key, fields in self.tables.items()
        ]
        scores = for_each(lambda s: s.apply(values[s.role.name]), self.scales, len(batch))
        numbers = np.column_stack(scores) if scores else np.empty((len(batch), 0), np.float32)
        return Encoded(tables, numbers)

    def encode_shared(
        self, impressions: Impressions, side: int, scratch: Scratch
    ) -> dict[TableKey, Ids]:
        """A side table's lists, once for all the impressions that link to them."""
        shared = {}
        for key, fields in self.tables.items():
            if key.shared_side != side:
                continue
            file, roles = IdsFile(scratch), [field.role for field in fields]
            for batch in impressions.records("Encoding shared lists", side, roles):
                file.append(_table_ids(fields, read_values(roles, batch), len(batch)))
            nothing = np.empty(0, np.int32), np.zeros(len(fields) + 1, np.int64)
            file.append(Ids(len(fields), *nothing, np.empty(0, np.float32)))  # for unknown keys
            shared[key] = file.finish()
        return shared


def _table_ids(fields: Sequence[Field], values: Mapping[str, Values], rows: int) -> Ids:
    codes = for_each(lambda field: field.codes(values[field.role.name]), fields, rows)
    lists = [found for field in fields if (found := values[field.role.name].lists) is not None]
    if not lists:
        return Ids(len(fields), np.column_stack(codes))
    offsets = np.append(0, np.column_stack([found.lengths for found in lists]).cumsum())
    all_codes, weights = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.float32)
    for index, (lengths, _, own_weights) in enumerate(lists):
        shift = offsets[index : -1 : len(fields)] - (lengths.cumsum() - lengths)
        places = np.repeat(shift, lengths) + np.arange(len(own_weights))
        all_codes[places], weights[places] = codes[index], own_weights
    return Ids(len(fields), all_codes, offsets, weights)

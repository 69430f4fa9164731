"""The fitted encoder, which turns raw columns into blocks: id fields, numeric inputs and id lists.

Each block is tagged with the role of its source column. The column's kind parses the cells, and the
encoder maps the ids to integer codes and the numbers to normal scores: their quantiles in the
training log, mapped to a standard normal.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.log import Log
from esmm.data.parsing.columns import Batch
from esmm.data.parsing.ids import canonical_ids
from esmm.data.parsing.index import Index
from esmm.data.parsing.numbers import numbers
from esmm.data.parsing.text import Distinct
from esmm.features.encoded import Encoded, Ragged
from esmm.features.hashes import Hashes, content_hash, id_hashes, name_hash
from esmm.features.requests import request_ids
from esmm.features.store import RaggedFile
from esmm.features.vectors import Projection
from esmm.impressions.joined import records
from esmm.impressions.side_tables import SideTable
from esmm.jit import kernel
from esmm.kinds import Aspect, Kind, Role, Values, is_shared, kind_of, read_values
from esmm.kinds.base import Times, Vectors
from esmm.kinds.graph import UNKNOWN as UNKNOWN
from esmm.runtime.files import Scratch
from esmm.runtime.threads import for_each

HIGH_CARDINALITY = 200  # above this size a field is high-cardinality: expect unseen ids in scoring


class TableKey(NamedTuple):
    """Fields with the same key share an embedding table."""

    is_list: bool
    shared_side: int  # the index of the side table that holds the lists, or -1 for other fields
    dim: int


@dataclass(frozen=True)
class Field:
    """Ids that get embeddings: a column's values, or an aspect of them such as a time's hour."""

    role: Role
    aspect: Aspect
    dim: int
    vocabulary: pa.Array  # "" is the missing value; a null is an id that an update dropped

    @property
    def size(self) -> int:
        """The number of codes, including code 0 for unknown ids."""
        return len(self.vocabulary) + 1

    @property
    def count(self) -> int:
        """The number of known ids."""
        return int(len(self.vocabulary) - self.vocabulary.null_count)

    @cached_property
    def kind(self) -> Kind:
        return kind_of(self.role)

    @cached_property
    def table(self) -> TableKey:
        side = self.role.side if is_shared(self.role) else None
        return TableKey(self.kind.is_list(self.aspect), -1 if side is None else side, self.dim)

    @cached_property
    def index(self) -> Index:
        repairs = self.kind.repairs_list_ids or not self.table.is_list
        return Index(self.vocabulary, self.role.name, repairs=repairs)

    @cached_property
    def missing_code(self) -> int:
        """The code of a missing value, or -1 if such values were too rare to get one."""
        return int(self.index.codes(pa.array([""]))[0]) or -1

    @cached_property
    def _fixed_codes(self) -> NDArray[np.int32] | None:
        return None if self.kind.fixed_ids is None else self.index.codes(self.kind.fixed_ids)

    @cached_property
    def known_hashes(self) -> Hashes:
        """The hash of each code's id. It is 0 for the unknown id and the missing one."""
        return np.append(np.uint64(0), id_hashes(self.vocabulary, name_hash(self.role.name)))

    def hashes(self, values: Values, codes: NDArray[np.int32]) -> tuple[Hashes, pa.Array]:
        """Return the hash of each row's id, whether it is known or not, and the unknown ids."""
        hashes, ids = self.known_hashes[codes], values.ids[self.aspect]
        if not len(rows := np.flatnonzero(codes == UNKNOWN)):
            return hashes, self.vocabulary[:0]
        ids = ids.expand() if isinstance(ids, Distinct) else ids
        unknown = canonical_ids(ids.take(rows % len(ids)))  # one cell may stand for all rows
        hashes[rows] = id_hashes(unknown.values, name_hash(self.role.name))[unknown.of_row]
        return hashes, unknown.values.cast(self.vocabulary.type)

    def codes(self, values: Values) -> NDArray[np.int32]:
        ids = values.ids[self.aspect]
        return self.index.codes(ids) if self._fixed_codes is None else self._fixed_codes[ids.of_row]


@dataclass(frozen=True)
class Scale:
    """One numeric input's quantile transform to normal scores, which tames skew and outliers."""

    role: Role
    knots: NDArray[np.float64]  # quantiles of the training values
    scores: NDArray[np.float64]  # the normal score at each knot
    has_missing: bool  # whether any value was missing in training


class NumericBlock:
    """The numeric inputs of one column, which lie side by side in `Encoded.numbers`."""

    def __init__(self, scales: Sequence[Scale], start: int) -> None:
        self.role, self.scales = scales[0].role, scales
        self.columns = slice(start, start + len(scales))
        self._tables = padded_tables(scales, max(len(scale.knots) for scale in scales))

    def normal_scores(self, values: Values) -> NDArray[np.float32]:
        """Return the transformed numbers, [width, rows]."""
        assert values.numbers is not None
        return _interpolated_block(values.numbers, *self._tables)

    @property
    def labels(self) -> list[str]:
        """A name for each input: the column's, with an index if it gives several."""
        name, width = self.role.name, len(self.scales)
        if self.role.length:
            return [f"principal component {index + 1} of {name}" for index in range(width)]
        return [name] if width == 1 else [f"{name}[{index}]" for index in range(width)]


def padded_tables(
    scales: Sequence[Scale], length: int
) -> tuple[NDArray[np.float64], NDArray[np.float64], NDArray[np.int64]]:
    """Return the knots and the scores, each [scales, length], and each scale's number of knots."""
    knots, scores = np.full((len(scales), length), np.inf), np.zeros((len(scales), length))
    counts = np.array([len(scale.knots) for scale in scales])
    for index, (scale, count) in enumerate(zip(scales, counts, strict=True)):
        knots[index, :count], scores[index, :count] = scale.knots, scale.scores
    return knots, scores, counts


@dataclass(frozen=True)
class Position:
    """The slots in which an impression can be shown."""

    column: str
    slots: NDArray[np.float64]  # each slot's lowest position, in ascending order

    def apply(self, batch: Batch) -> NDArray[np.uint8]:
        """Return each row's slot index. A row without a position gets the first slot."""
        if self.column not in batch.columns:
            return np.zeros(len(batch), np.uint8)
        shown = np.nan_to_num(numbers(batch[self.column]), nan=-np.inf)
        return self.slots[1:].searchsorted(shown, "right").astype(np.uint8)


@dataclass(frozen=True)
class Encoder:
    fields: Sequence[Field]  # sorted by `TableKey`, so single-id fields come before lists
    scales: Sequence[Scale]  # one for each numeric input; a column's are consecutive
    time: Role | None
    position: Position | None
    request: str | None = None  # the column of the rows' requests
    projections: Mapping[str, Projection] = dataclasses.field(default_factory=dict)  # by column

    @cached_property
    def roles(self) -> list[Role]:
        """The columns that scoring needs."""
        used = [field.role for field in self.fields] + [scale.role for scale in self.scales]
        if self.time is not None and any(kind_of(role).is_age for role in used):
            used.append(self.time)
        return list(dict.fromkeys(used))

    @cached_property
    def unshared_roles(self) -> list[Role]:
        return [role for role in self.roles if not is_shared(role)]

    @cached_property
    def numeric_blocks(self) -> list[NumericBlock]:
        blocks: list[NumericBlock] = []
        for _, scales in groupby(self.scales, lambda scale: scale.role.name):
            blocks.append(NumericBlock(list(scales), blocks[-1].columns.stop if blocks else 0))
        return blocks

    @cached_property
    def vector_roles(self) -> list[Role]:
        """The columns of long vectors."""
        return [block.role for block in self.numeric_blocks if block.role.length]

    @cached_property
    def singles(self) -> list[Field]:
        """The fields that have one id in each row."""
        return [field for field in self.fields if not field.table.is_list]

    @cached_property
    def id_columns(self) -> dict[str, int]:
        """The index in `singles` of each column that has one id in each row."""
        fields = enumerate(self.singles)
        return {field.role.name: index for index, field in fields if field.aspect == "value"}

    @cached_property
    def hashed_ids(self) -> list[str]:
        return [name for name, i in self.id_columns.items() if self.singles[i].role.side is None]

    @cached_property
    def high_cardinality(self) -> NDArray[np.int64]:
        """The indices in `singles` of the high-cardinality fields."""
        return np.flatnonzero([field.size > HIGH_CARDINALITY for field in self.singles])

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
        """The number of slots, which is 1 without a position column."""
        return len(self.position.slots) if self.position else 1

    @cached_property
    def optional_columns(self) -> list[str]:
        return list(filter(None, [self.position.column if self.position else None, self.request]))

    def require_requests(self, log: Log) -> None:
        if self.request:
            log.require(self.request, "The model compares the rows of each request (--request). ")

    def descriptions(self) -> dict[str, str]:
        """Say how each column is read."""
        texts = {}
        for role in self.roles:
            id_counts = {f.aspect: f.count for f in self.fields if f.role.name == role.name}
            has_numbers = any(block.role.name == role.name for block in self.numeric_blocks)
            text = kind_of(role).describe(role, id_counts, has_numbers=has_numbers)
            texts[role.name] = text if role.side is None else f"{text} (side table)"
        return texts

    def read(self, batch: Batch) -> dict[str, Values]:
        """Parse each column's ids and numbers, except for a side table's lists."""
        return self.values_of(self.unshared_roles, batch)

    def values_of(self, roles: Sequence[Role], batch: Batch) -> dict[str, Values]:
        """Parse these columns, and project the long vectors among them."""
        values = read_values(roles, batch)
        long = self.projections.keys() & values.keys()
        return values | {name: self.projections[name].applied(values[name]) for name in long}

    def encode(
        self,
        batch: Batch,
        shared: Mapping[TableKey, Ragged],
        values: Mapping[str, Values] | None = None,
    ) -> Encoded:
        """Encode a batch. `shared` comes from `encode_shared`, and `values`, if given, from `read`.

        A column with a single cell is broadcast to all rows, unless it is a list or a join key.
        """
        rows = len(batch)
        values = self.read(batch) if values is None else values
        codes = for_each(lambda field: field.codes(values[field.role.name]), self.singles, rows)
        blocks = self.numeric_blocks
        scores = for_each(lambda block: block.normal_scores(values[block.role.name]), blocks, rows)
        code_matrix = np.empty((len(codes), rows), np.int32)
        for index, field_codes in enumerate(codes):
            code_matrix[index] = field_codes
        score_matrix = np.empty((len(self.scales), rows), np.float32)
        for block, block_scores in zip(blocks, scores, strict=True):
            score_matrix[block.columns] = block_scores
        return Encoded(
            np.ascontiguousarray(code_matrix.T),
            np.ascontiguousarray(score_matrix.T),
            self.position.apply(batch) if self.position else np.zeros(rows, np.uint8),
            [
                shared[key]._replace(owners=batch.links[key.shared_side])
                if key in shared
                else _ragged(fields, values, rows)
                for key, fields in self.list_tables.items()
            ],
            request_ids=request_ids(batch, self.request) if self.request else None,
            vectors=tuple(
                Vectors(vectors.values, np.broadcast_to(vectors.owners, rows))
                for role in self.vector_roles
                if (vectors := values[role.name].vectors)
            ),
        )

    def row_hashes(self, values: Mapping[str, Values], encoded: Encoded, times: Times) -> Hashes:
        """Hash the rows' content, as [rows, parts] that add up to each row's hash.

        Each of `hashed_ids` is a part, so that it can still be left out, and the rest come last. A
        side table may change, so its columns don't count.
        """
        parts = [self.id_hashes(name, values, encoded)[0] for name in self.hashed_ids]
        others = (role.name for role in self.roles if role.side is None)
        rest = {name: values[name] for name in others if name not in self.id_columns}
        return np.column_stack([*parts, content_hash(rest, times) + encoded.slots])

    def id_hashes(
        self, name: str, values: Mapping[str, Values], encoded: Encoded
    ) -> tuple[Hashes, pa.Array]:
        index = self.id_columns[name]
        return self.singles[index].hashes(values[name], encoded.codes[:, index])

    def known_id_hashes(self, names: Sequence[str], codes: NDArray[np.int32]) -> Hashes:
        """Hash the ids of these columns, [rows, columns]. An unknown id gets 0 too."""
        hashes = np.empty((len(codes), len(names)), np.uint64)
        for column, index in enumerate(map(self.id_columns.__getitem__, names)):
            hashes[:, column] = self.singles[index].known_hashes[codes[:, index]]
        return hashes

    def encode_shared(self, sides: Sequence[SideTable], scratch: Scratch) -> dict[TableKey, Ragged]:
        """Encode the side tables' lists once, for all the impressions that link to them."""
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
def _interpolated_block(
    values: NDArray[np.float32],
    knots: NDArray[np.float64],
    scores: NDArray[np.float64],
    counts: NDArray[np.int64],
) -> NDArray[np.float32]:
    result = np.empty((len(counts), values.shape[1]), np.float32)
    for index, count in enumerate(counts):
        column = _interpolated(values[index], knots[index, :count], scores[index, :count])
        for row, score in enumerate(column):
            result[index, row] = score
    return result


@kernel
def _interpolated(
    values: NDArray[np.float32], knots: NDArray[np.float64], scores: NDArray[np.float64]
) -> NDArray[np.float32]:
    """Do what `numpy.interp` does, whose search is several times slower on unsorted values."""
    below, last = np.zeros(len(values), np.uint32), len(knots) - 1
    left = last
    while left > 1:  # a branch-free binary search, one step at a time for all rows
        half = np.uint32(left // 2)
        for row in range(len(values)):
            below[row] += half * np.uint32(knots[below[row] + half] <= values[row])
        left -= left // 2
    result = np.empty_like(values)
    for row, value in enumerate(values):
        low, high = below[row], min(below[row] + 1, last)
        if value <= knots[0] or value >= knots[last]:
            result[row] = scores[0 if value <= knots[0] else last]
        else:  # a missing value comes here too, and stays NaN
            slope = (scores[high] - scores[low]) / (knots[high] - knots[low])
            result[row] = slope * (value - knots[low]) + scores[low]
    return result


def _ragged(fields: Sequence[Field], values: Mapping[str, Values], rows: int) -> Ragged:
    """Encode the fields' lists, and interleave them row by row."""
    codes = for_each(lambda field: field.codes(values[field.role.name]), fields, rows)
    lists = [parsed for field in fields if (parsed := values[field.role.name].lists) is not None]
    offsets = np.append(0, np.column_stack([parsed.lengths for parsed in lists]).cumsum())
    all_codes, weights = np.empty(offsets[-1], np.int32), np.empty(offsets[-1], np.float32)
    for index, (lengths, _, field_weights) in enumerate(lists):
        shift = offsets[index : -1 : len(fields)] - (lengths.cumsum() - lengths)
        positions = np.repeat(shift, lengths) + np.arange(len(field_weights))
        all_codes[positions], weights[positions] = codes[index], field_weights
    return Ragged(len(fields), all_codes, offsets, weights)

"""The encoder as ONNX nodes: from raw inputs to codes, normal scores and pooled lists.

Each column's kind adds the nodes that parse it. Every input gets one extra row, because ONNX's
string operators fail on an empty tensor.
"""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.parsing.columns import Batch
from esmm.data.parsing.ids import KEY_SEPARATOR, canonical_ids
from esmm.data.parsing.text import Distinct, as_numpy
from esmm.export.graph import Graph, Value
from esmm.export.keys import comparable, numeric_keys, other_spellings
from esmm.features.encoder import Field, NumericBlock, padded_tables
from esmm.features.vectors import product
from esmm.impressions.side_tables import StoredSideTable
from esmm.impressions.versions import MICROSECONDS, VersionedSideTable
from esmm.kinds import Role, Values, kind_of
from esmm.kinds.graph import ListEntries, codes_among, normalised_ids
from esmm.model.model import Model

_MISSING = np.array([np.nan])


def input_name(model: Model, column: str) -> str:
    """An input can't have the name of an output."""
    return f"{column}_input" if column in model.architecture.output_names else column


def input_roles(model: Model) -> dict[str, Role | None]:
    """Return the role of each input's column. A side table's key that is no feature has none."""
    # Ali-CCP's common records are not stored in the model, so each row brings its own lists. The
    # files keep the weights apart from the ids, but the input has them in its text.
    return model.columns | {
        role.name: role.model_copy(update={"weighted": True, "commas": False})
        for role in model.encoder.roles
        if role.side == len(model.sides)
    }


def input_types(model: Model) -> dict[str, type[np.generic]]:
    roles = input_roles(model)
    return {name: kind_of(role).onnx_type if role else np.object_ for name, role in roles.items()}


def field_of(model: Model, name: str) -> Field | None:
    return next((field for field in model.encoder.fields if field.role.name == name), None)


class Columns:
    """Declares a model's inputs in `graph`, and adds the nodes for each block on request."""

    def __init__(self, graph: Graph, model: Model) -> None:
        self.graph, self.model = graph, model
        self.roles, self.types = input_roles(model), input_types(model)
        self.raw = {name: self._input(name, role) for name, role in self.roles.items()}
        self.shape = graph.Shape(next(iter(self.raw.values())), end=1)  # [rows + 1]
        self._entries: dict[str, ListEntries] = {}
        self.links = [self._link(side) for side in model.sides]

    def codes(self, field: Field) -> Value:
        """Return a field's codes, [rows]."""
        role = field.role
        if role.name in self.raw:
            return kind_of(role).onnx_codes(self.graph, self.raw[role.name], field)
        return self._from_side(role, field.codes(self._side_values(role)).astype(np.int64))

    def numbers(self) -> list[Value]:
        """Return the normal scores as one tensor, [rows, scales], or none if there is no scale."""
        return [self._normal_scores] if self.model.encoder.scales else []

    def slots(self) -> Value:
        """Return each row's slot. The position input has a default, so a caller may omit it."""
        graph, position = self.graph, self.model.encoder.position
        if position is None:
            return graph.Expand(0, self.shape)
        shown = self._optional_input(position.column, "positions")
        passed = graph.GreaterOrEqual(
            graph.Unsqueeze(shown, [1]), np.append(position.slots[1:], np.nan)
        )
        slots = graph.ReduceSum(graph.cast(passed, np.int64), [1], keepdims=0)
        return graph.Concat(slots, [0], axis=0)

    def times(self) -> Value:
        """Return each row's time. Where only the history needs it, a caller may omit it."""
        time = self.model.encoder.time
        assert time is not None
        if time.name in self.raw:
            return self.raw[time.name]
        return self.graph.Concat(self._optional_input(time.name, "times"), [np.nan], axis=0)

    def optional_text(self, column: str, length: str) -> Value:
        """Return a column as text. If a caller omits it, all rows have the same."""
        if column in self.raw:
            return self.raw[column]
        same = np.array(["0"], object)
        return self.graph.Concat(self._optional_input(column, length, same), same, axis=0)

    def _optional_input(self, column: str, length: str, default: NDArray[Any] = _MISSING) -> Value:
        """Declare an input that has a default, and give it one value for each row."""
        values = self.graph.input(input_name(self.model, column), default.dtype.type, [length])
        self.graph.constant(default, values)
        return self.graph.Expand(values, self.graph.Sub(self.shape, 1))

    def pooled(self, field: Field, embeddings: NDArray[np.float32]) -> tuple[Value, Value]:
        """Return each list's pooled embedding, [rows, dim], and its total weight, [rows, 1]."""
        graph, dim = self.graph, embeddings.shape[1]
        if field.role.name in self.raw:
            entries = self.entries(field)
            weights = graph.Unsqueeze(entries.weights, [1])
            weighted = graph.Mul(graph.Gather(embeddings, entries.codes), weights)
            sums = self.row_sums(entries.rows, graph.Concat(weighted, graph.Abs(weights), axis=1))
        else:
            sums = self._from_side(field.role, self._side_sums(field, embeddings))
        pooled, total = graph.node("Split", [sums, [dim, 1]], 2, axis=1)
        if self.model.architecture.pools_by_mean:
            divisor = graph.Where(graph.Greater(total, np.float32(0)), total, np.float32(1))
            pooled = graph.Div(pooled, divisor)
        return pooled, total

    def entries(self, field: Field) -> ListEntries:
        """Return the entries of the rows' lists."""
        if (name := field.role.name) not in self._entries:
            self._entries[name] = (
                kind_of(role).onnx_lists(self.graph, self.raw[name], role, field)
                if (role := self.roles.get(name))
                else self._side_entries(field)
            )
        return self._entries[name]

    def ids(self, field: Field) -> Value:
        """Return a field's normalised ids as text: one for each row, or for each of `entries`."""
        graph, role = self.graph, field.role
        if role.name in self.raw and not field.table.is_list:
            return kind_of(role).onnx_ids(graph, self.raw[role.name])
        if role.name in self.raw:
            in_lists = self.entries(field).ids
            assert in_lists is not None
            return in_lists
        ids = self._side_values(role).ids[field.aspect]
        texts, of_entry = ids if isinstance(ids, Distinct) else canonical_ids(ids)
        if field.table.is_list:
            return graph.Gather(
                as_numpy(texts), graph.Gather(of_entry, self._side_places(field)[1])
            )
        return graph.Gather(as_numpy(texts), self._from_side(role, of_entry))

    def row_sums(self, rows: Value, terms: Value, dtype: type[np.generic] = np.float32) -> Value:
        """Add up `terms`, [entries, width], by each entry's row."""
        graph = self.graph
        shape = graph.Concat(self.shape, graph.Shape(terms, start=1), axis=0)
        places = graph.Expand(graph.Unsqueeze(rows, [1]), graph.Shape(terms))
        return graph.ScatterElements(
            graph.Expand(np.zeros((), dtype), shape), places, terms, reduction="add"
        )

    def vector_product(self, role: Role, table: NDArray[np.float32]) -> Value:
        """Multiply the rows' standardised long vectors by `table`, [length, width]."""
        graph, projection = self.graph, self.model.encoder.projections[role.name]
        if role.name not in self.raw:  # the file holds the products, and not the vectors
            vectors = self._side_values(role).vectors
            assert vectors is not None
            return self._from_side(role, product(vectors.values, table)[vectors.owners])
        means, factors = projection.table[:, :2].T
        scaled = graph.Mul(graph.Sub(graph.cast(self.raw[role.name], np.float32), means), factors)
        scaled = graph.Where(graph.IsNaN(scaled), np.float32(0), scaled)
        scaled = graph.cast(graph.Clip(scaled, -projection.bound, projection.bound), np.float64)
        return graph.cast(graph.MatMul(scaled, table.astype(np.float64)), np.float32)

    def _input(self, name: str, role: Role | None) -> Value:
        dtype, shape = self.types[name], kind_of(role).onnx_shape(role) if role else ()
        extra_row = np.full((1, *shape), "0" if dtype is np.object_ else 0, dtype)
        raw = self.graph.input(input_name(self.model, name), dtype, ["rows", *shape])
        return self.graph.Concat(raw, extra_row, axis=0)

    @cached_property
    def _normal_scores(self) -> Value:
        """Interpolate all the numeric inputs together, each between the knots of its scale."""
        graph, encoder = self.graph, self.model.encoder
        values = graph.Concat(*map(self._raw_numbers, encoder.numeric_blocks), axis=1)
        is_missing = graph.IsNaN(values)
        values = graph.Where(is_missing, 0.0, values)
        values = graph.cast(graph.cast(values, np.float32), np.float64)  # as Python rounds them

        most_knots = max(len(scale.knots) for scale in encoder.scales)
        steps = max(1, (most_knots - 1).bit_length())
        knots, scores, counts = padded_tables(encoder.scales, 2**steps)
        slopes = np.zeros_like(scores)
        for index, scale in enumerate(encoder.scales):
            slopes[index, : counts[index] - 1] = np.diff(scale.scores) / np.diff(scale.knots)
        highest = knots[np.arange(len(knots)), counts - 1]
        values = graph.Min(graph.Max(values, knots[:, 0]), highest)

        # A binary search finds the last knot at or below each value, in the flattened table.
        flat_knots = graph.constant(knots.ravel())
        below = graph.constant(np.arange(len(knots)) * 2**steps)
        for step in reversed(range(steps)):
            middle = graph.Add(below, 2**step)
            is_passed = graph.GreaterOrEqual(values, graph.Gather(flat_knots, middle))
            below = graph.Where(is_passed, middle, below)
        distance = graph.Sub(values, graph.Gather(flat_knots, below))
        rise = graph.Mul(graph.Gather(slopes.ravel(), below), distance)
        interpolated = graph.Add(rise, graph.Gather(scores.ravel(), below))
        return graph.cast(graph.Where(is_missing, np.nan, interpolated), np.float32)

    def _raw_numbers(self, block: NumericBlock) -> Value:
        """Return a column's numbers as doubles, [rows, width]."""
        graph, role, time = self.graph, block.role, self.model.encoder.time
        kind, now = kind_of(role), self.raw.get(time.name) if time else None
        if role.name in self.raw and role.length:
            components = self.vector_product(
                role, self.model.encoder.projections[role.name].loadings
            )
            is_missing = graph.ReduceMin(
                graph.cast(graph.IsNaN(self.raw[role.name]), np.int32), [1]
            )
            numbers = graph.Where(
                graph.cast(is_missing, np.bool_), np.nan, graph.cast(components, np.float64)
            )
        elif role.name in self.raw:
            numbers = kind.onnx_numbers(graph, self.raw[role.name], role, now)
        elif kind.is_age:  # an age depends on the impression, so it can't be computed in advance
            times = kind.times(self._side_batch(role)[role.name], role)
            numbers = kind.onnx_numbers(graph, self._from_side(role, times), role, now)
        else:
            table = self._side_values(role).numbers
            assert table is not None
            numbers = graph.cast(self._from_side(role, table.T), np.float64)
        return graph.Reshape(numbers, [-1, role.width])

    def _link(self, side: StoredSideTable) -> Value:
        """Return each row's row in a side table."""
        graph, key = self.graph, self._key_text(side, side.key[0])
        for name in side.key[1:]:
            key = graph.StringConcat(key, KEY_SEPARATOR)
            key = graph.StringConcat(key, self._key_text(side, name))
        # The codes count from 1, and 0 stands for the position past the last key.
        count = len(side.keys)
        position = graph.Mod(graph.Add(codes_among(graph, key, side.keys), count), count + 1)
        if isinstance(side, VersionedSideTable):
            return self._latest_version(side, position)
        return position

    def _latest_version(self, side: VersionedSideTable, keys: Value) -> Value:
        """Find each key's last version at or before the row's time, by a binary search."""
        graph = self.graph
        now = graph.Round(graph.Mul(self.raw[side.time.name], MICROSECONDS))
        starts, times = graph.constant(side.starts), graph.constant(side.version_times)
        start, end = graph.Gather(starts, keys), graph.Gather(starts, graph.Add(keys, 1))
        last, latest = graph.Sub(end, 1), graph.Sub(start, 1)
        for step in reversed(range(int(np.diff(side.starts).max()).bit_length())):
            later = graph.Min(graph.Add(latest, 2**step), last)
            latest = graph.Where(graph.LessOrEqual(graph.Gather(times, later), now), later, latest)
        return graph.Where(graph.Less(latest, start), len(side), latest)

    def _key_text(self, side: StoredSideTable, name: str) -> Value:
        """Return a key column as the side table spells it. A number that it lacks becomes ""."""
        graph, raw, role = self.graph, self.raw[name], self.roles[name]
        if role is None or self.types[name] is np.object_:
            text, field = normalised_ids(graph, raw), field_of(self.model, name)
            return self._respelled(text, *other_spellings(side, field)) if role and field else text
        keys = numeric_keys(side, role)
        if kind_of(role).is_time:
            raw = graph.Round(graph.Mul(raw, MICROSECONDS))
        count = len(keys.numbers)
        position = graph.look_up(raw, comparable(keys.numbers, role), np.arange(count), count)
        return graph.Gather(np.append(as_numpy(keys.texts), ""), position)

    def _respelled(self, text: Value, spellings: pa.Array, keys: pa.Array) -> Value:
        if not len(spellings):
            return text
        graph = self.graph
        codes = codes_among(graph, text, spellings)
        respelled = graph.Gather(np.append("", as_numpy(keys)), codes)
        return graph.Where(graph.Equal(codes, 0), text, respelled)

    def _from_side(self, role: Role, table: NDArray[Any]) -> Value:
        assert role.side is not None
        return self.graph.Gather(table, self.links[role.side])

    def _side_batch(self, role: Role) -> Batch:
        """Return a side table's column, with a last row for the keys that the table lacks."""
        assert role.side is not None
        rows = len(side := self.model.sides[role.side]) + 1
        return Batch({role.name: side.column(role, np.arange(rows))}, 0, rows)

    def _side_values(self, role: Role) -> Values:
        return self.model.encoder.values_of([role], self._side_batch(role))[role.name]

    def _side_places(self, field: Field) -> tuple[Value, Value]:
        """For each entry of the rows' lists, return its row and its place in the side table's."""
        graph, lists = self.graph, self._side_values(field.role).lists
        assert lists is not None
        starts = self._from_side(field.role, lists.lengths.cumsum() - lists.lengths)
        lengths = graph.Unsqueeze(self._from_side(field.role, lists.lengths), [1])
        positions = graph.Range(0, graph.ReduceMax(lengths, keepdims=0), 1)
        filled = graph.NonZero(graph.Less(positions, lengths))
        rows = graph.Gather(filled, 0)
        return rows, graph.Add(graph.Gather(starts, rows), graph.Gather(filled, 1))

    def _side_entries(self, field: Field) -> ListEntries:
        graph, values = self.graph, self._side_values(field.role)
        assert values.lists is not None
        rows, places = self._side_places(field)
        codes = graph.cast(graph.Gather(field.codes(values), places), np.int64)
        return ListEntries(rows, codes, graph.Gather(values.lists.weights, places))

    def _side_sums(self, field: Field, embeddings: NDArray[np.float32]) -> NDArray[np.float32]:
        """Pool a side table's lists in advance. The last column is each list's total weight."""
        values = self._side_values(field.role)
        assert values.lists is not None
        lengths, _, weights = values.lists
        sums = np.zeros((len(lengths), embeddings.shape[1] + 1), np.float32)
        weighted = embeddings[field.codes(values)] * weights[:, None]
        terms = np.column_stack([weighted, np.abs(weights)])
        np.add.at(sums, np.arange(len(lengths)).repeat(lengths), terms)
        return sums

"""The first step of encoding, as ONNX: raw values to codes, normal scores and pooled lists.

Every input gets one more row, which keeps the string operators from meeting an empty tensor.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.columns import Batch
from esmm.data.parsing.ids import KEY_SEPARATOR
from esmm.data.parsing.text import as_numpy
from esmm.data.parsing.times import DAY, seconds
from esmm.export.graph import DOUBLE, FLOAT, INT64, STRING, Graph, Value
from esmm.export.keys import MICROSECONDS, comparable, numeric_keys, other_spellings
from esmm.export.text import codes_among, entries, spelled
from esmm.features.encoder import UNKNOWN, Field, Scale
from esmm.impressions.side_tables import StoredSideTable
from esmm.kinds.roles import Role
from esmm.kinds.values import Values, read_values
from esmm.model.model import SCORES, Model

NO_WHOLE_NUMBER = np.iinfo(np.int64).min
_TYPES = {"whole": INT64, "number": DOUBLE, "time": DOUBLE, "date": DOUBLE}
_EXTRA_ROW: dict[int, Any] = {STRING: np.array(["0"], object), INT64: [0], DOUBLE: [0.0]}


def input_name(column: str) -> str:
    return f"{column}_input" if column in SCORES else column


def input_types(model: Model) -> dict[str, int]:
    """By column. A side table's key that is no feature is a string."""
    types = {
        name: _TYPES.get(role.kind, STRING) if role else STRING
        for name, role in model.columns.items()
    }
    # Ali-CCP's common records are not in the model, so each row brings its own.
    return types | {
        role.name: STRING for role in model.encoder.roles if role.side == len(model.sides)
    }


def field_of(model: Model, role: Role | None) -> Field | None:
    return next((field for field in model.encoder.fields if field.role == role), None)


class Columns:
    def __init__(self, graph: Graph, model: Model) -> None:
        self.graph, self.model, self.types = graph, model, input_types(model)
        self.raw = {
            name: graph.Concat(graph.input(input_name(name), kind), _EXTRA_ROW[kind], axis=0)
            for name, kind in self.types.items()
        }
        self.shape = graph.Shape(next(iter(self.raw.values())))
        self.links = [self._link(index) for index in range(len(model.sides))]

    def codes(self, field: Field) -> Value:
        graph, role = self.graph, field.role
        if role.name not in self.raw:
            return self._from_side(role, field.codes(self._side_values(role)).astype(np.int64))
        if role.kind == "time":
            unit, period, shift = (3600.0, 24, 0) if field.aspect == "hour" else (float(DAY), 7, 3)
            time = self.raw[role.name]
            count = graph.Cast(graph.Floor(graph.Div(time, unit)), to=INT64)
            place = graph.Add(graph.Mod(graph.Add(count, shift), period), 1)
            return graph.Gather(
                field.cyclic_codes.astype(np.int64), graph.Where(graph.IsNaN(time), 0, place)
            )
        if role.kind == "category":
            return codes_among(graph, spelled(graph, self.raw[role.name]), field.vocabulary)
        numbers, codes = field.index.numbers()
        keys = np.append(numbers, NO_WHOLE_NUMBER)
        values = np.append(codes, max(field.missing_code, UNKNOWN))
        return graph.look_up(self.raw[role.name], keys, values, UNKNOWN)

    def scores(self, scale: Scale) -> Value:
        graph, role = self.graph, scale.role
        if role.kind == "date":
            assert self.model.encoder.time is not None
            then = self.raw.get(role.name) or self._from_side(
                role, seconds(self._side_batch(role)[role.name], None)
            )
            amounts = graph.Div(graph.Sub(self.raw[self.model.encoder.time.name], then), float(DAY))
        elif role.name not in self.raw:
            return self._from_side(role, scale.apply(self._side_values(role)))
        else:
            amounts = graph.Cast(raw := self.raw[role.name], to=DOUBLE)
            if role.kind == "whole":
                amounts = graph.Where(graph.Equal(raw, NO_WHOLE_NUMBER), np.nan, amounts)

        # As numpy.interp does it, on amounts in single precision.
        knots, gaps = scale.knots.astype(np.float64), graph.IsNaN(amounts)
        amounts = graph.Cast(graph.Cast(graph.Where(gaps, 0.0, amounts), to=FLOAT), to=DOUBLE)
        amounts = graph.Min(graph.Max(amounts, knots[0]), knots[-1])
        passed = graph.Cast(graph.GreaterOrEqual(graph.Unsqueeze(amounts, [1]), knots), to=INT64)
        knot = graph.Sub(graph.ReduceSum(passed, [1], keepdims=0), 1)
        slopes = np.append(np.diff(scale.scores) / np.diff(knots), 0)
        rise = graph.Mul(graph.Gather(slopes, knot), graph.Sub(amounts, graph.Gather(knots, knot)))
        return graph.Cast(
            graph.Where(gaps, np.nan, graph.Add(rise, graph.Gather(scale.scores, knot))), to=FLOAT
        )

    def slots(self) -> Value:
        """The position is an input with a default, so a caller may leave it out."""
        graph, position = self.graph, self.model.encoder.position
        if position is None:
            return graph.Expand(0, self.shape)
        shown = graph.input(input_name(position.column), DOUBLE, "positions")
        graph.constant([np.nan], shown)
        passed = graph.GreaterOrEqual(
            graph.Unsqueeze(shown, [1]), np.append(position.slots[1:], np.nan)
        )
        slots = graph.ReduceSum(graph.Cast(passed, to=INT64), [1], keepdims=0)
        return graph.Concat(graph.Expand(slots, graph.Sub(self.shape, 1)), [0], axis=0)

    def pooled(self, field: Field, embeddings: NDArray[np.float32]) -> tuple[Value, Value]:
        """Each row's weighted sum, [rows, width], and its total weight, [rows, 1]."""
        graph, role = self.graph, field.role
        if role.name in self.raw:
            colons = pc.max(pc.count_substring(field.vocabulary, ":")).as_py() or 0
            # Ali-CCP's lists had their weights apart from the text.
            as_text = (
                role.model_copy(update={"weighted": True, "commas": False})
                if role.side is not None
                else role
            )
            rows, ids, weights = entries(graph, self.raw[role.name], as_text, colons)
            vectors, weights = (
                graph.Gather(embeddings, codes_among(graph, ids, field.vocabulary)),
                graph.Unsqueeze(weights, [1]),
            )
            terms = graph.Concat(graph.Mul(vectors, weights), graph.Abs(weights), axis=1)
            zeros = graph.Expand(
                np.float32(0), graph.Concat(self.shape, [embeddings.shape[1] + 1], axis=0)
            )
            places = graph.Expand(graph.Unsqueeze(rows, [1]), graph.Shape(terms))
            sums = graph.ScatterElements(zeros, places, terms, axis=0, reduction="add")
        else:
            values = self._side_values(role)
            assert values.lists is not None
            lengths, _, own = values.lists
            table = np.zeros((len(lengths), embeddings.shape[1] + 1), np.float32)
            parts = np.column_stack([embeddings[field.codes(values)] * own[:, None], np.abs(own)])
            np.add.at(table, np.arange(len(lengths)).repeat(lengths), parts)
            sums = self._from_side(role, table)
        pooled, total = graph.node("Split", [sums, [embeddings.shape[1], 1]], 2, axis=1)
        if self.model.architecture.pools_by_mean:
            pooled = graph.Div(
                pooled, graph.Where(graph.Greater(total, np.float32(0)), total, np.float32(1))
            )
        return pooled, total

    def _link(self, index: int) -> Value:
        graph, side = self.graph, self.model.sides[index]
        key = self._key_text(side, side.key[0])
        for name in side.key[1:]:
            key = graph.StringConcat(key, KEY_SEPARATOR)
            key = graph.StringConcat(key, self._key_text(side, name))
        # The codes count from 1, and 0 stands for the row past the table's end.
        return graph.Mod(graph.Add(codes_among(graph, key, side.keys), len(side)), len(side) + 1)

    def _key_text(self, side: StoredSideTable, name: str) -> Value:
        """As the side table spells it. A number that is none of its keys becomes ""."""
        graph, raw, role = self.graph, self.raw[name], self.model.columns[name]
        if role is None or self.types[name] == STRING:
            text = spelled(graph, raw)
            field = field_of(self.model, role)
            return self._respelled(text, *other_spellings(side, field)) if field else text
        keys = numeric_keys(side, role)
        if role.kind in ("time", "date"):
            raw = graph.Round(graph.Mul(raw, MICROSECONDS))
        places = np.arange(count := len(keys.numbers))
        place = graph.look_up(raw, comparable(keys.numbers, role), places, count)
        return graph.Gather(np.append(as_numpy(keys.texts), ""), place)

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
        """A side table's column, and a last row for the keys that it lacks."""
        assert role.side is not None
        rows = len(side := self.model.sides[role.side]) + 1
        return Batch({role.name: side.column(role, np.arange(rows))}, 0, rows)

    def _side_values(self, role: Role) -> Values:
        return read_values([role], self._side_batch(role))[role.name]

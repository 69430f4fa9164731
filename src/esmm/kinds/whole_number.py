"""Whole numbers. They may be ids or quantities, so they give an id field and a numeric input."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.parsing.columns import Column
from esmm.data.parsing.ids import integer_ids, numbered_ids
from esmm.data.parsing.index import Index
from esmm.data.parsing.numbers import LARGEST_EXACT, numbers
from esmm.data.profiling.numbering import check_digits, holds_ids
from esmm.data.profiling.profile import ColumnProfile
from esmm.kinds.base import Aspect, CheckSource, JsonValue, Kind, NumericKeys, Role, Times, Values
from esmm.kinds.graph import UNKNOWN, Graph, IdField, Value
from esmm.kinds.number import as_input, key_numbers
from esmm.settings import DateOrder

MISSING_INTEGER = np.iinfo(np.int64).min  # stands for a missing value in an int64 ONNX input


class WholeNumber(Kind):
    name = "whole"
    aspects = ("value",)
    has_numbers = True
    numbers_may_be_ids = True
    onnx_type = np.int64

    def detect(self, name: str, profile: ColumnProfile) -> bool:
        return not (profile.words or profile.fractional)

    def configure(
        self, name: str, profile: ColumnProfile, date_order: DateOrder | None, *, requested: bool
    ) -> dict[str, Any]:
        check_digits(name, profile, are_ids=False)
        return {"decimal_comma": profile.decimal_comma, "numbered": holds_ids(name, profile)}

    def read(self, column: Column, role: Role, now: Times) -> Values:
        if role.numbered:
            ids, values = numbered_ids(column, role.decimal_comma)
        else:
            ids = integer_ids(column, values := numbers(column, role.decimal_comma))
        return Values({"value": ids}, as_input(values))

    def store(self, column: Column, role: Role) -> pa.Array:
        if role.numbered:
            return pa.array(numbered_ids(column, role.decimal_comma)[1])
        return pa.array(numbers(column, role.decimal_comma))

    def describe(self, role: Role, id_counts: Mapping[Aspect, int], *, has_numbers: bool) -> str:
        as_ids = [f"category, {count:,} values" for count in id_counts.values()]
        return " and ".join(["number"] * has_numbers + as_ids)

    def json_value(self, role: Role) -> JsonValue:
        return JsonValue(["integer"], "A whole number.", 1)

    def onnx_codes(self, graph: Graph, raw: Value, field: IdField) -> Value:
        known, codes = field.index.numbers()
        codes = np.append(codes, max(field.missing_code, UNKNOWN))
        return graph.look_up(raw, np.append(known, MISSING_INTEGER), codes, UNKNOWN)

    def onnx_ids(self, graph: Graph, raw: Value) -> Value:
        return graph.Where(graph.Equal(raw, MISSING_INTEGER), "", graph.cast(raw, np.object_))

    def onnx_numbers(self, graph: Graph, raw: Value, role: Role, now: Value | None) -> Value:
        return graph.Where(graph.Equal(raw, MISSING_INTEGER), np.nan, graph.cast(raw, np.float64))

    def onnx_keys(self, texts: pa.Array, role: Role) -> NumericKeys:
        values = key_numbers(texts, role)
        is_usable = (values == np.floor(values)) & (np.abs(values) <= LARGEST_EXACT)
        integers = np.where(is_usable, values, 0).astype(np.int64)
        exact, codes = Index(texts).numbers()  # a double would round long ids
        integers[codes - 1], is_usable[codes - 1] = exact, True
        return NumericKeys(texts.filter(is_usable), integers[is_usable])

    def export_test_input(self, role: Role, source: CheckSource) -> NDArray[Any]:
        values = source.numbers[:, 0].astype(np.int64)
        if source.field and len(known := source.field.index.numbers()[0]):
            drawn = np.resize(source.rng.permutation(known)[: len(values)], len(values))
            values = np.where(source.unseen, values, drawn)
        return np.where(source.missing, MISSING_INTEGER, values)

    def export_test_column(self, values: NDArray[Any]) -> pa.Array:
        return pa.array(values, mask=values == MISSING_INTEGER)

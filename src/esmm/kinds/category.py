"""Categories and ids, which give one id field."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.parsing.columns import Column
from esmm.data.parsing.ids import ids, raw_ids
from esmm.data.parsing.text import as_numpy
from esmm.data.profiling.numbering import check_digits, holds_ids, holds_versions
from esmm.data.profiling.profile import FEW_NUMBERS, ColumnProfile
from esmm.kinds.base import Aspect, CheckSource, JsonValue, Kind, Role, Times, Values
from esmm.kinds.graph import UNSEEN_ID, Graph, IdField, Value, codes_among, normalised_ids
from esmm.settings import DateOrder

FEW_WORDS = 3
MOSTLY_NUMBERS = 0.9


class Category(Kind):
    name = "category"
    setting = "categorical"
    aspects: ClassVar[tuple[Aspect, ...]] = ("value",)

    def detect(self, name: str, profile: ColumnProfile) -> bool:
        """A numeric column with a few stray words is refused, rather than read as ids."""
        if profile.first_word is None:
            return profile.code_like
        many_numbers = len(profile.some_numbers) > FEW_NUMBERS
        least_share = MOSTLY_NUMBERS if many_numbers else 0.99
        is_numeric = profile.numbers >= least_share * profile.filled or (
            many_numbers and len(profile.examples) <= FEW_WORDS
        )
        are_labels = profile.code_like or holds_ids(name, profile) or holds_versions(name, profile)
        if is_numeric and not are_labels:
            profile.first_word.fail(
                f"is not a number, though {profile.numbers:,} of the column's {profile.filled:,} "
                "values are. Correct it or empty the cell; if these are ids, name the column "
                "with --categorical."
            )
        return True

    def configure(
        self, name: str, profile: ColumnProfile, date_order: DateOrder | None, *, requested: bool
    ) -> dict[str, Any]:
        check_digits(name, profile, are_ids=True)
        return {}

    def read(self, column: Column, role: Role, now: Times) -> Values:
        return Values({"value": raw_ids(column)})

    def store(self, column: Column, role: Role) -> pa.Array:
        return ids(column).expand()

    def describe(self, role: Role, id_counts: Mapping[Aspect, int], *, has_numbers: bool) -> str:
        return f"category, {id_counts['value']:,} values"

    def json_value(self, role: Role) -> JsonValue:
        return JsonValue(["string", "integer"], "An id or a category.", "a")

    def onnx_codes(self, graph: Graph, raw: Value, field: IdField) -> Value:
        return codes_among(graph, normalised_ids(graph, raw), field.vocabulary)

    def export_test_input(self, role: Role, source: CheckSource) -> NDArray[Any]:
        values = np.where(source.unseen, UNSEEN_ID, as_numpy(source.ids))
        return np.where(source.missing, "", values)

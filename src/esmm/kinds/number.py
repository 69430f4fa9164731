"""Real numbers, which give one numeric input."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.parsing.columns import Column
from esmm.data.parsing.index import Index
from esmm.data.parsing.numbers import numbers, try_numbers, with_trained_notation
from esmm.data.parsing.text import as_numpy, matches
from esmm.data.profiling.numbering import check_digits
from esmm.data.profiling.profile import ColumnProfile
from esmm.data.profiling.separators import shows_lists
from esmm.errors import DataWarning
from esmm.jit import kernel
from esmm.kinds.base import Aspect, CheckSource, JsonValue, Kind, NumericKeys, Role, Times, Values
from esmm.settings import DateOrder

_LARGEST = np.finfo(np.float32).max


class Number(Kind):
    name = "number"
    setting = "numeric"
    has_numbers = True
    onnx_type = np.float64

    def detect(self, name: str, profile: ColumnProfile) -> bool:
        if profile.typed_list:
            return False
        if profile.first_word is not None:
            return _has_decimal_commas(profile)
        return profile.fractional and not shows_lists(profile)

    def configure(
        self, name: str, profile: ColumnProfile, date_order: DateOrder | None, *, requested: bool
    ) -> dict[str, Any]:
        if not requested:
            check_digits(name, profile, are_ids=False)
        return {"decimal_comma": profile.decimal_comma}

    def read(self, column: Column, role: Role, now: Times) -> Values:
        return Values({}, as_input(numbers(column, role.decimal_comma)))

    def store(self, column: Column, role: Role) -> pa.Array:
        return pa.array(numbers(column, role.decimal_comma))

    def describe(self, role: Role, id_counts: Mapping[Aspect, int], *, has_numbers: bool) -> str:
        return "number"

    def json_value(self, role: Role) -> JsonValue:
        return JsonValue(["number"], "A number.", 1.5)

    def onnx_keys(self, texts: pa.Array, role: Role) -> NumericKeys:
        values = key_numbers(texts, role)
        texts, values = texts.filter(np.isfinite(values)), values[np.isfinite(values)]
        # A float32 column's 0.1 is the key "0.1" in Python, but enters the graph as 0.100000001.
        singles = pa.array(values).cast(pa.float32(), safe=False)
        widened = as_numpy(singles.cast(pa.float64()))
        is_alias = as_numpy(singles.cast(pa.string()).cast(pa.float64())) == values
        is_alias &= ~np.isin(widened, values) & (widened != np.floor(widened))
        all_texts = pa.concat_arrays([texts, texts.filter(is_alias)])
        return NumericKeys(all_texts, np.append(values, widened[is_alias]))

    def export_test_input(self, role: Role, source: CheckSource) -> NDArray[Any]:
        return np.where(source.missing, np.nan, source.numbers[:, 0])


@kernel
def as_input(values: NDArray[np.float64]) -> NDArray[np.float32]:
    """Round numbers to one float32 input, [1, rows], and clip those that would overflow.

    In single precision, a column saved as float32 equals the same column saved as text.
    """
    rounded = np.empty((1, len(values)), np.float32)
    for row, value in enumerate(values):
        rounded[0, row] = _LARGEST * np.sign(value) if abs(value) > _LARGEST else value
    return rounded


def key_numbers(texts: pa.Array, role: Role) -> NDArray[np.float64]:
    """Return the number by which Python finds each of a side table's keys, or NaN if none does."""
    values = try_numbers(with_trained_notation(Column(role.name, texts), role.decimal_comma)).values
    if len(padded := np.flatnonzero(matches(texts, r"^-?0\d"))):  # 7 finds "007" only sometimes
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            matched = Index(texts).codes(pa.array(values[padded])) - 1
        values = values.copy()
        values[padded[matched != padded]] = np.nan
    return values


def _has_decimal_commas(profile: ColumnProfile) -> bool:
    """Whether values such as "1,5" are numbers, in a file that gives no other sign of that."""
    words = [word.strip() for word in profile.examples]
    if profile.first_word is None or profile.fractional or profile.with_comma < profile.words:
        return False
    pattern = r"-?([$€£¥]\s?)?\d[\d.]*([\s']\d{3})*,\d+(\s?[$€£¥%])?"
    if not all(re.fullmatch(pattern, word) for word in words):
        return False
    if any(re.search(r"[^\d,]|,0\d", word) for word in words):
        return True
    # A program that writes 4 for 4,00 doesn't write 3,50, so a column with both holds lists.
    if not (profile.numbers and any(re.search(r",\d+0$", word) for word in words)):
        profile.first_word.fail(
            "could be one number or a list of two ids. Name the column with --numeric or --list."
        )
    return False

"""Vectors, such as embeddings: lists of numbers of one length."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.parsing.columns import Column
from esmm.data.parsing.lists import is_list
from esmm.data.parsing.numbers import try_numbers
from esmm.data.parsing.text import as_numpy, matches, normalize_text
from esmm.data.profiling.profile import ColumnProfile
from esmm.errors import DataError
from esmm.kinds.base import Aspect, CheckSource, JsonValue, Kind, Role, Times, Values, Vectors
from esmm.kinds.number import Number, as_input
from esmm.settings import DateOrder

LONGEST = 5000  # entries in a vector
LONGEST_SHORT, COMPONENTS = 16, 8
MOSTLY = 0.9  # this share of cells must have the most common length; others fail in `read`
# Text that starts with a bracket and a number, or with a decimal, a separator and another number.
_VECTOR_START = r"^\s*([\[{]\s*[-+.\d]|[-+]?\d*\.\d\S*?[|,\s]+[-+.\d])"


class Vector(Kind):
    """Each entry is a numeric input."""

    name = "vector"
    setting: ClassVar[str | None] = "vector"
    has_numbers = True
    onnx_type = np.float64

    def detect(self, name: str, profile: ColumnProfile) -> bool:
        """Lists of whole numbers are taken as ids, unless a flag names the column."""
        return not profile.in_list_of_records and _usual_length(profile, allow_whole=False) > 0

    def accepts(self, requested: Kind, profile: ColumnProfile) -> bool:
        if isinstance(requested, Number):
            return _usual_length(profile, allow_whole=True) > 0
        return requested is self

    def configure(
        self, name: str, profile: ColumnProfile, date_order: DateOrder | None, *, requested: bool
    ) -> dict[str, Any]:
        length = _usual_length(profile, allow_whole=True) or _commonest_length(profile)
        if not length:
            raise DataError(
                f"--vector names {name!r}, which holds no lists of numbers. Write each vector in "
                "one cell, as in [0.1, -0.2], or leave the flag out."
            )
        if length > LONGEST:
            raise DataError(
                f"Column {name!r} has vectors of {length:,} numbers, and the limit is "
                f"{LONGEST:,}. Shorten them, or leave the column out with --ignore."
            )
        return {"width": length}

    def read(self, column: Column, role: Role, now: Times) -> Values:
        is_present, entries = _parse(column, role.width)
        numbers = np.full((role.width, len(column)), np.nan, np.float32)
        numbers[:, is_present] = entries.T
        return Values({}, numbers)

    def store(self, column: Column, role: Role) -> pa.Array:
        is_present, entries = _parse(column, _length(role))
        offsets = np.append(0, is_present.cumsum()) * _length(role)
        return pa.LargeListArray.from_arrays(offsets, entries.ravel(), mask=pa.array(~is_present))

    def describe(self, role: Role, id_counts: Mapping[Aspect, int], *, has_numbers: bool) -> str:
        return f"vector of {_length(role):,} number{'s' * (role.width > 1)}"

    def json_value(self, role: Role) -> JsonValue:
        items, length = {"type": ["number", "null"]}, _length(role)
        return JsonValue(
            ["array"],
            f"A vector of {length:,} numbers.",
            [0.5] * length,
            {"items": items, "minItems": length, "maxItems": length},
        )

    def onnx_shape(self, role: Role) -> tuple[int, ...]:
        return (_length(role),)

    def export_test_input(self, role: Role, source: CheckSource) -> NDArray[Any]:
        return np.where(source.missing[:, None], np.nan, source.numbers)

    def export_test_column(self, values: NDArray[Any]) -> pa.Array:
        return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


class LongVector(Vector):
    """It gives the additive model a linear term, and the rest only its principal components."""

    name = "long vector"
    setting = None

    @classmethod
    def in_place_of(cls, role: Role) -> Role:
        """Return the role as one of this kind, if it is that of a vector that is long enough."""
        if role.kind != Vector.name or role.width <= LONGEST_SHORT:
            return role
        return role.model_copy(update={"kind": cls.name, "width": COMPONENTS, "length": role.width})

    def detect(self, name: str, profile: ColumnProfile) -> bool:
        return False

    def read(self, column: Column, role: Role, now: Times) -> Values:
        distinct, cell_of_row = _distinct_cells(column)
        is_present, vectors = _parse(distinct, role.length)
        firsts, of_present = np.unique(vector_hashes(vectors), True, True)[1:]
        # The last record is that of the missing vectors.
        values = np.vstack([vectors[firsts], np.full(role.length, np.nan, np.float32)])
        of_cell = np.full(len(distinct), len(firsts))
        of_cell[is_present] = of_present
        return Values({}, vectors=Vectors(values, of_cell[cell_of_row]))


def vector_hashes(vectors: NDArray[np.float32]) -> NDArray[np.uint64]:
    bits = vectors.view(np.uint32)
    factors = np.random.default_rng(0).integers(2**63, size=bits.shape[1], dtype=np.uint64)
    return np.asarray(np.einsum("ij,j->i", bits, 2 * factors + 1))


def _distinct_cells(column: Column) -> tuple[Column, NDArray[Any]]:
    """Text is parsed once for each distinct cell. A side table gives its column in that form."""
    cells = column.original
    if not (isinstance(cells, pa.DictionaryArray) and is_list(cells.type.value_type)):
        if not column.is_text:
            return column, np.arange(len(column))
        cells = pc.dictionary_encode(column.values, null_encoding="encode")
    values = pa.concat_arrays([cells.dictionary, pa.nulls(1, cells.dictionary.type)])
    of_row = as_numpy(cells.indices.cast(pa.int64()).fill_null(len(values) - 1))

    def place(cell: int) -> str:
        return column.place(int((of_row == cell).argmax()))

    return replace(column, original=values, place=place), of_row


def _length(role: Role) -> int:
    return role.length or role.width


class _Cells(NamedTuple):
    """A column as lists of numbers, of any length."""

    lengths: NDArray[np.int64]  # [rows]; 0 where the cell is missing or empty
    entries: NDArray[np.float64]  # of all the lists, end to end
    bad: NDArray[np.bool_]  # [rows]; true where the cell is not a list of numbers

    @classmethod
    def of(cls, column: Column) -> "_Cells":
        lists = _split(column.values) if column.is_text else column.values
        if not is_list(lists.type):
            is_present = ~as_numpy(lists.is_null(nan_is_null=True))
            return cls(np.zeros(len(lists), np.int64), np.empty(0), is_present)
        lengths = as_numpy(pc.list_value_length(lists).fill_null(0)).astype(np.int64)
        numbers = try_numbers(Column(column.name, lists.flatten()))
        bad = np.zeros(len(lists), bool)
        bad[lengths.cumsum().searchsorted(np.flatnonzero(numbers.bad), "right")] = True
        return cls(lengths, numbers.values, bad)


def _parse(column: Column, length: int) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
    """Return which rows have a vector, and those vectors, [present rows, length]."""
    lengths, entries, bad = _Cells.of(column)
    remedy = "Give null for a missing one. If these are ids, train with --list for the column."
    column.refuse(bad, f"is not a vector of {length:,} numbers. {remedy}")
    if (wrong := (lengths != length) & (lengths > 0)).any():
        column.refuse(
            wrong,
            f"has length {lengths[wrong][0]:,}, where vectors have {length:,} numbers. {remedy}",
        )
    return lengths > 0, as_input(entries).reshape(-1, length)


def _usual_length(profile: ColumnProfile, *, allow_whole: bool) -> int:
    """Return the length of the column's vectors, or 0 if it does not hold vectors.

    With `allow_whole`, lists of integers count as vectors too.
    """
    # `profile.words` counts the cells that are present and not a single number.
    if not profile.first_cells or profile.words < MOSTLY * profile.filled:
        return 0
    column = Column("", profile.first_cells)
    if column.is_text and not matches(column.values, _VECTOR_START).any():
        return 0
    if not column.is_text and pa.types.is_nested(column.values.type.value_type):
        return 0
    lengths, entries, bad = _Cells.of(column)
    is_present = (lengths > 0) | bad
    length = int(np.bincount(lengths[is_present], minlength=1).argmax())
    is_usual = (lengths == length) & ~bad
    if not length or is_usual.sum() < MOSTLY * is_present.sum():
        return 0
    vectors = entries[is_usual.repeat(lengths)].reshape(-1, length)
    has_fractions = (np.floor(vectors) < vectors).any(axis=0)
    if column.is_text and not matches(column.values, r"^\s*[\[{]").any():
        return length if has_fractions.sum() >= 2 else 0  # without brackets, 1.234,56 is one number
    has_text_entries = not column.is_text and pa.types.is_string(column.values.type.value_type)
    return length if allow_whole or (has_fractions.any() and not has_text_entries) else 0


def _commonest_length(profile: ColumnProfile) -> int:
    """Return the length of a column that the user calls vectors, or 0 if it has no such cell."""
    if not profile.first_cells:
        return 0
    lengths, _, bad = _Cells.of(Column("", profile.first_cells))
    return int(np.bincount(lengths[~bad], minlength=1).argmax())


def _split(text: pa.Array) -> pa.Array:
    """Split vectors as JSON, Python, NumPy or PostgreSQL print them, or written as 0.1|0.2."""
    text = normalize_text(pc.ascii_trim(text, "[]{} \t\r\n"), numeric=True)
    text = pc.replace_substring(pc.replace_substring(text, ", ", "|"), ",", "|")
    if pc.match_substring(text, " ").true_count:
        text = pc.replace_substring_regex(text, r"\s*\|\s*|\s+", "|")
    return pc.split_pattern(text, "|").cast(pa.large_list(pa.string()))

"""The base class of the feature kinds, and the data that passes between a kind and the model.

A kind parses one raw column into model inputs, called blocks. There are three sorts: id fields (one
id in each row), numeric inputs and id lists. Later code works on the blocks, and gets anything else
that it needs from the kind's attributes and methods.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from esmm.data.parsing.columns import Column
from esmm.data.parsing.lists import Lists
from esmm.data.parsing.text import Distinct
from esmm.data.parsing.times import TimeFormat
from esmm.data.profiling.profile import ColumnProfile
from esmm.kinds.graph import Graph, IdField, ListEntries, Value, normalised_ids
from esmm.settings import DateOrder

Aspect = str  # names one of a column's id fields: "value" for its own ids, or a time's "hour"
Times = NDArray[np.float64]  # Unix seconds, with NaN where a time is missing


class Role(BaseModel):
    """How a model reads one column. Training decides it, and it is stored with the model.

    `Kind.configure` may return further keys with JSON values. Pydantic keeps them in `model_extra`.
    """

    model_config = ConfigDict(frozen=True, extra="allow")

    name: str  # unique among the model's columns
    source: str  # the column's name in its own table
    kind: str  # the name of a registered kind
    side: int | None = None  # the index of the side table that holds the column
    width: int = 1  # how many numeric inputs the column gives, if it gives any
    length: int = 0  # of a long vector, whose numeric inputs are its principal components

    # These say how the cells are written, and are passed to the parsers in `esmm.data.parsing`.
    commas: bool = False  # commas separate a list's ids
    separator: str = ""  # another character that separates them, such as a space
    weighted: bool = False  # a list's ids end in ":weight"
    decimal_comma: bool = False
    numbered: bool = False  # the integers are ids, so text among them is an id, not an error
    date_order: TimeFormat | None = None
    relative: bool = False  # the times are seconds from an unknown start, and not dates
    durations_in_seconds: bool = True  # otherwise they are read as microseconds


class Vectors(NamedTuple):
    """A column of long vectors, in which equal ones are held once."""

    values: NDArray[np.float32]  # [records, length]
    owners: NDArray[np.int64]  # each row's record


class Values(NamedTuple):
    """What a kind reads from one batch of a column."""

    ids: dict[Aspect, pa.Array | Distinct]  # raw ids, or a `Distinct` of normalised ones
    numbers: NDArray[np.float32] | None = None  # [role.width, rows], with NaN where missing
    lists: Lists | None = None  # how the ids of the kind's `list_aspect` are divided among the rows
    times: Times | None = None  # only the impression's time has them
    vectors: Vectors | None = None  # the encoder makes `numbers` from them


class JsonValue(NamedTuple):
    """How the OpenAPI document describes a column."""

    types: list[str]
    description: str
    example: Any
    constraints: Mapping[str, Any] = {}  # further JSON Schema keywords


class NumericKeys(NamedTuple):
    """The keys of a side table that can be represented in a numeric ONNX input."""

    texts: pa.Array
    numbers: NDArray[Any]  # each key as the input holds it


class CheckSource(NamedTuple):
    """Random values from which `Kind.export_test_input` builds test rows for an ONNX export."""

    rng: np.random.Generator
    ids: pa.Array  # an id from the column's vocabulary for each row
    numbers: NDArray[
        np.float64
    ]  # [rows, the cell's numbers], spread over the range seen in training
    unseen: NDArray[np.bool_]  # the rows that should get an id that the model doesn't know
    missing: NDArray[np.bool_]  # the rows that should get no value
    now: float  # a typical time of an impression
    field: IdField | None  # the column's first id field, if training kept one


class Kind(ABC):
    """One sort of column. To add a kind, subclass this in a file and register it in `KINDS`.

    A kind has no state: whatever differs between its columns is in their `Role`.

    Set `name` and at least one of `aspects` and `has_numbers`; a list kind sets `has_lists` and
    `aspects = ("value",)`. Implement `detect` and the abstract methods. ONNX export also needs
    `onnx_codes` for id fields and `onnx_lists` for lists, and `onnx_numbers` unless the input
    already holds the numbers.
    """

    name: ClassVar[str]
    setting: ClassVar[str | None] = None  # the `Settings` field that requests it, such as "list"

    # The blocks that the kind gives.
    aspects: ClassVar[tuple[Aspect, ...]] = ()  # its id fields, which are the keys of `Values.ids`
    has_numbers: ClassVar[bool] = False
    has_lists: ClassVar[bool] = False  # the field `list_aspect` has a list of ids in each row
    list_aspect: ClassVar[Aspect] = "value"
    repairs_list_ids: ClassVar[bool] = True  # whether an unknown one may be a damaged known one
    # For a closed set of ids, such as hours: all of them, starting with "" (missing). `read` must
    # then return a `Distinct` that indexes this array.
    fixed_ids: ClassVar[pa.Array | None] = None

    # What its values mean.
    is_time: ClassVar[bool] = False  # the raw values are points in time
    is_impression_time: ClassVar[bool] = False  # its `times` are the `now` of the other columns
    is_age: ClassVar[bool] = False  # the numbers are days before the impression's time
    numbers_may_be_ids: ClassVar[bool] = False  # if so, new values may lie far past training's

    onnx_type: ClassVar[type[np.generic]] = np.object_  # `object_` is for strings

    # Choosing the kind

    def detect(self, name: str, profile: ColumnProfile) -> bool:
        """Whether a column is of this kind, given that the kinds before it in `KINDS` said no."""
        return False

    def accepts(self, requested: "Kind", profile: ColumnProfile) -> bool:
        """Whether this kind handles a column that the user flagged as `requested`.

        It may differ from the requested kind: `Vector` handles lists named by `--numeric`.
        """
        return requested is self

    def configure(
        self, name: str, profile: ColumnProfile, date_order: DateOrder | None, *, requested: bool
    ) -> dict[str, Any]:
        """Return the settings for the column's `Role`, or refuse a column that can't be read."""
        return {}

    def in_side_table(self, role: Role, profile: ColumnProfile) -> Role:
        """Return the role that a column which was detected as this kind has in a side table."""
        return role

    # Reading a column

    @abstractmethod
    def read(self, column: Column, role: Role, now: Times) -> Values:
        """Parse a batch of the column. `now` has each impression's time.

        A column from a request's context has one cell, which then holds for all the rows.
        """

    @abstractmethod
    def store(self, column: Column, role: Role) -> pa.Array:
        """Return the column as a model's side table keeps it. `read` must accept the result."""

    def times(self, column: Column, role: Role) -> Times:
        """Parse the column as times. A kind with `is_time` implements this."""
        raise NotImplementedError

    def unseen_limit(self, aspect: Aspect, known_ids: int) -> float | None:
        """Return the largest share of unseen ids that is not drift, or None for the default."""
        return None

    # Describing a column

    @abstractmethod
    def describe(self, role: Role, id_counts: Mapping[Aspect, int], *, has_numbers: bool) -> str:
        """Return the column's description in `esmm inspect`, given the blocks that were kept."""

    @abstractmethod
    def json_value(self, role: Role) -> JsonValue:
        """Describe the column's value in an HTTP request."""

    # ONNX. A kind implements the method for each sort of block that it gives, and `raw` is the
    # column's input. Each must compute what `read` does, and every export checks that it does.

    def onnx_shape(self, role: Role) -> tuple[int, ...]:
        """Return the shape of one row of the column's input."""
        return ()

    def onnx_codes(self, graph: Graph, raw: Value, field: IdField) -> Value:
        """Add the nodes that give a field's codes, as int64 [rows]."""
        raise NotImplementedError

    def onnx_ids(self, graph: Graph, raw: Value) -> Value:
        """Add the nodes that give each row's one id, as normalised text."""
        return normalised_ids(graph, raw)

    def onnx_numbers(self, graph: Graph, raw: Value, role: Role, now: Value | None) -> Value:
        """Add the nodes that give the numbers, as doubles [rows] or [rows, width]."""
        return raw

    def onnx_lists(self, graph: Graph, raw: Value, role: Role, field: IdField) -> ListEntries:
        """Add the nodes that give the entries of the lists."""
        raise NotImplementedError

    def onnx_keys(self, texts: pa.Array, role: Role) -> NumericKeys:
        """Read a side table's keys as the input holds them, if `onnx_type` is not a string."""
        raise NotImplementedError

    @abstractmethod
    def export_test_input(self, role: Role, source: CheckSource) -> NDArray[Any]:
        """Generate an ONNX input that tests the export: known, unseen and missing values."""

    def export_test_column(self, values: NDArray[Any]) -> pa.Array:
        """Convert the result of `export_test_input` to the equivalent column for `predict`."""
        return pa.array(values)

    # What follows from the attributes above

    @property
    def has_one_id(self) -> bool:
        """Whether each cell is one id, such as a user's or an item's."""
        return "value" in self.aspects and not self.is_list("value")

    def is_list(self, aspect: Aspect) -> bool:
        return self.has_lists and aspect == self.list_aspect

"""The ONNX graph builder as a kind sees it, and the nodes that several kinds share.

`esmm.export` passes the builder in, so that this package does not import onnx.
"""

import re
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.parsing.index import BARE_UUID, UUID, Index
from esmm.data.parsing.text import MISSING_VALUES, as_numpy, matches

UNKNOWN = 0  # the code of every id that is not in its field's vocabulary
UNSEEN_ID = "esmm-unseen-id"  # for the rows on which an export is checked


class Value(str):
    """A tensor's name. Any other input of a node, even a plain `str`, is a constant."""


class Graph(Protocol):
    """`graph.Add(x, 1.0)` adds a node of that ONNX operator, and returns its output."""

    def __getattr__(self, operator: str) -> Callable[..., Value]: ...

    def node(self, operator: str, inputs: Any, outputs: int, **attributes: Any) -> list[Value]:
        """Add a node that has several outputs."""

    def cast(self, value: Value, dtype: type[np.generic]) -> Value: ...

    def look_up(self, keys: Value, known: Any, values: Any, default: int) -> Value:
        """Map each of `keys` that is in `known` to its integer in `values`."""


class IdField(Protocol):
    """A fitted id field, which is an `esmm.features.encoder.Field`."""

    @property
    def aspect(self) -> str: ...

    @property
    def vocabulary(self) -> pa.Array: ...

    @property
    def index(self) -> Index: ...

    @property
    def missing_code(self) -> int: ...


class ListEntries(NamedTuple):
    """The entries of all the rows' lists, end to end."""

    rows: Value  # the row that each entry belongs to
    codes: Value
    weights: Value
    ids: Value | None = None  # normalised, if the entries are ids that another column may have


def normalised_ids(graph: Graph, text: Value) -> Value:
    """Give each id its one spelling, as `esmm.data.parsing.ids` does.

    At least one id must not be empty, because StringSplit would then give no piece to take.
    """
    text = _first_piece(graph, text, maxsplit=0)  # this trims the spaces
    for mark in ".,":
        is_whole = graph.RegexFullMatch(text, pattern=rf"-?\d+[{mark}]0+")
        text = graph.Where(is_whole, _first_piece(graph, text, delimiter=mark, maxsplit=1), text)
    for words, meaning in {
        "true": "1",
        "false": "0",
        "|".join(map(re.escape, MISSING_VALUES)): "",
    }.items():
        text = graph.Where(graph.RegexFullMatch(text, pattern=f"(?i)(?:{words})"), meaning, text)
    return text


def codes_among(graph: Graph, ids: Value, vocabulary: pa.Array) -> Value:
    """Find each normalised id's position in `vocabulary`, counted from 1, or else `UNKNOWN`.

    A UUID also matches its form without dashes.
    """

    def look_up(text: Value, chosen: NDArray[np.bool_]) -> Value:
        known = as_numpy(vocabulary.filter(chosen))
        return graph.look_up(text, known, 1 + np.flatnonzero(chosen), UNKNOWN)

    is_bare = matches(vocabulary, BARE_UUID)
    codes = look_up(ids, as_numpy(vocabulary.is_valid()) & ~is_bare)
    if not is_bare.any():
        return codes
    bare_codes = look_up(_without_uuid_dashes(graph, ids), is_bare)
    return graph.Where(graph.Equal(codes, UNKNOWN), bare_codes, codes)


def _without_uuid_dashes(graph: Graph, ids: Value) -> Value:
    is_uuid = graph.RegexFullMatch(ids, pattern=UUID)
    uuids = graph.Where(is_uuid, ids, "0-0-0-0-0")
    groups, _ = graph.node("StringSplit", [uuids], 2, delimiter="-")
    bare = reduce(graph.StringConcat, (graph.Gather(groups, index, axis=1) for index in range(5)))
    return graph.Where(is_uuid, bare, ids)


def _first_piece(graph: Graph, text: Value, **split: str | int) -> Value:
    return graph.Gather(graph.node("StringSplit", [text], 2, **split)[0], 0, axis=1)

"""Ids and lists from strings, as `esmm.data.parsing` reads them."""

import re
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.parsing.index import BARE_UUID, UUID
from esmm.data.parsing.lists import WEIGHT
from esmm.data.parsing.text import GAPS, as_numpy, matches
from esmm.export.graph import DOUBLE, FLOAT, Graph, Value
from esmm.kinds.roles import Role


class Entries(NamedTuple):
    """All the lists' entries, end to end."""

    rows: Value
    ids: Value
    weights: Value


def spelled(graph: Graph, text: Value) -> Value:
    """Some id of the batch must not be empty, since StringSplit then gives nothing to take."""
    text = _first_piece(graph, text, maxsplit=0)  # trims
    for mark in ".,":
        is_whole = graph.RegexFullMatch(text, pattern=rf"-?\d+[{mark}]0+")
        text = graph.Where(is_whole, _first_piece(graph, text, delimiter=mark, maxsplit=1), text)
    for words, meaning in {"true": "1", "false": "0", "|".join(map(re.escape, GAPS)): ""}.items():
        text = graph.Where(graph.RegexFullMatch(text, pattern=f"(?i)(?:{words})"), meaning, text)
    return text


def codes_among(graph: Graph, ids: Value, known: pa.Array) -> Value:
    """Each spelled id's place in `known` counted from 1, or else 0. A UUID finds its bare form."""

    def look_up(text: Value, chosen: NDArray[np.bool_]) -> Value:
        return graph.look_up(text, as_numpy(known.filter(chosen)), 1 + np.flatnonzero(chosen), 0)

    is_bare = matches(known, BARE_UUID)
    codes = look_up(ids, as_numpy(known.is_valid()) & ~is_bare)
    if not is_bare.any():
        return codes
    return graph.Where(graph.Equal(codes, 0), look_up(_without_dashes(graph, ids), is_bare), codes)


def _without_dashes(graph: Graph, ids: Value) -> Value:
    """Only a UUID loses them."""
    is_uuid = graph.RegexFullMatch(ids, pattern=UUID)
    groups = graph.node("StringSplit", [graph.Where(is_uuid, ids, "0-0-0-0-0")], 2, delimiter="-")[
        0
    ]
    bare = reduce(graph.StringConcat, (graph.Gather(groups, at, axis=1) for at in range(5)))
    return graph.Where(is_uuid, bare, ids)


def entries(graph: Graph, text: Value, role: Role, most_colons: int) -> Entries:
    """A blank entry has the weight 0. No id with over `most_colons` is known."""
    rows = graph.Range(0, graph.Size(text), 1)
    for mark in "|" + "," * role.commas + role.separator:
        pieces, counts = graph.node("StringSplit", [text], 2, delimiter=mark)
        places = graph.Range(0, graph.Gather(graph.Shape(pieces), 1), 1)
        filled = graph.NonZero(graph.Less(places, graph.Unsqueeze(counts, [1])))  # [2, entries]
        text, rows = (
            graph.GatherND(pieces, graph.Transpose(filled)),
            graph.Gather(rows, graph.Gather(filled, 0)),
        )
    weights = graph.Expand(1.0, graph.Shape(rows))
    if role.weighted:
        text, weights = _weighed(graph, text, most_colons)
    ids = spelled(graph, text)
    weights = graph.Where(graph.RegexFullMatch(ids, pattern=""), 0.0, weights)
    return Entries(rows, ids, graph.Cast(weights, to=FLOAT))


def _weighed(graph: Graph, text: Value, most_colons: int) -> tuple[Value, Value]:
    has_weight = graph.RegexFullMatch(text, pattern=f"(?s).*{WEIGHT}")
    pieces, counts = graph.node(
        "StringSplit", [graph.Where(has_weight, text, "0:1")], 2, delimiter=":"
    )
    last = graph.Sub(counts, 1)

    def piece(at: Value) -> Value:
        pairs = [graph.Unsqueeze(own, [1]) for own in (graph.Range(0, graph.Size(at), 1), at)]
        return graph.GatherND(pieces, graph.Concat(*pairs, axis=1))

    # An id's own colons are put back. One more than any known id has is enough to make it unknown.
    ids = graph.Gather(pieces, 0, axis=1)
    for index in range(1, most_colons + 2):
        longer = graph.StringConcat(graph.StringConcat(ids, ":"), piece(graph.Min(last, index)))
        ids = graph.Where(graph.Less(index, last), longer, ids)
    return graph.Where(has_weight, ids, text), graph.Cast(piece(last), to=DOUBLE)


def _first_piece(graph: Graph, text: Value, **split: str | int) -> Value:
    return graph.Gather(graph.node("StringSplit", [text], 2, **split)[0], 0, axis=1)

"""Which of the user's columns each of a model's inputs comes from, and how, in words."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoder import Field
from esmm.history.features import FIRST_OF_KEYS, scales_of
from esmm.stages.architecture import Architecture
from esmm.stages.content import Source as ContentSource

VALUE = "value"
TIMESCALES = "hour", "day", "week", "180 days"  # as `history.counts` has them
IN_REQUEST = "compared with the rest of the request"


class Source(NamedTuple):
    column: str
    detail: str


BASE = Source("(base)", "a row about which nothing is known")
Origin = Sequence[Source]  # an input that is made of two columns is shared equally between them


class Sources:
    """For each sort of input, a matrix of [inputs, sources] that says whose each input is."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture, encoder = architecture, architecture.encoder
        self._fields = [[_of_field(field)] for field in encoder.fields]
        self._numbers = [[Source(scale.role.name, VALUE)] for scale in encoder.scales]
        self._time = encoder.time.name if encoder.time else BASE.column
        singles = self._fields[: len(encoder.singles)]
        embeddings = [
            o for o, f in zip(self._fields, encoder.fields, strict=True) for _ in range(f.dim)
        ]
        numeric = list(self._numeric_inputs())
        origins: dict[str, Sequence[Origin]] = {
            "terms": [
                *self._terms(),
                *(self._content(term.source) for term in architecture.content),
            ],
            "tower_inputs": embeddings + numeric,
            "tree_inputs": numeric + singles,
            "history": list(self._history()),
            "position": [
                [Source(encoder.position.column, "display position")] if encoder.position else []
            ],
            "level": [
                [Source(self._time, "overall rate at this time") if architecture.history else BASE]
            ],
            "value_terms": singles + 2 * self._numbers,
        }
        every = (source for group in origins.values() for origin in group for source in origin)
        self.all = [BASE, *sorted(set(every) - {BASE})]
        self._matrices = {name: self._matrix(group) for name, group in origins.items()}
        # The towers get each goal's additive logit too. Its terms say whose that is.
        self.logit_inputs = [i for i, origin in enumerate(origins["tower_inputs"]) if not origin]

    def __getitem__(self, inputs: str) -> NDArray[np.float32]:
        return self._matrices[inputs]

    def _matrix(self, origins: Sequence[Origin]) -> NDArray[np.float32]:
        places = {source: place for place, source in enumerate(self.all)}
        matrix = np.zeros((len(origins), len(places)), np.float32)
        for row, origin in enumerate(origins):
            for source in origin:
                matrix[row, places[source]] += 1 / len(origin)
        return matrix

    def _terms(self) -> list[Origin]:
        if (statistics := self._architecture.statistics) is None:
            return []
        terms = statistics.terms
        simple = self._fields[: terms.fields] + [n for n in self._numbers for _ in terms.bins]
        crosses = (_together(simple[c.first][0], simple[c.second][0]) for c in terms.crosses)
        return [*simple, *crosses]

    def _content(self, source: ContentSource) -> Origin:
        encoder = self._architecture.encoder
        if source.sort == "vector":
            return [Source(encoder.vector_roles[source.column].name, VALUE)]
        own = _of_field(source.field(encoder))
        if source.sort == "list":
            return [own]
        [other] = self._fields[source.other]
        if source.sort == "match":
            return [Source(own.column, f"how often it holds the row's {other.column}")]
        return _together(own, other)

    def _numeric_inputs(self) -> Iterator[Origin]:
        """In the order of `stages.forward.numeric_inputs`."""
        architecture, singles = self._architecture, len(self._architecture.encoder.singles)
        goals = len(architecture.goals)
        yield from self._numbers
        yield from (self._numbers[index] for index in architecture.flagged_numbers)
        if architecture.statistics:
            for term in architecture.content:
                yield from [self._content(term.source)] * term.source.width(goals)
            yield from (origin for origin in self._terms() for _ in range(goals))
            yield from (origin for origin in self._fields[:singles] for _ in range(goals + 1))
            yield from [()] * goals
        if architecture.pools_by_mean:
            yield from ([Source(own.column, "length")] for [own] in self._fields[singles:])
        yield from self._request()
        yield from self._history()

    def _request(self) -> Iterator[Origin]:
        if (spec := self._architecture.request) is None:
            return
        request, history = self._architecture.encoder.request or "", list(self._history())
        compared = [*(self._numbers[i] for i in spec.numbers), *(history[i] for i in spec.history)]
        yield [Source(request, "number of rows in the request")]
        for origin in 2 * compared:  # the z-scores, and then the ranks
            yield [Source(column, f"{detail}, {IN_REQUEST}") for column, detail in origin]
        yield from [[Source(request, f"the row's additive score, {IN_REQUEST}")]] * spec.goals

    def _history(self) -> Iterator[Origin]:
        if (spec := self._architecture.history) is None:
            return
        yield from [[Source(self._time, "age of the history")]] * FIRST_OF_KEYS
        plurals = ["impressions", *(goal.plural for goal in self._architecture.goals)]
        for key in spec.keys:
            details = [f"{p} in the last {TIMESCALES[s]}" for s in scales_of(key) for p in plurals]
            details += [f"time since the last {plural[:-1]}" for plural in plurals]
            names = [spec.columns[index] for index in key]
            for detail in [*details, "time since the first impression"]:
                yield [Source(name, detail + _with_the_same(names, name)) for name in names]


def _of_field(field: Field) -> Source:
    """A time has an hour and a weekday. Any other column is its value."""
    return Source(field.role.name, field.aspect if field.kind.is_time else VALUE)


def _together(one: Source, other: Source) -> Origin:
    if one.column == other.column:
        return one, other
    pairs = (one, other), (other, one)
    return [Source(a.column, f"{a.detail}, together with {b.column}") for a, b in pairs]


def _with_the_same(names: Sequence[str], own: str) -> str:
    others = " and ".join(name for name in names if name != own)
    return f", with the same {others}" if others else ""

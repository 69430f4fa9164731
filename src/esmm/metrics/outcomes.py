"""Labels and predicted rates, from which each output is evaluated on the rows that it covers."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import chunks
from esmm.goals import Goal, Output
from esmm.metrics.measures import Chunks, Scored

CHUNK = 1 << 16

# Each goal's predicted rate given its parent: an array [goals, rows], or one array for each goal.
Rates = NDArray[np.floating[Any]] | Sequence[NDArray[np.floating[Any]]]


class Classes(NamedTuple):
    """A partition of the rows into groups or slices."""

    of_row: NDArray[np.int32]  # each row's code
    names: Any  # a sequence with an entry for each code


@dataclass(frozen=True)
class Outcomes:
    """The arrays may be memory maps. A delayed goal is evaluated only where `maturity` is 1."""

    goals: Sequence[Goal]
    positive: NDArray[np.bool_]  # [rows, goals]
    weight: NDArray[np.float32]
    rates: Rates
    maturity: NDArray[np.float32] | None = None
    groups: Classes | None = None
    only: tuple[NDArray[np.int32], int] | None = None  # each row's slice, and the slice to keep
    first_slot: Rates | None = None  # the rates with every row in the first slot, if slots matter

    @property
    def group_count(self) -> int:
        return len(self.groups.names) if self.groups else 0

    @property
    def has_immature_rows(self) -> bool:
        return self.maturity is not None and bool(self.maturity.min(initial=1) < 1)

    def as_ranked(self) -> "Outcomes":
        """The same outcomes with the scores that a ranking uses, which ignore the logged slot."""
        if self.first_slot is None:
            return self
        return replace(self, rates=self.first_slot, first_slot=None)

    def of(self, output: Output) -> Chunks:
        """The labels and scores of one output, as a function that starts a pass over them."""

        def score(rates: Rates, rows: slice | NDArray[np.int64]) -> NDArray[np.floating[Any]]:
            return reduce(operator.mul, (rates[goal][rows] for goal in output.factors))

        def one_pass() -> Iterator[Scored]:
            for chunk in chunks(len(self.positive), CHUNK):
                rows = self._covered_rows(output, chunk)
                yield Scored(
                    np.ascontiguousarray(self.positive[:, output.goal][rows]),
                    score(self.rates, rows),
                    self.weight[rows],
                    self.groups.of_row[rows] if self.groups else None,
                    None if self.first_slot is None else score(self.first_slot, rows),
                )

        return one_pass

    def _covered_rows(self, output: Output, chunk: slice) -> slice | NDArray[np.int64]:
        covered = np.ones(chunk.stop - chunk.start, bool)
        if (condition := output.condition(self.goals)) is not None:
            covered &= self.positive[chunk, condition]
        if output.is_delayed(self.goals) and self.maturity is not None:
            covered &= self.maturity[chunk] == 1
        if self.only:
            slice_of_row, kept = self.only
            covered &= slice_of_row[chunk] == kept
        return chunk if covered.all() else chunk.start + np.flatnonzero(covered)

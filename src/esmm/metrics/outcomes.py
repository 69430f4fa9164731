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
from esmm.impressions.funnel import Labels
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
    """The arrays may be memory maps. A goal is evaluated only where its `maturity` is 1."""

    goals: Sequence[Goal]
    positive: NDArray[np.bool_]  # [rows, goals]
    weight: NDArray[np.float32]
    rates: Rates
    maturity: NDArray[np.float32] | None = None  # [rows, goals]
    groups: Classes | None = None
    only: tuple[NDArray[np.int32], int] | None = None  # each row's slice, and the slice to keep
    first_slot: Rates | None = None  # the rates with every row in the first slot, if slots matter
    # Whether a row's score may depend on the labels of others in its group, through the history.
    groups_leak: bool = False
    counts: NDArray[np.float32] | None = None  # as `Labels.counts`
    # Each row's conversion value, as observed and as predicted, if both are known.
    amounts: tuple[NDArray[np.float32], NDArray[np.floating[Any]]] | None = None

    @classmethod
    def of_labels(
        cls,
        goals: Sequence[Goal],
        labels: Labels,
        rates: Rates,
        maturity: NDArray[np.float32],
        first_slot: Rates | None,
    ) -> "Outcomes":
        counts = labels.counts if labels.has_counts else None
        return cls(
            goals,
            labels.positive,
            labels.weight,
            rates,
            maturity,
            first_slot=first_slot,
            counts=counts,
        )

    @property
    def group_count(self) -> int:
        return len(self.groups.names) if self.groups else 0

    def has_immature_rows(self, output: Output) -> bool:
        return self.maturity is not None and any(
            self.maturity[:, goal].min(initial=1) < 1 for goal in output.factors
        )

    def as_ranked(self) -> "Outcomes":
        """The same outcomes with the scores that a ranking uses, which ignore the logged slot."""
        if self.first_slot is None:
            return self
        return replace(self, rates=self.first_slot, first_slot=None)

    def of(self, output: Output, given: NDArray[np.float32] | None = None) -> Chunks:
        """One output's labels, with its scores or those `given`. Each call starts a pass."""

        def score(rates: Rates, rows: slice | NDArray[np.int64]) -> NDArray[np.floating[Any]]:
            if given is not None:
                return given[rows]
            return reduce(operator.mul, (rates[goal][rows] for goal in output.factors))

        def one_pass() -> Iterator[Scored]:
            for chunk in chunks(len(self.positive), CHUNK):
                rows = self.covered_rows(output, chunk)
                scored = Scored(
                    np.ascontiguousarray(self.positive[:, output.goal][rows]),
                    score(self.rates, rows),
                    self.weight[rows],
                    self.groups.of_row[rows] if self.groups else None,
                    None if self.first_slot is None else score(self.first_slot, rows),
                )
                yield scored if self.counts is None else self._by_class(scored, output, rows)

        return one_pass

    def _by_class(self, scored: Scored, output: Output, rows: slice | NDArray[np.int64]) -> Scored:
        """Turn each row of counts into one row for its positives and one for its negatives."""
        assert self.counts is not None
        condition, positives = output.condition(self.goals), self.counts[rows, output.goal]
        trials = scored.weight if condition is None else self.counts[rows, condition]
        weights = np.stack([trials - positives, positives])
        label, row = np.nonzero(weights > 0)
        group, first_slot = (
            None if a is None else a[row] for a in (scored.group, scored.first_slot)
        )
        return Scored._make(
            [label == 1, scored.score[row], weights[label, row], group, first_slot, True]
        )

    def covered_rows(self, output: Output, chunk: slice) -> slice | NDArray[np.int64]:
        covered = np.ones(chunk.stop - chunk.start, bool)
        if (condition := output.condition(self.goals)) is not None:
            covered &= self.positive[chunk, condition]
        for goal in output.factors:
            if self.goals[goal].delayed and self.maturity is not None:
                covered &= self.maturity[chunk, goal] == 1
        if self.only:
            slice_of_row, kept = self.only
            covered &= slice_of_row[chunk] == kept
        return chunk if covered.all() else chunk.start + np.flatnonzero(covered)

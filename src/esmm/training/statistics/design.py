"""The additive model's design matrix: an intercept, the slot, the period, the terms and the slopes.

A slope is a coefficient that multiplies a number's normal score. Scoring needs no slopes: once
fitted, each is added into its number's finest bins. It needs no period either. That column only
keeps a change of the overall level out of the coefficients of the ids that were alive at the time.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import FOLDS, Rows
from esmm.goals import CLICK
from esmm.stages.content import ContentTerm
from esmm.stages.terms import FIRST_BIN, Terms
from esmm.training.statistics.tasks import Task

INTERCEPT, SLOT, PERIOD, FIRST_TERM = range(4)

Floats = NDArray[np.float32]


class Columns(NamedTuple):
    codes: NDArray[np.int32]  # [rows, columns]; 0 means no value
    covariates: Floats  # [rows, slopes]; the slopes are the last columns


def content_offsets(content: Sequence[ContentTerm], task: Task, rows: Rows) -> Floats:
    """What the content terms add to the rows' logits under each table, [rows, tables].

    Without terms, it has no rows.
    """
    offsets = np.zeros((len(rows) * bool(content), FOLDS + 1), np.float32)
    for term in content:
        values, of_row = term.in_all_tables(task.dataset.features, rows)
        offsets += values[of_row, :, task.index]
    return offsets


@dataclass(frozen=True)
class Design:
    terms: Terms
    slots: int
    has_slopes: bool = True  # whether each number has a slope

    @cached_property
    def sloped(self) -> list[int]:
        """The column of each number's finest bins."""
        first, resolutions = FIRST_TERM + self.terms.fields, len(self.terms.bins)
        return [
            first + (number + 1) * resolutions - 1
            for number in range(self.terms.numbers * self.has_slopes)
        ]

    def number_columns(self, numbers: Sequence[int]) -> list[int]:
        """The columns of these numbers' bins and slopes."""
        resolutions = range(len(self.terms.bins))
        bins = (self.sloped[number] - coarser for number in numbers for coarser in resolutions)
        return [*bins, *(self.first_slope + number for number in numbers)]

    def crosses_of(self, columns: Container[int]) -> list[int]:
        """The columns of the crosses that have one of `columns` as a part."""
        crosses = enumerate(self.terms.crosses, self.first_slope - len(self.terms.crosses))
        return [c for c, cross in crosses if any(FIRST_TERM + t in columns for t in cross[:2])]

    @cached_property
    def sizes(self) -> list[int]:
        return [2, self.slots + 1, FOLDS + 1, *self.terms.sizes, *[2] * len(self.sloped)]

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        return np.cumsum([0, *self.sizes[:-1]])

    @cached_property
    def bin_centres(self) -> Floats:
        """The normal score of each code of the finest bins. It is 0 where a value is missing."""
        bins = self.terms.bins[-1]
        centres = [NormalDist().inv_cdf((index + 0.5) / bins) for index in range(bins)]
        return np.array([0] * FIRST_BIN + centres, np.float32)

    @property
    def first_slope(self) -> int:
        return FIRST_TERM + len(self.terms.sizes)

    def columns(self, task: Task, rows: Rows) -> Columns:
        dataset, features = task.dataset, task.dataset.features
        inputs = features.codes.take(rows, axis=0), features.numbers.take(rows, axis=0)
        codes = np.ones((len(rows), len(self.sizes)), np.int32)
        if task.goal == CLICK:
            codes[:, SLOT] += features.slots[rows]
        codes[:, FIRST_TERM : self.first_slope] = self.terms.codes(*inputs)
        codes[:, PERIOD] = dataset.folds[rows] + 1 if dataset.has_periods else 0
        return Columns(codes, np.ascontiguousarray(self.bin_centres[codes[:, self.sloped]]))

    def without_slopes(self, posteriors: Floats) -> Floats:
        """Add the slopes into their columns, in place, and return the posteriors without them.

        `posteriors` is [entries, mean and variance, tables].
        """
        columns, moments = np.split(posteriors, self.starts[1:]), np.array([[1], [2]])
        slopes = iter(columns[self.first_slope :])
        for column in self.sloped:
            columns[column] += self.bin_centres[:, None, None] ** moments * next(slopes)[1]
        return posteriors[: sum(self.sizes[: self.first_slope])]

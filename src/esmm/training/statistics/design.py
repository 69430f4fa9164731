"""The additive model's columns: an intercept, the slot, the terms, then slopes.

A slope is an effect in proportion to an amount: to a number's normal score, or to the time. Scoring
knows nothing of slopes. Once fitted, each is added into the table of the column that it belongs to.
"""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import Rows
from esmm.stages.terms import FIRST_BIN, Terms
from esmm.training.statistics.tasks import Task

INTERCEPT, SLOT, FIRST_TERM = 0, 1, 2

Floats = NDArray[np.float32]


class Columns(NamedTuple):
    codes: NDArray[np.int32]  # [rows, columns]; 0 is no value
    amounts: Floats  # [rows, slopes], for the last columns


@dataclass(frozen=True)
class Design:
    terms: Terms
    slots: int
    trending: tuple[int, ...] = ()  # the columns whose effects move with time
    has_slopes: bool = True  # for the numbers

    @cached_property
    def sloped(self) -> list[int]:
        """The column of each number's finest bins."""
        first, each = FIRST_TERM + self.terms.fields, len(self.terms.bins)
        return [
            first + (number + 1) * each - 1
            for number in range(self.terms.numbers * self.has_slopes)
        ]

    @property
    def of_numbers(self) -> list[int]:
        """The columns of all numbers' bins and slopes."""
        bins = (
            finest - coarser for finest in self.sloped for coarser in range(len(self.terms.bins))
        )
        return [*bins, *range(self.first_slope, self.first_slope + len(self.sloped))]

    @cached_property
    def sizes(self) -> list[int]:
        plain = [2, self.slots + 1, *self.terms.sizes]
        return [*plain, *[2] * len(self.sloped), *(plain[column] for column in self.trending)]

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        return np.cumsum([0, *self.sizes[:-1]])

    @cached_property
    def bin_centres(self) -> Floats:
        """The normal score of each code of the finest bins. No value and a gap have none."""
        bins = self.terms.bins[-1]
        centres = [NormalDist().inv_cdf((at + 0.5) / bins) for at in range(bins)]
        return np.array([0] * FIRST_BIN + centres, np.float32)

    @property
    def first_slope(self) -> int:
        return FIRST_TERM + len(self.terms.sizes)

    def columns(self, task: Task, rows: Rows) -> Columns:
        dataset, features = task.dataset, task.dataset.features
        inputs = features.codes.take(rows, axis=0), features.numbers.take(rows, axis=0)
        codes = np.ones((len(rows), len(self.sizes)), np.int32)
        if task.is_click:
            codes[:, SLOT] += features.slots[rows]
        codes[:, FIRST_TERM : self.first_slope] = self.terms.codes(*inputs)
        amounts = self.bin_centres[codes[:, self.sloped]]
        if self.trending:
            assert dataset.periods is not None
            codes[:, -len(self.trending) :] = codes[:, self.trending]
            when = dataset.periods[dataset.folds[rows], None]
            amounts = np.hstack([amounts, when.repeat(len(self.trending), axis=1)])
        return Columns(codes, np.ascontiguousarray(amounts))

    def without_slopes(self, posteriors: Floats, periods: Floats | None) -> Floats:
        """`posteriors` is [entries, mean and variance, lanes]. A lane's are as of its period."""
        columns, moments = np.split(posteriors, self.starts[1:]), np.array([[1], [2]])
        slopes = iter(columns[self.first_slope :])
        for column in self.sloped:
            columns[column] += self.bin_centres[:, None, None] ** moments * next(slopes)[1]
        for column in self.trending:
            columns[column] += periods**moments * next(slopes)
        return posteriors[: sum(self.sizes[: self.first_slope])]

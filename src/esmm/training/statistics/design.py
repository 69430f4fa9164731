"""The additive model's design matrix: an intercept, the slot, the terms, and then the slopes.

A slope is a coefficient that multiplies a covariate, which is a number's normal score or the time.
Scoring needs no slopes: once fitted, each is added into the table of the column that it belongs to.
"""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import Rows
from esmm.goals import CLICK
from esmm.stages.terms import FIRST_BIN, Terms
from esmm.training.statistics.tasks import Task

INTERCEPT, SLOT, FIRST_TERM = 0, 1, 2

Floats = NDArray[np.float32]


class Columns(NamedTuple):
    codes: NDArray[np.int32]  # [rows, columns]; 0 means no value
    covariates: Floats  # [rows, slopes]; the slopes are the last columns


@dataclass(frozen=True)
class Design:
    terms: Terms
    slots: int
    trending: tuple[int, ...] = ()  # the columns whose coefficients change with time
    has_slopes: bool = True  # whether each number has a slope

    @cached_property
    def sloped(self) -> list[int]:
        """The column of each number's finest bins."""
        first, resolutions = FIRST_TERM + self.terms.fields, len(self.terms.bins)
        return [
            first + (number + 1) * resolutions - 1
            for number in range(self.terms.numbers * self.has_slopes)
        ]

    @property
    def number_columns(self) -> list[int]:
        """The columns of all numbers' bins and slopes."""
        bins = (
            finest - coarser for finest in self.sloped for coarser in range(len(self.terms.bins))
        )
        return [*bins, *range(self.first_slope, self.first_slope + len(self.sloped))]

    @cached_property
    def sizes(self) -> list[int]:
        categorical = [2, self.slots + 1, *self.terms.sizes]
        return [
            *categorical,
            *[2] * len(self.sloped),
            *(categorical[column] for column in self.trending),
        ]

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
        covariates = self.bin_centres[codes[:, self.sloped]]
        if self.trending:
            assert dataset.periods is not None
            codes[:, -len(self.trending) :] = codes[:, self.trending]
            time = dataset.periods[dataset.folds[rows], None]
            covariates = np.hstack([covariates, time.repeat(len(self.trending), axis=1)])
        return Columns(codes, np.ascontiguousarray(covariates))

    def without_slopes(self, posteriors: Floats, periods: Floats | None) -> Floats:
        """Add the slopes into their columns, in place, and return the posteriors without them.

        `posteriors` is [entries, mean and variance, tables]. A trend is evaluated at the period of
        each table's own fold, and at the log's end for the table of all folds.
        """
        columns, moments = np.split(posteriors, self.starts[1:]), np.array([[1], [2]])
        slopes = iter(columns[self.first_slope :])
        for column in self.sloped:
            columns[column] += self.bin_centres[:, None, None] ** moments * next(slopes)[1]
        for column in self.trending:
            columns[column] += periods**moments * next(slopes)
        return posteriors[: sum(self.sizes[: self.first_slope])]

"""The value model: a conversion's mean amount, as a product of one factor for each column.

Its logarithm has a coefficient for each id, and for each number a slope and a coefficient for each
bin. `esmm.training.value` fits them.
"""

from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoder import Encoder

VALUE_ARRAYS = "posteriors", "scale"
BINS = 12  # each is half a standard deviation of the normal score wide; one more is for missing

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class ValueModel:
    encoder: Encoder
    # [entries, mean and variance]: the fields' ids, then the numbers' bins, then their slopes.
    posteriors: Floats
    scale: Floats  # the intercept, and the amounts' squared coefficient of variation

    def __post_init__(self) -> None:
        if self.posteriors.shape != (sum(sizes_of(self.encoder)), 2) or self.scale.shape != (2,):
            raise ValueError("its value model doesn't fit its columns")

    @cached_property
    def starts(self) -> NDArray[np.int64]:
        return np.cumsum([0, *sizes_of(self.encoder)])[:-1]

    @cached_property
    def _effects(self) -> Floats:
        """The logarithm of each factor's posterior mean. A slope is taken as it is."""
        (mean, variance), slopes = self.posteriors.T, len(self.encoder.scales)
        return np.asarray(mean + variance / 2 * (np.arange(len(mean)) < len(mean) - slopes))

    def columns(self, xp: ModuleType, codes: Any, normal_scores: Any) -> tuple[Any, Any]:
        """Each term's code and covariate in each row, both [rows, terms]."""
        is_missing = xp.isnan(normal_scores)
        scores = xp.asarray(xp.where(is_missing, 0, normal_scores), dtype=xp.float64)
        bins = xp.where(is_missing, BINS, (xp.floor(2 * scores) + BINS // 2).clip(0, BINS - 1))
        coded = xp.concatenate([xp.asarray(each, dtype=xp.int64) for each in (codes, bins)], axis=1)
        return (
            xp.concatenate([coded, xp.zeros_like(scores, dtype=xp.int64)], axis=1),
            xp.concatenate([xp.ones_like(coded, dtype=xp.float64), scores], axis=1),
        )

    def log_factors(self, xp: ModuleType, codes: Any, normal_scores: Any) -> Any:
        """[rows, terms], from arrays or tensors."""
        coded, covariates = self.columns(xp, codes, normal_scores)
        return xp.asarray(self._effects)[coded + xp.asarray(self.starts)] * covariates

    def amounts(self, xp: ModuleType, codes: Any, normal_scores: Any) -> Any:
        return xp.exp(self.log_factors(xp, codes, normal_scores).sum(axis=1) + float(self.scale[0]))


def sizes_of(encoder: Encoder) -> list[int]:
    numbers = len(encoder.scales)
    return [*(field.size for field in encoder.singles), *[BINS + 1] * numbers, *[1] * numbers]

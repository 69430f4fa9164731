"""What the training labels say about a row's values, looked up as inputs for the towers.

Each table is [entries, lanes, ...]. In training, lane f holds what the folds other than f say, so
that a row never sees its own label. The last lane has all folds, and is the only one that is kept.
"""

from typing import NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray

from esmm.jit.threads import parallel_kernel
from esmm.jit.vectors import prefetch
from esmm.stages.terms import Terms

TABLES = "intercepts", "coefficients", "rates", "embedded"
AHEAD = 2  # rows. The tables are far larger than the cache.

Floats = NDArray[np.float32]
Codes = NDArray[np.int32]


class TargetStatistics(NamedTuple):
    terms: Terms
    intercepts: Floats  # [lanes, 2], for click and conversion
    coefficients: Floats  # [terms' entries, lanes, 4]: the two effects' means, then their variances
    rates: Floats  # [fields' entries, lanes, 3]: the value's own two rates, and its count
    embedded: Codes  # [fields' entries, lanes]: its embedding, or 0 where it is too rare for one

    @property
    def width(self) -> int:
        return 2 * len(self.terms.sizes) + 3 * self.terms.fields + 2

    def embedding_rows(self) -> list[Codes]:
        """For each field, each code's row among its embeddings."""
        fields = zip(self.terms.starts, self.terms.sizes[: self.terms.fields], strict=False)
        return [self.embedded[start : start + size, -1] for start, size in fields]

    def of_all_folds(self) -> "TargetStatistics":
        tables = (table[:, -1:].copy() for table in (self.coefficients, self.rates, self.embedded))
        return TargetStatistics._make([self.terms, self.intercepts[-1:].copy(), *tables])

    def look_up(
        self, codes: Codes, scores: Floats, lanes: NDArray[np.uint8], inputs: Floats
    ) -> tuple[Floats, Codes]:
        """Fill the last `width` columns of `inputs`.

        Returns the additive model's logits, [2, rows], and each id's row among its embeddings.
        """
        found = np.empty((2, len(codes)), np.float32), np.empty_like(codes)
        _look_up(
            self.terms.codes(codes, scores), self.terms.starts, lanes, *self[1:], inputs, *found
        )
        return found


@parallel_kernel
def _look_up(
    terms: Codes,
    starts: NDArray[np.int64],
    lanes: NDArray[np.uint8],
    intercepts: Floats,
    coefficients: Floats,
    rates: Floats,
    embedded: Codes,
    inputs: Floats,
    logits: Floats,
    rows_embedded: Codes,
) -> None:
    fields, of_logits = rows_embedded.shape[1], inputs.shape[1] - 2
    of_rates = of_logits - 3 * fields
    of_effects = of_rates - 2 * len(starts)
    for row in prange(len(terms)):
        lane, later = lanes[row], min(int(np.int64(row)) + AHEAD, len(terms) - 1)
        click = conversion = click_variance = conversion_variance = np.float32(0)
        for term in range(len(starts)):
            prefetch(coefficients, starts[term] + terms[later, term], lanes[later], 0)
            entry, at = np.uint64(starts[term] + terms[row, term]), of_effects + 2 * term
            one, other = coefficients[entry, lane, 0], coefficients[entry, lane, 1]
            inputs[row, np.uint64(at)], inputs[row, np.uint64(at + 1)] = one, other
            click, conversion = click + one, conversion + other
            click_variance += coefficients[entry, lane, 2]
            conversion_variance += coefficients[entry, lane, 3]
        for task in range(2):
            mean, variance = (conversion, conversion_variance) if task else (click, click_variance)
            # The mean probability over what is still unknown, and not the probability at its mean.
            logits[task, row] = (intercepts[lane, task] + mean) / np.sqrt(1 + np.pi / 8 * variance)
            inputs[row, of_logits + task] = logits[task, row] - intercepts[lane, task]
        for field in range(fields):
            prefetch(rates, starts[field] + terms[later, field], lanes[later], 0)
            prefetch(embedded, starts[field] + terms[later, field], lanes[later])
            entry = np.uint64(starts[field] + terms[row, field])
            rows_embedded[row, field] = embedded[entry, lane]
            for rate in range(3):
                inputs[row, np.uint64(of_rates + 3 * field + rate)] = rates[entry, lane, rate]

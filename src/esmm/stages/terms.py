"""The additive model's terms: id fields, binned numbers, and feature crosses, in that order.

Each term has a coefficient for each of its codes. Code 0 stands for an unknown value.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray

from esmm.jit import inlined
from esmm.jit.threads import parallel_kernel

BINS = (4, 16, 64)  # a number is binned at each resolution, so that neighbours share strength
MISSING_BIN, FIRST_BIN = 1, 2
MOST_BUCKETS = 131_071  # a prime, so that pairs spread evenly

# The normal distribution's 64ths. Tied values can lie exactly on one, so stored models depend on
# their last digits.
_ABOVE_THE_MEDIAN = np.array([
    0.039176088, 0.07841241, 0.117769875, 0.15731068, 0.19709907, 0.23720211, 0.27769044,
    0.31863937, 0.3601299, 0.40225005, 0.44509652, 0.4887764, 0.5334097, 0.57913214, 0.626099,
    0.6744898, 0.7245144, 0.7764217, 0.83051085, 0.8871466, 0.94678175, 1.0099901, 1.0775155,
    1.1503494, 1.2298586, 1.3180108, 1.4177973, 1.5341204, 1.6759396, 1.8627318, 2.1538746,
])  # fmt: skip
EDGES = np.array([*-_ABOVE_THE_MEDIAN[::-1], 0, *_ABOVE_THE_MEDIAN, np.inf], np.float32)


class Cross(NamedTuple):
    """Two terms whose pairs of values are hashed into `buckets`."""

    first: int
    second: int
    buckets: int
    stride: int  # the second term's size when the buckets were laid out

    @classmethod
    def of(cls, first: int, second: int, sizes: Sequence[int]) -> "Cross":
        return cls(first, second, min(sizes[first] * sizes[second], MOST_BUCKETS), sizes[second])


@inlined
def crossed_codes(one: Any, other: Any, stride: Any, buckets: Any) -> Any:
    """Hash pairs of codes, as tensors, arrays or numbers. A pair is unknown if either part is."""
    return ((one * stride + other) % buckets + 1) * (one * other > 0)


class Terms:
    def __init__(
        self,
        sizes: Sequence[int],
        numbers: int,
        crosses: Sequence[Cross] = (),
        bins: Sequence[int] = BINS,
    ) -> None:
        self.fields, self.numbers = len(sizes), numbers
        self.crosses, self.bins = list(crosses), tuple(bins)
        self.sizes = [
            *sizes,
            *[FIRST_BIN + count for _ in range(numbers) for count in bins],
            *(cross.buckets + 1 for cross in crosses),
        ]
        self.starts = np.cumsum([0, *self.sizes])[:-1]
        self.pairs = np.array(crosses, np.int64).reshape(-1, 4)
        # A number's codes, by how many of `EDGES` lie below it. The last row is for NaN.
        passed = np.arange(len(EDGES))[:, None]
        self.binned = np.vstack(
            [passed * bins // len(EDGES) + FIRST_BIN, [MISSING_BIN] * len(bins)]
        )

    def crossed(self, crosses: Sequence[Cross]) -> "Terms":
        return Terms(self.sizes[: self.fields], self.numbers, crosses, self.bins)

    def codes(self, codes: NDArray[np.int32], scores: NDArray[np.float32]) -> NDArray[np.int32]:
        """[rows, fields] codes and [rows, numbers] normal scores to [rows, terms] codes."""
        terms = np.empty((len(codes), len(self.sizes)), np.int32)
        _fill(codes, scores, self.binned, self.pairs, terms)
        return terms


@parallel_kernel
def _fill(
    codes: NDArray[np.int32],
    scores: NDArray[np.float32],
    binned: NDArray[np.int64],
    pairs: NDArray[np.int64],
    terms: NDArray[np.int32],
) -> None:
    for row in prange(len(terms)):
        term = codes.shape[1]
        for field in range(term):
            terms[row, field] = codes[row, field]
        for number in range(scores.shape[1]):
            score, passed = scores[row, number], np.uint32(0)
            for edge in range(len(EDGES)):
                passed = np.uint32(passed + (score > EDGES[edge]))
            for each in range(binned.shape[1]):
                terms[row, term] = binned[len(EDGES) if np.isnan(score) else np.int64(passed), each]
                term += 1
        for cross in range(len(pairs)):
            one, other = np.int64(terms[row, pairs[cross, 0]]), terms[row, pairs[cross, 1]]
            terms[row, term + cross] = crossed_codes(one, other, pairs[cross, 3], pairs[cross, 2])

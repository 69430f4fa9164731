"""The additive model's terms: fields, numbers in bins, then crosses. Code 0 is no value."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor, nn

from esmm.jit import inlined
from esmm.nn.threads import has_kernels, parallel_kernel

BINS = (4, 16, 64)  # a number is a term at each, so that neighbouring bins share what they learn
GAP, FIRST_BIN = 1, 2
MOST_BUCKETS = 131_071  # a prime, so that pairs spread evenly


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
    """For tensors, arrays or numbers. A pair has no value where either part has none."""
    return ((one * stride + other) % buckets + 1) * (one * other > 0)


class Terms(nn.Module):
    edges: Tensor
    merged: Tensor
    pairs: Tensor
    starts: Tensor

    def __init__(
        self,
        sizes: Sequence[int],
        numbers: int,
        crosses: Sequence[Cross] = (),
        bins: Sequence[int] = BINS,
    ) -> None:
        super().__init__()
        self.fields, self.numbers = len(sizes), numbers
        self.crosses, self.bins = list(crosses), tuple(bins)
        self.sizes = [
            *sizes,
            *[FIRST_BIN + count for _ in range(numbers) for count in bins],
            *(cross.buckets + 1 for cross in crosses),
        ]
        buffers = {
            "edges": torch.special.ndtri(torch.arange(1, bins[-1]) / bins[-1]),
            "merged": bins[-1] // torch.tensor(bins),
            "pairs": torch.tensor(crosses, dtype=torch.int64).view(-1, 4),
            "starts": torch.tensor([0, *accumulate(self.sizes)][:-1], dtype=torch.int64),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def crossed(self, crosses: Sequence[Cross]) -> "Terms":
        return Terms(self.sizes[: self.fields], self.numbers, crosses, self.bins)

    def forward(self, codes: Tensor, scores: Tensor) -> Tensor:
        """[rows, fields] codes and [rows, numbers] normal scores to [rows, terms] codes."""
        if not has_kernels(codes):
            return self.in_tensors(codes, scores)
        terms = np.empty((len(codes), len(self.sizes)), np.int32)
        layout = self.edges.numpy(), self.merged.numpy(), self.pairs.numpy()
        _fill(codes.numpy(), scores.numpy(), *layout, terms)
        return torch.from_numpy(terms)

    def in_tensors(self, codes: Tensor, scores: Tensor) -> Tensor:
        scores = scores[:, :, None]
        bins = (scores > self.edges).sum(dim=2, keepdim=True) // self.merged + FIRST_BIN
        simple = torch.cat([codes.long(), bins.masked_fill(scores.isnan(), GAP).flatten(1)], dim=1)
        if not self.crosses:
            return simple
        first, second, buckets, stride = self.pairs.T
        one, other = simple.index_select(1, first), simple.index_select(1, second)
        return torch.cat([simple, crossed_codes(one, other, stride, buckets)], dim=1)


@parallel_kernel
def _fill(
    codes: NDArray[np.int32],
    scores: NDArray[np.float32],
    edges: NDArray[np.float32],
    merged: NDArray[np.int64],
    pairs: NDArray[np.int64],
    terms: NDArray[np.int32],
) -> None:
    for row in prange(len(terms)):
        term = codes.shape[1]
        for field in range(term):
            terms[row, field] = codes[row, field]
        for number in range(scores.shape[1]):
            score, below = scores[row, number], np.uint32(0)
            for edge in range(len(edges)):
                below = np.uint32(below + (score > edges[edge]))
            for each in merged:
                terms[row, term] = GAP if np.isnan(score) else below // np.uint32(each) + FIRST_BIN
                term += 1
        for cross in range(len(pairs)):
            one, other = (np.int64(terms[row, pairs[cross, 0]]), terms[row, pairs[cross, 1]])
            terms[row, term + cross] = crossed_codes(one, other, pairs[cross, 3], pairs[cross, 2])

"""What the training labels say about a row's values, looked up as inputs for the towers.

Each table is [entries, lanes, ...]. In training, lane f holds what the folds other than f say, so
that a row never sees its own label. The last lane has all folds, and is the only one that is kept.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

BINS = (4, 16, 64)  # a number is a term at each, so that neighbouring bins share what they learn


class Cross(NamedTuple):
    """Two terms whose pairs of values are hashed into `buckets`."""

    first: int
    second: int
    buckets: int


def crossed_codes(one: Any, other: Any, stride: Any, buckets: Any) -> Any:
    """For tensors or arrays. A pair has no value where either part has none."""
    return ((one * stride + other) % buckets + 1) * (one * other > 0)


class Terms(nn.Module):
    """The additive model's terms: fields, numbers in bins, then crosses. Code 0 is no value."""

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
        self.fields, self.numbers, self.crosses, self.bins = len(sizes), numbers, crosses, bins
        self.sizes = [
            *sizes,
            *[count + 2 for _ in range(numbers) for count in bins],
            *(cross.buckets + 1 for cross in crosses),
        ]
        pairs = [(*cross, self.sizes[cross.second]) for cross in crosses]
        buffers = {
            "edges": torch.special.ndtri(torch.arange(1, bins[-1]) / bins[-1]),
            "merged": bins[-1] // torch.tensor(bins),
            "pairs": torch.tensor(pairs, dtype=torch.int64).view(-1, 4).T.contiguous(),
            "starts": torch.tensor([0, *accumulate(self.sizes)][:-1], dtype=torch.int64),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def crossed(self, crosses: Sequence[Cross]) -> "Terms":
        return Terms(self.sizes[: self.fields], self.numbers, crosses, self.bins)

    def forward(self, codes: Tensor, scores: Tensor) -> Tensor:
        """[rows, fields] codes and [rows, numbers] normal scores to [rows, terms] codes."""
        bins = torch.bucketize(scores, self.edges)[:, :, None] // self.merged + 2
        bins = bins.masked_fill(scores.isnan()[:, :, None], 1).flatten(1)
        simple = torch.cat([codes, bins], dim=1)
        if not self.crosses:
            return simple
        first, second, buckets, stride = self.pairs
        one, other = simple.index_select(1, first), simple.index_select(1, second)
        return torch.cat([simple, crossed_codes(one, other, stride, buckets)], dim=1)


class Findings(NamedTuple):
    inputs: Tensor  # [rows, width]
    logits: Tensor  # [2, rows], the additive model's own for click and conversion
    embedded: Tensor  # [rows, fields], each id's row among its field's embeddings


class Evidence(nn.Module):
    """`tables` come in the order of `TABLES`, with their entries laid out by `terms`."""

    TABLES = ("intercepts", "effects", "rates", "embedded")
    intercepts: Tensor  # [lanes, 2], for click and conversion
    effects: Tensor  # [terms' entries, lanes, 4]: the two effects' means, then their variances
    rates: Tensor  # [fields' entries, lanes, 3]: the value's own two rates, and its count
    embedded: Tensor  # [fields' entries, lanes]: its embedding, or 0 where it is too rare for one

    def __init__(self, terms: Terms, *tables: Tensor) -> None:
        super().__init__()
        self.terms = terms
        for name, table in zip(self.TABLES, tables, strict=True):
            self.register_buffer(name, table, persistent=False)
        self.width = 2 * len(terms.sizes) + 3 * terms.fields + 2

    def embedding_sizes(self) -> list[int]:
        by_field = self.embedded[:, -1].split(self.terms.sizes[: self.terms.fields])
        return [int(rows.max()) + 1 for rows in by_field]

    def keep_last_lane(self) -> None:
        self.intercepts = self.intercepts[-1:].clone()
        for name in self.TABLES[1:]:
            setattr(self, name, getattr(self, name)[:, -1:].clone())

    def forward(self, codes: Tensor, scores: Tensor, lane: Tensor) -> Findings:
        rows, fields = len(codes), self.terms.fields
        entries = (self.terms(codes, scores) + self.terms.starts) * len(self.intercepts)
        entries += lane[:, None]
        of_fields = entries[:, :fields].flatten()
        effects = (
            self.effects.view(-1, 4).index_select(0, entries.flatten()).view(*entries.shape, 4)
        )
        rates = self.rates.view(-1, 3).index_select(0, of_fields).view(rows, 3 * fields)
        embedded = self.embedded.view(-1).index_select(0, of_fields).view(rows, fields)

        intercepts = self.intercepts.index_select(0, lane)
        mean, variance = effects.sum(dim=1).chunk(2, dim=1)
        # The mean probability over what is still unknown, and not the probability at its mean.
        logits = (intercepts + mean) * (1 + math.pi / 8 * variance).rsqrt()
        inputs = torch.cat([effects[:, :, :2].flatten(1), rates, logits - intercepts], dim=1)
        return Findings(inputs, logits.T, embedded)

"""A row's numeric inputs in tensor operations, for a GPU and for export."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from esmm.stages.statistics import TABLES, TargetStatistics
from esmm.stages.terms import EDGES, crossed_codes


class Lookup(nn.Module):
    """`gapped` are the numbers that get a flag for their gaps."""

    gapped: Tensor
    edges: Tensor
    binned: Tensor
    pairs: Tensor
    starts: Tensor
    intercepts: Tensor
    coefficients: Tensor
    rates: Tensor
    embedded: Tensor

    def __init__(
        self, gapped: NDArray[np.int64], target_statistics: TargetStatistics | None
    ) -> None:
        super().__init__()
        self.has_statistics, arrays = (
            target_statistics is not None,
            {"gapped": gapped, "edges": EDGES},
        )
        if target_statistics is not None:
            arrays |= {name: getattr(target_statistics, name) for name in TABLES}
            arrays |= {
                name: getattr(target_statistics.terms, name)
                for name in ("binned", "pairs", "starts")
            }
        for name, array in arrays.items():
            self.register_buffer(name, torch.from_numpy(array), persistent=False)

    def forward(self, codes: Tensor, scores: Tensor, lane: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The inputs, the additive model's logits, and each id's row among its embeddings."""
        numbers = scores.nan_to_num(0), scores.index_select(1, self.gapped).isnan().to(scores.dtype)
        if not self.has_statistics:
            return torch.cat(numbers, dim=1), scores.new_zeros(2, scores.shape[0]), codes
        lane = lane.long()
        entries = (self._terms(codes, scores) + self.starts) * len(self.intercepts) + lane[:, None]
        of_fields = entries[:, : codes.shape[1]]
        coefficients, intercepts = self.coefficients.flatten(0, 1)[entries], self.intercepts[lane]
        mean, variance = coefficients.sum(dim=1).chunk(2, dim=1)
        logits = (intercepts + mean) * (1 + math.pi / 8 * variance).rsqrt()
        rates = self.rates.flatten(0, 1)[of_fields].flatten(1)
        inputs = [*numbers, coefficients[:, :, :2].flatten(1), rates, logits - intercepts]
        return torch.cat(inputs, dim=1), logits.T, self.embedded.flatten()[of_fields]

    def _terms(self, codes: Tensor, scores: Tensor) -> Tensor:
        passed = (scores[:, :, None] > self.edges).sum(dim=2)
        bins = self.binned[passed.masked_fill(scores.isnan(), len(self.edges))]
        simple = torch.cat([codes.long(), bins.flatten(1)], dim=1)
        if not len(self.pairs):
            return simple
        first, second, buckets, stride = self.pairs.T
        one, other = simple.index_select(1, first), simple.index_select(1, second)
        return torch.cat([simple, crossed_codes(one, other, stride, buckets)], dim=1)

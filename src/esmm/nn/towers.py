"""Dense layers. Each member of an ensemble has its own weights, in a leading dimension."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout

# Tensors of [members, rows, width] that stand side by side. Joining them would cost a copy, and a
# gradient for the parts that need none.
Parts = Sequence[Tensor]


def layer(inputs: int, outputs: int, members: int) -> tuple[nn.Parameter, nn.Parameter]:
    """A weight and a bias."""
    bound = max(inputs, 1) ** -0.5  # as torch.nn.Linear
    weight = torch.empty(members, inputs, outputs).uniform_(-bound, bound)
    return nn.Parameter(weight), nn.Parameter(torch.zeros(members, 1, outputs))


def affine(parts: Parts, weight: Tensor, bias: Tensor) -> Tensor:
    if len(parts) == 1:
        return torch.baddbmm(bias, parts[0], weight)
    first, *others = zip(
        parts, weight.split_with_sizes([p.shape[2] for p in parts], 1), strict=True
    )
    total = torch.baddbmm(bias, *first)
    for part, part_weight in others:
        total.baddbmm_(part.to(total.dtype), part_weight.to(total.dtype))
    return total


class Tower(nn.Module):
    """ReLU layers down to one logit."""

    def __init__(self, widths: Sequence[int], members: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        weights, biases = zip(
            *(layer(*shape, members) for shape in pairwise([*widths, 1])), strict=True
        )
        self.weights, self.biases = nn.ParameterList(weights), nn.ParameterList(biases)
        self.dropout = dropout

    def forward(self, parts: Parts) -> Tensor:
        """To [members, rows]."""
        *hidden, (last_weight, last_bias) = zip(self.weights, self.biases, strict=True)
        for weight, bias in hidden:
            x = affine(parts, weight, bias).relu_()
            parts = [dropout(x, self.dropout) if self.training and self.dropout else x]
        if parts[0].dtype == last_bias.dtype:
            return affine(parts, last_weight, last_bias).squeeze(2)
        # The hidden layers ran in bfloat16, which is too coarse to hold a logit's bias.
        return torch.bmm(parts[0], last_weight).add(last_bias).squeeze(2)

    @torch.no_grad()
    def start_at(self, logit: float) -> None:
        """Begin at one logit for all rows, so that no step is spent on undoing a random start."""
        self.weights[-1].zero_()
        self.biases[-1].fill_(logit)

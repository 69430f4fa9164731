"""The multi-layer perceptron that each task has to itself."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class Tower(nn.Module):
    """ReLU layers down to one logit. Each member has its own weights, in a leading dimension."""

    def __init__(self, widths: Sequence[int], members: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        self.weights = nn.ParameterList()
        self.biases = nn.ParameterList()
        self.dropout = nn.Dropout(dropout)
        for inputs, outputs in pairwise([*widths, 1]):
            bound = inputs**-0.5  # as torch.nn.Linear
            self.weights.append(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
            self.biases.append(torch.zeros(members, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        """[members, rows, width] to [members, rows]."""
        *hidden, (last_weight, last_bias) = zip(self.weights, self.biases, strict=True)
        for weight, bias in hidden:
            x = self.dropout(torch.baddbmm(bias, x, weight).relu_())
        return torch.baddbmm(last_bias, x, last_weight).squeeze(2)

    @torch.no_grad()
    def start_at(self, logit: float) -> None:
        """Begin at one logit for all rows, so that no step is spent on undoing a random start."""
        self.weights[-1].zero_()
        self.biases[-1].fill_(logit)

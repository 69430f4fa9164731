"""Numbers as the towers take them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

OUTER_QUANTILE = 0.005


class NumberInputs(nn.Module):
    """Each normal score, its piecewise-linear ramps between quantiles, and a flag for gaps.

    A column that had no gaps in training has no flag: its weights would never be trained.
    """

    gapped: Tensor
    slopes: Tensor
    shifts: Tensor

    def __init__(self, has_gaps: Sequence[bool], ramps: int) -> None:
        super().__init__()
        gapped = torch.tensor(has_gaps, dtype=torch.bool).nonzero().flatten()
        levels = torch.linspace(0, 1, ramps + 1).clamp(OUTER_QUANTILE, 1 - OUTER_QUANTILE)
        edges = torch.special.ndtri(levels)
        slopes = 1 / edges.diff()
        self.register_buffer("gapped", gapped, persistent=False)
        self.register_buffer("slopes", slopes[:, None], persistent=False)
        # Ramps run from -0.5 to 0.5, so that their inputs are centred.
        self.register_buffer("shifts", (-edges[:-1] * slopes - 0.5)[:, None], persistent=False)
        self.width = len(has_gaps) * (1 + ramps) + len(gapped)

    def forward(self, scores: Tensor) -> Tensor:
        """[rows, numbers], NaN where missing, to [rows, width]. A gap stands at the median."""
        gaps = scores.index_select(1, self.gapped).isnan().to(scores.dtype)
        scores = scores.nan_to_num(0)
        ramps = torch.addcmul(self.shifts, scores[:, None, :], self.slopes).clamp_(-0.5, 0.5)
        return torch.cat([scores, ramps.flatten(1), gaps], dim=1)

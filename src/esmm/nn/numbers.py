"""Numbers as the towers take them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class NumberInputs(nn.Module):
    """Each normal score, and a flag for gaps.

    A column that had no gaps in training has no flag: its weights would never be trained.
    """

    gapped: Tensor

    def __init__(self, has_gaps: Sequence[bool]) -> None:
        super().__init__()
        gapped = torch.tensor(has_gaps, dtype=torch.bool).nonzero().flatten()
        self.register_buffer("gapped", gapped, persistent=False)
        self.width = len(has_gaps) + len(gapped)

    def forward(self, scores: Tensor) -> Tensor:
        """[rows, numbers], NaN where missing, to [rows, width]. A gap stands at the median."""
        gaps = scores.index_select(1, self.gapped).isnan().to(scores.dtype)
        return torch.cat([scores.nan_to_num(0), gaps], dim=1)

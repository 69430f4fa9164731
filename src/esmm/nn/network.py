"""The Entire Space Multi-Task Model of Ma et al. (SIGIR 2018, arXiv 1804.07931), Figure 2."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from esmm.nn.embeddings import Bags, Embeddings
from esmm.nn.towers import Tower


class Logits(NamedTuple):
    """One logit per stage of the funnel, each [members, rows]."""

    click: Tensor
    conversion: Tensor  # given a click


class Scores(NamedTuple):
    """Probabilities, each [rows]."""

    pctr: Tensor
    pcvr: Tensor
    pctcvr: Tensor


class ESMMNetwork(nn.Module):
    """One set of embeddings, shared by a CTR tower and a CVR tower.

    Args:
        embeddings: the fields' tables.
        numbers: how many numeric inputs stand beside the embeddings.
        hidden: the widths of each tower's hidden layers.
        dropout: the share of hidden units dropped in training.
    """

    def __init__(
        self,
        embeddings: Embeddings,
        numbers: int = 0,
        hidden: Sequence[int] = (200, 80),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        widths = [embeddings.width + numbers, *hidden]
        self.embeddings = embeddings
        self.ctr_tower = Tower(widths, embeddings.members, dropout)
        self.cvr_tower = Tower(widths, embeddings.members, dropout)

    def forward(self, ids: Tensor | Sequence[Bags], numbers: Tensor | None = None) -> Logits:
        """`ids` is [rows, fields], or one `Bags` per table; `numbers` is [rows, numbers]."""
        return self.towers(self.embeddings(ids), numbers)

    def towers(self, pooled: Sequence[Tensor], numbers: Tensor | None) -> Logits:
        if numbers is not None and numbers.shape[1]:
            pooled = [*pooled, numbers.expand(self.embeddings.members, -1, -1)]
        shared = torch.cat(list(pooled), dim=2) if len(pooled) > 1 else pooled[0]
        return Logits(click=self.ctr_tower(shared), conversion=self.cvr_tower(shared))


def funnel(logits: Logits) -> Scores:
    """pCTCVR = pCTR * pCVR (the paper's equation 1), each averaged over the members."""
    pctr = logits.click.sigmoid().mean(dim=0)
    pcvr = logits.conversion.sigmoid().mean(dim=0)
    return Scores(pctr, pcvr, pctr * pcvr)

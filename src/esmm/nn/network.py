"""The Entire Space Multi-Task Model of Ma et al. (SIGIR 2018, arXiv 1804.07931), Figure 2."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from esmm.nn.embeddings import Bags, Embeddings
from esmm.nn.towers import Parts, Tower


class Logits(NamedTuple):
    """One logit per stage of the funnel, each [members, rows]."""

    click: Tensor
    conversion: Tensor  # given a click


class Scores(NamedTuple):
    """Probabilities, each [rows]."""

    pctr: Tensor
    pcvr: Tensor
    pctcvr: Tensor


class Heads(NamedTuple):
    """What a network gives its objective."""

    logits: Logits
    third: Tensor | None = None  # an extra output, which some methods' losses need


class BaseRates(NamedTuple):
    """A log's overall rates, as logits. All but the first are conditional on a click."""

    click: float
    conversion: float
    action: float
    after_action: float  # of a conversion, after the action
    without_action: float  # of a conversion, without it


class ESMMNetwork(nn.Module):
    """One set of embeddings, shared by a CTR tower and a CVR tower.

    Args:
        embeddings: the fields' tables.
        numbers: how many numeric inputs stand beside the embeddings.
        hidden: the widths of each tower's hidden layers.
        dropout: the share of hidden units dropped in training.
    """

    COPIES = 1  # how many sets of embeddings each member has

    def __init__(
        self,
        embeddings: Embeddings,
        numbers: int = 0,
        hidden: Sequence[int] = (200, 80),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.embeddings, self.members = embeddings, embeddings.members // self.COPIES
        self.build([embeddings.width + numbers, *hidden], dropout)

    def build(self, widths: Sequence[int], dropout: float) -> None:
        self.ctr_tower = Tower(widths, self.members, dropout)
        self.cvr_tower = Tower(widths, self.members, dropout)

    def forward(self, ids: Tensor | Sequence[Bags], numbers: Tensor | None = None) -> Logits:
        """`ids` is [rows, fields], or one `Bags` per table; `numbers` is [rows, numbers]."""
        parts = self.parts(self.embeddings(ids), numbers)
        return self.heads(parts, parts[0].new_zeros(2, 1)).logits

    def parts(self, pooled: Parts, numbers: Tensor | None) -> Parts:
        """The towers' input: the embeddings, and then the numbers."""
        if len(pooled) > 1:
            pooled = [torch.cat(list(pooled), dim=2)]
        if numbers is None or not numbers.shape[1]:
            return pooled
        return [*pooled, numbers.expand(self.embeddings.members, -1, -1)]

    def heads(self, parts: Parts, offsets: Tensor, leading: int | None = None) -> Heads:
        """Run the towers, and add `offsets`: one for the click, and one for the conversion.

        With `leading`, only that many of the first rows get a true conversion logit.
        """
        click, conversion = (
            self.ctr_tower.forward(parts),
            on_leading(self.cvr_tower, parts, leading),
        )
        return Heads(Logits(click + offsets[0], conversion + offsets[1]))

    def start_at(self, rates: BaseRates, offsets: tuple[float, float]) -> None:
        """Initialise the towers, so that a row with these `offsets` is given the base rates."""
        self.ctr_tower.start_at(rates.click - offsets[0])
        self.cvr_tower.start_at(rates.conversion - offsets[1])


def on_leading(tower: Tower, parts: Parts, leading: int | None) -> Tensor:
    """The tower's logits for the first rows, and zero for the rest."""
    if leading is None:
        return tower.forward(parts)
    logits = tower.forward([part[:, :leading] for part in parts])
    return pad(logits, (0, parts[0].shape[1] - leading))


def funnel(logits: Logits) -> Scores:
    """pCTCVR = pCTR * pCVR (the paper's equation 1), each averaged over the members."""
    pctr = logits.click.sigmoid().mean(dim=0)
    pcvr = logits.conversion.sigmoid().mean(dim=0)
    return Scores(pctr, pcvr, pctr * pcvr)

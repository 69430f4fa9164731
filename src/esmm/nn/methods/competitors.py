"""What Ma et al. (SIGIR 2018, section 3.1) compare ESMM with.

Where they sample or repeat rows, these weigh them: the same loss on average, without the noise.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from esmm.nn.losses import Losses, Targets, cross_entropy, seen_so_far
from esmm.nn.methods.debiasing import propensity
from esmm.nn.methods.plus import likelihood
from esmm.nn.network import BaseRates, ESMMNetwork, Heads, Logits, on_leading
from esmm.nn.towers import Parts

LARGEST_RATIO = 1 - 1e-6


class SeparateNetworks(ESMMNetwork):
    """Each tower has embeddings of its own."""

    COPIES = 2

    def heads(self, parts: Parts, offsets: Tensor, leading: int | None = None) -> Heads:
        click_inputs, conversion_inputs = zip(
            *(part.split(self.members) for part in parts), strict=True
        )
        conversion = on_leading(self.cvr_tower, conversion_inputs, leading)
        return Heads(Logits(self.ctr_tower(click_inputs) + offsets[0], conversion + offsets[1]))

    def weights_by_task(self) -> list[list[Tensor]]:
        """The weights of the click's network, and of the conversion's."""
        tables = [table.weight.detach().chunk(2, dim=1) for table in self.embeddings.tables]
        return [
            [*tower.parameters(), *(table[half] for table in tables)]
            for half, tower in enumerate([self.ctr_tower, self.cvr_tower])
        ]


class DivisionNetworks(SeparateNetworks):
    """The second network gives pCTCVR, and pCVR is its ratio to pCTR, held below 1."""

    def heads(self, parts: Parts, offsets: Tensor, leading: int | None = None) -> Heads:
        click, joint = super().heads(parts, offsets).logits
        joint = joint + offsets[0]
        log_ratio = (logsigmoid(joint) - logsigmoid(click)).clamp(max=math.log(LARGEST_RATIO))
        return Heads(Logits(click, log_ratio - (1 - log_ratio.exp()).log()), joint)

    def start_at(self, rates: BaseRates, offsets: tuple[float, float]) -> None:
        joint = float(torch.tensor(rates[:2]).double().sigmoid().prod().logit())
        super().start_at(rates._replace(conversion=joint - offsets[0]), offsets)


def division(heads: Heads, targets: Targets) -> Losses:
    assert heads.third is not None
    joint = cross_entropy(seen_so_far(heads.third, targets.maturity), targets.conversion)
    return Losses(cross_entropy(heads.logits.click, targets.click), joint)


def aman(heads: Heads, targets: Targets) -> Losses:
    """All missing as negative (Pan et al., ICDM 2008): some unclicked rows count as failures."""
    counts = targets.click + targets.strength * (1 - targets.click)
    conversion = counts * cross_entropy(heads.logits.conversion, targets.conversion)
    return Losses(cross_entropy(heads.logits.click, targets.click), conversion)


def oversampling(heads: Heads, targets: Targets) -> Losses:
    """Each conversion is repeated (Weiss, SIGKDD Explorations 2004)."""
    click, conversion, _ = likelihood(heads, targets)
    return Losses(click, conversion * (1 + (targets.strength - 1) * targets.conversion))


def unbias(heads: Heads, targets: Targets) -> Losses:
    """Clicks count in proportion to 1 / pCTR, to imitate all rows (Zhang et al., KDD 2016)."""
    click, conversion, _ = likelihood(heads, targets)
    return Losses(click, conversion * targets.base_ctr / propensity(heads, targets))

"""ESM² (Wen et al., arXiv 1910.07099): a click converts through an action, or without one."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from esmm.nn.losses import Losses, Targets, cross_entropy, entire_space, logit_of_product
from esmm.nn.network import BaseRates, ESMMNetwork, Heads, Logits
from esmm.nn.towers import Parts, Tower


class ActionNetwork(ESMMNetwork):
    """pCVR = y2 * y3 + (1 - y2) * y4. `cvr_tower` gives y3, the conversion after an action."""

    def build(self, widths: Sequence[int], dropout: float) -> None:
        super().build(widths, dropout)
        self.action_tower = Tower(widths, self.members, dropout)  # y2
        self.direct_tower = Tower(widths, self.members, dropout)  # y4

    def heads(self, parts: Parts, offsets: Tensor, leading: int | None = None) -> Heads:
        click, after_action = super().heads(parts, offsets).logits
        action, direct = self.action_tower(parts), self.direct_tower(parts) + offsets[1]

        def log_chance(sign: int) -> Tensor:
            """Of a conversion, or with -1 of none."""
            through_action = logsigmoid(action) + logsigmoid(sign * after_action)
            return torch.logaddexp(through_action, logsigmoid(-action) + logsigmoid(sign * direct))

        return Heads(Logits(click, log_chance(1) - log_chance(-1)), action)

    def start_at(self, rates: BaseRates, offsets: tuple[float, float]) -> None:
        super().start_at(rates._replace(conversion=rates.after_action), offsets)
        self.action_tower.start_at(rates.action)
        self.direct_tower.start_at(rates.without_action - offsets[1])


def esm2(heads: Heads, targets: Targets) -> Losses:
    """ESMM's two terms, and one like its second for the action."""
    assert heads.third is not None
    assert targets.action is not None
    action = cross_entropy(logit_of_product(heads.logits.click, heads.third), targets.action)
    return entire_space(heads, targets)._replace(added=action)

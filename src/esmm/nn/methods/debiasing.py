"""ESCM² (Wang et al., SIGIR 2022): ESMM's loss, plus an estimate of the CVR loss over all rows."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import softplus

from esmm.nn.losses import Losses, Targets, cross_entropy, entire_space
from esmm.nn.network import BaseRates, ESMMNetwork, Heads
from esmm.nn.towers import Parts, Tower

LEAST_PROPENSITY = 0.1  # of the mean CTR


def propensity(heads: Heads, targets: Targets) -> Tensor:
    """pCTR as a propensity. It is detached, and clipped so that no row's weight dominates."""
    return heads.logits.click.detach().sigmoid().clamp(min=LEAST_PROPENSITY * targets.base_ctr)


def inverse_propensity(heads: Heads, targets: Targets) -> Losses:
    error = cross_entropy(heads.logits.conversion, targets.conversion)
    risk = targets.click * error / propensity(heads, targets)
    return entire_space(heads, targets)._replace(added=targets.strength * risk)


class ImputingNetwork(ESMMNetwork):
    """A third tower imputes each row's CVR loss."""

    def build(self, widths: Sequence[int], dropout: float) -> None:
        super().build(widths, dropout)
        self.error_tower = Tower(widths, self.members, dropout)

    def heads(self, parts: Parts, offsets: Tensor, leading: int | None = None) -> Heads:
        return super().heads(parts, offsets)._replace(third=softplus(self.error_tower(parts)))

    def start_at(self, rates: BaseRates, offsets: tuple[float, float]) -> None:
        super().start_at(rates, offsets)
        self.error_tower.start_at(-1)


def doubly_robust(heads: Heads, targets: Targets) -> Losses:
    """Only the squared term trains the imputed loss, and it trains nothing else."""
    assert heads.third is not None
    error, imputed = cross_entropy(heads.logits.conversion, targets.conversion), heads.third
    inverse = targets.click / propensity(heads, targets)
    risk = imputed.detach() + inverse * (error - imputed.detach() + (error.detach() - imputed) ** 2)
    return entire_space(heads, targets)._replace(added=targets.strength * risk)

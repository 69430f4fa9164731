"""ESMM's loss, and the pieces that the other losses share. All work on unclipped logits."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, logsigmoid

from esmm.nn.network import Heads, Logits


class Targets(NamedTuple):
    """What an objective knows besides the network's heads. Labels are floats, [rows]."""

    click: Tensor
    conversion: Tensor  # never without its click
    action: Tensor | None = None
    maturity: Tensor | None = None  # the conversion's logit is already adjusted for it
    base_ctr: float = 0.0
    strength: float = 1.0  # the method's hyperparameter, as --strength sets it


class Losses(NamedTuple):
    """Each row's loss terms, [members, rows]. `--loss-weights` weighs the first two."""

    click: Tensor
    conversion: Tensor
    added: Tensor | float = 0.0


def esmm_loss(
    logits: Logits,
    click: Tensor,
    conversion: Tensor,
    weight: Tensor | None = None,
    term_weights: tuple[float, float] = (1.0, 1.0),
) -> Tensor:
    """CE(click, pCTR) + CE(click * conversion, pCTR * pCVR), the paper's equation 3.

    Both terms cover all impressions, and pCVR has no term of its own. The result is the mean over
    members and rows; a row with a `weight` of 2 counts as that row written twice.
    """
    click, conversion = (label.bool().to(logits.click.dtype) for label in (click, conversion))
    terms = entire_space(Heads(logits), Targets(click, click * conversion))
    losses = term_weights[0] * terms.click + term_weights[1] * terms.conversion
    if weight is None:
        return losses.mean()
    return (losses * weight).mean() / weight.mean().clamp(min=torch.finfo(losses.dtype).tiny)


def entire_space(heads: Heads, targets: Targets) -> Losses:
    click, conversion = heads.logits
    joint = logit_of_product(click, conversion)
    return Losses(cross_entropy(click, targets.click), cross_entropy(joint, targets.conversion))


def cross_entropy(logits: Tensor, label: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(logits, label.expand_as(logits), reduction="none")


def logit_of_product(a: Tensor, b: Tensor) -> Tensor:
    """The logit of pq. Its inverse odds are (1 - p) / p + (1 - q) / (pq), which is stable."""
    return -torch.logaddexp(-a, -b - logsigmoid(a))


def seen_so_far(logit: Tensor, maturity: Tensor | None) -> Tensor:
    """The logit of pCVR * `maturity`, the chance that a conversion has been seen by now."""
    if maturity is None:
        return logit
    return maturity.log() - torch.logaddexp(-logit, (-maturity).log1p().clamp(min=-1e4))

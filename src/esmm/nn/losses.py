"""Objectives: from logits and labels to one number."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from esmm.nn.network import Logits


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
    log_ctr, log_no_click = logsigmoid(logits.click), logsigmoid(-logits.click)
    log_ctcvr = log_ctr + logsigmoid(logits.conversion)
    # 1 - pq = (1 - p) + p(1 - q): a sum of positive terms, so nothing cancels or needs clipping.
    log_no_conversion = torch.logaddexp(log_no_click, log_ctr + logsigmoid(-logits.conversion))

    ctr_term = -torch.where(click.bool(), log_ctr, log_no_click)
    ctcvr_term = -torch.where(click.bool() & conversion.bool(), log_ctcvr, log_no_conversion)
    return _mean(term_weights[0] * ctr_term + term_weights[1] * ctcvr_term, weight)


def esmm_plus_loss(
    logits: Logits,
    click: Tensor,
    conversion: Tensor,
    weight: Tensor | None = None,
    term_weights: tuple[float, float] = (1.0, 1.0),
) -> Tensor:
    """`esmm_loss` plus CE(conversion, pCVR) on the clicked rows.

    The product's term blames a missing conversion on both towers, though the click is known. This
    one tells the CVR tower directly, which matters most where many clicks convert.
    """
    sign = 2 * conversion.to(logits.conversion.dtype) - 1
    cvr_term = -logsigmoid(sign * logits.conversion) * click
    return esmm_loss(logits, click, conversion, weight, term_weights) + _mean(cvr_term, weight)


def seen_so_far(logits: Logits, maturity: Tensor) -> Logits:
    """With pCVR * maturity for pCVR: the chance of a conversion that has been seen by now."""
    denominator = torch.logaddexp(-logits.conversion, (-maturity).log1p().clamp(min=-1e4))
    return Logits(logits.click, maturity.log() - denominator)


def _mean(losses: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return losses.mean()
    return (losses * weight).mean() / weight.mean().clamp(min=torch.finfo(losses.dtype).tiny)


OBJECTIVES = {"esmm": esmm_loss, "esmm-plus": esmm_plus_loss}

"""Objectives that tell the CVR tower directly what became of each click."""

from torch import Tensor

from esmm.nn.losses import Losses, Targets, cross_entropy, entire_space
from esmm.nn.network import Heads


def on_clicks(heads: Heads, targets: Targets) -> Tensor:
    """click * CE(conversion, pCVR). For a row of counts, the labels are shares of impressions."""
    of_clicks = targets.conversion / targets.click.clamp(min=1e-30)
    return targets.click * cross_entropy(heads.logits.conversion, of_clicks)


def esmm_plus(heads: Heads, targets: Targets) -> Losses:
    """ESMM's loss blames a missing conversion on both towers, though the click is known.

    The added term doesn't, which matters most where many clicks convert.
    """
    return entire_space(heads, targets)._replace(added=on_clicks(heads, targets))


def likelihood(heads: Heads, targets: Targets) -> Losses:
    """The funnel's exact likelihood."""
    return Losses(cross_entropy(heads.logits.click, targets.click), on_clicks(heads, targets))

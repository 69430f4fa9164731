"""The training methods. Each is a network and a loss, for the click and the conversion."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from esmm.nn.losses import Losses, Targets, entire_space
from esmm.nn.methods import competitors, debiasing, esm2, experts, plus
from esmm.nn.network import ESMMNetwork, Heads


class Method(NamedTuple):
    network: type[ESMMNetwork]
    objective: Callable[[Heads, Targets], Losses]
    # Which of a batch's unclicked rows the conversion's loss needs.
    unclicked: Literal["all", "a sample", "none"] = "all"
    separate_losses: bool = False  # each of two networks has its own loss and early stopping
    biased: bool = False  # its pCVR is too high or too low by design


_Separate = competitors.SeparateNetworks

METHODS = {
    "esmm-plus": Method(ESMMNetwork, plus.esmm_plus, "a sample"),
    "esmm": Method(ESMMNetwork, entire_space),
    "likelihood": Method(ESMMNetwork, plus.likelihood, "none"),
    "base": Method(_Separate, plus.likelihood, "none", separate_losses=True),
    "aman": Method(_Separate, competitors.aman, separate_losses=True, biased=True),
    "oversampling": Method(
        _Separate, competitors.oversampling, "none", separate_losses=True, biased=True
    ),
    "unbias": Method(_Separate, competitors.unbias, "none", separate_losses=True),
    "division": Method(competitors.DivisionNetworks, competitors.division, separate_losses=True),
    "esmm-ns": Method(_Separate, entire_space),
    "esm2": Method(esm2.ActionNetwork, esm2.esm2),
    "escm2-ips": Method(ESMMNetwork, debiasing.inverse_propensity),
    "escm2-dr": Method(debiasing.ImputingNetwork, debiasing.doubly_robust),
    "mmoe": Method(experts.MixtureOfExperts, entire_space),
    "ple": Method(experts.LayeredExtraction, entire_space),
}

"""The methods. Each is a network, with its funnel, and an objective; the loop knows no more."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from esmm.nn.losses import Losses, Targets, entire_space
from esmm.nn.methods import competitors, debiasing, esm2, experts, plus
from esmm.nn.network import ESMMNetwork, Heads


class Method(NamedTuple):
    network: type[ESMMNetwork]
    objective: Callable[[Heads, Targets], Losses]
    # The unclicked rows that the conversion's terms need in a step.
    unclicked: Literal["all", "a sample", "none"] = "all"
    apart: bool = False  # two networks with a loss each, which stop when each is at its best
    biased: bool = False  # its pCVR is too high or too low by design


_Separate = competitors.SeparateNetworks

METHODS = {
    "esmm-plus": Method(ESMMNetwork, plus.esmm_plus, "a sample"),
    "esmm": Method(ESMMNetwork, entire_space),
    "likelihood": Method(ESMMNetwork, plus.likelihood, "none"),
    "base": Method(_Separate, plus.likelihood, "none", apart=True),
    "aman": Method(_Separate, competitors.aman, apart=True, biased=True),
    "oversampling": Method(_Separate, competitors.oversampling, "none", apart=True, biased=True),
    "unbias": Method(_Separate, competitors.unbias, "none", apart=True),
    "division": Method(competitors.DivisionNetworks, competitors.division, apart=True),
    "esmm-ns": Method(_Separate, entire_space),
    "esm2": Method(esm2.ActionNetwork, esm2.esm2),
    "escm2-ips": Method(ESMMNetwork, debiasing.inverse_propensity),
    "escm2-dr": Method(debiasing.ImputingNetwork, debiasing.doubly_robust),
    "mmoe": Method(experts.MixtureOfExperts, entire_space),
    "ple": Method(experts.LayeredExtraction, entire_space),
}

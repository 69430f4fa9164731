"""Gated experts in place of the towers' first layer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from esmm.nn.network import ESMMNetwork, Heads, Logits
from esmm.nn.towers import Parts, affine, layer


class Experts(nn.Module):
    """ReLU layers side by side."""

    def __init__(self, count: int, inputs: int, width: int, members: int) -> None:
        super().__init__()
        self.count, self.width = count, width
        self.weight, self.bias = layer(inputs, count * width, members)

    def forward(self, parts: Parts) -> Tensor:
        """To [members, rows, experts, width]."""
        return torch.unflatten(
            affine(parts, self.weight, self.bias).relu(), 2, (self.count, self.width)
        )


class Gate(nn.Module):
    def __init__(self, count: int, inputs: int, members: int) -> None:
        super().__init__()
        self.weight, self.bias = layer(inputs, count, members)

    def forward(self, parts: Parts, *experts: Tensor) -> Parts:
        shares = affine(parts, self.weight, self.bias).softmax(dim=2)
        return [(shares.unsqueeze(3) * torch.cat(experts, dim=2)).sum(dim=2)]


class MixtureOfExperts(ESMMNetwork):
    """MMoE (Ma et al., KDD 2018): each task has its own gate over shared experts."""

    EXPERTS = 4

    def build(self, widths: Sequence[int], dropout: float) -> None:
        super().build(widths[1:], dropout)
        self.experts = Experts(self.EXPERTS, widths[0], widths[1], self.members)
        self.gates = nn.ModuleList(Gate(self.EXPERTS, widths[0], self.members) for _ in range(2))

    def mixed(self, parts: Parts) -> Sequence[Parts]:
        """What the CTR tower gets, and what the CVR tower gets."""
        experts = self.experts(parts)
        return [gate(parts, experts) for gate in self.gates]

    def heads(self, parts: Parts, offsets: Tensor, leading: int | None = None) -> Heads:
        click_inputs, conversion_inputs = self.mixed(parts)
        click, conversion = self.ctr_tower(click_inputs), self.cvr_tower(conversion_inputs)
        return Heads(Logits(click + offsets[0], conversion + offsets[1]))


class Extraction(nn.Module):
    """One level of PLE. Each task's gate sees its own experts and the shared ones."""

    PER_TASK, SHARED = 1, 2

    def __init__(self, inputs: int, width: int, members: int, *, last: bool) -> None:
        super().__init__()
        counts = self.PER_TASK, self.PER_TASK, self.SHARED
        self.experts = nn.ModuleList(Experts(count, inputs, width, members) for count in counts)
        seen = [self.PER_TASK + self.SHARED] * 2 + ([] if last else [sum(counts)])
        self.gates = nn.ModuleList(Gate(count, inputs, members) for count in seen)

    def forward(self, streams: Sequence[Parts]) -> Sequence[Parts]:
        """The streams are the click's, the conversion's and, until the last level, a shared one."""
        click, conversion, shared = (run(x) for run, x in zip(self.experts, streams, strict=True))
        seen = (click, shared), (conversion, shared), (click, conversion, shared)
        return [
            gate(x, *experts) for gate, x, experts in zip(self.gates, streams, seen, strict=False)
        ]


class LayeredExtraction(MixtureOfExperts):
    """PLE (Tang et al., RecSys 2020), with two levels."""

    def build(self, widths: Sequence[int], dropout: float) -> None:
        ESMMNetwork.build(self, widths[1:], dropout)
        self.lower = Extraction(widths[0], widths[1], self.members, last=False)
        self.upper = Extraction(widths[1], widths[1], self.members, last=True)

    def mixed(self, parts: Parts) -> Sequence[Parts]:
        return self.upper.forward(self.lower.forward([parts] * 3))

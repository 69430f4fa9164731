"""The optimiser of the dense weights."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.swa_utils import get_ema_multi_avg_fn

AVERAGED_SHARE = 0.1  # the average spans this share of the steps so far
LONGEST_AVERAGE = 200  # steps


class AveragedAdam:
    """Fused Adam, with a running average of the weights, which is less noisy than the last step's.

    It calls PyTorch's function, since the class `torch.optim.Adam` takes over a second to import.
    """

    def __init__(self, weights: Sequence[Tensor], *, averaging: bool) -> None:
        self.weights, self.steps = list(weights), torch.zeros(())
        self.first, self.second = ([torch.zeros_like(w) for w in weights] for _ in range(2))
        self.counts = [w.new_zeros(()) for w in weights]
        self.average = [w.detach().clone() for w in weights] if averaging else []

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], rate: float) -> None:
        adam(
            self.weights, list(gradients), self.first, self.second, [], self.counts,
            lr=rate, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0,
            fused=True, amsgrad=False, maximize=False,
        )  # fmt: skip
        self.steps += 1
        if self.average:
            span = min(max(1, AVERAGED_SHARE * float(self.steps)), LONGEST_AVERAGE)
            get_ema_multi_avg_fn(decay=1 - 1 / span)(self.average, self.weights, None)

    def state(self) -> list[Tensor]:
        return [self.steps, *self.first, *self.second, *self.counts, *self.average]

    def swap_average(self) -> None:
        for weights, average in zip(self.weights, self.average, strict=False):
            weights.data, average.data = average.data, weights.data

"""Early stopping, with the best weights kept."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from esmm.model.record import Check
from esmm.model.trainable import Trainable
from esmm.nn.methods.competitors import SeparateNetworks

PATIENCE = 2  # validations in a row without a gain
LEAST_GAIN = 0.0005  # of the conversion's loss. A smaller one is kept, and earns no more time.
MANY_ROWS = 1_000_000  # between validations. Past them time is dear, and the least gain grows.


class Stopping:
    """Networks that are trained apart are each a part, with a best state of its own."""

    def __init__(self, trainable: Trainable, rows_per_check: int) -> None:
        self.least_gain = LEAST_GAIN * max(1, rows_per_check / MANY_ROWS) ** 0.5
        self.parts: list[list[Tensor]] = [list(trainable.parameters())]
        if trainable.method.apart and not trainable.settings.objective:
            assert isinstance(trainable.network, SeparateNetworks)
            self.parts = trainable.network.halves()
            self.parts[0].append(trainable.correction.slots)
        self.best = [[weights.detach().clone() for weights in part] for part in self.parts]
        self.history: list[tuple[float, float, float]] = []  # the epoch, and the two losses

    def add(self, epoch: float, of_clicks: float, of_conversions: float) -> None:
        self.history.append((epoch, of_clicks, of_conversions))
        for losses, part, best in zip(self._losses(), self.parts, self.best, strict=True):
            if losses.index(min(losses)) == len(losses) - 1:
                copy(part, best)

    @property
    def done(self) -> bool:
        least = self.least_gain * abs(self.history[-1][2]) if self.history else 0
        return len(self.history) > PATIENCE and all(
            min(losses[-PATIENCE:]) >= min(losses[:-PATIENCE]) - least for losses in self._losses()
        )

    @property
    def checks(self) -> list[Check]:
        return [Check(epoch, one + other) for epoch, one, other in self.history]

    def restore(self) -> Check:
        """Put the best weights back. Returns the check that the conversion's are from."""
        for best, part in zip(self.best, self.parts, strict=True):
            copy(best, part)
        losses = self._losses()[-1]
        return self.checks[losses.index(min(losses))]

    def _losses(self) -> Sequence[Sequence[float]]:
        if len(self.parts) == 1:
            return [[check.loss for check in self.checks]]
        return list(zip(*self.history, strict=True))[1:]


@torch.no_grad()
def copy(sources: Iterable[Tensor], targets: Iterable[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)

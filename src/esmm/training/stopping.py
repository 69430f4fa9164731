"""Early stopping, which keeps the weights with the lowest validation loss."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from esmm.model.record import ValidationLoss
from esmm.nn.methods.competitors import SeparateNetworks
from esmm.training.trainable import Trainable

PATIENCE = 2  # validations in a row without a gain
# A gain below this share of the conversions' loss is kept, but doesn't reset the patience.
LEAST_GAIN = 0.0005
FEW_ROWS = 250_000  # between validations
# The more rows lie between validations, the more time they take, and the more they must gain.
ROWS_FOR_LEAST_GAIN, MOST_GAIN_FACTOR = 125_000, 8


class Stopping:
    """Where a method trains a separate network for each goal, each has its own best weights."""

    def __init__(self, trainable: Trainable, rows_per_check: int) -> None:
        self.least_gain = LEAST_GAIN * min(
            max(1, rows_per_check / ROWS_FOR_LEAST_GAIN), MOST_GAIN_FACTOR
        )
        # With a history, the towers have more to learn, and one period gives a noisy loss.
        is_noisy = (
            trainable.model.history and not trainable.settings.init and rows_per_check < FEW_ROWS
        )
        self.patience = 2 * PATIENCE if is_noisy else PATIENCE
        self.parts: list[list[Tensor]] = [list(trainable.backend.parameters())]
        if trainable.method.separate_losses and not trainable.settings.objective:
            assert isinstance(trainable.network, SeparateNetworks)
            self.parts = trainable.network.weights_by_task()
            self.parts[0].append(trainable.backend.position_terms)
        self.best = [[weights.detach().clone() for weights in part] for part in self.parts]
        self.history: list[tuple[float, ...]] = []  # the epoch, then each goal's loss

    def add(self, epoch: float, losses: Sequence[float]) -> None:
        self.history.append((epoch, *losses))
        for curve, part, best in zip(self._curves(), self.parts, self.best, strict=True):
            if curve.index(min(curve)) == len(curve) - 1:
                copy(part, best)

    @property
    def done(self) -> bool:
        if len(self.history) <= self.patience:
            return False
        least = self.least_gain * abs(sum(self.history[-1][2:]))
        curves = self._curves()
        return all(
            min(curve[-self.patience :]) >= min(curve[: -self.patience]) - least for curve in curves
        )

    @property
    def checks(self) -> list[ValidationLoss]:
        return [ValidationLoss(epoch, sum(losses)) for epoch, *losses in self.history]

    def restore(self) -> ValidationLoss:
        """Put the best weights back. Returns the validation that the last part's come from."""
        for best, part in zip(self.best, self.parts, strict=True):
            copy(best, part)
        curve = self._curves()[-1]
        return self.checks[curve.index(min(curve))]

    def _curves(self) -> Sequence[Sequence[float]]:
        """Each part's validation losses so far."""
        if len(self.parts) == 1:
            return [[check.loss for check in self.checks]]
        return list(zip(*self.history, strict=True))[1:]


@torch.no_grad()
def copy(sources: Iterable[Tensor], targets: Iterable[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)

"""A batch's loss: the method's or the user's own, over the rows that each member uses."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from esmm.dataset.splits import Split
from esmm.errors import SettingsError
from esmm.features.encoded import Rows
from esmm.impressions.funnel import Funnel
from esmm.model.trainable import Trainable
from esmm.nn.losses import Targets, cross_entropy, seen_so_far
from esmm.nn.network import Heads, Logits


class Thinning(NamedTuple):
    """The conversion's terms are taken on the `leading` rows alone."""

    leading: int
    counts: NDArray[np.float32]  # how many rows each stands for


class Sums(NamedTuple):
    of_clicks: Tensor
    of_conversions: Tensor
    weight: Tensor


class Objective:
    def __init__(self, trainable: Trainable, funnel: Funnel) -> None:
        self.method, self.settings, self.funnel = trainable.method, trainable.settings, funnel
        self.placement = trainable.placement
        self.mean_weight = funnel.row_weight / funnel.rows if funnel.row_weight else 1
        if own := self.settings.objective:
            self.takes_weight = _takes_weight(own)
            if not self.takes_weight and (self.settings.weight or self.settings.unclicked_kept < 1):
                raise SettingsError(
                    "The rows have weights, so the objective must take a fourth argument."
                )

    def __call__(
        self, heads: Heads, split: Split, rows: Rows, thinning: Thinning | None = None
    ) -> Sums:
        settings, dataset, tensor = self.settings, split.dataset, self.placement.tensor
        take, labels = self.placement.taker(rows), dataset.labels
        uses = split.uses.take(dataset.folds[rows], axis=1)
        weight = tensor(uses) * (take(labels.weight) / self.mean_weight)
        targets = Targets(
            take(labels.click).float(),
            take(labels.conversion).float(),
            take(labels.action).float() if settings.action else None,
            take(dataset.maturity) if dataset.has_pending_conversions else None,
            self.funnel.ctr,
            settings.strength or 1,
        )
        logits = Logits(heads.logits.click, seen_so_far(heads.logits.conversion, targets.maturity))
        total, of_revisited = weight.sum(), weight.new_zeros(())
        if dataset.revisited is not None and (revisited := dataset.revisited[rows]).any():
            again = weight * tensor(revisited)
            of_revisited = (again * cross_entropy(logits.conversion, targets.conversion)).sum()
            weight, uses = weight - again, uses & ~revisited
        if settings.objective:
            own = self._own(settings.objective, logits, targets, weight, uses)
            return Sums(torch.zeros_like(own), own + of_revisited, total)

        losses = self.method.objective(heads._replace(logits=logits), targets)
        of_click, of_conversion = settings.loss_weights
        counted = weight if thinning is None else weight * tensor(thinning.counts)
        conversions = ((of_conversion * losses.conversion + losses.added) * counted).sum()
        return Sums(of_click * (losses.click * weight).sum(), conversions + of_revisited, total)

    def _own(
        self,
        function: Callable[..., Any],
        logits: Logits,
        targets: Targets,
        weight: Tensor,
        uses: NDArray[np.bool_],
    ) -> Tensor:
        """It gets one member's rows at a time, so it can't train a member on its held-out ones."""
        total = logits.click.sum() * 0
        for member in np.flatnonzero(uses.any(axis=1)).tolist():
            rows = self.placement.tensor(np.flatnonzero(uses[member]))
            own = Logits(*(stage[member, rows][None] for stage in logits))
            arguments = own, targets.click[rows], targets.conversion[rows], weight[member, rows]
            loss = function(*arguments[: 3 + self.takes_weight])
            if not isinstance(loss, Tensor) or loss.numel() not in (1, len(rows)):
                raise SettingsError(
                    "The objective must return a tensor: the mean loss, or each row's."
                )
            if torch.is_grad_enabled() and not loss.requires_grad:
                raise SettingsError("The objective's result must be computed from its logits.")
            total = total + (loss.flatten() * arguments[3]).sum()
        return total


def _takes_weight(function: Callable[..., Any]) -> bool:
    signature = inspect.signature(
        function.forward if isinstance(function, torch.nn.Module) else function
    )
    for count in (4, 3):
        with suppress(TypeError):
            signature.bind(*range(count))
            return count == 4
    raise SettingsError(
        "The objective must take (logits, click, conversion), and may take weight after them."
    )

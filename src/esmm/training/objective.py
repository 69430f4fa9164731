"""The link between the training loop and a method's loss.

The methods are those of the paper and its successors, and each has two tasks: the click and the
conversion. This is the only part of training that knows so.
"""

import inspect
import math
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
from esmm.nn.losses import Targets, cross_entropy, seen_so_far
from esmm.nn.network import BaseRates, Heads, Logits
from esmm.stages.forward import Blocks
from esmm.training.trainable import Trainable

ADDED_VARIANCE = 0.05  # that sampling unclicked rows may add, as a share of the gradient's own
SPARSEST_SAMPLE = 8  # one unclicked row in so many
MOST_BALANCE = 20  # beyond this factor, the click's AUC suffers


class Subsample(NamedTuple):
    """The conversion's loss is taken on the `leading` rows of a batch alone."""

    leading: int
    multipliers: NDArray[np.float32]  # how many rows each row stands for


class LossSums(NamedTuple):
    of_goals: tuple[Tensor, ...]
    weight: Tensor


class Objective:
    def __init__(self, trainable: Trainable, funnel: Funnel) -> None:
        self.trainable, self.funnel = trainable, funnel
        self.method, self.settings = trainable.method, trainable.settings
        self.mean_weight = funnel.row_weight / funnel.rows if funnel.row_weight else 1
        self.unclicked_share = self._unclicked_share()
        if custom := self.settings.objective:
            self.takes_weight = _takes_weight(custom)
            if not self.takes_weight and (self.settings.weight or self.settings.unclicked_kept < 1):
                raise SettingsError(
                    "The rows have weights, so the objective must take a fourth argument."
                )

    def subsample(self, split: Split, rows: Rows) -> tuple[Rows, Subsample | None]:
        """Reorder a shuffled batch, so that the rows for the conversion's loss come first."""
        if self.unclicked_share == 1:
            return rows, None
        click = split.dataset.labels.click[rows]
        clicked, others = rows[click], rows[~click]
        sampled = math.ceil(self.unclicked_share * len(others))
        multipliers = np.repeat(
            np.array([1, len(others) / max(sampled, 1), 0], np.float32),
            [len(clicked), sampled, len(others) - sampled],
        )
        return np.append(clicked, others), Subsample(len(clicked) + sampled, multipliers)

    def __call__(
        self, blocks: Blocks, split: Split, rows: Rows, subsample: Subsample | None
    ) -> LossSums:
        """Sum the loss over `rows`, each for the members that use it. `blocks` has their logits."""
        settings, dataset, placement = self.settings, split.dataset, self.trainable.placement
        take, labels = placement.taker(rows), dataset.labels
        uses = split.uses.take(dataset.folds[rows], axis=1)
        weight = placement.tensor(uses) * (take(labels.weight) / self.mean_weight)
        click, conversion = take(labels.positive).T.contiguous().float()
        targets = Targets(
            click,
            conversion,
            take(labels.action).float() if settings.action else None,
            take(dataset.maturity) if dataset.has_pending_conversions else None,
            self.funnel.ctr,
            settings.strength or 1,
        )
        logits = Logits(blocks.logits[0], seen_so_far(blocks.logits[1], targets.maturity))
        total_weight, revisited_loss = weight.sum(), weight.new_zeros(())
        # A click that an update has learned before adds only what became of its conversion.
        if dataset.revisited is not None and (revisited := dataset.revisited[rows]).any():
            again = weight * placement.tensor(revisited)
            revisited_loss = (again * cross_entropy(logits.conversion, conversion)).sum()
            weight, uses = weight - again, uses & ~revisited
        if settings.objective:
            loss = self._custom_loss(settings.objective, logits, targets, weight, uses)
            return LossSums((torch.zeros_like(loss), loss + revisited_loss), total_weight)

        losses = self.method.objective(Heads(logits, blocks.extra_head), targets)
        click_factor, conversion_factor = settings.loss_weights
        sampled = weight if subsample is None else weight * placement.tensor(subsample.multipliers)
        click_loss = click_factor * (losses.click * weight).sum()
        conversion_loss = ((conversion_factor * losses.conversion + losses.added) * sampled).sum()
        return LossSums((click_loss, conversion_loss + revisited_loss), total_weight)

    def balance_gradients(self, blocks: Blocks) -> None:
        """Scale up the gradient that reaches the embeddings through the CVR tower.

        Otherwise the clicks' larger gradients fill Adagrad's accumulators, and training stops
        before the embeddings say much about conversions. The factor is the ratio of the two labels'
        variances. The loss is unchanged, and Adam makes the tower's own steps the same. With target
        statistics, the ids' conversion rates come from those, and this gains nothing.
        """
        is_needed = not (self.settings.statistics or self.method.separate_losses)
        if is_needed and not self.settings.objective:
            ctr, cvr = self.funnel.ctr, self.funnel.cvr
            factor = min(max((1 - ctr) / (cvr * (1 - cvr) + 1e-9), 1), MOST_BALANCE)
            blocks.logits[1].register_hook(lambda gradient: gradient * factor)

    def _unclicked_share(self) -> float:
        """The share of the unclicked rows that the conversion's loss is taken on.

        That loss is small there, so a weighted sample gives its gradient without bias. Taking one
        row in k adds about (k - 1) * CTR * CVR² to the variance of the click's gradient.
        """
        needed = "all" if self.settings.objective else self.method.unclicked
        if needed != "a sample":
            return float(needed == "all")
        variance = self.funnel.clicks / max(self.funnel.rows, 1) * self.funnel.cvr**2
        return 1 / min(SPARSEST_SAMPLE, 1 + ADDED_VARIANCE / max(variance, 1e-9))

    def _custom_loss(
        self,
        function: Callable[..., Any],
        logits: Logits,
        targets: Targets,
        weight: Tensor,
        uses: NDArray[np.bool_],
    ) -> Tensor:
        """The user's function gets one member's rows at a time, so it never sees held-out ones."""
        total = logits.click.sum() * 0
        for member in np.flatnonzero(uses.any(axis=1)).tolist():
            rows = self.trainable.placement.tensor(np.flatnonzero(uses[member]))
            of_member = Logits(*(of_goal[member, rows][None] for of_goal in logits))
            row_weights = weight[member, rows]
            arguments = of_member, targets.click[rows], targets.conversion[rows], row_weights
            loss = function(*arguments[: 3 + self.takes_weight])
            if not isinstance(loss, Tensor) or loss.numel() not in (1, len(rows)):
                raise SettingsError(
                    "The objective must return a tensor: the mean loss, or each row's."
                )
            if torch.is_grad_enabled() and not loss.requires_grad:
                raise SettingsError("The objective's result must be computed from its logits.")
            total = total + (loss.flatten() * row_weights).sum()
        return total


def start_at_base_rates(trainable: Trainable, funnel: Funnel) -> None:
    """Make an untrained network predict the log's rates, or add nothing to the additive model."""
    clicks, actions = funnel.click_weight, funnel.action_weight
    direct = funnel.conversion_weight - funnel.after_action_weight
    counts = (actions, clicks), (funnel.after_action_weight, actions), (direct, clicks - actions)
    half_click = clicks / funnel.clicks / 2 if clicks else 1  # keeps each rate from being 0 or 1
    smoothed = (
        (positives + half_click) / (trials + 2 * half_click) for positives, trials in counts
    )
    logits = BaseRates(*torch.tensor([funnel.ctr, funnel.cvr, *smoothed]).logit(eps=1e-6).tolist())
    trainable.network.start_at(logits, logits[:2] if trainable.architecture.statistics else (0, 0))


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

"""The link between the training loop and a method's loss.

The methods are those of the paper and its successors, and each has two tasks: the click and the
conversion. `esmm.nn.goals` extends them to further goals.
"""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from esmm.dataset.dataset import Dataset
from esmm.dataset.splits import Split
from esmm.errors import SettingsError
from esmm.features.encoded import Rows
from esmm.goals import follows_click
from esmm.impressions.funnel import Funnel
from esmm.nn.goals import further_losses
from esmm.nn.losses import Targets, cross_entropy, seen_so_far
from esmm.nn.network import BaseRates, Heads, Logits
from esmm.stages.forward import Blocks
from esmm.training.statistics.tasks import Task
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
    def __init__(self, trainable: Trainable, dataset: Dataset) -> None:
        self.trainable, self.funnel = trainable, dataset.funnel
        self.method, self.settings = trainable.method, trainable.settings
        total = dataset.funnel.row_weight
        if dataset.discounts is not None:
            total = float(np.einsum("r,r", dataset.labels.weight, dataset.discounts[:, 0]))
        self.mean_weight = total / dataset.funnel.rows if total and dataset.funnel.rows else 1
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
        dataset = split.dataset
        click = dataset.labels.click[rows]
        if dataset.revisited is not None:
            click |= dataset.revisited[rows]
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
        uses = split.uses.take(dataset.validation_folds[rows], axis=1)
        weight, shares = take(labels.weight), take(labels.positive).T.contiguous().float()
        if dataset.discounts is not None:
            shares = (take(labels.counts).T / weight.clamp(min=1e-30)).clamp(max=1)
            weight = weight * take(dataset.discounts)[:, 0]
        weight = placement.tensor(uses) * (weight / self.mean_weight)
        maturity = take(dataset.maturity).T if dataset.has_pending_conversions else None
        seen = [
            seen_so_far(logit, maturity[index] if goal.delayed and maturity is not None else None)
            for index, (goal, logit) in enumerate(zip(dataset.goals, blocks.logits, strict=True))
        ]
        logits, targets = (
            Logits(*seen[:2]),
            Targets(
                shares[0],
                shares[1],
                take(labels.action).float() if settings.action else None,
                None if maturity is None else maturity[1],
                self.funnel.ctr,
                settings.strength or 1,
            ),
        )
        total_weight, losses = weight.sum(), [weight.new_zeros(())] * len(seen)
        if dataset.revisited is not None and (revisited := dataset.revisited[rows]).any():
            losses = list(self._revisited_losses(blocks, split, rows, np.flatnonzero(revisited)))
            weight, uses = weight * placement.tensor(~revisited), uses & ~revisited
            shares *= placement.tensor(~revisited)
        if settings.objective:
            loss = self._custom_loss(settings.objective, logits, targets, weight, uses)
            return LossSums((losses[0], losses[1] + loss), total_weight)

        terms = self.method.objective(Heads(logits, blocks.extra_head), targets)
        click_factor, conversion_factor = settings.loss_weights
        by_row = [click_factor * terms.click, conversion_factor * terms.conversion + terms.added]
        by_row += further_losses(self.method.objective, dataset.goals, seen, list(shares))
        sampled = weight if subsample is None else weight * placement.tensor(subsample.multipliers)
        sums = (
            (loss * (sampled if follows_click(dataset.goals, goal) else weight)).sum()
            + losses[goal]
            for goal, loss in enumerate(by_row)
        )
        return LossSums(tuple(sums), total_weight)

    def _revisited_losses(
        self, blocks: Blocks, split: Split, rows: Rows, places: Rows
    ) -> Iterator[Tensor]:
        """A row that an update has learned before adds only what has become of its open goals."""
        dataset, to_tensor = split.dataset, self.trainable.placement.tensor
        assert dataset.is_open is not None
        for goal, logits in enumerate(blocks.logits):
            chosen = places[dataset.is_open[rows[places], goal]]
            trials = Task(dataset, goal, self.mean_weight, base_rate=0).discounted(rows[chosen])
            label, weight, maturity = (to_tensor(array.astype(np.float32)) for array in trials)
            uses = to_tensor(split.uses.take(dataset.validation_folds[rows[chosen]], axis=1))
            seen = seen_so_far(logits[:, to_tensor(chosen)], maturity)
            yield (uses * weight * cross_entropy(seen, label)).sum()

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
    towers = trainable.backend.goal_towers
    for goal, tower in zip(towers.further, towers.towers, strict=True):
        rate = torch.tensor(funnel.rate(goal))
        tower.start_at(0 if trainable.architecture.statistics else float(rate.logit(eps=1e-6)))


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

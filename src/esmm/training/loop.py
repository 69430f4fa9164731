"""The one training loop, with validation, early stopping and the best state kept."""

import math
import time
from dataclasses import dataclass

import numpy as np

from esmm import progress
from esmm.errors import SettingsError
from esmm.model.model import SCORING_ROWS, Model
from esmm.training.batches import Split
from esmm.training.step import Trainer

PATIENCE = 3  # validations in a row without a gain
LEAST_STEPS = 25  # between validations


@dataclass(frozen=True)
class Check:
    """One validation."""

    epoch: float
    loss: float


@dataclass(frozen=True)
class History:
    checks: list[Check]
    best: Check
    rows_per_second: float


def train(model: Model, training: Split, validation: Split) -> History:
    settings, network, funnel = model.settings, model.network, training.dataset.funnel
    batch_size = settings.batch_size or default_batch_size(len(training))
    steps_per_epoch = math.ceil(len(training) / batch_size)
    steps_per_check = max(LEAST_STEPS, math.ceil(steps_per_epoch / 2))
    last_step = settings.epochs * steps_per_epoch

    network.ctr_tower.start_at(funnel.ctr)
    network.cvr_tower.start_at(funnel.cvr)
    network.train()
    trainer = Trainer(model, funnel.row_weight / funnel.rows)
    rng = np.random.default_rng(settings.seed)
    checks: list[Check] = []
    best_state = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    started = time.perf_counter()

    for rows in (
        rows
        for epoch in range(1, settings.epochs + 1)
        for rows in progress.track(
            f"Epoch {epoch}", training.shuffled(batch_size, rng), len(training)
        )
    ):
        trainer.step(training.dataset, rows)
        if trainer.steps % steps_per_check and trainer.steps < last_step:
            continue
        with trainer.as_it_would_be_kept():
            checks.append(Check(trainer.steps / steps_per_epoch, _loss(trainer, validation)))
            best = min(checks, key=lambda check: check.loss)
            if best is checks[-1]:
                for name, tensor in network.state_dict().items():
                    best_state[name].copy_(tensor)
        progress.notice(f"Epoch {checks[-1].epoch:.1f}: validation loss {checks[-1].loss:.5f}")
        if best not in checks[-PATIENCE:]:
            break

    network.load_state_dict(best_state)
    network.eval()
    return History(checks, best, checks[-1].epoch * len(training) / (time.perf_counter() - started))


def default_batch_size(rows: int) -> int:
    """A power of two that gives an epoch a few hundred steps."""
    return int(2 ** np.clip(round(math.log2(rows / 256)), 6, 11))


def _loss(trainer: Trainer, validation: Split) -> float:
    model, dataset = trainer.model, validation.dataset
    total, weight = 0.0, 0.0
    for rows in validation.in_order(SCORING_ROWS):
        logits = model.network(*model.inputs(dataset.features, rows))
        total += float(trainer.summed_loss(logits, dataset, rows))
        weight += float(dataset.labels.weight[rows].sum()) / trainer.mean_weight
    if not math.isfinite(total):
        raise SettingsError("Training diverged: the loss is not finite. Lower --learning-rate.")
    return total / weight if weight else 0

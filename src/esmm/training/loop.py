"""The one training loop, with validation, early stopping and the best state kept."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from esmm import progress
from esmm.errors import SettingsError
from esmm.features.encoded import Rows, chunks
from esmm.model.model import SCORING_ROWS, Model
from esmm.settings import Settings
from esmm.training.splits import Split
from esmm.training.step import Trainer

PATIENCE = 2  # validations in a row without a gain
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


def train(model: Model, training: Split, validation: Split, validation_rows: Rows) -> History:
    settings, funnel = model.settings, training.dataset.funnel
    batch_size = settings.batch_size or default_batch_size(len(training))
    steps_per_epoch = math.ceil(len(training) / batch_size)
    steps_per_check = max(LEAST_STEPS, math.ceil(steps_per_epoch / 2))
    last_step = settings.epochs * steps_per_epoch

    trainer = Trainer(model.train(), funnel.row_weight / funnel.rows)
    checks: list[Check] = []
    best_weights = [weights.detach().clone() for weights in model.parameters()]
    started = time.perf_counter()

    for step, rows in enumerate(_batches(training, batch_size, settings), start=1):
        trainer.step(training, rows)
        if step % steps_per_check and step < last_step:
            continue
        with trainer.as_it_would_be_kept():
            checks.append(
                Check(step / steps_per_epoch, _loss(trainer, validation, validation_rows))
            )
            best = min(checks, key=lambda check: check.loss)
            if best is checks[-1]:
                _copy(model.parameters(), best_weights)
        progress.notice(f"Epoch {checks[-1].epoch:.1f}: validation loss {checks[-1].loss:.5f}")
        if best not in checks[-PATIENCE:]:
            break

    _copy(best_weights, model.eval().parameters())
    return History(checks, best, checks[-1].epoch * len(training) / (time.perf_counter() - started))


def default_batch_size(rows: int) -> int:
    """A power of two that gives an epoch a hundred steps or more."""
    return int(2 ** np.clip(round(math.log2(rows / 128)), 6, 11))


def _batches(training: Split, size: int, settings: Settings) -> Iterator[Rows]:
    rng = np.random.default_rng(settings.seed)
    for epoch in range(1, settings.epochs + 1):
        yield from progress.track(f"Epoch {epoch}", training.shuffled(size, rng), len(training))


def _loss(trainer: Trainer, validation: Split, rows: Rows) -> float:
    sums = np.zeros(2)
    for at in chunks(len(rows), SCORING_ROWS):
        logits = trainer.model(trainer.inputs(validation, rows[at]))
        sums += [float(total) for total in trainer.summed_loss(logits, validation, rows[at])]
    loss, weight = sums
    if not math.isfinite(loss):
        raise SettingsError("Training diverged: the loss is not finite. Lower --learning-rate.")
    return float(loss / weight) if weight else 0


@torch.no_grad()
def _copy(sources: Iterable[Tensor], targets: Iterable[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)

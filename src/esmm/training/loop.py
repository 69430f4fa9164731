"""The training loop, which every method and every update uses."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from esmm.dataset.splits import Split
from esmm.distributed import current_process_group
from esmm.errors import SettingsError
from esmm.features.encoded import Rows, chunks
from esmm.model.record import ValidationLoss
from esmm.runtime import progress
from esmm.training.averaging import local_steps
from esmm.training.checkpoints import Checkpoints
from esmm.training.checkpoints.state import TrainingState
from esmm.training.held_out import VALIDATED_ROWS
from esmm.training.step import Trainer
from esmm.training.stopping import Stopping
from esmm.training.trainable import Trainable

LEAST_STEPS = 25  # between validations
# Without target statistics, the lists' embeddings need this many steps before they show a gain.
LEAST_STEPS_WITH_LISTS = 300


@dataclass(frozen=True)
class LearningCurve:
    """The validation losses, and the validation whose weights were kept."""

    checks: list[ValidationLoss]
    best: ValidationLoss
    rows_per_second: float


def train(
    trainable: Trainable,
    training: Split,
    validation: Split,
    validation_rows: Rows,
    checkpoints: Checkpoints,
) -> LearningCurve:
    settings = trainable.settings
    batch_size = settings.batch_size or default_batch_size(
        len(training), current_process_group().size
    )
    steps_per_epoch = math.ceil(len(training) / batch_size)
    steps_per_check = max(LEAST_STEPS, math.ceil(steps_per_epoch / 2))
    steps_per_average = local_steps(steps_per_epoch, current_process_group().size)
    trainer = Trainer(trainable, training.dataset)
    trainable.backend.train()
    stopping = Stopping(trainable, steps_per_check * batch_size)
    # An update gets fewer epochs, so that its few rows don't outweigh all the earlier ones.
    epochs = min(settings.epochs, max(2, int(trainer.new_share * settings.epochs)))
    last_step = epochs * steps_per_epoch
    state = TrainingState(trainer, stopping, checkpoints)
    first = step = state.resume()
    if trainer.averager:
        trainer.averager.start()
    started = time.perf_counter()

    needs_time = bool(trainable.backend.list_tables) and not settings.statistics

    def is_done() -> bool:
        return step >= LEAST_STEPS_WITH_LISTS * needs_time and stopping.done

    def validate() -> None:
        with trainer.evaluating():
            stopping.add(step / steps_per_epoch, _losses(trainer, validation, validation_rows))
        progress.notice("Epoch {:.1f}: validation loss {:.5f}".format(*stopping.checks[-1]))

    if settings.init and not step:  # an update may do best to keep the old weights
        validate()
    batches = _batches(training, batch_size, epochs, settings.seed)
    for rows in islice(batches, step, step if is_done() else None):
        trainer.step(training, rows, step := step + 1)
        is_check = step % steps_per_check == 0 or step == last_step
        if step % steps_per_average and not is_check:
            continue  # The workers' weights differ, so they can't be saved.
        trainer.synchronise()
        if is_check:
            validate()
        if checkpoints.is_due() or is_done() or step == last_step:
            state.save(step)
        if is_done():
            break

    pace = (step - first) / steps_per_epoch * len(training) / (time.perf_counter() - started)
    trainable.backend.eval()
    return LearningCurve(stopping.checks, stopping.restore(), pace)


def default_batch_size(rows: int, workers: int) -> int:
    """A power of two that gives an epoch a hundred steps or more."""
    return int(2 ** np.clip(round(math.log2(rows / 128)), 6, 11 + workers.bit_length() - 1))


def _batches(training: Split, size: int, epochs: int, seed: int) -> Iterator[Rows]:
    rng = np.random.default_rng(seed)
    for epoch in range(1, epochs + 1):
        yield from progress.track(f"Epoch {epoch}", training.shuffled(size, rng), len(training))


def _losses(trainer: Trainer, validation: Split, rows: Rows) -> list[float]:
    """Each goal's mean loss."""
    sums = np.zeros(len(validation.dataset.goals) + 1)
    rows = trainer.process_group.own(rows)
    for chunk in chunks(len(rows), VALIDATED_ROWS):
        # A loss that samples rows needs them shuffled, and in the same way at every validation.
        shuffled = np.random.default_rng(chunk.start).permutation(rows[chunk])
        of_goals, weight = trainer.losses(validation, shuffled)
        sums += [float(total) for total in (*of_goals, weight)]
    if not np.isfinite(trainer.process_group.summed(sums)).all():
        raise SettingsError("Training diverged: the loss is not finite. Lower --learning-rate.")
    return list(map(float, sums[:-1] / (sums[-1] or 1)))

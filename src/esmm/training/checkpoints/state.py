"""Checkpoints of the training loop. The seed and the step determine all batches and randomness."""

import numpy as np
import torch
from torch import Tensor

from esmm.runtime import progress
from esmm.training.checkpoints import Checkpoints
from esmm.training.step import Trainer
from esmm.training.stopping import Stopping, copy


class TrainingState:
    def __init__(self, trainer: Trainer, stopping: Stopping, checkpoints: Checkpoints) -> None:
        self.trainer, self.stopping, self.checkpoints = trainer, stopping, checkpoints
        strength = trainer.settings.strength
        self.name = "training" + (f" at strength {strength:g}" if strength else "")

    def resume(self) -> int:
        """Restore the saved state, if there is one, and return the number of steps done."""
        if (saved := self.checkpoints.load(self.name)) is None:
            return 0
        tensors = self._tensors()
        copy((torch.from_numpy(saved[str(i)]) for i in range(len(tensors))), tensors)
        self.stopping.history = list(map(tuple, saved["history"].tolist()))
        progress.notice(f"Resuming from step {int(saved['step']):,}.")
        return int(saved["step"])

    def save(self, step: int) -> None:
        if not self.checkpoints.saves:
            return
        arrays = {str(i): tensor.detach().cpu().numpy() for i, tensor in enumerate(self._tensors())}
        arrays |= {"step": np.array(step), "history": np.array(self.stopping.history)}
        self.checkpoints.save(self.name, arrays)

    def _tensors(self) -> list[Tensor]:
        return [*self.trainer.state(), *(best for part in self.stopping.best for best in part)]

"""A model while it is being trained: its weights in PyTorch, on the device that trains them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray

from esmm.features.encoded import Encoded, Rows
from esmm.features.encoder import UNKNOWN
from esmm.history.features import OUTDATED, WITHOUT_HISTORY
from esmm.model.model import Model
from esmm.nn.methods import METHODS
from esmm.stages.content import content_values
from esmm.stages.forward import LOGITS, LOOK_UP, Blocks, run, trees
from esmm.stages.numpy_backend import NumpyBackend
from esmm.stages.torch_backend import TensorTrees, TorchBackend, as_bags, as_tensors
from esmm.stages.trees import Trees
from esmm.training.devices import Placement

HistoryAs = Literal[
    "given", "with ids shown", "with ids hidden", "absent"
]  # how the rows' history is taken


class Trainable:
    """It works on a copy of the model's weights, until `finished` hands them back."""

    def __init__(self, model: Model) -> None:
        self.model, self.settings = model, model.settings
        self.method, self.architecture = METHODS[model.settings.method], model.architecture
        self.backend = TorchBackend(self.architecture, model.weights)
        self.network = self.backend.network
        self._kernels = NumpyBackend(self.architecture, {})
        self.move(torch.device("cpu"))

    def move(self, device: torch.device) -> Self:
        self.backend.to(device)
        self.placement, self.has_kernels = Placement(device), device.type == "cpu"
        return self

    def set_trees(self, fitted: Trees) -> None:
        self.model.trees = fitted
        self.architecture = self.backend.architecture = self.model.architecture
        self.backend.forest = TensorTrees(fitted).to(self.placement.device)
        self._kernels = NumpyBackend(self.architecture, {})

    def finished(self) -> Model:
        """Give the model these weights, and keep only the target statistics of all folds."""
        weights = {name: tensor.cpu().numpy() for name, tensor in self.backend.state_dict().items()}
        model, statistics = self.model, self.architecture.statistics
        model.set_weights(weights, statistics and statistics.of_all_folds())
        return model

    def look_up(
        self,
        encoded: Encoded,
        rows: Rows,
        folds: NDArray[np.uint8],
        hidden: Rows | None = None,
        history: HistoryAs = "given",
    ) -> Blocks:
        """Run the stages that have no trained weights, and return the blocks as tensors.

        `hidden` are places in the batch's flattened codes whose ids are taken as unknown.
        """
        mean, to_tensor = self.architecture.pools_by_mean, self.placement.tensor
        take = None if self.has_kernels else self.placement.taker(rows)
        blocks = Blocks.of(encoded, rows, folds, mean=mean, take=take)
        blocks.content = content_values(self.architecture.content, encoded, rows, folds)
        if blocks.history is not None and history.startswith("with ids"):
            blocks.history[:, OUTDATED] = history == "with ids hidden"
        elif blocks.history is not None and history == "absent":
            blocks.history[:], blocks.history[:, WITHOUT_HISTORY] = 0, 1
        if self.has_kernels:
            if hidden is not None:
                blocks.codes.put(hidden, UNKNOWN)
            return as_tensors(run(LOOK_UP, self._kernels, blocks))
        blocks.lists = [as_bags(lists, to_tensor) for lists in blocks.lists]
        blocks.content = None if blocks.content is None else to_tensor(blocks.content)
        blocks.list_totals = list(map(to_tensor, blocks.list_totals))
        if hidden is not None:
            blocks.codes.view(-1).index_fill_(0, to_tensor(hidden), UNKNOWN)
        return run(LOOK_UP, self.backend, blocks)

    @contextmanager
    def unknown_ids_at(self, coefficients: NDArray[np.float32] | None) -> Iterator[None]:
        """Within the block, give each term's unknown value these coefficients, [terms, goals]."""
        statistics = self.architecture.statistics
        if statistics is None or coefficients is None:
            yield
            return
        table, starts = statistics.coefficients, statistics.terms.starts
        before = table[starts]
        table[starts, :, : coefficients.shape[1]] = coefficients[:, None]
        yield
        table[starts] = before

    def logits(self, blocks: Blocks) -> Sequence[torch.Tensor]:
        """Run the trained stages. Returns each goal's logits, [members, rows], uncalibrated."""
        return run(LOGITS, self.backend, blocks).logits

    def tree_logits(self, blocks: Blocks) -> NDArray[np.float32]:
        """The trees' share of each goal's logit, [goals, rows]. The model must have trees."""
        if not self.has_kernels:
            return np.asarray(run([trees], self.backend, blocks).tree_logits.cpu().numpy())
        self._kernels.position_terms = self.backend.position_terms.detach().numpy()
        names = "numeric_inputs", "vocabulary_codes", "slots"
        arrays = replace(blocks, **{name: getattr(blocks, name).numpy() for name in names})
        return np.asarray(run([trees], self._kernels, arrays).tree_logits)

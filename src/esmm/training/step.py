"""One training step: gather embeddings, run the forward pass, and update the weights."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import reduce

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from esmm.dataset.dataset import Dataset
from esmm.dataset.splits import Split
from esmm.distributed import current_process_group
from esmm.features.encoded import Rows
from esmm.impressions.funnel import Funnel
from esmm.model.model import Model
from esmm.nn.sparse_adagrad import sparse_adagrad
from esmm.training.adam import AveragedAdam
from esmm.training.averaging import Averager
from esmm.training.devices import has_fast_bfloat16
from esmm.training.objective import LossSums, Objective
from esmm.training.trainable import Trainable
from esmm.training.unseen import HeavyIds

EMBEDDING_RATE = 10  # Adagrad's learning rate, as a multiple of Adam's
LEAST_NEW_SHARE = 0.05
WORTH_BFLOAT16 = 128  # a narrower layer's products are too small a share of the step


def share_of_new_rows(model: Model, funnel: Funnel) -> float:
    """An update's share of all the rows learned, by which it is damped. It is 1 in a first fit."""
    if not (model.settings.init and model.record.learned):
        return 1
    return min(1, max(LEAST_NEW_SHARE, funnel.rows / model.record.learned.rows))


class Trainer:
    """Holds the optimisers: Adam for the dense weights, and sparse Adagrad for each table."""

    def __init__(self, trainable: Trainable, dataset: Dataset) -> None:
        self.trainable, self.settings, model = trainable, trainable.settings, trainable.model
        self.objective, self.device = (
            Objective(trainable, dataset),
            trainable.placement.device,
        )
        self.process_group, self.generator = current_process_group(), torch.default_generator
        if self.device.type == "cuda":
            self.generator = torch.cuda.default_generators[self.device.index]
        self.adagrads = [sparse_adagrad(table) for table in trainable.network.embeddings.tables]
        dense = [
            weight
            for name, weight in trainable.backend.named_parameters()
            if weight.requires_grad and ".embeddings." not in name
        ]
        self.adam = AveragedAdam(dense, averaging=self.settings.averaging)
        self.averager = None
        if self.process_group.size > 1:
            self.averager = Averager(self.process_group, self.adagrads)
        self.high_cardinality, self.heavy = (
            model.encoder.high_cardinality,
            HeavyIds.of(model.encoder, dataset),
        )
        self.bfloat16, self.new_share = (
            self._uses_bfloat16(),
            share_of_new_rows(model, dataset.funnel),
        )

    def step(self, split: Split, rows: Rows, number: int) -> None:
        """Each worker learns from its own `rows`. The step's `number` seeds its random draws."""
        dataset, process_group = split.dataset, self.process_group
        rng = np.random.default_rng([self.settings.seed, number, process_group.rank])
        self.generator.manual_seed(int(rng.integers(2**63)))
        if not len(rows := process_group.own(rows)):
            return
        rows, subsample = self.objective.subsample(split, rows)
        hidden = self.hidden_ids(dataset.features.codes, rows, rng)
        blocks = self.trainable.look_up(dataset.features, rows, dataset.folds, hidden)
        blocks.leading_rows = subsample and subsample.leading

        # The gathered embeddings are the graph's leaves, so that no gradient is a table's size.
        bags = self.trainable.backend.id_bags(blocks.codes) + blocks.lists
        lookups = list(zip(self.adagrads, bags, strict=True))
        leaves = [adagrad.gather(ids).requires_grad_() for adagrad, ids in lookups]
        pooled = [
            adagrad.table.concatenate(leaf, ids.owners)
            for (adagrad, ids), leaf in zip(lookups, leaves, strict=True)
        ]
        id_tables = self.trainable.architecture.id_tables
        blocks.id_embeddings, blocks.list_embeddings = pooled[:id_tables], pooled[id_tables:]
        with torch.autocast(self.device.type, torch.bfloat16) if self.bfloat16 else nullcontext():
            self.trainable.logits(blocks)
        self.objective.balance_gradients(blocks)
        # The loss is a sum over rows, so that an id's step doesn't depend on the batch's size.
        loss = reduce(torch.add, self.objective(blocks, split, rows, subsample).of_goals)
        gradients = torch.autograd.grad(loss, [*leaves, *self.adam.weights], materialize_grads=True)

        rate = self.settings.learning_rate
        for (adagrad, ids), gradient in zip(lookups, gradients, strict=False):
            adagrad.update(ids, gradient, EMBEDDING_RATE * rate)
        # A worker's share of the batch is noisier, which shortens Adam's steps by this root.
        self.adam.step(gradients[len(leaves) :], rate * self.new_share * process_group.size**0.5)
        if self.averager:
            self.averager.note(bags)

    def synchronise(self) -> None:
        """Give all workers the same weights and the same state of the optimisers."""
        if self.averager:
            self.averager.average([*self.adam.weights, *self.adam.state()])

    def losses(self, split: Split, rows: Rows) -> LossSums:
        """The loss of a validation batch, with no id hidden."""
        rows, subsample = self.objective.subsample(split, rows)
        blocks = self.trainable.look_up(split.dataset.features, rows, split.dataset.folds)
        blocks.leading_rows = subsample and subsample.leading
        self.trainable.logits(blocks)
        return self.objective(blocks, split, rows, subsample)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Switch to the model as it would be kept: with averaged weights, and no dropout."""
        self.adam.swap_average()
        self.trainable.backend.eval()
        with torch.no_grad():
            yield
        self.trainable.backend.train()
        self.adam.swap_average()

    def state(self) -> list[Tensor]:
        """Every tensor that a step changes."""
        accumulators = (adagrad.squares for adagrad in self.adagrads)
        return [*self.trainable.backend.parameters(), *accumulators, *self.adam.state()]

    def hidden_ids(self, codes: NDArray[np.int32], rows: Rows, rng: np.random.Generator) -> Rows:
        """Draw places in the batch's flattened codes. Hiding those ids trains the unknown one."""
        cells = len(rows) * len(self.high_cardinality)
        # More are drawn than the rate says, since some places come up twice.
        draws = rng.poisson(-math.log1p(-self.settings.unseen_rate) * cells)
        field, row = np.divmod(rng.integers(max(cells, 1), size=draws), len(rows))
        column = self.high_cardinality[field]
        is_heavy = self.heavy.is_heavy[self.heavy.starts[field] + codes[rows[row], column]]
        return np.compress(~is_heavy, row * codes.shape[1] + column)

    def _uses_bfloat16(self) -> bool:
        if self.settings.precision != "auto":
            return self.settings.precision == "bfloat16"
        is_wide = max(self.settings.hidden, default=0) >= WORTH_BFLOAT16
        return is_wide and has_fast_bfloat16(self.device)

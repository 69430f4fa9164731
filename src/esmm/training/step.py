"""One training step, the same on every device: gather rows, run the towers, update touched rows."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from esmm.features.encoded import Rows
from esmm.model.model import Inputs, Model
from esmm.nn.losses import OBJECTIVES, seen_so_far
from esmm.nn.network import Logits
from esmm.nn.touched import touched_rows
from esmm.training.adam import AveragedAdam
from esmm.training.splits import Split

EMBEDDING_RATE = 10  # Adagrad's rate, as a multiple of Adam's
OPEN_ENDED = 200  # a field with more values than this will meet new ones


class Trainer:
    def __init__(self, model: Model, mean_weight: float) -> None:
        self.model, self.settings, self.mean_weight = model, model.settings, mean_weight
        network = model.network
        self.tables = [touched_rows(table) for table in network.embeddings.tables]
        dense = (network.ctr_tower, network.cvr_tower, model.correction)
        weights = [w for module in dense for w in module.parameters() if w.requires_grad]
        self.adam = AveragedAdam(weights, averaging=self.settings.averaging)
        # Ids are hidden now and then, so that the unknown code is trained for those to come.
        chances = [self.settings.unseen_rate * (f.size > OPEN_ENDED) for f in model.encoder.singles]
        self.hiding = torch.tensor(chances, device=model.device) if any(chances) else None

    def step(self, split: Split, rows: Rows) -> None:
        hidden = None
        if self.hiding is not None:
            hidden = (
                torch.rand(len(rows), len(self.hiding), device=self.hiding.device) < self.hiding
            )
        inputs = self.inputs(split, rows, hidden)
        lookups = list(zip(self.tables, inputs.bags, strict=True))

        leaves = [table.gather(ids).requires_grad_() for table, ids in lookups]
        pooled = [t.table.concatenate(v, ids) for (t, ids), v in zip(lookups, leaves, strict=True)]
        # Summed over rows, so that an id's step doesn't depend on the batch's size.
        loss, _ = self.summed_loss(self.model(inputs, pooled), split, rows)
        gradients = torch.autograd.grad(loss, [*leaves, *self.adam.weights])

        rate = self.settings.learning_rate
        for (table, ids), gradient in zip(lookups, gradients, strict=False):
            table.update(ids, gradient, EMBEDDING_RATE * rate)
        self.adam.step(gradients[len(leaves) :], rate)

    def inputs(self, split: Split, rows: Rows, hidden: Tensor | None = None) -> Inputs:
        lane = self.model.tensor(split.dataset.folds[rows]).int()
        return self.model.inputs(split.dataset.features, rows, lane, hidden)

    def summed_loss(self, logits: Logits, split: Split, rows: Rows) -> tuple[Tensor, Tensor]:
        """Over the rows that each member uses, and their total weight."""
        dataset, tensor = split.dataset, self.model.tensor
        click, conversion, weight = map(tensor, dataset.labels.at(rows))
        weight = weight / self.mean_weight * tensor(split.uses[:, dataset.folds[rows]])
        if self.settings.converted_at:
            logits = seen_so_far(logits, tensor(dataset.maturity[rows]))
        objective, total = OBJECTIVES[self.settings.method], weight.sum()
        return total * objective(
            logits, click, conversion, weight, self.settings.loss_weights
        ), total

    @contextmanager
    def as_it_would_be_kept(self) -> Iterator[None]:
        """The model with its averaged towers and no dropout."""
        self.adam.swap_average()
        self.model.eval()
        with torch.no_grad():
            yield
        self.model.train()
        self.adam.swap_average()

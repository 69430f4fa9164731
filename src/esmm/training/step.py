"""One training step, the same on every device: gather rows, run the towers, update touched rows."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim.adam import adam

from esmm.features.dataset import Dataset
from esmm.features.encoded import Rows
from esmm.features.encoder import UNKNOWN
from esmm.model.model import Model
from esmm.nn.embeddings import Bags
from esmm.nn.losses import esmm_loss
from esmm.nn.network import Logits
from esmm.nn.touched import touched_rows

EMBEDDING_RATE = 10  # Adagrad's rate, as a multiple of Adam's
OPEN_ENDED = 200  # a field with more values than this will meet new ones
AVERAGED_SHARE = 0.1  # of the steps so far
LONGEST_AVERAGE = 200  # steps


class Trainer:
    def __init__(self, model: Model, mean_weight: float) -> None:
        self.model, self.settings, self.mean_weight = model, model.settings, mean_weight
        network = model.network
        self.tables = [touched_rows(table) for table in network.embeddings.tables]
        self.towers: list[Tensor] = [
            *network.ctr_tower.parameters(),
            *network.cvr_tower.parameters(),
        ]
        self.average = [weights.detach().clone() for weights in self.towers]
        self.moments = [[torch.zeros_like(weights) for weights in self.towers] for _ in range(2)]
        self.counts = [torch.zeros((), device=model.device) for _ in self.towers]
        self.steps = 0
        self.hiding = [
            None
            if key.is_list
            or not (self.settings.unseen_rate and max(f.size for f in fields) > OPEN_ENDED)
            else torch.tensor([f.size > OPEN_ENDED for f in fields], device=model.device)
            * self.settings.unseen_rate
            for key, fields in model.encoder.tables.items()
        ]

    def step(self, dataset: Dataset, rows: Rows) -> None:
        network = self.model.network
        bags, numbers = self.model.inputs(dataset.features, rows)
        bags = [_hide(ids, chance) for ids, chance in zip(bags, self.hiding, strict=True)]
        lookups = list(zip(self.tables, bags, strict=True))

        pooled = [table.gather(ids).requires_grad_() for table, ids in lookups]
        shared = [t.table.concatenate(v, ids) for (t, ids), v in zip(lookups, pooled, strict=True)]
        # Summed over rows, so that an id's step doesn't depend on the batch's size.
        loss = self.summed_loss(network.towers(shared, numbers), dataset, rows)
        gradients = torch.autograd.grad(loss * self.settings.members, [*pooled, *self.towers])

        rate = self.settings.learning_rate
        for (table, ids), gradient in zip(lookups, gradients, strict=False):
            table.update(ids, gradient, EMBEDDING_RATE * rate)
        self._update_towers(list(gradients[len(pooled) :]), rate)

    def summed_loss(self, logits: Logits, dataset: Dataset, rows: Rows) -> Tensor:
        click, conversion, weight = (self.model.tensor(label[rows]) for label in dataset.labels)
        weight = weight / self.mean_weight
        mean = esmm_loss(logits, click, conversion, weight, self.settings.loss_weights)
        return mean * weight.sum()

    @contextmanager
    def as_it_would_be_kept(self) -> Iterator[None]:
        """The network with its averaged towers and no dropout."""
        self._swap_average()
        self.model.network.eval()
        with torch.no_grad():
            yield
        self.model.network.train()
        self._swap_average()

    @torch.no_grad()
    def _update_towers(self, gradients: list[Tensor], rate: float) -> None:
        # The function, since the class torch.optim.Adam takes over a second to import its compiler.
        first, second = self.moments
        adam(
            self.towers, gradients, first, second, [], self.counts, fused=True, lr=rate,
            beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0, amsgrad=False, maximize=False,
        )  # fmt: skip
        self.steps += 1
        if self.settings.averaging:
            span = min(max(1, AVERAGED_SHARE * self.steps), LONGEST_AVERAGE)
            torch._foreach_lerp_(self.average, self.towers, 1 / span)

    def _swap_average(self) -> None:
        if self.settings.averaging:
            for weights, average in zip(self.towers, self.average, strict=True):
                weights.data, average.data = average.data, weights.data


def _hide(bags: Bags, chance: Tensor | None) -> Bags:
    """Make some ids unknown, so that the unknown code is trained for the ids that are to come."""
    if chance is None:
        return bags
    hidden = torch.rand(bags.codes.shape, device=chance.device) < chance
    return bags._replace(codes=bags.codes.masked_fill(hidden, UNKNOWN))

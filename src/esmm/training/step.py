"""One training step, the same on every device: gather rows, run the towers, update touched rows."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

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
from esmm.model.placement import has_fast_bfloat16
from esmm.model.trainable import Trainable
from esmm.nn.touched import touched_rows
from esmm.training.adam import AveragedAdam
from esmm.training.exchange import exchanged
from esmm.training.objective import Objective, Sums, Thinning
from esmm.training.unseen import HeavyIds

EMBEDDING_RATE = 10  # Adagrad's rate, as a multiple of Adam's
ADDED_NOISE, LARGEST_THINNING = 0.05, 8
LEAST_NOVELTY = 0.05
WORTH_BFLOAT16 = 128  # a narrower layer's products are too small a share of the step


def novelty(model: Model, funnel: Funnel) -> float:
    """These rows' share of all that a model has learned from. One day must not undo a month."""
    if not (model.settings.init and model.record.learned):
        return 1
    return max(LEAST_NOVELTY, funnel.rows / model.record.learned.rows)


class Trainer:
    def __init__(self, trainable: Trainable, dataset: Dataset) -> None:
        funnel = dataset.funnel
        self.trainable, self.settings, model = trainable, trainable.settings, trainable.model
        self.objective, self.device = Objective(trainable, funnel), trainable.placement.device
        self.process_group, self.generator = current_process_group(), torch.default_generator
        if self.device.type == "cuda":
            self.generator = torch.cuda.default_generators[self.device.index]
        self.tables = [touched_rows(table) for table in trainable.network.embeddings.tables]
        dense = (w for name, w in trainable.named_parameters() if ".embeddings." not in name)
        weights = [w for w in dense if w.requires_grad]
        self.adam = AveragedAdam(weights, averaging=self.settings.averaging)
        self.open_ended, self.heavy = model.encoder.open_ended, HeavyIds.of(model.encoder, dataset)
        self.unclicked_share = self._unclicked_share(funnel)
        self.bfloat16, self.novelty = self._uses_bfloat16(), novelty(model, funnel)

    def step(self, split: Split, rows: Rows, number: int) -> None:
        """Each worker takes its share of `rows`. The step's `number` seeds what is random in it."""
        dataset, process_group = split.dataset, self.process_group
        rng = np.random.default_rng([self.settings.seed, number, process_group.rank])
        self.generator.manual_seed(int(rng.integers(2**63)))
        if len(rows) < process_group.size:  # the last few of an epoch
            return
        rows = np.array_split(rows, process_group.size)[process_group.rank]
        rows, thinning = self._thinned(dataset.labels.click[rows], rows)
        hidden = self._hidden(dataset.features.codes, rows, rng)
        inputs = self.trainable.inputs(dataset.features, rows, dataset.folds, hidden)
        lookups = list(zip(self.tables, inputs.bags, strict=True))

        leaves = [table.gather(ids).requires_grad_() for table, ids in lookups]
        pooled = [t.table.concatenate(v, ids) for (t, ids), v in zip(lookups, leaves, strict=True)]
        with torch.autocast(self.device.type, torch.bfloat16) if self.bfloat16 else nullcontext():
            heads = self.trainable.heads(inputs, pooled, thinning and thinning.leading)
        # Summed over rows, so that an id's step doesn't depend on the batch's size.
        of_clicks, of_conversions, _ = self.objective(heads, split, rows, thinning)
        gradients = torch.autograd.grad(
            of_clicks + of_conversions, [*leaves, *self.adam.weights], materialize_grads=True
        )

        rate, dense = self.settings.learning_rate, list(gradients[len(leaves) :])
        pairs = list(zip(lookups, gradients, strict=False))
        if process_group.size == 1:
            for (table, ids), gradient in pairs:
                table.update(ids, gradient, EMBEDDING_RATE * rate)
        else:
            dense, touched = exchanged(
                process_group, dense, [t.summed(ids, own) for (t, ids), own in pairs]
            )
            for table, of_all in zip(self.tables, touched, strict=True):
                table.update_rows(*of_all, EMBEDDING_RATE * rate)
        self.adam.step(dense, rate * self.novelty)

    def losses(self, split: Split, rows: Rows) -> Sums:
        """With no id hidden, and nothing learned."""
        dataset, trainable = split.dataset, self.trainable
        rows, thinning = self._thinned(dataset.labels.click[rows], rows)
        inputs = trainable.inputs(dataset.features, rows, dataset.folds)
        heads = trainable.heads(inputs, leading=thinning and thinning.leading)
        return self.objective(heads, split, rows, thinning)

    @contextmanager
    def as_it_would_be_kept(self) -> Iterator[None]:
        """The model with its averaged towers and no dropout."""
        self.adam.swap_average()
        self.trainable.eval()
        with torch.no_grad():
            yield
        self.trainable.train()
        self.adam.swap_average()

    def state(self) -> list[Tensor]:
        """All that a step changes."""
        tables = (table.squares for table in self.tables)
        return [*self.trainable.parameters(), *tables, *self.adam.state()]

    def _hidden(self, codes: NDArray[np.int32], rows: Rows, rng: np.random.Generator) -> Rows:
        """Places in a batch's codes. Hiding ids trains the unknown code for those to come."""
        cells = len(rows) * len(self.open_ended)
        # More are drawn than the rate says, since some places come up twice.
        draws = rng.poisson(-math.log1p(-self.settings.unseen_rate) * cells)
        field, row = np.divmod(rng.integers(max(cells, 1), size=draws), len(rows))
        column = self.open_ended[field]
        is_heavy = self.heavy.is_heavy[self.heavy.starts[field] + codes[rows[row], column]]
        return np.compress(~is_heavy, row * codes.shape[1] + column)

    def _unclicked_share(self, funnel: Funnel) -> float:
        """Of the unclicked rows, those that the conversion's terms are taken on.

        There the terms are small, so a weighted sample gives their gradient without bias. One row
        in k adds about (k - 1) * CTR * CVR² to the variance of the click's gradient.
        """
        needs = "all" if self.settings.objective else self.trainable.method.unclicked
        if needs != "a sample":
            return float(needs == "all")
        clicked = funnel.clicks / max(funnel.rows, 1)
        return 1 / min(LARGEST_THINNING, 1 + ADDED_NOISE / max(clicked * funnel.cvr**2, 1e-9))

    def _thinned(self, click: NDArray[np.bool_], rows: Rows) -> tuple[Rows, Thinning | None]:
        """Clicked rows go first, and then the others in their shuffled order."""
        if self.unclicked_share == 1:
            return rows, None
        clicked, others = rows[click], rows[~click]
        sampled = math.ceil(self.unclicked_share * len(others))
        counts = np.repeat(
            np.array([1, len(others) / max(sampled, 1), 0], np.float32),
            [len(clicked), sampled, len(others) - sampled],
        )
        return np.append(clicked, others), Thinning(len(clicked) + sampled, counts)

    def _uses_bfloat16(self) -> bool:
        if self.settings.precision != "auto":
            return self.settings.precision == "bfloat16"
        has_it = has_fast_bfloat16(self.device)
        return has_it and max(self.settings.hidden, default=0) >= WORTH_BFLOAT16

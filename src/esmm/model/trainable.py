"""A model's weights as a PyTorch module: to train, to export, and to score the rarer networks."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from esmm.features.encoded import Encoded, Ragged, Rows
from esmm.features.encoder import UNKNOWN
from esmm.model.model import Floats, Model, ModelInputs
from esmm.model.placement import Placement
from esmm.nn.defaults import pytorch_defaults
from esmm.nn.embeddings import Bags, Embeddings
from esmm.nn.methods import METHODS
from esmm.nn.network import Heads, Logits, funnel
from esmm.nn.towers import Parts
from esmm.stages.calibration import Correction
from esmm.stages.lookup import Lookup


class Inputs(NamedTuple):
    bags: list[Bags]
    numbers: Tensor  # [rows, width]
    offsets: Tensor  # [2, rows] logits that the network adds to


class Trainable(nn.Module):
    """It starts from a copy of the model's weights or, if there are none yet, from random ones."""

    @pytorch_defaults()
    def __init__(self, model: Model) -> None:
        super().__init__()
        settings, encoder = model.settings, model.encoder
        self.model, self.settings, self.method = model, settings, METHODS[settings.method]
        self.lookup = Lookup(model.gapped, model.target_statistics)
        self.correction = Correction(encoder.slots, encoder.list_width)
        dims, groups = [f.dim for f in encoder.fields], [f.table for f in encoder.fields]
        copies = (settings.members or 1) * self.method.network.COPIES
        with torch.random.fork_rng(devices=[]):  # the caller's own seed is left alone
            torch.default_generator.manual_seed(settings.seed)
            embeddings = Embeddings(model.embedding_sizes, dims, copies, groups)
            width = model.width + model.list_totals
            self.network = self.method.network(embeddings, width, settings.hidden, settings.dropout)
        singles = len(embeddings.tables) - len(encoder.list_tables)
        self.single_tables = embeddings.tables[:singles]
        self.list_tables = embeddings.tables[singles:]
        if model.weights:
            self.load_state_dict({n: torch.from_numpy(own) for n, own in model.weights.items()})
        self.move(torch.device("cpu")).eval()

    def move(self, device: torch.device) -> Self:
        self.to(device)
        self.placement, self.has_kernels = Placement(device), device.type == "cpu"
        return self

    def finished(self) -> Model:
        """The model, with these weights and the statistics of all folds."""
        model = self.model
        model.weights = {name: own.cpu().numpy() for name, own in self.state_dict().items()}
        model.target_statistics = model.target_statistics and model.target_statistics.of_all_folds()
        return model

    def inputs(
        self, encoded: Encoded, rows: Rows, lanes: NDArray[np.uint8], hidden: Rows | None = None
    ) -> Inputs:
        """What `Model.look_up` finds. A GPU looks it up itself."""
        if self.has_kernels:
            return self._as_tensors(self.model.look_up(encoded, rows, lanes, hidden))
        tensor, take = self.placement.tensor, self.placement.taker(rows)
        codes, scores, slots = take(encoded.codes), take(encoded.numbers), take(encoded.slots)
        if hidden is not None:
            codes.view(-1).index_fill_(0, tensor(hidden), UNKNOWN)
        taken = [table.take(rows, mean=self.model.mean) for table in encoded.lists]
        totals = [tensor(totals) for _, totals in taken]
        inputs = self.looked_up(codes, scores, slots, totals, take(lanes))
        return inputs._replace(bags=inputs.bags + [self._bags(lists) for lists, _ in taken])

    def looked_up(
        self, codes: Tensor, scores: Tensor, slots: Tensor, totals: Sequence[Tensor], lanes: Tensor
    ) -> Inputs:
        """All the inputs but the lists' ids. `totals` are the lists' weights, [rows, fields]."""
        numbers, additive, codes = self.lookup.forward(codes, scores, lanes)
        if self.model.list_totals:
            numbers = torch.cat([numbers, *(total.log1p() for total in totals)], dim=1)
        return Inputs(self._single_bags(codes), numbers, self.correction.offsets(additive, slots))

    def heads(
        self, inputs: Inputs, pooled: Parts | None = None, leading: int | None = None
    ) -> Heads:
        """Before the last correction. Training passes the embeddings that it has gathered."""
        network = self.network
        pooled = network.embeddings.forward(inputs.bags) if pooled is None else pooled
        offsets, lists = inputs.offsets, pooled[len(self.single_tables) :]
        if lists:
            offsets = self.correction.with_lists(offsets, lists, network.members)
        return network.heads(network.parts(pooled, inputs.numbers), offsets, leading)

    def forward(self, inputs: Inputs, pooled: Parts | None = None) -> Tensor:
        """pCTR, pCVR and pCTCVR, [3, rows]."""
        logits = self.correction.forward(self.heads(inputs, pooled).logits, inputs.offsets)
        # In double precision, equal logits give equal scores wherever in a batch they stand.
        return torch.stack(funnel(Logits(*logits.double().unbind()))).float()

    @pytorch_defaults()
    @torch.inference_mode()
    def score(self, found: ModelInputs) -> Floats:
        return self.forward(self._as_tensors(found)).numpy()

    def _as_tensors(self, found: ModelInputs) -> Inputs:
        arrays = found.codes, found.numbers, found.additive, found.slots
        codes, numbers, additive, slots = map(torch.from_numpy, arrays)
        bags = self._single_bags(codes) + list(map(self._bags, found.lists))
        return Inputs(bags, numbers, self.correction.offsets(additive, slots))

    def _single_bags(self, codes: Tensor) -> list[Bags]:
        return [Bags(own) for own in codes.split([t.fields for t in self.single_tables], dim=1)]

    def _bags(self, lists: Ragged) -> Bags:
        parts = lists.codes, lists.offsets, lists.weights, lists.owners
        return Bags._make(part if part is None else self.placement.tensor(part) for part in parts)

"""An encoder with its network: all that scoring needs."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from esmm.data.columns import Batch
from esmm.data.impressions import joined
from esmm.data.roles import Role
from esmm.data.sides import KeptSide
from esmm.features.encoded import Encoded, Ragged, Rows, chunks
from esmm.features.encoder import UNKNOWN, Encoder, TableKey
from esmm.files import Scratch
from esmm.model.record import Record
from esmm.nn.correction import Correction
from esmm.nn.embeddings import Bags, Embeddings
from esmm.nn.evidence import Evidence
from esmm.nn.methods import METHODS
from esmm.nn.network import Heads, Logits, funnel
from esmm.nn.numbers import NumberInputs
from esmm.nn.towers import Parts
from esmm.settings import Settings

SCORING_ROWS = 4096


class Inputs(NamedTuple):
    bags: list[Bags]
    numbers: Tensor  # [rows, width]
    offsets: Tensor  # [2, rows] logits that the network adds to


class Model(nn.Module):
    def __init__(
        self,
        settings: Settings,
        encoder: Encoder,
        sides: Sequence[KeptSide],
        evidence: Evidence | None,
    ) -> None:
        super().__init__()
        self.settings, self.encoder, self.sides, self.evidence = settings, encoder, sides, evidence
        self.usual_settings = settings.for_other_rows({})  # of a call that gives none
        self.method, self.record = METHODS[settings.method], Record()
        # For updates: each id's updates since it was last seen, and what its rates are made from.
        self.idle = [np.zeros(field.size, np.uint16) for field in encoder.fields]
        self.sums = np.empty((0, 2, 3), np.float32)
        self.warned_of: set[str] = set()  # columns with too many gaps
        self.numbers = NumberInputs([scale.has_gaps for scale in encoder.scales])
        self.correction = Correction(len(encoder.position.slots) if encoder.position else 1)

        fields, singles = encoder.fields, len(encoder.singles)
        sizes, width = [field.size for field in fields], self.numbers.width
        if evidence is not None:
            sizes[:singles], width = evidence.embedding_sizes(), width + evidence.width
        # A mean forgets how long or heavy its list was, so that goes in as a number.
        self.mean = settings.pooling == "mean"
        width += len(fields) - singles if self.mean else 0
        dims, groups = [field.dim for field in fields], [field.table for field in fields]
        copies = (settings.members or 1) * self.method.network.COPIES
        embeddings = Embeddings(sizes, dims, copies, groups)
        self.network = self.method.network(embeddings, width, settings.hidden, settings.dropout)
        self.single_tables = embeddings.tables[: len(embeddings.tables) - len(encoder.list_tables)]
        self.device = torch.device("cpu")
        self.eval()

    @cached_property
    def columns(self) -> dict[str, Role | None]:
        """Those that a scored row must have. A side table's key that is no feature has no role."""
        roles = {role.name: role for role in self.encoder.roles if role.side is None}
        return dict.fromkeys(name for side in self.sides for name in side.key) | roles

    @cached_property
    def needs_records(self) -> bool:
        """Whether it was trained on Ali-CCP, whose common records come with each log."""
        return any(role.side == len(self.sides) for role in self.encoder.roles)

    @cached_property
    def shared_lists(self) -> dict[TableKey, Ragged]:
        """Those of its own side tables, encoded."""
        with Scratch(None) as scratch:
            return self.encoder.encode_shared(self.sides, scratch)

    def encode(self, batch: Batch) -> Encoded:
        """Rows that have `columns`, with the model's own side tables."""
        return self.encoder.encode(joined(batch, self.sides, self.encoder.roles), self.shared_lists)

    def move(self, device: torch.device) -> Self:
        self.device = device
        return self.to(device)

    def tensor(self, array: NDArray[np.generic]) -> Tensor:
        tensor, device = torch.from_numpy(array), self.device
        if device.type == "cuda":  # only from pinned memory does a copy not make the host wait
            tensor = tensor.pin_memory()
        return tensor if device.type == "cpu" else tensor.to(device, non_blocking=True)

    def inputs(
        self,
        encoded: Encoded,
        rows: Rows,
        lanes: NDArray[np.uint8] | None = None,
        hidden: Tensor | None = None,
    ) -> Inputs:
        """In training, `lanes` are the rows' folds, and `hidden` marks codes to take as unknown."""
        codes, scores, slot = (self.tensor(array.take(rows, axis=0)) for array in encoded[:3])
        if hidden is not None:
            codes = codes.masked_fill_(hidden, UNKNOWN)
        bags, totals = [], []
        for table in encoded.lists:
            lists, weights = table.take(rows, mean=self.mean)
            parts = lists.codes, lists.offsets, lists.weights, lists.owners
            bags.append(Bags._make(part if part is None else self.tensor(part) for part in parts))
            totals.append(self.tensor(weights))
        lane = self.tensor(np.zeros(len(rows), np.uint8) if lanes is None else lanes)
        inputs = self.looked_up(codes, scores, slot, totals, lane)
        return inputs._replace(bags=inputs.bags + bags)

    def looked_up(
        self, codes: Tensor, scores: Tensor, slot: Tensor, totals: Sequence[Tensor], lane: Tensor
    ) -> Inputs:
        """All the inputs but the lists' ids. `totals` are the lists' weights, [rows, fields]."""
        numbers = [self.numbers.forward(scores)]
        if self.evidence is None:
            additive = scores.new_zeros(2, scores.shape[0])
        else:
            findings, additive, codes = self.evidence.forward(codes, scores, lane)
            numbers.append(findings)
        numbers += [total.log1p() for total in totals if self.mean]
        bags = [Bags(own) for own in codes.split([t.fields for t in self.single_tables], dim=1)]
        return Inputs(bags, torch.cat(numbers, dim=1), self.correction.offsets(additive, slot))

    def heads(
        self, inputs: Inputs, pooled: Parts | None = None, leading: int | None = None
    ) -> Heads:
        """Before the last correction. Training passes the embeddings that it has gathered."""
        network = self.network
        pooled = network.embeddings.forward(inputs.bags) if pooled is None else pooled
        return network.heads(network.parts(pooled, inputs.numbers), inputs.offsets, leading)

    def forward(self, inputs: Inputs, pooled: Parts | None = None) -> Tensor:
        """pCTR, pCVR and pCTCVR, [3, rows]."""
        logits = self.correction.forward(self.heads(inputs, pooled).logits, inputs.offsets)
        # In double precision, equal logits give equal scores wherever in a batch they stand.
        return torch.stack(funnel(Logits(*logits.double().unbind()))).float()

    def score(self, encoded: Encoded) -> NDArray[np.float32]:
        scores = np.empty((3, encoded.rows), np.float32)
        with torch.inference_mode():
            for at in chunks(encoded.rows, SCORING_ROWS):
                inputs = self.inputs(encoded, np.arange(at.start, at.stop))
                scores[:, at] = self.forward(inputs).cpu().numpy()
        return scores

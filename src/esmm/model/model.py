"""An encoder with its network: all that scoring needs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from esmm.data.sides import KeptSide
from esmm.features.encoded import Encoded, Ragged, Rows, chunks
from esmm.features.encoder import UNKNOWN, Encoder, TableKey
from esmm.nn.correction import Correction
from esmm.nn.embeddings import Bags, Embeddings
from esmm.nn.evidence import Evidence
from esmm.nn.network import ESMMNetwork, Logits, funnel
from esmm.nn.numbers import NumberInputs
from esmm.settings import Settings

SCORING_ROWS = 4096


class Inputs(NamedTuple):
    bags: list[Bags]
    numbers: Tensor  # [rows, width]
    additive: Tensor  # [2, rows] logits that the towers add to
    slot: Tensor  # [rows]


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
        self.shared_lists: dict[int, dict[TableKey, Ragged]] = {}  # of `sides`, once encoded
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
        embeddings = Embeddings(sizes, dims, settings.members or 1, groups)
        self.network = ESMMNetwork(embeddings, width, settings.hidden, settings.dropout)
        single_tables = embeddings.tables[: len(embeddings.tables) - len(encoder.list_tables)]
        self._single_fields = [table.fields for table in single_tables]
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.correction.blend.device

    def tensor(self, array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def inputs(
        self, encoded: Encoded, rows: Rows, lane: Tensor | None = None, hidden: Tensor | None = None
    ) -> Inputs:
        """In training, `lane` is each row's fold, and `hidden` marks codes to take as unknown."""
        codes, scores, slot = (self.tensor(array.take(rows, axis=0)) for array in encoded[:3])
        if hidden is not None:
            codes = codes.masked_fill(hidden, UNKNOWN)
        numbers, additive = [self.numbers(scores)], scores.new_zeros(2, len(rows))
        if self.evidence is not None:
            lane = codes.new_zeros(len(rows)) if lane is None else lane
            findings, additive, codes = self.evidence(codes, scores, lane)
            numbers.append(findings)
        bags = [Bags(own) for own in codes.split(self._single_fields, dim=1)]
        for table in encoded.lists:
            lists, totals = table.take(rows, mean=self.mean)
            parts = lists.codes, lists.offsets, lists.weights, lists.owners
            bags.append(Bags._make(part if part is None else self.tensor(part) for part in parts))
            if self.mean:
                numbers.append(self.tensor(totals).log1p())
        return Inputs(bags, torch.cat(numbers, dim=1), additive, slot.long())

    def forward(self, inputs: Inputs, pooled: Sequence[Tensor] | None = None) -> Logits:
        """Training passes `pooled`, the embeddings that it has gathered itself."""
        pooled = self.network.embeddings(inputs.bags) if pooled is None else pooled
        towers = self.network.towers(pooled, inputs.numbers)
        return self.correction.forward(towers, inputs.additive, inputs.slot)

    @torch.inference_mode()
    def score(self, encoded: Encoded) -> NDArray[np.float32]:
        """pCTR, pCVR and pCTCVR, [3, rows]."""
        batches = (np.arange(at.start, at.stop) for at in chunks(encoded.rows, SCORING_ROWS))
        logits = torch.cat([torch.stack(self(self.inputs(encoded, rows))) for rows in batches], 2)
        # In double precision, equal logits give equal scores wherever in a batch they stand.
        return torch.stack(funnel(Logits(*logits.double()))).float().cpu().numpy()

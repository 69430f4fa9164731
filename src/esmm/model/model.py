"""An encoder with its network: all that scoring needs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from esmm.data.sides import KeptSide
from esmm.features.encoded import Encoded, Ids, Rows
from esmm.features.encoder import Encoder, TableKey
from esmm.nn.embeddings import Bags, Embeddings
from esmm.nn.network import ESMMNetwork, funnel
from esmm.nn.numbers import NumberInputs
from esmm.settings import Settings

SCORING_ROWS = 4096


class Inputs(NamedTuple):
    bags: list[Bags]
    numbers: Tensor


class Model:
    def __init__(self, settings: Settings, encoder: Encoder, sides: Sequence[KeptSide]) -> None:
        self.settings, self.encoder, self.sides = settings, encoder, sides
        self.shared_lists: dict[int, dict[TableKey, Ids]] = {}  # of `sides`, once encoded
        self.device = torch.device("cpu")
        fields = encoder.fields
        self.numbers = NumberInputs([scale.has_gaps for scale in encoder.scales], settings.ramps)
        # A mean forgets how long or heavy its list was, so that goes in as a number.
        self.mean = settings.pooling == "mean"
        totals = sum(field.table.is_list for field in fields) if self.mean else 0
        embeddings = Embeddings(
            [field.size for field in fields],
            [field.dim for field in fields],
            settings.members,
            groups=[field.table for field in fields],
        )
        width = self.numbers.width + totals
        self.network = ESMMNetwork(embeddings, width, settings.hidden, settings.dropout).eval()

    def to(self, device: torch.device) -> None:
        self.device = device
        self.numbers.to(device)
        self.network.to(device)

    def inputs(self, encoded: Encoded, rows: Rows) -> Inputs:
        """The network's inputs for these rows, on its device."""
        bags, numbers = [], [self.numbers(self.tensor(encoded.numbers.take(rows, axis=0)))]
        for table in encoded.tables:
            (_, *arrays), totals = table.take(rows, mean=self.mean)
            bags.append(Bags._make(a if a is None else self.tensor(a) for a in arrays))
            if self.mean and totals.size:
                numbers.append(self.tensor(totals).log1p())
        return Inputs(bags, torch.cat(numbers, dim=1) if len(numbers) > 1 else numbers[0])

    def tensor(self, array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    @torch.inference_mode()
    def score(self, encoded: Encoded, rows: Rows | None = None) -> NDArray[np.float32]:
        """pCTR, pCVR and pCTCVR, [3, rows]."""
        rows = np.arange(encoded.rows) if rows is None else rows
        chunks = (rows[start : start + SCORING_ROWS] for start in range(0, len(rows), SCORING_ROWS))
        scores = [torch.stack(funnel(self.network(*self.inputs(encoded, at)))) for at in chunks]
        return torch.cat(scores, dim=1).cpu().numpy()

"""What the training labels say about a row's values, looked up as inputs for the towers.

Each table is [entries, lanes, ...]. In training, lane f holds what the folds other than f say, so
that a row never sees its own label. The last lane has all folds, and is the only one that is kept.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor, nn

from esmm.nn.terms import Terms
from esmm.nn.threads import has_kernels, parallel_kernel

Floats = NDArray[np.float32]


class Findings(NamedTuple):
    inputs: Tensor  # [rows, width]
    logits: Tensor  # [2, rows], the additive model's own for click and conversion
    embedded: Tensor  # [rows, fields], each id's row among its field's embeddings


class Evidence(nn.Module):
    """`tables` come in the order of `TABLES`, with their entries laid out by `terms`."""

    TABLES = ("intercepts", "effects", "rates", "embedded")
    intercepts: Tensor  # [lanes, 2], for click and conversion
    effects: Tensor  # [terms' entries, lanes, 4]: the two effects' means, then their variances
    rates: Tensor  # [fields' entries, lanes, 3]: the value's own two rates, and its count
    embedded: Tensor  # [fields' entries, lanes]: its embedding, or 0 where it is too rare for one

    def __init__(self, terms: Terms, *tables: Tensor) -> None:
        super().__init__()
        self.terms = terms
        for name, table in zip(self.TABLES, tables, strict=True):
            self.register_buffer(name, table, persistent=False)
        self.width = 2 * len(terms.sizes) + 3 * terms.fields + 2

    def embedding_sizes(self) -> list[int]:
        by_field = self.embedded[:, -1].split(self.terms.sizes[: self.terms.fields])
        return [int(rows.max()) + 1 for rows in by_field]

    def keep_last_lane(self) -> None:
        self.intercepts = self.intercepts[-1:].clone()
        for name in self.TABLES[1:]:
            setattr(
                self, name, getattr(self, name)[:, -1:].clone(memory_format=torch.contiguous_format)
            )

    def forward(self, codes: Tensor, scores: Tensor, lane: Tensor) -> Findings:
        if not has_kernels(codes):
            return self.in_tensors(codes, scores, lane)
        rows, terms = len(codes), self.terms.forward(codes, scores).numpy()
        floats = np.empty((rows, self.width), np.float32), np.empty((2, rows), np.float32)
        found = *floats, np.empty(codes.shape, np.int32)
        tables = (
            self.intercepts.numpy(),
            self.effects.numpy(),
            self.rates.numpy(),
            self.embedded.numpy(),
        )
        _look_up(terms, self.terms.starts.numpy(), lane.numpy(), *tables, *found)
        return Findings(*map(torch.from_numpy, found))

    def in_tensors(self, codes: Tensor, scores: Tensor, lane: Tensor) -> Findings:
        lane = lane.long()
        entries = self.terms.in_tensors(codes, scores) + self.terms.starts
        entries = entries * len(self.intercepts) + lane[:, None]
        of_fields = entries[:, : self.terms.fields]
        effects, intercepts = self.effects.flatten(0, 1)[entries], self.intercepts[lane]
        mean, variance = effects.sum(dim=1).chunk(2, dim=1)
        # The mean probability over what is still unknown, and not the probability at its mean.
        logits = (intercepts + mean) * (1 + math.pi / 8 * variance).rsqrt()
        rates = self.rates.flatten(0, 1)[of_fields].flatten(1)
        inputs = torch.cat([effects[:, :, :2].flatten(1), rates, logits - intercepts], dim=1)
        return Findings(inputs, logits.T, self.embedded.flatten()[of_fields])


@parallel_kernel
def _look_up(
    terms: NDArray[np.int32],
    starts: NDArray[np.int64],
    lanes: NDArray[np.uint8],
    intercepts: Floats,
    effects: Floats,
    rates: Floats,
    embedded: NDArray[np.int32],
    inputs: Floats,
    logits: Floats,
    rows_embedded: NDArray[np.int32],
) -> None:
    for row in prange(len(terms)):
        lane, own = lanes[row], inputs[row]
        for task in range(2):
            mean, variance = intercepts[lane, task], np.float32(0)
            for term in range(len(starts)):
                entry = np.uint64(starts[term] + terms[row, term])
                own[2 * term + task] = effects[entry, lane, task]
                mean += effects[entry, lane, task]
                variance += effects[entry, lane, 2 + task]
            logits[task, row] = mean / np.sqrt(1 + np.pi / 8 * variance)
            own[len(own) - 2 + task] = logits[task, row] - intercepts[lane, task]
        for field in range(rows_embedded.shape[1]):
            entry = np.uint64(starts[field] + terms[row, field])
            rows_embedded[row, field] = embedded[entry, lane]
            for rate in range(3):
                own[2 * len(starts) + 3 * field + rate] = rates[entry, lane, rate]

"""Validation rows, as the last correction and the closing figures need them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from esmm.dataset.splits import Split
from esmm.distributed import current_process_group
from esmm.features.encoded import Rows, chunks
from esmm.metrics.evaluation import Evaluation, evaluation
from esmm.metrics.tasks import Outcomes
from esmm.model.trainable import Trainable

VALIDATED_ROWS = 4096  # at a time

Floats = NDArray[np.float64]


class HeldOut(NamedTuple):
    """Validation rows, each scored by the members that never trained on it."""

    split: Split
    rows: Rows
    parts: NDArray[np.float32]  # [2, rows, 3]: what `Correction.blend` weighs
    of_slots: NDArray[np.float32]  # each slot's term on the click logit

    @classmethod
    @torch.no_grad()
    def of(
        cls, trainable: Trainable, split: Split, rows: Rows, unseen: Sequence[int] = ()
    ) -> "HeldOut":
        """The ids of the fields `unseen` are taken as unknown."""
        dataset, parts = split.dataset, np.zeros((2, len(rows), 3), np.float32)
        process_group, fields = current_process_group(), dataset.features.codes.shape[1]
        for at in list(chunks(len(rows), VALIDATED_ROWS))[process_group.share]:
            folds = dataset.folds[rows[at]]
            hidden = np.add.outer(np.arange(len(folds)) * fields, np.array(unseen, int)).ravel()
            inputs = trainable.inputs(dataset.features, rows[at], dataset.folds, hidden)
            logits = torch.stack(trainable.heads(inputs).logits).cpu().numpy()
            shares = split.uses[:, folds] / split.uses[:, folds].sum(0)
            parts[:, at, 1] = inputs.offsets.cpu().numpy()
            parts[:, at, 0] = _ensemble_logits(logits, shares) - parts[:, at, 1]
        process_group.summed(parts)[:, :, 2] = 1
        return cls(split, rows, parts, trainable.correction.slots.detach().cpu().numpy())

    def figures(self, blend: Floats) -> Evaluation:
        dataset, first = self.split.dataset, self.first_seen()
        logits, rows = np.einsum("trk,tk->tr", self.parts[:, first], blend), self.rows[first]
        pctr, pcvr = sigmoid(logits).astype(np.float32)
        outcomes = Outcomes(*dataset.labels.at(rows), pctr, pcvr, dataset.maturity[rows])
        if len(self.of_slots) > 1:
            shift = blend[0, 1] * (self.of_slots[0] - self.of_slots[dataset.features.slots[rows]])
            first_slot = sigmoid(logits[0] + shift).astype(np.float32), pcvr
            outcomes = replace(outcomes, first_slot=first_slot)
        return evaluation(outcomes)

    def first_seen(self) -> NDArray[np.bool_] | slice:
        revisited = self.split.dataset.revisited
        return slice(None) if revisited is None else ~revisited[self.rows]


def _ensemble_logits(logits: Floats, shares: Floats) -> Floats:
    """[2, members, rows] to [2, rows]. As in scoring, the probabilities are averaged."""
    if np.count_nonzero(shares) == shares.shape[1]:  # one member for each row
        return np.asarray(np.einsum("tmr,mr->tr", logits, shares))
    positive, negative = (
        np.einsum("tmr,mr->tr", sigmoid(sign * logits.astype(np.float64)), shares)
        for sign in (1, -1)
    )
    return np.asarray(np.log(positive / negative))


def sigmoid(logits: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))

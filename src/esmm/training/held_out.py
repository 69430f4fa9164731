"""A model's uncalibrated logits on held-out rows, for calibration and the closing metrics."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from esmm.dataset.splits import Split
from esmm.distributed import current_process_group
from esmm.features.encoded import Rows, chunks
from esmm.metrics.evaluation import Evaluation, evaluation
from esmm.metrics.outcomes import Outcomes
from esmm.training.trainable import HistoryAs, Trainable

VALIDATED_ROWS = 4096  # at a time

Floats = NDArray[np.float64]


class HeldOut(NamedTuple):
    """Some rows of a split, each scored by the members for which the split includes it."""

    split: Split
    rows: Rows
    # [goals, rows, 3]: the network's share of the logit, the offset, and 1. Calibration weighs
    # them.
    parts: NDArray[np.float32]
    levels: NDArray[np.float32]  # [goals, rows], which are added as they are
    trees: NDArray[np.float32]  # and so are these
    position_terms: NDArray[np.float32]

    @classmethod
    @torch.no_grad()
    def of(
        cls,
        trainable: Trainable,
        split: Split,
        rows: Rows,
        unseen: Sequence[int] = (),
        *,
        history: HistoryAs = "given",
        goal: int | None = None,
    ) -> "HeldOut":
        """Score `rows`, with the ids of the fields `unseen` taken as unknown.

        With `goal`, the other goals' logits may be wrong.
        """
        dataset, process_group = split.dataset, current_process_group()
        parts = np.zeros((len(dataset.goals), len(rows), 3), np.float32)
        trees = np.zeros(parts.shape[:2], np.float32)
        fields = dataset.features.codes.shape[1]
        own = np.arange(len(rows))[process_group.owned(rows)]
        for chunk in (own[piece] for piece in chunks(len(own), VALIDATED_ROWS)):
            folds = dataset.validation_folds[rows[chunk]]
            hidden = np.add.outer(np.arange(len(folds)) * fields, np.array(unseen, int)).ravel()
            blocks = trainable.look_up(
                dataset.features, rows[chunk], dataset.folds, hidden, history
            )
            blocks.only_goal = goal
            logits = torch.stack(tuple(trainable.logits(blocks))).cpu().numpy()
            shares = split.uses[:, folds] / split.uses[:, folds].sum(0)
            parts[:, chunk, 1] = offsets = blocks.offsets.cpu().numpy()
            parts[:, chunk, 0] = _ensemble_logits(logits, shares) - offsets
            if trainable.model.trees:
                trees[:, chunk] = trainable.tree_logits(blocks)
        if trainable.model.trees:
            process_group.summed(trees)
        process_group.summed(parts)[:, :, 2] = 1
        levels = np.zeros(parts.shape[:2], np.float32)
        if dataset.features.levels is not None:
            levels = dataset.features.levels[rows].T
        parts[:, :, 0] -= levels
        position_terms = trainable.backend.position_terms.detach().cpu().numpy()
        return cls(split, rows, parts, levels, trees, position_terms)

    def logits(self, goal: int, calibration: Floats) -> Floats:
        return np.asarray(
            self.parts[goal] @ calibration[goal] + self.levels[goal] + self.trees[goal]
        )

    def metrics(self, calibration: Floats) -> Evaluation:
        """Evaluate the calibrated scores. An update's revisited clicks are left out."""
        dataset = self.split.dataset
        is_new = slice(None) if dataset.revisited is None else ~dataset.revisited[self.rows]
        rows, goals = self.rows[is_new], range(len(dataset.goals))
        logits = np.array([self.logits(goal, calibration)[is_new] for goal in goals])
        rates, first_slot = sigmoid(logits).astype(np.float32), None
        if len(self.position_terms) > 1:
            to_first_slot = (
                self.position_terms[0] - self.position_terms[dataset.features.slots[rows]]
            )
            logits[0] += calibration[0, 1] * to_first_slot
            first_slot = list(sigmoid(logits).astype(np.float32))
        labels, maturity = dataset.labels.take(rows), dataset.maturity[rows]
        return evaluation(
            Outcomes.of_labels(dataset.goals, labels, list(rates), maturity, first_slot)
        )


def _ensemble_logits(logits: Floats, shares: Floats) -> Floats:
    """[goals, members, rows] to [goals, rows]. As in scoring, the probabilities are averaged."""
    if np.count_nonzero(shares) == shares.shape[1]:  # each row has one member
        return np.asarray(np.einsum("gmr,mr->gr", logits, shares))
    positive, negative = (
        np.einsum("gmr,mr->gr", sigmoid(sign * logits.astype(np.float64)), shares)
        for sign in (1, -1)
    )
    return np.asarray(np.log(positive / negative))


def sigmoid(logits: Floats) -> Floats:
    return np.asarray(1 / (1 + np.exp(-np.maximum(logits, -80))))  # exp(80) fits a float32

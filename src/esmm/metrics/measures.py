"""One score's figures: exact, a chunk at a time, in memory that follows the positives alone.

A row's influence is how far it moves a figure. The figures' errors follow from those.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.metrics.ranks import Ladder, keys_of

_EPSILON = float(np.finfo(np.float32).eps)

Floats = NDArray[np.float64]


class Scored(NamedTuple):
    label: NDArray[np.bool_]
    score: NDArray[np.floating[Any]]
    weight: NDArray[np.floating[Any]]
    group: NDArray[np.int32] | None = None
    first_slot: NDArray[np.floating[Any]] | None = None  # the score there, if the slot matters

    @property
    def ranking_score(self) -> NDArray[np.floating[Any]]:
        """A ranking is made before any row has a slot."""
        return self.score if self.first_slot is None else self.first_slot


Chunks = Callable[[], Iterable[Scored]]  # called once for each pass


class Measure:
    NAMES = "auc", "logloss", "calibration"

    def __init__(self, chunks: Chunks) -> None:
        self.rows, predicted, loss, keys = 0, 0.0, 0.0, [np.empty(0, np.int64)]
        for chunk in chunks():
            label, score, weight = chunk[:3]
            self.rows += len(label)
            predicted += (score.astype(np.float64) * weight).sum()
            loss += (log_loss(label, score) * weight).sum()
            keys.append(keys_of(chunk.ranking_score[label]))
        self.positives, self._ladder = sum(map(len, keys)), Ladder(np.concatenate(keys))

        weights = np.zeros((self._ladder.size, 2))  # of the negatives and positives on each rung
        for chunk in chunks():
            np.add.at(weights.ravel(), self._cells(chunk), chunk.weight.astype(np.float64))
        self.negative_weight, self.positive_weight = totals = weights.sum(axis=0)
        with np.errstate(invalid="ignore", divide="ignore"):  # an undefined figure is not finite
            # The share of each class that a row of the other is rightly ordered against. These
            # arrays are the largest, so they are worked on in place.
            right = weights.cumsum(axis=0)
            right -= np.multiply(weights, 0.5, out=weights)  # ties are half
            right /= totals
            np.subtract(1, right[:, 1], out=right[:, 1])
            auc = 2 * np.einsum("r,r", weights[:, 1], right[:, 0]) / totals[1]
            self.values = np.array([auc, loss / totals.sum(), predicted / totals[1]])
            right -= auc
            right /= totals[::-1]
            self._of_auc = right.ravel()

    def influence(self, chunk: Scored) -> Floats:
        """[figures, rows]. For AUC these are DeLong's terms."""
        (label, score, weight), (_, loss, calibration) = chunk[:3], self.values
        with np.errstate(invalid="ignore", divide="ignore"):
            of_loss = (log_loss(label, score) - loss) / (
                self.negative_weight + self.positive_weight
            )
            of_calibration = (score - calibration * label) / self.positive_weight
            influence = np.stack([self._of_auc[self._cells(chunk) ^ 1], of_loss, of_calibration])
            return np.asarray(influence * weight)

    def _cells(self, chunk: Scored) -> NDArray[np.int64]:
        return np.asarray(2 * self._ladder.rungs(keys_of(chunk.ranking_score)) + chunk.label)


def group_auc(chunks: Chunks, groups: int) -> tuple[float, Floats]:
    """The mean AUC within the groups that have both classes, and each group's influence on it.

    A group counts by its rows' weight, as in Zhou et al. (KDD 2018). NaN if there is no such group.
    """

    def ranked() -> Iterator[tuple[NDArray[Any], ...]]:
        for chunk in chunks():
            assert chunk.group is not None
            yield chunk.label, chunk.ranking_score, chunk.weight, chunk.group

    keys = [keys_of(score[label], group[label]) for label, score, _, group in ranked()]
    ladder = Ladder(np.concatenate([np.empty(0, np.int64), *keys]))
    on_rung, totals = np.zeros(ladder.size), np.zeros((groups, 2))
    for label, score, weight, group in ranked():
        np.add.at(on_rung, ladder.rungs(keys_of(score[label], group[label])), weight[label])
        np.add.at(totals.ravel(), 2 * group + label, weight.astype(np.float64))
    below, group_ends, pairs = (
        on_rung.cumsum() - on_rung / 2,
        totals[:, 1].cumsum(),
        np.zeros(groups),
    )
    for label, score, weight, group in ranked():
        above = group_ends[group] - below[ladder.rungs(keys_of(score, group))]
        np.add.at(pairs, group, above * weight * ~label)

    possible = totals.prod(axis=1)
    if not possible.any():
        return np.nan, np.zeros(groups)
    shares = totals.sum(axis=1) * (possible > 0)
    aucs, shares = pairs / np.where(possible > 0, possible, 1), shares / shares.sum()
    return (mean := float(shares @ aucs)), shares * (aucs - mean)


def log_loss(label: NDArray[np.bool_], score: NDArray[np.floating[Any]]) -> Floats:
    likelihood = np.abs(score.astype(np.float64) - ~label)
    return np.asarray(-np.log(likelihood.clip(min=_EPSILON**2)))

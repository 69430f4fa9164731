"""Exact AUC, log loss and calibration, computed in chunks. Memory grows only with the positives.

A row's influence is how far it moves a metric. The metrics' standard errors follow from these.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.metrics.ranks import RankBins, keys_of

_EPSILON = float(np.finfo(np.float32).eps)

Floats = NDArray[np.float64]


class Scored(NamedTuple):
    """A chunk of rows, with their labels and scores for one output."""

    label: NDArray[np.bool_]
    score: NDArray[np.floating[Any]]
    weight: NDArray[np.floating[Any]]
    group: NDArray[np.int32] | None = None
    first_slot: NDArray[np.floating[Any]] | None = None  # the first slot's score, if slots matter
    is_counts: bool = False  # whether each weight is a number of impressions

    @property
    def counts(self) -> NDArray[np.floating[Any]] | None:
        return self.weight if self.is_counts else None

    @property
    def ranking_score(self) -> NDArray[np.floating[Any]]:
        """The score that AUC uses. It ignores the logged slot, which is unknown when ranking."""
        return self.score if self.first_slot is None else self.first_slot


Chunks = Callable[[], Iterable[Scored]]  # each call starts a new pass over the rows


class Measure:
    """Two passes over the rows give `values`, which has an entry for each of `NAMES`."""

    NAMES = "auc", "logloss", "calibration"

    def __init__(self, chunks: Chunks) -> None:
        counts, predicted, loss, keys = np.zeros(2), 0.0, 0.0, [np.empty(0, np.int64)]
        for chunk in chunks():
            label, score, weight = chunk[:3]
            counts += np.bincount(label, weight if chunk.is_counts else None, 2)
            predicted += (score.astype(np.float64) * weight).sum()
            loss += (log_loss(label, score) * weight).sum()
            keys.append(keys_of(chunk.ranking_score[label]))
        self.rows, self.positives = round(counts.sum()), round(counts[1])
        self._bins = RankBins(np.concatenate(keys))

        weights = np.zeros((self._bins.size, 2))  # of each bin's negatives and positives
        for chunk in chunks():
            np.add.at(weights.ravel(), self._cells(chunk), chunk.weight.astype(np.float64))
        self.negative_weight, self.positive_weight = totals = weights.sum(axis=0)
        with np.errstate(invalid="ignore", divide="ignore"):  # an undefined metric is not finite
            # For each bin and class, the share of that class that a row of the other class in this
            # bin is ordered correctly against. These arrays are the largest, so it works in place.
            concordant = weights.cumsum(axis=0)
            concordant -= np.multiply(weights, 0.5, out=weights)  # a tie counts as half
            concordant /= totals
            np.subtract(1, concordant[:, 1], out=concordant[:, 1])
            auc = 2 * np.einsum("r,r", weights[:, 1], concordant[:, 0]) / totals[1]
            self.values = np.array([auc, loss / totals.sum(), predicted / totals[1]])
            concordant -= auc
            concordant /= totals[::-1]
            self._auc_influence = concordant.ravel()

    def influence(self, chunk: Scored) -> Floats:
        """Each row's influence on each metric, [metrics, rows]. AUC's are DeLong's components."""
        (label, score, weight), (_, loss, calibration) = chunk[:3], self.values
        with np.errstate(invalid="ignore", divide="ignore"):
            on_loss = (log_loss(label, score) - loss) / (
                self.negative_weight + self.positive_weight
            )
            on_calibration = (score - calibration * label) / self.positive_weight
            influence = np.stack(
                [self._auc_influence[self._cells(chunk) ^ 1], on_loss, on_calibration]
            )
            return np.asarray(influence * weight)

    def _cells(self, chunk: Scored) -> NDArray[np.int64]:
        return np.asarray(2 * self._bins.of(keys_of(chunk.ranking_score)) + chunk.label)


def group_auc(chunks: Chunks, groups: int) -> tuple[float, Floats]:
    """The mean AUC within the groups that have both classes, and each group's influence on it.

    A group is weighted by its rows' total weight, as in Zhou et al. (KDD 2018). The mean is NaN if
    no group has both classes.
    """

    def ranked() -> Iterator[tuple[NDArray[Any], ...]]:
        for chunk in chunks():
            assert chunk.group is not None
            yield chunk.label, chunk.ranking_score, chunk.weight, chunk.group

    keys = [keys_of(score[label], group[label]) for label, score, _, group in ranked()]
    bins = RankBins(np.concatenate([np.empty(0, np.int64), *keys]))
    in_bin, totals = np.zeros(bins.size), np.zeros((groups, 2))
    for label, score, weight, group in ranked():
        np.add.at(in_bin, bins.of(keys_of(score[label], group[label])), weight[label])
        np.add.at(totals.ravel(), 2 * group + label, weight.astype(np.float64))
    below, group_ends, concordant_pairs = (
        in_bin.cumsum() - in_bin / 2,
        totals[:, 1].cumsum(),
        np.zeros(groups),
    )
    for label, score, weight, group in ranked():
        above = group_ends[group] - below[bins.of(keys_of(score, group))]
        np.add.at(concordant_pairs, group, above * weight * ~label)

    all_pairs = totals.prod(axis=1)
    if not all_pairs.any():
        return np.nan, np.zeros(groups)
    shares = totals.sum(axis=1) * (all_pairs > 0)
    aucs, shares = concordant_pairs / np.where(all_pairs > 0, all_pairs, 1), shares / shares.sum()
    return (mean := float(shares @ aucs)), shares * (aucs - mean)


def log_loss(label: NDArray[np.bool_], score: NDArray[np.floating[Any]]) -> Floats:
    likelihood = np.abs(score.astype(np.float64) - ~label)
    return np.asarray(-np.log(likelihood.clip(min=_EPSILON**2)))

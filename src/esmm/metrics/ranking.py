"""NDCG@k and MRR within groups, in two passes. Memory grows with the positives and the groups.

Rows with the same score count as the mean over all their orders, so row order plays no part.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.jit import kernel
from esmm.metrics.measures import Chunks, Floats
from esmm.metrics.ranks import Keys, RankBins, group_of, keys_of

NDCG_CUTOFFS = {"ndcg_at_5": 5, "ndcg_at_10": 10}

Counts = NDArray[np.int64]


class _Ties(NamedTuple):
    """An entry for each score that a group's positives have, by group and then by rising score."""

    group: Counts
    rows: Counts  # with this score
    positives: Counts  # among those rows
    above: Counts  # the group's rows with a higher score


class Ranking:
    """The metrics of the groups that have a positive and at least one other row.

    Each row takes one rank, unless its weight is 0. A group's weight is its positives' mean weight.
    """

    def __init__(self, chunks: Chunks, groups: int) -> None:
        ties, sizes, positive_weights = _count_ties(chunks, groups)
        positives = np.bincount(ties.group, ties.positives, groups).astype(np.int64)
        self._is_ranked = ranked = (positives > 0) & (sizes > 1)
        self._weights = positive_weights[ranked] / positives[ranked]
        self.groups = len(self._weights)

        by_group = {}
        for name, cutoff in NDCG_CUTOFFS.items():
            # The DCG of a list whose first 0, 1, ..., `cutoff` rows are positive.
            ideal = np.append(0, np.cumsum(1 / np.log2(np.arange(cutoff) + 2)))
            start, end = (ideal.take(n, mode="clip") for n in (ties.above, ties.above + ties.rows))
            dcg = np.bincount(ties.group, (end - start) * ties.positives / ties.rows, groups)
            by_group[name] = dcg[ranked] / ideal.take(positives[ranked], mode="clip")
        top = ties.group.searchsorted(np.flatnonzero(ranked), "right") - 1
        by_group["mrr"] = _reciprocal_ranks(ties.rows[top], ties.positives[top], ties.above[top])
        self.estimates = {name: self._mean(values) for name, values in by_group.items()}

    def _mean(self, values: Floats) -> tuple[float, Floats]:
        """The weighted mean, and each group's influence on it. One group gives no interval."""
        mean = float(np.average(values, weights=self._weights)) if self.groups else np.nan
        shares = self._weights / self._weights.sum() if self.groups > 1 else np.nan
        influence = np.zeros(len(self._is_ranked))
        influence[self._is_ranked] = shares * (values - mean)
        return mean, influence


def _count_ties(chunks: Chunks, groups: int) -> tuple[_Ties, Counts, Floats]:
    """Also returns each group's number of rows, and its positives' total weight."""

    def keyed() -> Iterator[tuple[Keys, NDArray[np.bool_], NDArray[np.floating]]]:
        for chunk in chunks():
            counted = chunk.weight > 0
            keys = keys_of(chunk.ranking_score, chunk.group)
            yield keys[counted], chunk.label[counted], chunk.weight[counted]

    positive_keys, positives = np.unique(
        np.concatenate([np.empty(0, np.int64), *(keys[label] for keys, label, _ in keyed())]),
        return_counts=True,
    )
    bins = RankBins(positive_keys)
    in_bin, sizes = np.zeros(bins.size, np.int64), np.zeros(groups, np.int64)
    positive_weights = np.zeros(groups)
    for keys, label, weight in keyed():
        np.add.at(in_bin, bins.of(keys), 1)
        np.add.at(sizes, group_of(keys), 1)
        np.add.at(positive_weights, group_of(keys[label]), weight[label].astype(np.float64))
    group, tie_bins = group_of(positive_keys), bins.of(positive_keys)
    above = sizes.cumsum()[group] - in_bin.cumsum()[tie_bins]
    return _Ties(group, in_bin[tie_bins], positives, above), sizes, positive_weights


@kernel
def _reciprocal_ranks(rows: Counts, positives: Counts, above: Counts) -> Floats:
    """The expected reciprocal rank of each tie's first positive, if the tie is shuffled."""
    expected = np.zeros(len(rows))
    for tie in range(len(rows)):
        none_yet = 1.0  # the chance that the tie's earlier places hold only negatives
        for place in range(rows[tie] - positives[tie] + 1):
            first_here = none_yet * positives[tie] / (rows[tie] - place)
            expected[tie] += first_here / (above[tie] + place + 1)
            none_yet -= first_here
    return expected

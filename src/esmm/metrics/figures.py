"""AUC, log loss and calibration of one task: exact, in memory that follows the positives alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_EPSILON = float(np.finfo(np.float32).eps)


class Scored(NamedTuple):
    label: NDArray[np.bool_]
    score: NDArray[np.floating[Any]]
    weight: NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Figures:
    """An undefined figure is None, and `undefined` says why."""

    rows: int
    positives: int
    auc: float | None
    logloss: float | None
    calibration: float | None  # predicted over observed positives
    undefined: str | None


def figures(chunks: Callable[[], Iterable[Scored]], rows_are: str, positives_are: str) -> Figures:
    """`chunks` is called twice. The words go into the reason for an undefined AUC."""
    rows, total, predicted, loss = 0, 0.0, 0.0, 0.0
    scores, weights = [np.empty(0, np.float32)], [np.empty(0, np.float32)]
    for label, score, weight in chunks():
        likelihood = np.where(label, score, 1 - score.astype(np.float64))
        rows += len(label)
        total += float(weight.sum(dtype=np.float64))
        predicted += float((score.astype(np.float64) * weight).sum())
        loss -= float((np.log(likelihood.clip(min=_EPSILON**2)) * weight).sum())
        scores.append(score[label])
        weights.append(weight[label])

    positives = np.concatenate(scores)
    order = positives.argsort()
    weight_below = np.append(0, np.concatenate(weights)[order].cumsum(dtype=np.float64))
    observed = float(weight_below[-1])
    negatives, ordered_pairs = _pairs(chunks(), positives[order], weight_below)

    undefined = None
    if not total:
        undefined = f"there are no {rows_are}"
    elif not observed:
        undefined = f"there are no {positives_are}"
    elif not negatives:
        undefined = f"all {rows_are} are {positives_are}"
    return Figures(
        rows=rows,
        positives=len(positives),
        auc=None if undefined else ordered_pairs / (observed * negatives),
        logloss=loss / total if total else None,
        calibration=predicted / observed if observed else None,
        undefined=undefined,
    )


def _pairs(
    chunks: Iterable[Scored], positives: NDArray[Any], weight_below: NDArray[np.float64]
) -> tuple[float, float]:
    """The weight of the negatives, and of the pairs whose positive scores higher. Ties are half."""
    negatives, pairs = 0.0, 0.0
    for label, score, weight in chunks:
        order = score[~label].argsort()  # sorted queries keep the search in the cache
        score, weight = score[~label][order], weight[~label][order]
        first, end = positives.searchsorted(score, "left"), positives.searchsorted(score, "right")
        above = weight_below[-1] - (weight_below[first] + weight_below[end]) / 2
        negatives += float(weight.sum(dtype=np.float64))
        pairs += float((above * weight).sum())
    return negatives, pairs

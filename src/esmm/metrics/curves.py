"""ROC, calibration and lift curves, from a histogram of the scores."""

import numpy as np
from numpy.typing import NDArray

from esmm.metrics.measures import Chunks

BINS, SAMPLED = 200, 4096  # the bins' edges come from this many scores of each chunk

Floats = NDArray[np.float64]


class Curves:
    """Running sums of weight, positives and predicted positives, from the highest score down."""

    def __init__(self, chunks: Chunks, size: int = BINS) -> None:
        sample = np.sort(
            np.concatenate([c.score[:: len(c.score) // SAMPLED + 1] for c in chunks()])
        )
        edges, sums = np.unique(sample[:: len(sample) // size + 1]), np.zeros((3, size + 2))
        for label, score, weight, *_ in chunks():
            bins = len(edges) - edges.searchsorted(score, "right") + 1
            for total, values in zip(sums, (weight, weight * label, weight * score), strict=True):
                total += np.bincount(bins, values, size + 2)
        self.weight, self.positives, self.predicted = sums.cumsum(axis=1)

    def roc(self) -> tuple[Floats, Floats]:
        """The false and true positive rates. There must be rows of both classes."""
        negatives = self.weight - self.positives
        return negatives / negatives[-1], self.positives / self.positives[-1]

    def deciles(self) -> tuple[Floats, Floats]:
        """The predicted and the observed rate in each tenth of the weight, highest scores first."""
        cuts = np.linspace(0, self.weight[-1], 11)
        predicted, observed = (
            np.diff(np.interp(cuts, self.weight, sums)) / cuts[1]
            for sums in (self.predicted, self.positives)
        )
        return predicted, observed

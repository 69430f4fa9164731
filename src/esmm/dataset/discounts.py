"""How much a row of counts can teach.

Its impressions share whatever sets the row apart and no column records, so a million of them say
little more about other rows than ten thousand do. Fitting therefore multiplies a row's counts by
the inverse of its design effect (Williams, 1982). Metrics and mean rates use the counts as given.
"""

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import chunks
from esmm.features.store import written
from esmm.goals import trials_of
from esmm.impressions.funnel import Funnel, Labels
from esmm.runtime.files import Scratch

ROW_STD = 0.15  # of a row's own effect, in logits
LEAST_RATIO = 0.05  # to the overall rate, so that a huge row without positives is discounted too


def discounts_of(labels: Labels, funnel: Funnel, scratch: Scratch) -> NDArray[np.float32] | None:
    """Return the factors, [rows, goals], or None unless the rows hold counts."""
    if not labels.has_counts:
        return None
    overall = np.array([funnel.rate(goal) for goal in range(len(funnel.goals))]).clip(1e-9, 0.999)

    def of_rows(rows: slice) -> NDArray[np.float32]:
        trials = labels.take(rows).outcome_weights[:, trials_of(funnel.goals)]
        own = (labels.counts[rows] + 1) / (trials + 1 / overall)
        own = own.clip(overall * LEAST_RATIO, 1 - (1 - overall) * LEAST_RATIO)
        # The row's own rate alone would favour rows whose rates are low.
        variances = np.sqrt(own * (1 - own) * overall * (1 - overall))
        return np.asarray(1 / (1 + ROW_STD**2 * (trials - 1).clip(0) * variances), np.float32)

    return written(map(of_rows, chunks(len(labels.weight))), scratch)

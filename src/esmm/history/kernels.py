"""The kernels that turn a key's entries into its features."""

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.times import Seconds
from esmm.history.counts import TIMESCALES, Entries
from esmm.jit import kernel

SHORTEST_GAP = 60  # seconds; shorter times since an event all look alike
PRIOR_POSITIVES = 1.0  # smooths a value's odds ratio towards 1
BASELINE_POSITIVES = 10  # smooths the overall ratio of one age of events towards that of all ages


@kernel
def baselines(
    overall: Entries, scales: NDArray[np.int64], trials: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Return [rows, scales + 1, goals]: observed over expected positives, among all events by age.

    The difference between the sums of two neighbouring timescales holds the events of about that
    age. Measured against these ratios, a value's own rate doesn't move with the overall level, and
    recent clicks are expected to have converted only as often as other recent clicks have. The last
    entry is not a ratio, but each goal's overall odds against.
    """
    goals = len(trials)
    result, sums = np.empty((len(overall), len(scales) + 1, goals)), 2 * goals + 1
    for row in range(len(overall)):
        for goal, trial in enumerate(trials):
            longest = scales[-1] * sums
            positives = overall[row, longest + goal + 1] + 1
            ratio = positives / (overall[row, longest + goals + goal + 1] + 1)
            result[row, -1, goal] = max((overall[row, longest + trial] + 2) / positives - 1, 0.05)
            younger_positives = younger_expected = 0.0
            for index, scale in enumerate(scales):
                positives = overall[row, scale * sums + goal + 1]
                expected = overall[row, scale * sums + goals + goal + 1]
                result[row, index, goal] = (positives - younger_positives + BASELINE_POSITIVES) / (
                    expected - younger_expected + BASELINE_POSITIVES / ratio
                )
                younger_positives, younger_expected = positives, expected
    return result


@kernel
def write_features(
    entries: Entries,
    scales: NDArray[np.int64],
    trials: NDArray[np.int64],
    now: Seconds,
    ratios: NDArray[np.float64],
    horizon: float,
    features: NDArray[np.float32],
    start: int,
) -> None:
    """Fill the columns of `features` from `start` on. The caller takes their logarithms.

    For each timescale, they are the impressions and each goal's observed over expected odds. Then
    come the times since each outcome's last event and since the first event, which are capped at
    `horizon` so that they don't keep growing after training. `now` and `ratios`, which come from
    `baselines`, are for each row or for all rows.
    """
    goals = len(trials)
    outcomes, sums = goals + 1, 2 * goals + 1
    last, expected, younger = len(scales) * sums, np.empty(goals), np.empty(goals)
    for row in range(len(entries)):
        shared, column = row if len(now) > 1 else 0, start
        gap = now[shared] - entries[row, last]
        for goal in range(goals):
            expected[goal] = younger[goal] = 0
        for index, scale in enumerate(scales):
            decay, first = np.exp(-gap / TIMESCALES[scale]), index * sums
            features[row, column] = 1 + decay * entries[row, first]
            for goal, trial in enumerate(trials):
                in_context = decay * entries[row, first + outcomes + goal]
                expected[goal] += (in_context - younger[goal]) * ratios[shared, index, goal]
                younger[goal] = in_context
                positives = decay * entries[row, first + goal + 1]
                all_trials = decay * entries[row, first + trial]
                prior_negatives = PRIOR_POSITIVES * ratios[shared, -1, goal]
                negatives = max(all_trials - positives, 0.0) + prior_negatives
                expected_negatives = max(all_trials - expected[goal], 0.0) + prior_negatives
                features[row, column + goal + 1] = (
                    (positives + PRIOR_POSITIVES)
                    * expected_negatives
                    / ((expected[goal] + PRIOR_POSITIVES) * negatives)
                )
            column += outcomes
        for outcome in range(outcomes):
            gap = now[shared] - entries[row, last + outcome]
            gap = min(gap, horizon) if gap < np.inf else 2 * horizon
            features[row, column + outcome] = SHORTEST_GAP + gap
        gap = now[shared] - entries[row, last + outcomes]
        features[row, column + outcomes] = SHORTEST_GAP + min(max(gap, 0.0), horizon)

"""The kernels that turn entries into features. `sums` is how many each timescale has."""

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.times import Seconds
from esmm.history.counts import TIMESCALES, Entries
from esmm.jit import kernel

SHORTEST_GAP = 60  # seconds; shorter times since an event all look alike
PRIOR_POSITIVES = 1.0  # smooths a value's odds ratio towards 1
BASELINE_POSITIVES = 10  # smooths the overall ratio of one age of events towards that of all ages
HOURLY, DAILY = 0, 1  # among the timescales
# A stream is unlike training's beyond these multiples of its lowest and highest daily volume, or
# this factor in its click rate. Fewer events than `LEAST_EVENTS` show neither.
LEAST_VOLUME, MOST_VOLUME, CLICK_RATE_FACTOR, LEAST_EVENTS = 0.5, 5, 4, 50
# An id's statistics from training count for half once it has had 1/4 as many impressions since.
OUTDATING = 4
LEAST_NEW = 1e-6  # less is a rounding error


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


@kernel
def standardise(features: NDArray[np.float32], scaling: NDArray[np.float32]) -> None:
    """`scaling` is [4, features]: the lowest and highest values, the means and the factors."""
    low, high, mean, factor = scaling[0], scaling[1], scaling[2], scaling[3]
    for row in features:
        for column in range(len(row)):
            clipped = min(max(row[column], low[column]), high[column])
            row[column] = (clipped - mean[column]) * factor[column]


@kernel
def outdated_shares(live: Entries, trained: Entries, sums: int) -> NDArray[np.float32]:
    """From one column's entries, how far each id's statistics from training are out of date."""
    shares, last = np.zeros(len(live), np.float32), len(TIMESCALES) * sums
    for row in range(len(live)):
        count, old = live[row, last - sums], trained[row, last - sums]
        if count > 0:
            old *= np.exp((trained[row, last] - live[row, last]) / TIMESCALES[-1])
        new = OUTDATING * (count - old)
        if new > LEAST_NEW:
            shares[row] = new / (new + old + 1)
    return shares


@kernel
def daily_volumes(overall: Entries, sums: int, start: float) -> NDArray[np.float64]:
    """The impressions in a day, lately. Early in the log, it allows for the shorter time."""
    volumes = np.empty(len(overall))
    for row in range(len(overall)):
        elapsed = max(overall[row, len(TIMESCALES) * sums] - start, TIMESCALES[HOURLY])
        volumes[row] = overall[row, DAILY * sums] / -np.expm1(-elapsed / TIMESCALES[DAILY])
    return volumes


@kernel
def unlike_training(
    overall: Entries, sums: int, start: float, lowest: float, highest: float, ctr: float
) -> NDArray[np.bool_]:
    """Whether the recent events' volume or click rate is far from the training log's."""
    is_unlike = np.empty(len(overall), np.bool_)
    for row, volume in enumerate(daily_volumes(overall, sums, start)):
        is_low = volume < LEAST_VOLUME * lowest and lowest > 2 * LEAST_EVENTS
        is_unlike[row] = is_low or volume > MOST_VOLUME * max(highest, LEAST_EVENTS)
        for scale in HOURLY, DAILY:
            expected, clicks = ctr * overall[row, scale * sums], overall[row, scale * sums + 1]
            fewer, more = min(expected, clicks), max(expected, clicks)
            is_unlike[row] |= more > CLICK_RATE_FACTOR * fewer and more - fewer > LEAST_EVENTS
    return is_unlike

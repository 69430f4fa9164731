"""A local-level model of one goal's log odds, which may drift and now and then jump.

It is filtered as in Bayesian online change-point detection (Adams and MacKay, 2007), with a Kalman
filter for each of a few hypotheses about the time of the last jump.
"""

import numpy as np
from numpy.typing import NDArray

from esmm.jit import inlined, kernel

JUMPS_A_DAY, JUMP_STD, HYPOTHESES = 0.003, 0.5, 12
LASTING_DAYS = 2  # a jump is lasting once it has outlasted one odd day
LONGEST_GAP = 30  # days
MEAN, VARIANCE, WEIGHT, JUMPED = range(4)  # of a hypothesis; the last is the day of its jump

Floats = NDArray[np.float64]


@kernel
def filter_level(
    days: Floats,
    sums: Floats,
    slope: float,
    first_std: float,
    bias: float,
    drift: float,
    noise: float,
    slant: float,
) -> tuple[Floats, float]:
    """Filter the periods' trials, expected positives and positives, `sums`.

    Returns [3, periods] and the log-likelihood. The three are each period's mean level, its mean
    given no recent jump, and its variance.
    """
    hypotheses, result, log_likelihood = np.zeros((HYPOTHESES, 4)), np.zeros((3, len(days))), 0.0
    hypotheses[0, VARIANCE], hypotheses[0, WEIGHT], hypotheses[0, JUMPED] = first_std**2, 1, -np.inf
    for period, day in enumerate(days):
        if period:
            _move(hypotheses, days[period - 1], day, drift, slant, result[0, period - 1])
        trials, expected, positives = sums[period, 0], sums[period, 1], sums[period, 2]
        if trials > 0 and expected > 0:
            rate, positives = min(expected / trials, 0.999), min(positives, trials)
            log_odds = np.log(rate / (1 - rate)) + bias
            log_likelihood += _update(hypotheses, trials, positives, log_odds, slope, noise)
        total = mean = square = lasting_total = lasting_mean = 0.0
        for each in hypotheses:
            total, mean = total + each[WEIGHT], mean + each[WEIGHT] * each[MEAN]
            square += each[WEIGHT] * (each[VARIANCE] + each[MEAN] ** 2)
            if day - each[JUMPED] >= LASTING_DAYS:
                lasting_total += each[WEIGHT]
                lasting_mean += each[WEIGHT] * each[MEAN]
        result[0, period], result[1, period] = mean / total, lasting_mean / lasting_total
        result[2, period] = max(square / total - (mean / total) ** 2, 1e-12)
    return result, log_likelihood


@inlined
def _move(
    hypotheses: Floats, before: float, day: float, drift: float, slant: float, level: float
) -> None:
    """Let time pass. A jump replaces the least likely hypothesis, but not the best lasting one."""
    gap, weights = min(day - before, LONGEST_GAP), hypotheses[:, WEIGHT]
    chance, lasting, dropped = 1 - np.exp(-JUMPS_A_DAY * gap), -1, -1
    for index in range(HYPOTHESES):
        is_lasting = day - hypotheses[index, JUMPED] >= LASTING_DAYS
        if is_lasting and (lasting < 0 or weights[index] > weights[lasting]):
            lasting = index
    for index in range(HYPOTHESES):
        if index != lasting and (dropped < 0 or weights[index] < weights[dropped]):
            dropped = index
    for each in hypotheses:
        each[WEIGHT] *= 1 - chance
        each[MEAN] += slant * gap
        each[VARIANCE] += drift**2 * gap
    jump = hypotheses[dropped]
    jump[MEAN], jump[VARIANCE], jump[WEIGHT], jump[JUMPED] = level, JUMP_STD**2, chance, before


@inlined
def _update(
    hypotheses: Floats, trials: float, positives: float, log_odds: float, slope: float, noise: float
) -> float:
    """Take in one period, and return its log-likelihood."""
    scores, best, total = np.full(HYPOTHESES, -np.inf), -np.inf, 0.0
    for index in range(HYPOTHESES):
        each = hypotheses[index]
        if not each[WEIGHT]:
            continue
        # Laplace's approximation of the period's own shift, which is the level plus noise.
        prior, shift, information = each[VARIANCE] + noise**2, each[MEAN], 0.0
        for _ in range(20):
            rate = 1 / (1 + np.exp(-log_odds - slope * shift))
            information = slope**2 * trials * rate * (1 - rate)
            gradient = slope * (positives - trials * rate) - (shift - each[MEAN]) / prior
            step = min(1.0, max(-1.0, gradient / (information + 1 / prior)))
            shift += step
            if abs(step) < 1e-4:
                break
        logit, change, gain = log_odds + slope * shift, shift - each[MEAN], each[VARIANCE] / prior
        fit = positives * logit - trials * np.log1p(np.exp(logit))
        cost = (change**2 / prior + np.log1p(prior * information)) / 2
        scores[index] = np.log(each[WEIGHT]) + fit - cost
        best = max(best, scores[index])
        each[MEAN] += gain * change
        each[VARIANCE] -= gain**2 * (prior - 1 / (information + 1 / prior))
    for index in range(HYPOTHESES):
        if hypotheses[index, WEIGHT]:  # the floor keeps a lasting one alive through an extreme day
            hypotheses[index, WEIGHT] = max(np.exp(scores[index] - best), 1e-200)
            total += hypotheses[index, WEIGHT]
    for each in hypotheses:
        each[WEIGHT] /= total
    return float(best + np.log(total))

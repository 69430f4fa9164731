"""Records how each column behaved in training, beyond its vocabulary and quantiles."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from esmm.data.parsing.times import DAY
from esmm.features.encoded import Encoded
from esmm.features.encoder import UNKNOWN, Encoder

PROFILED_ROWS = 20_000
VARIETY_ROWS = 100
PERIODS = 20
LEAST_AGREEMENT = 0.5  # among the rows of one period, day or hour; 0 is chance and 1 is all alike
LEAST_TREND = 0.65  # the correlation of the periods' means with their order
LEAST_TURNOVER = 0.15


class Profile(BaseModel):
    """One field's or numeric input's behaviour. The defaults say that nothing is known of it."""

    variety: float = 0  # how many distinct values `VARIETY_ROWS` random rows of one period have
    top_code: int = UNKNOWN  # of the most frequent id
    top_share: float = 1
    follows_time: bool = False  # whether the rows of one day or hour are much alike in it
    has_turnover: bool = False  # whether its ids come and go
    trend: int | None = None  # 1 for a number that rises with time, -1 for one that falls, or 0
    is_measured: bool = True  # False if the variety was guessed from the vocabulary's size


def profiles(encoder: Encoder, encoded: Encoded, time: NDArray[np.float64]) -> list[Profile]:
    """Profile each field and scale. In a log without times, the row order stands in for them."""
    rng = np.random.default_rng(0)
    rows = np.sort(rng.choice(encoded.rows, min(encoded.rows, PROFILED_ROWS), replace=False))
    shuffled = rng.permutation(len(rows))
    codes, scores, times = (
        array[rows][shuffled] for array in (encoded.codes, encoded.numbers, time)
    )
    has_times = np.isfinite(times).mean() > 0.5
    order = np.argsort(times if has_times else shuffled, kind="stable").argsort()
    period = order * PERIODS // len(rows)
    groupings = [period, times // DAY, times // 3600 % 24] if has_times else [period]
    pairs = [_pairs_within(groups) for groups in groupings]

    id_profiles = [_id_profile(column, period, pairs) for column in codes.T]
    # A list mostly holds the ids of another column, such as a history of items.
    list_profile = Profile(has_turnover=any(profile.has_turnover for profile in id_profiles))
    list_profiles = [list_profile] * (len(encoder.fields) - len(id_profiles))
    return [
        *id_profiles,
        *list_profiles,
        *(_number_profile(column, period, pairs) for column in scores.T),
    ]


def _pairs_within(groups: NDArray[Any]) -> NDArray[np.int64]:
    """Return pairs of rows that are in the same group, [2, pairs]."""
    order = np.argsort(groups, kind="stable")
    pairs = np.array([order[:-1], order[1:]])
    return pairs.compress(groups[pairs[0]] == groups[pairs[1]], axis=1)


def _id_profile(
    codes: NDArray[np.int32], period: NDArray[np.int64], pairs: list[NDArray[np.int64]]
) -> Profile:
    distinct, counts = np.unique(codes, return_counts=True)
    shares = counts / len(codes)
    differ = 1 - (shares**2).sum()
    known = codes != UNKNOWN

    def share_not_new(period: NDArray[np.int64]) -> float:
        late = codes[known & (period >= PERIODS * 3 // 4)]
        return int(np.isin(late, codes[period < PERIODS // 4]).sum()) / max(len(late), 1)

    # The baseline is periods that are drawn at random, in which only rare ids are new.
    has_turnover = share_not_new(period) < (1 - LEAST_TURNOVER) * share_not_new(np.sort(period))
    concurrent = codes[period == period.max()] if has_turnover else codes
    return Profile(
        variety=_variety(concurrent),
        top_code=int(distinct[counts.argmax()]),
        top_share=shares.max(),
        follows_time=_agree([codes[one] != codes[other] for one, other in pairs], differ),
        has_turnover=has_turnover,
    )


def _number_profile(
    scores: NDArray[np.float32], period: NDArray[np.int64], pairs: list[NDArray[np.int64]]
) -> Profile:
    filled = scores[~np.isnan(scores)]
    if not len(filled):
        return Profile()
    centred = np.nan_to_num(scores - filled.mean())
    means = np.bincount(period, centred, PERIODS)
    trend = np.corrcoef(means, np.arange(PERIODS))[0, 1] if means.std() else 0
    distances = [(centred[one] - centred[other]) ** 2 for one, other in pairs]
    return Profile(
        variety=_variety(filled),
        follows_time=_agree(distances, 2 * centred.var()),
        trend=int(np.sign(trend)) if abs(trend) > LEAST_TREND else 0,
    )


def _variety(values: NDArray[Any]) -> float:
    shares = np.unique(values, return_counts=True)[1] / len(values)
    return round(float((1 - (1 - shares) ** VARIETY_ROWS).sum()), 1)


def _agree(distances: list[NDArray[Any]], by_chance: Any) -> bool:
    """Whether, in some grouping, two rows of a group are much closer than any two rows are."""
    return any(len(d) and d.mean() < (1 - LEAST_AGREEMENT) * by_chance for d in distances)

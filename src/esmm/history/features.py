"""The history features: which keys a model counts, and how their counts become network inputs."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, model_validator

from esmm.data.parsing.times import Seconds
from esmm.history.counts import ALL_SCALES, PAIR_SCALES, TIMESCALES, Entries
from esmm.history.events import count_columns
from esmm.history.kernels import (
    SHORTEST_GAP,
    baselines,
    daily_volumes,
    outdated_shares,
    standardise,
    unlike_training,
    write_features,
)
from esmm.history.stream import Key
from esmm.runtime.threads import for_each

# The first features: the time since the newest visible event, a flag for a row with no history, and
# how far the statistics of the row's `hidden_fields` are out of date. That is 0 or 1 in training.
AGE, WITHOUT_HISTORY, OUTDATED, FIRST_OF_KEYS = range(4)
LATEST_TIME = 1e12  # in seconds; any later time is taken as this one
HORIZON = (
    1 / 8
)  # of the span; longer times since an event look alike, as they do all through training

Floats = NDArray[np.float32]


class HistoryFeatures(BaseModel):
    columns: list[str]  # the id columns that the keys are made of
    keys: list[Key]
    trials: list[int]  # for each goal, the outcome that is a trial of it
    start: float  # of the first training log
    span: float  # of the first training log, in seconds
    ctr: float
    is_down_sampled: bool  # whether the first training log was
    daily_trials: list[float]  # of each goal, on an average day of the first training log
    # The indices of high-cardinality id fields. Their target statistics and embeddings date from
    # training, so a row whose ids have had events since is also scored with those hidden.
    hidden_fields: list[int] = []
    outdating_keys: list[int] = []  # the keys that are such a field
    # What each feature adds to each goal's logit, [features, 2 * goals]: with those fields shown,
    # and then with them hidden.
    coefficients: list[list[float]] = []
    # What calibration adds to each goal's logit, [3, goals], in each view of a row: with its ids
    # shown, with no history, and with its ids hidden.
    biases: list[list[float]] = []
    volumes: tuple[float, float] = (0.0, 0.0)  # the range of the impressions in a day, in training
    # For each feature: its lowest and highest value, its mean, and what it is then multiplied by.
    scaling: list[tuple[float, float, float, float]] = []

    @model_validator(mode="after")
    def _check_indices(self) -> "HistoryFeatures":
        """The kernels do no bounds checks, and a model file may be crafted."""
        fits = all(key and 0 <= min(key) <= max(key) < len(self.columns) for key in self.keys)
        fits &= all(0 <= trial <= goal for goal, trial in enumerate(self.trials))
        fits &= np.shape(self.coefficients) in ((0,), (self.width, 2 * len(self.trials)))
        fits &= all(0 <= k < len(self.keys) and len(self.keys[k]) == 1 for k in self.outdating_keys)
        fits &= np.shape(self.biases) in ((0,), (3, len(self.trials)))
        if not fits or len(self.scaling) not in (0, self.width):
            raise ValueError("the history's keys don't fit its columns")
        return self

    def replaced(self, **changes: object) -> "HistoryFeatures":
        """A copy with other fields, and without the values that were cached from the old ones."""
        return self.model_validate(self.model_dump() | changes)

    @property
    def outcomes(self) -> int:
        return len(self.trials) + 1

    @cached_property
    def blocks(self) -> list[slice]:
        """Where each key's features lie."""
        widths = [(len(scales_of(key)) + 1) * self.outcomes + 1 for key in self.keys]
        ends = np.cumsum([FIRST_OF_KEYS, *widths]).tolist()
        return [slice(end - width, end) for end, width in zip(ends[1:], widths, strict=True)]

    @cached_property
    def width(self) -> int:
        return self.blocks[-1].stop if self.keys else FIRST_OF_KEYS

    @property
    def names(self) -> list[str]:
        return [" x ".join(self.columns[column] for column in key) for key in self.keys]

    def survives_sampling(self) -> NDArray[np.bool_]:
        """The age and the rates. In a down-sampled log, counts and times would give clicks away."""
        is_rate: NDArray[np.bool_] = np.arange(self.width) < FIRST_OF_KEYS
        for block in self.blocks:
            of_timescales = is_rate[block][: -self.outcomes - 1].reshape(-1, self.outcomes)
            of_timescales[:, 1:] = True
        return is_rate

    def newest(self, overall: Entries) -> Seconds:
        """The time of the newest impression among the counted events."""
        return np.ascontiguousarray(overall[:, len(TIMESCALES) * self._sums])

    def unscaled(self, entries: Sequence[Entries], times: Seconds) -> Floats:
        """Make the rows' features from each table's entries, as of the newest event in them.

        The overall entry, `entries[0]`, may be one for all rows.
        """
        overall, *of_keys = entries
        features, now = np.ones((len(times), self.width), np.float32), self.newest(overall)
        trials = np.array(self.trials)
        ratios = [baselines(overall, scales, trials) for scales in (ALL_SCALES, PAIR_SCALES)]

        def write(index: int) -> None:
            key, start = self.keys[index], self.blocks[index].start
            write_features(
                of_keys[index], scales_of(key), trials, now, ratios[len(key) > 1],
                self.span * HORIZON, features, start,
            )  # fmt: skip

        for_each(write, range(len(self.keys)), len(times))
        features[:, AGE] = np.fmax(times - now, 0) + SHORTEST_GAP
        np.log(features, out=features)
        features[:, WITHOUT_HISTORY] = np.isinf(now)  # and OUTDATED is log(1)
        return features

    def of_entries(self, index: int, entries: Entries, overall: Entries) -> Floats:
        """One key's scaled features for each of its entries."""
        block = self.blocks[index]
        scaling = [*self.scaling[:FIRST_OF_KEYS], *self.scaling[block]]
        alone = self.replaced(
            keys=[self.keys[index]], scaling=scaling, outdating_keys=[], coefficients=[]
        )
        features = alone.unscaled([overall, entries], np.zeros(len(entries)))
        return np.asarray(alone.scaled(features)[:, FIRST_OF_KEYS:])

    def scaled(self, features: Floats) -> Floats:
        """Standardise, in place. A row without history gets the mean of every other feature."""
        without = np.flatnonzero(features[:, WITHOUT_HISTORY])
        standardise(features, self._scaling)
        features[without] = self.without_history
        return features

    @cached_property
    def without_history(self) -> Floats:
        return np.eye(1, self.width, WITHOUT_HISTORY, dtype=np.float32).ravel()

    def outdated(self, live: Entries, trained: Entries) -> Floats:
        return outdated_shares(live, trained, self._sums)

    def bias_of(self, features: Floats) -> Floats:
        """Each row's bias, [rows, goals], from its scaled features."""
        view = features[:, WITHOUT_HISTORY].astype(np.intp) + 2 * (features[:, OUTDATED] > 0)
        return self.bias_table[view]

    @cached_property
    def bias_table(self) -> Floats:
        return np.array(self.biases or np.zeros((3, len(self.trials))), np.float32)

    def volume(self, overall: Entries) -> NDArray[np.float64]:
        return daily_volumes(overall, self._sums, self.start)

    def is_unlike_training(self, overall: Entries) -> NDArray[np.bool_]:
        return unlike_training(overall, self._sums, self.start, *self.volumes, self.ctr)

    @property
    def _sums(self) -> int:
        return count_columns(self.outcomes)

    @cached_property
    def _scaling(self) -> Floats:
        return np.ascontiguousarray(np.array(self.scaling, np.float32).T)


def scales_of(key: Key) -> NDArray[np.int64]:
    return PAIR_SCALES if len(key) > 1 else ALL_SCALES

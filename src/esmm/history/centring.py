"""Keeps the history features from moving the mean rates, which the level alone follows.

The level is measured against the additive model. If items age or users change, it takes that up,
and the history features would then count it a second time. So a sample of the events is also scored
from the history, each as of its own time. The mean of the latest is shifted onto the additive
model's. No label enters this, so a small sample is enough.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.data.parsing.times import Seconds
from esmm.features.encoded import Rows
from esmm.features.hashes import Hashes
from esmm.history.counts import Entries
from esmm.history.features import OUTDATED, HistoryFeatures
from esmm.history.level import Floats

SAMPLED_A_DAY, LATEST = 1000, 2000  # trials of each goal
PRIOR_TRIALS = 100  # the shift is shrunk while there are few
NEWTON_STEPS = 4

Reader = Callable[[Hashes, Seconds], list[Entries]]  # as `Stream.read`


class Sample(NamedTuple):
    """Events in the order of their times and hashes. The last four arrays are [events, goals]."""

    times: Seconds
    hashes: Hashes
    ids: Hashes
    weights: Floats  # 0 where an event is no sampled trial of the goal
    expected: Floats  # the additive model's logits
    in_context: Floats  # the same with the ids hidden
    terms: Floats  # what the history adds to those; NaN until it is known

    def take(self, rows: Rows | slice) -> "Sample":
        return Sample._make(array[rows] for array in self)


class Centring:
    def __init__(self, spec: HistoryFeatures, sample: Sample | None = None) -> None:
        self.spec = spec
        ids, of_goals = np.empty((0, len(spec.columns)), np.uint64), np.empty((0, len(spec.trials)))
        self.sample = sample or Sample(np.empty(0), np.empty(0, np.uint64), ids, *[of_goals] * 4)

    def copy(self) -> "Centring":
        return Centring(self.spec, self.sample._replace(terms=self.sample.terms.copy()))

    def add(
        self,
        times: Seconds,
        hashes: Hashes,
        ids: Hashes,
        trials: NDArray[np.float32],
        rates: tuple[NDArray[np.float32], NDArray[np.float32]],
        settled_until: float,
    ) -> None:
        """Sample some rows by their hashes. `rates` are those with the ids shown and hidden."""
        shares = SAMPLED_A_DAY / np.maximum(self.spec.daily_trials, 1e-9)
        weights = trials * (hashes[:, None] / 2.0**64 < shares)
        if not len(rows := np.flatnonzero(weights.any(axis=1) & (times > settled_until))):
            return
        logits = (np.log(each[rows] / (1 - each[rows].astype(float) + 1e-9)) for each in rates)
        added = times[rows], hashes[rows], ids[rows], weights[rows], *logits, weights[rows] * np.nan
        pairs: Iterable[Any] = zip(self.sample, added, strict=True)
        joined = Sample._make(map(np.concatenate, pairs))
        self.sample = joined.take(np.lexsort((joined.hashes, joined.times)))

    def forget_terms(self, since: float, settled_until: float) -> None:
        """Events have come that are visible from `since` on."""
        times = self.sample.times
        self.sample.terms[
            max(times.searchsorted(since), times.searchsorted(settled_until, "right")) :
        ] = np.nan

    def unscored(self, until: float) -> Rows:
        count = self.sample.times.searchsorted(until, "right")
        return np.flatnonzero(np.isnan(self.sample.terms[:count, 0]))

    def score(self, rows: Rows, entries: list[Entries]) -> None:
        features = self.spec.scaled(self.spec.unscaled(entries, self.sample.times[rows]))
        features[:, OUTDATED] = 1
        self.sample.terms[rows] = (
            features @ np.array(self.spec.coefficients)[:, len(self.spec.trials) :]
        )

    def score_until(self, until: float, read: Reader) -> None:
        if len(rows := self.unscored(until)):
            self.score(rows, read(self.sample.ids[rows], self.sample.times[rows]))

    def forget_old(self, settled_until: float) -> None:
        """Keep the settled events only as far as a later row may use them."""
        settled = self.sample.times.searchsorted(settled_until, "right")
        later_trials = (self.sample.weights[:settled][::-1] > 0).cumsum(axis=0)[::-1]
        is_kept = np.ones(len(self.sample.times), bool)
        is_kept[:settled] = (later_trials <= 2 * LATEST).any(
            axis=1, where=self.sample.weights[:settled] > 0
        )
        self.sample = self.sample.take(np.flatnonzero(is_kept))

    def shifts(self, until: float, levels: Floats) -> Floats:
        """What to add to each goal's logit with the ids hidden, from the events up to `until`."""
        sample, shifts = self.sample, np.zeros(len(levels))
        count = sample.times.searchsorted(until, "right")
        for goal, level in enumerate(levels):
            if not len(rows := np.flatnonzero(sample.weights[:count, goal])[-LATEST:]):
                continue
            weights = sample.weights[rows, goal]
            wanted = weights @ (1 / (1 + np.exp(-sample.expected[rows, goal] - level)))
            logits = sample.in_context[rows, goal] + sample.terms[rows, goal] + level
            for _ in range(NEWTON_STEPS):
                rates = 1 / (1 + np.exp(-logits - shifts[goal]))
                slope = weights @ (rates * (1 - rates)) + 1e-30
                shifts[goal] += np.clip((wanted - weights @ rates) / slope, -0.5, 0.5)
            shifts[goal] *= len(rows) / (len(rows) + PRIOR_TRIALS)
        return shifts

"""What an update's log adds to a model: new rows, and later conversions of old ones."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset, Part, rebuilt
from esmm.dataset.delays import LEAST
from esmm.features.encoded import Rows, chunks
from esmm.features.requests import ALONE
from esmm.features.store import written
from esmm.goals import trials_of
from esmm.history.rows import as_flags
from esmm.model.model import Model
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.training.learned import Recognised
from esmm.training.preparation import LEAST_ROWS

Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]


class NothingNewError(Exception):
    """The log has too little for an update to learn from. The message says why."""


@dataclass(frozen=True)
class Additions:
    dataset: Dataset  # all rows of the log
    recognised: Recognised
    # Where conversions have times, until when they had been seen before, and are seen now.
    as_of: float | None
    end: float

    def weights(self, rows: slice) -> Floats:
        """What the model has not counted of each outcome, [rows, outcomes]."""
        return self.recognised.changes.weights(self.dataset.labels, rows)

    def counts(self, rows: slice) -> tuple[Floats, Floats]:
        """Each goal's added trials and positives, both [rows, goals].

        An old click adds the share of a trial by which it has matured since the last run.
        """
        labels, goals, weights = (
            self.dataset.labels.take(rows),
            self.dataset.goals,
            self.weights(rows),
        )
        trials, positives = weights[:, trials_of(goals)], weights[:, 1:]
        if (delays := self.dataset.delays) is None or self.as_of is None:
            return trials, positives
        is_new, timed = self._new_trials(rows), list(delays.shares)
        is_old = self._old_trials(rows) & ~is_new
        now, before = (delays.within(goals, time - labels.time) for time in (self.end, self.as_of))
        matured = np.where(is_new, now, is_old * np.maximum(now - before, 0))
        came_since = is_old & (labels.time[:, None] + labels.delay > self.as_of + 0.5)
        trials[:, timed] = (matured * labels.weight[:, None])[:, timed]
        positives[:, timed] = (labels.outcome_weights[:, 1:] * (is_new | came_since))[:, timed]
        return trials, positives

    def rows_to_train_on(self, old: Model, scratch: Scratch) -> tuple[Rows, Dataset]:
        """The new rows, and the old ones that have had more time to convert or have converted."""
        whole, is_new = self.dataset, self.recognised.is_new
        pieces = list(chunks(len(whole)))
        is_open = written(map(self._open_goals, pieces), scratch)
        rows = written((c.start + np.flatnonzero(is_open[c].any(axis=1)) for c in pieces), scratch)
        self._report(len(rows))
        whole = replace(
            whole,
            maturity=written((self._maturity(c, is_open[c], old) for c in pieces), scratch),
            revisited=written((~is_new[c] for c in pieces), scratch),
            is_open=is_open,
        )
        dataset = rebuilt(whole, (self._part(rows[c]) for c in chunks(len(rows))), scratch)
        if (ids := dataset.features.request_ids) is not None:  # an old click comes without the rest
            alone = (np.where(is_new[rows[c]], ids[c], np.uint64(ALONE)) for c in chunks(len(rows)))
            features = dataset.features._replace(request_ids=written(alone, scratch))
            dataset = replace(dataset, features=features)
        return rows, dataset

    def _part(self, rows: Rows) -> Part:
        labels = self.dataset.labels.take(rows)
        if labels.has_counts:  # a restated row is trained on what it has gained
            gained = self.recognised.changes.counts[rows].clip(0)
            weight, counts = gained[:, 0].copy(), gained[:, 1:].copy()
            labels = labels._replace(positive=counts > 0, weight=weight, counts=counts)
        return Part(
            rows, labels, self.dataset.folds[rows], np.flatnonzero(self.recognised.is_new[rows])
        )

    def _new_trials(self, rows: slice) -> Flags:
        """[rows, goals]: whether the model has yet to count the goal's parent."""
        goals = self.dataset.goals
        return as_flags(self.recognised.changes.outcomes[rows], len(goals) + 1)[:, trials_of(goals)]

    def _old_trials(self, rows: slice) -> Flags:
        """[rows, goals]: whether the impression was learned before, and has the goal's parent."""
        is_old = self.recognised.is_old[rows, None]
        reached = np.hstack([is_old, is_old & self.dataset.labels.positive[rows]])
        return reached[:, trials_of(self.dataset.goals)]

    def _open_goals(self, rows: slice) -> Flags:
        """[rows, goals]: whether the row has something to teach about the goal."""
        labels, goals, delays = (
            self.dataset.labels.take(rows),
            self.dataset.goals,
            self.dataset.delays,
        )
        is_new, is_new_trial = self.recognised.is_new[rows, None], self._new_trials(rows)
        if labels.has_counts:
            gained = self.recognised.changes.counts[rows] > 0
            return gained[:, 1:] | gained[:, trials_of(goals)]
        has_come = as_flags(self.recognised.changes.outcomes[rows], len(goals) + 1)[:, 1:]
        is_open = has_come | (is_new_trial & self._follows_delay)
        if delays is not None and self.as_of is not None:
            times, timed = labels.time[:, None], list(delays.shares)
            was_seen = labels.positive & (times + labels.delay <= self.as_of + 0.5)
            was_pending = (self.as_of - times < delays.window) & ~was_seen
            is_open[:, timed] = (was_pending & (self.end > self.as_of))[:, timed]
        is_open &= self._old_trials(rows) & [goal.delayed for goal in goals]
        return np.where(is_new, is_new_trial, is_open)

    @property
    def _follows_delay(self) -> list[bool]:
        """For each goal, whether its parent may come long after the impression."""
        goals = self.dataset.goals
        return [goal.parent is not None and goals[goal.parent].delayed for goal in goals]

    def _maturity(self, rows: slice, is_open: Flags, old: Model) -> Floats:
        goals, delays, time = (
            self.dataset.goals,
            self.dataset.delays,
            self.dataset.labels.time[rows],
        )
        is_again = is_open & ~self.recognised.is_new[rows, None]
        is_again &= ~(self._new_trials(rows) & self._follows_delay) & (
            not self.dataset.labels.has_counts
        )
        maturity = np.where(is_again, LEAST, 1).astype(np.float32)  # a positive, and no trial
        if delays is None or self.as_of is None:
            return maturity
        now, again = delays.within(goals, self.end - time), np.flatnonzero(is_again.any(axis=1))
        if len(again):
            # With the rate q and the delays' CDF F, a row that had not converted then has converted
            # by now with the chance q (F(now) - F(then)) / (1 - q F(then)).
            then = delays.within(goals, self.as_of - time[again])
            rates = old.score(self.dataset.features.take(rows.start + again))[: len(goals)].T
            since = ((now[again] - then) / (1 - then * rates).clip(LEAST)).clip(LEAST, 1 - LEAST)
            now[again] = np.where(is_again[again], since, now[again])
        maturity[:, list(delays.shares)] = now[:, list(delays.shares)]
        return maturity

    def _report(self, trained_on: int) -> None:
        """Say which rows are new and which are skipped, and stop if too few are new."""
        total, too_old = len(self.dataset), self.recognised.too_old
        new = int(np.count_nonzero(self.recognised.is_new))
        again = (
            "have been restated"
            if self.dataset.labels.has_counts
            else "earlier clicks have converted since, or have had more time to"
        )
        parts = {
            "were learned before, or are given twice": total - new - too_old,
            again: trained_on - new,
        }
        others = "".join(f" {count:,} {what}." for what, count in parts.items() if count)
        progress.notice(f"{new:,} rows are new.{others}")
        if too_old:
            progress.warn(
                f"{too_old:,} of {total:,} rows were skipped: they are from a time that the model "
                "was trained on, and too old for it to tell whether it has learned them. If they "
                "came late, train on the whole log without --init."
            )
        if not trained_on:
            raise NothingNewError(
                f"All {total:,} rows were skipped" if too_old else "Nothing was new"
            )
        if trained_on < LEAST_ROWS:
            progress.notice(f"An update needs {LEAST_ROWS} new rows, so these wait for the next.")
            raise NothingNewError("Too few rows were new")


def without_old_times(dataset: Dataset, scratch: Scratch) -> Dataset:
    """Revisited rows lose their time, so that they go to all folds and don't shape the periods."""
    time, revisited = dataset.labels.time, dataset.revisited
    assert revisited is not None
    pieces = (np.where(revisited[chunk], np.nan, time[chunk]) for chunk in chunks(len(dataset)))
    return replace(dataset, labels=dataset.labels._replace(time=written(pieces, scratch)))

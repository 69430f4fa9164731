"""What an update's log adds to a model: new rows, and later conversions of old ones."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset, subset
from esmm.dataset.delays import LEAST
from esmm.features.encoded import Rows, chunks
from esmm.features.requests import ALONE
from esmm.features.store import written
from esmm.goals import delayed_goal
from esmm.history.events import trials_of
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

    def outcomes(self, rows: slice) -> Flags:
        """The outcomes that the model has not counted, [rows, outcomes]."""
        return as_flags(self.recognised.new_outcomes[rows], len(self.dataset.goals) + 1)

    def counts(self, rows: slice) -> tuple[Floats, Floats]:
        """Each goal's added trials and positives, both [rows, goals].

        An old click adds the share of a trial by which it has matured since the last run.
        """
        labels, goals, outcomes = (
            self.dataset.labels.take(rows),
            self.dataset.goals,
            self.outcomes(rows),
        )
        trials, positives = outcomes[:, trials_of(goals)].astype(np.float32), outcomes[:, 1:]
        delays, delayed = self.dataset.delays, delayed_goal(goals)
        if delays is not None and delayed is not None and self.as_of is not None:
            is_new, is_old = (
                trials[:, delayed] > 0,
                self._is_old_trial(rows, delayed) & (trials[:, delayed] == 0),
            )
            now, before = (delays.within(time - labels.time) for time in (self.end, self.as_of))
            trials[:, delayed] = np.where(is_new, now, is_old * np.maximum(now - before, 0))
            came_since = is_old & (labels.time + labels.delay > self.as_of + 0.5)
            positives[:, delayed] = labels.positive[:, delayed] & (is_new | came_since)
        return trials * labels.weight[:, None], positives * labels.weight[:, None]

    def rows_to_train_on(self, old: Model, scratch: Scratch) -> tuple[Rows, Dataset]:
        """The new rows, and the old clicks that have had more time to convert or have converted."""
        whole, is_new = self.dataset, self.recognised.is_new
        pieces = (
            chunk.start + np.flatnonzero(is_new[chunk] | self._is_revisited(chunk))
            for chunk in chunks(len(whole))
        )
        rows = written(pieces, scratch)
        self._report(len(rows))
        revisited = written((~is_new[rows[chunk]] for chunk in chunks(len(rows))), scratch)
        dataset = subset(whole, (rows[chunk] for chunk in chunks(len(rows))), scratch, revisited)
        maturity = (self._maturity(dataset, chunk, old) for chunk in chunks(len(rows)))
        if (ids := dataset.features.request_ids) is not None:  # an old click comes without the rest
            alone = (np.where(revisited[c], np.uint64(ALONE), ids[c]) for c in chunks(len(rows)))
            features = dataset.features._replace(request_ids=written(alone, scratch))
            dataset = replace(dataset, features=features)
        return rows, replace(dataset, maturity=written(maturity, scratch))

    def _is_old_trial(self, rows: slice, goal: int) -> Flags:
        is_old, parent = self.recognised.is_old[rows], self.dataset.goals[goal].parent
        return is_old if parent is None else is_old & self.dataset.labels.positive[rows, parent]

    def _is_revisited(self, rows: slice) -> Flags:
        if (delayed := delayed_goal(self.dataset.goals)) is None:
            return np.zeros(rows.stop - rows.start, bool)
        is_old, labels = self._is_old_trial(rows, delayed), self.dataset.labels.take(rows)
        if self.as_of is None or self.dataset.delays is None:
            return is_old & self.outcomes(rows)[:, delayed + 1]
        was_seen = labels.positive[:, delayed] & (labels.time + labels.delay <= self.as_of + 0.5)
        was_pending = (self.as_of - labels.time < self.dataset.delays.window) & ~was_seen
        return is_old & was_pending & (self.end > self.as_of)

    def _maturity(self, dataset: Dataset, rows: slice, old: Model) -> Floats:
        assert dataset.revisited is not None
        time, is_old = dataset.labels.time[rows], dataset.revisited[rows]
        if dataset.delays is None or self.as_of is None:
            # A late conversion adds a positive, and no trial.
            return np.where(is_old, LEAST, 1).astype(np.float32)
        maturity, earlier = (
            dataset.delays.within(self.end - time),
            dataset.delays.within(self.as_of - time[is_old]),
        )
        # With the rate q and the delays' CDF F, a row that had not converted then has converted by
        # now with the chance q (F(now) - F(then)) / (1 - q F(then)).
        scores = old.score(dataset.features.take(rows.start + np.flatnonzero(is_old)))
        none_by_then = 1 - earlier * scores[delayed_goal(old.goals)]
        maturity[is_old] = ((maturity[is_old] - earlier) / none_by_then).clip(LEAST, 1 - LEAST)
        return maturity

    def _report(self, trained_on: int) -> None:
        """Say which rows are new and which are skipped, and stop if too few are new."""
        total, too_old = len(self.dataset), self.recognised.too_old
        new = int(np.count_nonzero(self.recognised.is_new))
        parts = {
            "were learned before, or are given twice": total - new - too_old,
            "earlier clicks have converted since, or have had more time to": trained_on - new,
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

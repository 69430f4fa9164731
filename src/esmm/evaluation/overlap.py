"""Whether a log holds rows that a model was trained on, which flatter its metrics."""

import math
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from esmm.data.fingerprints import fingerprints
from esmm.data.log import Log
from esmm.data.parsing.columns import Batch
from esmm.data.parsing.times import seconds
from esmm.dataset.dataset import Dataset
from esmm.errors import DataError
from esmm.features.encoded import Encoded, chunks
from esmm.features.encoder import Encoder
from esmm.features.store import ArrayFiles
from esmm.kinds import Role
from esmm.model.learned import Learned
from esmm.model.sketch import MOST_COUNT, Entries
from esmm.runtime import progress
from esmm.runtime.files import Scratch

LEAST_SHARE = 0.01  # a smaller overlap gives no warning
FALSE_ALARM_RATE = 1e-5
LEAST_EQUAL_COUNTS = 5
# If the features predict clicks well, rows that match by chance rarely differ in their clicks, so
# each one that does differ counts this many times.
DISAGREEMENT_MARGIN = 20


class OverlapCheck:
    """Reads one pass over `log`, and then warns if the model was trained on its rows."""

    def __init__(
        self, learned: Learned | None, time: Role | None, log: Log, scratch: Scratch
    ) -> None:
        self.learned, self.log, self.arrays = learned, log, ArrayFiles(scratch, 2)
        self.time = time if learned and time and _is_in_every_part(time.name, log) else None
        self.columns = [self.time.name] if self.time else []  # each batch must have these

    def add(self, batch: Batch | None, encoded: Encoded) -> None:
        times, hashes = np.full(encoded.rows, np.nan), np.empty(0, np.uint32)
        if self.time and batch:
            with suppress(DataError):  # a bad time is no error here, as it may not be a feature
                times = seconds(batch[self.time.name], self.time.date_order)
        if self.learned and self.learned.sketch:
            hashes = np.concatenate([*self.learned.sketch.hashes(encoded, times)])
        self.arrays.append([hashes, times])

    def warn(self, model_name: str, click: NDArray[np.bool_]) -> None:
        if self.learned and (share := self._share(self.learned, click)) >= LEAST_SHARE:
            progress.warn(
                f"{model_name} was trained on about {share:.0%} of the rows of {self.log.name}, so "
                "it looks better there than it is. Use rows that were held out of training."
            )

    def _share(self, learned: Learned, click: NDArray[np.bool_]) -> float:
        (hashes, times), share = self.arrays.finish(), 0.0
        if sketch := learned.sketch:
            sampled, trained = sketch.sample(
                (hashes[chunk] for chunk in chunks(len(hashes))), click
            )
            share = _sampled_share(sampled, trained)
            ordinary_rows = sampled["rows"][_matches(sampled, trained)["rows"] > 1].sum()
            # Where the sketch can tell, the files need not be read again for their fingerprints.
            if 2 * ordinary_rows <= sampled["rows"].sum() and sketch.rows == learned.rows:
                return share
        if learned.files:
            rows = sum(seen for _, seen in fingerprints(self.log, learned.files))
        else:
            rows = _rows_up_to_watermark(learned, times, click)
        return max(share, rows / len(click))


def warn_if_trained_on(
    learned: Learned, encoder: Encoder, held_out: Dataset, log: Log, scratch: Scratch
) -> None:
    """Check the encoded validation or test rows that come with a training log."""
    check = OverlapCheck(learned, encoder.time, log, scratch)
    if check.columns:
        for batch in log.batches(check.columns):
            rows = np.arange(batch.start, batch.start + len(batch))
            check.add(batch, held_out.features.take(rows))
    else:
        for chunk in chunks(len(held_out)):
            check.add(None, held_out.features.take(np.arange(chunk.start, chunk.stop)))
    check.warn("The model", held_out.labels.click)


def has_trained_rows(learned: Learned, dataset: Dataset) -> bool:
    """Whether more of these rows equal a model's training rows than chance explains."""
    if (sketch := learned.sketch) is None:
        return False
    hashes = sketch.hashes(dataset.features, dataset.labels.time)
    return _sampled_share(*sketch.sample(hashes, dataset.labels.click)) > 0


def _is_in_every_part(column: str, log: Log) -> bool:
    return all(Log([part]).names.find(column) for part in log.parts)


def _sampled_share(sampled: Entries, trained: Entries) -> float:
    """The share of the sampled rows that are training rows; 0 where chance explains the matches.

    In a log of few columns, new rows often equal training rows. So it counts only matches with
    hashes that training had once, and subtracts those that the Good-Turing estimate expects of new
    rows: 2 N2 / N1 for each row that matches nothing, where training had Nk hashes k times.
    """
    matches = _matches(sampled, trained)
    is_repeated = (sampled["rows"] > 1) & (sampled["rows"] < MOST_COUNT)
    if is_repeated.sum() >= LEAST_EQUAL_COUNTS and np.array_equal(sampled, matches):
        return 1
    matched, unmatched = sampled[matches["rows"] == 1], sampled[matches["rows"] == 0]
    singles, pairs = trained[trained["rows"] == 1], int((trained["rows"] == 2).sum())
    if not len(matched):
        return 0
    most_odds = (
        2 * (pairs + 2 * math.sqrt(pairs) + 1) / len(singles)
    )  # an upper bound, as N2 is noisy
    if not _beats_chance(len(matched), len(unmatched), most_odds / (1 + most_odds)):
        return 0
    unmatched_rows = int(unmatched["rows"].sum())
    by_chance = 2 * pairs / len(singles) * unmatched_rows
    excess = int(matched["rows"].sum()) - by_chance

    # Training rows keep their clicks. Rows that only repeat their features, as where each day
    # shows the same pairs of user and item, differ in them now and then.
    was_clicked = matches["clicks"][matches["rows"] == 1] == 1
    differing = int(
        np.where(was_clicked, matched["rows"] - matched["clicks"], matched["clicks"]).sum()
    )
    ctr = (singles["clicks"].sum() + 0.5) / (len(singles) + 1)
    least_repeats = (differing - 2 * math.sqrt(differing)) / (2 * ctr * (1 - ctr))
    if excess <= max(0, DISAGREEMENT_MARGIN * (least_repeats - by_chance)):
        return 0
    return excess / (excess + unmatched_rows)


def _matches(sampled: Entries, trained: Entries) -> Entries:
    """For each sampled entry, training's entry with the same hash, or else one with no rows."""
    matches = np.zeros_like(sampled)
    _, places, sources = np.intersect1d(sampled["hash"], trained["hash"], return_indices=True)
    matches[places] = trained[sources]
    return matches


def _beats_chance(matched: int, unmatched: int, chance: float) -> bool:
    """Whether so many matches are unlikely by chance, by Chernoff's bound on the binomial tail."""
    trials = matched + unmatched
    surprise = sum(
        count * math.log(count / (trials * rate))
        for count, rate in ((matched, chance), (unmatched, 1 - chance))
        if count
    )
    return matched > trials * chance and surprise > -math.log(FALSE_ALARM_RATE)


def _rows_up_to_watermark(
    learned: Learned, times: NDArray[np.float64], click: NDArray[np.bool_]
) -> int:
    """The number of rows up to the watermark if all their counts match training's, or else 0."""
    if (watermark := learned.watermark) is None:
        return 0
    counts = np.zeros(3, np.int64)
    for chunk in chunks(len(times)):
        is_last = times[chunk] == watermark.time
        conditions = times[chunk] <= watermark.time, is_last, is_last & click[chunk]
        counts += list(map(np.count_nonzero, conditions))
    return learned.rows if counts.tolist() == [learned.rows, *watermark[1:]] else 0

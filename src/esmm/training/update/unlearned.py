"""Selecting the rows of an update's log that the model can still learn from."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset, subset
from esmm.dataset.delays import LEAST, Delays
from esmm.evaluation.overlap import were_all_learned
from esmm.features.encoded import Encoded, Rows, chunks
from esmm.features.encoder import Encoder
from esmm.features.store import ArrayFiles, written
from esmm.goals import delayed_goal
from esmm.impressions.labels import Labeller
from esmm.model.learned import Learned
from esmm.runtime import progress
from esmm.runtime.files import Scratch
from esmm.training.learned import learned_from, new_rows


class NothingNewError(Exception):
    """The log has too little for an update to learn from. The message says why."""

    def __init__(self, reason: str = "Too few rows were new") -> None:
        super().__init__(reason)


def unlearned(
    encoded_log: Dataset,
    labeller: Labeller,
    before: Learned,
    pcvr: Callable[[Encoded], NDArray[np.float32]],
    scratch: Scratch,
    encoder: Encoder,
) -> tuple[Dataset, Learned]:
    """The new rows and the old clicks that have had more time to convert, with the new record.

    `pcvr` gives the old model's rate of the delayed goal, given its parent.
    """
    is_new, labels = new_rows(encoded_log, labeller, before, scratch), encoded_log.labels
    after = learned_from(encoded_log, labeller, before.group, before, is_new, encoder=encoder)
    delays = Delays(labeller.settings.window_seconds, np.array(after.delay_shares))
    delayed = delayed_goal(encoded_log.goals)

    def wanted(chunk: slice) -> Rows:
        is_wanted = is_new[chunk]
        if delayed is not None and before.as_of is not None and labeller.end > before.as_of:
            positive, time = labels.positive[chunk], labels.time[chunk]
            was_seen = positive[:, delayed] & (time + labels.delay[chunk] <= before.as_of + 0.5)
            was_pending = (before.as_of - time < delays.window) & ~was_seen
            if (parent := encoded_log.goals[delayed].parent) is not None:
                was_pending &= positive[:, parent]
            is_wanted = is_wanted | was_pending
        return np.arange(chunk.start, chunk.stop).compress(is_wanted)

    rows = written(map(wanted, chunks(len(encoded_log))), scratch)
    new = int(np.count_nonzero(is_new))
    is_old = written((~is_new[chunk] for chunk in chunks(len(encoded_log))), scratch)
    were_learned = _report(encoded_log, is_old, len(rows) - new, before)
    if not len(rows):
        skipped = (
            f"All {len(encoded_log):,} rows were skipped as no later than the model's last rows"
        )
        raise NothingNewError("Nothing was new" if were_learned else skipped)
    revisited = written((is_old[rows[chunk]] for chunk in chunks(len(rows))), scratch)
    after = after.model_copy(update={"rows": before.rows + new})
    dataset = subset(encoded_log, (rows[chunk] for chunk in chunks(len(rows))), scratch, revisited)
    if before.as_of is None:
        return dataset, after

    files = ArrayFiles(scratch, 2)
    for chunk in chunks(len(dataset)):
        time, old = dataset.labels.time[chunk], np.flatnonzero(revisited[chunk])
        maturity, earlier = (
            delays.within(labeller.end - time),
            delays.within(before.as_of - time[old]),
        )
        # With the rate q and the delays' CDF F, a row that had not converted then has converted by
        # now with the chance q (F(now) - F(then)) / (1 - q F(then)).
        none_by_then = 1 - earlier * pcvr(dataset.features.take(chunk.start + old))
        maturity[old] = ((maturity[old] - earlier) / none_by_then).clip(LEAST, 1 - LEAST)
        # Revisited rows lose their time, so that they go to all folds and don't shape the periods.
        files.append([maturity, np.where(revisited[chunk], np.nan, time)])
    maturity, time = files.finish()
    return replace(dataset, maturity=maturity, labels=dataset.labels._replace(time=time)), after


def _report(
    encoded_log: Dataset, is_old: NDArray[np.bool_], revisited: int, before: Learned
) -> bool:
    """Say which rows are new and which are skipped. Returns whether those were learned before."""
    old = int(np.count_nonzero(is_old))
    new = f"{len(encoded_log) - old:,} rows are new."
    if not old:
        progress.notice(new)
        return True
    again = f" Of their clicks, {revisited:,} have had more time to convert." * bool(revisited)
    if before.watermark is None:
        progress.notice(f"{new} {old:,} were learned before, going by the files' contents.{again}")
        return True
    skipped = (
        f"{old:,} of {len(encoded_log):,} rows were skipped: an update takes only rows after "
        f"{np.datetime64(int(before.watermark.time), 's')}, the last time that the model has seen."
    )
    if were_all_learned(before, encoded_log, is_old):
        progress.notice(f"{new} {skipped} A sample of them matches its training rows.{again}")
        return True
    progress.notice(f"{new}{again}")
    progress.warn(
        f"{skipped} The model is not known to have been trained on all of them. If they came late, "
        "train on the whole log without --init."
    )
    return False

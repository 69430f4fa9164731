"""What an update's rows add to those that the model has learned from."""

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
    given: Dataset,
    labeller: Labeller,
    before: Learned,
    pcvr: Callable[[Encoded], NDArray[np.float32]],
    scratch: Scratch,
    encoder: Encoder,
) -> tuple[Dataset, Learned]:
    """The new rows, and the old clicks that have had more time to convert."""
    is_new, labels = new_rows(given, labeller, before, scratch), given.labels
    after = learned_from(given, labeller, before.group, before, is_new, encoder=encoder)
    delays = Delays(labeller.settings.window_seconds, np.array(after.delay_shares))

    def wanted(at: slice) -> Rows:
        rows = is_new[at]
        if before.as_of is not None and labeller.end > before.as_of:
            had_converted = labels.conversion[at] & (
                labels.time[at] + labels.delay[at] <= before.as_of + 0.5
            )
            was_open = before.as_of - labels.time[at] < delays.window
            rows = rows | (labels.click[at] & was_open & ~had_converted)
        return np.arange(at.start, at.stop).compress(rows)

    rows = written(map(wanted, chunks(len(given))), scratch)
    new = int(np.count_nonzero(is_new))
    is_old = written((~is_new[at] for at in chunks(len(given))), scratch)
    were_learned = _report(given, is_old, len(rows) - new, before)
    if not len(rows):
        skipped = f"All {len(given):,} rows were skipped as no later than the model's last rows"
        raise NothingNewError("Nothing was new" if were_learned else skipped)
    revisited = written((is_old[rows[at]] for at in chunks(len(rows))), scratch)
    after = after.model_copy(update={"rows": before.rows + new})
    dataset = subset(given, (rows[at] for at in chunks(len(rows))), scratch, revisited)
    if before.as_of is None:
        return dataset, after

    files = ArrayFiles(scratch, 2)
    for at in chunks(len(dataset)):
        time, old = dataset.labels.time[at], np.flatnonzero(revisited[at])
        maturity, had = delays.within(labeller.end - time), delays.within(before.as_of - time[old])
        # Given none by then, the chance of one by now is q (F(now) - F(then)) / (1 - q F(then)).
        none_by_then = 1 - had * pcvr(dataset.features.take(at.start + old))
        maturity[old] = ((maturity[old] - had) / none_by_then).clip(LEAST, 1 - LEAST)
        # Without a time, they are dealt to all folds and shape none of the periods.
        files.append([maturity, np.where(revisited[at], np.nan, time)])
    maturity, time = files.finish()
    return replace(dataset, maturity=maturity, labels=dataset.labels._replace(time=time)), after


def _report(given: Dataset, is_old: NDArray[np.bool_], revisited: int, before: Learned) -> bool:
    """Say which rows are new and which are skipped. Returns whether those were learned before."""
    old = int(np.count_nonzero(is_old))
    new = f"{len(given) - old:,} rows are new."
    if not old:
        progress.notice(new)
        return True
    again = f" Of their clicks, {revisited:,} have had more time to convert." * bool(revisited)
    if before.watermark is None:
        progress.notice(f"{new} {old:,} were learned before, going by the files' contents.{again}")
        return True
    skipped = (
        f"{old:,} of {len(given):,} rows were skipped: an update takes only rows after "
        f"{np.datetime64(int(before.watermark.time), 's')}, the last time that the model has seen."
    )
    if were_all_learned(before, given, is_old):
        progress.notice(f"{new} {skipped} A sample of them matches its training rows.{again}")
        return True
    progress.notice(f"{new}{again}")
    progress.warn(
        f"{skipped} The model is not known to have been trained on all of them. If they came late, "
        "train on the whole log without --init."
    )
    return False

"""What an update's rows add to those that the model has learned from."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from esmm import progress
from esmm.data.labels import Labeller
from esmm.features.dataset import Dataset, subset
from esmm.features.delays import LEAST, Delays
from esmm.features.encoded import Encoded, Rows, chunks
from esmm.features.store import ArrayFiles, written
from esmm.files import Scratch
from esmm.model.learned import Learned
from esmm.training.learned import learned_from, new_rows


class NothingNewError(Exception):
    """The model has learned all that the log holds."""


def _how(learned: Learned) -> str:
    if learned.watermark is None:
        return ", going by the files' contents"
    return f", being no later than {np.datetime64(int(learned.watermark.time), 's')}"


def unlearned(
    given: Dataset,
    labeller: Labeller,
    before: Learned,
    pcvr: Callable[[Encoded], NDArray[np.float32]],
    scratch: Scratch,
) -> tuple[Dataset, Learned]:
    """The new rows, and the old clicks that have had more time to convert."""
    is_new, labels = new_rows(given, labeller, before, scratch), given.labels
    after = learned_from(given, labeller, before.group, before)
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
    if not len(rows):
        progress.notice(f"All {len(given):,} rows were learned before{_how(before)}.")
        raise NothingNewError
    revisited = written((~is_new[rows[at]] for at in chunks(len(rows))), scratch)
    new = len(rows) - int(revisited.sum())
    again = f", and {len(rows) - new:,} of their clicks have had more time to convert" * (
        new < len(rows)
    )
    known = f" {len(given) - new:,} were learned before{_how(before)}{again}." * (new < len(given))
    progress.notice(f"{new:,} rows are new.{known}")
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

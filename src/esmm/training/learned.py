"""Recording which rows a model was trained on, and recognising the rows that it is given again."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.data.fingerprints import Fingerprint, fingerprints
from esmm.data.parsing.times import last_time
from esmm.dataset.dataset import Dataset
from esmm.evaluation.overlap import has_trained_rows
from esmm.features.encoded import Rows, chunks
from esmm.features.encoder import Encoder
from esmm.features.hashes import Hashes
from esmm.features.shards import process_group_of
from esmm.features.store import computed, writable, written
from esmm.history.rows import (
    Changes,
    RowSet,
    Segment,
    batch_ends_of,
    hours_of,
    identified,
    stated_counts,
)
from esmm.impressions.funnel import Labels
from esmm.impressions.labels import Labeller
from esmm.model.learned import Learned, Watermark
from esmm.model.model import Model
from esmm.model.sketch import RowSketch
from esmm.runtime.files import Scratch


class Recognised(NamedTuple):
    """What each row of a log adds to a model. A copy of another row is neither new nor old."""

    changes: Changes
    is_new: NDArray[np.bool_]
    is_old: NDArray[np.bool_]  # the model has counted the impression, or may have
    too_old: int  # how many of the old rows are too old to be recognised one by one
    rows: RowSet  # with the log's rows added
    files: list[Fingerprint]
    batch_ends: Rows | None  # as `identified` takes them


def summed_hashes(dataset: Dataset, parts: Sequence[int] | slice, scratch: Scratch) -> Hashes:
    """Each row's hash, from these of its parts."""
    hashes = dataset.hashes
    assert hashes is not None
    sums = computed(lambda rows: hashes.take(rows, 0)[:, parts].sum(axis=1), hashes, scratch)
    # Every worker looks for copies among all the rows.
    return (
        written((sums[c] for c in chunks(len(sums))), scratch)
        if process_group_of(sums).size > 1
        else sums
    )


def recognised(
    dataset: Dataset, hashes: Hashes, labeller: Labeller, old: Model | None, scratch: Scratch
) -> Recognised:
    labels, has_ids = dataset.labels, labeller.settings.id is not None
    learned, before = (old.record.learned, old.rows) if old else (None, RowSet())
    batch_ends = None if has_ids else batch_ends_of(labels, labeller.log.part_rows)
    has_dates, has_many_parts = _has_dates(labeller), len(labeller.log.parts) > 1
    is_repeated, files = np.broadcast_to(False, len(dataset)), learned.files if learned else []
    if batch_ends is not None and (not has_dates or (has_many_parts and len(batch_ends) == 1)):
        is_repeated, files = _rows_of_known_files(labeller, files, scratch)
    # Without a time, a new row may well equal an old one, so matches must be beyond chance.
    is_certain = has_ids or labeller.time is not None
    by_content = learned is not None and (is_certain or has_trained_rows(learned, dataset))

    now, rows, too_old = last_time(labels.time) if has_dates else None, before, 0
    changes = Changes.none(labels, scratch)
    is_new, is_old = (writable((len(dataset),), np.bool_, scratch) for _ in range(2))
    for identities, outcomes, part in identified(hashes, labels, batch_ends, scratch):
        known = before.outcomes(identities) if by_content else np.zeros_like(outcomes)
        times = labels.time[part]
        is_too_old = before.is_too_old(times) & (known == 0)
        is_skipped = is_too_old | is_repeated[part] | ((known > 0) & (not is_certain))
        stated = stated_counts(labels, part)
        counted = before.counts(identities, 0 * stated) * by_content
        adds = changes.note(part, outcomes & ~known, stated - counted, is_skipped)
        is_new[part], is_old[part] = changes.outcomes[part] & 1, is_too_old | (known > 0)
        too_old += int(np.count_nonzero(is_too_old))
        # Without dates, the rows of the earliest run are forgotten first.
        run = np.full(np.count_nonzero(adds), len(learned.ends) if learned else 0, np.int32)
        hours = run if now is None else hours_of(times[adds], now)
        rows = rows.plus(Segment(identities[adds], outcomes[adds], hours, stated[adds]), now=now)
    files = [] if has_dates else files
    return Recognised(changes, is_new, is_old, too_old, rows.compacted(now=now), files, batch_ends)


def learned_from(
    dataset: Dataset,
    labeller: Labeller,
    encoder: Encoder,
    recognised: Recognised,
    before: Learned | None = None,
) -> Learned:
    """The record after training on the new rows of `dataset`. An update passes that `before`."""
    first = Learned(rows=0, group=dataset.group, columns=labeller.log.columns)
    learned, labels = (before or first).model_copy(), dataset.labels
    learned.rows += int(np.count_nonzero(recognised.is_new))
    learned.files = recognised.files
    # Without dates, the next report of counts has the same features as this one, and is new.
    if labeller.time is not None or not labels.has_counts:
        sketch = learned.sketch or RowSketch.empty(encoder, timed=labeller.time is not None)
        learned.sketch = sketch.with_rows(dataset.features, labels, recognised.is_new)
    last = last_time(labels.time)
    learned.ends = [*learned.ends, max([0 if np.isinf(last) else last, *learned.ends[-1:]])]
    if _has_dates(labeller):
        marks = _watermark(labels, last), learned.watermark
        learned.watermark = max((mark for mark in marks if mark), default=None)
    if dataset.delays is not None:
        learned.as_of = max(labeller.end, learned.as_of or -np.inf)
        # A log that is shorter than the window can't show the long delays.
        if before is None or labeller.end - labels.time.min() >= dataset.delays.window:
            learned.delay_shares = {g: list(cdf) for g, cdf in dataset.delays.shares.items()}
    return learned


def _has_dates(labeller: Labeller) -> bool:
    """Whether times are absolute. A relative count of seconds may start again in each file."""
    return labeller.time is not None and not labeller.time.relative


def _rows_of_known_files(
    labeller: Labeller, known: Sequence[Fingerprint], scratch: Scratch
) -> tuple[NDArray[np.bool_], list[Fingerprint]]:
    """Which rows are in a file that was read before, in this run or an earlier one."""
    files, leading_rows = dict.fromkeys(known), []
    for file, seen in fingerprints(labeller.log, known):
        leading_rows.append((file.rows, file.rows if file in files else seen))
        files[file] = None
    pieces = (
        np.arange(c.start, c.stop) < seen for rows, seen in leading_rows for c in chunks(rows)
    )
    return written(pieces, scratch), list(files)


def _watermark(labels: Labels, last: float) -> Watermark | None:
    if np.isinf(last):
        return None
    rows = clicks = 0
    for chunk in chunks(len(labels.time)):
        click = labels.click[chunk][labels.time[chunk] == last]
        rows, clicks = rows + len(click), clicks + int(click.sum())
    return Watermark(last, rows, clicks)

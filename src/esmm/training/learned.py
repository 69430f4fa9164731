"""Recording which rows a model was trained on, and finding the new rows in an update's log.

Rows are recognised by a watermark in time or, in a log without dates, by their files' fingerprints.
"""

import numpy as np
from numpy.typing import NDArray

from esmm.data.fingerprints import fingerprints
from esmm.data.parsing.times import last_time
from esmm.dataset.dataset import Dataset
from esmm.features.encoded import Rows, chunks
from esmm.features.encoder import Encoder
from esmm.features.store import written
from esmm.impressions.funnel import Labels
from esmm.impressions.labels import Labeller
from esmm.model.learned import Learned, Watermark
from esmm.model.sketch import RowSketch
from esmm.runtime.files import Scratch


def learned_from(
    dataset: Dataset,
    labeller: Labeller,
    group: str | None,
    before: Learned | None = None,
    is_new: NDArray[np.bool_] | None = None,
    *,
    encoder: Encoder,
) -> Learned:
    """The record after training on `dataset`. An update passes the record `before` and `is_new`."""
    learned = (
        before or Learned(rows=len(dataset), group=group, columns=labeller.log.columns)
    ).model_copy()
    if learned.sketch is None:
        learned.sketch = RowSketch.empty(encoder, timed=labeller.time is not None)
    learned.sketch = learned.sketch.with_rows(dataset.features, dataset.labels, is_new)
    if _has_dates(labeller):
        marks = _watermark(dataset.labels), learned.watermark
        learned.watermark = max((mark for mark in marks if mark), default=None)
    else:
        files = (fingerprint for fingerprint, _ in fingerprints(labeller.log))
        learned.files = list(dict.fromkeys([*learned.files, *files]))
    if dataset.delays is not None:
        learned.as_of = max(labeller.end, learned.as_of or -np.inf)
        # A log that is shorter than the window can't show the long delays.
        if before is None or labeller.end - dataset.labels.time.min() >= dataset.delays.window:
            learned.delay_shares = dataset.delays.shares.tolist()
    return learned


def new_rows(
    dataset: Dataset, labeller: Labeller, before: Learned, scratch: Scratch
) -> NDArray[np.bool_]:
    """Whether each row is one that the model has not been trained on."""
    if not _has_dates(labeller):
        parts = fingerprints(labeller.log, before.files)
        pieces = (
            np.arange(chunk.start, chunk.stop) >= seen
            for file, seen in parts
            for chunk in chunks(file.rows)
        )
        return written(pieces, scratch)

    labels, (last, rows, clicks) = dataset.labels, before.watermark or Watermark(-np.inf, 0, 0)
    # Rows at exactly the watermark's time are old if the log also has earlier rows, or if their
    # numbers of rows and clicks are the watermark's.
    tied = _rows_at(labels, last)[:rows]
    overlaps = np.fmin.reduce(labels.time) < last
    old = tied if overlaps or (len(tied), labels.click[tied].sum()) == (rows, clicks) else tied[:0]
    pieces = (
        ~(labels.time[chunk] < last) & ~np.isin(np.arange(chunk.start, chunk.stop), old)
        for chunk in chunks(len(dataset))
    )
    return written(pieces, scratch)


def _has_dates(labeller: Labeller) -> bool:
    """Whether times are absolute. A relative count of seconds may start again in each file."""
    return labeller.time is not None and not labeller.time.relative


def _watermark(labels: Labels) -> Watermark | None:
    if np.isinf(last := last_time(labels.time)):
        return None
    tied = _rows_at(labels, last)
    return Watermark(last, len(tied), int(labels.click[tied].sum()))


def _rows_at(labels: Labels, time: float) -> Rows:
    pieces = chunks(len(labels.time))
    return np.concatenate(
        [chunk.start + np.flatnonzero(labels.time[chunk] == time) for chunk in pieces]
    )

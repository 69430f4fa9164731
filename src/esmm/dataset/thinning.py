"""Dealing a row's counts among the folds, as the folds would have had its impressions.

In a report with one row for each keyword, no other row can say how far to trust a keyword's own
rate. So half of the rows with such an id are split, and show what a known id is worth. The others
stay whole, and show how to score a new one.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset, Part, rebuilt
from esmm.features.encoded import FOLDS, Rows, chunks, sampling_rng
from esmm.features.encoder import UNKNOWN, Encoder
from esmm.runtime.files import Scratch

FEW_ROWS = 3  # of an id
SPLIT_SHARE = 0.5


def with_split_counts(encoder: Encoder, dataset: Dataset, seed: int, scratch: Scratch) -> Dataset:
    """Folds that are periods or groups are left as they are."""
    if not dataset.labels.has_counts or dataset.has_periods or dataset.group:
        return dataset
    codes, rng = dataset.features.codes, sampling_rng(seed)
    starts = np.cumsum([0, *(field.size for field in encoder.singles)])
    rows_of_id = np.zeros(starts[-1], np.int64)
    for chunk in chunks(len(dataset)):
        np.add.at(rows_of_id, codes[chunk] + starts[:-1], 1)
    rows_of_id[starts[:-1] + UNKNOWN] = len(dataset)

    def parts_of(chunk: slice) -> list[Part]:
        rows = np.arange(chunk.start, chunk.stop)
        is_split = (rows_of_id[codes[chunk] + starts[:-1]] <= FEW_ROWS).any(axis=1)
        is_split &= rng.random(len(rows)) < SPLIT_SHARE
        whole = rows[~is_split]
        unsplit = Part(whole, dataset.labels.take(whole), dataset.folds[whole])
        return [unsplit, _split(dataset, rows[is_split], rng)]

    parts = (part for chunk in chunks(len(dataset), 1 << 13) for part in parts_of(chunk))
    return rebuilt(replace(dataset, whole_folds=dataset.folds), parts, scratch)


def _split(dataset: Dataset, rows: Rows, rng: np.random.Generator) -> Part:
    counts = _dealt(dataset.labels.take(rows).outcome_weights.astype(float), rng)
    row, fold = np.nonzero(counts.any(axis=2))
    dealt = np.asarray(counts[row, fold], np.float32)
    labels = dataset.labels.take(rows[row])._replace(
        positive=dealt[:, 1:] > 0, weight=dealt[:, 0].copy(), counts=dealt[:, 1:].copy()
    )
    return Part(rows[row], labels, fold.astype(np.uint8))


def _dealt(counts: NDArray[np.float64], rng: np.random.Generator) -> NDArray[np.float64]:
    """[rows, outcomes] to [rows, folds, outcomes]. No fold gets more of a goal than of its parent.

    The impressions are taken in layers: those that reached every outcome, all but the rarest, and
    so on. Each layer is dealt at random, and a fraction of an impression goes to one fold.
    """
    order, chances = counts.argsort(axis=1, kind="stable"), np.full(FOLDS, 1 / FOLDS)
    layers = np.diff(np.take_along_axis(counts, order, axis=1), axis=1, prepend=0)
    fractions = (layers % 1)[:, :, None] * rng.multinomial(1, chances, layers.shape)
    dealt = (rng.multinomial(layers.astype(np.int64), chances) + fractions).cumsum(axis=1)
    return np.take_along_axis(dealt, order.argsort(axis=1)[:, :, None], axis=1).swapaxes(1, 2)

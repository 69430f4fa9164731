"""Rows that are copies of each other, as a retried export or a careless join leaves them."""

from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esmm.dataset.dataset import Dataset
from esmm.features.encoded import Encoded, Rows
from esmm.features.hashes import Hashes, mixed
from esmm.features.shards import own_chunks, process_group_of

SAMPLE_ROWS = 200_000
LEAST_DISTINCT_ROWS, LEAST_REPEATED, LEAST_POSITIVES = 200, 0.02, 20
# Agreement is how often the rows identical to a positive row are positive too, from 0 at the base
# rate to 1 for exact copies. The higher threshold is for logs in which one id decides the whole
# row, since such rows agree anyway.
LEAST_AGREEMENT, LEAST_AGREEMENT_OF_ONE_ID = 0.25, 0.9


def feature_hashes(encoded: Encoded, rows: Rows) -> Hashes:
    """A 64-bit hash of each row's features, which is the same on every machine."""
    numbers = np.nan_to_num(encoded.numbers[rows], nan=np.inf).view(np.int32)
    columns: list[NDArray[Any]] = [encoded.codes[rows], numbers, encoded.slots[rows, None]]
    for table in encoded.lists:
        lists, _ = table.take(rows)
        ends = np.append(np.uint64(0), mixed(lists.codes.astype(np.uint64) + np.uint64(1)).cumsum())
        sums = np.diff(ends[lists.offsets]).reshape(-1, lists.fields)
        columns.append(sums if lists.owners is None else sums[lists.owners])
    cells = np.hstack(columns, dtype=np.uint64, casting="unsafe")
    factors = mixed(np.arange(1, cells.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    return mixed(cells @ factors)


def has_copied_rows(dataset: Dataset, largest_vocabulary: int) -> bool:
    """Whether rows with the same features share their labels far more often than chance allows.

    In a log of few columns, many separate impressions have the same features. Their labels are
    drawn separately, and that tells them from copies.
    """
    step = len(dataset) // SAMPLE_ROWS + 1
    pieces = []
    for rows in own_chunks(dataset.features.codes, 1 << 14):
        hashes = feature_hashes(dataset.features, rows)
        sampled = hashes % np.uint64(step) == 0  # by hash, so that copies are sampled together
        pieces.append((rows[sampled], hashes[sampled]))
    of_all = chain.from_iterable(process_group_of(dataset.features.codes).gather(pieces))
    rows, hashes = map(np.concatenate, zip(*of_all, strict=True))
    _, set_of_row, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    if len(sizes) < LEAST_DISTINCT_ROWS or len(sizes) > (1 - LEAST_REPEATED) * len(rows):
        return False
    is_one_id = len(sizes) * step < 2 * largest_vocabulary
    positives = dataset.funnel.positives
    # The rarest label is the least likely to agree by chance, so it is tried first.
    for goal in sorted(range(len(positives)), key=positives.__getitem__):
        if (
            agreement := _agreement(dataset.labels.positive[rows, goal], set_of_row, sizes)
        ) is not None:
            return agreement > (LEAST_AGREEMENT_OF_ONE_ID if is_one_id else LEAST_AGREEMENT)
    return False


def _agreement(label: NDArray[np.bool_], set_of_row: Rows, sizes: Rows) -> float | None:
    """The label's agreement among identical rows, or None if too few positives repeat.

    It is measured on the smallest sets of identical rows, which hold the fewest chance repeats.
    """
    positives = np.bincount(set_of_row, label)[set_of_row[label]]
    size = sizes[set_of_row[label]]
    repeated_sizes = np.sort(size[size > 1])
    if len(repeated_sizes) < LEAST_POSITIVES or label.all():
        return None
    counted = (size > 1) & (size <= repeated_sizes[LEAST_POSITIVES - 1])
    share = np.mean((positives[counted] - 1) / (size[counted] - 1))
    return float((share - label.mean()) / (1 - label.mean()))

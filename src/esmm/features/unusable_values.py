"""Measures the share of each column's values that a model can't use: the unseen and the missing.

The shares are in the order of the encoder's fields, followed by its numeric inputs.
"""

from functools import reduce
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import Encoded, chunks
from esmm.features.encoder import UNKNOWN, Encoder
from esmm.features.shards import own_chunks, process_group_of
from esmm.jit import kernel

SAMPLE = 200_000  # rows

Counts = NDArray[np.int64]
Floats = NDArray[np.float64]


def _unusable_counts(encoder: Encoder, encoded: Encoded) -> Floats:
    """Count rows. A list counts by the share of its ids that are unseen, or fully if empty."""
    unusable = (encoded.codes == UNKNOWN) | (encoded.codes == encoder.missing_codes)
    counts = [unusable.sum(axis=0)]
    for table in encoded.lists:
        lists = table if table.owners is None else table.take(np.arange(encoded.rows))[0]
        unseen = np.diff(np.append(0, (lists.codes == UNKNOWN).cumsum())[lists.offsets])
        lengths = np.diff(lists.offsets)
        shares = np.where(lengths, unseen / np.maximum(lengths, 1), 1).reshape(-1, lists.fields)
        counts.append((shares if lists.owners is None else shares[lists.owners]).sum(axis=0))
    return np.concatenate([*counts, np.isnan(encoded.numbers).sum(axis=0)], dtype=np.float64)


def unusable_shares(encoder: Encoder, encoded: Encoded) -> Floats:
    rows = np.arange(0, encoded.rows, encoded.rows // SAMPLE + 1)
    group, counts = (
        process_group_of(encoded.codes),
        np.zeros(len(encoder.fields) + len(encoder.scales)),
    )
    own = group.own(rows)
    for chunk in chunks(len(own), 4096):
        counts += _unusable_counts(encoder, encoded.take(own[chunk]))
    return group.summed(counts) / len(rows)


def usual_unusable_shares(
    encoder: Encoder, encoded: Encoded, folds: NDArray[np.uint8]
) -> list[float]:
    """Estimate the shares in held-out rows, to which an id that is in one fold only is unseen."""
    shares = unusable_shares(encoder, encoded)
    for column, (_, counts) in enumerate(recurring(encoder, encoded, folds)):
        field = encoder.singles[column]
        counts[max(field.missing_code, UNKNOWN)] = 0
        shares[column] = 1 - counts.sum() / encoded.rows
    return list(map(float, shares))


def recurring(
    encoder: Encoder, encoded: Encoded, folds: NDArray[np.uint8]
) -> list[tuple[Counts, Counts]]:
    """Count the rows of each field's known ids, and again without the ids of a single fold."""
    ends = np.cumsum([0, *(field.size for field in encoder.singles)])
    counts, seen_in = np.zeros(ends[-1], np.int64), np.zeros(ends[-1], np.uint16)
    for rows in own_chunks(encoded.codes):
        _count(encoded.codes.take(rows, axis=0), folds[rows], ends, counts, seen_in)
    group = process_group_of(encoded.codes)
    counts, seen_in = group.summed(counts), reduce(np.bitwise_or, group.gather(seen_in))
    counts[ends[:-1] + UNKNOWN] = 0
    across_folds = counts * (np.bitwise_count(seen_in) > 1)
    return [(counts[start:end], across_folds[start:end]) for start, end in pairwise(ends)]


@kernel
def _count(
    codes: NDArray[np.int32],
    folds: NDArray[np.uint8],
    starts: Counts,
    counts: Counts,
    seen_in: NDArray[np.uint16],
) -> None:
    for row, fold in enumerate(folds):
        for field in range(codes.shape[1]):
            entry = starts[field] + codes[row, field]
            counts[entry] += 1
            seen_in[entry] |= 1 << fold

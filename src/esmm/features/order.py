"""Going through an array on disk in the order of its values, with bounded memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import Rows, chunks
from esmm.features.store import writable
from esmm.runtime.files import Scratch

BUCKET_ROWS, SAMPLE_ROWS = 1 << 18, 1 << 16


def in_order(values: NDArray[Any], scratch: Scratch | None) -> Iterator[Rows]:
    """Yield the rows by ascending value, in buckets. Equal values are in one bucket.

    A counting sort puts the rows into buckets on disk, and each bucket is then sorted in memory.
    """
    if scratch is None or len(values) <= 2 * BUCKET_ROWS:
        yield from [values.argsort()] if len(values) else []
        return
    sample, count = np.sort(values[:: len(values) // SAMPLE_ROWS]), len(values) // BUCKET_ROWS
    edges = np.unique(sample[np.arange(1, count) * len(sample) // count])
    sizes = np.zeros(len(edges) + 1, np.int64)
    for chunk in chunks(len(values)):
        sizes += np.bincount(edges.searchsorted(values[chunk]), minlength=len(sizes))
    rows, ends = writable((len(values),), np.int64, scratch), sizes.cumsum() - sizes
    for chunk in chunks(len(values)):
        buckets = edges.searchsorted(values[chunk]).astype(np.uint16)
        counts = np.bincount(buckets, minlength=len(sizes))
        places = (ends - (counts.cumsum() - counts)).repeat(counts) + np.arange(len(buckets))
        rows[places] = chunk.start + buckets.argsort(kind="stable")
        ends += counts
    for bucket in np.split(rows, ends[:-1]):
        if len(bucket):
            yield bucket[values[bucket].argsort()]

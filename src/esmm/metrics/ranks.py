"""The rank of each score among the positives' scores, which gives AUC without sorting all rows."""

import numpy as np
from numpy.typing import NDArray

from esmm.jit import kernel

MOST_BUCKETS = 1 << 18
_SCORE_BITS = 32

Keys = NDArray[np.int64]


def keys_of(scores: NDArray[np.floating], groups: NDArray[np.int32] | None = None) -> Keys:
    """Integers that sort by group and then by score."""
    signed = scores.astype(np.float32, copy=False).view(np.int32)
    bits = signed.astype(np.int64) + 2**31
    if signed.min(initial=0) < 0:  # the bits of a negative float rise as it falls
        bits = np.where(signed < 0, 2**31 - bits, bits)
    return bits if groups is None else bits + (groups.astype(np.int64) << _SCORE_BITS)


def group_of(keys: Keys) -> NDArray[np.int64]:
    return keys >> _SCORE_BITS


class RankBins:
    """Bins that the positives' keys divide all keys into.

    Bin 2i + 1 holds the ties with the i-th lowest distinct key of the positives. Bin 2i holds the
    keys between that one and the one before it.
    """

    def __init__(self, positive_keys: Keys) -> None:
        self._keys = np.unique(positive_keys if len(positive_keys) else [0], sorted=True)
        self.size = 2 * len(self._keys) + 1
        # A table of equally wide buckets narrows each binary search to a few keys.
        span, buckets = int(self._keys[-1] - self._keys[0]), min(MOST_BUCKETS, self.size)
        self._shift = (span // buckets).bit_length()
        edges = self._keys[0] + (np.arange((span >> self._shift) + 2) << self._shift)
        self._bucket_starts = self._keys.searchsorted(edges)

    def of(self, keys: Keys) -> Keys:
        """Each key's bin."""
        _search(keys, self._keys, self._bucket_starts, self._shift, bins := np.empty_like(keys))
        return bins


@kernel
def _search(keys: Keys, sorted_keys: Keys, bucket_starts: Keys, shift: int, bins: Keys) -> None:
    for row in range(len(keys)):
        key = keys[row]
        bucket = min(max(key - sorted_keys[0], 0) >> shift, len(bucket_starts) - 2)
        low, high = bucket_starts[bucket], bucket_starts[bucket + 1]
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if sorted_keys[middle] < key else (low, middle)
        bins[row] = 2 * low + (low < len(sorted_keys) and sorted_keys[low] == key)

"""Where scores stand among the positives' scores, without sorting all rows."""

import numpy as np
from numpy.typing import NDArray

from esmm.jit import kernel

MOST_BUCKETS = 1 << 18

Keys = NDArray[np.int64]


def keys_of(scores: NDArray[np.floating], groups: NDArray[np.int32] | None = None) -> Keys:
    """Whole numbers in the order of the group and then of the score, which is not negative."""
    bits = scores.astype(np.float32, copy=False).view(np.int32).astype(np.int64)
    return bits if groups is None else bits + (groups.astype(np.int64) << 31)


class Ladder:
    """Rung 2i + 1 is the i-th lowest of the given keys, and rung 2i is all that lies just below."""

    def __init__(self, keys: Keys) -> None:
        self.levels = np.unique(keys, sorted=True) if len(keys) else np.zeros(1, np.int64)
        self.size = 2 * len(self.levels) + 1
        span, buckets = int(self.levels[-1] - self.levels[0]), min(MOST_BUCKETS, self.size)
        self._shift = (span // buckets).bit_length()
        edges = self.levels[0] + (np.arange((span >> self._shift) + 2) << self._shift)
        self._firsts = self.levels.searchsorted(edges)

    def rungs(self, keys: Keys) -> Keys:
        _climb(keys, self.levels, self._firsts, self._shift, rungs := np.empty_like(keys))
        return rungs


@kernel
def _climb(keys: Keys, levels: Keys, firsts: Keys, shift: int, rungs: Keys) -> None:
    for row in range(len(keys)):
        key = keys[row]
        bucket = min(max(key - levels[0], 0) >> shift, len(firsts) - 2)
        low, high = firsts[bucket], firsts[bucket + 1]
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if levels[middle] < key else (low, middle)
        rungs[row] = 2 * low + (low < len(levels) and levels[low] == key)

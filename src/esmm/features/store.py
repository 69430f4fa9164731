"""Arrays that grow on disk batch by batch, and are then read through memory maps."""

import math
import mmap
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import Ragged
from esmm.kinds.base import Vectors
from esmm.kinds.vector import vector_hashes
from esmm.runtime.files import Scratch, memory_map

IN_MEMORY = 1 << 22  # bytes
REMEMBERED_VECTORS = 1_000_000  # so that memory stays bounded where no vector comes twice


class ArrayFiles:
    """Several arrays, each in its own file. `append` must be called at least once."""

    def __init__(self, scratch: Scratch, count: int) -> None:
        self.files = [scratch.file() for _ in range(count)]
        self.layouts: list[tuple[np.dtype[Any], tuple[int, ...]]] = []
        self.lengths = [0] * count

    def append(self, arrays: Iterable[NDArray[Any]]) -> None:
        self.layouts = []
        for index, (file, array) in enumerate(zip(self.files, arrays, strict=True)):
            file.write(array.ravel().data)
            self.layouts.append((array.dtype, array.shape[1:]))
            self.lengths[index] += len(array)

    def finish(self) -> list[NDArray[Any]]:
        return [
            np.frombuffer(memory_map(file), dtype).reshape(length, *shape)
            for file, (dtype, shape), length in zip(
                self.files, self.layouts, self.lengths, strict=True
            )
        ]


def written(arrays: Iterable[NDArray[Any]], scratch: Scratch | None) -> NDArray[Any]:
    """Write pieces to disk end to end, and return them as one mapped array.

    Without `scratch`, they are few enough to be joined in memory.
    """
    if scratch is None:
        return np.concatenate(list(arrays))
    file = ArrayFiles(scratch, 1)
    for array in arrays:
        file.append([array])
    return file.finish()[0]


def writable(
    shape: tuple[int, ...], dtype: type[np.generic], scratch: Scratch | None
) -> NDArray[Any]:
    """An array of zeros on disk, for values that are written out of order."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if scratch is None or size <= IN_MEMORY:
        return np.zeros(shape, dtype)
    # Writing the zeros finds a full disk now. Through the map, that would kill the process.
    file, zeros = scratch.file(), bytes(IN_MEMORY)
    for _ in range(0, size, IN_MEMORY):
        file.write(zeros)
    file.flush()
    return np.frombuffer(mmap.mmap(file.fileno(), size), dtype).reshape(shape)


class VectorFile:
    """One column's long vectors on disk. A vector that an earlier batch had is not stored again."""

    def __init__(self, scratch: Scratch) -> None:
        self.values, self.owners = ArrayFiles(scratch, 1), ArrayFiles(scratch, 1)
        self.records: dict[int, int] = {}  # by the vector's hash

    def append(self, vectors: Vectors) -> None:
        used, of_row = np.unique(vectors.owners, return_inverse=True)
        values = vectors.values[used]
        hashes = vector_hashes(values)
        records = np.array([self.records.get(each, -1) for each in hashes.tolist()], np.int64)
        new = np.flatnonzero(records < 0)
        records[new] = self.values.lengths[0] + np.arange(len(new))
        if len(self.records) < REMEMBERED_VECTORS:
            self.records.update(zip(hashes[new].tolist(), records[new].tolist(), strict=True))
        self.values.append([values[new]])
        self.owners.append([records[of_row]])

    def finish(self) -> Vectors:
        return Vectors(*self.values.finish(), *self.owners.finish())


class RaggedFile:
    """One table's lists on disk. Shared lists are stored already, so only their owners are."""

    def __init__(self, scratch: Scratch) -> None:
        self.entries, self.owners = ArrayFiles(scratch, 3), ArrayFiles(scratch, 1)

    def append(self, lists: Ragged) -> None:
        self.last = lists
        if lists.owners is not None:
            self.owners.append([lists.owners])
            return
        codes, offsets, _ = self.entries.lengths
        ends = lists.offsets[1:] + codes if offsets else lists.offsets  # keep only the first 0
        self.entries.append([lists.codes, ends, lists.weights])

    def finish(self) -> Ragged:
        if self.last.owners is not None:
            return self.last._replace(owners=self.owners.finish()[0])
        return Ragged(self.last.fields, *self.entries.finish())

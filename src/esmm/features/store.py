"""Arrays that grow on disk batch by batch, and are then read through memory maps."""

import math
import mmap
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esmm.distributed import SINGLE_PROCESS, ProcessGroup
from esmm.features.encoded import CHUNK_ROWS, Ragged, Rows
from esmm.features.shards import own_chunks, process_group_of, sharded
from esmm.kinds.base import Vectors
from esmm.kinds.vector import vector_hashes
from esmm.runtime.files import Scratch, memory_map

IN_MEMORY = 1 << 22  # bytes
REMEMBERED_VECTORS = 1_000_000  # so that memory stays bounded where no vector comes twice


class ArrayFiles:
    """Several arrays, each in its own file. `append` must be called at least once.

    With a `group`, all its workers append the same rows, and each stores only its own.
    """

    def __init__(self, scratch: Scratch, count: int, group: ProcessGroup = SINGLE_PROCESS) -> None:
        self.files, self.scratch, self.group = (
            [scratch.file() for _ in range(count)],
            scratch,
            group,
        )
        self.layouts: list[tuple[np.dtype[Any], tuple[int, ...]]] = []
        self.lengths = [0] * count

    def append(self, arrays: Iterable[NDArray[Any]]) -> None:
        self.layouts = []
        for index, (file, array) in enumerate(zip(self.files, arrays, strict=True)):
            own = array
            if self.group.size > 1:
                own = array[self.group.owned(self.lengths[index] + np.arange(len(array)))]
            file.write(own.ravel().data)
            self.layouts.append((array.dtype, array.shape[1:]))
            self.lengths[index] += len(array)

    def finish(self) -> list[NDArray[Any]]:
        arrays, group = [], self.group
        for file, (dtype, shape), rows in zip(self.files, self.layouts, self.lengths, strict=True):
            own = np.frombuffer(memory_map(file), dtype).reshape(group.shard_length(rows), *shape)
            arrays.append(sharded(own, rows, group, self.scratch))
        return arrays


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


def computed(
    compute: Callable[[Rows], NDArray[Any]],
    like: NDArray[Any],
    scratch: Scratch | None,
    size: int = CHUNK_ROWS,
) -> NDArray[Any]:
    """Compute a value for each row of `like`. If that is sharded, each worker does its own rows."""
    group = process_group_of(like)
    if group.shard_length(len(like)):
        own = written(map(compute, own_chunks(like, size)), scratch)
    else:  # This worker has no rows, but needs the type and the shape.
        own = compute(np.arange(1))[:0]
    return sharded(own, len(like), group, scratch)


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

    def __init__(self, scratch: Scratch, group: ProcessGroup = SINGLE_PROCESS) -> None:
        self.entries, self.owners = ArrayFiles(scratch, 3), ArrayFiles(scratch, 1)
        self.scratch, self.group, self.rows = scratch, group, 0

    def append(self, lists: Ragged) -> None:
        self.last = lists
        if lists.owners is not None:
            self.owners.append([lists.owners])
            return
        first, self.rows = self.rows, self.rows + lists.records
        if self.group.size > 1:
            lists, _ = lists.take(self.group.own(np.arange(first, self.rows)) - first)
        codes, offsets, _ = self.entries.lengths
        ends = lists.offsets[1:] + codes if offsets else lists.offsets  # keep only the first 0
        self.entries.append([lists.codes, ends, lists.weights])

    def finish(self) -> Ragged:
        if self.last.owners is not None:
            return self.last._replace(owners=self.owners.finish()[0])
        own = Ragged(self.last.fields, *self.entries.finish())
        return sharded(own, self.rows, self.group, self.scratch)

"""Arrays that grow on disk batch by batch, and are then read through memory maps."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import Ragged
from esmm.runtime.files import Scratch, mapped


class ArrayFiles:
    """Several arrays with a file each. All must be appended to at least once."""

    def __init__(self, scratch: Scratch, count: int) -> None:
        self.files = [scratch.file() for _ in range(count)]
        self.forms: list[tuple[np.dtype[Any], tuple[int, ...]]] = []
        self.lengths = [0] * count

    def append(self, arrays: Iterable[NDArray[Any]]) -> None:
        self.forms = []
        for index, (file, array) in enumerate(zip(self.files, arrays, strict=True)):
            file.write(array.ravel().data)
            self.forms.append((array.dtype, array.shape[1:]))
            self.lengths[index] += len(array)

    def finish(self) -> list[NDArray[Any]]:
        return [
            np.frombuffer(mapped(file), dtype).reshape(length, *shape)
            for file, (dtype, shape), length in zip(
                self.files, self.forms, self.lengths, strict=True
            )
        ]


def written(arrays: Iterable[NDArray[Any]], scratch: Scratch) -> NDArray[Any]:
    """One array on disk, from its pieces."""
    file = ArrayFiles(scratch, 1)
    for array in arrays:
        file.append([array])
    return file.finish()[0]


class RaggedFile:
    """One table's lists. Of shared lists, which are stored already, only the owners are added."""

    def __init__(self, scratch: Scratch) -> None:
        self.own, self.owners = ArrayFiles(scratch, 3), ArrayFiles(scratch, 1)

    def append(self, lists: Ragged) -> None:
        self.last = lists
        if lists.owners is not None:
            self.owners.append([lists.owners])
            return
        entries, offsets, _ = self.own.lengths
        ends = lists.offsets[1:] + entries if offsets else lists.offsets  # one leading zero
        self.own.append([lists.codes, ends, lists.weights])

    def finish(self) -> Ragged:
        if self.last.owners is not None:
            return self.last._replace(owners=self.owners.finish()[0])
        return Ragged(self.last.fields, *self.own.finish())

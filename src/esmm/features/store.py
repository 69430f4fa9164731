"""Arrays that grow on disk batch by batch, and are then read through memory maps."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import Ids
from esmm.files import Scratch, mapped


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


class IdsFile:
    """One table's ids. Of shared lists, which are stored already, only the owners are added."""

    def __init__(self, scratch: Scratch) -> None:
        self.scratch = scratch
        self.arrays: ArrayFiles | None = None
        self.entries = 0

    def append(self, ids: Ids) -> None:
        parts: dict[str, Any] = {"codes": ids.codes}
        if ids.owners is not None:
            parts = {"owners": ids.owners}
        elif ids.offsets is not None:
            # The leading zero is written once.
            offsets = ids.offsets if self.arrays is None else ids.offsets[1:] + self.entries
            parts |= {"offsets": offsets, "weights": ids.weights}
            self.entries += len(ids.codes)
        self.arrays = self.arrays or ArrayFiles(self.scratch, len(parts))
        self.arrays.append(parts.values())
        self.last, self.names = ids, list(parts)

    def finish(self) -> Ids:
        assert self.arrays is not None
        stored: dict[str, Any] = dict(zip(self.names, self.arrays.finish(), strict=True))
        return self.last._replace(**stored)

"""Bringing a batch to the device that trains on it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from esmm.features.encoded import Rows, chunks

SHARE_OF_MEMORY = 0.5  # of what is free on a GPU, for the encoded rows

Taker = Callable[[NDArray[Any]], Tensor]


class Placement:
    """A GPU keeps the encoded log's arrays, as far as they fit. A step then sends row numbers."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.room = device, 0 if device.type == "cpu" else math.inf
        if device.type == "cuda":
            self.room = SHARE_OF_MEMORY * torch.cuda.mem_get_info(device)[0]
        self._kept: dict[int, tuple[NDArray[Any], Tensor]] = {}  # by `id`, which the array holds

    def tensor(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":  # only from pinned memory does a copy not make the host wait
            tensor = tensor.pin_memory()
        return tensor if self.device.type == "cpu" else tensor.to(self.device, non_blocking=True)

    def taker(self, rows: Rows) -> Taker:
        """What takes these rows from an array that won't change."""
        places = self.tensor(rows)

        def take(array: NDArray[Any]) -> Tensor:
            if id(array) not in self._kept and array.nbytes < self.room:
                self._keep(array)
            if id(array) in self._kept:
                return self._kept[id(array)][1].index_select(0, places)
            return self.tensor(array[rows])

        return take

    def _keep(self, array: NDArray[Any]) -> None:
        whole = torch.tensor(array[:0], device=self.device).new_empty(array.shape)
        for at in chunks(len(array)):
            whole[at] = torch.tensor(array[at], device=self.device)
        self._kept[id(array)] = array, whole
        self.room -= array.nbytes

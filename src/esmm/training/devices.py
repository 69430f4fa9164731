"""Choosing the device to train on, and bringing each batch to it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from esmm.distributed import current_process_group
from esmm.errors import SettingsError
from esmm.features.encoded import Rows, chunks
from esmm.features.shards import local_part, process_group_of
from esmm.runtime import progress
from esmm.settings import Settings

SHARE_OF_MEMORY = 0.5  # of what is free on a GPU, for the encoded rows

Taker = Callable[[NDArray[Any]], Tensor]


def device_of(settings: Settings) -> torch.device:
    """This worker's device. All workers must ask together, and get the same type of device.

    NCCL can't share a GPU between workers, so "auto" is the CPU unless each can have one.
    """
    if settings.device == "cpu":
        return torch.device("cpu")
    process_group = current_process_group()
    problem = next(
        filter(None, process_group.gather(_gpu_problem(settings.device, process_group.local_rank))),
        None,
    )
    if problem is None:
        return torch.device(
            "cuda", int(settings.device.partition(":")[2] or process_group.local_rank)
        )
    if settings.device == "auto":
        return torch.device("cpu")
    raise SettingsError(problem)


def _gpu_problem(name: str, local_rank: int) -> str | None:
    gpus, index = _gpu_count(), name.partition(":")[2]
    if int(index or 0) >= gpus:
        return f"PyTorch finds no device {name!r} here. Use --device cpu."
    if index and local_rank:
        return f"Workers can't share {name!r}. Use --device cuda, which gives each its own GPU."
    if local_rank >= gpus:
        return (
            f"Each worker needs its own GPU, and PyTorch finds {gpus} here. Use --workers {gpus} "
            "(--nproc-per-node under torchrun), or --device cpu."
        )
    return None


def _gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


@contextmanager
def on_device(settings: Settings) -> Iterator[torch.device]:
    """Yield this worker's device. A GPU is made the current one, and the caller's is restored.

    Otherwise NCCL and pinned memory would open a context on GPU 0 for every worker.
    """
    device = device_of(settings)
    if settings.device == "auto" and device.type == "cpu" and _gpu_count():
        progress.notice("There are more workers than GPUs, so training runs on the CPU.")
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        yield device


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether it is a CPU with instructions for bfloat16 products."""
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class Placement:
    """A GPU keeps the encoded log's arrays, as far as they fit. A step then sends row numbers."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.room = device, 0 if device.type == "cpu" else math.inf
        if device.type == "cuda":
            self.room = SHARE_OF_MEMORY * torch.cuda.mem_get_info(device)[0]
        self._kept: dict[int, tuple[NDArray[Any], Tensor]] = {}  # by the array's `id`

    def tensor(self, array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.device.type == "cuda":  # only from pinned memory does a copy not make the host wait
            tensor = tensor.pin_memory()
        return tensor if self.device.type == "cpu" else tensor.to(self.device, non_blocking=True)

    def taker(self, rows: Rows) -> Taker:
        """Return a function that selects these rows from an array, which must never change."""
        places = self.tensor(rows)

        def take(array: NDArray[Any]) -> Tensor:
            if (group := process_group_of(array)).size > 1:
                assert len(group.own(rows)) == len(rows)
                return self.taker(group.places_in_shard(rows))(local_part(array))
            if id(array) not in self._kept and array.nbytes < self.room:
                self._keep(array)
            if id(array) in self._kept:
                return self._kept[id(array)][1].index_select(0, places)
            return self.tensor(array[rows])

        return take

    def _keep(self, array: NDArray[Any]) -> None:
        whole = torch.tensor(array[:0], device=self.device).new_empty(array.shape)
        for chunk in chunks(len(array)):
            whole[chunk] = torch.tensor(array[chunk], device=self.device)
        self._kept[id(array)] = array, whole
        self.room -= array.nbytes

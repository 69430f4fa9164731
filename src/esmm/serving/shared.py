"""What the worker processes of one server share. It is made before they are forked."""

import ctypes
import mmap
import multiprocessing
from contextlib import AbstractContextManager, nullcontext
from typing import Any


class _Counters(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in ("last_batch", "journal_bytes", "in_snapshot", "bytes_since_snapshot")
    ]


class Shared:
    """Counters in shared memory, so that a request can check for new events at no cost."""

    def __init__(self, workers: int = 1) -> None:
        self.workers = workers
        self.counters: Any = _Counters.from_buffer(mmap.mmap(-1, ctypes.sizeof(_Counters)))
        # For each worker, the last batch of events that its history has.
        self.observed = memoryview(mmap.mmap(-1, 8 * workers)).cast("q")
        self.lock: AbstractContextManager[Any] = (  # held by whoever changes the counters
            multiprocessing.get_context("fork").Lock() if workers > 1 else nullcontext()
        )

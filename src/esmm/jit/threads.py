"""Kernels whose `numba.prange` loops run on PyTorch's threads in training, and else on one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from types import FunctionType
from typing import Any, cast

import numba

from esmm.jit import Kernel, compiled
from esmm.runtime.cores import was_forked

# Reordered sums let loops vectorise; the full fastmath set would also assume no NaN.
_FASTMATH = {"reassoc", "contract"}


class _Caller(threading.local):
    threads = 1


_caller = _Caller()


def threads() -> int:
    """How many the caller's kernels run on."""
    return _caller.threads


@contextmanager
def on_pytorchs_threads() -> Iterator[None]:
    import torch

    before, wanted = _caller.threads, torch.get_num_threads()
    _caller.threads = 1 if was_forked() else min(wanted, numba.config.NUMBA_NUM_THREADS)
    if _caller.threads > 1:
        numba.set_num_threads(_caller.threads)
        # The two share one OpenMP pool, and Numba resets its size when it first starts.
        torch.set_num_threads(wanted)
    try:
        yield
    finally:
        _caller.threads = before


def parallel_kernel(function: Kernel) -> Kernel:
    """Scoring takes the version for one thread, which is safe on any thread and after a fork."""
    twin = FunctionType(function.__code__, function.__globals__)
    twin.__qualname__ = f"{function.__qualname__}_on_threads"  # Numba's cache goes by the name
    alone = compiled(function, fastmath=_FASTMATH)
    together = compiled(twin, fastmath=_FASTMATH, parallel=True)

    @wraps(function)
    def launch(*arguments: Any) -> object:
        return (alone if _caller.threads == 1 else together)(*arguments)

    return cast(Kernel, launch)

"""Parallel kernels, which use PyTorch's threads during training and one thread otherwise."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from types import FunctionType
from typing import Any, cast

import numba

from esmm.jit import Kernel, compiled
from esmm.runtime.cores import was_forked

# Reordering sums lets loops vectorise. The full fastmath set would also assume there is no NaN.
_FASTMATH = {"reassoc", "contract"}


class _ThreadState(threading.local):
    threads = 1


_state = _ThreadState()


def threads() -> int:
    """Return the number of threads that kernels use when this thread calls them."""
    return _state.threads


@contextmanager
def on_torch_threads() -> Iterator[None]:
    """Within the block, run `numba.prange` loops on as many threads as PyTorch uses."""
    import torch

    previous, torch_threads = _state.threads, torch.get_num_threads()
    _state.threads = 1 if was_forked() else min(torch_threads, numba.config.NUMBA_NUM_THREADS)
    if _state.threads > 1:
        numba.set_num_threads(_state.threads)
        # Numba and PyTorch share one OpenMP pool, and Numba resets its size when it first starts.
        torch.set_num_threads(torch_threads)
    try:
        yield
    finally:
        _state.threads = previous


def parallel_kernel(function: Kernel) -> Kernel:
    """Compile a serial and a parallel version of a kernel, and choose between them on each call.

    Scoring uses the serial version, which is safe on any thread and after a fork.
    """
    copy = FunctionType(function.__code__, function.__globals__)
    copy.__qualname__ = f"{function.__qualname__}_on_threads"  # Numba caches by name.
    serial = compiled(function, fastmath=_FASTMATH)
    parallel = compiled(copy, fastmath=_FASTMATH, parallel=True)

    @wraps(function)
    def launch(*arguments: Any) -> object:
        return (serial if _state.threads == 1 else parallel)(*arguments)

    return cast(Kernel, launch)

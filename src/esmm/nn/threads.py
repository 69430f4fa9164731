"""Kernels that run on PyTorch's own threads."""

import threading
from functools import wraps
from typing import Any, cast

import numba
import torch

from esmm.jit import Kernel, compiled

_of_caller = threading.local()  # Numba keeps its count of threads for each caller


def parallel_kernel(function: Kernel) -> Kernel:
    """As `esmm.jit.kernel`, with `numba.prange` loops spread over as many threads as PyTorch's."""
    # Reordered sums let loops vectorise; the full fastmath set would also assume no NaN.
    kernel = compiled(function, parallel=True, fastmath={"reassoc", "contract"})

    @wraps(function)
    def launch(*arguments: Any) -> object:
        if getattr(_of_caller, "threads", 0) != (threads := torch.get_num_threads()):
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            # The two share one OpenMP pool, and Numba resets its size when it first starts.
            torch.set_num_threads(threads)
            _of_caller.threads = threads
        return kernel(*arguments)

    return cast(Kernel, launch)


def has_kernels(tensor: torch.Tensor) -> bool:
    """Elsewhere, and in an exported graph, the same work is done in tensor operations."""
    return tensor.is_cpu and not torch.compiler.is_exporting()

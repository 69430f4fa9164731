"""How the per-row kernels are compiled."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba
from numba.extending import register_jitable

Kernel = TypeVar("Kernel", bound=Callable[..., object])


def kernel(function: Kernel) -> Kernel:
    """Compile on first use, and keep the result between runs."""
    return cast(Kernel, numba.njit(function, cache=True, nogil=True, error_model="numpy"))


def inlined(function: Kernel) -> Kernel:
    """A plain function that kernels can call too."""
    return cast(Kernel, register_jitable(error_model="numpy")(function))


def parallel_kernel(function: Kernel) -> Kernel:
    """As `kernel`, with `numba.prange` loops spread over threads."""
    # Reordered sums let loops vectorise; the full fastmath set would also assume no NaN.
    options = {"parallel": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
    return cast(Kernel, numba.njit(function, cache=True, nogil=True, **options))

"""How the per-row kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

from esmm.jit.cache import keep_between_runs
from esmm.jit.fingerprint import source_hash

Kernel = TypeVar("Kernel", bound=Callable[..., object])


def kernel(function: Kernel) -> Kernel:
    """Compile on first use, and keep the result between runs."""
    return compiled(function)


def inlined(function: Kernel) -> Kernel:
    """A plain function that kernels can call too."""
    source_hash(function.__code__.co_filename)
    return cast(Kernel, register_jitable(error_model="numpy", forceinline=True)(function))


def compiled(function: Kernel, **options: Any) -> Kernel:
    source_hash(function.__code__.co_filename)
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", **options)
    keep_between_runs(dispatcher)
    return cast(Kernel, dispatcher)

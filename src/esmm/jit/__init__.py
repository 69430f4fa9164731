"""Decorators that compile per-row kernels with Numba."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

from esmm.jit.cache import enable_disk_cache
from esmm.jit.fingerprint import source_hash

Kernel = TypeVar("Kernel", bound=Callable[..., object])


def kernel(function: Kernel) -> Kernel:
    """Compile a function on its first call, and cache the machine code between runs."""
    return compiled(function)


def inlined(function: Kernel) -> Kernel:
    """Let kernels call and inline a function, which also remains ordinary Python."""
    source_hash(function.__code__.co_filename)
    return cast(Kernel, register_jitable(error_model="numpy", forceinline=True)(function))


def compiled(function: Kernel, **options: Any) -> Kernel:
    """Do what `kernel` does, with further options for `numba.njit`."""
    source_hash(function.__code__.co_filename)
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", **options)
    enable_disk_cache(dispatcher)
    return cast(Kernel, dispatcher)

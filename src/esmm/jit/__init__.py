"""How the per-row kernels are compiled."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.extending import register_jitable

from esmm import progress

Kernel = TypeVar("Kernel", bound=Callable[..., object])


def kernel(function: Kernel) -> Kernel:
    """Compile on first use, and keep the result between runs."""
    return compiled(function)


def inlined(function: Kernel) -> Kernel:
    """A plain function that kernels can call too."""
    return cast(Kernel, register_jitable(error_model="numpy", forceinline=True)(function))


def compiled(function: Kernel, **options: Any) -> Kernel:
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", **options)
    # Where neither the install nor the user's cache folder can be written, each run compiles.
    with suppress(RuntimeError):
        dispatcher.enable_caching()
    return cast(Kernel, dispatcher)


class _FirstRun(event.Listener):  # type: ignore[misc]
    told = False

    def on_start(self, compiling: Any) -> None:
        is_ours = compiling.data["dispatcher"].py_func.__module__.startswith("esmm.")
        if is_ours and not self.told and progress.is_shown():
            self.told = True
            progress.notice("Compiling kernels for this processor. Later runs start sooner.")

    def on_end(self, _: Any) -> None:
        pass


event.register("numba:compile", _FirstRun())

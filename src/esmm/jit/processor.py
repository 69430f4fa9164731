"""The processor that Numba compiles for, which its environment variables can set to another."""

from contextlib import suppress
from functools import cache

import numba
from llvmlite import binding


def cpu_name() -> str:
    return str(numba.config.CPU_NAME or binding.get_host_cpu_name())


@cache
def cpu_features() -> tuple[str, ...]:
    """The instruction sets that kernels may use, such as "avx2"."""
    features = numba.config.CPU_FEATURES  # "" under NUMBA_CPU_NAME=generic
    if features is not None:
        return tuple(name[1:] for name in features.split(",") if name.startswith("+"))
    with suppress(RuntimeError):  # LLVM can't tell on every system
        return tuple(
            name
            for name, is_present in sorted(binding.get_host_cpu_features().items())
            if is_present and (numba.config.ENABLE_AVX or not name.startswith("avx"))
        )
    return ()

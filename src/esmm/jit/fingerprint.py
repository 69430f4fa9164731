"""A hash of everything that a kernel's machine code depends on, including the processor.

Numba hashes only the kernel's own file. But it also compiles in the functions that the kernel calls
and the constants that it reads, which may come from other files or depend on the processor.
"""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from llvmlite import binding


def cpu_name() -> str:
    """Return the processor that Numba compiles for, which NUMBA_CPU_NAME can override."""
    return str(numba.config.CPU_NAME or binding.get_host_cpu_name())


@cache
def cpu_features() -> tuple[str, ...]:
    """Return the instruction sets that kernels may use, such as "avx2"."""
    features = numba.config.CPU_FEATURES  # This is "" under NUMBA_CPU_NAME=generic.
    if features is not None:
        return tuple(name[1:] for name in features.split(",") if name.startswith("+"))
    with suppress(RuntimeError):  # LLVM can't detect the features on every system.
        return tuple(
            name
            for name, is_present in sorted(binding.get_host_cpu_features().items())
            if is_present and (numba.config.ENABLE_AVX or not name.startswith("avx"))
        )
    return ()


@cache
def source_hash(path: str | Path) -> bytes:
    """Hash a source file. Call this on import, since an upgrade may later replace the file."""
    return hashlib.sha256(Path(path).read_bytes()).digest()


# These files set the compiler's options and define the vector instructions.
_COMPILER_SOURCES = [
    source_hash(Path(__file__).with_name(name))
    for name in ("__init__.py", "threads.py", "vectors.py")
]


def fingerprint(function: FunctionType, signature: object) -> str:
    versions = numba.__version__, np.__version__, sys.implementation.cache_tag, sys.platform
    target = repr((versions, cpu_name(), cpu_features(), signature)).encode()
    parts = [target, *_COMPILER_SOURCES, *_dependencies(function, set())]
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:24]


def _dependencies(function: FunctionType, seen: set[FunctionType]) -> Iterator[bytes]:
    """Yield the source hash of `function`, and of the functions and constants that it uses."""
    if function in seen:
        return
    seen.add(function)
    yield source_hash(function.__code__.co_filename)
    package = _package(function.__globals__)
    for value in _globals_used(function, package):
        value = getattr(value, "py_func", value)  # This unwraps another kernel.
        if isinstance(value, FunctionType) and _package(value.__globals__) == package:
            yield from _dependencies(value, seen)
        elif isinstance(value, np.ndarray):
            yield repr((value.dtype, value.shape)).encode() + value.tobytes()
        elif isinstance(value, int | float | str | bytes | tuple | np.generic):
            yield repr(value).encode()


def _globals_used(function: FunctionType, package: str) -> Iterator[Any]:
    """Yield the globals that `function` reads, including module attributes like `times.DAY`."""
    names = sorted(set(_names(function.__code__)))
    for value in (function.__globals__.get(name) for name in names):
        if isinstance(value, ModuleType) and _package(vars(value)) == package:
            yield from (vars(value).get(name) for name in names)
        else:
            yield value


def _package(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):  # This is a comprehension or an inner function.
            yield from _names(constant)

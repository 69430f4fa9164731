"""Limits on the number of threads that PyTorch, Arrow and Numba start.

This module runs before those libraries are imported, so it must not import them.
"""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

QUOTA = Path("/sys/fs/cgroup/cpu.max")

_IMPORTING_PROCESS = os.getpid()


def limit_spinning() -> None:
    """Make OpenMP's idle threads sleep soon. On shared cores, they would starve the busy ones."""
    os.environ.setdefault("GOMP_SPINCOUNT", "1500")


def respect_cpu_quota() -> None:
    """Limit the thread count to the container's CPU quota, which PyTorch and Arrow don't see.

    Both libraries read OMP_NUM_THREADS when they are imported, and the kernels follow PyTorch.
    """
    if sys.platform != "linux":  # Only Linux has control groups and `sched_getaffinity`.
        return
    with suppress(OSError, ValueError):  # There is no control group, or the quota is "max".
        quota, period = map(int, QUOTA.read_text().split())
        if (cores := math.ceil(quota / period)) < len(os.sched_getaffinity(0)):
            os.environ.setdefault("OMP_NUM_THREADS", str(cores))


def was_forked() -> bool:
    """Whether this process was forked, and so must limit OpenMP to one thread.

    A fork copies GNU OpenMP's record of its threads but not the threads, so a parallel loop in the
    child would wait for them forever.
    """
    if os.getpid() != _IMPORTING_PROCESS:
        return True
    # The fork may also have come before this package was imported.
    multiprocessing = sys.modules.get("multiprocessing")
    return (
        multiprocessing is not None
        and multiprocessing.parent_process() is not None
        and multiprocessing.get_start_method(allow_none=True) == "fork"
    )

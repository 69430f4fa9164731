"""How many threads the libraries start."""

import math
import os
import sys
from contextlib import suppress
from pathlib import Path

QUOTA = Path("/sys/fs/cgroup/cpu.max")

_IMPORTING_PROCESS = os.getpid()


def keep_to_quota() -> None:
    """PyTorch and Arrow see a process's affinity, but not a container's share of the CPUs.

    Both read OMP_NUM_THREADS as they are imported, and the kernels follow PyTorch.
    """
    if sys.platform != "linux":  # only Linux has control groups and `sched_getaffinity`
        return
    with suppress(OSError, ValueError):  # no control group, or a quota of "max"
        quota, period = map(int, QUOTA.read_text().split())
        if (cores := math.ceil(quota / period)) < len(os.sched_getaffinity(0)):
            os.environ.setdefault("OMP_NUM_THREADS", str(cores))


def was_forked() -> bool:
    """Whether this process must keep OpenMP to one thread.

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

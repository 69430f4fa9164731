"""How many threads the libraries start."""

import math
import os
from contextlib import suppress
from pathlib import Path

QUOTA = Path("/sys/fs/cgroup/cpu.max")


def keep_to_quota() -> None:
    """PyTorch and Arrow see a process's affinity, but not a container's share of the CPUs.

    Both read OMP_NUM_THREADS as they are imported, and the kernels follow PyTorch.
    """
    with suppress(OSError, ValueError):  # no control group, or a quota of "max"
        quota, period = map(int, QUOTA.read_text().split())
        if (cores := math.ceil(quota / period)) < len(os.sched_getaffinity(0)):
            os.environ.setdefault("OMP_NUM_THREADS", str(cores))

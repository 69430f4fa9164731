"""Jobs for the tests of several workers. They live here so that each worker can import them."""

from concurrent.futures import ThreadPoolExecutor

import torch

from esmm.distributed import current_process_group
from esmm.runtime import progress


def warn_alike_and_apart():
    progress.warn("Every worker saw this.")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(progress.warn, f"Worker {current_process_group().rank} saw this.").result()


def exhaust_the_helper():
    process_group = current_process_group()
    process_group.gather(len(torch.empty(1 if process_group.is_leader else 2**53)))

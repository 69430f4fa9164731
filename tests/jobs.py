"""Work for several workers, which must be able to import it."""

from concurrent.futures import ThreadPoolExecutor

import torch

from esmm import progress
from esmm.team import current_team


def warn_alike_and_apart():
    progress.warn("Every worker saw this.")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(progress.warn, f"Worker {current_team().rank} saw this.").result()


def exhaust_the_helper():
    team = current_team()
    team.gather(len(torch.empty(1 if team.leads else 2**53)))

"""Jobs for the tests of several workers. They live here so that each worker can import them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from helpers import fit

from esmm.data.log import Log
from esmm.distributed import current_process_group
from esmm.features.shards import local_part
from esmm.nn.embeddings import Bags, Table
from esmm.nn.sparse_adagrad import sparse_adagrad
from esmm.runtime import progress
from esmm.runtime.workspace import workspace
from esmm.settings import Settings
from esmm.training.averaging import Averager
from esmm.training.derived import with_derived_inputs
from esmm.training.preparation import prepare


def warn_alike_and_apart():
    progress.warn("Every worker saw this.")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(progress.warn, f"Worker {current_process_group().rank} saw this.").result()


def exhaust_the_helper():
    process_group = current_process_group()
    process_group.gather(len(torch.empty(1 if process_group.is_leader else 2**53)))


def training_inputs(log, rows, **settings):
    """Return what the leader alone reads of `rows`, and how many rows each worker stores."""
    group, settings = current_process_group(), Settings(quiet=True, statistics=False, **settings)
    with workspace(settings) as scratch:
        prepared = prepare(Log.open(log, settings), settings, scratch)
        dataset = with_derived_inputs(prepared, None, settings, scratch).dataset
        features = dataset.features
        arrays = features.codes, features.numbers, features.history, features.request
        stored = {len(local_part(array)) for array in arrays}
        stored.add(local_part(features.lists[0]).records)
        taken = group.from_leader(lambda: features.take(rows))
        return taken, np.array(dataset.folds), prepared.learned, group.gather(stored)


def averaged_weights():
    """Both workers change row 0, only the second changes row 1, and neither changes row 2."""
    group, table = current_process_group(), Table([3], dim=1, members=1)
    adagrad, dense = sparse_adagrad(table), torch.tensor([10.0 * group.rank])
    adagrad.weight[:] = 7
    averager = Averager(group, [adagrad])
    averager.start()
    bags = Bags(torch.arange(group.rank + 1, dtype=torch.int32)[:, None])
    adagrad.update(bags, torch.tensor([[[2.0]], [[-4.0], [3.0]]][group.rank]), rate=1)
    averager.note([bags])
    averager.average([dense])
    return group.gather([*dense.tolist(), *adagrad.weight.flatten().tolist()])


def fit_all(cases):
    return [fit(log, **settings) for log, settings in cases]


def in_turn(*jobs):
    """Starting a worker takes seconds, so several jobs share one."""
    return [job() for job in jobs]

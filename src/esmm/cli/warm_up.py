"""`esmm warm-up` compiles the kernels, by running every kind of job on a small simulated log."""

import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from esmm.estimator import ESMM, load
from esmm.runtime import progress
from esmm.simulation.simulator import simulate

ROWS, LATER_ROWS = 4000, 2500
QUICK = {"quiet": True, "epochs": 1, "members": 1}


def warm_up() -> None:
    log = _log()
    with tempfile.TemporaryDirectory() as folder, progress.warnings_to(lambda _: None):
        stored, later = Path(folder, "model.esmm"), Path(folder, "later.parquet")
        pq.write_table(log[ROWS:], later)
        # Some kernels have one version for a single thread and another for several.
        for threads in sorted({1, torch.get_num_threads()}):
            torch.set_num_threads(threads)
            ESMM(preset="paper", ignore="request", **QUICK).fit(log[:ROWS]).predict(later)
            ESMM(request="request", **QUICK).fit(log[:ROWS]).save(stored)
        # Trees are kept only if they gain, as they do beside a network that learns nothing.
        trees = ESMM(ignore="request", statistics=False, learning_rate=1e-9, **QUICK)
        trees.fit(log[:ROWS]).explain(log[-10:])
        ESMM(init=stored, quiet=True).fit(later)
        model = load(stored)
        if find_spec("fastapi"):
            from esmm.serving.served import Served

            Served(stored)
        model.evaluate(later, history=later, quiet=True)
        model.explain(log[-10:], quiet=True)
        model.observe(later, quiet=True)
        for rows in later, log[-10:]:
            model.predict(rows, quiet=True)


def _log() -> pa.Table:
    log, _ = simulate(
        ROWS + LATER_ROWS, users=300, items=150, ctr=0.3, cvr=0.3,
        realistic=True, histories=True, titles=True, vectors=64,
    )  # fmt: skip
    signal = log["click"].to_numpy() + np.random.default_rng(0).normal(size=len(log))
    log = log.append_column("signal", pa.array(signal))
    return log.append_column("request", pa.array(np.arange(len(log)) // 5))

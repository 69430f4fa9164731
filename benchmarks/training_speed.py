"""Training rows a second beside DeepCTR-Torch's `fit`, for the same network in the same run.

Usage: python benchmarks/training_speed.py [ROWS]
"""

import statistics
import sys
import time
import types

import numpy as np
import pandas as pd
import torch

import esmm

# DeepCTR-Torch asks PyPI for its newest version on import, unless this stands in first.
sys.modules["deepctr_torch.utils"] = types.SimpleNamespace(check_version=lambda version: None)
from deepctr_torch.inputs import SparseFeat  # noqa: E402
from deepctr_torch.models import ESMM as DeepCtrESMM  # noqa: E402, N811

SIZES = [200_000, 80_000, 15_000, 4_000, 600, 200, 100, 40, 24, 12, 10, 8, 7, 3]  # 300,000 ids
FIELDS = [f"field_{index}" for index in range(len(SIZES))]
DIM, HIDDEN, BATCH, REPEATS = 16, (256, 128), 4096, 3


def make_log(rows):
    rng = np.random.default_rng(0)
    codes = {
        name: (size * rng.random(rows) ** 2).astype(int)
        for name, size in zip(FIELDS, SIZES, strict=True)
    }
    click = rng.random(rows) < 0.05 + 0.1 * (codes["field_5"] % 2)
    conversion = click & (rng.random(rows) < 0.05 + 0.1 * (codes["field_6"] % 2))
    return pd.DataFrame(codes | {"click": click.astype(int), "conversion": conversion.astype(int)})


def time_esmm(log):
    """The training loop with its validations, and all of `fit` from raw values."""
    # The paper's preset leaves the same network as the peer's: embeddings under two towers.
    model = esmm.ESMM(
        preset="paper", dim=DIM, hidden=HIDDEN, batch_size=BATCH, epochs=1, quiet=True
    )
    started = time.perf_counter()
    summary = model.fit(log, categorical=FIELDS, min_count=1, device="cpu").summary_
    return 0.9 * len(log) / summary.history.rows_per_second, time.perf_counter() - started


def time_deepctr(log):
    """`fit` alone, on ids that are encoded already, with no validation and no metrics."""
    features = [SparseFeat(name, size, DIM) for name, size in zip(FIELDS, SIZES, strict=True)]
    model = DeepCtrESMM(
        features,
        tower_dnn_hidden_units=HIDDEN,
        l2_reg_embedding=0,
        l2_reg_linear=0,
        task_names=("click", "conversion"),
    )
    model.compile("adam", ["binary_crossentropy"] * 2)
    inputs = {name: log[name].to_numpy() for name in FIELDS}
    labels = log[["click", "conversion"]].to_numpy(copy=True)
    started = time.perf_counter()
    model.fit(inputs, labels, batch_size=BATCH, epochs=1, verbose=0)
    return time.perf_counter() - started


def main(rows):
    log = make_log(rows)
    trained = log[: rows * 9 // 10]  # esmm holds a tenth out
    time_esmm(log[:20_000])  # compiles the kernels
    time_deepctr(log[:20_000])
    runs = [(*time_esmm(log), time_deepctr(trained)) for _ in range(REPEATS)]
    rates = [len(trained) / statistics.median(times) for times in zip(*runs, strict=True)]
    print(f"{len(trained):,} rows, {torch.get_num_threads()} threads, median of {REPEATS} runs")
    names = "esmm, training loop", "esmm, all of fit", "DeepCTR-Torch, fit"
    for name, rate in zip(names, rates, strict=True):
        print(f"{name:<22}{rate:>10,.0f} rows/s{rate / rates[-1]:>6.1f}x")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)

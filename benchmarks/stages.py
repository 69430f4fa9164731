"""What the additive model, the network and the trees each add to the test AUC of the real logs.

Usage: python benchmarks/stages.py DATA_FOLDER [--logs NAME ...] [--seeds N]

Each model is trained once, with its defaults. It is then scored with the later stages taken out,
which no public setting does, so this script reaches into the model.
"""

import argparse
from pathlib import Path

import logs
import numpy as np
import pandas as pd
import timed_logs
from history import score_esmm
from results import compute_metrics, fit_esmm, pctr_and_pcvr

TIMED = {log.__name__: log for log in timed_logs.REAL}
TIMELESS = ["criteo", "coat", "hillstrom", "twelve_numbers"]
AUCS = ["ctr auc", "cvr auc", "ctcvr auc"]


def remove_trees(model):
    if model.trees:
        weights = model.weights["calibration"] / (1 - model.trees.shares[:, None]).clip(1e-6)
        model.trees = None
        model.set_weights(model.weights | {"calibration": weights}, model.target_statistics)


def remove_network(model):
    weights = np.tile(np.float32([0, 1, 0]), (len(model.goals), 1))
    model.set_weights(model.weights | {"calibration": weights}, model.target_statistics)


def measure(split, seed):
    settings = getattr(split, "settings", {}) | {"request": split.request}
    estimator = fit_esmm("esmm", split.train, seed, **settings)
    test = split.test.drop(columns="hour", errors="ignore")
    modes = [mode for mode in getattr(split, "modes", ["frozen"]) if mode != "daily"]
    stages = {"and trees": None, "and network": remove_trees, "additive": remove_network}
    for stage, remove in stages.items():
        if remove:
            remove(estimator._model)
        for mode in modes:
            scores = pctr_and_pcvr(score_esmm(estimator, test, mode))
            yield {"mode": mode, "stage": stage} | compute_metrics(split, *scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--logs", nargs="+", default=[*TIMED, *TIMELESS])
    parser.add_argument("--seeds", type=int, default=3, help="for the logs without times")
    options = parser.parse_args()
    runs = []
    for name in options.logs:
        if name in TIMED:
            splits = [(split, 0) for split in timed_logs.splits_of(name, options.data)]
        else:
            splits = [(logs.LOGS[name](options.data, seed), seed) for seed in range(options.seeds)]
        runs += [{"log": name} | run for split, seed in splits for run in measure(split, seed)]
    means = pd.DataFrame(runs).groupby(["log", "mode", "stage"], sort=False).mean()
    print(means.reindex(columns=AUCS).round(4).to_string(na_rep=""))


if __name__ == "__main__":
    main()

"""Test AUC and calibration on the Criteo and KuaiRand logs, through the command line.

Usage: python benchmarks/real_logs.py DATA_FOLDER
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from commands import esmm

SEEDS = 3
KUAIRAND_FEATURES = ["user_id", "video_id", "author_id", "tab", "tag", "duration_ms", "hourmin"]


def criteo(data, work):
    """Three folds drawn at random. The publisher keeps features and labels in two files."""
    log = pd.concat([pd.read_csv(data / "criteo" / f"{x}_train.csv.gz") for x in "Xy"], axis=1)
    fold = np.random.default_rng(0).permutation(len(log)) % 3
    for held_out in range(3):
        log[fold != held_out].to_csv(work / "train.csv", index=False)
        log[fold == held_out].to_csv(work / "test.csv", index=False)
        yield work / "train.csv", work / "test.csv", ["--conversion", "sale"]


def kuairand(data, work):
    """Six days to train on, and the next eight to test on."""
    flags = ["--click", "is_click", "--conversion", "is_like"]
    flags += [f"--feature={name}" for name in KUAIRAND_FEATURES]
    yield data / "kuairand" / "val.parquet", data / "kuairand" / "test.parquet", flags


def measure(train, test, flags, seed, work):
    model, scores = work / "model.esmm", work / "scores.parquet"
    esmm("train", train, "--out", model, f"--seed={seed}", "--quiet", *flags)
    esmm("predict", model, test, "--out", scores, "--quiet")
    figures = json.loads(esmm("evaluate", model, test, "--json", "--quiet").output)
    assert len(pd.read_parquet(scores)) == figures["ctr"]["rows"]
    aucs = {f"{task} AUC": figures[task]["auc"] for task in figures}
    return aucs | {f"{task} calibration": figures[task]["calibration"] for task in ("ctr", "cvr")}


def main(data):
    with tempfile.TemporaryDirectory() as folder:
        work = Path(folder)
        runs = [
            {"log": splits.__name__, "seed": seed} | measure(train, test, flags, seed, work)
            for splits in (criteo, kuairand)
            for train, test, flags in splits(data, work)
            for seed in range(SEEDS)
        ]
    by_seed = pd.DataFrame(runs).groupby(["log", "seed"]).mean()
    print(by_seed.groupby("log").agg(["mean", "std"]).round(3).to_string())


if __name__ == "__main__":
    main(Path(sys.argv[1]))

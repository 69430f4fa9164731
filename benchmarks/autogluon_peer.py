"""AutoGluon as a peer: one predictor for clicks, and one for conversions on the clicked rows.

Usage: PYTHON benchmarks/autogluon_peer.py FOLDER SEED [GROUP_COLUMN]

`quality.py` runs this with the interpreter that has AutoGluon. It reads train.parquet and
test.parquet from the folder, where ids are strings, and writes scores.npz.

The default preset trains LightGBM, CatBoost, XGBoost, random forests, extra trees and two kinds of
network, with no time limit, and blends them on held-out rows. Without Ray, none of these sends a
usage report, checks a version or downloads a model.
"""

import importlib
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from autogluon.tabular import TabularPredictor

LABELS = ["click", "conversion"]
MODEL_LIBRARIES = ["catboost", "fastai.tabular.all", "lightgbm", "xgboost"]


def fit(rows, label, path, seed, group):
    ignored = [name for name in (*LABELS, group) if name and name != label]
    predictor = TabularPredictor(
        label,
        problem_type="binary",
        eval_metric="log_loss",  # The default is accuracy, which rare labels make useless.
        path=path,
        verbosity=0,
        learner_kwargs={"ignored_columns": ignored, "random_state": seed},
    )
    return predictor.fit(
        rows,
        validation_structure={"group_on": group} if group else None,
        num_cpus=torch.get_num_threads(),
        num_gpus=0,
        raise_on_model_failure=True,  # Otherwise it leaves that model out, and is a weaker peer.
    )


def main(folder, seed, group=None):
    for library in MODEL_LIBRARIES:  # Imports don't count towards the CPU time.
        importlib.import_module(library)
    train, test = (pd.read_parquet(Path(folder, f"{name}.parquet")) for name in ("train", "test"))
    ids = dict.fromkeys(train.select_dtypes(exclude="number"), "category")
    train, test = train.astype(ids), test.astype(ids)
    started = time.process_time()
    pctr, pcvr = (
        fit(rows, label, Path(folder, label), int(seed), group).predict_proba(test)[1]
        for rows, label in [(train, "click"), (train[train.click == 1], "conversion")]
    )
    seconds = time.process_time() - started
    scores = {"pctr": pctr.to_numpy(float), "pcvr": pcvr.to_numpy(float)}
    np.savez(Path(folder, "scores.npz"), **scores, seconds=seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])

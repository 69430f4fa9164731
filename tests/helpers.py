import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastapi.testclient import TestClient

import esmm
from esmm.serving.app import create_app
from esmm.serving.watched import Watched

SCORES = ["pctr", "pcvr", "pctcvr"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
KILLED = str(Path(__file__).with_name("killed.py"))


def fit(data, **settings):
    return esmm.ESMM(**{"quiet": True, "epochs": 2} | settings).fit(data)


def scores(model, data, **settings):
    """Return pCTR, pCVR and pCTCVR as an array of [rows, 3], for any kind of input."""
    predicted = model.predict(data, **settings)
    return np.column_stack([np.asarray(predicted[name]) for name in SCORES])


def labelled(rows=400, ctr=0.4, cvr=0.4, seed=0, **columns):
    """A log whose columns cycle through the given values. The rates may differ by row."""
    rng = np.random.default_rng(seed)
    log = pd.DataFrame(
        {
            name: [values[row % len(values)] for row in range(rows)]
            for name, values in columns.items()
        }
    )
    log["click"] = (rng.random(rows) < np.resize(ctr, rows)).astype(int)
    log["conversion"] = log["click"] * (rng.random(rows) < np.resize(cvr, rows))
    return log


def command(*arguments):
    return [sys.executable, "-m", "esmm", *map(str, arguments)]


def in_new_process(*arguments, **options):
    return subprocess.run(command(*arguments), capture_output=True, text=True, **options)


@contextmanager
def serving(path, token=None, **options):
    """Give a client that calls the server's routes in this process."""
    with TestClient(create_app(Watched(Path(path), **options), token)) as client:
        yield client


def through_onnx(runner, rows, names=SCORES):
    """Score a frame with an ONNX Runtime session, and return an array of [rows, 3]."""

    def as_input(column, kind):
        if kind == "tensor(string)":
            return np.array(["" if pd.isna(value) else str(value) for value in column], object)
        if kind == "tensor(int64)":
            return column.astype("Int64").fillna(-(2**63)).to_numpy(np.int64)
        if column.dtype.kind == "M":
            return (column - pd.Timestamp(0)).dt.total_seconds().to_numpy()
        if column.dtype == object and np.ndim(column.iloc[0] if len(column) else 0):
            return np.stack(column.tolist())
        return column.to_numpy(float, na_value=np.nan)

    inputs = [*runner.get_inputs(), *runner.get_overridable_initializers()]
    named = {node: node.name.removesuffix("_input") for node in inputs}
    feed = {
        node.name: as_input(rows[name], node.type) for node, name in named.items() if name in rows
    }
    return np.column_stack(runner.run(names, feed))

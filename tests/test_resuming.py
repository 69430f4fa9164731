"""A killed run resumes from its checkpoint, and gives the same model as an uninterrupted one."""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import KILLED, fit, in_new_process, scores

import esmm


@pytest.mark.slow
def test_kills_while_encoding_training_and_saving():
    shop = {"users": 400, "items": 250, "ctr": 0.3, "cvr": 0.3, "histories": True}
    esmm.simulate(8000, **shop)[0].to_pandas().to_parquet("log.parquet")
    train = ["train", "log.parquet", "--members", "2", "--dropout", "0.1", "--position", "position"]
    assert in_new_process(*train, "--out", "unbroken.esmm").returncode == 0

    train += ["--out", "m.esmm", "--checkpoints", "saved"]
    for where, reused in [
        ("esmm.features.encoder:Encoder encode 1", []),
        ("numpy save 5", []),  # in the middle of a checkpoint
        ("torch.autograd grad 90", []),  # in the middle of the 90th step
        ("numpy save 9", ["encoding", "statistics", "Resuming"]),
        ("safetensors.numpy save 1", ["encoding", "statistics", "Resuming"]),
    ]:
        run = subprocess.run(
            [sys.executable, KILLED, *where.split(), *train], capture_output=True, text=True
        )
        assert (run.returncode, Path("m.esmm").exists()) == (-9, False), run.stderr
        assert [
            word for word in ("encoding", "statistics", "Resuming") if word in run.stderr
        ] == reused
    assert "Epoch" not in in_new_process(*train).stderr
    assert Path("m.esmm").read_bytes() == Path("unbroken.esmm").read_bytes()


@pytest.mark.parametrize("kind", ["update", "strengths", "valid"])
def test_any_step_can_be_resumed_from(kind, shop, monkeypatch):
    settings = {
        "update": {"init": fit(shop[:1000], members=1)},
        "strengths": {"method": "aman", "preset": "paper", "hidden": 8},
        "valid": {
            "valid": shop[:500].assign(time=shop.time + pd.Timedelta(days=14)),
            "members": 1,
            "join": [(shop.groupby("item_id").agg(ages=("age", list)).reset_index(), "item_id")],
        },
    }[kind]
    unbroken, backward_pass, steps = fit(shop, **settings), torch.autograd.grad, []

    def interrupted(*arguments, **options):
        """Ctrl-C comes in the middle of every 37th step."""
        steps.append(None)
        if len(steps) % 37 == 0:
            raise KeyboardInterrupt
        return backward_pass(*arguments, **options)

    monkeypatch.setattr(torch.autograd, "grad", interrupted)
    # Checkpoints are due by the clock. This one makes them fall on the same steps in every run.
    monkeypatch.setattr(time, "monotonic", itertools.count(step=0.01).__next__)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for _ in range(20):
        try:
            resumed = fit(shop, checkpoints="saved", **settings)
            break
        except KeyboardInterrupt:
            continue
    else:
        pytest.fail("Twenty runs did not reach the end, so they did not resume.")
    assert len(steps) > 37
    np.testing.assert_array_equal(scores(resumed, shop), scores(unbroken, shop))


def test_it_starts_afresh_and_says_why(cli, shop):
    shop.to_csv("log.csv", index=False)
    train = [
        "train",
        "log.csv",
        "--out",
        "m.esmm",
        "--checkpoints",
        ".",
        "--members",
        1,
        "--epochs",
        1,
    ]
    assert "afresh" not in cli(*train).err
    assert "Starting afresh: --seed changed" in cli(*train, "--seed", 1).err
    shop[1:].to_csv("log.csv", index=False)
    result = cli(*train, "--seed", 1)
    assert "Starting afresh: the file log.csv changed" in result.err
    assert "2,999 impressions" in result.out
    assert len(list(Path().glob("esmm-*-encoding.*"))) == 1

    next(Path().glob("esmm-*-encoding.*/0.codes.npy")).write_bytes(b"\x93NUMPY")
    assert "is damaged, and is made again" in cli(*train, "--seed", 1).err

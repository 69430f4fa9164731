"""The trees are kept where they pay, score as LightGBM does, and survive every interface."""

import json
from types import SimpleNamespace

import lightgbm
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import SCORES, fit, scores, serving, through_onnx
from sklearn.metrics import roc_auc_score

import esmm
from esmm.export.check import session
from esmm.io.model_file import save_model
from esmm.stages.torch_backend import TensorTrees
from esmm.training.trees.arrays import as_arrays
from esmm.training.trees.boosting import PARAMETERS, Boosted

QUICK = {"epochs": 2, "crosses": 0}


def with_interactions(rows, seed=0, strength=1.0):
    """The rates depend on three-way thresholds, on a shop's id, and on the slot."""
    rng = np.random.default_rng(seed)
    x, shop, slot = (
        rng.normal(size=(4, rows)),
        rng.integers(300, size=rows),
        rng.integers(3, size=rows),
    )
    device = rng.choice(["app", "web", "tv"], rows)
    appeal = np.random.default_rng(99).normal(size=300)[shop] * 0.7
    rule = (x[0] > 0) & (x[1] > 0) & (device == "app")
    pctr = 1 / (1 + np.exp(0.8 - appeal + 0.5 * slot - 3 * strength * rule))
    pcvr = 1 / (1 + np.exp(1.2 - 2.5 * strength * ((x[2] > 0.3) & (x[3] < 0))))
    log = pd.DataFrame(x.T, columns=list("abcd")).mask(rng.random((rows, 4)) < 0.02)
    log = log.assign(shop=[f"s{each}" for each in shop], device=device, slot=slot + 1)
    click = rng.random(rows) < pctr
    labels = {"click": click * 1, "conversion": click * (rng.random(rows) < pcvr) * 1}
    return log.assign(**labels), np.column_stack([pctr, pcvr])


@pytest.fixture(scope="module")
def log():
    return with_interactions(12_000)[0]


@pytest.fixture(scope="module")
def model(log):
    return fit(log, position="slot", **QUICK)


def test_the_arrays_score_as_lightgbm_does():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=(3000, 2)).round(1), rng.integers(9, size=3000)]).astype(
        "f"
    )
    y = rng.random(3000) < 0.2 + 0.3 * (x[:, 0] == 0) + 0.3 * (x[:, 1] > 1) * (x[:, 2] % 4 == 1)
    booster = lightgbm.train(PARAMETERS, lightgbm.Dataset(x, y, categorical_feature=[2]), 30)
    inputs = SimpleNamespace(columns=[0, 1, 2], linear=np.zeros((2, 2), np.float32))
    trees = as_arrays({1: Boosted(booster, 0.5, np.empty(0))}, inputs)
    trees.check(2, 1, 2)
    new = np.column_stack([rng.normal(size=(999, 2)).round(2), rng.integers(12, size=999)]).astype(
        "f"
    )
    expected = [np.zeros(999), booster.predict(new, raw_score=True) / 2]
    np.testing.assert_allclose(trees.leaf_sums(new), expected, atol=1e-6)
    np.testing.assert_allclose(TensorTrees(trees)(torch.from_numpy(new)), expected, atol=1e-6)


def test_they_find_interactions_and_keep_the_rates_in_every_slot(model, log):
    test, truth = with_interactions(40_000, 1)
    ours, without = (
        scores(m, test) for m in (model, fit(log, position="slot", trees=False, **QUICK))
    )
    assert model._model.trees.shares[0] > 0
    errors = [np.square(each[:, 0] - truth[:, 0]).mean() for each in (ours, without)]
    assert errors[0] < 0.95 * errors[1]
    assert roc_auc_score(test.click, ours[:, 0]) > roc_auc_score(test.click, without[:, 0])
    for slot in 1, 2, 3:
        rows = test.slot == slot
        np.testing.assert_allclose(ours[rows, :2].mean(0), truth[rows].mean(0), rtol=0.05)
    validated, tested = model.summary_.validation.ctr.logloss, model.evaluate(test).ctr.logloss
    assert validated == pytest.approx(tested, abs=0.03)


def test_they_are_skipped_or_harmless_where_they_have_nothing_to_add():
    """Each whole number is an id too. Its out-of-fold statistics would fool the validation."""

    def rounded(rows, seed):
        log, truth = with_interactions(rows, seed, strength=0)
        return log.assign(**{name: (100 * log[name]).round() for name in "abcd"}), truth

    (test, truth), logs = rounded(20_000, 9), [rounded(12_000, seed)[0] for seed in range(3)]
    models = [(fit(log, position="slot"), log) for log in logs]
    kept = [(model, log) for model, log in models if model._model.trees]
    assert len(kept) <= 1
    for model, log in kept:
        both = model, fit(log, position="slot", trees=False)
        ours, without = (np.abs(scores(each, test)[:, :2] - truth).mean() for each in both)
        assert ours < 1.01 * without


def test_all_four_ways_agree(model):
    model.save("m.esmm")
    model.export("m.onnx")
    rows = with_interactions(5000, 2)[0].drop(columns=["click", "conversion"])
    rows.loc[:50, ["device", "shop"]] = "new"
    rows.to_csv("rows.csv", index=False)
    expected = scores(model, rows)
    np.testing.assert_allclose(scores(esmm.load("m.esmm"), "rows.csv"), expected, atol=1e-6)
    np.testing.assert_allclose(through_onnx(session("m.onnx"), rows), expected, atol=1e-5)
    with serving("m.esmm") as client:
        records = json.loads(rows.to_json(orient="records", double_precision=15))
        answer = client.post("/predict", json={"rows": records}).json()
    np.testing.assert_allclose(np.column_stack([answer[n] for n in SCORES]), expected, atol=1e-6)


def test_an_update_keeps_them(model):
    test, truth = with_interactions(20_000, 1)
    updated = fit(with_interactions(4000, 3)[0], init=model)
    before, after = (np.abs(scores(m, test)[:, :2] - truth).mean() for m in (model, updated))
    np.testing.assert_array_equal(updated._model.trees.values, model._model.trees.values)
    assert after < before


def test_a_file_whose_trees_point_outside_is_refused(model, tmp_path):
    model.save("m.esmm")
    crafted = esmm.load("m.esmm")._model
    crafted.trees = crafted.trees._replace(links=crafted.trees.links + 10_000)
    save_model(crafted, tmp_path / "crafted.esmm")
    with pytest.raises(esmm.ModelFileError, match="damaged"):
        esmm.load(tmp_path / "crafted.esmm")

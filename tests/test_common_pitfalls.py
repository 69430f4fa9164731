"""Bugs that users report of similar tools do not occur here."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import SCORES, fit, in_new_process, labelled, scores
from synthetic_logs import logit

import esmm


def linear_logits(log, rows, **settings):
    """Return the logits of a model with no hidden layer. They are linear in the embeddings."""
    model = fit(log, preset="paper", hidden=[], learning_rate=0.02, **settings)
    return logit(scores(model, pd.DataFrame(rows))[:, :2].astype(float))


def test_missing_values_give_finite_scores_and_change_no_other_row():
    log = labelled(200, item="abc", price=[f"{n}.5" for n in range(40)])
    complete = log.copy()
    log.loc[:9, "price"], log.loc[10:14, "price"] = "", "NaN"
    log.to_csv("log.csv", index=False)
    model = fit("log.csv")
    assert np.isfinite([check.loss for check in model.summary_.history.checks]).all()
    assert np.isfinite(scores(model, "log.csv")).all()
    np.testing.assert_allclose(
        scores(model, "log.csv")[15:], scores(model, complete)[15:], atol=1e-6
    )


def test_unseen_ids_share_the_unknown_entry():
    log, rows = labelled(ctr=[0.2, 0.5, 0.8], item="abc"), {"item": list("abcyz")}
    for outputs in linear_logits(log, rows), scores(fit(log), pd.DataFrame(rows)):
        a, b, c, y, z = map(tuple, outputs)
        assert y == z
        assert len({a, b, c, y}) == 4


@pytest.mark.parametrize("name", ["log.csv", "log.parquet", "log.jsonl"])
def test_large_ids_stay_apart(name):
    users = [16777216, 16777217, 9007199254740992, 9007199254740993, None]
    log = labelled(1000, ctr=[0.1, 0.3, 0.6, 0.9, 0.5], user=[0])
    log["user"] = pd.array(users * 200, "Int64")
    log.to_csv("log.csv", index=False)
    pq.write_table(pa.table(log), "log.parquet")
    log.to_json("log.jsonl", orient="records", lines=True)
    pctr = scores(fit(name, epochs=20), name)[:4, 0]
    assert (np.diff(pctr) > 0.1).all()


def test_lists_of_unequal_length():
    long = "|".join(f"i{n}" for n in range(500))
    lists = ["a|b", "a|b|c", "", long]
    model = fit(labelled(history=lists))
    together = scores(model, pd.DataFrame({"history": lists}))
    assert np.isfinite(together).all()
    np.testing.assert_allclose(
        scores(model, pd.DataFrame({"history": ["a|b"]})), together[:1], atol=1e-6
    )


@pytest.mark.parametrize(("pooling", "total"), [("mean", 4), ("sum", 1)])
def test_weighted_lists(pooling, total):
    tags = ["a:3|b:1", "a:1|b:3", "a:0|b:0"]
    log = labelled(ctr=[0.8, 0.2, 0.5], tags=tags)
    rows = {"tags": [*tags, "a", "b", "a:4", "b:4", ""]}
    first, second, third, a, b, a4, b4, empty = linear_logits(log, rows, pooling=pooling)
    # The total weight is an input too, so lists are compared with others of the same total.
    np.testing.assert_allclose(first, (3 * a4 + b4) / 4, atol=1e-6)
    np.testing.assert_allclose(second, (a4 + 3 * b4) / 4, atol=1e-6)
    np.testing.assert_allclose(first - second, 2 * (a - b) / total, atol=1e-6)
    np.testing.assert_array_equal(third, empty)
    assert abs(a - b)[0] > 0.1


def test_a_batch_of_one_row(shop):
    model = fit(shop[:65], batch_size=64, valid=shop[65:200])
    shop[:1].to_csv("one.csv", index=False)
    np.testing.assert_allclose(scores(model, "one.csv"), scores(model, shop)[:1], atol=1e-6)


@pytest.mark.filterwarnings("ignore:.* was trained on")
def test_auc_with_one_class():
    log = labelled(1000, cvr=0, item="abcd")
    log.loc[log.index[log.click == 1][:3], "conversion"] = 1
    model = fit(log, batch_size=16)
    assert model.evaluate(log).ctcvr.positives == 3
    metrics = model.evaluate(log.assign(conversion=0))
    assert 0 < metrics.ctr.auc < 1
    assert metrics.cvr.auc is metrics.ctcvr.auc is None
    assert metrics.cvr.undefined == metrics.ctcvr.undefined == "there are no conversions"


def test_all_three_scores_come_without_labels(trained, shop):
    predicted = trained.predict(shop[:5].drop(columns=["click", "conversion"]))
    assert list(predicted) == SCORES
    assert ((predicted >= 0) & (predicted <= 1)).all(axis=None)
    np.testing.assert_allclose(predicted.pctcvr, predicted.pctr * predicted.pcvr, atol=1e-6)


def test_scores_survive_reloading_in_fresh_processes(shop):
    shop.to_csv("log.csv", index=False)
    shop[:50].to_csv("new.csv", index=False)
    model = fit("log.csv", dropout=0.3, min_count=7, crosses=2, dim={"brand": 3})
    model.save("m.esmm")
    Path("log.csv").unlink()
    for _ in range(2):
        in_new_process("predict", "m.esmm", "new.csv", "--out", "scores.csv", check=True)
        np.testing.assert_allclose(pd.read_csv("scores.csv"), scores(model, "new.csv"), atol=1e-6)


def test_the_seed_alone_decides_the_model(shop, cli):
    shop[:500].to_csv("log.csv", index=False)
    for name in "ab":
        in_new_process("train", "log.csv", "--out", name, "--seed", 7, "--device=cpu", check=True)
    cli("train", "log.csv", "--out", "c", "--seed", 8)
    assert Path("a").read_bytes() == Path("b").read_bytes()
    a, b, c = (json.loads(cli("evaluate", name, "log.csv", "--json").out) for name in "abc")
    assert a == b != c


@pytest.mark.filterwarnings("ignore:.* was trained on")
def test_weights_undo_down_sampling():
    full = labelled(10_000, ctr=0, item="abcde")
    rng = np.random.default_rng(0)
    clicked = rng.choice(10_000, 500, replace=False)
    full.loc[clicked, "click"], full.loc[clicked[:100], "conversion"] = 1, 1
    sample = full[(full.click == 1) | (rng.random(10_000) < 0.1)]
    sample = sample.assign(w=np.where(sample.click, 1, 10))
    model = fit(sample, weight="w", epochs=30)
    assert scores(model, full)[:, 0].mean() == pytest.approx(0.05, rel=0.15)
    assert model.evaluate(full).ctr.calibration == pytest.approx(1, abs=0.15)

    written_out = sample.loc[sample.index.repeat(sample.w)].drop(columns="w")
    weighted, repeated = model.evaluate(sample).ctr, model.evaluate(written_out).ctr
    assert (weighted.auc, weighted.logloss) == pytest.approx((repeated.auc, repeated.logloss))


@pytest.mark.filterwarnings("ignore:.* was trained on")
@pytest.mark.slow
def test_memory_does_not_follow_the_rows():
    """This measures Python's and NumPy's allocations; `benchmarks/scale.py` measures processes."""
    peaks = []
    for rows in (200_000, 2_000_000):
        log = esmm.simulate(rows, users=500, items=500)[0]
        pq.write_table(
            log.select(["user_id", "item_id", "price", "click", "conversion"]), "l.parquet"
        )
        tracemalloc.start()
        model = fit("l.parquet", epochs=1, batch_size=16384, hidden=[8])
        model.predict_to("l.parquet", "scores.parquet")
        model.evaluate("l.parquet")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]

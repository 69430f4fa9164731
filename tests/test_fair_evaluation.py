"""Neither position bias nor a different label decides which of two models wins."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import fit, labelled, scores
from sklearn.metrics import log_loss, roc_auc_score

import esmm
from esmm.display.charts import line_chart

QUICK = {"members": 2, "epochs": 1}


def searches(seed, rows=6000):
    """Items are shown in random slots, and the slot matters more than the item."""
    rng = np.random.default_rng(seed)
    item, slot = rng.integers(0, 20, rows), rng.integers(1, 7, rows)
    columns = {"item": [f"i{n}" for n in item], "slot": slot, "search": np.arange(rows) // 6}
    return labelled(rows, (0.5 + item / 50) / slot, seed=seed + 9, device="ab", **columns)


@pytest.fixture(scope="module")
def train():
    return searches(0).drop(columns="search")


@pytest.fixture(scope="module")
def with_position(train):
    return fit(train, position="slot", **QUICK)


def test_ranking_uses_the_first_slot_and_calibration_the_logged_one(with_position):
    test = searches(1)
    logged, first = scores(with_position, test), scores(with_position, test.drop(columns="slot"))
    metrics = with_position.evaluate(test, group="search", by="device")
    assert metrics.ctr.auc == pytest.approx(roc_auc_score(test.click, first[:, 0]))
    assert metrics.ctcvr.auc == pytest.approx(roc_auc_score(test.conversion, first[:, 2]))
    assert metrics.ctr.auc < roc_auc_score(test.click, logged[:, 0]) - 0.1
    assert metrics.ctr.logloss == pytest.approx(log_loss(test.click, logged[:, 0]))
    assert metrics.ctr.calibration == pytest.approx(logged[:, 0].sum() / test.click.sum())
    assert metrics["ctr"]["slots"] == {
        "auc": "first",
        "group_auc": "first",
        "ndcg_at_5": "first",
        "ndcg_at_10": "first",
        "mrr": "first",
        "logloss": "logged",
        "calibration": "logged",
    }
    assert "AUCs use the first slot" in str(metrics)

    unslotted = with_position.evaluate(test.drop(columns="slot"), group="search", by="device")
    assert unslotted.ctr.group_auc == metrics.ctr.group_auc
    assert unslotted.slices["device"]["a"].ctr.auc == metrics.slices["device"]["a"].ctr.auc
    assert set(unslotted["ctr"]["slots"].values()) == {"first"}


def test_the_summary_of_training_does_too(train):
    model = fit(train, position="slot", valid=(test := searches(1)), **QUICK)
    summary, metrics = model.summary_.validation, model.evaluate(test)
    assert summary.ctr.auc == pytest.approx(metrics.ctr.auc, abs=0.005)
    assert "AUCs use the first slot" in str(model.summary_)


def test_the_reports_ranking_curves_use_the_first_slot(with_position, monkeypatch):
    drawn = {}

    def recorded(title, lines, *rest):
        drawn[title] = lines
        return line_chart(title, lines, *rest)

    monkeypatch.setattr("esmm.report.line_chart", recorded)
    metrics = with_position.evaluate(test := searches(1), report="r.html")
    false_positives, true_positives = drawn["ROC curves"]["CTR"]
    assert np.trapezoid(true_positives, false_positives) == pytest.approx(metrics.ctr.auc, abs=0.01)
    predicted, _ = drawn["CTR calibration"]["deciles"]
    assert predicted.mean() == pytest.approx(test.click.mean(), rel=0.1)
    page = Path("r.html").read_text("utf-8")
    assert "Ranking, in the first slot" in page
    assert "Calibration, in the logged slot" in page


def test_being_told_the_slot_wins_no_verdict(train, with_position):
    test, blind = searches(1), fit(train, ignore="slot", **QUICK)
    for model, rival in ((with_position, blind), (blind, with_position)):
        metrics = model.evaluate(test, against=rival)
        assert abs(metrics.against["ctr"]["auc"].difference) < 0.02
        verdicts = {row[0]: row[-1] for row in metrics.against_table().rows}
        assert verdicts["CTR log loss, logged slot"] == "not comparable"
        assert verdicts["CTCVR log loss, logged slot"] == "not comparable"
        assert verdicts["CVR log loss, logged slot"] != "not comparable"
        assert metrics["ctr"]["against"]["logloss"]["comparable"] is False

    as_feature = fit(train, **QUICK)
    differences = with_position.evaluate(test, against=as_feature).against["ctr"]
    with pytest.warns(esmm.DataWarning, match="'slot' has changed"):
        ranked = scores(as_feature, test.assign(slot=1))[:, 0]
    assert differences["auc"].other == pytest.approx(roc_auc_score(test.click, ranked))
    assert differences["logloss"].comparable


def test_compare_gives_a_position_model_the_same_metrics(train, with_position):
    test = searches(1)
    result = esmm.compare(train, test, "esmm-plus", 1, position="slot", quiet=True, **QUICK)
    assert result["esmm-plus"]["runs"] == [with_position.evaluate(test).to_dict()]
    assert "AUCs use the first slot" in str(result)


def test_a_model_of_another_label_is_refused_or_named(cli, shop):
    log = shop.assign(liked=shop.click * (shop.index % 2))
    log[2000:].to_csv("test.csv", index=False)
    fit(log[:2000], ignore="liked", **QUICK).save("bought.esmm")
    fit(log[:2000], conversion="liked", ignore="conversion", **QUICK).save("liked.esmm")
    arguments = "evaluate", "bought.esmm", "test.csv", "--against", "liked.esmm"
    labels = "from the column 'conversion', and the other conversions from the column 'liked'"
    refused = cli(*arguments)
    assert (refused.status, refused.out) == (1, "")
    assert labels in refused.err
    assert labels in cli(*arguments, "--conversion", "liked").out
    metrics = json.loads(cli(*arguments, "--conversion", "liked", "--json").out)
    assert labels in metrics["cvr"]["other_labels"][0]
    assert metrics["cvr"]["positives"] == log.liked[2000:].sum()


def test_a_model_of_another_window_is_refused():
    log = esmm.simulate(4000, days=20, delay=1, ctr=0.3, cvr=0.3)[0].to_pandas()
    day, week = (
        fit(log[::2], converted_at="converted_at", window=window, **QUICK)
        for window in ("1d", "1w")
    )
    with pytest.raises(esmm.SettingsError, match=r"within 1d, and the other .* within 1w"):
        day.evaluate(log[1::2], against=week)
    assert "within 1w" in str(day.evaluate(log[1::2], against=week, window="1d"))

"""With --goal, labels, statistics, losses, metrics and every interface follow the goals' tree."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit, serving, through_onnx
from sklearn.metrics import log_loss, roc_auc_score

import esmm
from esmm.data.log import Log
from esmm.export.check import session
from esmm.goals import outputs, title_of
from esmm.impressions.labels import Labeller
from esmm.metrics.evaluation import evaluation
from esmm.metrics.outcomes import Outcomes
from esmm.nn.goals import further_losses
from esmm.nn.methods import METHODS
from esmm.runtime.files import Scratch
from esmm.settings import Settings
from esmm.training.preparation import prepare
from esmm.training.statistics import fit_statistics

FURTHER = ["review:conversion", "share"]  # a grandchild of the click, and a second child
GOALS = Settings(goal=FURTHER).goals
SHOP = {"users": 300, "items": 100, "ctr": 0.3, "cvr": 0.3, "goals": True, "values": True}
SHOP_LABELS = {"goal": ["review:conversion", "save", "hide:impression"], "value": "revenue"}


def simulated(rows):
    """A log with a label for each goal, and the true rates, [goals, rows].

    An item's review rate rises with its conversion rate, and its share rate falls with its CTR.
    """
    rng = np.random.default_rng(0)
    item, shelf = rng.integers(0, 60, rows), rng.integers(0, 5, rows)
    on_click, on_conversion = rng.normal(0, 0.7, (2, 60))
    by_item = np.array([on_click, on_conversion, on_conversion, -on_click])
    logits = by_item[:, item] + rng.normal(0, 0.4, (4, 5))[:, shelf] + [[0.2], [0], [-0.5], [-1]]
    rates = 1 / (1 + np.exp(-logits))
    log = pd.DataFrame({"item": [f"i{i}" for i in item], "shelf": [f"s{s}" for s in shelf]})
    for goal, drawn in zip(GOALS, rng.random(rates.shape) < rates, strict=True):
        log[goal.name] = drawn & (True if goal.parent is None else log[GOALS[goal.parent].name])
    return log, rates


def read_labels(frame):
    labeller = Labeller(log := Log.open(frame, Settings()), Settings(), GOALS)
    batches = [labeller.read(batch) for batch in log.batches(labeller.columns)]
    labels = type(batches[0])(*map(np.concatenate, zip(*batches, strict=True)))
    labeller.finish()
    labeller.report(labels)
    return labels, labeller.funnel


def test_a_goal_counts_only_where_its_parent_does():
    rows = [[1, 1, 1, 0], [1, 1, 0, 1], [1, 0, 1, 1], [1, 0, None, 0], [0, 0, 0, 0]]
    frame = pd.DataFrame(rows, columns=[goal.name for goal in GOALS])
    with pytest.warns(esmm.DataWarning, match="1 review events have no conversion"):
        labels, funnel = read_labels(frame)
    assert labels.positive[:, 2].tolist() == [True, False, False, False, False]
    assert str(funnel) == (
        "5 impressions, 4 clicks (80.00%), 2 conversions (50.00% of clicks), "
        "1 review events (50.00% of conversions), 2 share events (50.00% of clicks)"
    )
    with pytest.raises(esmm.DataError, match="is no label, and the row has a conversion"):
        read_labels(frame.assign(review=[None, 0, 0, 0, 0]))


def test_the_additive_model_recovers_each_goals_rates():
    frame, true_rates = simulated(60_000)
    settings = Settings(goal=FURTHER)
    with Scratch(None) as scratch:
        prepared = prepare(Log.open(frame, settings), settings, scratch)
    dataset = prepared.dataset
    fitted = fit_statistics(prepared.encoder, dataset, settings)

    features, all_folds = dataset.features, np.full(len(frame), 10, np.uint8)
    statistics = fitted.target_statistics
    _, logits, _ = statistics.look_up(features.codes.copy(), features.numbers.copy(), all_folds)
    errors = np.abs(1 / (1 + np.exp(-logits)) - true_rates).mean(axis=1)
    np.testing.assert_array_less(errors, 0.025)

    # The prior means come from each goal's own parent.
    _, conversion, review, share = (by_term[0] for by_term in fitted.priors.transfer)
    assert (conversion, review, share) == pytest.approx((0, 1, -1), abs=0.25)

    # Each target encoding is its own goal's, and the count comes last.
    item_encodings = statistics.target_encodings[features.codes[:, 0], -1]
    for goal, encoding in enumerate(item_encodings.T[:-1]):
        item_rate = pd.Series(true_rates[goal]).groupby(frame.item).transform("mean")
        assert np.corrcoef(encoding, item_rate)[0, 1] > 0.95
    counts = frame.groupby("item").item.transform("size")
    assert np.corrcoef(item_encodings[:, -1], counts)[0, 1] > 0.99


def test_every_outputs_metrics_agree_with_scikit_learn():
    frame, rates = simulated(3000)
    click, conversion, review, share = positive = frame[[g.name for g in GOALS]].to_numpy().T
    weight = np.random.default_rng(1).integers(1, 4, len(frame)).astype(np.float32)
    everywhere, mature = np.ones(len(frame), bool), np.arange(len(frame)) < 2500
    maturity = np.where(mature[:, None], 1, [1, 0.5, 1, 1]).astype(np.float32)
    result = evaluation(Outcomes(GOALS, positive.T, weight, rates, maturity))

    expected = {
        "ctr": (everywhere, click, rates[0]),
        "cvr": (click & mature, conversion, rates[1]),
        "cvr_review": (conversion, review, rates[2]),
        "cvr_share": (click, share, rates[3]),
        "ctcvr": (mature, conversion, rates[0] * rates[1]),
        "ctcvr_review": (mature, review, rates[0] * rates[1] * rates[2]),
        "ctcvr_share": (everywhere, share, rates[0] * rates[3]),
    }
    assert list(result.to_dict()) == [output.rate for output in outputs(GOALS)] == list(expected)
    for task, (rows, label, score) in expected.items():
        metrics, pair, weights = result.tasks[task], (label[rows], score[rows]), weight[rows]
        assert (metrics.rows, metrics.positives) == (rows.sum(), label[rows].sum())
        assert metrics.auc == pytest.approx(roc_auc_score(*pair, sample_weight=weights))
        assert metrics.logloss == pytest.approx(log_loss(*pair, sample_weight=weights))
        assert metrics.calibration == pytest.approx(pair[1] @ weights / (pair[0] @ weights))
        assert f"\n{title_of(task)} " in str(result)


@pytest.mark.parametrize("method", ["esmm", "esmm-plus", "likelihood"])
def test_each_goals_loss_is_the_conversions_with_its_parents_rate_for_pctr(method):
    goals = Settings(goal=["review:conversion", "hide:impression"]).goals
    logits = torch.randn(4, 1, 50, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    p, q, r, h = logits.sigmoid()
    depth = torch.arange(50) % 4
    labels = [(depth > n).double() for n in range(3)] + [(torch.arange(50) % 3 == 0).double()]

    def cross_entropy(label, rate):
        return -(label * rate.log() + (1 - label) * (1 - rate).log())

    entire, given = cross_entropy(labels[2], p * q * r), labels[1] * cross_entropy(labels[2], r)
    expected = {"esmm": entire, "esmm-plus": entire + given, "likelihood": given}[method]
    review, hide = further_losses(METHODS[method].objective, goals, list(logits), labels)
    torch.testing.assert_close(review, expected)
    torch.testing.assert_close(hide, cross_entropy(labels[3], h))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"goal": "a:b"}, "gives 'a' the parent 'b'"),
        ({"goal": ["a:b", "b:a"]}, "can't form a circle"),
        ({"goal": ["a", "A"]}, "its own name"),
        ({"goal": "conversion"}, "its own name"),
        ({"goal": list("abcdefghijklmn")}, "13 of --goal at most"),
        ({"goal": "a", "method": "division"}, "division is defined for one impression's click"),
        ({"goal": "a", "objective": esmm.esmm_loss}, "A custom objective"),
    ],
)
def test_goals_that_make_no_tree_or_suit_no_method_are_refused(settings, message):
    with pytest.raises(esmm.SettingsError, match=message):
        esmm.ESMM(**settings)


def test_a_parent_may_be_named_by_its_column_or_after_its_child():
    goals = Settings(conversion="bought", goal=["photo:review", "review:Bought"]).goals
    assert [(goal.name, goal.parent) for goal in goals[2:]] == [("review", 1), ("photo", 2)]


@pytest.fixture(scope="module")
def funnel():
    """A log of four weeks with its true rates, and a model of its first three."""
    log, truth = (table.to_pandas() for table in esmm.simulate(48_000, days=28, **SHOP))
    return log, truth, fit(log[:36_000], position="position", members=1, **SHOP_LABELS)


def assert_rates_are_true(model, funnel, start, **settings):
    """A few huge orders decide how much the training rows earned, so that luck is allowed for."""
    log, truth, _ = funnel
    luck = log.revenue[:start].sum() / truth.expected_value[:start].sum()
    scores, truth = model.predict(log[start:], **settings), truth[start:]
    truth = truth.assign(expected_value=truth.expected_value * luck)
    assert sorted(scores) == sorted(truth)
    for name in ("pctr", "pcvr_hide", *truth.filter(like="pctcvr"), "expected_value"):
        assert scores[name].mean() / truth[name].mean() == pytest.approx(1, abs=0.06), name
        assert np.corrcoef(scores[name], truth[name])[0, 1] > 0.6, name


def test_each_goals_rate_and_the_expected_value_are_true_frozen_live_and_updated(funnel):
    log, _, model = funnel
    assert_rates_are_true(model, funnel, 36_000)
    assert_rates_are_true(model, funnel, 36_000, history=log[36_000:])
    updated = fit(log[30_000:42_000], init=model)
    assert updated.summary_.funnel.rows == 6000
    assert_rates_are_true(updated, funnel, 42_000)


def test_files_frames_http_and_onnx_agree_on_every_score(funnel):
    log, _, model = funnel
    model.save("m.esmm")
    model.export("m.onnx")
    rows = log[36_000:36_300].drop(
        columns=["click", "conversion", "save", "review", "hide", "revenue"]
    )
    rows.to_csv("rows.csv", index=False)
    expected = model.predict(rows)
    np.testing.assert_allclose(expected.pctcvr_review, expected.pctcvr * expected.pcvr_review, 1e-5)
    np.testing.assert_allclose(esmm.load("m.esmm").predict("rows.csv").to_pandas(), expected, 1e-5)
    exported = through_onnx(session("m.onnx"), rows, list(expected))
    np.testing.assert_allclose(exported, expected, rtol=1e-4)
    records = json.loads(log[36_000:36_300].to_json(orient="records", date_format="iso"))
    with serving("m.esmm") as client:
        reply = client.post("/predict", json={"rows": records}).json()
        np.testing.assert_allclose(pd.DataFrame(reply), expected, rtol=1e-5)
        assert client.post("/events", json={"rows": records}).json()["new"] == 300
        again = [records[0] | {"click": 1, "conversion": 1, "review": 1}]
        assert client.post("/events", json={"rows": again}).json()["updated"] == 1
        assert "expected_value" in client.get("/openapi.json").text


def test_evaluation_covers_every_goal_and_compares_those_that_both_models_have(funnel):
    log, _, model = funnel
    other = fit(
        log[:5000],
        position="position",
        goal="save",
        ignore=["review", "hide", "revenue"],
        members=1,
    )
    metrics = model.evaluate(log[36_000:], against=other, by="device", report="report.html")
    compared = {task for task, entries in metrics.to_dict().items() if "against" in entries}
    assert compared == {"ctr", "cvr", "ctcvr", "cvr_save", "ctcvr_save"}
    assert metrics["cvr_review"]["rows"] == log.conversion[36_000:].sum()
    page = Path("report.html").read_text()
    assert all(part in page for part in ("For review events", "CVR_hide calibration", "Revenue is"))


def test_a_column_that_gives_a_further_goal_away_stops_training(funnel):
    log = funnel[0][:8000].assign(stars=lambda log: np.where(log.review == 1, 4.5, np.nan))
    with pytest.raises(esmm.DataError, match=r"'stars' is set in 100% of review events"):
        fit(log, **SHOP_LABELS)


def test_a_rare_goal_borrows_from_a_common_one():
    rng = np.random.default_rng(0)
    user, keenness = rng.integers(400, size=30_000), rng.normal(size=400)
    log = pd.DataFrame({"user": [f"u{n}" for n in user], "click": rng.random(30_000) < 0.7})
    for name, logit in ("conversion", -1), ("follow", -5.5):
        log[name] = log.click & (rng.random(30_000) < 1 / (1 + np.exp(-logit - keenness[user])))
    together = fit(log, goal="follow", members=1).predict(log).pcvr_follow
    alone = fit(log.drop(columns="conversion"), conversion="follow", members=1).predict(log).pcvr
    ours, theirs = (np.corrcoef(np.log(each), keenness[user])[0, 1] for each in (together, alone))
    assert ours > 0.85 > theirs + 0.15


@pytest.mark.slow
def test_a_further_goal_that_is_still_pending_keeps_its_rate(funnel):
    log = funnel[0]
    age = (log.time[35_999] - log.time[:36_000]).dt.total_seconds() / 86_400
    early = log[:36_000].assign(
        save=log.save[:36_000] * (np.random.default_rng(0).exponential(2, 36_000) < age)
    )
    with pytest.warns(esmm.DataWarning, match="save events are probably still pending"):
        model = fit(early, position="position", members=1, **SHOP_LABELS)
    assert_rates_are_true(model, funnel, 36_000)

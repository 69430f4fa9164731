"""Under --request, a row is described against its request, whichever way and order it comes in."""

import copy
import json

import numpy as np
import pandas as pd
import pytest
from helpers import SCORES, fit, scores, serving, through_onnx
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import esmm
from esmm.export.check import session
from esmm.features import order, requests
from esmm.runtime.files import Scratch
from esmm.stages import request

HOUR = pd.Timedelta(hours=1)
pytestmark = pytest.mark.filterwarnings("ignore:.*has changed")


def searches(count, seed=0, sizes=(6, 15), start="2026-01-01"):
    """Visitors click the hotels that are cheap for their search, whose price level varies."""
    rng = np.random.default_rng(seed)
    search = np.arange(count).repeat(rng.integers(*sizes, count))
    relative_price = rng.normal(size=len(search))
    pctr = 1 / (1 + np.exp(1.6 + 1.2 * relative_price))
    log = pd.DataFrame({
        "search": [f"s{seed}-{number}" for number in search],
        "time": pd.Timestamp(start) + pd.to_timedelta(search * 300, "s"),
        "hotel": rng.integers(60, size=len(search)).astype(str).astype(object) + "h",
        "price": np.exp(4 + rng.normal(size=count)[search] + relative_price / 4).round(1),
        "click": (rng.random(len(search)) < pctr).astype(int),
    })  # fmt: skip
    return log.assign(conversion=log.click * (rng.random(len(log)) < 0.4)), pctr


@pytest.fixture(scope="module")
def log():
    return searches(2000)[0]


@pytest.fixture(scope="module")
def later():
    return searches(500, 1, start="2026-01-08")[0]


@pytest.fixture(scope="module")
def model(log):
    return fit(log, request="search", history_key="hotel", members=1, epochs=4)


@given(seed=st.integers(0, 1000), longest=st.sampled_from([3, 40, 1500]))
@settings(max_examples=12, deadline=None)
def test_the_features_are_those_of_pandas(seed, longest):
    rng = np.random.default_rng(seed)
    ids = rng.permutation(np.arange(5, dtype=np.uint64).repeat(rng.integers(1, longest, 5)))
    values = rng.normal(size=(len(ids), 4)).round(1).astype(np.float32)
    spec = request.RequestFeatures(numbers=[0, 1], history=[], goals=2, sizes=(2, 8, 30))
    features, unusual = spec.compared(values, ids, None)

    groups = pd.DataFrame(values, dtype=float).groupby(np.where(ids, ids, -1 - np.arange(len(ids))))
    size = groups[0].transform("size").to_numpy()[:, None]
    leads = (values - groups.transform("mean").to_numpy()) * size / np.maximum(size - 1, 1)
    z_scores = leads / np.sqrt(groups.transform("var").fillna(0).to_numpy() + 1 / 128)
    ranks = ((groups.rank().to_numpy() - 0.5) / size - 0.5) * 12**0.5
    is_usual = (size >= 2) & (size <= 30)
    expected = [np.log(size / 8) * is_usual, z_scores[:, :2], ranks[:, :2], leads[:, 2:]]
    np.testing.assert_allclose(features, np.hstack(expected), atol=1e-5)
    assert unusual == np.count_nonzero(~is_usual)


def test_requests_on_disk_are_found_whole(monkeypatch):
    monkeypatch.setattr(order, "BUCKET_ROWS", 1000)
    monkeypatch.setattr(order, "SAMPLE_ROWS", 100)
    monkeypatch.setattr(requests, "ROWS_AT_ONCE", 100)
    rng = np.random.default_rng(0)
    ids, times = rng.integers(1, 900, 20_000).astype(np.uint64), rng.random(20_000)
    with Scratch(None) as scratch:
        earliest = requests.request_times(ids, times, scratch)
    np.testing.assert_array_equal(earliest, pd.Series(times).groupby(ids).transform("min"))


def test_it_finds_what_is_cheap_for_its_search(model, log):
    test, truth = searches(1500, 2, start="2026-01-08")
    alone = fit(log, group="search", members=1, epochs=4)
    best, ours = (roc_auc_score(test.click, s) for s in (truth, scores(model, test)[:, 0]))
    assert ours > best - 0.03
    assert ours > roc_auc_score(test.click, scores(alone, test)[:, 0]) + 0.1
    assert model.evaluate(test).ctr.auc == pytest.approx(ours, abs=1e-4)
    assert model.settings_.group == "search"
    assert "search" not in model.columns_


def test_ten_times_the_candidates_keep_the_rates_and_the_ranking(model):
    test, truth = searches(150, 3, sizes=(100, 150), start="2026-01-08")
    with pytest.warns(esmm.DataWarning, match="as if their request had 1"):
        pctr = scores(model, test)[:, 0]
    assert pctr.mean() == pytest.approx(truth.mean(), rel=0.06)
    assert roc_auc_score(test.click, pctr) > roc_auc_score(test.click, truth) - 0.01


@pytest.mark.parametrize("is_live", [False, True])
def test_a_request_s_rows_may_lie_anywhere_in_a_file(model, later, is_live):
    options = {"history": later} if is_live else {}
    shuffled = later.sample(frac=1, random_state=0)
    shuffled[:2000].to_csv("a.csv", index=False)
    shuffled[2000:].to_parquet("b.parquet")
    np.testing.assert_allclose(
        scores(model, ["a.csv", "b.parquet"], **options),
        scores(model, later, **options)[shuffled.index],
        atol=1e-7,
    )


def test_a_later_row_passes_no_click_back_to_an_earlier_one(model, later):
    # Each search lasts an hour, so its last row could see what became of its first.
    is_last = ~later.search.duplicated(keep="last")
    spread = later.assign(time=later.time + is_last.astype(int) * HOUR)
    is_search = spread.search == "s1-300"
    spread.loc[is_search & is_last, "hotel"] = spread.hotel[is_search].iloc[0]
    changed = spread.assign(click=spread.click.mask(is_search, 1 - spread.click), conversion=0)
    before, after = (
        scores(model, spread, history=events) for events in (spread.assign(conversion=0), changed)
    )
    np.testing.assert_array_equal(before[is_search], after[is_search])
    assert (before != after).any()


@pytest.mark.filterwarnings("ignore:The size of a request")
@pytest.mark.parametrize("is_live", [pytest.param(False, marks=pytest.mark.slow), True])
def test_all_four_ways_agree(model, later, is_live):
    model = copy.deepcopy(model)
    if is_live:
        model.observe(later[:3000])
    model.save("m.esmm")
    model.export("m.onnx")
    rows = later[3500:3800].drop(columns=["click", "conversion"]).sample(frac=1, random_state=0)
    rows = rows.assign(
        search=rows.search.mask(rows.index % 17 == 0),
        price=rows.price.mask(rows.index % 11 == 0),
        time=(rows.time + rows.index % 3 * HOUR).mask(rows.index % 13 == 0),
    )
    rows.to_csv("rows.csv", index=False)
    from_file = scores(esmm.load("m.esmm"), "rows.csv")
    np.testing.assert_allclose(from_file, scores(model, rows), atol=1e-6)
    runner = session("m.onnx")
    with serving("m.esmm") as client:
        for batch in rows, rows[:1], rows[:0], rows.drop(columns="search"):
            records = json.loads(batch.to_json(orient="records", date_format="iso"))
            answer, expected = client.post("/predict", json={"rows": records}), scores(model, batch)
            over_http = np.column_stack([answer.json()[name] for name in SCORES])
            np.testing.assert_allclose(over_http, expected, atol=1e-6)
            np.testing.assert_allclose(through_onnx(runner, batch), expected, atol=1e-5)
        assert "6 to 14 rows" in answer.json()["warnings"][0]
        assert "warnings" not in client.post("/predict", json={"rows": records[:9]}).json()


def test_one_call_is_one_request_but_a_file_must_name_them(model, later):
    one = later[later.search == "s1-7"]
    np.testing.assert_array_equal(scores(model, one.drop(columns="search")), scores(model, one))
    one.drop(columns="search").to_csv("rows.csv", index=False)
    with pytest.raises(esmm.DataError, match="'search'"):
        model.predict("rows.csv")
    with pytest.raises(esmm.DataError, match="--request"):
        model.evaluate(later.drop(columns="search"))


def test_an_update_a_comparison_and_a_report_keep_the_features(model, log, later):
    test = searches(500, 4, start="2026-01-10")[0]
    before = model.evaluate(test, report="report.html").ctr.auc
    assert fit(later, init=model).evaluate(test).ctr.auc > before - 0.01
    comparison = esmm.compare(
        log, test, "esmm", 1, 0.5, request="search", valid=later, members=1, epochs=4, quiet=True
    )
    assert comparison["esmm"]["ctr"]["auc"] > before - 0.02


def test_a_down_sampled_log_gets_no_request_features(log, later, capsys):
    sampled = log[(log.click == 1) | (np.random.default_rng(0).random(len(log)) < 0.2)]
    model = fit(sampled, request="search", unclicked_kept=0.2, members=1, epochs=1, quiet=False)
    assert "--request acts only as --group" in capsys.readouterr().err
    np.testing.assert_array_equal(scores(model, later[:1]), scores(model, later)[:1])


def test_a_column_that_names_no_requests_is_refused(log, model, monkeypatch):
    with pytest.raises(esmm.DataError, match="its own value of --request"):
        fit(log.assign(search=log.index), request="search")
    monkeypatch.setattr(requests, "LARGEST_REQUEST", 100)
    with pytest.raises(esmm.DataError, match="One request has 500 rows"):
        model.predict(log[:500].drop(columns="search"))


def test_inspect_suggests_the_flag_for_rows_of_one_moment(cli, shop):
    shop.to_csv("plain.csv", index=False)
    searches = shop.assign(search=[f"s{row // 6}" for row in range(len(shop))])
    searches["time"] = searches.groupby("search").time.transform("min")
    searches.to_csv("searches.csv", index=False)
    assert "--request search compares" in cli("inspect", "searches.csv").err
    assert "--request" not in cli("inspect", "plain.csv").err

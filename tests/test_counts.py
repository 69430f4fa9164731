"""Rows of counts train and evaluate as the impressions that they stand for."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit, scores, serving
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import esmm
from esmm.dataset.thinning import _dealt

QUICK = {"counts": "shown", "members": 1}
LABELS = ["shown", "click", "conversion"]


def report(seed=0, days=None):
    """A row for each keyword, or for each keyword and day. Their sizes vary widely."""
    shared, rng = np.random.default_rng(99), np.random.default_rng(seed)
    appeal, quality, size = shared.normal(size=(3, 300))
    rows = pd.DataFrame({"keyword": [f"k{n}" for n in range(300)], "bid": size.round(2)})
    if days is not None:
        rows = rows.merge(
            pd.DataFrame({"date": pd.Timestamp("2025-03-03") + pd.to_timedelta(days, "D")}), "cross"
        )
    each = np.repeat(np.arange(300), len(rows) // 300)
    rows["shown"] = rng.poisson(np.exp(5 + size[each]))
    rows["click"] = rng.binomial(rows.shown, 1 / (1 + np.exp(2 - 0.7 * appeal[each])))
    rows["conversion"] = rng.binomial(rows.click, 1 / (1 + np.exp(1 - 0.7 * quality[each])))
    return rows


def expanded(rows):
    log = rows.loc[rows.index.repeat(rows.shown)]
    place = log.groupby(level=0).cumcount()
    log = log.assign(click=place < log.click, conversion=place < log.conversion)
    return log.drop(columns="shown").sample(frac=1, random_state=0, ignore_index=True)


@pytest.fixture(scope="module")
def model():
    return fit(report(), **QUICK)


def test_they_rank_as_their_expanded_log_does_though_no_id_is_in_two_rows(model):
    test, other = expanded(report(1)), fit(expanded(report()), members=1)
    ours, theirs = scores(model, test), scores(other, test)
    for goal, label, rows in (0, test.click, slice(None)), (1, test.conversion, test.click):
        auc, wanted = (roc_auc_score(label[rows], each[rows, goal]) for each in (ours, theirs))
        assert auc > wanted - 0.005
        assert ours[rows, goal].mean() / label[rows].mean() == pytest.approx(1, abs=0.04)


def test_the_metrics_and_their_intervals_are_those_of_the_impressions(model):
    other, test = fit(report(2), **QUICK), report(1)
    ours = model.evaluate(test, against=other, report="report.html").to_dict()
    for task, wanted in model.evaluate(expanded(test), against=other).to_dict().items():
        assert (ours[task]["rows"], ours[task]["positives"]) == (
            wanted["rows"],
            wanted["positives"],
        )
        for name, ends in wanted["intervals"].items():
            assert ours[task][name] == pytest.approx(wanted[name])
            assert ours[task]["intervals"][name] == pytest.approx(ends)
            paired = ours[task]["against"][name]["interval"]
            assert paired == pytest.approx(wanted["against"][name]["interval"], abs=1e-7)


def test_a_billion_impressions_a_row_train_as_well():
    huge = report().assign(**{name: lambda rows, name=name: rows[name] * 10**7 for name in LABELS})
    observed = huge.click / huge.shown
    errors = (fit(huge, **QUICK).predict(huge).pctr - observed).abs()
    assert np.average(errors.fillna(0), weights=huge.shown) < 0.01


@given(st.lists(st.floats(0, 1), min_size=3, max_size=3), st.floats(0, 1e6))
def test_dealing_keeps_each_total_and_each_parent_above_its_children(shares, shown):
    click, conversion, hide = shown * shares[0], shown * shares[0] * shares[1], shown * shares[2]
    counts = np.array([[shown, click, conversion, hide]])
    [dealt] = _dealt(counts, np.random.default_rng(0))
    np.testing.assert_allclose(dealt.sum(axis=0), counts[0], atol=1e-6)
    assert (dealt >= 0).all()
    assert (dealt[:, [0, 1, 0]] >= dealt[:, 1:]).all()


def test_impossible_counts_are_capped_and_other_faults_refused():
    rows = report()
    wrong = rows.assign(click=rows.click.mask(rows.index < 3, rows.shown + 5))
    with pytest.warns(esmm.DataWarning, match="3 rows have more clicks than impressions"):
        funnel = fit(wrong, epochs=1, **QUICK).summary_.funnel
    assert funnel.totals[:2] == [rows.shown.sum(), np.minimum(wrong.click, rows.shown).sum()]
    for faulty, settings, message in [
        (rows.assign(click=-1), QUICK, "row 1, column 'click': -1 is not a count"),
        (rows, QUICK | {"counts": "click", "click": "shown"}, "Check --click and --counts"),
        (rows, {}, "name the impressions' with --counts"),
        (rows.assign(rate=rows.click / rows.shown), QUICK, "'rate' has a rank correlation of"),
    ]:
        with pytest.raises(esmm.DataError, match=message):
            fit(faulty, **settings)
    for name, value in {
        "request": "a",
        "weight": "a",
        "converted_at": "a",
        "method": "ple",
    }.items():
        with pytest.raises(esmm.SettingsError, match="--counts"):
            esmm.ESMM(counts="shown", **{name: value})


def test_the_next_report_is_new_and_the_same_one_is_not(model):
    assert fit(report(1), init=model).summary_.funnel.totals[0] == report(1).shown.sum()
    assert fit(report(), init=model).summary_ is None


@pytest.fixture(scope="module")
def daily():
    rows = report(days=range(16))
    return rows, fit(rows[rows.date < "2025-03-15"], **QUICK)


def test_a_restated_row_replaces_the_old_one_in_the_history(daily):
    rows, model = daily
    model.save("m.esmm")
    since, last = (
        rows[rows.date.between("2025-03-15", "2025-03-17")],
        rows[rows.date > "2025-03-17"],
    )
    expected = scores(model, last, history=since)
    assert np.abs(expected - scores(model, last)).max() > 0.01
    drafts = (
        since.assign(**{name: since[name] // 2 for name in LABELS}),
        since.assign(shown=since.shown + 9),
    )
    live = esmm.load("m.esmm")
    assert [live.observe(each).updated > 800 for each in (*drafts, since, since)] == [0, 1, 1, 0]
    np.testing.assert_allclose(scores(live, last), expected, atol=2e-3)
    with serving("m.esmm") as client:
        for each in drafts[0], since:
            records = each.astype({"date": str}).to_dict("records")
            assert client.post("/events", json={"rows": records}).status_code == 200
        reply = client.post(
            "/predict", json={"rows": last.astype({"date": str}).to_dict("records")}
        )
    np.testing.assert_allclose(reply.json()["pctr"], expected[:, 0], atol=2e-3)


def test_an_update_learns_only_what_a_restated_row_has_gained(daily):
    rows, model = daily
    since, last = (
        rows[rows.date.between("2025-03-13", "2025-03-17")],
        rows[rows.date > "2025-03-17"],
    )
    is_young = since.date == "2025-03-17"
    draft = since.assign(conversion=since.conversion.mask(is_young, since.conversion // 2))
    with pytest.warns(esmm.DataWarning, match="probably still pending"):
        early = fit(draft, init=model)
    once, twice = fit(since, init=model), fit(since, init=early)
    np.testing.assert_allclose(
        twice._model.running_counts[..., :2], once._model.running_counts[..., :2], atol=0.05
    )
    assert twice.evaluate(last).cvr.calibration == pytest.approx(1, abs=0.05)

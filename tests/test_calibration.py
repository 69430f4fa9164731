"""Predictions match the simulator's true rates on logs that often miscalibrate a model."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from helpers import fit, labelled

import esmm

ROWS, SEARCH = 150_000, 10
SHOP = {"users": 3000, "items": 500, "ctr": 0.15, "cvr": 0.3}


@cache
def simulated(seed, rows=ROWS, **shop):
    """Return a simulated log with its true rates as further columns."""
    return pd.concat([t.to_pandas() for t in esmm.simulate(rows, seed, **SHOP | shop)], axis=1)


def train(log, **settings):
    hidden = ["pctr", "pcvr", "pctcvr", *([] if "converted_at" in settings else ["time"])]
    return fit(log.drop(columns=hidden), **{"epochs": 4, "members": 1} | settings)


def check(model, test):
    """pCVR is a rate among clicks, so each row counts by its true chance of one."""
    predicted = model.predict(test)
    for rate, weights in [("pctr", None), ("pcvr", test.pctr), ("pctcvr", None)]:
        ratio = np.average(predicted[rate], weights=weights) / np.average(
            test[rate], weights=weights
        )
        assert ratio == pytest.approx(1, abs=0.06), rate


def relabelled(log, seed, **rates):
    rng = np.random.default_rng(seed)
    log = log.assign(**rates).assign(pctcvr=lambda log: log.pctr * log.pcvr)
    click = log.click if "click" in rates else rng.random(len(log)) < log.pctr
    return log.assign(click=click, conversion=click & (rng.random(len(log)) < log.pcvr))


def shuffled(log):
    return log.sample(frac=1, random_state=0)


def searches(seed):
    """Each search has exactly one click, which its rows compete for."""
    log = simulated(seed)
    share = log.pctr.to_numpy().reshape(-1, SEARCH)
    share = share / share.sum(axis=1, keepdims=True)
    won = np.random.default_rng(seed).multinomial(1, share).ravel() == 1
    search = [f"{seed}-{row // SEARCH}" for row in range(len(log))]
    return relabelled(log.assign(search=search), seed, pctr=share.ravel(), click=won)


def requests(seed):
    """Each request has a large random effect, and its id never comes back."""
    log, request = simulated(seed), np.arange(ROWS) // 20
    request_odds = np.exp(1.5 * np.random.default_rng(seed).normal(size=(2, ROWS)))[:, request]
    odds = log[["pctr", "pcvr"]].to_numpy().T
    odds = request_odds * odds / (1 - odds) / 2
    pctr, pcvr = odds / (1 + odds)
    return relabelled(log.assign(request=request + seed * ROWS), seed, pctr=pctr, pcvr=pcvr)


@pytest.mark.parametrize("order", [None, ["click", "conversion"], "user_id"])
@pytest.mark.slow
def test_shuffled_or_sorted(order):
    log = shuffled(simulated(0))
    check(train(log.sort_values(order) if order else log), simulated(1))


@pytest.mark.parametrize("settings", [{}, {"group": "search"}])
def test_searches_with_one_click_each(settings):
    model = train(shuffled(searches(0)), **settings)
    assert "search" not in model.columns_
    check(model, searches(1))


@pytest.mark.filterwarnings("ignore:Column 'request' is unseen")
@pytest.mark.parametrize("arrange", [shuffled, pd.DataFrame.copy])
@pytest.mark.slow
def test_request_ids_that_never_come_back(arrange):
    check(train(arrange(requests(0))), requests(1))


def test_a_larger_count_moves_the_score_and_a_later_id_does_not():
    rng = np.random.default_rng(0)
    views = rng.lognormal(6, 1, 20_000).astype(int)
    log = labelled(
        len(views),
        ctr=np.where(views > 1000, 0.6, 0.2),
        views=views,
        order=rng.integers(2000, size=len(views)),
    )
    model = fit(log, members=1)
    predicted = model.predict(
        pd.DataFrame({"views": [10, 10, 10**7], "order": [-5, 10**6, 10**6]})
    ).pctr
    assert predicted[0] == predicted[1] == pytest.approx(0.2, abs=0.05)
    assert predicted[2] > 0.5
    assert model.export("m.onnx") < 1e-5


def test_with_times_the_folds_are_periods_and_request_ids_are_left_out():
    log = requests(0)[:30_000].drop(columns=["pctr", "pcvr", "pctcvr"])
    columns = fit(shuffled(log), members=1).summary_.columns
    assert columns["request"] == "left out: its values never come back later"


@pytest.mark.parametrize("settings", [{"weight": "w"}, {"unclicked_kept": 0.1}])
def test_down_sampled(settings):
    def sampled(seed):
        log = simulated(seed)
        log = log[(log.click == 1) | (np.random.default_rng(0).random(ROWS) < 0.1)]
        return log.assign(w=np.where(log.click, 0.001, 0.01)) if "weight" in settings else log

    model = train(sampled(0), **settings)
    check(model, simulated(1))
    assert model.evaluate(sampled(1)).ctr.calibration == pytest.approx(1, abs=0.06)


def test_position_is_learned_apart_from_what_the_old_ranker_put_first():
    def ranked(seed):
        log = simulated(seed, rows=250_000)
        logit = np.log(log.pctr / (1 - log.pctr)) + 0.6 * np.log(log.position)
        noise = np.random.default_rng(seed).normal(size=len(log))
        appeal = logit.groupby(log.item_id).transform("mean")
        position = 1 + pd.qcut(noise - appeal, 10, labels=False)
        on_top, shown = (1 / (1 + np.exp(0.6 * np.log(slot) - logit)) for slot in (1, position))
        return relabelled(log.assign(position=position), seed, pctr=shown), on_top

    model, (test, on_top) = train(ranked(0)[0], position="position"), ranked(1)
    check(model, test)
    assert "position" not in model.columns_
    unranked = model.predict(test.drop(columns="position"))
    pd.testing.assert_frame_equal(unranked, model.predict(test.assign(position=1)))
    last = model.predict(test.assign(position=10))
    pd.testing.assert_series_equal(last.pcvr, unranked.pcvr)
    drop = np.log(unranked.pctr / (1 - unranked.pctr)) - np.log(last.pctr / (1 - last.pctr))
    assert drop.mean() == pytest.approx(0.6 * np.log(10), rel=0.15)
    top, bottom = (test.click[test.position == slot].mean() for slot in (1, 10))
    assert np.log(top / (1 - top) * (1 - bottom) / bottom) > 1.3 * 0.6 * np.log(10)
    assert drop.std() < 1e-3
    assert np.corrcoef(unranked.pctr, on_top)[0, 1] > 0.85


@pytest.mark.slow
def test_fresh_clicks_are_not_taken_as_failures():
    log = simulated(0, delay=3, days=10)
    model = train(log, converted_at="converted_at", window="7d")
    within_window = 1 - np.exp(-7 / 3)
    test = simulated(1, delay=3, days=10)
    check(model, test.assign(pcvr=test.pcvr * within_window, pctcvr=test.pctcvr * within_window))
    assert log.conversion.sum() < 0.85 * within_window * log.pctcvr.sum()

    metrics = model.evaluate(test, as_of="2025-03-13")
    mature = test[test.time <= "2025-03-06"]
    in_time = mature.converted_at - mature.time <= pd.Timedelta(days=7)
    assert (metrics.ctr.rows, metrics.ctcvr.rows) == (len(test), len(mature))
    assert (metrics.cvr.rows, metrics.cvr.positives) == (mature.click.sum(), in_time.sum())
    assert metrics.cvr.calibration == pytest.approx(1, abs=0.08)


@pytest.mark.slow
def test_rates_that_drift_are_predicted_as_they_stand_at_the_end():
    log = simulated(0, rows=180_000, drift=2, days=30)
    past, future = log[:170_000], log[170_000:]
    assert past.pctcvr.mean() > 1.1 * future.pctcvr.mean()
    model = fit(past.drop(columns=["pctr", "pcvr", "pctcvr"]), members=1)
    check(model, future)
    later, latest = (future.assign(time=future.time + pd.Timedelta(weeks=n)) for n in (52, 104))
    check(model, later)
    pd.testing.assert_frame_equal(model.predict(later), model.predict(latest))


def test_conversion_times_come_from_a_column_or_from_the_orders():
    log = simulated(0, rows=5000, delay=3, days=10).assign(id=range(5000))
    orders = log.loc[log.conversion == 1, ["id", "converted_at"]]
    settings = {"converted_at": "converted_at", "window": "2d", "as_of": "2025-03-12"}
    models = [
        train(log, **settings),
        train(log.drop(columns="conversion"), **settings),
        train(
            log.drop(columns=["conversion", "converted_at"]), conversions=(orders, "id"), **settings
        ),
    ]
    counted = (log.converted_at - log.time <= pd.Timedelta(days=2)) & (
        log.converted_at <= "2025-03-12"
    )
    for model in models:
        assert model.summary_.funnel.conversions == counted.sum()
        pd.testing.assert_frame_equal(model.predict(log), models[0].predict(log))


@pytest.mark.filterwarnings("ignore:.* was trained on")
def test_weekdays_that_a_short_down_sampled_log_lacks(capsys):
    log = simulated(0, days=7)
    first = log[: 3 * ROWS // 7].drop(columns=["pctr", "pcvr", "pctcvr"])
    first = first[(first.click == 1) | (np.random.default_rng(0).random(len(first)) < 0.1)]
    model, later = fit(first, unclicked_kept=0.1, members=1), log[ROWS // 2 :]
    assert model.predict(later, quiet=False).pctr.mean() == pytest.approx(
        later.pctr.mean(), rel=0.06
    )
    assert "Warning" not in capsys.readouterr().err
    assert abs(model._model.level.final[0]) < 0.2  # so the additive model has the rate right too

    # A log that is not down-sampled is recognised as such, unless the call says otherwise.
    assert model.evaluate(later) == model.evaluate(later, unclicked_kept=1)
    assert model.evaluate(first) == model.evaluate(first, unclicked_kept=0.1)
    assert model.evaluate(later, unclicked_kept=0.1).ctr.calibration > 5
    comparison = esmm.compare(
        first, later, "esmm", 1, unclicked_kept=0.1, members=1, epochs=1, quiet=True
    )
    assert comparison["esmm"]["ctr"]["calibration"] == pytest.approx(1, abs=0.1)

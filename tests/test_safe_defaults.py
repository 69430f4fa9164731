"""The default settings give the true rates on ordinary logs."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit, labelled, scores
from synthetic_logs import (
    TRUTH,
    impressions,
    logit,
    ratios,
    shifted,
    sigmoid,
    with_delays,
    with_labels,
)

import esmm

RIGHT = pytest.approx([1, 1], abs=0.1)


def train(log, **settings):
    return fit(log.drop(columns=TRUTH), **{"members": 1, "epochs": 4} | settings)


def next_week(days):
    log = impressions(20_000, seed=50, days=7)
    return log.assign(time=log.time + pd.Timedelta(days=days))


def with_orders(log):
    log = log.assign(id=[f"x{row}" for row in range(len(log))])
    orders = log.loc[log.conversion == 1, ["id", "converted_at"]]
    return log.drop(columns=["conversion", "converted_at"]), orders


@pytest.mark.parametrize("name", ["ordered_at", "time"])
def test_a_conversion_tables_own_times_are_used_without_a_flag(name):
    log, orders = with_orders(with_delays(impressions(40_000), mean_days=2))
    log.loc[5, "time"] = None
    table = orders.rename(columns={"converted_at": name}), "id"
    model = train(log, conversions=table)
    test = next_week(21)
    assert ratios(model, test) == RIGHT
    assert (model.settings_.converted_at, model.settings_.window) == (name, "7d")
    with_flag = train(log, conversions=table, converted_at=name)
    np.testing.assert_array_equal(scores(model, test), scores(with_flag, test))


def test_slow_conversions_get_a_longer_window():
    log, orders = with_orders(with_delays(impressions(40_000, days=60), mean_days=7))
    model = train(log, conversions=(orders, "id"))
    assert model.settings_.window == "30d"
    assert ratios(model, next_week(60)) == RIGHT


def test_prompt_conversions_need_no_window():
    log, orders = with_orders(with_delays(impressions(3000), mean_days=0.01))
    assert train(log, conversions=(orders, "id"), epochs=1).settings_.converted_at is None


def test_the_default_window_does_not_cut_many_conversions_in_silence():
    log = with_delays(impressions(5000, days=60), mean_days=7)
    with pytest.warns(esmm.DataWarning, match="after the window of 7d"):
        train(log, converted_at="converted_at", epochs=1)


@pytest.mark.parametrize(("rows", "mean_days"), [(40_000, 2), (20_000, 1)])
def test_pending_conversions_are_no_trend(rows, mean_days):
    log = with_delays(impressions(rows), mean_days).drop(columns="converted_at")
    with pytest.warns(esmm.DataWarning, match="probably still pending.*--converted-at"):
        model = train(log)
    assert ratios(model, next_week(21)) == RIGHT


@pytest.mark.parametrize(
    ("days", "click", "conversion", "settings"),
    [(12, 0, -0.8, {}), (4, -0.6, -0.8, {}), (4, 0, 0.8, {}), (5, 0, -0.8, {"window": "1h"})],
)
@pytest.mark.slow
def test_a_real_change_of_base_rate_is_followed(days, click, conversion, settings):
    log = impressions(50_000, days=28)
    since = log.time > log.time.max() - pd.Timedelta(days=days)
    model = train(shifted(log, since, click, conversion), **settings)
    assert ratios(model, shifted(next_week(28), True, click, conversion)) == RIGHT


@pytest.mark.parametrize(("soonest", "latest"), [(2.4, 5.6), (3, 3)])
def test_conversions_that_never_come_at_once_are_pending_too(soonest, latest):
    log = impressions(40_000)
    delay = pd.to_timedelta(np.random.default_rng(0).uniform(soonest, latest, len(log)), "D")
    with pytest.warns(esmm.DataWarning, match="probably still pending"):
        model = train(log.assign(conversion=log.conversion * (log.time + delay < log.time.max())))
    assert ratios(model, next_week(21)) == RIGHT


@pytest.mark.parametrize("mean_days", [0.01, 2])
def test_a_conversion_table_that_ends_before_the_impressions(mean_days):
    log, orders = with_orders(with_delays(impressions(40_000), mean_days))
    orders = orders[orders.converted_at < log.time.max() - pd.Timedelta(days=3)]
    with pytest.warns(esmm.DataWarning, match=r"3\.0 days"):
        model = train(log, conversions=(orders, "id"))
    assert ratios(model, next_week(21)) == RIGHT


def test_clicks_that_end_before_the_impressions_stop_training():
    log = impressions(10_000)
    log.loc[log.time > log.time.max() - pd.Timedelta(days=3), ["click", "conversion"]] = 0
    with pytest.raises(esmm.DataError, match=r"last 3\.0 days .* next to no clicks"):
        train(log)


@pytest.mark.parametrize("dated", [["time", "converted_at"], ["time"], ["converted_at"]])
def test_times_that_are_only_dates(dated):
    log = with_delays(impressions(40_000), mean_days=1.5)
    log = log.assign(**{name: log[name].dt.floor("D") for name in dated})
    assert ratios(train(log, converted_at="converted_at"), next_week(21)) == RIGHT


def test_a_later_conversion_table_may_call_its_time_something_else():
    log, orders = with_orders(with_delays(impressions(5000), mean_days=2))
    model = train(log, conversions=(orders, "id"), epochs=1)
    log, orders = with_orders(with_delays(impressions(5000, seed=1), mean_days=2))
    renamed = orders.rename(columns={"converted_at": "paid_at"})
    same, other = (model.evaluate(log, conversions=(table, "id")) for table in (orders, renamed))
    assert same == other
    assert same.ctcvr.rows < same.ctr.rows


def test_a_weekends_lower_conversions_are_not_pending():
    log = impressions(100_000, days=28)
    train(
        shifted(log, log.time.dt.day_of_week > 4, conversion=-0.5), epochs=1
    )  # a warning would fail


def times_beside(log):
    rng, user = np.random.default_rng(0), pd.factorize(log.user)[0]
    days = pd.to_timedelta(rng.uniform(0, 900, (2, len(log))).ravel(), "D").round("s")
    days_by_user, days_by_row = days[user], days[len(log) :]
    return {
        "signup_time": log.time.min() - days_by_user,
        "t0": log.time.min() - days_by_user,  # only the values tell what this is
        "t1": log.time - days_by_row,
        "t2": log.time + days_by_row,
        "t3": log.time.dt.floor("D"),
        "t4": log.time + pd.Timedelta(seconds=3),
    }


@pytest.mark.parametrize(
    ("other", "is_shuffled"),
    [("signup_time", True), ("t0", True), ("t1", True), ("t2", False), ("t3", True), ("t4", True)],
)
def test_the_evident_time_is_taken(other, is_shuffled, cli):
    log = impressions(3000, users=200)
    log.insert(0, other, times_beside(log)[other])
    log = log.drop(columns=TRUTH).rename(columns={"time": "when"})
    log.loc[7, "when"] = None
    (log.sample(frac=1, random_state=0) if is_shuffled else log).to_csv("log.csv", index=False)
    lines = cli("inspect", "log.csv").out.splitlines()
    assert [line.split()[0] for line in lines if "time of the impression" in line] == ["when"]


def test_a_tie_between_times_is_asked_about():
    log = impressions(2000).rename(columns={"time": "a"}).sample(frac=1, random_state=0)
    log["b"] = np.random.default_rng(0).permutation(log.a)
    with pytest.raises(esmm.DataError, match=r"--time [ab] or --time [ab]"):
        train(log)
    assert train(log, time="b", epochs=1).summary_.columns["b"].startswith("time of the impression")


def test_a_lone_sign_up_time_is_not_the_impressions():
    log = impressions(3000, users=200)
    model = train(log.assign(signup_time=times_beside(log)["signup_time"]).drop(columns="time"))
    assert model.columns_ == ["item", "price", "user"]


def test_copied_rows_give_the_clean_logs_model():
    log, test = impressions(30_000).drop(columns="time"), impressions(40_000, seed=50)
    log["id"] = [f"x{row}" for row in range(len(log))]
    clean, model = train(log), train(pd.concat([log, log.sample(frac=0.2, random_state=0)]))
    assert ratios(model, test) == RIGHT
    assert model.evaluate(test).cvr.auc > clean.evaluate(test).cvr.auc - 0.01


def test_identical_rows_are_ordinary_in_a_log_of_few_columns():
    rng = np.random.default_rng(0)
    pair, rates = rng.integers(900, size=30_000), rng.choice([0.1, 0.4], 900)
    names = np.array([f"v{number}" for number in range(30)])
    log = labelled(len(pair), ctr=rates[pair], seed=1, a=names[pair // 30], b=names[pair % 30])
    # Only other rows of the same pair can tell its rate.
    assert np.corrcoef(scores(fit(log, members=1), log)[:, 0], rates[pair])[0, 1] > 0.8


@pytest.mark.parametrize("bots", [3, 40])
def test_new_users_are_not_taken_for_the_bots_that_fill_a_log(bots):
    log, rng = impressions(40_000), np.random.default_rng(0)
    is_bot = rng.random(len(log)) < 0.4
    log.loc[is_bot, "user"] = rng.choice([f"b{n}" for n in range(bots)], is_bot.sum())
    log.loc[is_bot, TRUTH] = 0.9, 0.002
    model = train(with_labels(log))
    with pytest.warns(esmm.DataWarning, match="'user' is unseen"):
        assert ratios(model, impressions(20_000, seed=50, first_user=5000)) == RIGHT
    assert ratios(model, impressions(20_000, seed=50)) == RIGHT


@pytest.mark.filterwarnings("ignore:Column '(user|search)' is unseen")
def test_a_visitor_and_their_search_are_new_together():
    def searches(seed):
        log, rng = impressions(40_000, seed).drop(columns="time"), np.random.default_rng(seed)
        lengths = rng.integers(3, 40, 5000)
        search = np.repeat(np.arange(5000), lengths)[: len(log)]
        search_logits = rng.normal(-1, 1, 5000) - 0.7 * np.log(lengths / 15)
        names = {name: [f"{name}{seed}-{n}" for n in search] for name in ("user", "search")}
        log = log.assign(**names, pctr=sigmoid(logit(log.pctr) + search_logits[search]))
        return with_labels(log, seed).sample(frac=1, random_state=0)

    assert ratios(train(searches(0)), searches(9)) == RIGHT


def test_lists_that_are_logged_only_once_clicked_stay_together():
    log = impressions(60_000).drop(columns=["time", "user"])
    search = np.arange(len(log)) // 10
    search_logits = np.random.default_rng(0).normal(-1.5, 1, len(log))[search]
    log = with_labels(log.assign(search=[f"s{n}" for n in search], pctr=sigmoid(search_logits)))
    log = log[log.groupby("search").click.transform("any")].sample(frac=1, random_state=0)
    assert "search" not in train(log, epochs=1).columns_


def test_a_test_log_is_down_sampled_or_full_as_its_clicks_show():
    def sampled(seed, share):
        log = impressions(20_000, seed)
        return log[(log.click == 1) | (np.random.default_rng(seed).random(len(log)) < share)]

    model = train(sampled(0, 0.3), unclicked_kept=0.3)
    for share in (0.3, 1):
        assert model.evaluate(sampled(1, share)).ctr.calibration == pytest.approx(1, abs=0.1)
    for share in (0.1, 0.55):
        with pytest.raises(esmm.DataError, match=r"Neither fits.*--unclicked-kept"):
            model.evaluate(sampled(1, share))
        metrics = model.evaluate(sampled(1, share), unclicked_kept=share)
        assert metrics.ctr.calibration == pytest.approx(1, abs=0.1)


def test_labels_as_words_or_left_empty_by_a_join(shop, trained):
    words = shop.assign(
        click=np.where(shop.click, "Yes", "no"),
        conversion=np.where(shop.click, np.where(shop.conversion, "Y", "N"), ""),
    )
    joined = shop.assign(conversion=shop.conversion.where(shop.click == 1))
    for log in words, joined:
        np.testing.assert_array_equal(scores(fit(log, epochs=3), shop), scores(trained, shop))
    with pytest.raises(esmm.DataError, match="an empty cell is no label, and the row was clicked"):
        fit(shop.assign(conversion=shop.conversion.where(shop.conversion == 1)))
    with pytest.raises(esmm.DataError, match="'maybe' is not a label"):
        fit(words.replace({"conversion": {"N": "maybe"}}))


def test_a_group_that_is_left_out_only_keeps_rows_together():
    model = train(impressions(3000, users=50), group="item", ignore="item", epochs=1)
    assert "item" not in model.columns_


def test_a_typed_day_in_an_events_key_matches_its_text():
    log = impressions(2000).assign(day=lambda log: log.time.dt.floor("D"), id=range(2000))
    clicks = log.loc[log.click == 1, ["id", "day"]]
    clicks = clicks.assign(day=clicks.day.dt.strftime("%Y-%m-%d %H:%M:%S"))
    model = train(log.drop(columns="click"), clicks=(clicks, "id,day"), epochs=1)
    assert model.summary_.funnel.clicks == len(clicks)

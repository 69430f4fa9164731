"""A backtest scores each period from what was known before it."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import fit
from sklearn.metrics import roc_auc_score

import esmm
from esmm import backtesting

QUICK = {"members": 1, "epochs": 1, "crosses": 0, "trees": False, "quiet": True}
CUT = pd.Timestamp("2025-03-07")


@pytest.fixture(scope="module")
def log():
    return esmm.simulate(4000, users=100, items=40, ctr=0.4, cvr=0.4, days=6, delay=0.5)[
        0
    ].to_pandas()


def as_columns(log):
    return log, {"converted_at": "converted_at", "window": "2d"}


def as_untimed(log):
    return log.drop(columns="converted_at"), {"conversion_lag": "12h"}


def as_tables(log):
    log = log.assign(id=[f"x{n}" for n in log.index])
    clicks = log.loc[log.click == 1, ["id"]].assign(time=log.time + pd.Timedelta("6h"))
    orders = log.loc[log.conversion == 1, ["id", "converted_at"]]
    shown = log.drop(columns=["click", "conversion", "converted_at"])
    return shown, {"clicks": (clicks, "id"), "conversions": (orders, "id"), "window": "2d"}


@pytest.mark.filterwarnings("ignore::esmm.DataWarning")
@pytest.mark.parametrize("shape", [as_columns, as_untimed, as_tables])
def test_no_period_is_scored_with_labels_from_its_own_time_or_later(log, shape, monkeypatch):
    def scores_by_period(log):
        scores = []

        def evaluate_log(*arguments):
            scores.append(np.array((run := real(*arguments)).outcomes.rates))
            return run

        with monkeypatch.context() as patch:
            patch.setattr(backtesting, "evaluate_log", evaluate_log)
            data, settings = shape(log.sample(frac=1, random_state=0))
            periods = esmm.backtest(data, "1d", **settings, **QUICK).periods
        starts = [pd.Timestamp(period.start) for period in periods for _ in (0, *period.older)]
        return list(zip(starts, scores, strict=True))

    # Every label that could not be known before the cut is changed.
    real, changed = backtesting.evaluate_log, log.copy()
    is_later = log.time >= CUT - pd.Timedelta("6h" if shape is as_tables else 0)
    changed.loc[is_later, "click"] = 1 - log.click
    unknown = (
        log.time >= CUT - pd.Timedelta("12h") if shape is as_untimed else log.converted_at >= CUT
    )
    changed.loc[is_later | unknown, ["conversion", "converted_at"]] = 0, pd.NaT
    pairs = list(zip(scores_by_period(log), scores_by_period(changed), strict=True))
    moved = (start for (start, a), (_, b) in pairs if not np.array_equal(a, b))
    assert next(moved) == CUT + pd.Timedelta("1D")


def test_the_command_gives_evaluates_metrics_and_what_an_older_model_loses(cli):
    shop = {"users": 200, "items": 600, "ctr": 0.3, "cvr": 0.3, "days": 8, "item_life": 1.5}
    log = esmm.simulate(12_000, **shop)[0].to_pandas()
    log.assign(old=1 / log.position).to_csv("log.csv", index=False)
    flags = [part for name in ("members", "epochs") for part in (f"--{name}", 1)]
    flags += ["--against-scores", "pctr=old"]
    run = cli("backtest", "log.csv", "--every", "1d", "--json", "--report", "report.html", *flags)
    results = json.loads(run.out)
    first, by_day = results["periods"][0], log.groupby(log.time.dt.floor("D"))
    assert (first["start"], first["end"]) == ("2025-03-06T00:00:00", "2025-03-07T00:00:00")
    assert [period["ctr"]["rows"] for period in results["periods"]] == by_day.size()[3:].tolist()
    model = fit(log[log.time < "2025-03-05 23:55"], members=1, epochs=1)
    expected = model.evaluate(by_day.get_group(pd.Timestamp("2025-03-06"))).to_dict()
    assert first["ctcvr"].keys() == expected["ctcvr"].keys()
    assert first["ctcvr"]["auc"] == pytest.approx(expected["ctcvr"]["auc"], abs=1e-6)
    day = by_day.get_group(pd.Timestamp("2025-03-06"))
    logged_auc = roc_auc_score(day.click, 1 / day.position)
    assert first["ctr"]["against"]["auc"]["other"] == pytest.approx(logged_auc)
    ages = [(each["age"], each["periods"]) for each in results["staleness"]]
    assert ages == [(1, 4), (2, 3), (4, 1)]
    assert results["staleness"][2]["ctr"]["auc"] < results["staleness"][0]["ctr"]["auc"] < 0
    assert Path("report.html").read_text().count("<svg") == 2


def test_logged_scores_may_give_a_task_in_only_some_periods():
    log = esmm.simulate(4000, users=100, items=50, ctr=0.4, cvr=0.4, days=6)[0].to_pandas()
    is_absent = (log.click == 0) & (log.time >= "2025-03-08")
    log = log.assign(a=0.4, b=np.where(is_absent, np.nan, 0.4))
    settings = {"members": 1, "epochs": 1, "quiet": True, "against_scores": "pctr=a,pcvr=b"}
    table = esmm.backtest(log, every="1d", **settings).against_table()
    assert (bool(table.rows[0][-1]), table.rows[-1][-1]) == (True, "")


def test_a_log_that_cannot_be_cut_into_periods_is_refused(log, cli):
    log = log.drop(columns="converted_at")
    with pytest.raises(esmm.DataError, match="needs the time of the impression"):
        esmm.backtest(log.drop(columns="time"), "1d")
    for every in "7d", "1s":
        with pytest.raises(esmm.DataError, match="needs 2 to 2,000 periods"):
            esmm.backtest(log, every)
    assert "as in --every 7d" in cli("backtest", "log.csv").err

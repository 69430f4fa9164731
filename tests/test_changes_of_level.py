"""Updates and observed events follow a change of the overall rates, and count each row once."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit, scores

import esmm

SHOP = {"users": 2000, "items": 300, "ctr": 0.25, "cvr": 0.35}
DAILY, QUICK, DAY = 2000, {"members": 1, "epochs": 2}, pd.Timedelta(days=1)

pytestmark = pytest.mark.filterwarnings("ignore:Recent clicks convert less")


def shop_of(days, seed=0, **config):
    """A log, its true rates, and each row's day. Ten more days let its conversions arrive."""
    tables = esmm.simulate(DAILY * (days + 10), seed, days=days + 10, **SHOP | config)
    log, truth = (table.to_pandas() for table in tables)
    return log, truth, log.index // DAILY


def ratios(model, log, truth, rows, **settings):
    """Predicted over true pCTR, pCVR among clicks, and pCTCVR."""
    pctr, pcvr, pctcvr = scores(model, log[rows], **settings).T
    true = truth[rows]
    return (
        pctr.sum() / true.pctr.sum(),
        pcvr @ true.pctr / true.pctcvr.sum(),
        pctcvr.sum() / true.pctcvr.sum(),
    )


@pytest.mark.parametrize(
    ("change", "has_times", "updates"), [(0.8, False, 7), (-0.8, True, 7), (-0.8, False, 14)]
)
@pytest.mark.slow
def test_daily_updates_follow_a_step_in_the_conversion_rate(change, has_times, updates):
    log, truth, day = shop_of(14 + updates, steps=[(14, 0, change)], delay=0.5 * has_times)

    def trained(first, last, **settings):
        if has_times:
            as_of = str(log.time[0].normalize() + (last + 1) * DAY)
            settings |= {"converted_at": "converted_at", "as_of": as_of}
        return fit(log[(day >= first) & (day <= last)], **QUICK, **settings)

    model = trained(0, 13)
    for today in range(14, 14 + updates):
        model = trained(today - 3 * has_times, today, init=model)
    assert ratios(model, log, truth, day > today) == pytest.approx([1, 1, 1], abs=0.1)


def test_a_fall_in_conversions_alone_is_not_followed_at_once_and_is_named():
    log, truth, day = shop_of(18, steps=[(14, 0, -0.8)])
    first = fit(log[day < 14], **QUICK)
    with pytest.warns(esmm.DataWarning, match="probably still pending"):
        model = fit(log[(day >= 14) & (day < 18)], init=first)
    before, after = (ratios(each, log, truth, day >= 18)[1] for each in (first, model))
    assert after == pytest.approx(before, rel=0.1)
    sure = fit(log[(day >= 14) & (day < 18)], init=first, conversion_lag="5m")
    assert ratios(sure, log, truth, day >= 18)[1] == pytest.approx(1, abs=0.1)


def test_updates_without_times_follow_a_step_too():
    log, truth, day = shop_of(21, steps=[(14, 0, -0.8)])
    log = log.drop(columns="time")
    model = fit(log[day < 14], **QUICK)
    for today in range(14, 21):
        model = fit(log[day == today], init=model)
    assert ratios(model, log, truth, day > 20) == pytest.approx([1, 1, 1], abs=0.1)


def test_a_late_fall_in_both_rates_is_followed():
    log, truth, day = shop_of(28, steps=[(25, -0.6, -0.6)])
    assert ratios(fit(log[day < 28], **QUICK), log, truth, day >= 28)[2] == pytest.approx(
        1, abs=0.25
    )


@pytest.mark.parametrize("delay", [0, 2])
def test_observed_events_follow_a_step_and_allow_for_pending_conversions(delay):
    log, truth, day = shop_of(28, steps=[(16, -0.5, 0.5)], delay=delay)
    timed = {"converted_at": "converted_at", "as_of": str(log.time[0].normalize() + 14 * DAY)}
    model = fit(log[day < 14], **QUICK, **timed if delay else {})
    within_window = 1 - np.exp(-7 / delay) if delay else 1
    expected = [1, within_window, within_window]
    for rows in day.isin([14, 15]), day.isin(range(21, 28)):
        assert ratios(model, log, truth, rows, history=log) == pytest.approx(expected, abs=0.07)


def test_a_steady_shop_is_still_calibrated_a_month_after_training():
    tables = esmm.simulate(300_000, users=5000, items=1000, days=50, ctr=0.15, cvr=0.25)
    log, truth = (table.to_pandas() for table in tables)
    day = log.index // 6000
    assert ratios(fit(log[day < 14], **QUICK), log, truth, day >= 44) == pytest.approx(
        [1] * 3, abs=0.05
    )


def test_many_stray_dates_in_a_day_leave_later_days_to_be_learned():
    log, truth, day = shop_of(9)
    strays = log[day == 7].copy()
    strays.loc[strays.index % 60 == 0, "time"] += 365 * DAY
    model = fit(strays, init=fit(log[day < 7], **QUICK))
    assert model._model.history.end <= log.time[day == 7].max().timestamp()
    model = fit(log[day == 8], init=model)
    assert model.summary_.funnel.rows == DAILY
    assert ratios(model, log, truth, day == 9) == pytest.approx([1, 1, 1], abs=0.1)


@pytest.mark.parametrize("time", ["s", "D", None])
def test_reshuffled_rows_and_a_file_given_twice_count_once(time):
    log, _, day = shop_of(5)
    log = log.assign(time=log.time.dt.floor(time)) if time else log.drop(columns="time")
    first, new = fit(log[day < 4], **QUICK), log[day == 4]
    reshuffled = fit(log[day < 4].sample(frac=1, random_state=0), init=first)
    assert "Nothing was new" in reshuffled.outcome_
    for name in "ab":
        new.to_csv(f"{name}.csv", index=False)
    for data in ["a.csv", "b.csv"], [new, new], log[day <= 4].sample(frac=1, random_state=0):
        assert fit(data, init=first).summary_.funnel.rows == pytest.approx(DAILY, abs=2)


def test_a_row_sent_again_with_its_conversion_adds_only_that():
    log, truth, day = shop_of(17)
    model = fit(log[day < 14], **QUICK)
    for today in range(14, 17):  # each day's conversions come with the next day's file
        rows = log[day.isin([today - 1, today])]
        model = fit(
            rows.assign(
                conversion=rows.conversion * (rows.index % 2 | (rows.index < today * DAILY))
            ),
            init=model,
        )
        assert model.summary_.funnel.rows == DAILY
    _, _, positives = model._model.level.series.sums[:, 1].sum(axis=0)
    assert (
        positives
        == log.conversion[day < 16].sum() + log.conversion[(day == 16) & (log.index % 2 == 1)].sum()
    )
    assert ratios(model, log, truth, day >= 17) == pytest.approx([1, 1, 1], abs=0.1)

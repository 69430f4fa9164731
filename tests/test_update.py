"""A daily update learns from new rows, keeps what the model knew, and warns of broken columns."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import fit, labelled, scores

import esmm
from esmm.data.log import Log
from esmm.runtime.files import Scratch
from esmm.training.update import prepare_update, settings_of_update
from esmm.training.update.growth import grown_model

SHOP = {"users": 1500, "items": 300, "ctr": 0.2, "cvr": 0.3}


def days_of(rows, days, **shop):
    log, truth = (t.to_pandas() for t in esmm.simulate(rows, days=days, **SHOP | shop))
    return log, truth, (log.time - log.time[0].normalize()).dt.days


@pytest.mark.parametrize("settings", [{}, {"statistics": False}, {"method": "base"}])
def test_new_ids_are_added_and_old_ones_keep_what_they_learned(settings):
    first = fit(labelled(1000, ctr=[0.7, 0.3], item="ab"), epochs=20, **settings)
    second = fit(labelled(1500, ctr=[0.3, 0.8, 0.1], item="bcd", seed=1), init=first, epochs=20)
    a, b, c, d, unseen = scores(second, pd.DataFrame({"item": list("abcdz")}))[:, 0]
    assert c > unseen + 0.1 > d + 0.2
    assert a > 0.6
    assert b == pytest.approx(0.3, abs=0.08)


@pytest.mark.filterwarnings("ignore:.* is unseen or missing")
def test_making_room_for_new_ids_changes_no_score():
    log, _, day = days_of(30_000, 2, histories=True)
    log["pair"] = log.category + np.where(log.click & (log.device == "phone"), "x", "")[::-1]
    old = fit(log[day == 0], members=2, position="position")._model
    assert old.target_statistics.terms.crosses
    new = log[day == 1].assign(
        device=lambda d: d.device.replace("tablet", "watch"), category=lambda d: d.category + "2"
    )
    settings = settings_of_update(old, {})
    with Scratch(None) as scratch:
        encoder = prepare_update(old, Log.open(new, settings), settings, scratch).encoder
    assert sum(f.size for f in encoder.fields) > 25 + sum(f.size for f in old.encoder.fields)
    before, after = esmm.ESMM(), esmm.ESMM()
    before._fitted, after._fitted = old, grown_model(old, encoder)
    after._fitted.record = old.record  # predict needs it for the drift check
    rows = pd.concat([log, new])
    np.testing.assert_allclose(scores(after, rows), scores(before, rows), atol=1e-6)


@pytest.mark.parametrize("unit", ["s", "D"])
def test_rows_up_to_the_watermark_are_not_counted_twice(unit):
    log, _, _ = days_of(6000, 12)
    log["time"] = log.time.dt.floor(unit)
    log.loc[5, "time"] = pd.Timestamp("2099-01-01")
    first = fit(log[:3200], members=1)
    apart, overlapping = (fit(log[start:], init=first) for start in (3200, 2000))
    assert apart.summary_.funnel.rows == overlapping.summary_.funnel.rows == 2800
    np.testing.assert_allclose(
        scores(apart, log[2000:]), scores(overlapping, log[2000:]), atol=0.02
    )

    again = fit(log[2000:], init=overlapping)
    assert again.summary_ is None
    np.testing.assert_array_equal(scores(again, log), scores(overlapping, log))


def test_without_a_time_files_are_known_by_their_contents(cli, shop):
    log = shop.drop(columns="time")
    Path("log").mkdir()
    log[:1000].to_csv("log/a.csv", index=False)
    assert cli("train", "log", "--out", "1.esmm", "--members", 1).status == 0
    Path("log/a.csv").rename("log/renamed.csv")
    log[1000:1500].to_csv("log/renamed.csv", index=False, header=False, mode="a")
    log[1500:].to_parquet("log/b.parquet")
    assert (
        "2,000 rows are new. 1,000 were learned"
        in cli("train", "log", "--init", "1.esmm", "--out", "2.esmm").err
    )
    assert "Nothing was new" in cli("train", "log", "--init", "2.esmm", "--out", "3.esmm").out
    assert Path("2.esmm").read_bytes() == Path("3.esmm").read_bytes()
    assert "is an input" in cli("train", "log", "--init", "2.esmm", "--out", "2.esmm").err
    assert fit([log[:1000], log[1000:]], init=fit(log[:1000])).summary_.funnel.rows == 2000


def test_ids_that_stay_away_are_forgotten_so_the_size_is_bounded():
    model, sizes = None, []
    for day in range(7):
        log = labelled(1000, seed=day, item=[f"{day}-{n}" for n in range(50)] + ["always"])
        log["tags"] = log.item + "|x"
        model = fit(log, init=model, members=1, forget_after=2, epochs=1)
        sizes.append([field.size for field in model._model.encoder.fields])
    assert sizes[1] < sizes[2] == sizes[-1]
    known = set(model._model.encoder.fields[0].vocabulary.to_pylist())
    assert {"always", "6-0", "4-49"} < known
    assert "3-0" not in known


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.slow
def test_a_click_counts_once_its_conversion_arrives(statistics):
    log, _, day = days_of(60_000, 20, delay=2)
    # Shown on one day only, and always bought three days later.
    slow = (day == 9) & (log.click == 1) & (log.index % 3 == 0)
    log.loc[slow, ["brand", "conversion"]] = "slow", 1
    log.loc[slow, "converted_at"] = log.time[slow] + pd.Timedelta(days=3)
    log.loc[(day == 9) & (log.click == 0) & (log.index % 3 == 0), "brand"] = "slow"

    def trained(first, last, **settings):
        end = log.time[0].normalize() + pd.Timedelta(days=last + 1)
        return fit(log[day.between(first, last)], as_of=str(end), epochs=4, **settings)

    start = trained(0, 9, converted_at="converted_at", members=1, statistics=statistics)
    late = trained(6, 13, init=start)
    rates = [
        scores(model, log[slow])[:, 1].mean()
        for model in (start, trained(10, 13, init=start), late)
    ]
    assert max(rates[:2]) + (0.3 if statistics else 0.1) < rates[2]
    np.testing.assert_array_equal(
        scores(trained(6, 13, init=late), log[slow]), scores(late, log[slow])
    )


@pytest.mark.parametrize("delay", [0, 2])
@pytest.mark.slow
def test_fourteen_updates_stay_calibrated_and_near_retraining(delay):
    log, truth, day = days_of(36 * 5000, 36, delay=delay)
    window = {"converted_at": "converted_at", "window": "5d"} if delay else {}
    within = 1 - np.exp(-5 / delay) if delay else 1

    def trained(first, last, **settings):
        end = {"as_of": str(log.time[0].normalize() + pd.Timedelta(days=last + 1))} if delay else {}
        return fit(log[day.between(first, last)], members=1, epochs=3, **window, **end, **settings)

    model, test, ratios = trained(0, 13), day > 27, []
    for today in range(14, 28):
        model = trained(today - 5 * bool(delay), today, init=model)
        predicted = model.predict(log[test])
        ratios.append(
            [
                predicted.pctr.mean() / truth.pctr[test].mean(),
                predicted.pctcvr.mean() / truth.pctcvr[test].mean() / within,
            ]
        )
    np.testing.assert_allclose(np.mean(ratios, axis=0), 1, atol=0.04)
    np.testing.assert_allclose(ratios, 1, atol=0.15)  # a day has 300 conversions
    final = {"as_of": "2030-01-01"} if delay else {}
    updated, retrained = (m.evaluate(log[test], **final).tasks for m in (model, trained(0, 27)))
    for task in updated:
        assert updated[task].auc > retrained[task].auc - 0.003, task


def test_a_day_without_conversions_and_what_an_update_refuses(shop):
    first = fit(shop[:2000], members=1)
    quiet_hour = fit(shop[2000:2100].assign(conversion=0), init=first)
    np.testing.assert_allclose(
        scores(quiet_hour, shop).mean(0), scores(first, shop).mean(0), rtol=0.1
    )
    no_orders = (shop.loc[:0, ["user_id"]][:0], "user_id")
    assert not fit(shop[2000:2100], init=first, conversions=no_orders).summary_.funnel.conversions
    assert fit(shop[2000:2010].assign(click=0, conversion=0), init=first).summary_.funnel.rows == 10
    day = shop[2000:]
    for broken, message in [
        (day.assign(conversion=0), "0 conversions where the model expects"),
        (day.assign(click=0, conversion=0), "0 clicks where the model expects"),
        (day.assign(device=np.where(day.click, "phone", "tablet")), "give a label away"),
    ]:
        with pytest.raises(esmm.DataError, match=message):
            fit(broken, init=first)
    for settings, message in [
        ({"hidden": 4}, "can't change --hidden"),
        ({"ignore": "age"}, "can't drop"),
    ]:
        with pytest.raises(esmm.SettingsError, match=message):
            fit(shop, init=first, **settings)
    with pytest.raises(esmm.DataError, match="no column 'age'"):
        fit(shop.drop(columns="age"), init=first)
    with pytest.raises(esmm.ModelFileError, match="does not record which rows"):
        fit(shop, init=Path(__file__).parent / "stored" / "format-1.esmm")


@pytest.mark.parametrize("statistics", [True, False])
def test_one_odd_day_moves_the_rates_no_more_than_its_share(statistics):
    log, _, day = days_of(24_000, 12)
    first = fit(log[day < 10], members=1, statistics=statistics, conversion_lag="5m")
    odd = log[day == 10].assign(conversion=lambda d: d.conversion * (d.index % 3 == 0))
    updated = esmm.ESMM(quiet=True, init=first).fit(odd)
    before, after = (scores(model, log[day == 11])[:, 1].mean() for model in (first, updated))
    assert 0.8 < after / before < 1


@pytest.mark.parametrize("ahead", [2, 3650])
def test_a_stray_future_time_moves_neither_the_end_nor_the_watermark(ahead):
    log, _, _ = days_of(5000, 5, delay=1)
    stray = log.copy()
    stray.loc[log.click.idxmin(), "time"] = log.time.max() + pd.Timedelta(days=ahead)
    clean, with_stray = (
        fit(rows, converted_at="converted_at", window="3d", members=1)._model.record.learned
        for rows in (log, stray)
    )
    assert (with_stray.as_of, with_stray.watermark) == (clean.as_of, clean.watermark)


def test_the_stored_model_of_format_2_can_be_updated():
    stored = Path(__file__).parent / "stored" / "format-2"
    rows, draws = pd.read_csv(stored.with_suffix(".csv")), np.random.default_rng(0).random(40)
    rows = rows.assign(click=draws < rows.pctr, conversion=draws < rows.pctcvr)
    later = rows.assign(time=pd.to_datetime(rows.time) + pd.Timedelta(days=30))
    with pytest.warns(esmm.DataWarning, match="40 of 80 rows were skipped"):
        model = fit([rows, later], init=stored.with_suffix(".esmm"))
    assert model.summary_.funnel.rows == len(later)
    assert 0 < np.abs(scores(model, rows)[:, 0] - rows.pctr).mean() < 0.05


def test_predict_warns_of_a_column_that_is_far_more_often_unseen_or_missing(cli):
    log = esmm.simulate(6000, histories=True, **SHOP)[0].to_pandas()
    fit(log[:5000], members=1).save("m.esmm")
    log[5000:].to_parquet("good.parquet")
    broken = {
        "brand": "new-" + log.brand,
        "price": log.price.mask(log.index % 2 == 0),
        "history": None,
    }
    log.assign(**broken)[5000:].to_parquet("bad.parquet")
    assert "Warning" not in cli("predict", "m.esmm", "good.parquet", "--out", "s.csv").err
    warnings = cli("predict", "m.esmm", "bad.parquet", "--out", "s.csv").err.splitlines()
    assert sorted(line.split("'")[1] for line in warnings) == sorted(broken)
    assert "'brand' is unseen or missing in 100% of the rows" in warnings[0]


def test_an_update_names_the_columns_that_it_cannot_take_up(capsys):
    log, _, day = days_of(4000, 2)
    old = fit(log[day == 0], members=1, ignore="age")
    fit(log[day == 1].assign(coupon=1), init=old, quiet=False)
    assert "leaves out ['coupon']." in capsys.readouterr().err

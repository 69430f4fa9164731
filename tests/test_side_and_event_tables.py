"""Logs that come as several tables: events for labels, and side tables for features."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import SCORES, fit, labelled, scores, serving

import esmm
from esmm.data.log import Log
from esmm.impressions.events import Matcher
from esmm.kinds import Role
from esmm.runtime.files import Scratch
from esmm.settings import Settings


def matches(impressions, events, key, timed=True):
    settings = Settings.of({"clicks": (pd.DataFrame(events), key)})
    time = Role(name="time", source="time", kind="time") if timed else None
    with Scratch(None) as scratch:
        log = Log.open(pd.DataFrame(impressions), settings)
        table, keys = (
            Log.open(settings.clicks.table, settings, "the event table"),
            settings.clicks.keys,
        )
        return Matcher(log, time, scratch).match(table, keys).firsts().rows.tolist()


@pytest.mark.filterwarnings("ignore:.* was trained on")
def test_event_tables_give_the_model_and_metrics_that_label_columns_do(cli, shop):
    log = shop.assign(impression=[f"i{n}" for n in range(len(shop))])
    log.drop(columns=["click", "conversion"]).to_csv("impressions.csv", index=False)
    clicks = log.loc[log.click == 1, ["impression"]].assign(dwell=3)
    lost = pd.DataFrame({"impression": ["x", "y"], "dwell": 1})
    pd.concat([clicks, clicks[:5], lost]).to_csv("clicks.csv", index=False)
    log.loc[log.conversion == 1, ["impression"]].to_parquet("orders.parquet")

    events = "--clicks", "clicks.csv:impression", "--conversions", "orders.parquet:impression"
    result = cli("train", "impressions.csv", *events, "--out", "m.esmm", "--epochs", 2)
    assert f"mark {len(clicks)} impressions; 5 are repeats and 2 have no impression" in result.err
    model, with_label_columns = esmm.load("m.esmm"), fit(shop)
    np.testing.assert_array_equal(scores(model, shop), scores(with_label_columns, shop))
    with pytest.warns(esmm.DataWarning, match="2 have no impression"):
        assert model.evaluate("impressions.csv") == with_label_columns.evaluate(shop)
    assert model.evaluate(
        shop, click="click", conversion="conversion"
    ) == with_label_columns.evaluate(shop)


SHOWN = {
    "user": [1, 1, 1, 2, None],
    "item": list("aaaba"),
    "time": pd.to_datetime([f"2024-01-0{day} 12:00" for day in (3, 1, 5, 4, 1)]),
}


def test_an_event_goes_to_the_latest_impression_before_it():
    when = ["2024-01-04 09:00", "2024-01-03 12:00", "2024-01-04 11:00", "2024-01-09 00:01"]
    events = {"USER": ["1", "1", "2", ""], "item": list("aaba"), "ordered_at": when}
    with pytest.warns(esmm.DataWarning, match="2 have no impression"):
        assert matches(SHOWN, events, "user,item") == [0]


def test_an_event_with_a_date_alone_counts_from_the_end_of_its_day():
    assert matches(SHOWN, {"user": [1], "day": ["2024-01-05"]}, "user") == [2]


def test_a_key_that_names_one_impression_forgives_clocks_but_not_old_events():
    events = {"id": [0, 2], "at": ["2024-01-03 11:59", "2023-12-01 10:00"]}
    with pytest.warns(esmm.DataWarning, match="1 have no impression"):
        assert matches(SHOWN | {"id": range(5)}, events, "id") == [0]


def test_a_repeated_key_says_which_time_it_needs():
    with pytest.raises(esmm.DataError, match=r"'1' .* matches 3 impressions.*when each event"):
        matches(SHOWN, {"user": [1]}, "user")
    with pytest.raises(esmm.DataError, match="name it with --time"):
        matches(SHOWN, {"user": [1], "day": ["2024-01-05"]}, "user", timed=False)
    with pytest.raises(esmm.DataError, match="None of the 1 events"):
        matches(SHOWN, {"user": [7]}, "user")


@pytest.fixture(scope="module")
def warehouse():
    log = esmm.simulate(3000, users=150, items=60, ctr=0.3, cvr=0.3, histories=True)[0].to_pandas()
    log["listed"] = pd.Timestamp("2025-01-01") + pd.to_timedelta(log.item_id % 50, "D")
    user_columns, item_columns = ["age", "country", "history"], ["category", "brand", "listed"]
    users = log.drop_duplicates("user_id")[["user_id", *user_columns]].sample(
        frac=1, random_state=0
    )
    items = log.drop_duplicates("item_id")[["item_id", *item_columns]]
    return log, log.drop(columns=user_columns + item_columns), users, items


def test_side_tables_give_the_joined_logs_model_and_are_kept(warehouse):
    joined, log, users, items = warehouse
    users.assign(email="private").to_parquet("users.parquet")
    items.to_csv("items.csv", index=False)
    fit(log, join=["users.parquet:user_id", "items.csv:item_id"]).save("m.esmm")
    Path("users.parquet").unlink()
    model = esmm.load("m.esmm")
    assert b"private" not in Path("m.esmm").read_bytes()
    assert model.columns_ == ["device", "item_id", "position", "price", "time", "user_id"]
    np.testing.assert_allclose(scores(model, log), scores(fit(joined), joined), atol=2e-3)


def test_fresher_side_tables_and_unknown_keys(warehouse):
    _, log, users, items = warehouse
    model = fit(log, join=[(users, "user_id"), (items, "item_id")])
    before, changed = scores(model, log), (log.user_id == log.user_id[0]).to_numpy()
    fresh = users[users.user_id != log.user_id[0]]
    after = scores(model, log, join=[(fresh, "user_id")])
    np.testing.assert_allclose(after[~changed], before[~changed], atol=1e-6)
    assert np.isfinite(after).all()
    assert (after[changed] != before[changed]).all()
    np.testing.assert_array_equal(scores(model, log), before)
    with pytest.raises(esmm.SettingsError, match="no side table on brand"):
        model.predict(log, join=[(items.drop_duplicates("brand"), "brand")])
    with pytest.raises(esmm.SettingsError, match="Two --join tables"):
        model.predict(log, join=[(users, "user_id"), (fresh, "user_id")])
    with pytest.raises(esmm.DataError, match="no column 'age'"):
        model.predict(log, join=[(users.drop(columns="age"), "user_id")])


@pytest.fixture(scope="module", params=["esmm-plus", "mmoe"])
def overridden(request, warehouse):
    """Return a model, rows that carry two side-table columns, and the rows' expected scores."""
    _, log, users, _ = warehouse
    users = users.assign(likes=[[f"tag{age % 7}", f"tag{age % 3}"] for age in users.age])
    model = fit(log[:2000], join=[(users, "user_id")], method=request.param, members=1, epochs=1)
    rows = log[2000:].drop_duplicates("user_id").reset_index(drop=True)
    rows.loc[:9, "user_id"] = [f"new{n}" for n in range(10)]
    donors = users.sample(len(rows), replace=True, random_state=1).reset_index(drop=True)
    # Each pattern of missing values occurs, for new and for known users.
    carried = {
        "age": donors.age.mask(rows.index % 2 == 0),
        "history": donors.history.mask(rows.index % 3 == 0, None),
    }
    table = rows[["user_id"]].merge(users, how="left")
    table = table.assign(**{name: cells.fillna(table[name]) for name, cells in carried.items()})
    expected = scores(model, rows, join=[(table, "user_id")])
    assert (np.abs(expected - scores(model, rows))[:, 0] > 1e-6).mean() > 0.7
    return model, rows.assign(**carried), expected, [(table, "user_id")]


def test_a_rows_own_value_goes_before_the_side_tables(overridden):
    model, rows, expected, table = overridden
    rows.to_parquet("rows.parquet")
    rows.assign(history=rows.history.map(lambda ids: str(list(map(int, ids))), "ignore")).rename(
        columns=str.upper
    ).to_csv("rows.csv", index=False)
    for data in (rows, "rows.parquet", "rows.csv"):
        np.testing.assert_allclose(scores(model, data), expected, atol=1e-6)
    records = json.loads(rows.to_json(orient="records", date_format="iso"))
    np.testing.assert_allclose(pd.DataFrame(model.predict(records)), expected, atol=1e-6)
    assert model.predict("rows.parquet", keep="age")["age"].null_count == rows.age.isna().sum()
    bare = rows.drop(columns=["age", "history"])
    assert model.evaluate(rows).ctr.logloss == pytest.approx(
        model.evaluate(bare, join=table).ctr.logloss
    )
    # These columns may be in some of a log's files and not in others.
    bare.to_parquet("bare.parquet")
    both = scores(model, ["rows.parquet", "bare.parquet"])
    np.testing.assert_allclose(both, np.vstack([expected, scores(model, bare)]), atol=1e-6)


def test_a_request_may_carry_a_side_tables_columns(overridden):
    model, rows, expected, _ = overridden
    model.save("m.esmm")
    records = json.loads(rows.to_json(orient="records", date_format="iso"))
    with serving("m.esmm") as client:

        def answer(**body):
            return np.column_stack([client.post("/predict", json=body).json()[n] for n in SCORES])

        np.testing.assert_allclose(answer(rows=records), expected, atol=1e-6)
        for index in range(7, 14):
            context = {name: records[index].pop(name) for name in ("user_id", "age", "history")}
            overriding = answer(rows=[records[index], records[index], records[0]], context=context)
            np.testing.assert_allclose(overriding, expected[[index, index, 0]], atol=1e-6)
            np.testing.assert_allclose(
                answer(rows=[records[index]] * 2, context=context), overriding[:2], atol=1e-6
            )


def test_an_update_learns_from_the_rows_own_values(overridden):
    model, rows, _, table = overridden
    rows = rows.assign(history=[[777, 778] if n % 3 else None for n in range(len(rows))])
    table = table[0][0].assign(history=rows.history.fillna(table[0][0].history))
    # Each row is its user's only one, so the table can say the same.
    one, other = (
        fit(rows, init=model),
        fit(rows.drop(columns=["age", "history"]), init=model, join=[(table, "user_id")]),
    )
    assert one.summary_.columns["history"] != model.summary_.columns["history"]
    assert one.summary_.validation.ctr.logloss == pytest.approx(
        other.summary_.validation.ctr.logloss, rel=1e-4
    )


def test_keys_that_the_side_table_lacks_give_one_warning(warehouse):
    joined, log, _, items = warehouse
    model = fit(log, join=[(items, "item_id")], members=1, epochs=1)
    with pytest.warns(esmm.DataWarning) as caught:
        model.predict(log, join=[(items[::2], "item_id")])
    [warning] = caught
    assert "The key 'item_id' is not in its side table" in str(warning.message)
    model.predict(joined, join=[(items[::2], "item_id")])


def test_a_side_column_does_not_hide_the_logs_own():
    side = pd.DataFrame({"item": list("abc"), "price": [1.5, 2.5, 3.5]})
    model = fit(labelled(item="abc", price=[0.5, 9.5]), join=[(side, "item")])
    columns = model.summary_.columns
    row = {"item": ["a"], "price": [9.5]}
    fresh = scores(model, row, join=[(side.assign(price=3.5), "item")])
    assert (scores(model, row | {"item.price": [3.5]}) == fresh).all()
    assert (scores(model, row) == scores(model, row | {"item.price": [1.5]})).all()
    assert (scores(model, row) != fresh).all()
    assert (columns["price"], columns["item.price"]) == ("number", "number (side table)")


def test_repeated_keys_are_refused():
    Path("items.csv").write_text("item,colour\n1,red\n2,blue\n1.0,green\n")
    with pytest.raises(esmm.DataError, match=r"line 4, column 'item': '1\.0' repeats"):
        fit(labelled(item=[1, 2]), join="items.csv:item")


def test_scoring_needs_no_event_table_of_training_and_replaces_none(shop):
    shop.index[shop.click == 1].to_frame(name="row").to_csv("clicks.csv", index=False)
    log = shop.drop(columns="click").assign(row=shop.index)
    fit(log, clicks="clicks.csv:row", members=1).save("m.esmm")
    with pytest.raises(esmm.SettingsError, match="an input of this run"):
        esmm.load("m.esmm").predict_to(log, "clicks.csv")
    Path("clicks.csv").unlink()
    assert esmm.load("m.esmm").predict_to(log, "scores.csv") == len(log)


def test_a_history_reads_the_lists_of_the_side_table_that_it_is_joined_with():
    log = esmm.simulate(12_000, items=300, users=300, ctr=0.3, titles=True)[0].to_pandas()
    items = log.drop_duplicates("item_id")[["item_id", "title"]]
    log = log.drop(columns="title").sort_values("time")
    model, later = fit(log[:10_000], join=[(items, "item_id")], members=1), log[10_000:]
    np.testing.assert_allclose(
        scores(model, later, history=later, join=(items[::-1], "item_id")),
        scores(model, later, history=later),
        atol=1e-6,
    )

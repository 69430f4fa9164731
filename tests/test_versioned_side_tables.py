"""Side tables with versions (--join TABLE:KEY@TIME), against pandas.merge_asof."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import SCORES, fit, in_new_process, scores, serving, through_onnx
from test_interfaces_agree import through_http

import esmm
from esmm.data.log import Log
from esmm.export.check import session
from esmm.impressions.schema import find_schema
from esmm.settings import Settings

START, HOUR = pd.Timestamp("2025-03-01"), pd.Timedelta(hours=1)
KEY, FEATURES = "item_id@valid_from", ["price", "shelf", "tags", "listed"]
QUICK = {"members": 1, "epochs": 1, "hidden": [8]}


def as_of(log, table, key="item_id"):
    """Join with pandas, which takes no missing times, and keep the order of the log's rows."""
    timed = log.dropna(subset="time").reset_index().sort_values("time")
    table = table.sort_values("valid_from").astype({"valid_from": timed.time.dtype})
    merged = pd.merge_asof(timed, table, left_on="time", right_on="valid_from", by=key)
    return log.join(merged.set_index("index")[table.columns.difference(log.columns)])


@pytest.fixture(scope="module")
def tables():
    """An unsorted table with 1 to 20 versions of each item, and a log whose clicks follow it."""
    rng = np.random.default_rng(0)
    items = np.repeat([f"i{n}" for n in range(20)], np.arange(1, 21))
    count = len(items)
    table = pd.DataFrame(
        {
            "item_id": items,
            "valid_from": START + HOUR * rng.choice(240, count, replace=False),
            "price": rng.random(count).round(3),
            "shelf": rng.choice(["top", "middle", "bottom"], count),
            "tags": rng.choice(["a|b", "b|c|d", "d", "a|e"], count),
            "listed": START - HOUR * rng.integers(100, 900, count),
        }
    ).sample(frac=1, random_state=0, ignore_index=True)
    log = pd.DataFrame(
        {
            "time": START + HOUR * rng.integers(0, 240, 2000),  # many are a version's own time
            "item_id": rng.choice([f"i{n}" for n in range(21)], 2000),
            "device": rng.choice(["phone", "desktop"], 2000),
        }
    )
    log.loc[::97, "time"] = pd.NaT
    log["click"] = (rng.random(2000) < 0.7 - 0.5 * as_of(log, table).price.fillna(0.5)).astype(int)
    log["conversion"] = log.click * (rng.random(2000) < 0.4)
    return log, table


@pytest.fixture(scope="module")
def model(tables):
    return fit(tables[0], join=[(tables[1], KEY)], learning_rate=0.02, **QUICK)


def joined_prices(log, table, key=KEY, **settings):
    settings = Settings.of({"join": [(table, key)], **settings})
    impressions = find_schema(Log.open(log, settings), settings).impressions
    prices = impressions.map("Joining", lambda batch: batch["price"].original)
    return np.concatenate([part.to_numpy(zero_copy_only=False) for part in prices])


def scores_of_joined(model, log, table):
    """Score rows that carry what pandas joins, with a table that matches none of them."""
    nothing = table[:1].assign(item_id="no such item")
    rows = as_of(log, table).drop(columns="valid_from")
    return scores(model, rows, join=[(nothing, KEY)])


def unix(times, unit="1s"):
    return ((times - pd.Timestamp(0)) / pd.Timedelta(unit)).astype("Int64")


@pytest.mark.parametrize(
    "written",
    [
        lambda times: times,
        lambda times: times.dt.strftime("%d/%m/%Y %H:%M"),
        lambda times: times.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        lambda times: (times - 5 * HOUR).dt.strftime("%Y-%m-%dT%H:%M:%S-05:00"),
        lambda times: times.dt.strftime("%Y%m%d%H").astype(int),
        lambda times: unix(times, "1ms"),
    ],
)
def test_each_impression_gets_the_latest_version(tables, written):
    log, table = tables
    expected = as_of(log, table).price
    assert 0.05 < expected.isna().mean() < 0.5
    table = table.assign(valid_from=written(table.valid_from))
    np.testing.assert_array_equal(joined_prices(log, table, date_order="dmy"), expected)


def test_a_key_of_two_columns_and_names_with_an_at_sign(tables):
    log, table = tables
    table = table.assign(device=np.resize(["phone", "desktop"], len(table)))
    expected = as_of(log, table, ["item_id", "device"]).price
    names = {"item_id": "item@shop", "valid_from": "@timestamp"}
    log, table = log.rename(columns=names), table.rename(columns=names)
    prices = joined_prices(log, table, "device,item@shop@@timestamp")
    np.testing.assert_array_equal(prices, expected)
    unique = table.drop_duplicates("item@shop").set_index("item@shop")
    prices = joined_prices(log, unique.reset_index(), "item@shop")
    np.testing.assert_array_equal(prices, log["item@shop"].map(unique.price))


@pytest.mark.parametrize(
    ("times", "versions"),
    [
        (["2025-03-01 23:59:59.999999", "2025-03-02 00:00:00"], ["2025-03-01", "2025-03-02"]),
        (["2025-03-02", "2025-03-03"], ["1900-01-01 00:00", "2025-03-02 09:00"]),
        ([1740787199, 1740787200], [0, 1740787200]),
        ([19_999, 20_000], [0, 20_000]),
    ],
)
def test_a_version_starts_exactly_at_its_time(times, versions):
    log = pd.DataFrame({"time": times, "item_id": "a"})
    table = pd.DataFrame({"item_id": "a", "valid_from": versions, "price": [1.5, 2.5]})
    assert joined_prices(log, table, time="time").tolist() == [1.5, 2.5]


def test_copies_of_a_row_are_one_version(tables):
    log, table = tables
    table = table.assign(price=table.price.mask(table.index % 9 == 0))
    prices = joined_prices(log, pd.concat([table, table[:50]]))
    np.testing.assert_array_equal(prices, as_of(log, table).price)


@pytest.mark.parametrize(
    ("change", "key", "message"),
    [
        (lambda t: t, "item_id", "one row per key.*--join TABLE:item_id@valid_from or"),
        (lambda t: t[["item_id", "price"]], "item_id", r"one row per key\.$"),
        (lambda t: pd.concat([t, t[:1].assign(tags="z|y")]), KEY, "line 212.*same key and 'valid"),
        (lambda t: t.assign(valid_from=t.valid_from.mask(t.index == 3)), KEY, "line 5.*no time"),
        (lambda t: t.assign(valid_from=None), KEY, "line 2.*no time for a version"),
        (lambda t: t.assign(valid_from=t.index + 1), KEY, "is no date"),
        (lambda t: t.assign(valid_from="soon"), KEY, "is not a time"),
        (lambda t: t[:0], KEY, "no rows"),
        (lambda t: t, "item_id@valid_form", "no column 'valid_form'.*valid_from"),
        (lambda t: t, "item_id@", "no column ''"),
        (lambda t: t, "item@valid_from", "no column 'item'"),
        (lambda t: t, "item_id@valid_from,shelf", "after the last key"),
        (lambda t: t, "item_id@item_id", "both a key and the time"),
        (lambda t: t.assign(**{KEY: 1}), KEY, "more than one way"),
    ],
)
def test_a_bad_table_is_refused(tables, change, key, message):
    change(tables[1]).to_csv("items.csv", index=False)
    with pytest.raises(esmm.EsmmError, match=message):
        joined_prices(tables[0], "items.csv", key)


def test_the_log_needs_a_time_on_the_same_clock(tables):
    log, table = tables
    with pytest.raises(esmm.DataError, match=r"time of each impression.*--time"):
        joined_prices(log.drop(columns="time"), table)
    with pytest.raises(esmm.DataError, match="seconds from an unknown start"):
        joined_prices(log.assign(time=log.index), table, time="time")
    with pytest.raises(esmm.SettingsError, match="can't be a feature"):
        joined_prices(log, table, categorical="valid_from")


def test_columns_that_tell_of_later_versions_are_left_out(tables, cli):
    log, table = tables
    table = table.sort_values("valid_from")
    table["valid_to"] = table.groupby("item_id").valid_from.shift(-1)
    table["is_current"] = table.valid_to.isna()
    table["is_active"] = table.price > 0.5
    log.to_csv("log.csv", index=False)
    table.to_csv("items.csv", index=False)
    Path("run.toml").write_text(f'join = ["items.csv:{KEY}"]')

    def described(*flags):
        lines = cli("inspect", "log.csv", "--config", "run.toml", *flags).out.splitlines()
        return {line.split()[0]: line for line in lines if line.strip()}

    columns = described()
    assert "the time of a side table's versions" in columns["valid_from"]
    assert all("later version" in columns[name] for name in ("valid_to", "is_current"))
    assert all("(side table)" in columns[name] for name in [*FEATURES, "is_active"])
    assert "(side table)" in described("--trust", "valid_to")["valid_to"]


@pytest.mark.filterwarnings("ignore::esmm.DataWarning")
def test_training_and_validation_see_what_a_joined_log_has(tables):
    log, table = tables
    table = table.drop(columns="tags")
    flat = as_of(log, table).drop(columns="valid_from")
    by_join = fit(log[:1500], valid=log[1500:], join=[(table, KEY)], **QUICK)
    by_pandas = fit(flat[:1500], valid=flat[1500:], **QUICK)
    np.testing.assert_allclose(scores(by_join, log), scores(by_pandas, flat), atol=1e-6)
    ours, theirs = by_join.evaluate(log[1500:]), by_pandas.evaluate(flat[1500:])
    assert ours.ctr.auc == pytest.approx(theirs.ctr.auc)


@pytest.mark.filterwarnings("ignore::esmm.DataWarning")
def test_all_four_ways_agree_with_pandas(tables, model):
    log, table = tables
    rows = log[:300].drop(columns=["click", "conversion"])
    expected = scores_of_joined(model, rows, table)
    assert np.abs(scores(model, rows.assign(time=rows.time.max())) - expected).max() > 0.05
    model.save("m.esmm")
    model.export("m.onnx")
    rows.to_csv("rows.csv", index=False)
    np.testing.assert_allclose(scores(model, rows), expected, atol=1e-6)
    np.testing.assert_allclose(scores(esmm.load("m.esmm"), "rows.csv"), expected, atol=1e-6)
    runner = session("m.onnx")
    with serving("m.esmm") as client:
        for count in 300, 1, 0:
            batch = rows[:count]
            np.testing.assert_allclose(through_onnx(runner, batch), expected[:count], atol=1e-5)
            np.testing.assert_allclose(through_http(client, batch), expected[:count], atol=1e-6)

        now, few = "2025-03-06T12:00:00", rows[1:20].assign(time=rows.time.astype(str))
        for context in {"time": now}, {"item_id": "i19"}, {"time": now, "item_id": "i19"}:
            body = {"context": context, "rows": few.drop(columns=[*context]).to_dict("records")}
            answer = client.post("/predict", json=body).json()
            whole = few.assign(**context).astype({"time": rows.time.dtype})
            np.testing.assert_allclose(
                np.column_stack([answer[name] for name in SCORES]),
                scores_of_joined(model, whole, table),
                atol=1e-6,
            )


@pytest.mark.filterwarnings("ignore::esmm.DataWarning")
def test_the_time_is_required_where_it_is_no_feature(tables):
    log, table = tables
    table = table.drop(columns="listed")
    model = fit(log, join=[(table, KEY)], ignore="time", **QUICK)
    with pytest.raises(esmm.DataError, match="no column 'time'"):
        model.predict(log.drop(columns="time"))
    model.export("m.onnx")
    expected = scores_of_joined(model, log, table)
    np.testing.assert_allclose(through_onnx(session("m.onnx"), log), expected, atol=1e-5)


def test_the_export_check_notices_a_version_that_starts_late(model, monkeypatch):
    def less(graph, one, other):
        return graph.Less(one, other)

    monkeypatch.setattr("esmm.export.graph.Graph.LessOrEqual", less, raising=False)
    with pytest.raises(esmm.EsmmError, match="is not written"):
        model.export("m.onnx")


@pytest.mark.filterwarnings("ignore::esmm.DataWarning")
def test_a_table_is_kept_or_replaced_in_scoring_and_updates(tables, model):
    log, table = tables
    later = log.dropna().assign(time=log.time + 240 * HOUR)
    added = table.assign(valid_from=table.valid_from + 240 * HOUR, price=1 - table.price)
    newer = pd.concat([table, added], ignore_index=True)
    join = [(newer.rename(columns={"valid_from": "since"}), "item_id@since")]
    expected = scores_of_joined(model, later, newer)
    np.testing.assert_allclose(scores(model, later, join=join), expected, atol=1e-6)
    with pytest.raises(esmm.SettingsError, match="--join TABLE:item_id@valid_from"):
        model.predict(later, join=[(table.drop_duplicates("item_id"), "item_id")])

    model.save("m.esmm")
    for settings, in_force in ({}, table), ({"join": join}, newer):
        fit(later, init="m.esmm", epochs=1, trust="listed", **settings).save("new.esmm")
        updated = esmm.load("new.esmm")
        expected = scores_of_joined(updated, later, in_force)
        np.testing.assert_allclose(scores(updated, later), expected, atol=1e-6)


@pytest.mark.filterwarnings("ignore::esmm.DataWarning")
@pytest.mark.slow
def test_two_workers_with_checkpoints(tables):
    log, table = tables
    log.to_csv("log.csv", index=False)
    table.to_parquet("items.parquet")
    flags = "--workers", 2, "--checkpoints", "saved", "--members", 1, "--epochs", 1
    result = in_new_process(
        "train", "log.csv", "--join", f"items.parquet:{KEY}", *flags, "--out", "m.esmm"
    )
    assert result.returncode == 0, result.stderr
    unmatched = as_of(log, table).price.isna().sum()
    assert f"{unmatched} of 2,000 impressions have no row" in result.stderr
    model = esmm.load("m.esmm")
    np.testing.assert_allclose(scores(model, log), scores_of_joined(model, log, table), atol=1e-6)


def test_a_resumed_run_keeps_the_versions(tables, model, monkeypatch):
    def interrupted(*arguments, **options):
        raise KeyboardInterrupt

    log, table = tables
    settings = {"join": [(table, KEY)], "learning_rate": 0.02, "checkpoints": "saved", **QUICK}
    with monkeypatch.context() as patch:
        patch.setattr("torch.autograd.grad", interrupted)
        with pytest.raises(KeyboardInterrupt):
            fit(log, **settings)
    monkeypatch.setattr("esmm.impressions.schema.stored_side", None)  # the table is not read again
    np.testing.assert_array_equal(scores(fit(log, **settings), log), scores(model, log))

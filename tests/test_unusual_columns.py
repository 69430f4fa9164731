"""Valid but unusual columns and times, which could be misread without any error."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import fit, labelled, scores

import esmm
from esmm.data.parsing.columns import Column
from esmm.data.parsing.numbers import numbers
from esmm.data.parsing.times import seconds


@pytest.fixture(scope="module")
def delayed():
    log = esmm.simulate(2000, users=100, items=50, ctr=0.3, cvr=0.3, delay=1)[0].to_pandas()
    signup = pd.Timestamp("2024-01-01") + pd.to_timedelta(log.age, "D")
    return pd.concat([signup.rename("signup"), log.assign(id=range(2000))], axis=1)


@pytest.mark.parametrize("text", ["tags\na|b\n\nb|c\n", "tags\r\na|b\r\n\r\nb|c"])
def test_a_file_of_one_column_keeps_its_missing_values_and_lists(text):
    tags = ["a|b", "", "b|c"]
    model = fit(labelled(tags=tags))
    Path("new.csv").write_bytes(text.encode())
    np.testing.assert_array_equal(
        scores(model, "new.csv"), scores(model, pd.DataFrame({"tags": tags}))
    )


@pytest.mark.parametrize(
    "settings", [{"feature": "signup"}, {"ignore": "time"}, {"ignore": "time", "time": "time"}]
)
def test_a_time_that_is_no_feature_is_still_the_impressions(delayed, settings):
    summary = fit(delayed, converted_at="converted_at", window="30d", **settings).summary_
    assert summary.funnel.conversions == delayed.conversion.sum()
    assert summary.columns["time"] == "time of the impression"
    assert summary.columns["signup"] == "time, as its age at the impression"


def test_an_event_table_with_several_times_is_not_guessed_at(delayed):
    orders = delayed.loc[delayed.conversion == 1, ["id", "user_id", "signup", "converted_at"]]
    log = delayed.drop(columns=["conversion", "converted_at"])
    assert fit(log, conversions=(orders, "id")).summary_.funnel.conversions == len(orders)
    with pytest.raises(esmm.DataError, match="needs one time column"):
        fit(log, conversions=(orders, "user_id"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"as_of": ""}, "--as-of can't be ''"),
        ({"as_of": "2020-01-01"}, "every conversion is too late"),
        ({"conversion": "nope"}, "no column 'nope'"),
        ({"position": "empty"}, "--position needs slot numbers"),
        ({"group": "empty"}, "--group needs 10 groups"),
        ({"group": "device"}, "--group needs 10 groups"),
        ({"converted_at": "never"}, "over ten years after"),
    ],
)
def test_settings_that_cannot_work(delayed, settings, message):
    with pytest.raises(esmm.EsmmError, match=message):
        fit(
            delayed.assign(empty=None, never="9999-12-31"),
            **{"converted_at": "converted_at"} | settings,
        )


def test_times_as_digits(trained, shop):
    parsed = seconds(Column("t", pa.array([20250303, 2025030314, 202503031405])), None)
    assert (parsed - pd.Timestamp("2025-03-03").timestamp()).tolist() == [0, 50_400, 50_700]
    assert seconds(Column("t", pa.array([2025030314, 2025039999])), None)[0] == 2025030314
    with pytest.raises(esmm.DataError, match=r"719\.5 is no date"):
        trained.predict(shop.assign(time=719.5))


def test_percentages_and_postgresql_spellings():
    assert numbers(Column("x", pa.array(["5%", "0.05"]))).tolist() == [0.05, 0.05]
    assert numbers(Column("x", pa.array(["t", "f"]))).tolist() == [1, 0]
    assert fit(labelled(x=["{a,b}", "{b}", "{}"])).summary_.columns["x"] == "list, 2 values"


def test_one_row_is_read_in_the_notation_of_training():
    log = labelled(item="ab", price=[0.05, 1.125, 3.5, 900.25, 1250.0, 2000.5, 7.0])
    log.to_csv("log.csv", sep=";", decimal=",", index=False)
    model = fit("log.csv")
    for text, price in [
        ("item\tprice\na\t1,125", 1.125),
        ("item;price\na;1.250", 1250),
        ("item,price\na,1.250", 1.25),
    ]:
        Path("new.csv").write_text(text)
        expected = scores(model, pd.DataFrame({"item": ["a"], "price": [price]}))
        np.testing.assert_array_equal(scores(model, "new.csv"), expected)


def test_pandas_own_types_are_features_and_are_kept():
    log = labelled(x=range(20)).assign(band=lambda log: pd.cut(log.x, 4))
    log["big"] = pd.array([2**60 + 1, None] * 200, "Int64")
    log[0] = pd.Categorical(pd.to_datetime(["2024-01-01", "2024-01-02"] * 200))
    model = fit(log)
    assert model.summary_.columns["band"] == "category, 4 values"
    kept = ["band", "big", 0]
    pd.testing.assert_frame_equal(model.predict(log, keep=kept)[kept], log[kept])


def test_kept_lists_and_unmatched_keys(capsys):
    side = pd.DataFrame({"item": list("abc"), "colour": list("xxy")})
    model = fit(labelled(item="abc"), join=[(side, "item")])
    new = pa.table({"item": ["a", "z"], "tags": [["p", None], ["q"]]})
    model.predict_to(new, "s.csv", keep="tags", quiet=False)
    assert pd.read_csv("s.csv").tags.tolist() == ["p|", "q"]
    assert "1 of 2 impressions have no row in the side table" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["|".join, list])
def test_ids_with_a_prefix_are_no_weights_and_a_small_log_learns_them(form):
    skus = np.random.default_rng(1).integers(0, 20, (4000, 2))
    ctr = np.where((skus < 5).any(axis=1), 0.6, 0.1)
    log = labelled(4000, ctr=ctr, basket=[form([f"sku:{n}" for n in row]) for row in skus])
    model = fit(log, epochs=30, members=1)
    assert model.summary_.columns["basket"] == "list, 20 values"
    assert np.corrcoef(scores(model, log)[:, 0], ctr)[0, 1] > 0.8


def test_polars_ids_of_128_bits():
    labelled(ctr=[0.1, 0.9], item=[2**64 - 1, 2**64 - 2]).to_csv("log.csv", index=False)
    frame = pl.read_csv("log.csv", schema_overrides={"item": pl.Int128})
    np.testing.assert_array_equal(scores(fit(frame), frame), scores(fit("log.csv"), "log.csv"))


def test_unix_seconds_among_written_times(trained, shop):
    rows = shop[:4].to_dict("records")
    mixed = [
        row | {"time": row["time"].timestamp() if index % 2 else str(row["time"])}
        for index, row in enumerate(rows)
    ]
    assert trained.predict(mixed) == trained.predict(rows)

"""Column types are detected, useless columns are left out, and leaking ones stop training."""

import uuid
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import fit, labelled, scores
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import default_rng

import esmm
from esmm.data.parsing.columns import Column
from esmm.data.parsing.index import Index
from esmm.data.parsing.lists import lists
from esmm.data.parsing.numbers import numbers
from esmm.data.parsing.times import seconds

NEVER_REPEATS = "left out: a row number, or ids that never repeat"


@pytest.mark.parametrize(
    ("values", "taken_as"),
    [
        (["US", "NA", "None"], "category, 3 values"),
        (["Portland, OR", "Austin, TX"], "category"),
        (["(250,500]", "[1,5)", "500+"], "category"),
        (["1.2.3", "10.4.1"], "category"),
        (["38", "40", "XL", "S"], "category"),
        (["01234", "10115"], "category"),
        ([2**60 + 1, 2**60 + 2], "category, 2 values"),
        ([1, 5, 9], "number and category, 3 values"),
        (["999", "1,200", "15,000"], "number and category, 3 values"),
        ([0.5, float("inf"), 1e300], "number"),
        (["$1,200.50", "$3.20"], "number"),
        (default_rng(0).choice(10**6, 400, replace=False), "number"),
        (["a|b", "c", ""], "list, 3 values"),
        (["39,68", "12", "20,40", "unknown"], "list, 6 values"),
        (["a:3|b:1", "b:0.5"], "weighted list, 2 values"),
        ([[1, 2], [], None], "list, 2 values"),
        (range(400), NEVER_REPEATS),
        (default_rng(0).permutation(400), NEVER_REPEATS),
        (default_rng(0).integers(10**12, 10**13, 400), NEVER_REPEATS),
        ([f"request-{n}" for n in range(400)], NEVER_REPEATS),
        (["web"], "left out: constant"),
        ([2.5], "left out: constant"),
        ([None], "left out: always empty"),
    ],
)
def test_kinds(values, taken_as):
    model = fit(labelled(x=values, item="abcdefg"), epochs=1)
    assert model.summary_.columns["x"].startswith(taken_as)
    assert ("x" in model.columns_) == ("left out" not in taken_as)


def test_times_give_hours_weekdays_and_ages_and_never_their_value():
    rng = default_rng(1)
    shown = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 24 * 70, 6000), "h")
    age = rng.integers(0, 100, 6000)
    ctr = 0.1 + 0.2 * (shown.hour > 17) + 0.2 * (shown.day_of_week > 4) + 0.3 * (age < 30)
    listed = (shown - pd.to_timedelta(age, "D")).date
    log = labelled(6000, ctr=ctr, listed=listed, shown=shown)
    model = fit(log, epochs=10)
    assert model.summary_.columns["shown"] == "time of the impression, hour, weekday"
    assert np.corrcoef(scores(model, log)[:, 0], ctr)[0, 1] > 0.9
    moved, further = (
        log.assign(shown=log.shown + timedelta(weeks=n), listed=log.listed + timedelta(weeks=n))
        for n in (100, 200)
    )
    np.testing.assert_array_equal(scores(model, moved), scores(model, further))
    assert np.corrcoef(scores(model, moved)[:, 0], ctr)[0, 1] > 0.9
    as_numbers = log.assign(shown=(log.shown - pd.Timestamp(0)) // pd.Timedelta("1ms"))
    np.testing.assert_array_equal(scores(model, as_numbers), scores(model, log))


@given(
    moment=st.datetimes(datetime(1980, 1, 1), datetime(2060, 1, 1)),
    form=st.sampled_from(
        [
            ("%Y-%m-%d %H:%M:%S", None),
            ("%Y/%m/%d %H:%M:%S UTC", None),
            ("%Y%m%d%H%M%S", None),
            ("%d %b %Y %H:%M:%S", None),
            ("%B %d, %Y %I:%M:%S %p", None),
            ("%a, %d %b %Y %H:%M:%S GMT", None),
            ("%Y年%m月%d日 %H:%M:%S", None),
            ("%d.%m.%Y %H:%M:%S", None),
            ("%d/%m/%y %H:%M:%S", "dmy"),
            ("%m-%d-%Y %H:%M:%S", "mdy"),
            ("%y/%m/%d %H:%M:%S", "ymd"),
        ]
    ),
)
def test_time_spellings(moment, form):
    column = Column("t", pa.array([moment.strftime(form[0]), ""]))
    expected = moment.replace(microsecond=0, tzinfo=UTC).timestamp()
    np.testing.assert_array_equal(seconds(column, form[1]), [expected, np.nan])


def test_zones_go_to_utc():
    text = ["1970-01-02T08:00:00+08:00", "1970/01/01 18:30 -0530", "1970-01-02"]
    assert seconds(Column("t", pa.array(text)), None).tolist() == [86400] * 3


@given(value=st.decimals(-(10**9), 10**9, places=2), comma=st.booleans(), grouped=st.booleans())
def test_number_spellings(value, comma, grouped):
    text = f"{value:,}" if grouped else str(value)
    text = text.translate(str.maketrans(",.", ".,")) if comma else text
    assert numbers(Column("x", pa.array([text]), decimal_comma=comma))[0] == float(value)


@pytest.mark.parametrize(
    "array",
    [
        pa.array(["a:3|b", None, "c:0.5|"]),
        pa.array(["a:3, b:1", "", " c:.5"]),
        pa.array(['["a:3", "b:1"]', "[]", "['c:0.5']"]),
        pa.array([["a:3", "b"], None, ["c:0.5"]]),
        pa.array([[("a", 3), ("b", 1)], [], [("c", 0.5)]], pa.map_(pa.string(), pa.float64())),
    ],
)
def test_list_spellings(array):
    lengths, items, weights = lists(Column("x", array), commas=True, weighted=True)
    assert lengths.tolist() == [2, 0, 1]
    assert (items.expand().to_pylist(), weights.tolist()) == (["a", "b", "c"], [3, 1, 0.5])


def test_leaks_are_all_named_with_their_reasons():
    rng = default_rng(5)
    log = esmm.simulate(20_000, carts=True, delay=0.1, ctr=0.2, cvr=0.3)[0].to_pandas()
    log["dwell time"] = rng.normal(size=len(log)) + 5 * log.click
    log["status"] = np.where(log.conversion, "paid", "none")
    log["basket"] = np.where(log.conversion, "a|b", "")
    with pytest.raises(esmm.DataError) as caught:
        fit(log)
    message = str(caught.value)
    assert "'converted_at' is set in 100% of conversions and 0% of other clicks" in message
    assert "'dwell time' alone tells clicks from other rows with an AUC of" in message
    flags = "basket --ignore cart --ignore 'dwell time' --ignore status\n"
    assert f"with: --ignore {flags}" in message
    assert "with: --converted-at converted_at\n" in message
    model = fit(log, ignore=["basket", "cart", "converted_at", "status"], trust="Dwell Time")
    assert "dwell time" in model.columns_


@pytest.mark.filterwarnings("ignore:.* was trained on")
def test_a_strong_honest_column_is_no_leak():
    rng = default_rng(5)
    x = rng.normal(size=20_000)
    log = labelled(20_000, ctr=1 / (1 + np.exp(4 - 2 * x)), x=x, rare=rng.integers(0, 9000, 20_000))
    assert fit(log).evaluate(log).ctr.auc > 0.88


@pytest.mark.filterwarnings("ignore:.*only in leading zeros")  # 7 beside "007"
@given(
    st.sets(st.integers(-50, 50) | st.integers(-(2**63), 2**63 - 1)), st.lists(st.integers(-60, 60))
)
def test_whole_numbers_are_found_as_their_text_is(known, others):
    vocabulary = ["", "007", "-0", "1.5", "9" * 19, *map(str, known)]
    asked = [*others, *known, 2**63 - 1, -(2**63)]
    expected = [vocabulary.index(str(n)) + 1 if n in known else 0 for n in asked]
    assert Index(pa.array(vocabulary)).codes(pa.array(asked)).tolist() == expected


@pytest.mark.parametrize("trained_as", [lambda user_id: user_id, str, lambda user_id: user_id.hex])
def test_a_uuid_is_the_same_id_typed_or_as_text(trained_as):
    ids = [uuid.UUID(int=n * 7**40) for n in (1, 2, 3)]
    model = fit(labelled(600, ctr=[0.1, 0.4, 0.7], user=list(map(trained_as, ids))))
    typed, text = (
        scores(model, pd.DataFrame({"user": users})) for users in (ids, list(map(str, ids)))
    )
    np.testing.assert_array_equal(typed, text)
    assert (np.diff(text[:, 0]) > 0.1).all()


def test_a_name_with_a_comma_makes_no_list():
    columns = fit(
        labelled(600, item=["a,b", "c", "d"], tags=["a,b", "a", "c", "c"])
    ).summary_.columns
    assert (columns["item"], columns["tags"]) == ("category, 3 values", "list, 3 values")

"""How cells are parsed: words among numbers, times, lists, null markers and damaged ids."""

import unicodedata
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import SCORES, fit, labelled, scores, serving
from numpy.random import default_rng

import esmm
from esmm.data.parsing.columns import Column
from esmm.data.parsing.ids import ids as spelled_ids
from esmm.data.parsing.ids import raw_ids
from esmm.data.parsing.index import Index
from esmm.data.parsing.lists import lists
from esmm.data.parsing.numbers import numbers
from esmm.data.parsing.times import seconds
from esmm.data.profiling.profile import ColumnProfile
from esmm.export.check import session
from esmm.io.upgrade import upgrade
from esmm.kinds import Role, role_of

ROWS = 3000
QUICK = {"members": 1, "epochs": 1}


def column(values):
    return Column("x", values if isinstance(values, pa.Array) else pa.array(values))


def role(values, name="x", kind=None):
    (profile := ColumnProfile()).add(column(values))
    return role_of(name, profile, kind, None)


def with_word(values, word, count):
    return [word] * count + list(map(str, values))


@pytest.mark.parametrize("count", [1, 300, 7000])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", default_rng(0).integers(0, 2000, ROWS)),
        ("x", default_rng(0).permutation(5000)[default_rng(1).zipf(1.3, ROWS) % 5000]),
        ("x", 9_790_000 - default_rng(0).lognormal(9, 1.5, ROWS).astype(int)),
        ("x", np.arange(30_000) // 3),
        ("shopId", default_rng(0).integers(1, 40, ROWS)),
    ],
)
def test_numbered_ids_with_a_word_are_a_category(name, values, count):
    assert role(with_word(values, "guest", count), name).kind == "category"


def test_few_counted_ids_need_a_word_that_recurs():
    assert role(with_word(np.arange(ROWS) % 50, "guest", 100)).kind == "category"
    with pytest.raises(esmm.DataError, match="'guest' is not a number"):
        role(with_word(np.arange(ROWS) % 50, "guest", 1))


@pytest.mark.parametrize("count", [3, 100])
@pytest.mark.parametrize("others", [["17.4", "17.5", "16"], [f"{n / 10}" for n in range(90, 180)]])
def test_versions_are_a_category(others, count):
    values = with_word(np.resize(others, 500), "17.4.1", count)
    assert role(values).kind == "category"


@pytest.mark.parametrize("word", ["call", "12.5.1"])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", default_rng(0).lognormal(3, 1, ROWS).round(2)),
        ("x", default_rng(0).lognormal(7, 1, ROWS).astype(int)),
        ("x", default_rng(0).integers(18, 80, ROWS)),
        ("x", [f"${n}" for n in default_rng(0).integers(1, 900, ROWS)]),
        ("price", default_rng(0).integers(1, 900, ROWS)),
    ],
)
def test_a_numeric_column_with_a_stray_word_is_refused(name, values, word):
    with pytest.raises(esmm.DataError, match=f"'{word}' is not a number"):
        role(with_word(values, word, 1), name)


def test_at_scoring_a_word_is_an_unseen_id_but_no_number():
    model = fit(labelled(ROWS, member=range(600), paid=[1, 2, 2, 5, 90, 7, 3]), **QUICK)
    mixed = scores(model, pd.DataFrame({"member": ["guest", "7"], "paid": 5}))
    whole = scores(model, pd.DataFrame({"member": [10**6, 7], "paid": 5}))
    np.testing.assert_array_equal(mixed, whole)
    long = [scores(model, pd.DataFrame({"member": [n], "paid": n})) for n in (2**62, str(2**62))]
    np.testing.assert_array_equal(*long)
    with pytest.raises(esmm.DataError, match="'guest' is not a number"):
        model.predict(pd.DataFrame({"member": [7], "paid": "guest"}))


def hours(start, count, step="h"):
    return pd.date_range(start, periods=count, freq=step)


def unix(moments):
    return (moments - pd.Timestamp(0)) / pd.Timedelta("1s")


def serial(moments):
    return ((moments - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D")).to_numpy().round(6)


@pytest.mark.parametrize("typed", [str, int])
@pytest.mark.parametrize(
    ("moments", "form"),
    [
        (hours("2024-10-21", 240), "%y%m%d%H"),
        (hours("2020-01-01", 240), "%y%m%d%H"),  # most of these read as 2001-01-dd too
        (hours("2023-01-01", 9000), "%y%m%d%H"),
        (hours("2014-10-21", 40, "D"), "%y%m%d"),
        (hours("2014-10-21", 500, "17min"), "%y%m%d%H%M"),
        (hours("2024-10-21", 500, "1001s"), "%y%m%d%H%M%S"),
        (hours("2024-10-21", 40, "D"), "%Y%m%d"),
    ],
)
def test_digit_timestamps_are_times_by_their_values_alone(moments, form, typed):
    moments = moments[default_rng(0).permutation(len(moments))]
    values = list(map(typed, moments.strftime(form)))
    detected = role(values)
    assert (detected.kind, detected.relative) == ("date", False)
    assert seconds(column(values), detected.date_order).tolist() == unix(moments).tolist()
    alone = [seconds(column([value]), detected.date_order)[0] for value in values[:30]]
    assert alone == unix(moments[:30]).tolist()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", [110101, 110102, 110105, 110106, 110107, 120101, 130102, 130104]),
        ("x", default_rng(0).integers(241001, 241029, 200)),
        ("x", default_rng(0).integers(24_000_000, 25_000_000, 200)),
        ("x", np.arange(45_000, 45_100)),
        ("batch_id", hours("2024-10-21", 240).strftime("%y%m%d%H").astype(int)),
        ("dwell_time", default_rng(0).integers(0, 60_000, 200)),
    ],
)
def test_other_numbers_are_no_times(name, values):
    assert role(values, name).kind == "whole"


def test_an_impossible_stamp_is_refused():
    values = [*hours("2024-10-21", 240).strftime("%y%m%d%H"), "24102225"]
    with pytest.raises(esmm.DataError, match=r"row 240.*'24102225' is not a time"):
        seconds(column(values), role(values, kind="time").date_order)


@pytest.mark.parametrize("spell", [serial, lambda t: t.strftime("%y%m%d%H"), lambda t: t])
def test_a_time_scores_the_same_as_an_excel_serial_or_a_date(spell):
    shown, later = hours("2024-10-21", 240), hours("2025-03-03", 24)
    ctr = np.where(shown.hour < 12, 0.1, 0.6)
    fit(labelled(ROWS, ctr=ctr, date=spell(shown)), **QUICK).save("m.esmm")
    model = esmm.load("m.esmm")
    expected = scores(model, pd.DataFrame({"date": later}))
    np.testing.assert_allclose(expected[:, 0], ctr[:24], atol=0.12)
    for values in serial(later), spell(later), [*map(str, serial(later[:-1])), str(later[-1])]:
        np.testing.assert_array_equal(scores(model, pd.DataFrame({"date": values})), expected)


def test_a_count_of_seconds_is_never_an_excel_serial():
    old_role = {"name": "t", "source": "t", "kind": "time", "relative": True}
    upgrade(3, {"time": old_role, "fields": [], "scales": [], "record": {}, "settings": {}}, {})
    stored = Role.model_validate(old_role)
    for detected in role(np.arange(0, 90_000, 50), kind="time"), stored:
        assert seconds(column([45_000]), detected.date_order)[0] == 45_000


def histories(mark, ids, lengths=(1, 2, 3, 4, 6)):
    rng = default_rng(0)
    return [mark.join(map(str, rng.choice(ids, rng.choice(lengths)))) for _ in range(400)]


@pytest.mark.parametrize("kind", [None, "list"])
@pytest.mark.parametrize("mark", " ;^")
@pytest.mark.parametrize(
    ("ids", "lengths"),
    [
        (range(30), [4]),
        (range(100, 1000), [1, 2, 3]),
        (range(10**6), [1, 2, 3, 9]),
        ([f"N{n}" for n in range(300)], [2]),
    ],
)
def test_lists_with_other_separators(ids, lengths, mark, kind):
    values = histories(mark, np.array(ids), lengths)
    detected = role(values, kind=kind)
    assert (detected.kind, detected.weighted) == ("list", False)
    parsed = lists(
        column(values), commas=detected.commas, weighted=False, separator=detected.separator
    )
    assert parsed.items.expand().to_pylist() == mark.join(values).split(mark)


def test_a_spaced_list_scores_as_the_same_list_with_bars():
    spaced = histories(" ", [f"{n}:{n % 3 + 1}" for n in range(30)])
    log = labelled(history=spaced)
    model = fit(log, **QUICK)
    assert model.summary_.columns["history"] == "weighted list, 30 values"
    barred = log.assign(history=log.history.str.replace(" ", "|"))
    np.testing.assert_array_equal(scores(model, log), scores(model, barred))


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["New York", "York", "New Delhi", "Rio de Janeiro"], "category"),
        (histories(" ", ["red", "shoes", "for", "men", "sale", "2024"]), "text"),
        (["SW1A 1AA", "EC1A 1BB", "M1 1AE", "B33 8TH"], "category"),
        (["114 55", "211 20", "413 01"], "category"),
        (["iPhone 15", "Pixel 8 Pro", "1920 x 1080"], "category"),
        (["Mozilla/5.0 (X11; Linux)", "Mozilla/5.0 (Windows; x64)"], "category"),
        (["AT&amp;T", "H&amp;M", "Nike"], "category"),
        (["1 200", "15 000 000", "300 000", "950"], "whole"),
        (histories(";", ["Action", "Sci Fi", "Drama"]), "list"),
    ],
)
def test_names_are_no_lists(values, kind):
    assert role(values * 20).kind == kind


@pytest.mark.parametrize(
    "null_marker", [" --", "--", "\N{EM DASH}", "\N{EN DASH}", "#DIV/0!", "#VALUE!"]
)
def test_null_markers(null_marker):
    np.testing.assert_array_equal(numbers(column(["1.5", null_marker])), [1.5, np.nan])
    np.testing.assert_array_equal(
        seconds(column([null_marker, "1970-01-02"]), None), [np.nan, 86_400]
    )
    assert role(["1.5", null_marker]).kind == "number"


@pytest.mark.parametrize(
    "other", ["1 151,26", "1\N{NO-BREAK SPACE}151,26", "1151,26 €", "115126,0%"]
)
def test_decimal_commas_with_groups_or_units_are_no_list(other):
    values = ["151,26", other, "7,5"] * 20
    detected = role(values)
    assert detected.kind == "number"
    assert numbers(column(values), detected.decimal_comma)[:3].tolist() == [151.26, 1151.26, 7.5]


def test_a_bounded_share_lies_just_past_its_bound():
    parsed = numbers(column(["< 10%", "10.00%", "> 90%", "<5%"]))
    assert parsed.tolist() == pytest.approx([0.0999, 0.1, 0.9001, 0.0499])
    assert role(["<18", "18", "25", ">65"]).kind == "category"


def test_durations_are_seconds_typed_or_as_text():
    waits = pd.Series(pd.to_timedelta([62, -90, 200_000.5, 86_400], "s"))
    for text in waits.astype(str), waits.map(pd.Timedelta.isoformat):
        assert numbers(column(list(text))).tolist() == [62, -90, 200_000.5, 86_400]
    log = labelled(wait=pd.to_timedelta(default_rng(0).permutation(400), "s"))
    log.to_csv("log.csv", index=False)
    typed, text = fit(log, **QUICK), fit("log.csv", **QUICK)
    assert typed.summary_.columns["wait"] == text.summary_.columns["wait"] == "number"
    np.testing.assert_array_equal(scores(typed, "log.csv"), scores(typed, log))


def base62(count, length):
    signs = list("0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ")
    drawn = default_rng(0).choice(signs, (count, length))
    return list(dict.fromkeys("".join(row) for row in drawn))


def matched(known, asked):
    """Return the known id that each of the asked ones is matched with, or None."""
    codes = Index(pa.array(known, pa.large_string()), "x").codes(raw_ids(column(asked)))
    return [known[code - 1] if code else None for code in codes]


def nfd(text):
    return unicodedata.normalize("NFD", text)


NOON = datetime(2024, 2, 13, 12)
LONG_IDS = base62(200, 11)


@pytest.mark.parametrize(
    ("known", "asked", "expected"),
    [
        (["", "02134", "10115", "none", None], ["2134", "2135", "10116"], ["02134", None, None]),
        (["02134", "00501", "10115"], [501, 10115, 7], ["00501", "10115", None]),
        (["02134", "10115"], [2134.0, None], ["02134", None]),
        (["ab12", "cd34"], ["AB12", "Cd34", "EF56"], ["ab12", "cd34", None]),
        (["DE", "FR"], ["de", "es"], ["DE", None]),
        (["New York", "Köln", "Gießen"], ["NEW YORK", "GIESSEN"], ["New York", "Gießen"]),
        (["Köln", "Bonn"], [nfd("Köln"), nfd("KÖLN"), "Koln"], ["Köln", "Köln", None]),
        ([nfd("café"), nfd("Café"), nfd("서울")], ["Café", "서울"], [nfd("Café"), nfd("서울")]),
        (["12345678", "100000"], ["1.2345678E7", "1e+05"], ["12345678", "100000"]),
        (["1.2345678E7", "12"], [12345678], ["1.2345678E7"]),
        (["7", "us\x1f7"], ["US\x1f7"], ["us\x1f7"]),
        (["12e45", "1"], ["12e46", "1e5"], [None, None]),
        # Earlier models and text files spell typed keys in these ways.
        (["2024-02-13 12:00:00.000000"], pa.array([NOON], pa.timestamp("ms")), None),
        (["2024-02-13 13:00:00.000+0100"], pa.array([NOON], pa.timestamp("s", "Asia/Tokyo")), None),
        (["2024-02-13T00:00:00Z"], [NOON.date()], None),
        (["a\x1f2024-02-13"], ["a\x1f2024-02-13 00:00:00"], None),
        (["0E-10", "1.5000000000"], [Decimal("0.00"), Decimal("1.50")], None),
        (["1.5", "2.25"], ["1.50", "2.250"], None),
    ],
)
def test_damaged_ids_are_matched_where_that_is_certain(known, asked, expected):
    assert matched(known, asked) == (expected or known)


@pytest.mark.parametrize(
    ("known", "asked", "named"),
    [
        (["007", "12", "1234"], ["7"], "leading zeros, such as '7' beside '007'"),
        (["007", "12", "1234"], [7], "leading zeros"),
        (["2134", "10115"], ["02134"], "leading zeros"),
        (["a\x1f02134"], ["a\x1f2134"], "leading zeros"),
        (["US", "us", "DE"], ["Us"], "letter case"),
        (LONG_IDS, [LONG_IDS[0].upper()], "letter case"),
        (["17.1", "17.9"], ["17.10"], "how a number"),
        (["17000000000000000001"], ["1.7e+19"], "lost digits, such as '1.7e"),
        (["4006381333931", "4006380000000x"], ["4.00638E+12"], "lost digits"),
    ],
)
def test_other_damaged_ids_stay_unseen_and_are_named(known, asked, named):
    with pytest.warns(esmm.DataWarning, match=f"^Column 'x' .*{named}"):
        assert matched(known, asked) == [None]


@pytest.mark.parametrize(("count", "length"), [(300, 3), (4000, 2), (4000, 3), (4000, 11)])
def test_new_case_sensitive_ids_are_neither_merged_nor_named(count, length):
    ids = base62(count, length)
    assert set(matched(ids[::2], ids[1::2])) == {None}


def test_damaged_ids_in_one_row_a_list_and_a_side_table():
    zips, tags = ["02134", "10115", "00501"], ["a|b", "c"]
    log = labelled(
        600, ctr=[0.1, 0.4, 0.7], zip=zips, tags=tags, ean=[4006381333931, 4006381333948]
    )
    places = pd.DataFrame({"zip": zips, "income": [1.5, 2.5, 9.0]})
    model = fit(log, join=[(places, "zip")], **QUICK)
    row = pd.DataFrame({"zip": ["02134"], "tags": "a|b", "ean": 4006381333931})
    np.testing.assert_array_equal(
        scores(model, row.assign(zip=2134, tags="A|B")), scores(model, row)
    )
    with pytest.warns(esmm.DataWarning, match="'ean' has ids that have lost digits"):
        model.predict(row.assign(ean="4.00638E+12"))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("x", ["1.23457E+17", "1.23458E+17"]),
        ("x", ["4.00638E+12", "4.00639E+12"]),
        ("x", ["1.2345678901234568e+17", "guest"]),
        ("x", ["1.23457E+17", "123456789012345678|7", "7|8"]),
        ("user_id", [2.0**60, 5.0]),
    ],
)
def test_ids_that_lost_digits_stop_training(name, values):
    with pytest.raises(esmm.DataError, match=r"lost digits.*--numeric"):
        role(values, name)
    assert role(values[:1], name, "number").kind == "number"


def test_a_few_ids_that_lost_digits_are_named_and_large_numbers_are_not():
    with pytest.warns(esmm.DataWarning, match=r"lost digits \(1 of 100\)"):
        assert role(["A17"] * 99 + ["1.23457E+17"]).kind == "category"
    assert role(["2.5E+12", "17.5", "3e+11"]).kind == "number"


@pytest.mark.parametrize(("kind", "limit"), [(np.float32, 2**24), (np.float16, 2**11)])
def test_narrow_floats_lose_digits_sooner(kind, limit):
    exact = spelled_ids(column(np.array([limit - 1], kind)))
    assert exact.expand().to_pylist() == [str(limit - 1)]
    with pytest.raises(esmm.DataError, match="lost digits"):
        raw_ids(column(np.array([limit + 1], kind)))


def test_a_typed_key_has_one_spelling_in_any_unit_or_scale():
    def spelling(values, kind):
        return spelled_ids(column(pa.array(values, kind))).expand().to_pylist()

    moments = [NOON.replace(tzinfo=UTC), datetime(2024, 2, 10, tzinfo=UTC), None]
    for unit, zone in ("s", None), ("ms", "UTC"), ("ns", "Europe/Paris"):
        assert spelling(moments, pa.timestamp(unit, zone)) == [str(NOON), "2024-02-10", ""]
    decimals = [Decimal(0), Decimal("1.5"), Decimal(100), None]
    for scale in 1, 10:
        assert spelling(decimals, pa.decimal128(20, scale)) == ["0", "1.5", "100", ""]


def test_stamps_and_spaced_lists_agree_in_a_side_table_over_http_and_in_onnx():
    shown = hours("2024-10-21", 240)
    log = labelled(960, hour=shown.strftime("%y%m%d%H"), seen=histories(" ", 30), shop="abc")
    shops = pd.DataFrame({"shop": list("abc"), "tags": ["1 2 3", "2 4", "3 1 5 6"]})
    model = fit(log, join=[(shops, "shop")], **QUICK)
    assert model.summary_.columns["tags"].startswith("list, 6 values")
    model.save("m.esmm")
    model.export("m.onnx")
    expected = scores(model, log[5:6])[0]
    with serving("m.esmm") as client:
        row = {"hour": 24102105, "seen": log.seen[5], "shop": "C"}
        served = client.post("/predict", json={"rows": [row]}).json()
    np.testing.assert_allclose([served[name][0] for name in SCORES], expected, atol=1e-6)
    texts = {name: log[name][5:6].to_numpy(object) for name in ("seen", "shop")}
    exported = session("m.onnx").run(None, texts | {"hour": np.array(unix(shown[5:6]))})
    np.testing.assert_allclose(np.ravel(exported), expected, atol=1e-5)

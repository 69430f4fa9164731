"""Records and vectors are read alike from every nested format and every layout of JSON."""

import json
import tracemalloc
from collections import OrderedDict
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import fit, labelled, scores, serving

import esmm
from esmm.data.log import Log
from esmm.data.parsing.columns import Column
from esmm.settings import Settings

QUICK = {"members": 1, "epochs": 1}


def nested_rows(count=600):
    rng, rows = np.random.default_rng(0), []
    for row in range(count):
        device = {
            "category": str(rng.choice(["phone", "desktop"])),
            "screen": {"inches": int(rng.integers(40, 80)) / 8},
        }
        vector = (rng.integers(-40, 40, 3) / 16).tolist()
        click = int(
            rng.random() < 0.1 + 0.3 * (device["category"] == "phone") + 0.4 * (vector[1] > 0)
        )
        rows.append(
            {
                "site": "abc"[row % 3],
                "device": None if row % 11 == 0 else device,
                "vector": None if row % 13 == 0 else vector,
                "click": click,
                "conversion": click * int(rng.random() < 0.4),
            }
        )
    return rows


def flattened(rows):
    return pd.DataFrame(
        {
            "site": row["site"],
            "device.category": row["device"] and row["device"]["category"],
            "device.screen.inches": row["device"] and row["device"]["screen"]["inches"],
            "vector": row["vector"],
            "click": row["click"],
            "conversion": row["conversion"],
        }
        for row in rows
    )


def saved(name, text):
    Path(name).write_text(text)
    return name


def as_lines(rows, name="log.jsonl"):
    return saved(name, "".join(json.dumps(row) + "\n" for row in rows))


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), "log.parquet", row_group_size=250)
    return "log.parquet"


FORMS = {
    "rows": list,
    "columns": lambda rows: {name: [row[name] for row in rows] for name in rows[0]},
    "arrow": pa.Table.from_pylist,
    "polars": pl.DataFrame,
    "pandas": pd.DataFrame,
    "pandas with NumPy cells": lambda rows: pa.Table.from_pylist(rows).to_pandas(),
    "parquet": as_parquet,
    "json lines": as_lines,
    "json": lambda rows: saved("log.json", json.dumps(rows, indent=2)),
}
ROWS = nested_rows()


@pytest.fixture(scope="module")
def model():
    return fit(ROWS, **QUICK)


def read(data, **settings):
    """Return the values of each column."""
    log = Log.open(data, Settings.of(settings))
    batches = list(log.batches(log.columns))
    return {n: [v for batch in batches for v in batch[n].values.to_pylist()] for n in log.columns}


def columns_of(data, **settings):
    return Log.open(data, Settings.of(settings)).columns


def posted(model, rows, context=None):
    model.save("m.esmm")
    with serving("m.esmm") as client:
        answer = client.post("/predict", json={"rows": rows, "context": context}).json()
    return answer.get("detail") or np.column_stack([answer[name] for name in answer])


def test_records_and_vectors_are_learned_as_their_flat_columns(model):
    flat = flattened(ROWS)
    assert model.summary_.columns["vector"] == "vector of 3 numbers"
    entries = np.array([vector or [np.nan] * 3 for vector in flat.vector])
    scalars = flat.drop(columns="vector").assign(**{f"vector{i}": entries[:, i] for i in range(3)})
    expected = scores(fit(scalars, **QUICK), scalars)
    np.testing.assert_allclose(scores(model, flat), expected, atol=1e-6)
    assert expected[entries[:, 1] > 0, 0].mean() - expected[entries[:, 1] <= 0, 0].mean() > 0.2


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_format_gives_the_same_columns_and_scores(model, form):
    flat = flattened(ROWS)
    assert columns_of(form(ROWS)) == list(flat)
    expected = scores(model, flat)
    for rows in (slice(None), slice(1), slice(1, 2)):  # in row 0, both are null
        result = model.predict(form(ROWS[rows]))
        pctr = [row["pctr"] for row in result] if isinstance(result, list) else result["pctr"]
        np.testing.assert_allclose(np.asarray(pctr), expected[rows, 0], atol=1e-6)


def test_http_rows_and_context(model):
    rows = ROWS[:30]
    np.testing.assert_allclose(posted(model, rows), scores(model, flattened(rows)), atol=1e-6)
    context = {"vector": [1.5, 0.5, -1], "device": {"screen": {"inches": 6.5}}}
    sent = [{"site": "a", "device": {"category": name}} for name in ("phone", "desktop")]
    whole = [row | context | {"device": row["device"] | context["device"]} for row in sent]
    np.testing.assert_allclose(
        posted(model, sent, context), scores(model, pd.DataFrame(whole)), atol=1e-6
    )
    assert "'device.screen.inches'" in posted(model, sent, {"vector": None})
    assert "the context, column 'vector'" in posted(model, sent, context | {"vector": [0.5]})


def test_flags_overrule_what_a_nested_column_is():
    data = {"v": [[0.5, 1.5]], "n": [[3, 4]], "r": [{"a": 1, "b": 2}]}
    assert columns_of(data, list=["v", "r"], numeric="n") == ["v", "n", "r"]


def test_a_side_table_with_a_record_and_a_vector_on_a_nested_key():
    rows = [row | {"item": {"id": index % 40}} for index, row in enumerate(ROWS)]
    items = [
        {"item": {"id": index}, "about": ROWS[index]["device"], "v": ROWS[index]["vector"]}
        for index in range(40)
    ]
    model = fit(rows, join=[(as_lines(items), "item.id")], **QUICK)
    assert model.summary_.columns["about.category"].startswith("category")
    assert model.summary_.columns["v"] == "vector of 3 numbers (side table)"
    longer = [item | {"v": [0.5] * 4} for item in items]
    with pytest.raises(esmm.DataError, match="has length 4"):
        model.predict(rows, join=[(longer, "item.id")])


@pytest.mark.parametrize("form", [list, pd.DataFrame, as_lines])
def test_varying_keys_are_a_weighted_list_and_the_model_decides_at_scoring(form):
    prefs = [{"a": 1, "b": 2}, {"c": 3}, {"b": 1, "d": 4}]
    model = fit(form(labelled(ctr=[0.1, 0.8, 0.4], prefs=prefs).to_dict("records")), **QUICK)
    assert model.summary_.columns["prefs"] == "weighted list, 4 values"
    expected = scores(model, {"prefs": ["a:1|b:2", "c:3"]})
    # Alone, the first row has fixed keys. Arrow gives both rows every key.
    for data in (as_lines([{"prefs": prefs[0]}]), pa.table({"prefs": prefs[:2]})):
        actual = scores(model, data)
        np.testing.assert_allclose(actual, expected[: len(actual)], atol=1e-6)


def test_optional_fields_and_faulty_records(model):
    rows = [{"r": {"os": "x"}}, {"r": OrderedDict(city="y")}, {"r": {}}, {}]
    expected = {"r.os": ["x", None, None, None], "r.city": [None, "y", None, None]}
    assert read(rows) == read(as_lines(rows)) == read(pd.DataFrame(rows)) == expected
    with pytest.raises(esmm.DataError, match=r"no column 'device\.screen\.inches'"):
        model.predict([ROWS[1] | {"device": {"category": "phone"}}])
    with pytest.raises(esmm.DataError, match="line 2, column 'device': 'phone' is not a record"):
        model.predict(as_lines([ROWS[1], ROWS[1] | {"device": "phone"}]))


@pytest.mark.parametrize("form", [list, as_lines, as_parquet])
def test_a_list_of_keys_and_values_is_a_record(form):
    def pair(key, text=None, number=None):
        return {"key": key, "value": {"text": text, "number": number}}

    rows = [{"p": [pair("page", "home"), pair("depth", number=3)]}, {"p": [pair("page", "cart")]}]
    columns = read(form([*rows, {"p": []}]))
    assert columns["p.page.text"] == ["home", "cart", None]
    assert [value and int(value) for value in columns["p.depth.number"]] == [3, None, None]
    [batch] = Log.open(form(rows[1:]), Settings()).batches(["p.depth.number"])
    assert batch["p.depth.number"].values.to_pylist() == [None]


@pytest.mark.parametrize("form", [list, as_lines, as_parquet])
def test_a_list_of_records_gives_a_list_for_each_field(form):
    def item(name):
        return {"sku": name, "brand": name.upper(), "price": 1.5}

    baskets = [[item("a")], None, [item("b"), item("c")], []]
    rows = labelled(ctr=[0.1, 0.3, 0.8, 0.3], items=baskets).to_dict("records")
    assert columns_of(form(rows[:1]))[:3] == ["items.sku", "items.brand", "items.price"]
    model = fit(form(rows), feature="items.sku", **QUICK)
    assert model.summary_.columns["items.sku"] == "list, 3 values"
    expected = scores(model, {"items.sku": ["a", "", "b|c", ""]})
    np.testing.assert_allclose(
        scores(model, pa.table({"items": baskets})[1:]), expected[1:], atol=1e-6
    )
    np.testing.assert_allclose(posted(model, rows[:4]), expected, atol=1e-6)


def test_a_records_name_stands_for_its_fields_and_labels_may_lie_in_one():
    rows = [
        {"site": row["site"], "vector": row["vector"], "device": row["device"]}
        | {"event": {"hit": row["click"], "bought": row["conversion"], "slot": "xy"[index % 2]}}
        for index, row in enumerate(ROWS)
    ]
    labels = {"click": "event.hit", "conversion": "Event.Bought"} | QUICK
    assert fit(rows, ignore=["device", "vector"], **labels).columns_ == ["event.slot", "site"]
    chosen = fit(rows, feature=["event", "device.screen"], **labels)
    assert chosen.columns_ == ["device.screen.inches", "event.slot"]


def test_keeping_a_record_or_a_field(model):
    rows = ROWS[:3]
    devices = [row["device"] for row in rows]
    categories = [device and device["category"] for device in devices]
    assert [row["device"] for row in model.predict(rows, keep="device")] == devices
    kept = model.predict(pd.DataFrame(rows), keep=["device", "device.category"])
    assert kept["device"].tolist() == devices
    assert kept["device.category"].tolist()[1:] == categories[1:]
    assert model.predict(as_parquet(rows), keep="device")["device"].to_pylist() == devices
    assert model.predict(as_lines(rows), keep="device")["device.category"].to_pylist() == categories
    model.predict_to("log.parquet", "s.csv", keep="device")
    assert list(map(json.loads, pd.read_csv("s.csv").device[1:])) == devices[1:]


def test_records_nest_eight_deep():
    def nest(depth):
        return {"a": nest(depth - 1)} if depth else "x"

    for form in (list, pa.Table.from_pylist):
        assert read(form([{"r": nest(8)}])) == {"r" + ".a" * 8: ["x"]}
        with pytest.warns(esmm.DataWarning, match="may nest only 8 deep"):
            assert columns_of(form([{"r": nest(9), "n": 1}])) == ["n"]


TABLE = pd.DataFrame({"id": [2**63 - 1, 7, 8], "note": ["a]}", '{"b', "é"]})
RECORDS = TABLE.to_dict("records")


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        json.dumps(RECORDS[:1]) + "\n[]\n" + json.dumps(RECORDS[1:]),
        json.dumps({"count": 3, "data": RECORDS, "next": None}),
        json.dumps({"impressions": RECORDS}),
        TABLE.to_json(orient="table", index=False),
    ],
)
def test_ways_of_saving_json(text):
    expected = {name: list(map(str, TABLE[name])) for name in TABLE}
    assert read(saved("log.json", text)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE.to_json(), "by columns or by index"),
        (TABLE.to_json(orient="index"), "by columns or by index"),
        (TABLE.to_json(orient="split"), "by columns or by index"),
        (json.dumps(TABLE.to_dict("list")), "by columns or by index"),
        (TABLE.to_json(orient="values"), "is not one whole JSON object"),
        (json.dumps(RECORDS)[:-1], "is cut short"),
        (json.dumps(RECORDS, indent=2)[:-20], "line 10: .* is not one whole JSON object"),
        (json.dumps({"data": RECORDS, "more": RECORDS}), "second array of records, 'more'"),
    ],
)
def test_json_that_is_no_table_of_records_is_refused(text, message):
    with pytest.raises(esmm.DataError, match=message):
        read(saved("log.json", text))


@pytest.mark.parametrize("wrap", [list, lambda rows: {"data": rows}])
def test_json_on_one_long_line_is_streamed(monkeypatch, wrap):
    for module in ("jsonrecords", "jsonlines"):
        monkeypatch.setattr(f"esmm.data.readers.{module}.LONGEST_LINE", 1 << 13)
    rows = [{"n": number, "note": "x" * 200} for number in range(10_000)]
    size = Path(saved("log.json", json.dumps(wrap(rows)))).stat().st_size
    tracemalloc.start()
    log, (_, peak) = Log.open("log.json", Settings()), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < size / 2
    assert read("log.json")["n"] == list(map(str, range(10_000)))
    assert log.parts[0].place(9000) == "log.json, line 1, record 9,001"


def test_an_empty_array_among_the_files_has_no_rows():
    files = [saved("a.json", "[]"), saved("b.json", '{"data": []}'), saved("c.json", '[{"n": 1}]')]
    assert read(files) == {"n": ["1"]}


@pytest.mark.parametrize("count", range(5, 40, 5))
def test_a_wrapped_array_of_about_a_records_limit(monkeypatch, count):
    monkeypatch.setattr("esmm.data.readers.jsonrecords.LONGEST_LINE", 128)
    assert read(saved("log.json", json.dumps({"data": [{"n": 1}] * count}))) == {"n": ["1"] * count}


def test_fields_match_between_files_in_any_letter_case():
    files = [
        as_lines([{"R": {"A": "x"}}]),
        saved("b.csv", "r.a,n\ny,1"),
        as_lines([{"r": {"a": "z"}}], "c.jsonl"),
    ]
    log = Log.open(files, Settings())
    assert log.columns == ["R.A", "n"]
    assert [batch["R.A"].values[0].as_py() for batch in log.batches(["R.A"])] == ["x", "y", "z"]


def test_half_a_surrogate_pair_is_an_id_like_any_other():
    rows = [{"title": "cut \ud83d"}, {"title": "whole \U0001f600"}]
    expected = {"title": ["cut \\ud83d", "whole \U0001f600"]}
    assert read(as_lines(rows)) == read(rows) == read(pd.DataFrame(rows, dtype=object)) == expected


def test_arrows_views_and_runs():
    views = pa.ListViewArray.from_arrays([2, 0, 0], [1, 3, 0], ["a", "b", "c"])
    assert Column("x", views).values.to_pylist() == [["c"], ["a", "b", "c"], []]
    runs = pa.RunEndEncodedArray.from_arrays([2, 3, 5], ["a", None, "b"])
    assert Column("x", runs[1:]).values.to_pylist() == ["a", None, "b", "b"]
    table = pa.Table.from_pandas(labelled(tags=[["a"], ["b", "c"]], site="xxyy"))
    encoded = table.set_column(1, "site", pa.compute.run_end_encode(table["site"])).set_column(
        0, "tags", pa.array(table["tags"].to_pylist(), pa.list_view(pa.string()))
    )
    model = fit(encoded, **QUICK)
    np.testing.assert_array_equal(scores(model, encoded), scores(model, table))


def test_sparks_far_dates_and_flipped_bits():
    never = datetime(9999, 12, 31)
    pq.write_table(pa.table({"t": [never]}), "t.parquet", use_deprecated_int96_timestamps=True)
    assert read("t.parquet") == {"t": [never]}
    options = {"write_page_checksum": True, "compression": None, "write_statistics": False}
    pq.write_table(pa.table({"id": ["abcdef"]}), "c.parquet", **options)
    Path("c.parquet").write_bytes(Path("c.parquet").read_bytes().replace(b"abcdef", b"abcdeg"))
    with pytest.raises(esmm.DataError, match=r"c\.parquet is damaged"):
        read("c.parquet")


def test_a_duration_is_a_number_of_seconds_in_any_unit():
    seconds = np.random.default_rng(0).permutation(600) * 7
    log = labelled(600, ctr=np.where(seconds > 2000, 0.7, 0.1), idle=pd.to_timedelta(seconds, "s"))
    model = fit(log, **QUICK)
    assert model.summary_.columns["idle"] == "number"
    expected = scores(model, {"idle": seconds})
    assert expected[seconds > 2000, 0].mean() > 2 * expected[seconds <= 2000, 0].mean()
    for idle in (log.idle.dt.as_unit("ns"), [timedelta(seconds=int(s)) for s in seconds]):
        np.testing.assert_array_equal(scores(model, {"idle": idle}), expected)


def test_a_subclass_of_a_pandas_frame_keeps_its_index(model):
    class Candidates(pd.DataFrame):
        def __init__(self, rows):
            super().__init__(rows, index=[30, 10, 20])

    for keep in ((), "site"):
        result = model.predict(Candidates(flattened(ROWS[:3]).to_dict("list")), keep=keep)
        assert result.index.tolist() == [30, 10, 20]


def test_one_pandas_row_has_the_values_of_many():
    frame = pd.DataFrame({"id": [2**60 + 1] * 2, "x": np.float32(0.1), "y": np.nan})
    times = pd.to_datetime(["2024-01-01 10:00"] * 2)
    mixed = frame.assign(s="a", t=times, zoned=times.tz_localize("Asia/Tokyo"))
    for data in (frame, mixed):
        one, many = (Log.open(d, Settings()).parts[0] for d in (data[:1], data))
        for name in data:
            assert one.array(name).to_pylist() == many.array(name).to_pylist()[:1]
            assert name == "s" or one.array(name).type == many.array(name).type

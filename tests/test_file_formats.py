"""The same log gives the same model in every file format and CSV dialect."""

import gzip
import tempfile
import tracemalloc
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import fit, labelled, scores
from hypothesis import given, settings
from hypothesis import strategies as st

import esmm
from esmm.data.log import Log
from esmm.data.readers import textfile
from esmm.settings import Settings

CITIES = ["Zürich", "São Paulo", "Malmö", "Portland, OR", 'The "Loop"']


@cache
def clean():
    log = esmm.simulate(500, users=40, items=30, ctr=0.4, cvr=0.4, histories=True)[0].to_pandas()
    return log.assign(
        time=log.time.dt.floor("min"),  # which every date format here keeps
        price=log.price * 64,
        city=[CITIES[user % 5] for user in log.age],
        seller=pd.array([None if n % 9 == 0 else n % 7 for n in log.item_id], "Int64"),
        code=[f"{n % 12:03}" for n in log.item_id],
        member=log.age % 2,
    )


@cache
def expected():
    return scores(fit(clean()), clean())


def as_text(separator="|"):
    return clean().assign(history=[separator.join(map(str, ids)) for ids in clean().history])


def check(data):
    """Check both training on this form of the log and scoring it."""
    np.testing.assert_allclose(scores(fit(data), data), expected(), atol=1e-6)


@settings(max_examples=40)
@given(
    notation=st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ".")]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    null_marker=st.sampled_from(["", "NULL", "NaN", "\\N"]),
    dates=st.sampled_from(
        [None, "%d/%m/%Y %H:%M:%S", "%m/%d/%y %I:%M:%S %p", "%d.%m.%Y %H:%M", "%Y-%m-%dT%H:%M:%SZ"]
    ),
    list_mark=st.sampled_from("|,"),
    habits=st.sets(
        st.sampled_from(
            ["title", "empty rows", "capitals", "booleans", "index", "reordered", "floats", "gzip"]
        )
    ),
)
def test_text_files(notation, encoding, line_end, null_marker, dates, list_mark, habits):
    separator, decimal = notation
    log = as_text(list_mark)
    if "booleans" in habits:
        flags = ["click", "conversion", "member"]
        log[flags] = np.where(log[flags], "TRUE", "FALSE")
    if "floats" in habits:
        log = log.astype({"seller": float, "item_id": float})
    if "reordered" in habits:
        log = log[log.columns[::-1]]
    if "capitals" in habits:
        log = log.rename(columns=str.upper)
    options = {"sep": separator, "decimal": decimal, "na_rep": null_marker, "date_format": dates}
    lines = log.to_csv(index="index" in habits, **options).splitlines()
    padding = separator * (log.shape[1] - 1)
    if "empty rows" in habits:
        lines = [*lines[:50], "", padding, "  ", *lines[50:], padding, ""]
    if "title" in habits:
        lines = [f"Impressions in March{padding}", "Exported by the shop", "", *lines]
    content = line_end.join(lines).encode(encoding)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.csv.gz" if "gzip" in habits else "log.csv")
        path.write_bytes(gzip.compress(content) if "gzip" in habits else content)
        check(path)


def test_json_lines():
    clean().to_json("log.jsonl.gz", orient="records", lines=True, date_format="iso")
    check("log.jsonl.gz")


def test_lists_as_pandas_prints_them():
    clean().to_csv("arrays.csv", index=False)
    check("arrays.csv")
    log = clean().assign(history=[list(map(str, ids)) for ids in clean().history])
    log.to_csv("lists.csv", index=False)
    check("lists.csv")


def test_parts_that_differ_in_format_order_and_type():
    Path("log").mkdir()
    log = clean()
    log[:100].astype({"item_id": str, "click": bool}).to_parquet("log/part-1.parquet")
    as_text()[100:300].iloc[:, ::-1].to_csv("log/part-2.tsv", sep="\t", index=False)
    log[300:].astype({"item_id": float, "brand": "category"}).to_parquet("log/part-10.parquet")
    for marker in ("_SUCCESS", ".part-1.parquet.crc", "part-11.csv"):
        Path("log", marker).touch()
    check("log")
    check("log/part-*")


def test_date_folders_are_no_feature():
    log = clean().assign(dt=clean().time.dt.strftime("%Y-%m-%d"))
    pq.write_to_dataset(pa.table(log), "log", ["dt"])
    check("log")
    assert fit("log").summary_.columns["dt"] == "left out: a date folder"


def test_other_folders_are_columns_and_never_replace_the_files_own():
    pq.write_to_dataset(pa.table(clean()), "click=0", ["device"])
    model = fit("click=0")
    assert "device" in model.columns_
    assert model.summary_.funnel.clicks == clean().click.sum()


def test_a_name_with_brackets_is_no_glob():
    as_text().to_csv("a[1].csv", index=False)
    as_text()[:20].to_csv("a1.csv", index=False)
    check("a[1].csv")


@pytest.mark.parametrize("encoding", ["gbk", "utf-8"])
def test_chinese(encoding):
    names = {"city": "城市", "price": "价格", "click": "点击", "conversion": "转化"}
    cities = dict(zip(CITIES, ["北京", "上海", "广州", "深圳", "杭州"], strict=True))
    log = as_text().replace(cities).rename(columns=names)
    log.to_csv("日志.csv", index=False, encoding=encoding)
    from_file, from_frame = (
        fit(data, click="点击", conversion="转化") for data in ("日志.csv", log)
    )
    np.testing.assert_array_equal(scores(from_file, "日志.csv"), scores(from_frame, log))


def test_names_and_values_stay_text():
    name = "'); DROP TABLE totals; -- [bold]{x}\""
    log = clean().assign(**{name: ["a'b", '"c', "[/red]", "%s"] * 125})
    log.drop(columns="history").to_csv("it's.csv", index=False)
    model = fit("it's.csv", quiet=False, scratch="a'[b]")
    assert model.summary_.columns[name].startswith("category, 4 values")


@pytest.mark.parametrize("odd", ['"two\nlines, ""quoted"""', '5" screen'])
@pytest.mark.parametrize("block", [40, 97, 1000])
def test_rows_are_whole_wherever_a_block_ends(monkeypatch, odd, block):
    monkeypatch.setattr(textfile, "BLOCK", block)
    text = "n,note\n" + "".join(f"{n},{'plain' if n % 7 else odd}\n" for n in range(300))
    Path("log.csv").write_text(text)
    batches = Log.open("log.csv", Settings()).batches(["note"])
    cells = [note for batch in batches for note in batch["note"].values.to_pylist()]
    assert cells == pd.read_csv("log.csv").note.tolist()


def test_json_lines_keep_the_separators_inside_a_lists_ids():
    log = labelled(
        600, ctr=[0.1, 0.7, 0.4], tags=[["Portland, OR"], ["a|b", "'x'"], ["OR"]], n="ab"
    )
    log.to_json("log.jsonl", orient="records", lines=True)
    np.testing.assert_array_equal(scores(fit("log.jsonl"), "log.jsonl"), scores(fit(log), log))


def test_a_text_files_blocks_are_let_go(monkeypatch):
    monkeypatch.setattr("esmm.data.readers.textfile.BLOCK", 1 << 16)
    labelled(200_000, item=["a" * 30]).to_csv("log.csv", index=False)
    log = Log.open("log.csv", Settings())
    tracemalloc.start()
    rows, (_, peak) = sum(map(len, log.batches(["item"]))), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rows == 200_000
    assert peak < Path("log.csv").stat().st_size / 4


def test_json_lines_hold_no_file_open_and_endless_keys_are_refused():
    Path("log").mkdir()
    for part in range(40):
        Path(f"log/{part}.jsonl").write_text(f'{{"a": {part}}}\n{{}}\n')
    before = len(list(Path("/dev/fd").iterdir()))
    log = Log.open("log", Settings())
    assert len(list(Path("/dev/fd").iterdir())) <= before
    cells = [batch["a"].values.to_pylist() for batch in log.batches(["a"])]
    assert cells == [[str(part), None] for part in range(40)]

    Path("keys.jsonl").write_text("".join(f'{{"k{n}": 1}}\n' for n in range(100_000)))
    with pytest.raises(esmm.DataError, match="the limit is 5,000"):
        Log.open("keys.jsonl", Settings())

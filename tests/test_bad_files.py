"""Malformed or ambiguous files are refused, and the error names the line, column and value."""

import gzip
from pathlib import Path

import numpy as np
import pytest
from helpers import fit, labelled

import esmm


def lines(rows=2000):
    prices = [f"{n}.25" for n in range(97)]
    log = labelled(rows, item="abc", price=prices, day=["2024-02-13", "2024-02-14", "2024-03-01"])
    return log.to_csv(index=False).splitlines()


def refusal(name="log.csv", **settings):
    with pytest.raises(esmm.DataError) as caught:
        fit(name, **settings)
    return str(caught.value)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a,1.5,2024-02-13,0,0,extra", "line 1,503 has 6 cells and the header has 5: 'extra'"),
        (
            "a,1.5",
            "line 1,503 has 2 cells and the header has 5: it is cut after '1.5' in column 'price'",
        ),
        ("a,sold out,2024-02-13,0,0", "line 1,503, column 'price': 'sold out' is not a number"),
        ("a,1.5,soon,0,0", "line 1,503, column 'day': 'soon' is not a time"),
        ("a,1.5,2024-02-30,0,0", "line 1,503, column 'day': '2024-02-30' is not a time"),
        ('a,1.5,2024-02-13,0,"0', "line 1,503: a quote opens here"),
        ('"a,1.5,2024-02-13,0,0\n"b,1.5,2024-02-13,0,0', "line 1,503: a quote opens here"),
    ],
)
def test_a_bad_line_is_named_past_titles_blanks_and_quoted_breaks(line, message):
    header, *rows = lines()
    rows[0], rows[1498] = '"a\nb",1.5,2024-02-13,0,0', line
    Path("log.csv").write_text("\n".join(["Shop export", "", header, *rows]))
    assert f"log.csv, {message}" in refusal()


def test_a_fault_far_into_a_file_has_its_line():
    text = lines(300_000)
    text[290_000] = "a,oops,2024-02-13,0,0"
    Path("log.csv").write_text("\n".join(text))
    assert "line 290,001, column 'price': 'oops'" in refusal()


def test_a_late_fraction_or_padding_is_not_rounded_away():
    log = labelled(300_000, amount=["1", "2"], code=["7", "8"])
    log.loc[299_990:, ["amount", "code"]] = "1.6", "007"
    log.to_csv("log.csv", index=False)
    columns = fit("log.csv", epochs=1).summary_.columns
    assert (columns["amount"], columns["code"]) == ("number", "category, 3 values")


def test_cut_files():
    text = "\n".join(lines()).encode()
    Path("log.csv").write_bytes(text[:-8] + b"\n")
    assert "line 2,001 has 3 cells" in refusal()
    Path("log.csv.gz").write_bytes(gzip.compress(text)[:-200])
    assert "cut short" in refusal("log.csv.gz")
    Path("log.jsonl").write_text('{"click": 1, "conversion": 0}\n\n{"click": 1, "conv')
    assert "log.jsonl, line 3: " in refusal("log.jsonl")


def test_an_ambiguous_date_needs_its_order():
    log = labelled(ctr=[0.2, 0.6], time=["01/02/2024 10:00", "03/02/2024 10:00"])
    log.to_csv("log.csv", index=False)
    assert "line 2, column 'time': '01/02/2024 10:00' could be day first" in refusal()
    model = fit("log.csv", date_order="dmy")
    iso = log.assign(time=["2024-02-01 10:00", "2024-02-03 10:00"] * 200)
    assert model.predict(log).equals(model.predict(iso))
    with pytest.raises(esmm.DataError, match="could be day first"):
        fit(iso).predict(log)
    assert fit(iso).predict(log, date_order="dmy").equals(model.predict(iso))


def test_a_comma_that_may_be_a_decimal_or_a_list():
    labelled(x=["1,5", "2,5", "3,25"]).to_csv("log.csv", index=False)
    assert "'1,5' could be one number or a list" in refusal()
    assert fit("log.csv", numeric="x").summary_.columns["x"] == "number"
    assert fit("log.csv", list="x").summary_.columns["x"].startswith("list")


def test_an_encoding_that_shows_only_late():
    Path("log.csv").write_bytes(
        "\n".join([*lines(30_000), "é,1.5,2024-02-13,0,0"]).encode("cp1252")
    )
    assert "--encoding" in refusal()
    assert fit("log.csv", encoding="cp1252", epochs=1).summary_.funnel.rows == 30_001


def test_headers():
    Path("log.csv").write_text("a,a,click,conversion\n1,2,0,0\n")
    assert "2 columns called 'a'" in refusal()
    labelled(a="xy", b="pq").to_csv("one.csv", index=False)
    labelled(a="xy").to_csv("two.csv", index=False)
    assert "two.csv has no column 'b'" in refusal(["one.csv", "two.csv"])


def test_limits():
    Path("log.csv").write_text("\n".join([*lines(), "x" * 9_000_000 + ",1,2024-02-13,0,0"]))
    assert "line 2,002 is over 4 MB" in refusal()
    labelled(20, tags=["a|b"] * 19 + ["|".join("a" * 100_001)]).to_csv("log.csv", index=False)
    assert "line 21, column 'tags'" in refusal()
    assert "over 100,000 ids" in refusal()
    np.savetxt("log.csv", [np.arange(5001)] * 2, "%d", ",")
    assert "the limit is 5,000" in refusal()

"""Files from spreadsheets and warehouses are read correctly, or refused with the reason."""

import csv
import gzip
import io
import json
import signal
import subprocess
import sys
import zipfile
from datetime import date, datetime
from pathlib import Path

import deltalake
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

import esmm
from esmm.data.fingerprints import fingerprints
from esmm.data.log import Log, input_files
from esmm.data.readers import textfile
from esmm.runtime.files import atomic_write
from esmm.settings import Settings

HEADER = ["query", "price", "click", "conversion"]


def made_rows(count=300, seed=0):
    rng = np.random.default_rng(seed)
    clicks = rng.random(count) < 0.3
    conversions = clicks & (rng.random(count) < 0.4)
    return [
        [
            str(rng.choice(["lamp", "sofa", "boots"])),
            f"{rng.integers(1, 90)}.25",
            f"{c:d}",
            f"{v:d}",
        ]
        for c, v in zip(clicks.tolist(), conversions.tolist(), strict=True)
    ]


def joined(rows, separator=",", header=HEADER):
    return "".join(separator.join(row) + "\n" for row in [header, *rows])


def totals(rows, label="Total"):
    return [label, *(f"{sum(float(row[n]) for row in rows):g}" for n in range(1, len(rows[0])))]


def table(rows):
    return pa.table(list(map(list, zip(*rows, strict=True))), HEADER)


def read(data, columns=None):
    log = Log.open(data, Settings())
    columns = columns or log.columns
    return [
        list(row)
        for batch in log.batches(columns)
        for row in zip(*(batch[name].values.to_pylist() for name in columns), strict=True)
    ]


def read_text(text):
    Path("log.csv").write_bytes(text.encode())
    return read("log.csv")


@pytest.mark.parametrize("block", [97, 1 << 20])
@pytest.mark.parametrize("separator", ["\t", ",", "\x01"])
@pytest.mark.parametrize(
    "queries",
    [
        {40: '"wool coat', 200: 'tv 55"'},
        {0: '"wool coat'},
        {299: '"wool coat'},
        {5: '"best" shoes', 6: '"a', 9: '"b', 80: 'c "d" e', 90: '"'},
    ],
)
def test_stray_quotes_are_part_of_their_cells(monkeypatch, block, separator, queries):
    monkeypatch.setattr(textfile, "BLOCK", block)
    rows = made_rows()
    for row, query in queries.items():
        rows[row][0] = query
    assert read_text(joined(rows, separator)) == rows


def test_stray_quotes_far_below_many_harmless_ones():
    rows = [['5" screen', *row[1:]] for row in made_rows(1000)]
    rows[900][0], rows[901][0] = '"wool coat', 'tv 55"'
    for line_end in ("\n", "\r"):
        assert read_text(joined(rows, "\t").replace("\n", line_end)) == rows


def test_quotes_a_line_apart_are_stray_between_tabs_and_ambiguous_between_commas():
    rows = made_rows()
    rows[10][0], rows[11][0] = '"wool coat', 'tv 55"'
    assert read_text(joined(rows, "\t")) == rows
    with pytest.raises(esmm.DataError, match="line 12: a quote opens here and closes on line 13"):
        read_text(joined(rows))
    for row in range(20, 200, 10):
        rows[row][0], rows[row + 4][0] = '"wool coat', 'tv 55"'
    with pytest.raises(esmm.DataError, match="a quote opens here and closes"):
        read_text(joined(rows))


def test_cells_of_several_lines_that_all_look_like_rows():
    rows = [[str(n), f"Shop {n}\nPortland, OR"] for n in range(30)]
    pd.DataFrame(rows, columns=["id", "address"]).to_csv("log.csv", index=False)
    assert read("log.csv") == rows


@settings(max_examples=150)
@given(
    texts=st.lists(st.text('ab ,\t"\\\n', max_size=8), min_size=1, max_size=6),
    separator=st.sampled_from(",\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    column=st.integers(0, 3),
)
def test_standard_quoting_is_read_exactly(texts, separator, quoting, column):
    rows = made_rows(12)
    for row, text in zip(rows[::-1], texts, strict=False):
        row[column] = text
    csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting).writerows(
        [HEADER, *rows]
    )
    assert read_text(text.getvalue()) == rows


@pytest.mark.parametrize(
    "query", ['tv 55", grey', 'tv 55"', '"a" b', '{"a": 1, "b": "c,d"}', 'C:\\ "x"\\', 'a"\nb']
)
@pytest.mark.parametrize("changed", [range(300), [250]])
def test_sparks_backslash_escape(query, changed):
    rows, written = made_rows(), made_rows()
    rows[3][1] = written[3][1] = "\\N"
    for row in changed:
        rows[row][0] = query
        written[row][0] = '"' + query.replace("\\", "\\\\").replace('"', '\\"') + '"'
    assert read_text(joined(written)) == rows


def test_sparks_cells_of_several_lines_are_whole_wherever_a_block_ends(monkeypatch):
    monkeypatch.setattr(textfile, "BLOCK", 500)
    text = "n,note,m\n" + "".join(f'{n},"tv 55\\" in\ngrey",0\n' for n in range(300))
    assert read_text(text) == [[str(n), 'tv 55" in\ngrey', "0"] for n in range(300)]


def test_hives_lists_spaces_around_quotes_and_a_rule_under_the_header():
    assert read_text("tags\x01n\na\x02b\x011\nc\x032\x012\n") == [["a|b", "1"], ["c:2", "2"]]
    assert read_text('"n", "city"\n1, "Portland, OR"\n') == [["1", "Portland, OR"]]
    assert read_text("city,n\n----,-\nParis,1\n") == [["Paris", "1"]]


@pytest.mark.parametrize("count", [6, 300])
@pytest.mark.parametrize("width", [2, 4])
@pytest.mark.parametrize("label", ["Total", "Grand Total", "Total: Account", "Summe", "合计"])
def test_a_totals_row_is_left_out(count, width, label):
    rows = [row[:width] for row in made_rows(count)]
    with pytest.warns(esmm.DataWarning, match=f"line {count + 2} is left out as a totals row"):
        assert read_text(joined([*rows, totals(rows, label)], header=HEADER[:width])) == rows


def test_totals_on_top_unlabelled_repeated_and_past_many_blocks(monkeypatch):
    monkeypatch.setattr(textfile, "BLOCK", 2000)
    rows = made_rows(1000)
    below = [
        totals(rows[:700], "Total: Search"),
        totals(rows, ""),
        [""],
        ["Exported on May 1, 2024"],
    ]
    with pytest.warns(esmm.DataWarning) as caught:
        assert read_text(joined([totals(rows), *rows, *below])) == rows
    lines = [str(warning.message).split()[2] for warning in caught]
    assert lines == ["2", "1,003", "1,004", "1,006"]


def test_a_totals_row_of_counts_or_rates():
    for rows, last in [
        ([["lamp", "red"], ["sofa", "blue"]], "40"),
        ([["a", "0"], ["b", "1"]], "0.5"),
    ]:
        with pytest.warns(esmm.DataWarning, match="line 42 is left out as a totals row"):
            assert read_text(joined([*rows * 20, ["Total", last]], header="xy")) == rows * 20


def test_subtotals_stop_the_run():
    rows = made_rows()
    report = [*rows[:50], totals(rows[:50], "May Total"), *rows[50:], totals(rows, "Grand Total")]
    with pytest.raises(esmm.DataError, match="line 52 is a subtotal"):
        read_text(joined(report))


@pytest.mark.parametrize("place", [0, 150, 299])
@pytest.mark.parametrize(
    "row",
    [
        ["Total", "12.5", "1", "0"],
        ["Total", "", "0", "0"],
        ["Total", "99999", "0", "0"],
        ["Colgate Total", "95", "1", "1"],
        ["Total: Recall", "3", "0", "0"],
        ["", "95", "0", "0"],
        ["wool coat", "", "", ""],
    ],
)
def test_a_row_that_only_resembles_totals_is_kept(place, row):
    rows = made_rows()
    rows[place] = row
    assert read_text(joined(rows)) == rows


def test_predict_scores_every_row_but_the_totals():
    rows = made_rows()
    Path("log.csv").write_text(joined(rows))
    model = esmm.ESMM(quiet=True, members=1, epochs=1).fit("log.csv")
    new = [row[:2] for row in rows]
    Path("new.csv").write_text(joined([*new, totals(new)], header=HEADER[:2]))
    with pytest.warns(esmm.DataWarning, match="totals row"):
        assert model.predict("new.csv").equals(model.predict("log.csv"))


@pytest.mark.parametrize(
    "footer",
    ["(300 rows)\n", "\nAll amounts in euros,,,\n", '\n"© Shop, Inc."', "Source: the shop"],
)
def test_a_footnote_is_left_out(footer):
    with pytest.warns(esmm.DataWarning, match="is left out as a footnote"):
        assert read_text(joined(made_rows()) + footer) == made_rows()


@pytest.mark.parametrize("cut", ["lam", "lamp,3.", "lamp,3.25,", '"Portland, O'])
def test_only_a_cut_last_line_is_left_out(cut):
    text = joined(made_rows()) + cut
    with pytest.warns(
        esmm.DataWarning, match="line 302 is left out as the last line, which is cut"
    ):
        assert read_text(text) == made_rows()
    with pytest.raises(esmm.DataError, match="line 302 has"):
        read_text(text + "\n")
    with pytest.raises(esmm.DataError, match="line 302 has"):
        read_text(text + "\nlamp,3")


def test_a_header_with_an_unnamed_index_and_a_separator_hidden_by_a_quote():
    assert read_text(",user,item\n0,a,b\n1,c,d\n") == [["a", "b"], ["c", "d"]]
    rows = [["1,2,3", '"wool coat']] + [["4,5,6", "lamp"]] * 9
    assert read_text(joined(rows, "\t", ["history", "query"])) == rows


def test_a_missing_header_is_named_and_numbered_columns_are_not():
    first, *rows = made_rows()
    with pytest.raises(esmm.DataError, match="line 1 holds values, not the names of columns"):
        read_text(joined(rows, "\x01", header=first))
    for header in (["query", "0", "1", "2"], ["query", "2023", "2024", "2025"]):
        assert read_text(joined(rows, header=header)) == rows


@pytest.mark.parametrize("query", ["Adidas®", "5 €", "½ price", "20°", "naïve™", "👍", "Ã©"])
@pytest.mark.parametrize("count", [3, 20_000])
def test_valid_utf8_is_utf8_however_late_it_shows(query, count):
    rows = [["lamp", "3.25", "0", "0"]] * count + [[query, "1", "0", "0"]]
    assert read_text(joined(rows)) == rows


def test_a_folders_files_are_told_by_their_content():
    rows = made_rows(70)
    Path("log").mkdir()
    for part, name in enumerate(["0_bucket-0", "1.parquet.gzip", "2.csv"]):
        pq.write_table(table(rows[part * 10 :][:10]), f"log/{name}")
    Path("log/3_copy_1").write_bytes(gzip.compress(joined(rows[30:40]).encode()))
    Path("log/4.csv.1").write_text(joined(rows[40:50]))
    Path("log/5").write_text("\n".join(map(json.dumps, table(rows[50:60]).to_pylist())))
    Path("log/license_plates.xls").write_text(joined(rows[60:], "\t"))
    Path("log/6.csv.gz").write_bytes(gzip.compress(b""))
    for marker in ("SOURCE.md", "README.txt", "_SUCCESS", "_committed_12", ".2.csv.crc", "m.esmm"):
        Path("log", marker).write_text("a, b")
    assert read("log") == read("log/*") == rows
    assert read(sorted(Path("log").glob("[!.]*"))) == rows


@pytest.mark.parametrize("name", ["query.sql", "chart.png", "a.csv.bak", "_b.csv", "_old/c.csv"])
def test_a_file_that_is_left_out_is_named(name):
    Path("log", name).parent.mkdir(parents=True)
    Path("log/a.csv").write_text(text := joined(made_rows()))
    Path("log", name).write_bytes(b"\x89PNG\0," if "png" in name else text.encode())
    with pytest.warns(esmm.DataWarning, match=f"1 file is left out as .*{name}"):
        assert read("log") == made_rows()
    assert input_files("log", Settings()) == [Path("log/a.csv")]


def test_data_in_another_format_stops_the_run():
    Path("log").mkdir()
    Path("log/a.csv").write_text(joined(made_rows()))
    Path("log/000001_0").write_bytes(b"ORC\x11\0\0")
    with pytest.raises(esmm.DataError, match="000001_0 is in a format that can't be read"):
        read("log")


def test_a_zip_of_one_table():
    rows = made_rows()
    for name, text in [("../a.csv", joined(rows)), ("b.jsonl", '{"n": 1}')]:
        with zipfile.ZipFile(f"{name[-5]}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr(name, text)
            archive.writestr("__MACOSX/._a.csv", "\0")
    assert (read("a.zip"), read("j.zip")) == (rows, [["1"]])
    assert not Path("../a.csv").exists()
    Path("cut.zip").write_bytes(Path("a.zip").read_bytes()[:-90])
    with pytest.raises(esmm.DataError, match="cut short or damaged"):
        read("cut.zip")
    with zipfile.ZipFile("a.zip", "a") as archive:
        archive.writestr("c.csv", joined(rows))
    with pytest.raises(esmm.DataError, match="holds 2 files"):
        read("a.zip")


@pytest.mark.parametrize("mapping", ["none", "name"])
def test_a_delta_table_gives_its_live_rows(mapping):
    options = {"partition_by": "query", "configuration": {"delta.columnMapping.mode": mapping}}
    rows = made_rows()
    rows[0][0] = "50% off/ä"
    deltalake.write_deltalake("my log", table(made_rows(seed=1)), **options)
    deltalake.write_deltalake("my log", table(rows), mode="overwrite")
    for data in ("my log", "my log/*", "."):
        assert sorted(read(data, HEADER)) == sorted(rows)
    with pytest.warns(esmm.DataWarning, match="3 files are left out as not in the latest version"):
        assert sorted(read("my log/**/*.parquet", HEADER)) == sorted(rows)
    if mapping == "none":
        assert read("my log/query=lamp", HEADER) == [row for row in rows if row[0] == "lamp"]
    Path(deltalake.DeltaTable("my log").file_uris()[0]).unlink()
    with pytest.raises(esmm.DataError, match="is missing"):
        read("my log")


def test_a_column_added_to_a_delta_table_is_empty_in_older_rows():
    deltalake.write_deltalake("log", pa.table({"a": ["x"]}))
    added = pa.table({"a": ["y"], "b": ["z"], "device": [{"os": "ios"}]})
    deltalake.write_deltalake("log", added, mode="append", schema_mode="merge")
    assert sorted(read("log")) == [["x", None, None], ["y", "z", "ios"]]
    assert sorted(read("log", ["b"]), key=str) == [["z"], [None]]


def test_deletion_vectors_are_refused():
    configuration = {"delta.enableDeletionVectors": "true"}
    deltalake.write_deltalake("log", table(made_rows()), configuration=configuration)
    assert read("log") == made_rows()
    [commit] = Path("log/_delta_log").glob("*.json")
    actions = list(map(json.loads, commit.read_text().splitlines()))
    vector = {"storageType": "u", "pathOrInlineDv": "a" * 20, "offset": 1}
    [added] = [action["add"] for action in actions if "add" in action]
    added["deletionVector"] = vector | {"sizeInBytes": 40, "cardinality": 6}
    commit.write_text("\n".join(map(json.dumps, actions)))
    with pytest.raises(esmm.DataError, match="deletion vectors"):
        read("log")


@pytest.mark.parametrize(
    ("sign", "kind"),
    [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")],
)
def test_iceberg_and_hudi_are_refused_by_name(sign, kind):
    for file in (sign, "data/a.parquet"):
        Path("log", file).parent.mkdir(parents=True)
        pq.write_table(table(made_rows()), f"log/{file}")
    for data in ("log", "log/data", "log/data/*.parquet", "."):
        with pytest.raises(esmm.DataError, match=f"{kind} table"):
            read(data)


def write_workbook(**sheets):
    with xlsxwriter.Workbook("log.xlsx", {"default_date_format": "d.m.yy h:mm"}) as workbook:
        for name, rows in sheets.items():
            sheet = workbook.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
            if name == "hidden":
                sheet.hide()


def typed(rows):
    return [[query, *map(float, numbers)] for query, *numbers in rows]


def test_a_workbook_with_titles_totals_and_several_sheets():
    rows = made_rows()
    may, june = typed(rows[:100]), typed(rows[100:])
    write_workbook(
        about=[["Made by the shop"]],
        may=[["Impressions; May"], [], HEADER, *may[:9], [], *may[9:], *typed([totals(may)])],
        june=[row[::-1] for row in [HEADER, *june]],
        hidden=[HEADER, *may],
        blank=[],
    )
    with pytest.warns(esmm.DataWarning) as caught:
        assert read("log.xlsx") == rows
    about, hidden, total = (str(warning.message) for warning in caught)
    assert "sheet 'about' is left out" in about
    assert "sheet 'hidden' is left out" in hidden
    assert "sheet 'may', row 105 is left out as a totals row" in total


def test_a_workbooks_cells():
    write_workbook(
        cells=[
            ["id", "time", "day", "mixed"],
            [123456789012345, datetime(2024, 3, 1), date(2024, 3, 1), 'a "b",\nc'],
            ["18446744073709551615", datetime(2024, 3, 1, 9, 30), None, 7],
            [2.0**63, None, date(2024, 3, 2), "007"],
            [0.1, None, None, True],
        ]
    )
    assert read("log.xlsx") == [
        ["123456789012345", "2024-03-01 00:00:00", "2024-03-01", 'a "b",\nc'],
        ["18446744073709551615", "2024-03-01 09:30:00", "", "7"],
        ["9.223372036854776e+18", "", "2024-03-02", "007"],
        ["0.1", "", "", "True"],
    ]
    assert Log.open("log.xlsx", Settings()).parts[0].place(2) == "log.xlsx, sheet 'cells', row 4"
    Path("log.xlsx").write_bytes(Path("log.xlsx").read_bytes()[:-300])
    with pytest.raises(esmm.DataError, match="damaged"):
        read("log.xlsx")


def test_a_totals_row_of_formulas_that_were_never_calculated():
    formulas = ["Total", *(f"=SUM({column}2:{column}301)" for column in "BCD")]
    write_workbook(log=[HEADER, *typed(made_rows()), formulas])
    with pytest.warns(esmm.DataWarning, match="row 302 is left out as a totals row"):
        assert read("log.xlsx") == made_rows()


def test_a_changed_digit_in_a_workbook_fails_its_checksum():
    write_workbook(log=[HEADER, ["lamp", 1234.5, 0, 0]])
    with zipfile.ZipFile("log.xlsx") as packed, zipfile.ZipFile("plain.xlsx", "w") as uncompressed:
        for name in packed.namelist():
            uncompressed.writestr(name, packed.read(name))
    Path("plain.xlsx").write_bytes(Path("plain.xlsx").read_bytes().replace(b"1234.5", b"9234.5"))
    with pytest.raises(esmm.DataError, match="fails its checksum"):
        read("plain.xlsx")


def test_merged_cells_hold_their_value_in_every_row():
    frame = pd.DataFrame(sorted(made_rows()), columns=HEADER)
    frame.set_index(["query", "price"]).to_excel("log.xlsx", engine="xlsxwriter")
    assert read("log.xlsx") == sorted(made_rows())


def test_a_new_sheet_is_new_and_an_old_one_is_known():
    def prints(known=()):
        list((log := Log.open("log.xlsx", Settings())).batches(HEADER))
        return fingerprints(log, known)

    write_workbook(may=[HEADER, *made_rows(20)])
    [(may, _)] = prints()
    write_workbook(may=[HEADER, *made_rows(20)], june=[HEADER, *made_rows(30, seed=1)])
    assert [rows for _, rows in prints([may])] == [20, 0]


def test_a_missing_extra_is_named(monkeypatch):
    write_workbook(log=[HEADER, *made_rows(5)])
    Path("log/_delta_log").mkdir(parents=True)
    pq.write_table(table(made_rows(5)), "log/a.parquet")
    for data, module, extra in [
        ("log.xlsx", "python_calamine", "excel"),
        ("log", "deltalake", "delta"),
    ]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(esmm.EsmmError, match=rf"\[{extra}\]"):
            read(data)


def test_a_killed_write_is_cleared_by_the_next_and_a_live_one_is_not():
    script = (
        "import os, pathlib, signal; from esmm.runtime.files import atomic_write\n"
        "with atomic_write(pathlib.Path('a')): os.kill(os.getpid(), signal.SIGKILL)"
    )
    with atomic_write(Path("live")) as live:
        assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
        assert len(list(Path().glob(".*.part"))) == 2
        with atomic_write(Path("next")):
            live.write(b"whole")
        assert len(list(Path().glob(".*.part"))) == 1
    assert sorted(path.name for path in Path().iterdir()) == ["live", "next"]
    assert Path("live").read_bytes() == b"whole"

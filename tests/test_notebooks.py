"""Results show as tables in a notebook, and `esmm.inspect` is the command in Python."""

import subprocess
import sys
from xml.etree import ElementTree

import rich.console
from helpers import fit

import esmm
from esmm.runtime import progress


def cells(shown):
    page = ElementTree.fromstring(f"<div>{shown._repr_html_()}</div>")
    return {cell.text for tag in ("th", "td") for cell in page.iter(tag)}


def test_results_are_tables_in_which_a_users_text_stays_text(shop):
    log = shop.rename(columns={"device": "<b>&"})
    model = fit(log[:2000], members=1)
    metrics = model.evaluate(log[2000:], by="<b>&")
    assert {"<b>&", "category, 3 values", "CTCVR"} <= cells(model)
    assert {"<b>&", "phone", "log loss"} <= cells(metrics)
    assert "<b>&" in cells(esmm.inspect(log))
    assert "base" in cells(esmm.compare(log[:2000], log[2000:], "base", 1, epochs=1, members=1))
    assert "ESMM(seed=1)" in esmm.ESMM(seed=1)._repr_html_()


def test_inspect_gives_what_the_command_shows(shop, cli):
    shop.assign(paid=shop.conversion * 9.5).to_csv("log.csv", index=False)
    found = esmm.inspect("log.csv", ignore="age")
    assert f"{found}\n" == cli("inspect", "log.csv", "--ignore", "age").out
    assert (found.funnel.clicks, found.columns["price"]) == (shop.click.sum(), "number")
    assert "--ignore paid" in found.problem


def test_a_progress_bar_redraws_one_line_and_then_clears_it(monkeypatch, capsys):
    monkeypatch.setattr(rich.console, "_is_jupyter", lambda: True)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_REDRAWS", -1)
    with progress.shown(), progress.bar("Encoding", 10_000) as advance:
        advance(5000)
        advance(5000)
    _, half, whole, cleared, _ = capsys.readouterr().err.split("\r")
    assert half.startswith(f"Encoding {'█' * 10}{'░' * 10} 5,000 rows")
    assert cleared == " " * len(whole)


def test_duckdb_works_in_a_kernel_that_has_no_widgets():
    """DuckDB takes a process for Jupyter's by what `IPython` says, and then wants ipywidgets."""
    script = """
import sys, types
sys.modules["IPython"] = ipython = types.ModuleType("IPython")
ipython.get_ipython = lambda: types.SimpleNamespace(config={"IPKernelApp": {}})
sys.modules["ipywidgets"] = None
from esmm.data.database import Scratch, database
with Scratch(None) as scratch, database(scratch) as db:
    print(db.sql("SELECT current_setting('enable_progress_bar')").fetchall()[0])
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "(False,)\n", run.stderr

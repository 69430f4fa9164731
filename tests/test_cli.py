"""The commands, as a user runs them."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import SCORES, command, in_new_process, scores

import esmm


@pytest.fixture
def files(shop, trained):
    shop.to_csv("log.csv", index=False)
    trained.save("m.esmm")
    Path("scratch").mkdir()


def everything_here():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_ignore_adds_to_the_files_list(cli, shop):
    shop.to_csv("log.csv", index=False)
    Path("c.toml").write_text('ignore = "age"')
    shown = cli("inspect", "log.csv", "--config", "c.toml", "--ignore", "brand").out
    assert shown.count("named by --ignore") == 2


def test_from_a_simulated_log_to_scores_and_metrics(cli):
    assert cli("simulate", "--rows", 4000, "--out", "log.csv", "--truth", "t.parquet").status == 0
    assert pq.read_table("t.parquet").shape == (4000, 3)
    assert "4,000 impressions" in cli("inspect", "log.csv").out

    training = cli("train", "log.csv", "--out", "m.esmm", "--epochs", 2)
    assert "On the validation rows" in training.out
    assert "user_id" in training.err
    assert "\x1b" not in training.err + training.out

    assert cli("predict", "m.esmm", "log.csv", "--out", "s.csv", "--keep", "item_id").status == 0
    predicted, log = pd.read_csv("s.csv"), pd.read_csv("log.csv")
    assert list(predicted) == ["item_id", *SCORES]
    assert predicted.item_id.equals(log.item_id)
    np.testing.assert_allclose(predicted[SCORES], scores(esmm.load("m.esmm"), log), atol=1e-6)

    metrics = json.loads(cli("evaluate", "m.esmm", "log.csv", "--json").out)
    assert list(metrics) == ["ctr", "cvr", "ctcvr"]
    assert [task["rows"] for task in metrics.values()] == [4000, log.click.sum(), 4000]
    assert metrics["ctr"]["calibration"] == pytest.approx(predicted.pctr.sum() / log.click.sum())


def test_demo(cli):
    assert "unclicked rows" in cli("demo", "--rows", 5000).out
    assert list(everything_here()) == [Path("esmm-demo.html")]


def test_flags_win_over_the_config(cli, files):
    Path("c.toml").write_text(
        'epochs = 1\nbatch-size = 99\nhidden = [5]\nignore = ["age"]\nseed = 3'
    )
    cli("train", "log.csv", "--out", "n.esmm", "--config", "c.toml", "--hidden", "7,3", "--seed=0")
    settings = esmm.load("n.esmm").settings_
    assert (settings.batch_size, settings.hidden, settings.ignore, settings.seed) == (
        99,
        (7, 3),
        ("age",),
        0,
    )
    assert cli("evaluate", "n.esmm", "log.csv", "--config", "c.toml").status == 0


def test_kept_columns_stay_as_they_were(cli, files, shop):
    odd = ["007", "NULL", "", " 1.50", '=A1,"x"', "9007199254740993", "two\nlines"]
    shop[:7].assign(note=odd).to_csv("new.csv", index=False)
    for out in ("s.csv", "s.parquet"):
        cli("predict", "m.esmm", "new.csv", "--out", out, "--keep", "note")
    assert pd.read_csv("s.csv", dtype=str, keep_default_na=False).note.tolist() == odd
    assert pq.read_table("s.parquet")["note"].to_pylist() == odd

    pq.write_table(pa.table(shop[:2].assign(note=[1, 2])), "more.parquet")
    cli("predict", "m.esmm", "more.parquet", "new.csv", "--out", "s.parquet", "--keep", "note")
    assert pq.read_table("s.parquet")["note"].to_pylist() == ["1", "2", *odd]


def test_conversions_without_a_click_are_counted(cli, shop):
    log = shop.copy()
    log.loc[log.index[log.click == 0][:17], "conversion"] = 1
    log.to_csv("log.csv", index=False)
    training = cli("train", "log.csv", "--out", "m.esmm", "--epochs", 1)
    evaluating = cli("evaluate", "m.esmm", "log.csv", "--json")
    assert "17 conversions have no click" in training.err
    assert "17 conversions have no click" in evaluating.err
    assert json.loads(evaluating.out)["ctcvr"]["positives"] == shop.conversion.sum()


TRAIN = "train --out new.esmm --scratch scratch"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"{TRAIN} absent.csv", "no file at absent.csv"),
        (f"{TRAIN} empty.csv", "empty.csv is empty"),
        (f"{TRAIN} empty.parquet", "empty.parquet is damaged"),
        (f"{TRAIN} header.csv", "a header and no rows"),
        (f"{TRAIN} scratch", "holds no CSV"),
        (f"{TRAIN} log.csv --click clik", "no column 'clik'. Name the click label with --click"),
        (f"{TRAIN} log.csv --ignore prize", "Did you mean 'price'?"),
        (f"{TRAIN} log.csv --feature click", "'click' is the click label"),
        (f"{TRAIN} log.csv --conversion click", "a column each"),
        (f"{TRAIN} log.csv --weight brand", "line 2, column 'brand'"),
        (f"{TRAIN} two.csv", "two.csv, line 12, column 'click': '2' is not a label"),
        (f"{TRAIN} gap.csv", "line 12, column 'click': an empty cell is not a label"),
        (f"{TRAIN} unclicked.csv", "has no clicks"),
        (f"{TRAIN} unconverted.csv", "has no conversions"),
        (f"{TRAIN} log.csv --epoch 3", "--epoch"),
        (f"{TRAIN} log.csv --epochs 0", "'epochs' can't be '0'"),
        (f"{TRAIN} log.csv --device cuda:99", "no device"),
        (f"{TRAIN} log.csv --config unknown.toml", "Unknown setting 'epoks'"),
        (f"{TRAIN} log.csv --config log.csv", "not valid TOML"),
        (f"{TRAIN} log.csv --config absent.toml", "absent.toml"),
        ("train log.csv --out log.csv", "is an input"),
        ("train lo*.csv --out link.csv", "is an input"),
        ("train log.csv --valid two.csv --out two.csv", "is an input"),
        ("train log.csv --config fine.toml --out fine.toml", "is an input"),
        ("train log.csv --out absent/m.esmm", "no folder absent"),
        ("predict m.esmm log.csv --out log.csv", "is an input"),
        ("predict m.esmm log.csv --out m.esmm", "is an input"),
        ("predict m.esmm log.csv --out s.xlsx", "End it in .csv"),
        ("predict m.esmm narrow.csv --out s.csv", "no column 'price'. The model needs it"),
        ("predict m.esmm log.csv word.csv --out scores.csv", "word.csv, line 12, column 'price'"),
        ("predict log.csv log.csv --out s.csv", "not an esmm model"),
        ("evaluate absent.esmm log.csv", "no model file"),
        ("evaluate m.esmm header.csv", "a header and no rows"),
        ("simulate --rows 0 --out s.csv", "at least 1"),
    ],
)
def test_bad_input_is_one_message_and_changes_nothing(cli, files, shop, arguments, message):
    log = shop[:200].astype(object)
    for name, column, value in [
        ("two", "click", 2),
        ("gap", "click", ""),
        ("word", "price", "tbd"),
    ]:
        log.assign(**{column: log[column].mask(log.index == 10, value)}).to_csv(
            f"{name}.csv", index=False
        )
    log[:0].to_csv("header.csv", index=False)
    log.assign(click=0, conversion=0).to_csv("unclicked.csv", index=False)
    log.assign(conversion=0).to_csv("unconverted.csv", index=False)
    log.drop(columns="price").to_csv("narrow.csv", index=False)
    Path("scores.csv").write_text("pctr,pcvr,pctcvr\n0.5,0.5,0.25\n")
    Path("empty.csv").touch()
    Path("empty.parquet").touch()
    Path("unknown.toml").write_text("epoks = 3")
    Path("fine.toml").write_text("epochs = 3")
    Path("link.csv").symlink_to("log.csv")

    before = everything_here()
    result = cli(*arguments.split())
    assert result.status != 0
    assert message in result.err
    assert (result.out, len(result.err.splitlines())) == ("", 1)
    assert everything_here() == before


@pytest.mark.parametrize(
    ("arguments", "place"),
    [
        (f"{TRAIN} log.csv", "scratch"),
        ("predict m.esmm log.csv --out s.csv", "s.csv"),
        ("predict m.esmm log.csv --out s.parquet", "s.parquet"),
    ],
)
def test_a_full_disk(files, arguments, place):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    before = everything_here()
    result = in_new_process(*arguments.split(), preexec_fn=limit_file_size)
    assert result.returncode == 1
    *notices, message = result.stderr.splitlines()
    assert all("without recency features" in notice for notice in notices)
    assert f"{place}. Free some space" in message
    assert everything_here() == before


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing(files, stop):
    before = everything_here()
    arguments = command(*TRAIN.split(), "log.csv", "--batch-size", 1)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "the click label" in line)
        process.send_signal(stop)
        rest = process.stderr.read()
    assert process.returncode == 130
    assert rest.endswith("esmm: Interrupted.\n")
    assert "Traceback" not in rest
    assert everything_here() == before


def test_a_terminal_shows_rate_and_time_left():
    terminal = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm", "TTY_INTERACTIVE": "1"}
    shown = in_new_process("simulate", "--rows", 1_500_000, "--out", "l.csv", env=terminal).stderr
    assert "rows/s" in shown
    assert " left" in shown


def test_help_imports_nothing_heavy():
    arguments = [sys.executable, "-X", "importtime", "-m", "esmm", "train", "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "cyclopts" in imported
    assert not imported & {"torch", "numba", "pyarrow"}
    assert all(group in result.stdout for group in ("Labels", "Columns", "Model", "Training"))

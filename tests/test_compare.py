"""`compare` runs the paper's experiment: several methods on the same split."""

import json
import warnings
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import fit

import esmm

SMALL = {"epochs": 2, "hidden": 8, "quiet": True}


def test_the_command_gives_means_runs_and_a_plot(cli, shop):
    shop[:2000].to_csv("train.csv", index=False)
    shop[2000:].to_parquet("test.parquet")
    Path("esmm-compare.svg").write_text("mine")
    arguments = [
        "compare",
        "train.csv",
        "--test",
        "test.parquet",
        "--preset",
        "paper",
        "--epochs",
        1,
    ]
    arguments += ["--method", "esmm", "--method", "unbias", "--repeats", 2]
    comparison = json.loads(cli(*arguments, "--fraction", 0.3, "--fraction", 1, "--json").out)
    assert list(comparison) == ["esmm", "unbias"]
    for result in (comparison["esmm"], comparison["unbias"]["fractions"]["0.3"]):
        aucs = [run["cvr"]["auc"] for run in result["runs"]]
        assert result["cvr"]["auc"] == pytest.approx(np.mean(aucs))
        assert result["cvr"]["spread"]["auc"] == pytest.approx(np.std(aucs, ddof=1))
        assert len({run["cvr"]["logloss"] for run in result["runs"]}) == 2
        assert result["cvr"]["rows"] == shop.click[2000:].sum()
    assert (
        comparison["esmm"]["ctr"]
        == comparison["unbias"]["ctr"]
        != comparison["esmm"]["fractions"]["0.3"]["ctr"]
    )
    assert Path("esmm-compare.svg").read_text() == "mine"
    assert {"esmm", "unbias", "30%", "100%"} <= set(
        ElementTree.parse("esmm-compare-2.svg").getroot().itertext()
    )
    assert f"{comparison['esmm']['cvr']['auc']:.4f} ± " in cli(*arguments).out


def test_a_run_is_what_train_and_evaluate_give(shop):
    train, test = shop[:2000], shop[2000:]
    methods = ["escm2-ips", "esmm-plus", esmm.esmm_loss]
    comparison = esmm.compare(train, test, methods, repeats=1, method="mmoe", strength=0.5, **SMALL)
    for name, settings in {
        "escm2-ips": {"method": "escm2-ips", "strength": 0.5},
        "esmm-plus": {},
        "esmm_loss": {"objective": esmm.esmm_loss, "method": "mmoe"},
    }.items():
        assert comparison[name]["runs"] == [
            fit(train, **SMALL, **settings).evaluate(test).to_dict()
        ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"methods": ["esmm", "nope"]}, "'division'"),
        ({"methods": "esm2"}, "needs --action"),
        ({"repeats": 0}, "--repeats"),
        ({"fractions": [1.5]}, "--fraction"),
        ({"fractions": [1e-6, 1]}, "leaves too little"),
    ],
)
def test_bad_requests(shop, arguments, message):
    with pytest.raises(esmm.EsmmError, match=message):
        esmm.compare(shop[:2000], shop[2000:], **arguments, **SMALL)


def cvr_aucs(train, test, *methods, **settings):
    settings |= {"preset": "paper", "hidden": [64, 32], "dim": 8, "quiet": True}
    comparison = esmm.compare(train, test, methods, 1, **settings)
    return [comparison[name]["cvr"]["auc"] for name in methods]


@pytest.mark.slow
def test_with_sparse_conversions_esmm_beats_base():
    train, test = (esmm.simulate(400_000, seed, cvr=0.02)[0] for seed in (0, 1))
    base, paper = cvr_aucs(train, test, "base", "esmm")
    assert paper > base + 0.005


def test_informative_carts_help_esm2():
    def with_carts(rows, seed):
        log, truth = (table.to_pandas() for table in esmm.simulate(rows, seed, ctr=0.2, cvr=0.01))
        tempted = np.random.default_rng(seed).random(rows) < 25 * truth.pcvr
        return log.assign(cart=log.conversion | (log.click & tempted))

    paper, esm2 = cvr_aucs(
        with_carts(60_000, 0), with_carts(200_000, 1), "esmm", "esm2", action="cart"
    )
    assert esm2 > paper + 0.005


def test_the_test_rows_take_the_conversion_times_that_training_found():
    log = esmm.simulate(4000, days=30, delay=2, ctr=0.3, cvr=0.3)[0].to_pandas()
    log["impression"] = log.index
    orders = log.loc[log.conversion == 1, ["impression", "converted_at"]]
    log = log.drop(columns=["conversion", "converted_at"])
    settings = {"conversions": (orders, "impression"), "members": 1, **SMALL}
    with warnings.catch_warnings(action="ignore"):  # they are about the other half's orders
        result = esmm.compare(log[::2], log[1::2], "esmm-plus", 1, **settings)["esmm-plus"]
        assert result["runs"] == [fit(log[::2], **settings).evaluate(log[1::2]).to_dict()]
    assert result["ctcvr"]["rows"] < result["ctr"]["rows"]

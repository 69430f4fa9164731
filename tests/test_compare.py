"""The paper's experiment."""

import json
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
    found = json.loads(cli(*arguments, "--fraction", 0.3, "--fraction", 1, "--json").out)
    assert list(found) == ["esmm", "unbias"]
    for own in (found["esmm"], found["unbias"]["fractions"]["0.3"]):
        aucs = [run["cvr"]["auc"] for run in own["runs"]]
        assert own["cvr"]["auc"] == pytest.approx(np.mean(aucs))
        assert own["cvr"]["spread"]["auc"] == pytest.approx(np.std(aucs, ddof=1)) != 0
        assert own["cvr"]["rows"] == shop.click[2000:].sum()
    assert (
        found["esmm"]["ctr"] == found["unbias"]["ctr"] != found["esmm"]["fractions"]["0.3"]["ctr"]
    )
    assert Path("esmm-compare.svg").read_text() == "mine"
    assert {"esmm", "unbias", "30%", "100%"} <= set(
        ElementTree.parse("esmm-compare-2.svg").getroot().itertext()
    )
    assert f"{found['esmm']['cvr']['auc']:.4f} ± " in cli(*arguments).out


def test_a_run_is_what_train_and_evaluate_give(shop):
    train, test = shop[:2000], shop[2000:]
    found = esmm.compare(train, test, ["mmoe", "esmm-plus", esmm.esmm_loss], repeats=1, **SMALL)
    for name, settings in {
        "mmoe": {"method": "mmoe"},
        "esmm-plus": {},
        "esmm_loss": {"objective": esmm.esmm_loss},
    }.items():
        assert found[name]["runs"] == [fit(train, **SMALL, **settings).evaluate(test).to_dict()]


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
        esmm.compare(shop, shop, **arguments, **SMALL)


def test_with_sparse_conversions_esmm_beats_base_and_carts_help_esm2():
    shop = {"cvr": 0.02, "carts": True}
    train, test = (
        esmm.simulate(rows, seed, **shop)[0] for seed, rows in enumerate([400_000, 400_000])
    )
    found = esmm.compare(
        train,
        test,
        ["base", "esmm", "esm2"],
        1,
        preset="paper",
        hidden=[64, 32],
        dim=8,
        action="cart",
        quiet=True,
    )
    base, paper, with_carts = (found[name]["cvr"]["auc"] for name in ["base", "esmm", "esm2"])
    assert base + 0.005 < paper < with_carts - 0.005

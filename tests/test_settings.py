"""No setting is accepted and then ignored, and no output replaces a file of another kind."""

import json
from pathlib import Path

import pytest
from helpers import fit

import esmm

QUICK = {"members": 1, "epochs": 1}
EVENTS = "events.csv:user_id"


@pytest.fixture(scope="module")
def carts():
    return esmm.simulate(1500, users=50, items=20, ctr=0.3, cvr=0.3, carts=True)[0].to_pandas()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"action": "cart"}, "--action is for the method esm2"),
        ({"dim": [8, 16]}, "one width"),
        ({"dim": ["brand=4", "brand=8"]}, "one width"),
        ({"dim": {"price": 4}}, "'price', which gets no embedding"),
        ({"crosses": 2, "statistics": False}, "--statistics false turns off"),
        ({"crosses": 2, "preset": "paper"}, "--preset paper turns off"),
        ({"dropout": 0.1, "hidden": []}, "no hidden layer"),
        ({"objective": esmm.esmm_loss, "loss_weights": [1, 2]}, "the objective replaces"),
        ({"click": "tap", "clicks": EVENTS}, "Give one of them"),
        ({"conversion": "order", "conversions": EVENTS}, "Give one of them"),
        ({"feature": ["age", "brand"], "ignore": "Age"}, "Both --feature and --ignore"),
        ({"trust": "age", "ignore": "age"}, "Both --trust and --ignore"),
        ({"feature": "brand", "categorical": "age"}, "which --feature leaves out"),
        ({"position": "position", "categorical": "position"}, "which is the --position"),
        ({"group": "item_id", "numeric": "item_id"}, "read as ids"),
        ({"window": "3d"}, "--window needs the time"),
    ],
)
def test_training_and_compare_refuse_what_they_would_ignore(shop, settings, message):
    Path("events.csv").write_text("user_id\nu1\n")
    log = shop.drop(columns="time")
    with pytest.raises(esmm.SettingsError, match=message):
        fit(log, **settings)
    methods = settings.get("objective", "esmm")
    with pytest.raises(esmm.SettingsError, match=message):
        esmm.compare(log[:2000], log[2000:], methods, quiet=True, **settings)


def test_what_other_calls_would_ignore(shop, trained):
    for settings, message in [
        ({"forget_after": 3}, "forget_after"),
        ({"method": "mmoe"}, "Nothing would use method='mmoe'"),
    ]:
        with pytest.raises(esmm.SettingsError, match=message):
            esmm.compare(shop, shop, "esmm", **settings)
    for settings, message in [({"group": "user_id"}, "--group"), ({"action": "age"}, "--action")]:
        with pytest.raises(esmm.SettingsError, match=message):
            fit(shop, init=trained, **settings)
    with pytest.raises(esmm.SettingsError, match="Give one of them"):
        trained.evaluate(shop, click="tap", clicks=(shop, "user_id"))
    with pytest.raises(esmm.SettingsError, match="--window needs each conversion's time"):
        trained.evaluate(shop, window="1d")


def test_an_action_adds_esm2_to_the_default_comparison(carts, monkeypatch):
    monkeypatch.setattr("esmm.comparison.PAPER_METHODS", ("esmm",))
    settings = {"preset": "paper", "hidden": 4, "quiet": True, **QUICK}
    result = esmm.compare(carts[:1000], carts[1000:], repeats=1, action="cart", **settings)
    assert list(result.to_dict()) == ["esmm", "esm2"]


def test_a_stored_model_may_hold_settings_that_had_no_effect(carts, monkeypatch):
    with monkeypatch.context() as unchecked:
        unchecked.setattr("esmm.estimator.check_all_used", lambda *_: None)
        fit(carts[:1000], action="cart", crosses=2, statistics=False, **QUICK).save("m.esmm")
    assert esmm.load("m.esmm").evaluate(carts[1000:]).ctr.rows == 500
    assert fit(carts[1000:], init="m.esmm").summary_.funnel.rows == 500
    assert esmm.load("m.esmm").fit(carts, quiet=True).summary_.funnel.rows == 1500


def test_flags_win_over_settings_of_the_config_that_they_leave_unused(cli, carts):
    carts[:1000].rename(columns={"click": "tap"}).to_csv("log.csv", index=False)
    carts[1000:].rename(columns={"click": "tap"}).to_csv("new.csv", index=False)
    config = {"method": "esm2", "action": "cart", "crosses": 2, "clicks": EVENTS, **QUICK}
    Path("c.toml").write_text("\n".join(f"{k} = {json.dumps(v)}" for k, v in config.items()))
    shared = "--config", "c.toml", "--click", "tap"
    flags = "--method", "esmm", "--statistics", "false"
    assert cli("train", "log.csv", "--out", "m.esmm", *shared, *flags).status == 0
    assert "cart" not in esmm.load("m.esmm").columns_
    assert cli("evaluate", "m.esmm", "new.csv", *shared).status == 0
    assert "actions" in cli("inspect", "log.csv", *shared).out
    compared = cli("compare", "log.csv", "--test", "new.csv", "--repeats", 1, *shared, *flags)
    assert compared.status == 0, compared.err


@pytest.mark.parametrize(
    "arguments",
    [
        "train --out day1.csv day2.csv",
        "train day2.csv --out page.html",
        "predict m.esmm --out day1.csv day2.csv",
        "predict m.esmm day2.csv --out day1.parquet",
        "export m.esmm --out day1.csv",
        "export m.esmm --out model.svg",
        "evaluate m.esmm --report day1.csv day2.csv",
        "evaluate m.esmm day2.csv --report model.svg",
        "compare day2.csv --test day1.csv --plot model.svg",
        "demo --report day1.csv",
    ],
)
def test_an_output_replaces_no_file_of_another_kind(cli, shop, trained, arguments):
    shop[:100].to_csv("day1.csv", index=False)
    shop[:100].to_parquet("day1.parquet")
    shop[100:].to_csv("day2.csv", index=False)
    Path("page.html").write_text("<!doctype html>")
    trained.save("m.esmm")
    trained.save("model.svg")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = cli(*arguments.split())
    assert (result.status, len(result.err.splitlines())) == (1, 1)
    assert "that file exists and is not" in result.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_an_output_replaces_a_file_of_its_own_kind(shop, trained):
    trained.save("model")
    whole = Path("model").read_bytes()
    newer = whole.replace(b'{\\"format\\": ', b'{\\"format\\":9', 1)
    assert newer != whole
    for name, content in [("a", whole[:200]), ("b", newer), ("c", b""), ("d.esmm", bytes(99))]:
        Path(name).write_bytes(content)
        trained.save(name)
        assert Path(name).read_bytes() == whole
    shop.to_csv("log.csv", index=False)
    with pytest.raises(esmm.SettingsError, match="is not a model"):
        trained.save("log.csv")
    for rows in (5, 7):
        assert trained.predict_to(shop[:rows], "s.csv", keep=trained.columns_) == rows


def test_scores_replace_no_log_that_holds_productions_scores(shop, trained):
    shop.assign(pctr=0.1, pcvr=0.1, pctcvr=0.01).to_csv("day1.csv", index=False)
    with pytest.raises(esmm.SettingsError, match="not a table of scores"):
        trained.predict_to(shop, "day1.csv")
    for _ in range(2):  # An earlier output is replaced, whatever it has kept.
        assert trained.predict_to(shop, "kept.csv", keep=list(shop)) == len(shop)

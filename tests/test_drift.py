"""Drift from the training data is reported in scoring and updates. Other warnings fail a test."""

import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import fit

import esmm

START = pd.Timestamp("2025-03-03")
USER_COLUMNS = ["user_id", "age", "country", "device", "tenure", "signed_up", "income"]


def shop_log(rows, first_day=0, days=14, seed=0):
    """Users grow older, new ones get the next ids, and articles last a few days."""
    rng, fixed = np.random.default_rng(seed), np.random.default_rng(99)
    day = np.sort(rng.uniform(first_day, first_day + days, rows))
    user = (rng.random(rows) * 400 + 10 * day).astype(int)
    item = rng.integers(300, size=rows)
    signed_up = -fixed.integers(60, size=10_000)[user]
    log = pd.DataFrame({
        "time": START + pd.to_timedelta(day, "D").round("s"),
        "user_id": user,
        "age": fixed.integers(18, 70, 10_000)[user],
        "income": fixed.lognormal(10, 0.5, 10_000)[user].round(2),
        "country": fixed.choice(["DE", "FR", "US", "JP"], 10_000)[user],
        "device": fixed.choice(["phone", "desktop"], 10_000)[user],
        "signed_up": START + pd.to_timedelta(signed_up, "D"),
        "tenure": day.astype(int) - signed_up,
        "days_live": day.astype(int),
        "hour": (day % 1 * 24).astype(int),
        "temperature": fixed.normal(10, 4, 1000)[day.astype(int)].round(1),
        "article": [f"a{n}" for n in (10 * day + rng.integers(30, size=rows)).astype(int)],
        "item_id": [f"i{n}" for n in item],
        "category": [f"c{n}" for n in item % 6],
        "price": (fixed.lognormal(2, 0.4, 300) * 1.6 ** (np.arange(300) % 6))[item].round(2),
        "rating": fixed.uniform(1, 5, 300)[item].round(2),
        "discount": np.where(rng.random(rows) < 0.7, 0, rng.uniform(1, 20, rows).round(2)),
    })  # fmt: skip
    log["click"] = (rng.random(rows) < 0.3).astype(int)
    log["conversion"] = log.click * (rng.random(rows) < 0.3)
    return log


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    path = tmp_path_factory.mktemp("drift") / "m.esmm"
    fit(shop_log(8000), members=1, epochs=1, time="time").save(path)
    return path


@pytest.fixture
def model(stored):
    return esmm.load(stored)


@pytest.fixture(scope="module")
def later():
    return shop_log(2000, first_day=14, days=2, seed=1)


def named(job):
    """Run a job, and return the message of each column that it warns about."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        job()
    messages = [str(warning.message) for warning in caught]
    by_column = {message.split("'")[1]: message for message in messages}
    assert len(by_column) == len(messages), messages
    return by_column


BROKEN = {
    "cents": (lambda log: {"price": log.price * 100}, "outside training's usual range"),
    "hundreds": (lambda log: {"price": log.price / 100}, "outside training's usual range"),
    "some cents": (
        lambda log: {"price": log.price * np.resize([100, 1, 1, 1, 1], len(log))},
        "2.%",
    ),
    "zeros": (lambda _: {"price": 0.0}, "it is 0 in 100%"),
    "stuck number": (lambda _: {"price": 19.9}, r"it is 19\.9 in 100%"),
    "stuck category": (lambda _: {"country": "DE"}, "it is 'DE' in 100%"),
    "two stuck": (lambda _: {"age": 30, "device": "phone"}, "it is"),
    "mostly zero, in cents": (lambda log: {"discount": log.discount * 100}, "outside"),
    "mostly zero, as a share": (lambda log: {"discount": log.discount / 100}, "non-zero values"),
    "an age in seconds": (lambda log: {"tenure": log.tenure * 86_400}, "outside"),
    "dates of 1970": (lambda _: {"signed_up": pd.Timestamp("1975-01-01")}, "outside"),
    "shrunk to the middle": (lambda log: {"rating": 3 + (log.rating - 3) / 100}, "are below"),
    "missing": (lambda _: {"rating": np.nan}, "missing in 100%"),
    "swapped numbers": (lambda log: {"price": log.rating, "rating": log.price}, "has changed"),
    "swapped categories": (
        lambda log: {"country": log.device, "device": log.country},
        "unseen|holds",
    ),
}


@pytest.mark.parametrize("case", BROKEN)
def test_a_broken_column_is_named_and_stops_an_update(model, later, case):
    change, message = BROKEN[case]
    broken = later.assign(**change(later))
    warned = named(lambda: model.predict(broken, quiet=True))
    assert warned.keys() == change(later).keys()
    assert all(re.search(message, text) for text in warned.values()), warned
    with pytest.raises(esmm.DataError, match=message) as stop:
        fit(broken, init=model)
    assert set(re.findall(r"--trust (\w+)", str(stop.value))) == warned.keys()


def test_an_update_looks_at_its_new_rows_and_goes_on_with_trust(model, later):
    log = pd.concat([shop_log(8000), later[:500].assign(price=later.price * 100)])
    with pytest.raises(esmm.DataError, match="--trust price"):
        fit(log, init=model)
    with pytest.warns(esmm.DataWarning, match="'price' has changed"):
        assert fit(log, init=model, trust="price").summary_.funnel.rows == 500


def test_the_commands_warn_under_quiet(cli, stored, later):
    later.assign(price=later.price * 100).to_csv("cents.csv", index=False)
    for arguments in (["predict", "--out", "s.csv"], ["evaluate"]):
        result = cli(arguments[0], stored, "cents.csv", *arguments[1:], "--quiet")
        assert (result.status, result.err.count("Warning: Column 'price' has changed")) == (0, 1)


@pytest.mark.parametrize(("first_day", "days"), [(14, 1), (20.5, 1 / 24), (100, 7)])
def test_the_passing_of_time_is_no_drift(model, first_day, days):
    log = shop_log(1500, first_day, days, seed=2)
    model.predict(log)
    for start in range(0, len(log), 50):
        model.predict(log[start : start + 50])
    fit(log, init=model)


def test_a_counter_may_grow_without_end_over_updates(model):
    for day in (100, 900):
        model = fit(
            shop_log(300, 0, 1, seed=day).assign(
                days_live=day, time=START + pd.Timedelta(days=day)
            ),
            init=model,
        )
    assert model.summary_.funnel.rows == 300


@pytest.mark.parametrize("rows", [200, 1500])
def test_one_users_candidates_are_no_drift(model, later, rows):
    for seed, user_id in enumerate([*later.user_id[:3], 10**6]):
        items = later[later.category == f"c{seed}"].sample(rows, replace=True, random_state=seed)
        user = {name: later[name][seed] for name in ["time", *USER_COLUMNS]} | {"user_id": user_id}
        model.predict(items.assign(**user))


def test_the_same_call_again_and_again_is_no_drift(model, later):
    for rows in (later[:1].to_dict("records"), later[:8].to_dict("records")):
        for _ in range(130):
            model.predict(rows)


@pytest.mark.parametrize(
    ("case", "size", "calls"),
    [
        ("cents", 1, 12),
        ("cents", 10, 1),
        ("zeros", 5, 1),
        ("missing", 1, 200),
        ("stuck category", 20, 70),
    ],
)
def test_small_calls_add_up_to_one_warning(model, later, case, size, calls):
    change = BROKEN[case][0](later)
    rows = later.assign(**change).to_dict("records")
    warned = named(lambda: [model.predict(rows[call * size :][:size]) for call in range(calls)])
    assert warned.keys() == change.keys()


def test_a_broken_call_shows_at_once_after_many_good_ones(model, later):
    for start in range(0, len(later), 20):
        model.predict(later[start : start + 20])
    assert list(named(lambda: model.predict(later[:20].assign(price=0.0)))) == ["price"]


@pytest.mark.parametrize("number", [1, 2, 3])
def test_stored_models_check_their_numbers(number):
    stored = Path(__file__).parent / "stored" / f"format-{number}"
    model, rows = esmm.load(stored.with_suffix(".esmm")), pd.read_csv(stored.with_suffix(".csv"))
    model.predict(rows)
    assert list(named(lambda: model.predict(rows.assign(price=rows.price * 100)))) == ["price"]


def test_first_slot_rates_are_announced_once(shop, capsys):
    fit(shop, position="position", members=1, epochs=1).save("m.esmm")
    for rows in (5, len(shop)):
        model = esmm.load("m.esmm")
        model.predict(shop[:rows], quiet=False)
        assert "first-slot" not in capsys.readouterr().err
        for _ in range(2):
            model.predict(shop[:rows].drop(columns="position"), quiet=False)
        assert capsys.readouterr().err.count("these are first-slot rates") == 1

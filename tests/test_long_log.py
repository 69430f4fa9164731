"""One long log of events gives the model that its table of impressions would."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit, in_new_process, scores, serving

import esmm

LONG = {"events": "event:user_id,item_id", "impression": "view", "conversion": "purchase"}
QUICK = {"members": 1, "epochs": 1, "trees": False}
GOALS = {"pctcvr": "conversion", "pctcvr_save": "save"}
LABELS = ["click", "conversion", "save", "revenue", "converted_at"]


def as_events(log, save_delay=0):
    """Other events carry only the key, the time and an amount."""
    key, pieces = (
        ["user_id", "item_id"],
        [log.drop(columns=[*LABELS, "review", "hide"]).assign(event="view")],
    )
    waits = np.random.default_rng(0).exponential(save_delay * 86_400, len(log)).round()
    times = {"click": log.time, "save": log.time + pd.to_timedelta(waits, "s")}
    for name, label in ("click", "click"), ("save", "save"), ("purchase", "conversion"):
        events = log[key].assign(event=name, time=times.get(name, log.converted_at))
        pieces.append(events.assign(revenue=log.revenue * (name == "purchase"))[log[label] == 1])
    events = pd.concat(pieces).sort_values("time", kind="stable", ignore_index=True)
    return events[events.time <= log.time.max()]


@pytest.fixture(scope="module")
def flat():
    options = {"users": 2000, "items": 300, "ctr": 0.3, "cvr": 0.3, "goals": True, "values": True}
    log, truth = (table.to_pandas() for table in esmm.simulate(40_000, delay=1, **options))
    log = log.drop_duplicates(["user_id", "item_id"])
    return log, truth.loc[log.index]


@pytest.fixture(scope="module")
def model(flat):
    events = as_events(flat[0], save_delay=2)
    early = events[events.time < "2025-03-13"]
    return fit(early, goal="save", value="revenue", window="14d", **LONG, **QUICK)


def test_it_trains_as_the_table_of_its_impressions_does(flat, cli):
    log = flat[0][:3000].assign(converted_at=lambda log: log.time)
    events = pd.concat([as_events(log), pd.DataFrame({"event": ["login"] * 2})])
    events.assign(event=events.event.str.upper()).to_csv("events.csv", index=False)
    flags = [part for name, value in (LONG | QUICK).items() for part in (f"--{name}", value)]
    run = cli(
        "train", "events.csv", *flags, "--goal", "save", "--value", "revenue", "--out", "m.esmm"
    )
    lines = [line.split() for line in run.err.splitlines()]
    assert ["VIEW", "impression", "3,000"] in lines
    assert ["LOGIN", "not", "used", "2"] in lines
    table = log.drop(columns=["converted_at", "review", "hide"])
    wanted, rows = fit(table, goal="save", value="revenue", **QUICK), flat[0][3000:3200]
    np.testing.assert_allclose(esmm.load("m.esmm").predict(rows), wanted.predict(rows), rtol=1e-4)


def test_each_goal_has_its_own_delays(model, flat):
    log, truth = flat
    later = log.time >= "2025-03-13"
    events = as_events(log, save_delay=2)
    updated = fit(events[events.time < "2025-03-15"], init=model)
    # The rates are compared with those that the training rows would have reached in the end.
    luck = {n: log[label][~later].mean() / truth[n][~later].mean() for n, label in GOALS.items()}
    for each, settings in (model, {}), (model, {"history": events}), (updated, {}):
        predicted = each.predict(log[later], **settings)
        for name in GOALS:
            ratio = predicted[name].mean() / truth[name][later].mean()
            assert ratio == pytest.approx(luck[name], abs=0.06)


def test_later_rows_may_be_events_or_impressions_with_their_labels(model, flat):
    later = flat[0][flat[0].time >= "2025-03-13"]
    of_events, of_table = model.evaluate(as_events(later)), model.evaluate(later)
    assert of_events.ctr.auc == of_table.ctr.auc
    assert of_table.value.observed == pytest.approx(later.revenue.sum())
    model.save("m.esmm")
    records = later[:5].drop(columns="converted_at").astype({"time": str}).to_dict("records")
    with serving("m.esmm") as client:
        assert client.post("/events", json={"rows": records}).json()["new"] == 5
        refusal = client.post("/events", json={"rows": [{"event": "click", "user_id": "u1"}]})
    assert (refusal.status_code, "own row again" in refusal.text) == (422, True)


def test_a_purchase_goes_to_the_clicked_view_and_orphans_are_counted(cli):
    kinds = ["view", "click", "view", "purchase", "view", "view ", "purchase", "click"]
    events = pd.DataFrame({"event": kinds, "user_id": "u", "item_id": list("aaaabccd")})
    events.assign(time=pd.date_range("2025-03-03", periods=8, freq="min")).to_csv(
        "e.csv", index=False
    )
    run = cli(
        "inspect", "e.csv", *(part for name, value in LONG.items() for part in (f"--{name}", value))
    )
    assert "4 impressions, 1 clicks (25.00%), 1 conversions" in run.out
    assert "(click): 2 events mark 1 impressions; 0 are repeats and 1 have no impression" in run.err
    assert "1 have no impression with a click" in run.err


def test_faults_name_their_cause_and_their_line(flat):
    events = as_events(flat[0][:500].assign(converted_at=lambda log: log.time)).astype(
        {"price": object}
    )
    with pytest.raises(esmm.DataError, match=r"--conversion names 'purchas'.*'purchase'"):
        fit(events, **LONG | {"conversion": "purchas"})
    row = events.index[events.event == "view"][300]
    events.loc[row, "price"] = "free"
    events.to_csv("events.csv", index=False)
    with pytest.raises(esmm.DataError, match=f"line {row + 2}, column 'price'"):
        fit("events.csv", numeric="price", **LONG)


@pytest.mark.slow
def test_two_workers_and_a_resumed_run_read_the_same_events(flat):
    events = as_events(flat[0][:6000].assign(converted_at=lambda log: log.time))
    events.to_parquet("events.parquet", row_group_size=1500)
    settings = LONG | QUICK | {"goal": "save", "value": "revenue"}
    flags = [part for name, value in settings.items() for part in (f"--{name}", value)]
    run = in_new_process("train", "events.parquet", *flags, "--workers", 2, "--out", "m.esmm")
    alone, resumed = (fit("events.parquet", checkpoints="saved", **settings) for _ in range(2))
    assert str(alone.summary_.funnel) in run.stdout, run.stderr
    rows = flat[0][6000:7000]
    np.testing.assert_array_equal(alone.predict(rows), resumed.predict(rows))
    np.testing.assert_allclose(scores(esmm.load("m.esmm"), rows), scores(alone, rows), atol=0.05)

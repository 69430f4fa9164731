"""POST /events, and the journal that carries events over a kill or a new model file."""

import json
import re
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx2
import numpy as np
import pandas as pd
import pytest
from helpers import SCORES, command, fit, scores, serving

import esmm
from esmm.serving import event_store, watched

STATE, TRAINING_ROWS = Path("state"), 3000
assert_close = partial(np.testing.assert_allclose, atol=1e-5, rtol=0)
quick_fit = partial(fit, members=1, epochs=1)


@pytest.fixture(scope="module")
def log():
    log = esmm.simulate(4200, users=150, items=60, ctr=0.3, cvr=0.3)[0].to_pandas()
    return log.sort_values("time", ignore_index=True)


@pytest.fixture(scope="module")
def later(log):
    return log[TRAINING_ROWS:]


@pytest.fixture(scope="module")
def stored(log, tmp_path_factory):
    path = tmp_path_factory.mktemp("events") / "m.esmm"
    quick_fit(log[:TRAINING_ROWS], position="position").save(path)
    return path


@pytest.fixture(scope="module")
def without_history(log, tmp_path_factory):
    path = tmp_path_factory.mktemp("events") / "m.esmm"
    quick_fit(log[:600], history_features=False).save(path)
    return path


def as_rows(frame):
    return json.loads(frame.to_json(orient="records", date_format="iso"))


def send(client, frame, size=100):
    """Send the rows in batches, and add up the replies' counts."""
    replies = [
        client.post("/events", json={"rows": as_rows(frame[start : start + size])})
        .raise_for_status()
        .json()
        for start in range(0, len(frame), size)
    ]
    return {name: count for name, count in pd.DataFrame(replies).sum().items() if count}


def served_scores(client, frame):
    answer = client.post("/predict", json={"rows": as_rows(frame)}).raise_for_status().json()
    return np.column_stack([answer[name] for name in SCORES])


def replace_model(client, source):
    def reloads():
        counts = re.findall(r"esmm_reloads_total\S+ (\S+)", client.get("/metrics").text)
        return sum(map(float, counts))

    before, deadline = reloads(), time.monotonic() + 60
    shutil.copy(source, "next.esmm")
    Path("next.esmm").replace("m.esmm")
    while reloads() == before:
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return client.get("/health").json()


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_events_out_of_order_retried_and_amended_agree_with_files_and_frames(stored, later):
    model, shuffled = esmm.load(stored), later.sample(frac=1, random_state=0)
    expected = scores(model, later, history=later)
    assert abs(expected - scores(model, later)).max() > 1e-3
    clicked, converted = (shuffled[shuffled[name] == 1] for name in ("click", "conversion"))
    with serving(stored) as client:
        assert send(client, shuffled.assign(click=0, conversion=None)) == {"new": len(later)}
        assert send(client, clicked.assign(conversion=0)) == {"updated": len(clicked)}
        assert send(client, converted) == {"updated": len(converted)}
        assert send(client, shuffled.assign(click=0, conversion=0)) == {"repeated": len(later)}
        assert_close(served_scores(client, later), expected)
        metrics, health = client.get("/metrics").text, client.get("/health").json()
    model.observe(later)
    assert_close(scores(model, later), expected)
    assert f'esmm_events_total{{result="new"}} {len(later)}.0' in metrics
    assert (health["history_clock"], health["warnings"]) == (later.time.max().timestamp(), [])


def test_ids_weights_and_conversion_times_agree_with_files(log):
    delays = pd.to_timedelta(np.random.default_rng(0).integers(60, 9000, len(log)), "s")
    log = log.assign(
        shown=[f"s{row}" for row in log.index],
        share=1 + log.index % 3,
        bought=(log.time + delays).where(log.conversion == 1),
    ).drop(columns="conversion")
    model = quick_fit(log[:TRAINING_ROWS], id="shown", weight="share", converted_at="bought")
    model.save("m.esmm")
    later = log[TRAINING_ROWS:]
    expected = scores(model, later, history=later)
    with serving("m.esmm", state=STATE) as client:
        send(client, later.assign(bought=None))
        conversions = int(later.bought.count())
        counts = send(client, later.assign(price=1.0)[later.bought.isna()])
        assert counts == {"repeated": len(later) - conversions}
        assert send(client, later.dropna(subset="bought")) == {"updated": conversions}
        assert_close(served_scores(client, later), expected)
        refusal = client.post("/events", json={"rows": as_rows(later[:2].drop(columns="shown"))})
        assert "row 0 (from 0) has no column 'shown'" in refusal.json()["detail"]
    with serving("m.esmm", state=STATE) as client:
        assert_close(served_scores(client, later), expected)


def test_events_with_records_lists_and_tables_agree_with_observe():
    log = esmm.simulate(1500, users=80, items=40, ctr=0.3, cvr=0.3, histories=True)[0].to_pandas()
    log = log.sort_values("time").assign(key=lambda log: "k" + log.index.astype(str))
    items, sales = log[["item_id", "brand"]].drop_duplicates(), log[:1200].query("conversion == 1")
    log = log.assign(event=[{"tap": tap} for tap in log.click]).drop(columns=["brand", "click"])
    model = quick_fit(
        log[:1200].drop(columns="conversion"),
        click="event.tap",
        join=[(items, "item_id")],
        conversions=(sales[["key", "time"]], "key"),
        converted_at="time",
    )
    model.save("m.esmm")
    model.observe(later := log[1200:])
    with serving("m.esmm") as client:
        assert send(client, log[1100:]) == {"new": 300, "repeated": 100}
        assert_close(served_scores(client, later), scores(model, later))


def test_a_context_fills_events_and_rows_of_training_are_skipped(stored, log, later):
    rows = as_rows(later[:3].assign(user_id="u7", age=[30, 30, 50]))
    context = {"user_id": "u7", "age": 30}
    sparse = [{name: row[name] for name in row.keys() - context.keys()} for row in rows]
    sparse[2]["AGE"] = 50
    with serving(stored) as client:
        assert client.post("/events", json={"rows": sparse, "context": context}).json()["new"] == 3
        assert client.post("/events", json={"rows": rows}).json()["repeated"] == 3
        assert send(client, log[:200]) == {"repeated": 200}
        assert not any(client.post("/events", json={"rows": []}).json().values())


def test_the_lags_can_be_changed(stored, later):
    lags = {"lag": "6h", "conversion_lag": "1d"}
    expected = scores(esmm.load(stored), later, history=later, **lags)
    assert abs(expected - scores(esmm.load(stored), later, history=later)).max() > 1e-4
    with serving(stored, lags=lags) as client:
        send(client, later)
        assert_close(served_scores(client, later), expected)


def test_a_bad_batch_names_its_row_and_column_and_changes_nothing(stored, later):
    first, second = as_rows(later[:2])
    with serving(stored, state=STATE) as client:
        before = files_in(STATE)
        for changes, column in [
            ({"price": "cheap"}, "price"),
            ({"click": 2}, "click"),
            ({"click": None}, "click"),
            ({"click": 1, "conversion": None}, "conversion"),
            ({"time": None}, "time"),
            ({"time": "noon"}, "time"),
            ({"time": "2099-01-01T00:00:00"}, "time"),
            *(({name: ...}, name) for name in ("time", "click", "user_id")),
        ]:
            bad = {name: value for name, value in (second | changes).items() if value is not ...}
            answer = client.post("/events", json={"rows": [first, bad]})
            assert answer.status_code == 422
            assert re.match(f"row 1 .*column '{column}'", answer.json()["detail"]), answer.text
        assert client.post("/events", content=b'{"rows": [').status_code == 400
        assert files_in(STATE) == before
        assert send(client, later[:2]) == {"new": 2}


def test_far_future_events_change_no_score_before_their_time(stored, later):
    strays = later[:40].assign(time=later.time[:40] + pd.Timedelta(days=3000))
    with serving(stored) as client:
        for part in later[:600], strays, later[600:]:
            send(client, part)
        assert_close(served_scores(client, later), scores(esmm.load(stored), later, history=later))
        assert client.get("/health").json()["history_clock"] == later.time.max().timestamp()


def test_the_token_guards_events(stored, later):
    with serving(stored, token="sesame") as client:
        assert client.post("/events", json={"rows": as_rows(later[:5])}).status_code == 401
        client.headers["Authorization"] = "Bearer sesame"
        assert send(client, later[:5]) == {"new": 5}
        operation = client.get("/openapi.json").json()["paths"]["/events"]["post"]
        assert operation["security"]
        example = operation["requestBody"]["content"]["application/json"]["example"]
        assert client.post("/events", json=example).json()["new"] == 1


def test_a_stream_without_clicks_is_reported_once_and_in_each_reply(stored, later, caplog):
    body = {"rows": as_rows(later[-5:])}
    with serving(stored) as client:
        assert list(client.post("/predict", json=body).json()) == SCORES
        send(client, later.assign(click=0, conversion=0))
        for _ in range(3):
            [message] = client.post("/predict", json=body).json()["warnings"]
        assert "needs every impression" in message
        assert client.get("/health").json()["warnings"] == caplog.messages == [message]


def test_a_model_without_history_refuses_events_and_their_options(without_history, later):
    with serving(without_history) as client:
        answer = client.post("/events", json={"rows": as_rows(later[:1])})
        assert (answer.status_code, "keeps no history" in answer.text) == (409, True)
    for option in {"state": STATE}, {"lags": {"lag": "1m"}}:
        with pytest.raises(esmm.EsmmError, match="keeps no history"):
            watched.Watched(without_history, **option)
    assert not STATE.exists()


@pytest.mark.parametrize("state", [None, STATE])
def test_an_updated_model_gets_the_events_that_it_has_not_learned(
    stored, later, state, monkeypatch
):
    shutil.copy(stored, "m.esmm")
    fit(later[:500], init=stored, epochs=1).save("updated.esmm")
    twice = pd.concat([later[700:710]] * 2)  # identical rows, which count twice in one batch
    rest, meanwhile = pd.concat([later[500:1100], later[700:710]]), later[1100:]
    prepare = watched.Watched._prepare

    def prepare_while_events_come(watched, model):
        switch = prepare(watched, model)
        send(client, meanwhile)
        return switch

    with serving("m.esmm", state=state) as client:
        for part in later[:1100], twice, twice:
            send(client, part)
        monkeypatch.setattr(watched.Watched, "_prepare", prepare_while_events_come)
        health = replace_model(client, "updated.esmm")
        assert (health["reload_error"], health["warnings"]) == (None, [])
        history = pd.concat([rest, meanwhile])
        expected = scores(esmm.load("updated.esmm"), later[500:], history=history)
        assert_close(served_scores(client, later[500:]), expected)


def test_new_models_with_other_columns_or_no_history(stored, without_history, log, later):
    shutil.copy(stored, "m.esmm")
    wider = log.assign(shelf=np.where(log.index % 2, "top", "low"))
    quick_fit(wider[: TRAINING_ROWS + 300]).save("wider.esmm")
    quick_fit(log[:600].rename(columns={"click": "tap"}), click="tap").save("renamed.esmm")
    with serving("m.esmm") as client:
        send(client, later, size=250)
        before = served_scores(client, later)
        [message] = replace_model(client, "wider.esmm")["warnings"]
        assert "lack this model's 'shelf'" in message
        rows = wider[-100:]
        expected = scores(esmm.load("wider.esmm"), rows, history=later[300:].assign(shelf=None))
        assert_close(served_scores(client, rows), expected)
        [message] = replace_model(client, "renamed.esmm")["warnings"]
        assert re.match(r"1,200 stored events are missing .* no column 'tap'", message)
        [message] = replace_model(client, without_history)["warnings"]
        assert "keeps no history" in message
        assert replace_model(client, stored)["warnings"] == []
        assert_close(served_scores(client, later), before)
    with serving("m.esmm", state=STATE) as client:
        assert "keeps no history" in replace_model(client, without_history)["reload_error"]


def test_the_folder_is_bounded_and_a_restart_loses_nothing(stored, log, later):
    shutil.copy(stored, "m.esmm")
    limit, expected = 64 << 10, scores(esmm.load(stored), later, history=later)
    start = partial(serving, "m.esmm", state=STATE, journal_mb=limit / 2**20)
    with start() as client:
        send(client, later)
        for _ in range(8):  # retries push every first copy of the other rows out of the journal
            send(client, later[-400:], size=200)
        assert replace_model(client, stored)["warnings"] == []
        assert_close(served_scores(client, later), expected)
    assert limit / 2 < (STATE / "events.sqlite").stat().st_size <= limit
    assert set(files_in(STATE)) == {"events.sqlite", "history.safetensors"}
    assert {path.stat().st_mode & 0o077 for path in (STATE, *STATE.iterdir())} == {0}

    fit(later[:100], init=stored, epochs=1).save("behind.esmm")
    fit(later, init=stored, epochs=1).save("current.esmm")
    with start() as client:
        assert_close(served_scores(client, later), expected)
        assert send(client, later[:100]) == {"repeated": 100}
        [message] = replace_model(client, "behind.esmm")["warnings"]
        assert "the journal had dropped them" in message
        assert replace_model(client, "current.esmm")["warnings"] == []


def test_a_full_disk_refuses_events_until_there_is_room(stored, later, monkeypatch):
    resource = pytest.importorskip("resource")
    limits, body = resource.getrlimit(resource.RLIMIT_FSIZE), {"rows": as_rows(later[600:])}
    monkeypatch.setattr(event_store, "RETRY_SECONDS", 0)
    # The write that fails is the journal's in the first case, and the snapshot's in the second.
    for state, journal_mb in (STATE, 100), (Path("small"), 0.1):
        with serving(stored, state=state, journal_mb=journal_mb) as client:
            send(client, later[:600], size=600)
            before = served_scores(client, later)
            resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
            try:
                answer = client.post("/events", json=body)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            assert (answer.status_code, str(state) in answer.text) == (503, True)
            assert_close(served_scores(client, later), before)
            assert send(client, later[600:700]) == {"new": 100}
        with serving(stored, state=state) as client:
            assert send(client, later) == {"new": 500, "repeated": 700}


def test_a_folder_that_cant_be_used_is_refused_and_left_alone(stored, later):
    def refused(folder, message):
        before = files_in(folder)
        with pytest.raises(esmm.EsmmError, match=message):
            watched.Watched(stored, folder)
        assert files_in(folder) == before

    with serving(stored, state=STATE, journal_mb=0.1) as client:
        send(client, later)
        refused(STATE, "in use by another server")
        assert send(client, later[:1]) == {"repeated": 1}
    for name, start in ("events.sqlite", 0), ("events.sqlite", 8192), ("history.safetensors", 9000):
        folder = Path(shutil.copytree(STATE, f"damaged-{start}"))
        with (folder / name).open("r+b") as file:
            file.seek(start)
            file.write(b"\xff" * 200)
        refused(folder, f"{name} is damaged")
    (STATE / "events.sqlite").unlink()
    refused(STATE, "holds 'history.safetensors', and no journal")
    with closing(sqlite3.connect(STATE / "events.sqlite")) as database:
        database.execute("CREATE TABLE orders (id)")
    refused(STATE, "belongs to another program")


@contextmanager
def started(arguments):
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line for line in server.stderr if "Serving" in line).split()[-1]
            with httpx2.Client(base_url=address, trust_env=False) as client:
                yield server, client
        finally:
            server.kill()


def test_acknowledged_events_outlive_sigkill(stored, later):
    arguments = command("serve", stored, "--port", 0, "--state", STATE, "--lag", "1h")
    acknowledged = 0
    with started(arguments) as (server, client), suppress(httpx2.TransportError):
        while acknowledged < len(later):
            if acknowledged == 300:  # the kill comes in the middle of a later request
                threading.Timer(0.02, server.kill).start()
            acknowledged += send(client, later[acknowledged:][:10])["new"]
    assert acknowledged >= 300
    with started(arguments) as (_, client):
        assert send(client, later[:acknowledged]) == {"repeated": acknowledged}
        client.post("/events", json={"rows": as_rows(later[acknowledged:])}).raise_for_status()
        expected = scores(esmm.load(stored), later, history=later, lag="1h")
        assert_close(served_scores(client, later), expected)


def test_no_request_loads_a_kernel(stored, later):
    Path("body.json").write_text(json.dumps({"rows": as_rows(later)}))
    script = f"""if True:
        import pathlib, numba.core.event
        from esmm.serving import requests, watched
        watched = watched.Watched(pathlib.Path({str(stored)!r}))
        body = pathlib.Path("body.json").read_bytes()
        rows, _ = requests.parse(body)
        with numba.core.event.install_recorder("numba:compiler_lock") as recorder:
            watched.add_events(body)
            for part in rows[-1:], rows[::-1], rows[:1] * 5:
                watched.current.answer(part, {{}}, 0)
        assert not recorder.buffer
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

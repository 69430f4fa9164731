"""The HTTP server's routes, errors and model reloads, tested on the loopback interface."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2
import numpy as np
import pytest
from helpers import SCORES, command, fit, labelled, scores, serving
from hypothesis import given, settings
from hypothesis import strategies as st

import esmm
from esmm.runtime import progress
from esmm.serving import requests
from esmm.serving.requests import MOST_BYTES, MOST_ROWS, _rows_begun
from esmm.serving.served import Served


@pytest.fixture(scope="module")
def log():
    log = esmm.simulate(3000, users=150, items=60, ctr=0.3, cvr=0.3, histories=True)[0].to_pandas()
    return log.assign(listed=log.time.dt.floor("D"))


@pytest.fixture(scope="module")
def rows(log):
    return json.loads(log[:200].to_json(orient="records", date_format="iso"))


@pytest.fixture(scope="module")
def stored(log, tmp_path_factory):
    path, items = (
        tmp_path_factory.mktemp("served") / "m.esmm",
        log[["item_id", "brand"]].drop_duplicates(),
    )
    fit(log.drop(columns="brand"), members=1, position="position", join=[(items, "item_id")]).save(
        path
    )
    return path


@pytest.fixture(scope="module")
def client(stored):
    with serving(stored) as client:
        yield client


def without(row, *names):
    return {name: value for name, value in row.items() if name not in names}


def test_the_context_fills_what_a_row_leaves_out(client, rows):
    shared = {name: rows[0][name] for name in ("user_id", "history", "time", "age")}
    whole = [row | shared for row in rows]
    whole[3]["age"] = 80
    sparse = [without(row, *shared) for row in rows]
    sparse[3]["AGE"] = 80
    answers = [
        client.post("/predict", json=body).json()
        for body in ({"rows": whole}, {"rows": sparse, "context": shared})
    ]
    assert answers[0] == answers[1]
    assert (list(answers[0]), len(answers[0]["pctr"])) == (SCORES, 200)


def test_bad_requests_name_the_row_and_column(client, rows):
    good = rows[0]
    for body, status, message in [
        (b'{"rows": [', 400, "not valid JSON"),
        (b"[" * 100_000, 400, "not valid JSON"),
        (b"\xff", 400, "not valid JSON"),
        ([good], 422, "no list of rows"),
        ({"rows": [good, 5]}, 422, r"row 1 .* is not an object"),
        ({"rows": [good], "contxt": {}}, 422, "unknown key, 'contxt'"),
        ({"rows": [good, without(good, "price")]}, 422, r"row 1 .* has no column 'price'"),
        (
            {"rows": [good, good, good | {"price": "cheap"}]},
            422,
            r"row 2 .*column 'price': 'cheap' is not a number",
        ),
        ({"rows": [good | {"time": "noon"}]}, 422, r"row 0 .*column 'time'"),
        (
            {"rows": [without(good, "age")], "context": {"age": "old"}},
            422,
            "the context, column 'age'",
        ),
        ({"rows": [{}] * (MOST_ROWS + 1)}, 413, "10,000 rows"),
    ]:
        answer = client.post(
            "/predict", content=body if isinstance(body, bytes) else json.dumps(body)
        )
        assert (answer.status_code, bool(re.search(message, answer.json()["detail"]))) == (
            status,
            True,
        ), answer.text
    assert 'esmm_requests_total{status="422"}' in client.get("/metrics").text


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from([2**64, 10**400, "1|2:3", "2025-02-30", "1e999"]),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=2), children, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=400)
@given(data=st.data(), values=st.lists(VALUES, min_size=1, max_size=3))
def test_any_value_gets_scores_or_a_refusal(client, rows, data, values):
    name = data.draw(
        st.sampled_from(
            ["age", "price", "user_id", "item_id", "time", "listed", "history", "position"]
        )
    )
    answer = client.post(
        "/predict", content=json.dumps({"rows": [rows[0] | {name: value} for value in values]})
    )
    if answer.status_code == 200:
        assert all(0 <= rate <= 1 for name in SCORES for rate in answer.json()[name])
    else:
        assert answer.status_code == 422
        assert repr(name) in answer.json()["detail"]


def test_a_token_guards_all_but_health(stored, rows):
    with serving(stored, token="sesame") as client:
        assert client.get("/health").json() == {"status": "ok"}
        for headers, status in [
            ({}, 401),
            ({"Authorization": "Bearer sesam"}, 401),
            ({"Authorization": "bearer sesame"}, 200),
        ]:
            answers = [
                client.get(path, headers=headers) for path in ("/metrics", "/docs", "/openapi.json")
            ]
            answers.append(client.post("/predict", json={"rows": rows}, headers=headers))
            assert {answer.status_code for answer in answers} == {status}


def test_the_api_is_described_by_the_models_columns(client):
    body = client.get("/openapi.json").json()["paths"]["/predict"]["post"]["requestBody"][
        "content"
    ]["application/json"]
    columns = body["schema"]["properties"]["rows"]["items"]["properties"]
    assert columns["price"]["type"] == ["number", "null"]
    assert columns["brand"]["description"].startswith("Optional")
    assert "brand" not in body["example"]["rows"][0]
    assert client.post("/predict", json=body["example"]).status_code == 200
    page = client.get("/docs").text
    assert "user_id" in page
    assert "<script" not in page


def test_drift_shows_in_health_and_metrics(stored, rows, caplog):
    with serving(stored) as client:
        new_user = {
            "rows": [without(row, "user_id") for row in rows],
            "context": {"user_id": "new"},
        }
        client.post("/predict", json=new_user)
        assert client.get("/health").json()["drift"] == []
        client.post("/predict", json={"rows": [row | {"price": None} for row in rows]})
        [message] = client.get("/health").json()["drift"]
        assert "'price'" in message
        assert caplog.messages == [message]
        assert 'esmm_drift{column="price"} 1.0' in client.get("/metrics").text


def test_a_change_of_unit_shows_in_health_until_it_is_over(stored, rows, caplog):
    with serving(stored) as client:
        for row in rows[:20]:
            client.post("/predict", json={"rows": [row | {"price": row["price"] * 100}]})
        [message] = client.get("/health").json()["drift"]
        assert "'price' has changed" in message
        assert len(caplog.messages) == 1
        for start in range(200):
            client.post("/predict", json={"rows": rows[start % 20 :: 20]})
        assert client.get("/health").json()["drift"] == []


def test_warnings_about_rows_are_logged_once_and_shown_in_health(stored, rows, caplog, monkeypatch):
    def warning_batch_of(rows, *others):
        progress.warn(f"Column 'zip' has {len(rows)} odd ids.")
        return requests.batch_of(rows, *others)

    with serving(stored) as client:
        monkeypatch.setattr("esmm.serving.served.batch_of", warning_batch_of)
        for count in range(1, 5):
            assert client.post("/predict", json={"rows": rows[:count]}).status_code == 200
        expected = ["Column 'zip' has 1 odd ids."]
        assert (client.get("/health").json()["warnings"], caplog.messages) == (expected, expected)


def test_a_contexts_list_is_held_once_beside_the_rows_own():
    lists = {"history": [["a", "b"], ["c"], ["b", "d"]], "tags": [["x"], ["x", "y"]]}
    fit(labelled(600, ctr=[0.1, 0.7, 0.4], **lists), members=1, epochs=1).save("m.esmm")
    served, context = Served(Path("m.esmm")), {"history": list("abc") * 1000}
    rows = [{"tags": ["x"]}, {"tags": ["y"]}] * 4999 + [{"tags": [], "history": ["d"]}]
    expected = served.answer([context | row for row in (*rows[:2], rows[-1])], {}, 0)
    served.answer(rows[-2:], context, 0)
    tracemalloc.start()
    response = served.answer(rows, context, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    for name in SCORES:
        np.testing.assert_allclose(np.take(response[name], [0, 1, -1]), expected[name], atol=1e-6)
    assert peak < 10e6  # a copy of the ids for each row would take 240 MB


def test_stalled_clients_time_out_and_a_slow_one_outlives_sigterm(stored, rows):
    body = json.dumps({"rows": rows[:2]}).encode()
    head = b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body)
    impatient = "import esmm.serving.requests as r, esmm.cli; r.STALL_SECONDS = 2; esmm.cli.main()"
    arguments = [sys.executable, "-c", impatient, "serve", stored, "--port", "0"]
    with (
        subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as server,
        ExitStack() as stack,
    ):
        stack.callback(server.kill)
        stderr = next(line for line in server.stderr if "Serving" in line)

        def begun(start):
            address = "127.0.0.1", int(stderr.rpartition(":")[2])
            peer = stack.enter_context(socket.create_connection(address, timeout=30))
            peer.sendall(start)
            return peer

        for peer in [begun(head[:20]), begun(head + body[:9])]:
            assert stack.enter_context(peer.makefile("rb")).read().startswith(b"HTTP/1.1 408")
        stalled, slow = begun(head + body[:9]), begun(head)
        for index in range(8):  # together, these take longer than the timeout
            time.sleep(0.4)
            slow.sendall(body[index : index + 1])
            if index == 1:
                server.terminate()
        slow.sendall(body[8:])
        assert (slow.recv(12), stalled.recv(12)) == (b"HTTP/1.1 200", b"HTTP/1.1 408")
        assert "Traceback" not in server.communicate(timeout=30)[1]


@contextmanager
def running(*arguments, prefix=()):
    with subprocess.Popen(
        [*prefix, *command("serve", *arguments)], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            stderr = ""
            while "Serving" not in stderr:
                stderr += (line := server.stderr.readline())
                assert line, stderr
            yield stderr
        finally:
            server.terminate()


def test_a_real_server_under_load_with_its_model_replaced(stored, log, rows):
    shutil.copy(stored, "m.esmm")
    models = [esmm.load("m.esmm"), fit(log, members=1, seed=1)]
    expected = [scores(model, log[:20])[:, 0] for model in models]
    with (
        running("m.esmm", "--port", 0) as stderr,
        httpx2.Client(base_url=stderr.split()[-1], trust_env=False) as client,
    ):
        assert client.base_url.host == "127.0.0.1"
        done = []

        def keep_asking(_):
            answered_by = []
            while not done:
                pctr = (
                    client.post("/predict", json={"rows": rows[:20]})
                    .raise_for_status()
                    .json()["pctr"]
                )
                [model] = [
                    index
                    for index, known in enumerate(expected)
                    if np.allclose(pctr, known, atol=1e-6)
                ]
                answered_by.append(model)
            return answered_by

        def wait_until(condition):
            deadline = time.monotonic() + 60
            while not condition(client.get("/health").json()):
                assert time.monotonic() < deadline
                time.sleep(0.05)

        with ThreadPoolExecutor(4) as pool:
            asking = pool.map(keep_asking, range(4))
            try:
                first = client.get("/health").json()["sha256"]
                Path("m.esmm").write_bytes(stored.read_bytes()[:-9])
                wait_until(lambda health: "damaged" in (health["reload_error"] or ""))
                models[1].save("m.esmm")
                wait_until(lambda health: health["sha256"] != first and not health["reload_error"])
                time.sleep(0.5)
            finally:
                done.append(True)
            answers = list(asking)
        assert all(versions == sorted(versions) for versions in answers)
        assert {model for versions in answers for model in versions} == {0, 1}
        assert (
            f'esmm_requests_total{{status="200"}} {sum(map(len, answers))}.0'
            in client.get("/metrics").text
        )

        # Neither body is sent to its end.
        for length, start in [(MOST_BYTES + 1, b""), (MOST_BYTES, b'{"rows": [' + b"{}," * 30_000)]:
            with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=20) as peer:
                peer.sendall(
                    b"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b"
                    % (length, start)
                )
                assert peer.recv(12) == b"HTTP/1.1 413"


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(stored):
    with running(stored, "--port", 0) as stderr:
        fuzz = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{stderr.split()[-1]}/openapi.json",
        ]
        fuzz += [
            "--checks",
            "not_a_server_error,status_code_conformance,response_schema_conformance",
        ]
        fuzz += [
            "--max-examples",
            "30",
            "--seed",
            "0",
            "--generation-database",
            "none",
            "--phases",
            "examples,coverage,fuzzing",
        ]
        result = subprocess.run(
            fuzz, capture_output=True, text=True, env=os.environ | {"NO_PROXY": "*"}
        )
    assert result.returncode == 0, result.stdout


def test_off_loopback_a_token_is_required(stored, isolated_network):
    with running(stored, "--host", "0.0.0.0", prefix=isolated_network) as stderr:
        assert re.search(r"need a token.* \S{43}\n", stderr)


@pytest.mark.parametrize("prices", [["1.25", "2.5", "1500.5"], ["1,25", "2,5", "1.500,5"]])
def test_no_row_changes_how_another_is_read(prices):
    tags = [["a,b"], ["a"], ["b|c", "c's"], ["b"]]
    fit(labelled(600, ctr=[0.1, 0.7, 0.4, 0.2], price=prices, tags=tags), numeric="price").save(
        "m.esmm"
    )
    values = zip(
        ["1,5", "1,500", "1.250", 2.5, "1.250,5", "1,250.5"],
        [*tags, "a|b", [1, "a,b"]],
        strict=True,
    )
    rows = [{"price": price, "tags": ids} for price, ids in values]
    with serving("m.esmm") as client:
        alone = [client.post("/predict", json={"rows": [row]}).json()["pctr"][0] for row in rows]
        assert client.post("/predict", json={"rows": rows}).json()["pctr"] == alone


def test_a_record_in_the_context_is_not_counted_as_a_row():
    body = b'{"context": {"user": {"id": 1}}, "rows": [{"a": {"b": 1}}, {}, {'
    assert _rows_begun(bytearray(body)) == 3

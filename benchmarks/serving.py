"""Time HTTP requests of 200 candidates, against two CatBoost models behind FastAPI and Uvicorn.

Usage: python benchmarks/serving.py [TRAINING_ROWS [REQUESTS]]

The models are those of speed.py, served on the loopback interface. A request is timed from sending
its bytes to receiving the last byte of the response. A second esmm server, with --state, gets
the impressions that follow the training log at POST /events, a batch before each request. Last,
wrk, which must be installed, puts servers of one and two workers under load.
"""

import http.client
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import trees

CANDIDATES, EVENTS, LARGE_BATCH = 200, 200, 10_000  # the rows of each sort of request
CONNECTIONS = 16
LOAD_SCRIPT = """
wrk.method, wrk.body = "POST", [=[BODY]=]
function done(summary, latency)
  print(summary.requests, summary.duration, latency:percentile(99), summary.errors.status)
end
"""
CONTEXT_COLUMNS = ["user_id", "age", "country", "device", "time"]


def serve_catboost(path, workers, port):
    """Serve the CatBoost models without pandas or validation, which would only slow them."""
    import pydantic_core
    import uvicorn
    from catboost import Pool
    from fastapi import FastAPI, Response

    pair, app = trees.load("catboost", path), FastAPI()
    ids = list(range(len(trees.IDS) + 1))

    async def predict(request):
        body = pydantic_core.from_json(await request.body())
        hour, rows = (
            int(trees.hour(body["context"])),
            (body["context"] | row for row in body["rows"]),
        )
        pool = Pool(
            [[*map(row.get, trees.IDS), hour, *map(row.get, pair.numeric)] for row in rows],
            cat_features=ids,
            thread_count=1,
        )
        pctr, pcvr = (model.predict_proba(pool, thread_count=1)[:, 1] for model in pair.models)
        scores = {"pctr": pctr.tolist(), "pcvr": pcvr.tolist(), "pctcvr": (pctr * pcvr).tolist()}
        return Response(pydantic_core.to_json(scores), media_type="application/json")

    app.add_route("/predict", predict, ["POST"])
    # With Uvicorn's own --workers, each reply waits 40 ms, since TCP_NODELAY is not set.
    for _ in range(int(workers) - 1):
        if not os.fork():
            break
    listener = socket.create_server(("127.0.0.1", int(port)), reuse_port=True)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])


def start_server(command, stack):
    """Start a server on a free port, and return a connection once it accepts one."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [sys.executable, *map(str, command), str(port)]
    server = stack.enter_context(subprocess.Popen(arguments, start_new_session=True))
    stack.callback(os.killpg, server.pid, signal.SIGTERM)
    connection = http.client.HTTPConnection("127.0.0.1", port)
    while server.poll() is None:
        try:
            connection.connect()
            return connection
        except ConnectionRefusedError:
            time.sleep(0.1)
    raise SystemExit("A server did not start.")


def as_rows(frame):
    return json.loads(frame.to_json(orient="records", date_format="iso"))


def timed(connection, route, body):
    """Return a request's milliseconds and its reply."""
    body = json.dumps(body).encode()
    sent = time.perf_counter()
    connection.request("POST", route, body)
    response = connection.getresponse()
    answer = response.read()
    milliseconds = 1000 * (time.perf_counter() - sent)
    assert response.status == 200, answer
    return milliseconds, json.loads(answer)


def main(training_rows=2_000_000, requests=1000):
    from speed import FOLDER, Bench

    bench = Bench(FOLDER, 1)
    # Another log of the same size follows the training log, and has the same traffic.
    log = trees.read(bench.log("narrow", training_rows, seed=1))
    unlabelled = log.drop(columns=["click", "conversion"])
    early = len(log) // 20  # the events that come first, in large batches
    esmm_model, catboost_model = (
        bench.trained(system, "narrow", training_rows) for system in ("esmm", "catboost")
    )
    times, large_ms = {name: [] for name in ("esmm", "esmm, live", "catboost", "events")}, 0
    with ExitStack() as stack:
        state = stack.enter_context(tempfile.TemporaryDirectory(dir=FOLDER))
        commands = {
            "esmm": ["-m", "esmm", "serve", esmm_model, "--port"],
            "esmm, live": ["-m", "esmm", "serve", esmm_model, "--state", state, "--port"],
            "catboost": [__file__, "catboost", catboost_model, 1],
        }
        connections = {name: start_server(command, stack) for name, command in commands.items()}
        live = connections["esmm, live"]
        live.close()  # a server drops an idle connection, and the next request opens a new one
        for start in range(0, early, LARGE_BATCH):
            rows = as_rows(log[start : min(start + LARGE_BATCH, early)])
            large_ms += timed(live, "/events", {"rows": rows})[0]
        for connection in connections.values():
            connection.close()
            connection.connect()
        for start in range(early, early + requests * EVENTS, EVENTS):
            events = {"rows": as_rows(log[start : start + EVENTS])}
            times["events"].append(timed(live, "/events", events)[0])
            candidates = unlabelled[start + EVENTS :][:CANDIDATES]
            body = {
                "context": as_rows(candidates[CONTEXT_COLUMNS][:1])[0],
                "rows": as_rows(candidates.drop(columns=CONTEXT_COLUMNS)),
            }
            for name, connection in connections.items():
                milliseconds, answer = timed(connection, "/predict", body)
                times[name].append(milliseconds)
                # A warning would mean that the live history was not used.
                assert len(answer["pctr"]) == CANDIDATES
                assert "warnings" not in answer
    medians = {name: statistics.median(latencies) for name, latencies in times.items()}
    for name, latencies in times.items():
        p99, label = np.quantile(latencies, 0.99), f"{EVENTS} {name}" if name == "events" else name
        print(f"{label}: median {medians[name]:.2f} ms, 99% within {p99:.2f} ms")
    print(f"events in batches of up to {LARGE_BATCH:,}: {1000 * early / large_ms:,.0f} rows/s")
    for name in "esmm", "esmm, live":
        print(f"{name}: {medians[name] / medians['catboost']:.2f} of CatBoost's time")
    for workers in 1, 2:
        serve = ["-m", "esmm", "serve", esmm_model, f"--workers={workers}", "--port"]
        peer = [__file__, "catboost", catboost_model, workers]
        ours, theirs = under_load(serve, body), under_load(peer, body)
        print(
            f"{workers} workers under load: esmm {ours[0]:.0f} requests/s, p99 {ours[1]:.0f} ms; "
            f"catboost {theirs[0]:.0f}, {theirs[1]:.0f} ms: "
            f"{ours[0] / theirs[0]:.2f}x and {theirs[1] / ours[1]:.2f}x"
        )


def under_load(command, body):
    """Return the requests a second and the 99th percentile in milliseconds, from wrk."""
    with ExitStack() as stack:
        connection = start_server(command, stack)
        script = Path(stack.enter_context(tempfile.TemporaryDirectory()), "request.lua")
        script.write_text(LOAD_SCRIPT.replace("BODY", json.dumps(body)))
        url = f"http://127.0.0.1:{connection.port}/predict"
        for seconds in 4, 8:  # The first round lets every worker start.
            options = f"--connections={CONNECTIONS}", f"--duration={seconds}", f"--script={script}"
            output = subprocess.check_output(["wrk", "--threads=1", *options, url], text=True)
    requests, microseconds, p99, errors = map(float, output.split()[-4:])
    assert not errors
    return 1e6 * requests / microseconds, p99 / 1000


if __name__ == "__main__":
    if sys.argv[1:2] == ["catboost"]:
        serve_catboost(*sys.argv[2:])
    else:
        main(*map(int, sys.argv[1:]))

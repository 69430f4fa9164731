"""Time HTTP requests of 200 candidates, against two CatBoost models behind FastAPI and Uvicorn.

Usage: python benchmarks/serving.py

The models are those of speed.py, served on the loopback interface. A request is timed from sending
its bytes to receiving the last byte of the response.
"""

import http.client
import json
import socket
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import trees

CANDIDATES, REQUESTS = 200, 1000
CONTEXT_COLUMNS = ["user_id", "age", "country", "device", "time"]


def serve_catboost(path, port):
    """Serve the CatBoost models without pandas or validation, which would only slow them."""
    import pydantic_core
    import uvicorn
    from catboost import Pool
    from fastapi import FastAPI, Response

    pair, app = trees.load("catboost", path), FastAPI()
    names = [*trees.IDS, *pair.numeric]
    ids = [*range(len(trees.IDS)), len(names)]

    async def predict(request):
        body = pydantic_core.from_json(await request.body())
        hour, rows = (
            int(trees.hour(body["context"]["time"])),
            (body["context"] | row for row in body["rows"]),
        )
        pool = Pool(
            [[*map(row.get, names), hour] for row in rows], cat_features=ids, thread_count=1
        )
        pctr, pcvr = (model.predict_proba(pool, thread_count=1)[:, 1] for model in pair.models)
        scores = {"pctr": pctr.tolist(), "pcvr": pcvr.tolist(), "pctcvr": (pctr * pcvr).tolist()}
        return Response(pydantic_core.to_json(scores), media_type="application/json")

    app.add_route("/predict", predict, ["POST"])
    uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="warning", access_log=False)


def start_server(command, stack):
    """Start a server on a free port, and return a connection once it accepts one."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = stack.enter_context(subprocess.Popen([sys.executable, *map(str, command), str(port)]))
    stack.callback(server.terminate)
    connection = http.client.HTTPConnection("127.0.0.1", port)
    while server.poll() is None:
        try:
            connection.connect()
            return connection
        except ConnectionRefusedError:
            time.sleep(0.1)
    raise SystemExit("A server did not start.")


def main():
    from speed import FOLDER, Bench

    bench = Bench(FOLDER, 1)
    log = trees.read(bench.log("narrow", 2_000_000, seed=1))[: CANDIDATES * REQUESTS]
    log = log.drop(columns=["click", "conversion"])
    users, items = (
        json.loads(frame.to_json(orient="records", date_format="iso"))
        for frame in (log[CONTEXT_COLUMNS][:REQUESTS], log.drop(columns=CONTEXT_COLUMNS))
    )
    bodies = [
        json.dumps(
            {"context": user, "rows": items[index * CANDIDATES : (index + 1) * CANDIDATES]}
        ).encode()
        for index, user in enumerate(users)
    ]
    esmm_model, catboost_model = (
        bench.trained(system, "narrow", 2_000_000) for system in ("esmm", "catboost")
    )
    commands = {
        "esmm": ["-m", "esmm", "serve", esmm_model, "--port"],
        "catboost": [__file__, catboost_model],
    }
    times = {name: [] for name in commands}
    with ExitStack() as stack:
        connections = {name: start_server(command, stack) for name, command in commands.items()}
        for body in bodies:
            for name, connection in connections.items():
                sent = time.perf_counter()
                connection.request("POST", "/predict", body)
                answer = connection.getresponse().read()
                times[name].append(1000 * (time.perf_counter() - sent))
                assert len(json.loads(answer)["pctr"]) == CANDIDATES
    medians = {name: statistics.median(latencies) for name, latencies in times.items()}
    for name, latencies in times.items():
        p99 = np.quantile(latencies, 0.99)
        print(f"{name}: median {medians[name]:.2f} ms, 99% within {p99:.2f} ms")
    print(f"esmm takes {medians['esmm'] / medians['catboost']:.2f} of the time.")


if __name__ == "__main__":
    serve_catboost(*sys.argv[1:]) if sys.argv[1:] else main()

"""`serve --workers`, in processes of its own on the loopback interface."""

import os
import re
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2
import pytest
from helpers import command, scores
from test_events import (  # noqa: F401
    TRAINING_ROWS,
    assert_close,
    later,
    log,
    quick_fit,
    send,
    served_scores,
    stored,
)

import esmm
from esmm.serving.journal import StorageError
from esmm.serving.watched import Watched

CONNECTIONS = 16  # All would reach one of two workers once in 30,000 runs.


@contextmanager
def two_workers(*arguments):
    """Give the server's process, and clients that each keep a connection of their own."""
    arguments = command("serve", *arguments, "--port", 0, "--workers", 2)
    with (
        subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as server,
        ExitStack() as stack,
    ):
        stack.callback(server.kill)
        address = next(line for line in server.stderr if "Serving" in line).split()[-1]
        clients = (
            httpx2.Client(base_url=address, trust_env=False, verify=False)
            for _ in range(CONNECTIONS)
        )
        yield server, list(map(stack.enter_context, clients))


def workers_of(server):
    return list(
        map(int, Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split())
    )


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(process):
    status = Path(f"/proc/{process}/status")
    return status.exists() and "zombie" not in status.read_text()


def test_every_worker_sees_each_event_through_a_reload_and_a_kill(stored, log, later):  # noqa: F811
    shutil.copy(stored, "m.esmm")
    model, probe = esmm.load(stored), later[-50:]
    # So small a journal needs snapshots, and drops batches.
    arguments = "m.esmm", "--state", "state", "--journal-mb", 1
    with two_workers(*arguments) as (server, clients):
        for index, client in enumerate(clients):
            assert send(client, later[25 * index :][:25]) == {"new": 25}
            expected = scores(model, probe, history=later[: 25 * index + 25])
            assert_close(served_scores(clients[index - 1], probe), expected)
        with ThreadPoolExecutor(4) as threads:  # Each row arrives four times at once.
            counts = list(threads.map(lambda client: send(client, later[400:]), clients[:4]))
        assert sum(count.get("new", 0) for count in counts) == len(later) - 400

        metrics = clients[0].get("/metrics").text
        assert f'esmm_requests_total{{status="200"}} {CONNECTIONS}.0' in metrics
        assert f'esmm_events_total{{result="new"}} {len(later)}.0' in metrics
        assert len(re.findall(r"(?m)^esmm_rows_total", metrics)) == 1
        with pytest.raises(StorageError, match="in use by another server"):
            Watched(stored, Path("state"))

        old = clients[0].get("/health").json()["sha256"]
        (model := quick_fit(log[: TRAINING_ROWS + 200], position="position")).save("m.esmm")
        wait_until(lambda: clients[0].get("/health").json()["sha256"] != old)
        expected = scores(model, probe, history=later)
        for client in clients:
            assert_close(served_scores(client, probe), expected)

        workers = workers_of(server)
        server.kill()
        wait_until(lambda: not any(map(is_running, workers)))
    with two_workers(*arguments) as (server, clients):
        for client in clients:
            assert_close(served_scores(client, probe), expected)
        server.terminate()
        assert (server.communicate(timeout=30)[1], server.returncode) == ("", 0)


def test_without_a_state_folder_and_when_a_worker_dies(stored, later):  # noqa: F811
    with two_workers(stored) as (server, clients):
        send(clients[0], later)
        expected = scores(esmm.load(stored), later[-50:], history=later)
        for client in clients:
            assert_close(served_scores(client, later[-50:]), expected)
        first, second = workers_of(server)
        os.kill(first, signal.SIGKILL)
        assert "A worker ended with status -9" in server.communicate(timeout=30)[1]
        assert (server.returncode, is_running(second)) == (1, False)

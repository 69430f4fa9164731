"""The HTTP server behind `esmm serve`."""

import gc
import ipaddress
import logging
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path

import pyarrow as pa
import uvicorn
from fastapi import FastAPI

from esmm.errors import SettingsError
from esmm.runtime.object_storage import Location, Url
from esmm.serving.app import create_app
from esmm.serving.model_copy import ModelCopy
from esmm.serving.protocol import ImpatientProtocol
from esmm.serving.served import logger
from esmm.serving.watched import Watched
from esmm.serving.workers import SHUTDOWN_SECONDS, Siblings, listeners, supervise


def serve(
    model: Location,
    host: str,
    port: int,
    token: str | None,
    *,
    open_to_all: bool,
    state: Path | None,
    lags: Mapping[str, str],
    journal_mb: float,
    workers: int,
) -> None:
    """Serve until stopped. A non-loopback address gets a generated token, unless `open_to_all`."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, OverflowError, UnicodeError) as error:
        raise SettingsError(f"Can't listen on {host!r}: {error}.") from None
    if workers > 1 and sys.platform != "linux":
        raise SettingsError("Several workers can share a port only on Linux. Leave out --workers.")
    logger.addHandler(logging.StreamHandler(sys.stderr))
    logger.setLevel(logging.INFO)
    # A request is too small to gain from more threads, and PyTorch's would not survive a fork.
    pa.set_cpu_count(1)
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.setswitchinterval(0.0005)  # so that a thread with a large batch lets /predict in sooner
    if token is None and not open_to_all and not ipaddress.ip_address(address[0]).is_loopback:
        token = secrets.token_urlsafe(32)
        logger.info("On a non-loopback address, requests need a token. This run's is %s", token)

    needs_folder = workers > 1 or isinstance(model, Url)
    with tempfile.TemporaryDirectory(prefix="esmm-") if needs_folder else nullcontext("") as name:
        copy = ModelCopy(model, Path(name)) if isinstance(model, Url) else None
        watched = Watched(
            copy.path if copy else Path(model), state, lags, journal_mb,
            workers=workers, spare=Path(name) if workers > 1 else None, shown_as=model,
        )  # fmt: skip
        # The port opens only now, so that no client connects before the model is warmed up.
        try:
            sockets = listeners(address, family, workers)
        except OSError as error:
            raise SettingsError(f"Can't listen on {host}, port {port}: {error.strerror}.") from None

        def when_started() -> None:
            shown = f"[{address[0]}]" if family == socket.AF_INET6 else address[0]
            logger.info("Serving %s on http://%s:%d", model, shown, sockets[0].getsockname()[1])
            if copy:
                copy.follow()

        if workers == 1:
            when_started()
            _run(create_app(watched, token), sockets[0])
            return
        siblings = Siblings(Path(name), workers)
        watched.store.journal.close()

        def work(index: int) -> None:
            siblings.index = index
            watched.become_worker(index)
            _run(create_app(watched, token, siblings), sockets[index])

        supervise(work, workers, when_started)


def _run(app: FastAPI, listener: socket.socket) -> None:
    config = uvicorn.Config(
        app,
        http=ImpatientProtocol,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        log_level="warning",
        access_log=False,
    )
    gc.freeze()  # otherwise a collection would walk every module in the middle of a request
    with suppress(KeyboardInterrupt):  # Uvicorn raises it again after the last response
        uvicorn.Server(config).run([listener])

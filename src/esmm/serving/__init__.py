"""The HTTP server behind `esmm serve`."""

import gc
import ipaddress
import logging
import secrets
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import uvicorn

from esmm.errors import SettingsError
from esmm.serving.app import create_app
from esmm.serving.protocol import ImpatientProtocol
from esmm.serving.served import Watched, logger

SHUTDOWN_SECONDS = 20  # for the requests under way; Kubernetes kills after 30


def serve(
    model: Path,
    host: str,
    port: int,
    token: str | None,
    *,
    open_to_all: bool,
    state: Path | None,
    lags: Mapping[str, str],
    journal_mb: float,
) -> None:
    """Serve until stopped. A non-loopback address gets a generated token, unless `open_to_all`."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, OverflowError, UnicodeError) as error:
        raise SettingsError(f"Can't listen on {host!r}: {error}.") from None
    logger.addHandler(logging.StreamHandler(sys.stderr))
    logger.setLevel(logging.INFO)
    pa.set_cpu_count(1)  # a request is too small to gain from more threads
    sys.setswitchinterval(0.0005)  # so that a thread with a large batch lets /predict in sooner
    app_token = token
    if token is None and not open_to_all and not ipaddress.ip_address(address[0]).is_loopback:
        app_token = secrets.token_urlsafe(32)
    app = create_app(Watched(model, state, lags, journal_mb), app_token)
    gc.freeze()  # otherwise a collection would walk every module in the middle of a request

    # The port opens only now, so that no client connects before the model is warmed up.
    try:
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise SettingsError(f"Can't listen on {host}, port {port}: {error.strerror}.") from None
    # Without this, each response's body would wait 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if app_token != token:
        logger.info("On a non-loopback address, requests need a token. This run's is %s", app_token)
    shown = f"[{address[0]}]" if family == socket.AF_INET6 else address[0]
    logger.info("Serving %s on http://%s:%d", model, shown, listener.getsockname()[1])
    config = uvicorn.Config(
        app,
        http=ImpatientProtocol,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        log_level="warning",
        access_log=False,
    )
    with suppress(KeyboardInterrupt):  # Uvicorn raises it again after the last response
        uvicorn.Server(config).run([listener])

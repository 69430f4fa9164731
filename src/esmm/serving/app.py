"""The server's routes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

import pydantic_core
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from fastapi.telemetry import TelemetryConfig
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric
from starlette.requests import ClientDisconnect

from esmm.errors import DataError, WorkerError
from esmm.model.history_look_up import UNLIKE_TRAINING
from esmm.runtime import progress
from esmm.serving import description
from esmm.serving.data_warnings import DataWarnings
from esmm.serving.journal import StorageError
from esmm.serving.monitoring import Combined, Monitoring
from esmm.serving.requests import (
    MalformedError,
    StalledError,
    TooLargeError,
    parse_predict,
    read_body,
)
from esmm.serving.served import Served
from esmm.serving.watched import NoHistoryError, Watched
from esmm.serving.workers import Siblings
from esmm.stages.request import UNUSUAL_SIZE

QUICK_BYTES = 1 << 17  # a larger request goes to a thread, so that the others needn't wait for it
_STATUSES: dict[type, int] = {
    MalformedError: 400,
    StalledError: 408,
    NoHistoryError: 409,
    TooLargeError: 413,
    StorageError: 503,
}
_NO_TELEMETRY = TelemetryConfig(
    tracing=False, metrics=False, logs=False, operation_spans=False, auto_configure=False
)

Endpoint = Callable[[Request], Awaitable[Response]]


def create_app(watched: Watched, token: str | None, siblings: Siblings | None = None) -> FastAPI:
    routes = _Routes(watched, token, siblings)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        following = asyncio.create_task(watched.follow())
        _offered = siblings and await siblings.offer(routes.status)
        yield
        following.cancel()
        watched.close()

    # The routes have no request schemas, since the columns change with the model. Values are
    # validated by the same parsers as a file's.
    app = FastAPI(lifespan=lifespan, openapi_url=None, telemetry=_NO_TELEMETRY)
    app.add_exception_handler(
        WorkerError, lambda _, error: JSONResponse({"detail": str(error)}, 503)
    )
    app.add_route("/predict", routes.authorized(routes.predict), ["POST"])
    app.add_route("/events", routes.authorized(routes.events), ["POST"])
    app.add_route("/health", routes.health)
    app.add_route("/metrics", routes.authorized(routes.metrics))
    app.add_route("/openapi.json", routes.authorized(routes.openapi))
    app.add_route("/docs", routes.authorized(routes.openapi))
    return app


class _Status(NamedTuple):
    """What one worker knows of itself."""

    reloads: int
    health: dict[str, Any]
    metrics: list[Metric]


class _Routes:
    def __init__(self, watched: Watched, token: str | None, siblings: Siblings | None) -> None:
        self.watched, self.token, self.monitoring = watched, token, Monitoring(watched)
        self.warnings, self.siblings = DataWarnings(), siblings

    def authorized(self, endpoint: Endpoint) -> Endpoint:
        async def with_token(request: Request) -> Response:
            if self._is_trusted(request):
                return await endpoint(request)
            detail = {"detail": "Send the header Authorization: Bearer TOKEN."}
            return JSONResponse(detail, 401, {"WWW-Authenticate": "Bearer"})

        return with_token

    async def predict(self, request: Request) -> Response:
        started = time.perf_counter()
        response = await _answered(request, self._score)
        self.monitoring.requests.labels(response.status_code).inc()
        self.monitoring.seconds.observe(time.perf_counter() - started)
        return response

    async def events(self, request: Request) -> Response:
        response = await _answered(request, self._observe)
        self.monitoring.event_requests.labels(response.status_code).inc()
        return response

    async def health(self, request: Request) -> Response:
        if not self._is_trusted(request):
            return JSONResponse({"status": "ok"})
        statuses = await self._statuses()
        # The new model's checksum shows only once every worker serves it.
        details = min(statuses, key=lambda status: status.reloads).health
        for name in "drift", "warnings":
            details[name] = list(dict.fromkeys(m for each in statuses for m in each.health[name]))
        return JSONResponse({"status": "ok"} | details)

    async def metrics(self, _: Request) -> Response:
        combined = Combined(metric for each in await self._statuses() for metric in each.metrics)
        return Response(generate_latest(combined), media_type=CONTENT_TYPE_LATEST)

    def status(self) -> _Status:
        watched, served = self.watched, self.watched.current
        health = {
            "sha256": served.sha256,
            "drift": list(served.alarms().values()),
            "warnings": served.replay_warnings + self.warnings.recent(),
            "history_clock": served.clock(),
            "reload_error": watched.error or None,
        }
        return _Status(sum(watched.reloads.values()), health, [*self.monitoring.registry.collect()])

    async def _statuses(self) -> list[_Status]:
        await self.watched.up_to_date()
        return [self.status(), *(await self.siblings.statuses() if self.siblings else ())]

    async def openapi(self, request: Request) -> Response:
        document = description.openapi(self.watched.current, needs_token=self.token is not None)
        is_page = request.url.path.endswith("docs")
        return HTMLResponse(description.page(document)) if is_page else JSONResponse(document)

    async def _score(self, body: bytes) -> Response:
        job = partial(self._scored, await self.watched.up_to_date(), body)
        is_quick = len(body) < QUICK_BYTES and b'"explain"' not in body
        return job() if is_quick else await asyncio.to_thread(job)

    def _scored(self, served: Served, body: bytes) -> Response:
        warnings: list[str] = []

        def warn(message: str) -> None:
            self.warnings.add(message)
            if message.startswith((UNLIKE_TRAINING, UNUSUAL_SIZE)):
                warnings.append(message)

        with progress.warnings_to(warn):
            answer = served.answer(*parse_predict(body))
        self.monitoring.rows.inc(len(answer["pctr"]))
        if warnings:
            answer["warnings"] = warnings
        return Response(pydantic_core.to_json(answer), media_type="application/json")

    async def _observe(self, body: bytes) -> Response:
        return await self.watched.in_turn(partial(self._observed, body))

    def _observed(self, body: bytes) -> Response:
        try:
            with progress.warnings_to(self.warnings.add):
                observed = self.watched.add_events(body)
        except StorageError as error:
            self.warnings.add(message := f"Events are being refused. {error}")
            raise StorageError(f"{message} Send this batch again later.") from None
        if observed.too_old:
            self.warnings.add(f"{observed.too_old:,} events were too old to be recognised.")
        self.monitoring.count_events(observed)
        return JSONResponse(observed._asdict())

    def _is_trusted(self, request: Request) -> bool:
        if self.token is None:
            return True
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(
            token.strip().encode("latin-1"), self.token.encode()
        )


async def _answered(request: Request, work: Callable[[bytes], Awaitable[Response]]) -> Response:
    """Run `work` on the request's body, and turn a refusal into its status and message."""
    try:
        return await work(await read_body(request.headers.get("content-length"), request.stream()))
    except (DataError, StorageError) as error:
        headers = {"Connection": "close"} if isinstance(error, StalledError) else None
        return JSONResponse({"detail": str(error)}, _STATUSES.get(type(error), 422), headers)
    except asyncio.CancelledError:  # at shutdown; Uvicorn would otherwise log a traceback
        return JSONResponse({"detail": "The server has stopped."}, 503)
    except ClientDisconnect:
        return Response(status_code=400)

"""The server's routes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import pydantic_core
from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from fastapi.telemetry import TelemetryConfig
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect

from esmm.errors import DataError
from esmm.runtime import progress
from esmm.serving import description
from esmm.serving.data_warnings import DataWarnings
from esmm.serving.monitoring import Monitoring
from esmm.serving.requests import MalformedError, StalledError, TooLargeError, parse, read_body
from esmm.serving.served import Served, Watched

QUICK_BYTES = 1 << 17  # a larger request goes to a thread, so that the others needn't wait for it
_STATUSES = {MalformedError: 400, StalledError: 408, TooLargeError: 413}
_NO_TELEMETRY = TelemetryConfig(
    tracing=False, metrics=False, logs=False, operation_spans=False, auto_configure=False
)

Endpoint = Callable[[Request], Awaitable[Response]]


def create_app(watched: Watched, token: str | None) -> FastAPI:
    routes = _Routes(watched, token)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        following = asyncio.create_task(watched.follow())
        yield
        following.cancel()

    # The routes have no request schemas, since the columns change with the model. Values are
    # validated by the same parsers as a file's.
    app = FastAPI(lifespan=lifespan, openapi_url=None, telemetry=_NO_TELEMETRY)
    app.add_route("/predict", routes.authorized(routes.predict), ["POST"])
    app.add_route("/health", routes.health)
    app.add_route("/metrics", routes.authorized(routes.metrics))
    app.add_route("/openapi.json", routes.authorized(routes.openapi))
    app.add_route("/docs", routes.authorized(routes.openapi))
    return app


class _Routes:
    def __init__(self, watched: Watched, token: str | None) -> None:
        self.watched, self.token, self.monitoring = watched, token, Monitoring(watched)
        self.warnings = DataWarnings()

    def authorized(self, endpoint: Endpoint) -> Endpoint:
        async def with_token(request: Request) -> Response:
            if self._is_trusted(request):
                return await endpoint(request)
            detail = {"detail": "Send the header Authorization: Bearer TOKEN."}
            return JSONResponse(detail, 401, {"WWW-Authenticate": "Bearer"})

        return with_token

    async def predict(self, request: Request) -> Response:
        started = time.perf_counter()
        try:
            body = await read_body(request.headers.get("content-length"), request.stream())
            job = self.watched.current, body
            response = (
                self._scored(*job)
                if len(body) < QUICK_BYTES
                else await asyncio.to_thread(self._scored, *job)
            )
        except DataError as error:
            response = JSONResponse({"detail": str(error)}, _STATUSES.get(type(error), 422))
            if isinstance(error, StalledError):
                response.headers["Connection"] = "close"
        except asyncio.CancelledError:  # at shutdown; Uvicorn would otherwise log a traceback
            response = JSONResponse({"detail": "The server has stopped."}, 503)
        except ClientDisconnect:
            response = Response(status_code=400)
        self.monitoring.requests.labels(response.status_code).inc()
        self.monitoring.seconds.observe(time.perf_counter() - started)
        return response

    async def health(self, request: Request) -> Response:
        served, error = self.watched.current, self.watched.error
        details = {
            "sha256": served.sha256,
            "drift": list(served.alarms().values()),
            "warnings": self.warnings.recent(),
            "reload_error": error or None,
        }
        return JSONResponse({"status": "ok"} | (details if self._is_trusted(request) else {}))

    async def metrics(self, _: Request) -> Response:
        return Response(generate_latest(self.monitoring.registry), media_type=CONTENT_TYPE_LATEST)

    async def openapi(self, request: Request) -> Response:
        document = description.openapi(self.watched.current, needs_token=self.token is not None)
        is_page = request.url.path.endswith("docs")
        return HTMLResponse(description.page(document)) if is_page else JSONResponse(document)

    def _scored(self, served: Served, body: bytes) -> Response:
        with progress.warnings_to(self.warnings.add):
            scores = served.score(*parse(body))
        self.monitoring.rows.inc(scores.shape[1])
        names = served.pipeline.output_names
        answer = pydantic_core.to_json(dict(zip(names, scores.tolist(), strict=True)))
        return Response(answer, media_type="application/json")

    def _is_trusted(self, request: Request) -> bool:
        if self.token is None:
            return True
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(
            token.strip().encode("latin-1"), self.token.encode()
        )

"""A time limit on the parts of a request that no route reads. Uvicorn has no setting for one."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from esmm.serving import requests

_TIMED_OUT = b"HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class ImpatientProtocol(HttpToolsProtocol):
    """Drops a client that stalls in its headers, or in a body that was refused without reading.

    It overrides only the callbacks that asyncio and httptools document.
    """

    _awaits_headers, _awaits_body = True, False
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._awaits_headers = self._awaits_body = False
        self._restart_timer()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._restart_timer()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._awaits_headers = True

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._awaits_headers, self._awaits_body = False, True

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._awaits_body = False

    def _restart_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._awaits_headers or self._awaits_body:
            # A route that is reading the body gives up first, with a message.
            seconds = requests.STALL_SECONDS * (2 if self._awaits_body else 1)
            self._timer = asyncio.get_running_loop().call_later(seconds, self._give_up)

    def _give_up(self) -> None:
        if self._awaits_headers and not self.transport.is_closing():
            self.transport.write(_TIMED_OUT)
        self.transport.close()

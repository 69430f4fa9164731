"""Several worker processes behind one port. They are forked, and so share the first model."""

import asyncio
import multiprocessing
import os
import pickle
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from esmm.errors import WorkerError

SHUTDOWN_SECONDS = 20  # for the requests under way; Kubernetes kills after 30
STATUS_SECONDS = 5  # how long to wait for another worker's status


def listeners(address: Any, family: socket.AddressFamily, count: int) -> list[socket.socket]:
    """Open a socket for each worker. Linux spreads new connections evenly over them."""
    # The first socket can't be shared, so it shows whether another server has the port.
    opened = [socket.create_server(address, family=family, backlog=2048)]
    if count > 1:
        with opened[0] as probe:
            address = probe.getsockname()
        opened = [
            socket.create_server(address, family=family, backlog=2048, reuse_port=True)
            for _ in range(count)
        ]
    for listener in opened:
        # Without this, each response's body would wait 40 ms for its headers to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return opened


class Siblings:
    """Lets a worker ask the others for their status, through Unix sockets in a private folder."""

    def __init__(self, folder: Path, count: int) -> None:
        paths = (str(folder / f"{index}.socket") for index in range(count))
        self._sockets = [socket.create_server(path, family=socket.AF_UNIX) for path in paths]
        self.index = 0  # of the worker that this process is

    async def offer(self, status: Callable[[], Any]) -> asyncio.Server:
        async def send(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            writer.write(pickle.dumps(status()))
            writer.close()

        return await asyncio.start_unix_server(send, sock=self._sockets[self.index])

    async def statuses(self) -> list[Any]:
        others = (each for index, each in enumerate(self._sockets) if index != self.index)
        try:
            async with asyncio.timeout(STATUS_SECONDS):
                return await asyncio.gather(*(_read_status(each.getsockname()) for each in others))
        except (OSError, EOFError):
            raise WorkerError("Another worker of this server does not answer.") from None


async def _read_status(path: str) -> Any:
    reader, writer = await asyncio.open_unix_connection(path)
    try:
        return pickle.loads(await reader.read())
    finally:
        writer.close()


def supervise(work: Callable[[int], None], count: int, when_started: Callable[[], None]) -> None:
    """Run `work` in `count` processes, until this one is stopped or one of them ends."""
    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=_run, args=(work, index)) for index in range(count)]
    try:
        with suppress(KeyboardInterrupt):
            for worker in workers:
                worker.start()
            when_started()
            ended = wait([worker.sentinel for worker in workers])
            first = next(worker for worker in workers if worker.sentinel in ended)
            first.join()
            raise WorkerError(f"A worker ended with status {first.exitcode}, so the server stops.")
    finally:
        started = [worker for worker in workers if worker.pid]
        for worker in started:
            worker.terminate()
        for worker in started:
            worker.join(SHUTDOWN_SECONDS + 1)
            worker.kill()


def _run(work: Callable[[int], None], index: int) -> None:
    os.setpgid(0, 0)  # Ctrl-C then reaches only the supervisor, which stops each worker once.
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    with suppress(KeyboardInterrupt):
        work(index)


def _stop_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGKILL)

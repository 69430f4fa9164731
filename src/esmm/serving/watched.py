"""Follows the model's file and the journal of events, so that the served model is current."""

import asyncio
import math
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from esmm.data.parsing.times import last_time
from esmm.errors import DataError, EsmmError
from esmm.history.events import Lags
from esmm.history.observing import Observed
from esmm.model.labelled_rows import history_of
from esmm.runtime.object_storage import Location
from esmm.serving.event_store import EventStore
from esmm.serving.journal import StorageError
from esmm.serving.replay import Replay
from esmm.serving.requests import parse
from esmm.serving.served import Served, logger
from esmm.serving.shared import Shared

POLL_SECONDS = 0.25

Result = TypeVar("Result")


class NoHistoryError(DataError):
    """Events were sent to a model that keeps no history."""


class Watched:
    """Reloads the model when its file changes. A request keeps the model that it began with.

    Events are added, and models are switched, in one thread. So the served model's history always
    has the journal's batches, and /predict waits for no disk. Among several workers, each has its
    own history, and reads the batches that the others took from the journal.
    """

    def __init__(
        self,
        path: Path,
        state: Path | None = None,
        lags: Mapping[str, str] | None = None,
        journal_mb: float = math.inf,
        *,
        workers: int = 1,
        spare: Path | None = None,
        shown_as: Location | None = None,
    ) -> None:
        """Load the model, and give it the stored events.

        Args:
            lags: the settings `lag` and `conversion_lag`, where they override the model's.
            spare: a temporary folder, which several workers need.
            shown_as: the model's name in messages, if `path` is only a copy of it.
        """
        self.path, self.name, self.version = path, shown_as or path, _file_version(path)
        self._lags, self._needs_history = lags or {}, bool(state or lags)
        self.error, self.reloads = "", {"loaded": 0, "refused": 0}
        self.current = self._load()
        self._shared, self._worker = Shared(workers), 0
        self._replay: Replay | None = None  # It has the last batch in the current model's history.
        self.store = EventStore(state, journal_mb * 2**20, self._shared, spare)
        self._writer = ThreadPoolExecutor(1, "esmm-events")
        try:
            self._prepare(self.current)()
        except BaseException:
            self.close()
            raise

    def become_worker(self, index: int) -> None:
        """Call this after the fork. The journal must be closed before it, as SQLite requires."""
        self._worker = index
        self.store.journal.open_in_worker()
        self._catch_up()

    async def up_to_date(self) -> Served:
        """Return the model once it has every event that any worker has acknowledged."""
        shared = self._shared
        if shared.workers > 1 and shared.observed[self._worker] < shared.counters.last_batch:
            await self.in_turn(self._catch_up)
        return self.current

    async def in_turn(self, work: Callable[[], Result]) -> Result:
        """Run `work` in the thread that adds events, after the work that came before it."""
        return await asyncio.wrap_future(self._writer.submit(work))

    def add_events(self, body: bytes) -> Observed:
        """Check a batch, store it, and only then add it to the history. Call it with `in_turn`."""
        served = self.current
        if served.events is None:
            raise NoHistoryError(
                "The model keeps no history, so it can't take events. Train it on a log that has "
                "the impressions' time, and without --history-features false or --preset paper."
            )
        if not (rows := served.events.whole_rows(*parse(body))):
            return Observed._make([0] * len(Observed._fields))
        events = served.events.read(rows)
        history_of(served.model).started()  # so that the first copy isn't made under the lock
        self._catch_up()  # so that the other workers wait for less of it
        with self._shared.lock:
            self._catch_up()
            self.store.append(body, last_time(events.labels.time), served.model, served.sha256)
            assert self._replay is not None
            self._replay.last_batch = self.store.journal.last
        observed = served.events.observe(events)
        self._shared.observed[self._worker] = self._replay.last_batch
        return observed

    def close(self) -> None:
        self._writer.shutdown(cancel_futures=True)
        self.store.journal.close()

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            with suppress(StorageError):  # The next request reports it.
                await self.up_to_date()
            if (version := _file_version(self.path)) == self.version:
                continue
            self.version = version
            try:
                served = await asyncio.to_thread(self._load)
                if served.sha256 != self.current.sha256:  # an equal file keeps its live history
                    await self.in_turn(await asyncio.to_thread(self._prepare, served))
                self.error = ""
                logger.info("Loaded the new %s.", self.name)
            except Exception as error:  # whatever is wrong with the new model, the old one works
                self.error = str(error) or repr(error)
                logger.warning("Keeping the old model. %s", self.error)
            self.reloads["refused" if self.error else "loaded"] += 1

    def _catch_up(self) -> None:
        last = self.store.journal.last
        if self._replay and self._replay.last_batch < last:
            self._replay.catch_up()
        self._shared.observed[self._worker] = self._replay.last_batch if self._replay else last

    def _load(self) -> Served:
        served = Served(self.path, self.name)
        if self._needs_history and served.model.history is None:
            raise EsmmError(
                f"{self.name} keeps no history, which --state, --lag and --conversion-lag need. "
                "Leave them out, or train on a log that has the impressions' time."
            )
        served.model.settings.for_other_rows(self._lags)  # this refuses an unreadable lag
        return served

    def _prepare(self, served: Served) -> Callable[[], None]:
        """Give a model the stored events, while more may be coming.

        Returns the last step, which adds those that came meanwhile and switches to the model.
        """
        model, store, replay, in_snapshot = served.model, self.store, None, 0
        counters = self._shared.counters
        snapshot_before = counters.in_snapshot
        if served.events:
            in_snapshot = store.restore(model, served.sha256)
            history = history_of(model)
            lags = Lags(*model.settings.for_other_rows(self._lags).lag_seconds)
            if lags != history.stream.lags:
                model.history = history.forked(lags)
            if store.journal.last > in_snapshot:
                logger.info("Replaying the stored events.")
                history_of(model).started()
            replay = Replay(served.events, store.journal, in_snapshot)
            replay.catch_up()

        def switch() -> None:
            if replay:
                replay.catch_up()
                served.replay_warnings = replay.warnings()
                # The old model may have replaced this one's snapshot meanwhile.
                with self._shared.lock:
                    is_kept = counters.in_snapshot == snapshot_before
                    counters.in_snapshot = in_snapshot if is_kept else 0
                    counters.bytes_since_snapshot = replay.bytes if is_kept else store.journal.size
            elif store.journal.last:
                served.replay_warnings = ["The model keeps no history, so events no longer count."]
            for message in served.replay_warnings:
                logger.warning(message)
            self.current, self._replay = served, replay
            self._catch_up()

        return switch


def _file_version(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

"""The model being served, and its replacement when the file changes."""

import asyncio
import hashlib
import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from esmm.data.parsing.times import last_time
from esmm.errors import DataError, EsmmError, ModelFileError, SettingsError
from esmm.explanation.contributions import Explainer
from esmm.explanation.tables import largest_as_records
from esmm.history.events import Lags
from esmm.history.observing import Observed
from esmm.io.model_file import load_model
from esmm.model.labelled_rows import history_of
from esmm.model.pipeline import Pipeline
from esmm.serving.event_store import EventStore
from esmm.serving.events import EventReader
from esmm.serving.replay import Replay, clock_of
from esmm.serving.requests import Row, batch_of, parse
from esmm.serving.warm_up import warm_up

POLL_SECONDS = 0.25

logger = logging.getLogger("esmm.serving")
Result = TypeVar("Result")


class NoHistoryError(DataError):
    """Events were sent to a model that keeps no history."""


class Served:
    """A loaded model whose kernels are compiled, ready for requests."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ModelFileError(f"There is no model file at {path}.")
        # Load a copy, since overwriting a memory-mapped file while it is read kills the process.
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(shutil.copyfile(path, Path(folder) / "model"))
            self.model = model = load_model(copy, shown_as=path)
            with copy.open("rb") as file:
                self.sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        if model.needs_records:
            raise EsmmError("A model of Ali-CCP needs its common file. Use predict, or export.")
        warm_up(model)
        self.pipeline = Pipeline(model, on_drift=logger.warning)
        self.events = EventReader(model) if model.history else None
        self.replay_warnings: list[str] = []  # about acknowledged events that its history lacks

    def answer(self, rows: list[Row], context: Row, explained: int) -> dict[str, Any]:
        """Each score of each row and, if asked for, so many of each row's largest contributions."""
        names = self.pipeline.output_names
        if not rows:
            return {name: [] for name in [*names, *["explanations"] * bool(explained)]}
        encoded = self.pipeline.inputs(*batch_of(rows, context, self.model), is_request=True)
        answer = dict(zip(names, self.model.score(encoded).tolist(), strict=True))
        if explained:
            answer["explanations"] = largest_as_records(self._explainer, encoded, explained)
        return answer

    @cached_property
    def _explainer(self) -> Explainer:
        try:
            return Explainer(self.model)
        except SettingsError as error:
            raise DataError(str(error)) from None

    def alarms(self) -> dict[str, str]:
        """Return a message for each column that has drifted lately."""
        return self.pipeline.drift.alarms.copy()

    def clock(self) -> float | None:
        return clock_of(self.model.history) if self.model.history else None


class Watched:
    """Reloads the model when its file changes. A request keeps the model that it began with.

    Events are added, and models are switched, in one thread. So the served model's history always
    has the journal's batches, and /predict waits for no disk.
    """

    def __init__(
        self,
        path: Path,
        state: Path | None = None,
        lags: Mapping[str, str] | None = None,
        journal_mb: float = math.inf,
    ) -> None:
        """`lags` has the settings `lag` and `conversion_lag`, where they override the model's."""
        self.path, self.version = path, _file_version(path)
        self._lags, self._needs_history = lags or {}, bool(state or lags)
        self.error, self.reloads = "", {"loaded": 0, "refused": 0}
        self.current = self._load()
        self.store = EventStore(state, journal_mb * 2**20)
        self._writer = ThreadPoolExecutor(1, "esmm-events")
        try:
            self._prepare(self.current)()
        except BaseException:
            self.close()
            raise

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
        self.store.append(body, last_time(events.labels.time), served.model, served.sha256)
        return served.events.observe(events)

    def close(self) -> None:
        self._writer.shutdown(cancel_futures=True)
        self.store.journal.close()

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if (version := _file_version(self.path)) == self.version:
                continue
            self.version = version
            try:
                served = await asyncio.to_thread(self._load)
                if served.sha256 != self.current.sha256:  # an equal file keeps its live history
                    await self.in_turn(await asyncio.to_thread(self._prepare, served))
                self.error = ""
                logger.info("Loaded the new %s.", self.path)
            except Exception as error:  # whatever is wrong with the new model, the old one works
                self.error = str(error) or repr(error)
                logger.warning("Keeping the old model. %s", self.error)
            self.reloads["refused" if self.error else "loaded"] += 1

    def _load(self) -> Served:
        served = Served(self.path)
        if self._needs_history and served.model.history is None:
            raise EsmmError(
                f"{self.path} keeps no history, which --state, --lag and --conversion-lag need. "
                "Leave them out, or train on a log that has the impressions' time."
            )
        served.model.settings.for_other_rows(self._lags)  # this refuses an unreadable lag
        return served

    def _prepare(self, served: Served) -> Callable[[], None]:
        """Give a model the stored events, while more may be coming.

        Returns the last step, which adds those that came meanwhile and switches to the model.
        """
        model, store, replay, in_snapshot = served.model, self.store, None, 0
        snapshot_before = store.in_snapshot
        if served.events:
            in_snapshot = store.restore(model, served.sha256)
            history = history_of(model)
            lags = Lags(*model.settings.for_other_rows(self._lags).lag_seconds)
            if lags != (history.live.stream if history.live else history.trained).lags:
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
                is_kept = store.in_snapshot == snapshot_before
                store.in_snapshot = in_snapshot if is_kept else 0
                store.bytes_since_snapshot = replay.bytes if is_kept else store.journal.size
            elif store.journal.last:
                served.replay_warnings = ["The model keeps no history, so events no longer count."]
            for message in served.replay_warnings:
                logger.warning(message)
            self.current = served

        return switch


def _file_version(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

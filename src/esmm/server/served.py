"""The model being served, and its replacement when the file changes."""

import asyncio
import hashlib
import logging
import shutil
import tempfile
import threading
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from esmm.errors import EsmmError, ModelFileError
from esmm.features.gaps import GapWatch
from esmm.model.file import load_model
from esmm.server.requests import Row, batch_of

SECONDS_BETWEEN_LOOKS = 0.25
WATCHED_ROWS = 10_000  # the shares of gaps cover about so many

logger = logging.getLogger("esmm.server")


class Served:
    """One model, warm."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ModelFileError(f"There is no model file at {path}.")
        # From a copy, since a mapped file that is overwritten while it is read kills the process.
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(shutil.copyfile(path, Path(folder) / "model"))
            self.model = model = load_model(copy, shown_as=path)
            with copy.open("rb") as file:
                self.sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        if model.needs_records:
            raise EsmmError("A model of Ali-CCP needs its common file. Use predict, or export.")
        encoder, blank = model.encoder, dict.fromkeys(model.columns)
        self.lock, self.alarms = threading.Lock(), dict[str, str]()
        self.watch = GapWatch(encoder, [])
        self.score([blank, blank], {})
        self.watch = GapWatch(encoder, model.record.usual_gaps, WATCHED_ROWS)

    def score(self, rows: list[Row], context: Row) -> NDArray[np.float32]:
        if not rows:
            return np.empty((3, 0), np.float32)
        batch, of_context = batch_of(rows, context, self.model)
        encoded = self.model.encode(batch)
        with self.lock:
            self.watch.add(encoded, once=of_context)
            before, self.alarms = self.alarms, self.watch.alarms()
            for column in self.alarms.keys() - before.keys():
                logger.warning(self.alarms[column])
        return self.model.score(encoded)


class Watched:
    """Requests under way keep the model that they began with."""

    def __init__(self, path: Path) -> None:
        self.path, self.stamp = path, _stamp(path)
        self.current, self.error = Served(path), ""
        self.reloads = {"loaded": 0, "refused": 0}

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(SECONDS_BETWEEN_LOOKS)
            if (stamp := _stamp(self.path)) == self.stamp:
                continue
            self.stamp = stamp
            try:
                self.current, self.error = await asyncio.to_thread(Served, self.path), ""
                logger.info("Took up the new %s.", self.path)
            except Exception as error:  # whatever is wrong with the new model, the old one works
                self.error = str(error) or repr(error)
                logger.warning("Keeping the old model. %s", self.error)
            self.reloads["refused" if self.error else "loaded"] += 1


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

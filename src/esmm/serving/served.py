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
from esmm.features.drift.watch import LEAST_CALL_ROWS
from esmm.io.model_file import load_model
from esmm.serving.requests import Row, batch_of

SECONDS_BETWEEN_LOOKS = 0.25

logger = logging.getLogger("esmm.serving")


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
        self.lock = threading.Lock()
        blank = dict.fromkeys(model.columns)
        self.score([blank] * LEAST_CALL_ROWS, {})
        del model.drift  # it has compiled its kernels, and starts afresh

    def score(self, rows: list[Row], context: Row) -> NDArray[np.float32]:
        if not rows:
            return np.empty((3, 0), np.float32)
        encoded, sample = self.model.encode_and_sample(*batch_of(rows, context, self.model))
        with self.lock:
            for message in self.model.drift.add(sample, is_request=True):
                logger.warning(message)
        return self.model.score(encoded)

    def alarms(self) -> dict[str, str]:
        """Of the columns that have drifted lately."""
        with self.lock:
            return dict(self.model.drift.alarms)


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

"""The model being served, and its replacement when the file changes."""

import asyncio
import hashlib
import logging
import shutil
import tempfile
from pathlib import Path

import numpy as np

from esmm.errors import EsmmError, ModelFileError
from esmm.features.drift.watch import LEAST_CALL_ROWS
from esmm.io.model_file import load_model
from esmm.model.pipeline import Pipeline, Scores
from esmm.serving.requests import Row, batch_of

POLL_SECONDS = 0.25

logger = logging.getLogger("esmm.serving")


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
        # A first request compiles the kernels. It has a pipeline of its own, so that its blank
        # rows don't count towards drift.
        blank_rows = [dict.fromkeys(model.columns)] * LEAST_CALL_ROWS
        Pipeline(model, logger.warning).score(*batch_of(blank_rows, {}, model), is_request=True)
        self.pipeline = Pipeline(model, on_drift=logger.warning)

    def score(self, rows: list[Row], context: Row) -> Scores:
        if not rows:
            return np.empty((len(self.pipeline.output_names), 0), np.float32)
        return self.pipeline.score(*batch_of(rows, context, self.model), is_request=True)

    def alarms(self) -> dict[str, str]:
        """Return a message for each column that has drifted lately."""
        return self.pipeline.drift.alarms.copy()


class Watched:
    """Reloads the model when its file changes. A request keeps the model that it began with."""

    def __init__(self, path: Path) -> None:
        self.path, self.version = path, _file_version(path)
        self.current, self.error = Served(path), ""
        self.reloads = {"loaded": 0, "refused": 0}

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if (version := _file_version(self.path)) == self.version:
                continue
            self.version = version
            try:
                self.current, self.error = await asyncio.to_thread(Served, self.path), ""
                logger.info("Loaded the new %s.", self.path)
            except Exception as error:  # whatever is wrong with the new model, the old one works
                self.error = str(error) or repr(error)
                logger.warning("Keeping the old model. %s", self.error)
            self.reloads["refused" if self.error else "loaded"] += 1


def _file_version(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

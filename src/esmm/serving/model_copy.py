"""Keeps a local copy of a model in object storage current, for the server to watch."""

import threading
import time
from pathlib import Path
from typing import Any

from esmm.errors import ModelFileError, ObjectStorageError
from esmm.runtime.object_storage import Url
from esmm.serving.served import logger

POLL_SECONDS = 10


class ModelCopy:
    def __init__(self, url: Url, folder: Path) -> None:
        self.url, self.path = url, folder / "model.esmm"
        self._version: Any = None
        self.refresh()

    def follow(self) -> None:
        threading.Thread(target=self._poll, name="esmm-model-copy", daemon=True).start()

    def _poll(self) -> None:
        last_error = ""
        while True:
            time.sleep(POLL_SECONDS)
            try:
                self.refresh()
                last_error = ""
            except (ModelFileError, ObjectStorageError, OSError) as error:
                if last_error != (last_error := str(error)):
                    logger.warning("Keeping the old model. %s", error)

    def refresh(self) -> None:
        if not (info := self.url.info()).is_file:
            raise ModelFileError(f"There is no model file at {self.url}.")
        if (version := (info.size, info.mtime_ns)) != self._version:
            self.url.download(unfinished := self.path.with_suffix(".part"), info)
            unfinished.replace(self.path)
            self._version = version

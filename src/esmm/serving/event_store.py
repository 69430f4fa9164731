"""Keeps acknowledged events, so that a restarted server or a new model gets them again."""

import math
import time
from pathlib import Path

from esmm.errors import SettingsError
from esmm.model.model import Model
from esmm.serving.journal import Journal, StorageError
from esmm.serving.shared import Shared
from esmm.serving.state_folder import StateFolder

# A snapshot is taken each time this share of the journal's limit has been written. A restart
# replays no more than that.
SNAPSHOT_SHARE = 1 / 16
RETRY_SECONDS = 10  # after a failed snapshot, since each attempt holds up /predict for a moment


class EventStore:
    """The journal drops only the batches that every worker has and, with a folder, the snapshot."""

    def __init__(
        self, folder: Path | None, most_bytes: float, shared: Shared, spare: Path | None
    ) -> None:
        """Without a `folder`, several workers share a journal in the temporary folder `spare`."""
        self.folder, self._shared = StateFolder(folder) if folder else None, shared
        path = self.folder.journal if self.folder else spare and spare / "events.sqlite"
        self.journal = Journal(path, most_bytes, shared)
        self._retry_at, self._failure = 0.0, ""

    def size(self) -> int:
        return self.folder.size() if self.folder else self.journal.size

    def restore(self, model: Model, sha256: str) -> int:
        """Give `model` its snapshot, and return the last batch in it, or 0 if it has none."""
        return self.folder.restore(model, sha256, self.journal.last) if self.folder else 0

    def append(self, body: bytes, last_time: float, model: Model, sha256: str) -> None:
        """Store a batch. `model` has every earlier batch in its history, and not yet this one."""
        counters = self._shared.counters
        if self.folder and counters.bytes_since_snapshot > SNAPSHOT_SHARE * self.journal.most_bytes:
            self._take_snapshot(self.folder, model, sha256)
        droppable = min(*self._shared.observed, counters.in_snapshot if self.folder else math.inf)
        counters.bytes_since_snapshot += self.journal.append(body, last_time, int(droppable))

    def _take_snapshot(self, folder: StateFolder, model: Model, sha256: str) -> None:
        if time.monotonic() < self._retry_at:
            raise StorageError(self._failure)
        try:
            folder.save(model, sha256, self.journal.last)
        except (OSError, SettingsError) as error:
            reason = getattr(error, "strerror", None) or str(error).rstrip(".")
            self._failure = f"{folder.snapshot} can't be written: {reason}."
            self._retry_at = time.monotonic() + RETRY_SECONDS
            raise StorageError(self._failure) from None
        counters = self._shared.counters
        counters.in_snapshot, counters.bytes_since_snapshot = self.journal.last, 0

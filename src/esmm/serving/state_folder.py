"""The folder of `serve --state`. It holds the journal, and a snapshot of the live history."""

import json
import os
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import safetensors
import safetensors.numpy

from esmm.history.history import History
from esmm.history.rows import RowSet
from esmm.history.stream import Stream
from esmm.io.history_arrays import Timeline, timeline_arrays, timeline_of
from esmm.io.model_file import FORMAT, checksum
from esmm.model.labelled_rows import history_of
from esmm.model.model import Model
from esmm.runtime.files import atomic_write
from esmm.serving.journal import StorageError


class StateFolder:
    """Only its owner may read its files, since events are personal data."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.journal, self.snapshot = path / "events.sqlite", path / "history.safetensors"
        if path.exists() and not path.is_dir():
            raise StorageError(f"--state needs a folder, and {path} is a file.")
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.journal.exists():
            return
        names = {file.name for file in path.iterdir()} - {"lost+found"}  # a new volume has that
        for name in sorted(names):
            raise StorageError(
                f"{path} holds {name!r}, and no journal of events. Give --state an empty or new "
                "folder."
            )
        self.journal.touch(0o600)
        for folder in path, path.parent:
            _sync(folder)

    def size(self) -> int:
        total = 0
        with suppress(OSError):
            for file in self.path.iterdir():
                with suppress(OSError):  # a temporary file may have gone
                    total += file.stat().st_size
        return total

    def save(self, model: Model, sha256: str, last_batch: int) -> None:
        """Replace the snapshot with the history that `model` has after the batch `last_batch`."""
        history = without_trained_counts(history_of(model))
        arrays = timeline_arrays(Timeline(model.level, history, RowSet()))
        header = {"of": [sha256, FORMAT], "last_batch": last_batch, "sha256": checksum(arrays)}
        with atomic_write(self.snapshot) as file:
            Path(file.name).chmod(0o600)
            file.write(safetensors.numpy.save(arrays, {"esmm_state": json.dumps(header)}))
        _sync(self.path)

    def restore(self, model: Model, sha256: str, last_batch: int) -> int:
        """Give `model` its snapshot, and return the last batch in it, or 0 if it has none.

        `last_batch` is the journal's, which a snapshot can't be ahead of.
        """
        if not self.snapshot.exists():
            return 0
        try:
            with safetensors.safe_open(self.snapshot, "numpy") as file:
                header = json.loads(file.metadata()["esmm_state"])
                if header["last_batch"] > last_batch:
                    raise ValueError("it is of another journal")
                if header["of"] != [sha256, FORMAT]:
                    return 0
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if checksum(arrays) != header["sha256"]:
                raise ValueError("its checksum is wrong")
            stored = timeline_of(arrays, model.encoder, model.goals).history
        except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
            raise StorageError(
                f"{self.snapshot} is damaged, or doesn't match the journal. Remove it, and the "
                "server rebuilds the history from the events that the journal still has."
            ) from error
        assert stored is not None
        model.history = replace(history_of(model), live=stored.live, new_ids=stored.new_ids)
        return int(header["last_batch"])


def without_trained_counts(history: History) -> History:
    """Leave out the large parts of `history` that the model file has, and share the rest."""
    features, lags = (
        history.features,
        history.stream.lags,
    )
    empty = Stream(features.keys, features.outcomes, [0] * len(features.columns), lags)
    empty.settled_until = history.end
    return replace(history, trained=empty, observed=RowSet())


def _sync(folder: Path) -> None:
    """Make the folder's new names outlive a power cut. Windows and some file systems can't."""
    if sys.platform != "win32":
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

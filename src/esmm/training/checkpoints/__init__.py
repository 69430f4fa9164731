"""Checkpoints, from which the same command resumes after it is killed. They hold only data."""

import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from esmm.distributed import current_process_group
from esmm.io.arrays import Arrays
from esmm.runtime import progress
from esmm.runtime.files import atomic_write

MOST_LOST = 0.05  # the share of the run's time so far that a kill may lose
MOST_SAVING = 0.2  # the share of the time between saves that saving may take

_CHECKPOINT_NAME = re.compile(r"esmm-[0-9a-f]{16}-.+")
Result = TypeVar("Result")


class Checkpoints:
    """Saves each stage of a run as a folder of arrays, which is renamed once it is complete.

    Without a `folder`, nothing is saved. `identity` lists everything that the result depends on.
    Checkpoints that were written with another identity are deleted.
    """

    def __init__(
        self, folder: Path | None = None, identity: Mapping[str, str] | None = None
    ) -> None:
        self.folder, self.started = folder, time.monotonic()
        self._due, self.saves = (
            self.started,
            folder is not None and current_process_group().is_leader,
        )
        text = json.dumps(identity, indent=2, sort_keys=True)
        self._prefix = f"esmm-{hashlib.sha256(text.encode()).hexdigest()[:16]}-"
        if folder is not None:
            current_process_group().from_leader(partial(self._claim, folder, text))

    def _claim(self, folder: Path, text: str) -> None:
        """Remove the checkpoints of other runs, and any that were not completed."""
        folder.mkdir(parents=True, exist_ok=True)
        file = folder / "esmm-run.json"
        if file.exists() and file.read_text() != text:
            progress.notice(f"Starting afresh: {_changes(file.read_text(), json.loads(text))}.")
        for entry in folder.iterdir():
            is_current = entry.name.startswith(self._prefix) and entry.suffix != ".part"
            if _CHECKPOINT_NAME.fullmatch(entry.name) and not is_current:
                shutil.rmtree(entry)
        with atomic_write(file) as out:
            out.write(text.encode())

    def stage(
        self,
        name: str,
        make: Callable[[], Result],
        pack: Callable[[Result], Arrays],
        unpack: Callable[[Arrays], Result],
        *,
        is_sharded: bool = False,
    ) -> Result:
        """Load a stage's result if it was saved, and otherwise make it and save it.

        The leader saves it for all workers, unless it `is_sharded`.
        """
        rank = current_process_group().rank
        stored_as = f"{name} of worker {rank}" if is_sharded and rank else name
        if (arrays := self.load(stored_as)) is not None:
            progress.notice(f"Reusing the {name} in {self.folder}.")
            return unpack(arrays)
        result = make()

        def save() -> None:
            if self.saves or is_sharded:
                self.save(stored_as, pack(result))

        if self.folder is not None and result is not None:
            current_process_group().results(save)  # so that all raise one worker's error
        return result

    def is_due(self) -> bool:
        return self.saves and time.monotonic() >= self._due

    def load(self, name: str) -> Arrays | None:
        """A stage's arrays, or None unless every worker finds them."""
        arrays = self._load(name)
        return arrays if all(current_process_group().gather(arrays is not None)) else None

    def _load(self, name: str) -> Arrays | None:
        if not (saved := self._versions(name)):
            return None
        try:
            # The arrays are mapped copy-on-write, since PyTorch refuses read-only arrays.
            arrays = {file.stem: np.asarray(np.load(file, "c")) for file in saved[-1].iterdir()}
            if len(arrays) != arrays.pop("count"):
                raise ValueError
        except (OSError, ValueError, KeyError, EOFError):
            progress.notice(f"The {name} in {self.folder} is damaged, and is made again.")
            return None
        return arrays

    def save(self, name: str, arrays: Arrays) -> None:
        assert self.folder is not None
        began, older = time.monotonic(), self._versions(name)
        version = int(older[-1].suffix[1:]) + 1 if older else 0
        (unfinished := self.folder / f"{self._prefix}{name}.part").mkdir()
        for key, array in (arrays | {"count": np.array(len(arrays) + 1)}).items():
            with (unfinished / f"{key}.npy").open("wb") as file:
                np.save(file, array, allow_pickle=False)
                file.flush()
                os.fsync(file.fileno())
        unfinished.rename(unfinished.with_suffix(f".{version:09}"))
        for folder in older:
            shutil.rmtree(folder)
        now = time.monotonic()
        self._due = now + max(MOST_LOST * (now - self.started), (now - began) / MOST_SAVING)

    def _versions(self, name: str) -> list[Path]:
        if self.folder is None:
            return []
        saved = (path for path in self.folder.iterdir() if path.stem == self._prefix + name)
        return sorted(path for path in saved if path.suffix != ".part")


def _changes(stored: str, identity: Mapping[str, str]) -> str:
    try:
        before: dict[str, Any] = dict(json.loads(stored))
    except (ValueError, TypeError):
        return "the checkpoint's description is damaged"
    names = [name for name in {**identity, **before} if before.get(name) != identity.get(name)]
    # Settings go last, since another --init model brings its own.
    names.sort(key=lambda name: name.startswith("--"))
    return f"{', '.join(names[:5])}{' and more' * (len(names) > 5)} changed since the checkpoint"

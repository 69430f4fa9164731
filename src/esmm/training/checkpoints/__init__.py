"""Saved progress, so that the same command goes on after a kill. It holds only data."""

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
from esmm.runtime.files import whole_file

MOST_LOST = 0.05  # of the time so far
MOST_SAVING = 0.2  # of the time between saves

_OWN = re.compile(r"esmm-[0-9a-f]{16}-.+")
Result = TypeVar("Result")


class Checkpoints:
    """Each stage is a folder of arrays, which gets its name once it is whole.

    Without a `folder`, nothing is saved. `identity` is all that the result depends on.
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
        """Remove what other runs have left, and what was cut short."""
        folder.mkdir(parents=True, exist_ok=True)
        file = folder / "esmm-run.json"
        if file.exists() and file.read_text() != text:
            progress.notice(f"Starting afresh: {_changes(file.read_text(), json.loads(text))}.")
        for entry in folder.iterdir():
            is_current = entry.name.startswith(self._prefix) and entry.suffix != ".part"
            if _OWN.fullmatch(entry.name) and not is_current:
                shutil.rmtree(entry)
        with whole_file(file) as out:
            out.write(text.encode())

    def stage(
        self,
        name: str,
        make: Callable[[], Result],
        pack: Callable[[Result], Arrays],
        unpack: Callable[[Arrays], Result],
    ) -> Result:
        if (arrays := self.load(name)) is not None:
            progress.notice(f"Reusing the {name} in {self.folder}.")
            return unpack(arrays)
        result = make()
        if self.saves and result is not None:
            self.save(name, pack(result))
        return result

    def is_due(self) -> bool:
        return self.saves and time.monotonic() >= self._due

    def load(self, name: str) -> Arrays | None:
        """Workers that don't all see the same folder start the stage afresh."""
        arrays = self._load(name)
        return arrays if all(current_process_group().gather(arrays is not None)) else None

    def _load(self, name: str) -> Arrays | None:
        if not (saved := self._versions(name)):
            return None
        try:
            # Copied on write, since PyTorch takes no array that is read-only.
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
        own = (path for path in self.folder.iterdir() if path.stem == self._prefix + name)
        return sorted(path for path in own if path.suffix != ".part")


def _changes(stored: str, identity: Mapping[str, str]) -> str:
    try:
        before: dict[str, Any] = dict(json.loads(stored))
    except (ValueError, TypeError):
        return "the checkpoint's description is damaged"
    names = [name for name in {**identity, **before} if before.get(name) != identity.get(name)]
    # Settings go last, since another --init model brings its own.
    names.sort(key=lambda name: name.startswith("--"))
    return f"{', '.join(names[:5])}{' and more' * (len(names) > 5)} changed since the checkpoint"

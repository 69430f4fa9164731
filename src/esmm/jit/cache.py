"""Keeping compiled kernels between runs.

Numba writes and reads the files, and this module chooses where. Each kernel and signature has a
folder named by its fingerprint, so no entry can be stale. A checksum guards it, since Numba would
run damaged machine code. An entry is used wherever it is intact, in a read-only folder too.
"""

import hashlib
import os
import secrets
import shutil
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numba

from esmm.jit.fingerprint import fingerprint
from esmm.runtime import progress

_CHECKSUM = "checksum"
_DEFAULT_LOCATORS = "UserProvidedCacheLocator,InTreeCacheLocator,UserWideCacheLocator"

_lock = threading.RLock()  # compiling one kernel may compile another


def keep_between_runs(dispatcher: Any) -> None:
    """The cache is first touched when the kernel is called with new types of arguments."""
    function, compile_or_load = dispatcher.py_func, dispatcher.compile

    def compile_with_cache(signature: Any) -> Any:
        with _lock:
            if signature not in dispatcher.signatures:
                entry = _entry(f"{function.__qualname__}-{fingerprint(function, signature)}")
                Locator.attach(dispatcher, entry)
                # Where the result can't be saved it still runs, and the next run compiles again.
                with suppress(OSError):
                    compile_or_load(signature)
                    if dispatcher.stats.cache_misses[signature]:
                        (entry / _CHECKSUM).write_bytes(_checksum(entry))
            return compile_or_load(signature)

    dispatcher.compile = compile_with_cache


@dataclass
class Locator:
    """What Numba asks of a class that NUMBA_CACHE_LOCATOR_CLASSES names."""

    entry: Path
    _pending: ClassVar[dict[object, Path]] = {}

    @classmethod
    def attach(cls, dispatcher: Any, entry: Path) -> None:
        """Other code's functions go on to the locators that they would have had."""
        cls._pending[dispatcher.py_func] = entry
        before = numba.config.CACHE_LOCATOR_CLASSES
        numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.Locator,{before or _DEFAULT_LOCATORS}"
        try:
            dispatcher.enable_caching()
        finally:
            numba.config.CACHE_LOCATOR_CLASSES = before

    @classmethod
    def from_function(cls, function: object, _file: str) -> "Locator | None":
        return cls(cls._pending.pop(function)) if function in cls._pending else None

    def get_cache_path(self) -> str:
        return os.fspath(self.entry)

    def ensure_cache_path(self) -> None:
        self.entry.mkdir(exist_ok=True)

    def get_source_stamp(self) -> str:
        return self.entry.name

    def get_disambiguator(self) -> str:
        return "0"


def _entry(name: str) -> Path:
    """The first intact entry of this name, or else an empty folder for it."""
    entries = [folder / name for folder in _folders()]
    for entry in entries:
        with suppress(OSError):
            if (entry / _CHECKSUM).read_bytes() == _checksum(entry):
                return entry
    if progress.is_shown():
        _announce_once()
    for entry in entries:
        shutil.rmtree(entry, ignore_errors=True)
        with suppress(OSError):
            entry.mkdir(parents=True)
            return entry
    return entries[0].with_name(secrets.token_hex(8)) / name  # no such folder: nothing is cached


def _folders() -> list[Path]:
    """In Numba's own order: the user's choice, beside the package, the user's cache folder."""
    folders = [Path(numba.config.CACHE_DIR, "esmm")] if numba.config.CACHE_DIR else []
    folders.append(Path(__file__).with_name("__pycache__") / "kernels")
    with suppress(RuntimeError):  # no home folder
        folders.append(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "esmm"))
    return folders


def _checksum(entry: Path) -> bytes:
    """Of Numba's index and data files."""
    contents = (path.read_bytes() for path in sorted(entry.glob("*.nb[ic]")))
    return hashlib.sha256(b"".join(contents)).digest()


@cache
def _announce_once() -> None:
    progress.notice("Compiling kernels for this processor. Later runs start sooner.")

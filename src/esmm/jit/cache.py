"""An on-disk cache of compiled kernels.

Numba writes and reads the files, and this module chooses their folder. Each kernel and signature
has a folder named by its fingerprint, so no entry can be stale. A checksum guards each entry,
because Numba would run damaged machine code. An intact entry is used even in a read-only folder.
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

# The lock is re-entrant because compiling one kernel may compile another.
_lock = threading.RLock()


def enable_disk_cache(dispatcher: Any) -> None:
    """Make a kernel consult the cache whenever it is called with new argument types."""
    function, compile_or_load = dispatcher.py_func, dispatcher.compile

    def compile_with_cache(signature: Any) -> Any:
        with _lock:
            if signature not in dispatcher.signatures:
                entry = _find_or_create_entry(
                    f"{function.__qualname__}-{fingerprint(function, signature)}"
                )
                Locator.attach(dispatcher, entry)
                # If the code can't be saved, it still runs, and the next run compiles it again.
                with suppress(OSError):
                    compile_or_load(signature)
                    if dispatcher.stats.cache_misses[signature]:
                        (entry / _CHECKSUM).write_bytes(_checksum(entry))
            return compile_or_load(signature)

    dispatcher.compile = compile_with_cache


@dataclass
class Locator:
    """A cache locator, with the interface that Numba's NUMBA_CACHE_LOCATOR_CLASSES requires."""

    entry: Path
    _pending: ClassVar[dict[object, Path]] = {}

    @classmethod
    def attach(cls, dispatcher: Any, entry: Path) -> None:
        """Cache this kernel in `entry`. Other packages' functions keep their usual locators."""
        cls._pending[dispatcher.py_func] = entry
        previous = numba.config.CACHE_LOCATOR_CLASSES
        numba.config.CACHE_LOCATOR_CLASSES = f"{__name__}.Locator,{previous or _DEFAULT_LOCATORS}"
        try:
            dispatcher.enable_caching()
        finally:
            numba.config.CACHE_LOCATOR_CLASSES = previous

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


def _find_or_create_entry(name: str) -> Path:
    """Return the first intact cache entry with this name, or else a new empty folder for it."""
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
    # No folder is writable. This path does not exist, so nothing is cached.
    return entries[0].with_name(secrets.token_hex(8)) / name


def _folders() -> list[Path]:
    """List the cache folders in Numba's order: the configured one, the package's, the user's."""
    folders = [Path(numba.config.CACHE_DIR, "esmm")] if numba.config.CACHE_DIR else []
    folders.append(Path(__file__).with_name("__pycache__") / "kernels")
    with suppress(RuntimeError):  # The user may have no home folder.
        folders.append(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "esmm"))
    return folders


def _checksum(entry: Path) -> bytes:
    """Hash the index and data files that Numba wrote for an entry."""
    contents = (path.read_bytes() for path in sorted(entry.glob("*.nb[ic]")))
    return hashlib.sha256(b"".join(contents)).digest()


@cache
def _announce_once() -> None:
    progress.notice("Compiling kernels for this processor. Later runs start sooner.")

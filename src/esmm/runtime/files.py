"""Files that the product writes: atomic outputs and temporary scratch space."""

import itertools
import mmap
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from esmm.errors import FULL_DISK, ObjectStorageError, SettingsError
from esmm.runtime.object_storage import Location, Url

if sys.platform != "win32":
    import fcntl


def check_output(path: Location, inputs: Iterable[Location] = ()) -> None:
    """Refuse an output that can't be written or is one of `inputs`, before any work is done."""
    if isinstance(path, Url):
        is_input = path in inputs
        if not path.exists() and not (bucket := path.at(path.path.parts[0])).exists():
            raise SettingsError(f"Can't write {path}: there is no bucket {bucket}.")
    else:
        if not path.parent.is_dir():
            raise SettingsError(f"Can't write {path}: there is no folder {path.parent}.")
        if not os.access(path.resolve().parent, os.W_OK):
            raise SettingsError(f"Can't write {path}: its folder is read-only.")
        files = (source for source in inputs if isinstance(source, Path) and source.exists())
        is_input = path.exists() and any(map(path.samefile, files))
    if path.exists() and not path.is_file():
        raise SettingsError(f"Can't write {path}: it is a folder or a device. Name a file.")
    if is_input:
        raise SettingsError(f"Can't write {path}: it is an input of this run. Choose another name.")


def unused_path(path: Path) -> Path:
    """Return `path`, with a number added if it exists, so that a default name replaces nothing.

    If the folder is read-only, the result lies in a new temporary folder instead.
    """
    folder = path.parent if os.access(path.parent, os.W_OK) else Path(tempfile.mkdtemp())
    names = (
        f"{path.stem}{f'-{number}' * (number > 1)}{path.suffix}" for number in itertools.count(1)
    )
    return next(folder / name for name in names if not os.path.lexists(folder / name))


def atomic_write(path: Location) -> AbstractContextManager[BinaryIO]:
    """Write a file or an object, which replaces `path` only once it is whole."""
    return _uploading(path) if isinstance(path, Url) else _replacing(path)


@contextmanager
def _uploading(url: Url) -> Iterator[BinaryIO]:
    folder = Path(tempfile.gettempdir())
    with _naming_full_disk(folder), tempfile.TemporaryFile() as file:
        yield file
        try:
            url.upload(file)
        except ObjectStorageError as error:  # The run may have taken hours.
            with tempfile.NamedTemporaryFile(suffix=f"-{url.path.name}", delete=False) as kept:
                file.seek(0)
                shutil.copyfileobj(file, kept)
            raise ObjectStorageError(f"{error} The output is kept as {kept.name}.") from None


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    check_output(path)
    target = path.resolve()
    _remove_abandoned(target.parent)
    with _naming_full_disk(path), _locked_temporary_file(target.parent) as temporary:
        with temporary.open("wb") as file:
            if target.exists():
                temporary.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)


@contextmanager
def _locked_temporary_file(folder: Path) -> Iterator[Path]:
    """Create a hidden file and hold a lock on it, which shows that its writer is still running.

    The system releases the lock however the process ends, so an unlocked file is abandoned.
    """
    while True:
        temporary = folder / f".esmm-{secrets.token_hex(6)}.part"
        try:
            with temporary.open("xb") as file:
                if sys.platform == "win32":  # Windows can't remove or rename an open file.
                    file.close()
                else:
                    # Where locks don't work, no other run removes the file either.
                    with suppress(OSError):
                        fcntl.flock(file, fcntl.LOCK_EX)
                # Another run may have removed the file just before it was locked.
                if temporary.exists():
                    yield temporary
                    return
        finally:
            temporary.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    """Remove the temporary files that killed runs have left in `folder`."""
    for temporary in folder.glob(f".esmm-{'[0-9a-f]' * 12}.part"):
        with suppress(OSError), ExitStack() as stack:
            if sys.platform != "win32":
                fcntl.flock(
                    stack.enter_context(temporary.open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB
                )
            temporary.unlink()


class Scratch(ExitStack):
    """Temporary disk space for one run. Its files are unnamed, so even a kill leaves none."""

    def __init__(self, parent: Path | None) -> None:
        super().__init__()
        self.parent = parent or Path(tempfile.gettempdir())
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        self.enter_context(_naming_full_disk(self.parent))

    def file(self) -> BinaryIO:
        return self.enter_context(tempfile.TemporaryFile(dir=self.parent))

    def unused_name(self) -> Path:
        """Return a path at which a library may create a folder. It is removed on exit."""
        folder = self.parent / f"esmm-{secrets.token_hex(6)}"
        self.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder


def memory_map(file: BinaryIO) -> mmap.mmap | bytes:
    """Memory-map what has been written to `file`. The map stays valid after the file is closed."""
    file.flush()
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b""


@contextmanager
def _naming_full_disk(path: Path) -> Iterator[None]:
    """Add `path` to a failed write's error, so that the user knows which disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno in FULL_DISK and error.filename is None:
            error.filename = str(path)
        raise

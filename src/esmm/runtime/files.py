"""Files that the product writes: outputs that appear whole or not at all, and scratch space."""

import errno
import itertools
import mmap
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from esmm.errors import SettingsError

if sys.platform != "win32":
    import fcntl


def check_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any work is done, an output that can't be written or is one of `inputs`."""
    if not path.parent.is_dir():
        raise SettingsError(f"Can't write {path}: there is no folder {path.parent}.")
    if not os.access(path.resolve().parent, os.W_OK):
        raise SettingsError(f"Can't write {path}: its folder is read-only.")
    if not path.exists():
        return
    if not path.is_file():
        raise SettingsError(f"Can't write {path}: it is a folder or a device. Name a file.")
    if any(source.exists() and path.samefile(source) for source in inputs):
        raise SettingsError(f"Can't write {path}: it is an input of this run. Choose another name.")


def free_name(path: Path) -> Path:
    """For a file that the user didn't name: `path`, numbered if need be, so nothing is replaced."""
    folder = path.parent if os.access(path.parent, os.W_OK) else Path(tempfile.mkdtemp())
    names = (f"{path.stem}{f'-{n}' * (n > 1)}{path.suffix}" for n in itertools.count(1))
    return next(folder / name for name in names if not os.path.lexists(folder / name))


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Write beside `path`, and take its place only once everything is on disk."""
    check_output(path)
    target = path.resolve()
    _remove_abandoned(target.parent)
    with _blamed_on(path), _partial_file(target.parent) as partial:
        with partial.open("wb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)


@contextmanager
def _partial_file(folder: Path) -> Iterator[Path]:
    """A new hidden file. Its lock shows that the writer lives: not even a kill leaves one held."""
    while True:
        partial = folder / f".esmm-{secrets.token_hex(6)}.part"
        try:
            with partial.open("xb") as file:
                if sys.platform == "win32":  # where an open file can't be removed, nor renamed
                    file.close()
                else:
                    with suppress(OSError):  # without locks, no run removes it either
                        fcntl.flock(file, fcntl.LOCK_EX)
                if partial.exists():  # or another run removed it just before it was locked
                    yield partial
                    return
        finally:
            partial.unlink(missing_ok=True)


def _remove_abandoned(folder: Path) -> None:
    for partial in folder.glob(f".esmm-{'[0-9a-f]' * 12}.part"):
        with suppress(OSError), ExitStack() as stack:
            if sys.platform != "win32":
                fcntl.flock(stack.enter_context(partial.open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
            partial.unlink()


class Scratch(ExitStack):
    """Disk space for one run. Its files have no names, so not even a kill leaves them behind."""

    def __init__(self, parent: Path | None) -> None:
        super().__init__()
        self.parent = parent or Path(tempfile.gettempdir())
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        self.enter_context(_blamed_on(self.parent))

    def file(self) -> BinaryIO:
        return self.enter_context(tempfile.TemporaryFile(dir=self.parent))

    def unused_name(self) -> Path:
        """For a library that makes its own folder, if it needs one."""
        folder = self.parent / f"esmm-{secrets.token_hex(6)}"
        self.callback(shutil.rmtree, folder, ignore_errors=True)
        return folder


def mapped(file: BinaryIO) -> mmap.mmap | bytes:
    """What was written to `file`, without loading it. The map outlives the file."""
    file.flush()
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b""


@contextmanager
def _blamed_on(path: Path) -> Iterator[None]:
    """A failed write carries no path, and the user must know which disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and error.filename is None:
            error.filename = str(path)
        raise

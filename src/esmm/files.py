"""Files that the product writes: outputs that appear whole or not at all, and scratch space."""

import errno
import itertools
import mmap
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from esmm.errors import SettingsError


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
    partial = target.with_name(f".esmm-{secrets.token_hex(6)}.part")
    try:
        with _blamed_on(path), partial.open("xb") as file:
            if target.exists():
                partial.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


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

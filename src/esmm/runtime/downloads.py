"""Local copies of the objects that a run reads, so that each is downloaded once.

A listing becomes a tree of empty files. Folders and globs are then expanded as on a local disk, and
only the files that they select are downloaded.
"""

import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any

from esmm.distributed import current_process_group
from esmm.errors import EsmmError, ObjectStorageError
from esmm.runtime.object_storage import Location, Url
from esmm.runtime.url_names import naming_by_url, with_urls

if sys.platform != "win32":
    import fcntl

DOWNLOADS_AT_ONCE = 8
# The folders that mark a Delta, Iceberg or Hudi table, whose other files are not all current.
_DELTA_LOG, _OTHER_TABLES = "_delta_log", ("metadata", ".hoodie")

_current = ContextVar["Downloads | None"]("downloads", default=None)


class Downloads:
    """The copy of s3://bucket/key is `folder`/s3/bucket/key."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._listed: set[Url] = set()
        self._objects: dict[Path, tuple[Url, Any]] = {}  # by their copies, with Arrow's FileInfo

    def local_path(self, url: Url) -> Path:
        """Return the local file, folder or glob that stands for `url`, without downloading it."""
        is_pattern = re.compile(r"[*?[]").search
        base = url.at(PurePosixPath(*takewhile(lambda part: not is_pattern(part), url.path.parts)))
        self._list(base)
        return self._copy_of(url)

    def fetch_tables_around(self, files: Iterable[Path]) -> None:
        """Copy what is needed to tell whether `files` are current parts of a lakehouse table."""
        urls = [self._objects[file][0] for file in files if file in self._objects]
        for folder in {url.at(parent) for url in urls for parent in list(url.path.parents)[:-1]}:
            with suppress(ObjectStorageError):  # A user may be denied the parents of a prefix.
                self._list(folder.at(folder.path / _DELTA_LOG))
                for name in _OTHER_TABLES:
                    self._list(folder.at(folder.path / name), recursive=False)
        self.fetch([path for path in self._objects if _DELTA_LOG in path.parts])

    def fetch(self, paths: Iterable[Path]) -> None:
        """Download those of `paths` that stand for objects, unless they are here already."""
        if not (wanted := [path for path in paths if path in self._objects]):
            return
        with (self.folder / "lock").open("w") as lock:
            if sys.platform != "win32":  # The workers of one machine share the folder.
                fcntl.flock(lock, fcntl.LOCK_EX)
            with ThreadPoolExecutor(DOWNLOADS_AT_ONCE) as threads:
                list(threads.map(self._download, wanted))

    def url_of(self, path: Path) -> Location:
        """Return the URL that a local path stands for, or else that path."""
        if not path.is_relative_to(self.folder):
            return path
        scheme, *parts = path.relative_to(self.folder).parts
        return Url(f"{scheme}://{PurePosixPath(*parts)}")

    def _list(self, url: Url, *, recursive: bool = True) -> None:
        if self._listed & {url, *map(url.at, url.path.parents)}:
            return
        self.folder.mkdir(mode=0o700, exist_ok=True)
        objects = {url.at(info.path): info for info in url.objects(recursive=recursive)}
        self._listed |= {url} if recursive else set()
        copies = {self._copy_of(each): (each, info) for each, info in objects.items()}
        for folder in {copy.parent for copy in copies}:
            folder.mkdir(parents=True, exist_ok=True)
        for copy, listed in copies.items():
            if not copy.is_dir():  # Some tools mark a folder with an empty object of its name.
                copy.touch()
                self._objects.setdefault(copy, listed)

    def _download(self, copy: Path) -> None:
        url, info = self._objects[copy]
        if copy.stat().st_size != info.size:
            url.download(unfinished := self.folder / secrets.token_hex(8), info)
            unfinished.replace(copy)

    def _copy_of(self, url: Url) -> Path:
        if ".." in url.path.parts:
            raise ObjectStorageError(f"{url} can't be read, since a part of its key is '..'.")
        return self.folder / url.scheme / url.path


def current_downloads() -> Downloads:
    downloads = _current.get()
    assert downloads is not None, "URLs are read only within `keeping_downloads`."
    return downloads


def fetch(files: Collection[Path]) -> None:
    """Download those of a log's files that stand for objects."""
    if downloads := _current.get():
        for file in files:  # A reader may need a file beside those that were named.
            if isinstance(url := downloads.url_of(file), Url) and not file.exists():
                downloads.local_path(url)
        downloads.fetch_tables_around(files)
        downloads.fetch(files)


def fetched(file: Location) -> Path:
    """Return a local file as it is, and download an object."""
    if isinstance(file, Path):
        return file
    downloads = current_downloads()
    downloads.fetch([copy := downloads.local_path(file)])
    return copy


@contextmanager
def keeping_downloads(parent: Path | None = None) -> Iterator[None]:
    """Keep the block's downloads in a temporary folder. A machine's workers share one."""
    group, outer = current_process_group(), _current.get()
    name = f"esmm-{secrets.token_hex(6)}"
    folder = outer.folder if outer else Path(parent or tempfile.gettempdir(), name).resolve()
    downloads = Downloads(group.gather(folder)[group.rank - group.local_rank])
    with ExitStack() as stack:
        if outer and outer.folder == downloads.folder:
            downloads = outer
        elif not group.local_rank:
            stack.callback(shutil.rmtree, downloads.folder, ignore_errors=True)
        stack.enter_context(naming_by_url(downloads.folder))
        stack.callback(_current.reset, _current.set(downloads))
        try:
            yield
        except EsmmError as error:
            error.args = (with_urls(str(error)),)
            raise
        group.gather(None)  # The folder stays until every worker has done with it.

"""Objects at s3:// and gs:// URLs, through Arrow's file systems and the user's own credentials."""

import io
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path, PurePosixPath
from types import SimpleNamespace
from typing import Any, BinaryIO

from esmm.errors import FULL_DISK, ObjectStorageError, SettingsError

CHUNK_BYTES = 32 << 20
_SCHEME = re.compile(r"(s3|gs):/+", re.IGNORECASE)  # a Path keeps only one of the slashes


class Url(str):
    """A URL, with those methods of `Path` that the checks of an output need."""

    @property
    def scheme(self) -> str:
        return self.partition("://")[0]

    @property
    def path(self) -> PurePosixPath:
        """The bucket and the key."""
        return PurePosixPath(self.partition("://")[2])

    @property
    def suffix(self) -> str:
        return self.path.suffix

    def at(self, path: str | PurePosixPath) -> "Url":
        return Url(f"{self.scheme}://{path}")

    def resolve(self) -> "Url":
        return self

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        return bool(self.info().is_file)

    def is_dir(self) -> bool:
        from pyarrow.fs import FileType

        return bool(self.info().type == FileType.Directory)

    def stat(self) -> SimpleNamespace:
        info = self.info()
        return SimpleNamespace(st_size=info.size, st_mtime_ns=info.mtime_ns)

    def open(self, _mode: str) -> BinaryIO:
        """Open the object for reading."""
        with self._access("read") as store:
            return io.BufferedReader(store.open_input_file(str(self.path)))

    def info(self) -> Any:
        with self._access("reach") as store:
            return store.get_file_info(str(self.path))

    def objects(self, *, recursive: bool = True) -> list[Any]:
        """List the object at this URL, or else those under it, as Arrow's `FileInfo`."""
        from pyarrow.fs import FileSelector, FileType

        if (info := self.info()).type != FileType.Directory:
            return [info] * info.is_file
        with self._access("list") as store:
            under = FileSelector(str(self.path), recursive=recursive)
            return [info for info in store.get_file_info(under) if info.is_file]

    def download(self, target: Path, listed: Any) -> None:
        """Copy the object, which must still be the version that was `listed`."""
        with (
            self._access("read") as store,
            store.open_input_file(str(self.path)) as source,
            target.open("wb") as file,
        ):
            while chunk := source.read_buffer(CHUNK_BYTES):
                file.write(chunk)
        # Each chunk is a request of its own, so they could come from different versions.
        if _version(self.info()) != _version(listed):
            raise ObjectStorageError(f"{self} changed while it was read. Run this again.")

    def upload(self, file: BinaryIO) -> None:
        """Store `file`. The object appears only once the service has all of it."""

        def copy() -> None:
            with (
                self._access("write") as store,
                store.open_output_stream(str(self.path), compression=None) as target,
            ):
                while chunk := file.read(CHUNK_BYTES):
                    target.write(chunk)
                    target.flush()  # or the chunks would queue up in memory

        # Arrow can't abort an upload: closing the stream publishes whatever was written. Ctrl-C
        # interrupts only the main thread, so in another one the stream is never closed early.
        file.seek(0)
        with ThreadPoolExecutor(1) as thread:
            thread.submit(copy).result()

    @contextmanager
    def _access(self, verb: str) -> Iterator[Any]:
        import pyarrow as pa

        # A client reads its endpoint and credentials when it is made.
        variables = (item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_")))
        try:
            yield _file_system(self.scheme, self.path.parts[0], frozenset(variables))
        except (OSError, pa.ArrowException) as error:
            if isinstance(error, MemoryError) or getattr(error, "errno", None) in FULL_DISK:
                raise
            raise ObjectStorageError(
                f"Can't {verb} {self}: {str(error).rstrip('. ')}. Check the URL, the credentials "
                "and the connection."
            ) from None


Location = Path | Url


def location(name: str | os.PathLike[str]) -> Location:
    """Read a user's name for a file as a URL or a local path."""
    if not (scheme := _SCHEME.match(text := os.fspath(name))):
        return Path(name)
    path = PurePosixPath(text[scheme.end() :])
    if not (path.parts and re.fullmatch(r"[\w.-]+", path.parts[0])):
        # The URL is not shown. It may hold a secret, which would also be stored with the settings.
        raise SettingsError(
            f"A URL must begin with a bucket's name, as in {scheme[1]}://bucket/key. Credentials "
            "go in the environment or in the service's own configuration files."
        )
    return Url(f"{scheme[1].lower()}://{path}")


@cache
def _file_system(scheme: str, bucket: str, _variables: frozenset[tuple[str, str]]) -> Any:
    from pyarrow import fs

    if scheme == "gs":  # By default, it would retry for a quarter of an hour.
        return fs.GcsFileSystem(retry_time_limit=timedelta(minutes=1))
    return fs.FileSystem.from_uri(f"s3://{bucket}")[0]  # This finds the bucket's region.


def _version(info: Any) -> tuple[int | None, int]:
    """A listing may give fractions of a second, and a single object's header never does."""
    return info.size, (info.mtime_ns or 0) // 10**9

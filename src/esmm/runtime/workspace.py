"""What every run sets up: its progress display, its scratch space and a folder for downloads."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from esmm.runtime import progress
from esmm.runtime.downloads import keeping_downloads
from esmm.runtime.files import Scratch


class RunSettings(Protocol):
    @property
    def quiet(self) -> bool: ...

    @property
    def scratch(self) -> Path | None: ...


@contextmanager
def workspace(settings: RunSettings) -> Iterator[Scratch]:
    with (
        progress.shown(not settings.quiet),
        Scratch(settings.scratch) as scratch,
        keeping_downloads(scratch.parent),
    ):
        yield scratch

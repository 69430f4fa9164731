"""Messages name a downloaded object by its URL, since the user doesn't know its local copy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_folders: list[Path] = []  # A new thread would not see a context variable.


@contextmanager
def naming_by_url(folder: Path) -> Iterator[None]:
    """Within the block, `with_urls` knows that `folder` holds downloads."""
    _folders.append(folder)
    try:
        yield
    finally:
        _folders.remove(folder)


def with_urls(message: str) -> str:
    """Replace the paths of local copies in a message with their URLs."""
    for folder in tuple(_folders):
        message = re.sub(rf"{re.escape(str(folder))}[/\\](s3|gs)[/\\]", r"\1://", message)
    return message

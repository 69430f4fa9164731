"""Knowing a file or frame again, also once rows have been added to the file's end."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from esmm.data.log import Log
from esmm.data.readers.frames import FramePart
from esmm.data.readers.part import Part
from esmm.data.readers.workbook import SheetPart


class Fingerprint(NamedTuple):
    size: int  # bytes
    sha256: str
    rows: int


def fingerprints(log: Log, known: Sequence[Fingerprint] = ()) -> list[tuple[Fingerprint, int]]:
    """Each part's, and how many of its first rows are `known`. The log must have been read."""
    rows_of = {(size, digest): rows for size, digest, rows in known}
    found = []
    for part, rows in zip(log.parts, log.part_rows, strict=True):
        beginnings = list(digests(part, {size for size, _ in rows_of}))
        seen = max(rows_of.get(beginning, 0) for beginning in beginnings)
        found.append((Fingerprint(*beginnings[-1], rows), min(seen, rows)))
    return found


def digests(part: Part, sizes: Collection[int] = ()) -> Iterator[tuple[int, str]]:
    """Of the first so many bytes, for each of `sizes`, and last of them all."""
    digest, done, cuts = hashlib.sha256(), 0, sorted(sizes, reverse=True)
    for block in _blocks(part):
        while cuts and cuts[-1] <= done + len(block):
            (beginning := digest.copy()).update(block[: cuts[-1] - done])
            yield cuts.pop(), beginning.hexdigest()
        digest.update(block)
        done += len(block)
    yield done, digest.hexdigest()


def _blocks(part: Part) -> Iterator[bytes]:
    if isinstance(part, FramePart):
        yield from (batch.serialize().to_pybytes() for batch in part.read(part.columns))
        return
    # The sheets of one workbook share a file.
    with part.open_bytes() if isinstance(part, SheetPart) else part.path.open("rb") as file:
        yield from iter(partial(file.read, 1 << 22), b"")

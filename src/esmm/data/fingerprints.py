"""Content hashes that recognise a file or frame, even after rows have been appended to it."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from esmm.data.log import Log
from esmm.data.readers.part import Part
from esmm.data.readers.workbook import SheetPart


class Fingerprint(NamedTuple):
    """The size, hash and row count of one part of a log."""

    size: int  # bytes
    sha256: str
    rows: int


def fingerprints(log: Log, known: Sequence[Fingerprint] = ()) -> list[tuple[Fingerprint, int]]:
    """Return each part's fingerprint, and how many of its leading rows a `known` one covers.

    The log must already have been read, so that its row counts are exact.
    """
    known_rows = {(size, digest): rows for size, digest, rows in known}
    results = []
    for part, rows in zip(log.parts, log.part_rows, strict=True):
        prefixes = list(digests(part, {size for size, _ in known_rows}))
        seen_rows = max(known_rows.get(prefix, 0) for prefix in prefixes)
        results.append((Fingerprint(*prefixes[-1], rows), min(seen_rows, rows)))
    return results


def digests(part: Part, sizes: Collection[int] = ()) -> Iterator[tuple[int, str]]:
    """Yield the size and SHA-256 of each prefix that `sizes` names, then of the whole part."""
    digest, offset, pending_sizes = hashlib.sha256(), 0, sorted(sizes, reverse=True)
    for block in _blocks(part):
        while pending_sizes and pending_sizes[-1] <= offset + len(block):
            (prefix := digest.copy()).update(block[: pending_sizes[-1] - offset])
            yield pending_sizes.pop(), prefix.hexdigest()
        digest.update(block)
        offset += len(block)
    yield offset, digest.hexdigest()


def _blocks(part: Part) -> Iterator[bytes]:
    if not hasattr(part, "path"):
        yield from (batch.serialize().to_pybytes() for batch in part.read(part.columns))
        return
    # The sheets of a workbook share a file, so each is hashed by its own text.
    with part.open_bytes() if isinstance(part, SheetPart) else part.path.open("rb") as file:
        yield from iter(partial(file.read, 1 << 22), b"")

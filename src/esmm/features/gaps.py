"""How many of each column's values a model can't use, since they are unseen or missing.

Shares come in the order of the encoder's fields, and then of its numbers.
"""

from collections.abc import Container
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from esmm.features.encoded import Encoded, chunks
from esmm.features.encoder import UNKNOWN, Encoder
from esmm.jit import kernel

SAMPLE = 200_000  # rows
LEAST_ROWS = 100
LEAST_RISE, LEAST_ODDS_RATIO = 0.1, 3

Counts = NDArray[np.int64]
Floats = NDArray[np.float64]


def gap_counts(encoder: Encoder, encoded: Encoded) -> Floats:
    """In rows. A list counts by the share of its ids that are unseen, and wholly if it is empty."""
    unusable = (encoded.codes == UNKNOWN) | (encoded.codes == encoder.missing_codes)
    counts = [unusable.sum(axis=0)]
    for table in encoded.lists:
        lists = table if table.owners is None else table.take(np.arange(encoded.rows))[0]
        unseen = np.diff(np.append(0, (lists.codes == UNKNOWN).cumsum())[lists.offsets])
        lengths = np.diff(lists.offsets)
        shares = np.where(lengths, unseen / np.maximum(lengths, 1), 1).reshape(-1, lists.fields)
        counts.append((shares if lists.owners is None else shares[lists.owners]).sum(axis=0))
    return np.concatenate([*counts, np.isnan(encoded.numbers).sum(axis=0)], dtype=np.float64)


def gap_shares(encoder: Encoder, encoded: Encoded) -> Floats:
    rows = np.arange(0, encoded.rows, encoded.rows // SAMPLE + 1)
    pieces = (encoded.take(rows[at]) for at in chunks(len(rows), 4096))
    return np.asarray(np.sum([gap_counts(encoder, piece) for piece in pieces], axis=0) / len(rows))


def usual_gaps(encoder: Encoder, encoded: Encoded, folds: NDArray[np.uint8]) -> list[float]:
    """The shares that held-out rows have: to them, a value of one fold alone is unseen."""
    shares = gap_shares(encoder, encoded)
    for column, (_, counts) in enumerate(recurring(encoder, encoded, folds)):
        field = encoder.singles[column]
        counts[max(field.missing_code, UNKNOWN)] = 0
        shares[column] = 1 - counts.sum() / encoded.rows
    return list(map(float, shares))


def recurring(
    encoder: Encoder, encoded: Encoded, folds: NDArray[np.uint8]
) -> list[tuple[Counts, Counts]]:
    """For each field, how many rows each known value has, and the same with 0 if in one fold."""
    ends = np.cumsum([0, *(field.size for field in encoder.singles)])
    counts, seen_in = np.zeros(ends[-1], np.int64), np.zeros(ends[-1], np.uint16)
    _count(encoded.codes, folds, ends, counts, seen_in)
    counts[ends[:-1] + UNKNOWN] = 0
    across = counts * (np.bitwise_count(seen_in) > 1)
    return [(counts[start:end], across[start:end]) for start, end in pairwise(ends)]


@kernel
def _count(
    codes: NDArray[np.int32],
    folds: NDArray[np.uint8],
    starts: Counts,
    counts: Counts,
    seen_in: NDArray[np.uint16],
) -> None:
    for row, fold in enumerate(folds):
        for field in range(codes.shape[1]):
            entry = starts[field] + codes[row, field]
            counts[entry] += 1
            seen_in[entry] |= 1 << fold


class GapWatch:
    """Running shares, held against the usual ones. Past `memory` rows, the oldest fade."""

    def __init__(self, encoder: Encoder, usual: list[float], memory: float = np.inf) -> None:
        self.encoder, self.usual, self.memory = encoder, np.array(usual), memory
        self.names = [f.role.name for f in encoder.fields] + [s.role.name for s in encoder.scales]
        for at, field in enumerate(encoder.fields) if usual else ():
            if field.aspect == "weekday":  # a short log lacks some; the hour tells of missing times
                self.usual[at] = 1
        self.counts = np.zeros((2, len(self.names)))
        self.gaps, self.rows = self.counts

    def add(self, encoded: Encoded, once: Container[str] = ()) -> None:
        """The columns `once` are the same in all these rows, and count as one row."""
        weight = np.array([1 / encoded.rows if name in once else 1 for name in self.names])
        self.gaps += weight * gap_counts(self.encoder, encoded)
        self.rows += weight * encoded.rows
        self.counts *= np.minimum(1, self.memory / self.rows)

    def shares(self) -> dict[str, tuple[float, float]]:
        """For each column, the share now and the usual one, where it has risen most."""
        now = self.gaps / np.maximum(self.rows, 1)
        order = np.argsort(now - self.usual) if len(self.usual) else ()
        return {self.names[at]: (float(now[at]), float(self.usual[at])) for at in order}

    def alarms(self) -> dict[str, str]:
        """A message for each column whose share is far above the usual one."""
        if not len(usual := self.usual):
            return {}
        now = self.gaps / np.maximum(self.rows, 1)
        far = (now > usual + LEAST_RISE) & (
            now * (1 - usual) > LEAST_ODDS_RATIO * usual * (1 - now)
        )
        return {
            self.names[
                at
            ]: f"Column {self.names[at]!r} is unseen or missing in {now[at]:.0%} of the "
            f"rows, and was in {usual[at]:.0%} at validation. Check what writes it."
            for at in np.flatnonzero(far & (self.rows >= LEAST_ROWS))
        }

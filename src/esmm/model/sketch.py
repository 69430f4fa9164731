"""A bounded sample of the training rows' hashes, by which those rows are recognised later.

It is a bottom-k sketch: it counts the rows with each of the smallest hashes. Any other log is
sampled by the same bound, so a row that both hold is in both samples or in neither.
"""

import base64
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, field_validator

from esmm.features.encoded import Encoded, Rows, chunks
from esmm.features.encoder import Encoder
from esmm.features.hashes import Hashes, mixed
from esmm.features.shards import own_chunks, process_group_of
from esmm.impressions.funnel import Labels
from esmm.jit import kernel

MOST_HASHES, LARGEST_HASH = 4096, 2**32 - 1
MOST_COUNT = 2**16 - 1  # counts saturate here
HASHED_ROWS = 16_384  # rows at a time, so that the work stays in the cache
_ENTRY = np.dtype([("hash", "<u4"), ("rows", "<u2"), ("clicks", "<u2")])

RowHashes = NDArray[np.uint32]
Entries = NDArray[Any]  # of `_ENTRY`, in the order of their hashes


class RowSketch(BaseModel):
    """The sketch, and what is needed to hash rows as the first model did.

    A row's hash must survive updates, which add ids and replace side tables. So it leaves out the
    side tables' columns, and treats an id that came later as unknown.
    """

    sizes: list[int]  # each field's size in the first model; 0 for a side table's field
    numbers: list[bool]  # whether each number is hashed
    timed: bool  # whether the impression's time is hashed
    rows: int = 0  # the number of rows that were sampled from
    packed: str = ""  # the entries, in base64

    @field_validator("packed")
    @classmethod
    def _check_entries(cls, packed: str) -> str:
        _unpacked(packed)
        return packed

    @classmethod
    def empty(cls, encoder: Encoder, *, timed: bool) -> Self:
        return cls(
            sizes=[field.size * (field.role.side is None) for field in encoder.fields],
            numbers=[scale.role.side is None for scale in encoder.scales],
            timed=timed,
        )

    @property
    def entries(self) -> Entries:
        return _unpacked(self.packed)

    def with_rows(
        self, encoded: Encoded, labels: Labels, chosen: NDArray[np.bool_] | None = None
    ) -> Self:
        """The sketch once the `chosen` rows, by default all, have been learned too."""
        learned = self.entries
        entries = learned[:0]
        for own in own_chunks(encoded.codes):
            taken = own if chosen is None else own[chosen[own]]
            hashes = self._hashes_of(encoded, labels.time, taken)
            entries = _counted(entries, hashes, labels.click[taken], _bound(learned))
        entries = _merged([learned, *process_group_of(encoded.codes).gather(entries)])
        rows = self.rows + (encoded.rows if chosen is None else int(np.count_nonzero(chosen)))
        packed = base64.b64encode(entries.tobytes()).decode()
        return self.model_copy(update={"rows": rows, "packed": packed})

    def sample(
        self, hashes: Iterable[RowHashes], click: NDArray[np.bool_]
    ) -> tuple[Entries, Entries]:
        """The entries of other rows, and the sketch's, both up to the same bound."""
        learned = self.entries
        other = _counted(learned[:0], hashes, click, _bound(learned))
        return other, learned[learned["hash"] <= _bound(other)]

    def hashes(self, encoded: Encoded, time: NDArray[np.float64]) -> Iterator[RowHashes]:
        """Yield the rows' hashes in chunks."""
        for chunk in chunks(encoded.rows):
            yield from self._hashes_of(encoded, time, np.r_[chunk])

    def _hashes_of(
        self, encoded: Encoded, time: NDArray[np.float64], all_rows: Rows
    ) -> Iterator[RowHashes]:
        """A list is hashed by its length and its first id."""
        singles = len(self.sizes) - sum(table.fields for table in encoded.lists)
        sizes = np.array(self.sizes, np.uint32)
        count = 2 * len(sizes) + len(self.numbers)
        factors = mixed(np.arange(1, count + 1, dtype=np.uint64)) | np.uint64(1)
        code_factors, length_factors, number_factors = np.split(
            factors, [len(sizes), 2 * len(sizes)]
        )
        length_factors, number_factors = (
            length_factors * (sizes > 0),
            number_factors * np.array(self.numbers, bool),
        )
        no_limits = np.full(count, LARGEST_HASH, np.uint32)

        for rows in (all_rows[chunk] for chunk in chunks(len(all_rows), HASHED_ROWS)):
            # An update may encode a group that is no feature, in front of the features.
            codes = encoded.codes.take(rows, axis=0)[:, encoded.codes.shape[1] - singles :]
            # NaN has many bit patterns.
            numbers = np.fmin(encoded.numbers.take(rows, axis=0), np.float32(np.inf))
            terms: list[tuple[NDArray[Any], NDArray[np.uint32], Hashes]]
            terms = [(codes, sizes, code_factors), (numbers, no_limits, number_factors)]
            end = singles
            for table in encoded.lists:
                fields = slice(end, end := end + table.fields)
                if table.owners is None and table.entries:
                    lists, bags = table.bags(0, rows)
                    starts = lists.offsets[bags := np.add.outer(bags, np.arange(table.fields))]
                    lengths = (lists.offsets[bags + 1] - starts).astype(np.int32)
                    firsts = lists.codes.take(starts, mode="clip") if lists.entries else lengths
                    terms.append((firsts * (lengths > 0), sizes[fields], code_factors[fields]))
                    terms.append((lengths, no_limits, length_factors[fields]))
            hashes = np.zeros(len(codes), np.uint64)
            for cells, limits, weights in terms:
                # The copy is writable and contiguous, so the kernel is compiled once.
                _add_weighted(cells.copy().view(np.uint32), limits, weights, hashes)
            if self.timed:  # to the second, which every format keeps
                hashes += mixed(np.fmin(np.floor(time[rows]), np.inf).view(np.uint64))
            yield (mixed(hashes) >> np.uint64(32)).astype(np.uint32)


def _counted(
    entries: Entries,
    pieces: Iterable[RowHashes],
    click: NDArray[np.bool_],
    bound: int,
) -> Entries:
    """`entries`, with the rows whose hashes are within `bound` counted in."""
    waiting, end = list[Entries](), 0
    for hashes in pieces:
        chunk = slice(end, end := end + len(hashes))
        rows = np.flatnonzero(hashes <= min(bound, _bound(entries)))
        sampled = np.ones(len(rows), _ENTRY)
        sampled["hash"], sampled["clicks"] = hashes[rows], click[chunk][rows]
        waiting.append(sampled)
        if sum(map(len, waiting)) > MOST_HASHES:
            entries, waiting = _merged([entries, *waiting]), []
    return _merged([entries, *waiting])


@kernel
def _add_weighted(
    cells: NDArray[np.uint32], limits: NDArray[np.uint32], weights: Hashes, sums: Hashes
) -> None:
    """Add each row's weighted sum of the cells that are below their column's limit."""
    for row in range(cells.shape[0]):
        total = sums[row]
        for column in range(cells.shape[1]):
            cell = cells[row, column]
            total += np.uint64(cell if cell < limits[column] else 0) * weights[column]
        sums[row] = total


def _merged(pieces: list[Entries]) -> Entries:
    joined = np.concatenate(pieces)
    hashes, places = np.unique(joined["hash"], return_inverse=True)
    entries = np.empty(len(hashes), _ENTRY)
    entries["hash"] = hashes
    for count in ("rows", "clicks"):
        entries[count] = np.bincount(places, joined[count]).clip(max=MOST_COUNT)
    return entries[:MOST_HASHES]


def _bound(entries: Entries) -> int:
    """The largest hash up to which `entries` are complete."""
    return int(entries["hash"][-1]) if len(entries) == MOST_HASHES else LARGEST_HASH


def _unpacked(packed: str) -> Entries:
    return np.frombuffer(base64.b64decode(packed, validate=True), _ENTRY)

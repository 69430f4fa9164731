"""Encoded rows, which are flat arrays of codes and numbers in memory or mapped from disk."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.jit import kernel
from esmm.kinds.base import Vectors

FOLDS = 10
CHUNK_ROWS = 1 << 16

Rows = NDArray[np.int64]


class Ragged(NamedTuple):
    """One embedding table's lists, laid out as `esmm.nn.embeddings.Bags` describes."""

    fields: int
    codes: NDArray[np.int32]
    offsets: NDArray[np.int64]
    weights: NDArray[np.float32]
    # If rows share lists, as those of a side table, this has each row's record. It is [rows], or
    # at scoring [rows, fields] if a row's fields come from different records.
    owners: Rows | None = None

    @property
    def entries(self) -> int:
        return len(self.codes)

    @property
    def records(self) -> int:
        return (len(self.offsets) - 1) // self.fields

    def bags(self, field: int, rows: Rows) -> tuple["Ragged", Rows]:
        """Return the table as if it had one field, and these rows' lists of `field` in it."""
        records = rows if self.owners is None else self.owners[rows]
        records = records[:, field] if records.ndim == 2 else records
        return Ragged(1, self.codes, self.offsets, self.weights), records * self.fields + field

    def take(self, rows: Rows, *, mean: bool = False) -> tuple["Ragged", NDArray[np.float32]]:
        """Return these rows' lists, and the total weight of each list, [rows, fields].

        With `mean`, each list's weights are scaled to add up to one.
        """
        owners = None
        if self.owners is not None:
            rows, owners = np.unique(self.owners[rows], return_inverse=True)
        arrays = _read_only(self.codes), _read_only(self.offsets), _read_only(self.weights)
        codes, offsets, weights, totals = _take_lists(*arrays, rows, self.fields, mean)
        taken = Ragged(self.fields, codes, offsets, weights, owners)
        if owners is not None and owners.ndim == 2:
            return taken, np.take_along_axis(totals, owners, axis=0)
        return taken, totals if owners is None else totals[owners]


class Encoded(NamedTuple):
    codes: NDArray[np.int32]  # [rows, fields with one id]
    numbers: NDArray[np.float32]  # [rows, numbers] normal scores, NaN where missing
    slots: NDArray[np.uint8]  # [rows] the position, from 0
    lists: list[Ragged]
    # The model's history adds these, if it has one.
    history: NDArray[np.floating] | None = None  # [rows, history features]
    levels: NDArray[np.float32] | None = None  # [rows, goals], added to the logits
    # Under --request: the hash of each row's request, and the features that compare its rows.
    request_ids: NDArray[np.uint64] | None = None
    request: NDArray[np.floating] | None = None  # [rows, request features]
    # Training computes the additive model's content terms once, from each row's fold's table.
    content: NDArray[np.float32] | None = None  # [rows, width]
    # In scoring, how often each list holds each of the row's ids, where codes can't tell.
    unseen_matches: NDArray[np.uint8] | None = None  # [rows, list fields, fields with one id]
    vectors: tuple[Vectors, ...] = ()  # the long ones, standardised

    @property
    def rows(self) -> int:
        return len(self.codes)

    @property
    def ids_per_row(self) -> float:
        """The mean number of ids in all of a row's lists."""
        return sum(table.entries / table.records for table in self.lists)

    def take(self, rows: Rows) -> "Encoded":
        """Select rows. Of shared lists and of vectors, only the owners are copied."""
        lists = [
            table.take(rows)[0]
            if table.owners is None
            else table._replace(owners=table.owners[rows])
            for table in self.lists
        ]
        codes, numbers, slots, _, *optional, vectors = self
        taken: list[Any] = [None if array is None else array[rows] for array in optional]
        taken.append(tuple(Vectors(values, owners[rows]) for values, owners in vectors))
        return Encoded(codes[rows], numbers[rows], slots[rows], lists, *taken)

    def bags(self, column: int, rows: Rows) -> tuple[Ragged, Rows]:
        """Do what `Ragged.bags` does, for one of all the list fields."""
        for table in self.lists:
            if column < table.fields:
                break
            column -= table.fields
        return table.bags(column, rows)


def chunks(rows: int, size: int = CHUNK_ROWS) -> Iterator[slice]:
    """Split rows into slices, so that work on mapped arrays needs a bounded amount of memory."""
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def sampling_rng(*seeds: int) -> np.random.Generator:
    """Use a seed that no user picks, so that samples are independent of a simulated log."""
    return np.random.default_rng([0x9E3779B97F4A7C15, *seeds])


def sample_of(rows: int, eligible: Callable[[Rows], Rows], share: float) -> Rows:
    """Draw each of the rows that `eligible` keeps with the probability `share`, in order."""
    rng = sampling_rng()
    pieces = (eligible(np.arange(chunk.start, chunk.stop)) for chunk in chunks(rows))
    return np.concatenate([piece[rng.random(len(piece)) < share] for piece in pieces])


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    """Make an array read-only, as a memory map is, so that one compiled kernel serves both."""
    view = array.view()
    view.flags.writeable = False
    return view


@kernel
def _take_lists(
    codes: NDArray[np.int32],
    offsets: NDArray[np.int64],
    weights: NDArray[np.float32],
    rows: Rows,
    fields: int,
    mean: bool,
) -> tuple[NDArray[np.int32], NDArray[np.int64], NDArray[np.float32], NDArray[np.float32]]:
    entries = 0
    for row in rows:
        entries += offsets[(row + 1) * fields] - offsets[row * fields]
    new_codes, new_weights = np.empty(entries, np.int32), np.empty(entries, np.float32)
    new_offsets = np.zeros(len(rows) * fields + 1, np.int64)
    totals = np.empty((len(rows), fields), np.float32)
    target = 0
    for index, row in enumerate(rows):
        for field in range(fields):
            first, end = offsets[row * fields + field], offsets[row * fields + field + 1]
            total = 0.0
            for entry in range(first, end):
                total += abs(weights[entry])
            scale = 1 / total if mean and total > 0 else 1.0
            for entry in range(first, end):
                new_codes[target], new_weights[target] = codes[entry], weights[entry] * scale
                target += 1
            new_offsets[index * fields + field + 1], totals[index, field] = target, min(total, 1e30)
    return new_codes, new_offsets, new_weights, totals

"""Encoded rows: codes and numbers in flat arrays, in memory or mapped from disk."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from esmm.jit import kernel

FOLDS = 10

Rows = NDArray[np.int64]


class Ragged(NamedTuple):
    """One embedding table's lists, laid out as `esmm.nn.embeddings.Bags` describes."""

    fields: int
    codes: NDArray[np.int32]
    offsets: NDArray[np.int64]
    weights: NDArray[np.float32]
    owners: Rows | None = None  # [rows]; in scoring also [rows, fields], if the fields' differ

    def take(self, rows: Rows, *, mean: bool = False) -> tuple["Ragged", NDArray[np.float32]]:
        """These rows' lists, and the total weight of each, [rows, fields].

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

    @property
    def rows(self) -> int:
        return len(self.codes)

    @property
    def ids_per_row(self) -> float:
        """In its lists."""
        return sum(len(own.codes) * own.fields / (len(own.offsets) - 1) for own in self.lists)

    def take(self, rows: Rows) -> "Encoded":
        """Shared lists stay where they are."""
        lists = [
            own.take(rows)[0] if own.owners is None else own._replace(owners=own.owners[rows])
            for own in self.lists
        ]
        return Encoded(self.codes[rows], self.numbers[rows], self.slots[rows], lists)


def chunks(rows: int, size: int = 1 << 16) -> Iterator[slice]:
    """For work on mapped arrays in memory that doesn't follow their length."""
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def sampling_rng() -> np.random.Generator:
    """With a seed that no user picks, so that a sample is independent of a log made with NumPy."""
    return np.random.default_rng(0x9E3779B97F4A7C15)


def sample_of(rows: int, own: Callable[[Rows], Rows], share: float) -> Rows:
    """In order, each of the rows that `own` keeps with the chance `share`."""
    rng = sampling_rng()
    pieces = (own(np.arange(at.start, at.stop)) for at in chunks(rows))
    return np.concatenate([piece[rng.random(len(piece)) < share] for piece in pieces])


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    """As a memory map is, so that the kernel is compiled once for both."""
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
    at = 0
    for index, row in enumerate(rows):
        for field in range(fields):
            first, end = offsets[row * fields + field], offsets[row * fields + field + 1]
            total = 0.0
            for entry in range(first, end):
                total += abs(weights[entry])
            scale = 1 / total if mean and total > 0 else 1.0
            for entry in range(first, end):
                new_codes[at], new_weights[at] = codes[entry], weights[entry] * scale
                at += 1
            new_offsets[index * fields + field + 1], totals[index, field] = at, min(total, 1e30)
    return new_codes, new_offsets, new_weights, totals

"""Divides a log's rows by a column's values, into groups or into slices to report on."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.parsing import times
from esmm.data.parsing.columns import Column
from esmm.data.parsing.ids import ids
from esmm.data.parsing.numbers import try_numbers
from esmm.data.parsing.text import Distinct, as_numpy
from esmm.errors import DataError
from esmm.features.encoded import chunks
from esmm.features.store import ArrayFiles, written
from esmm.kinds import Role, kind_of
from esmm.metrics.outcomes import Classes
from esmm.runtime.files import Scratch

MOST_SLICES, RANGES = 40, 5
MISSING, OTHERS = "(missing)", "(all others)"

Counts = NDArray[np.int64]
Slicing = tuple[NDArray[np.int64], list[str]]  # each value's slice, and the slices' names


class Partitioner:
    """Reads one column, batch by batch."""

    def __init__(self, scratch: Scratch) -> None:
        self.scratch, self.file = scratch, ArrayFiles(scratch, 1)
        self.values: list[pa.Array] = []
        self.count = 0

    def add(self, column: Column) -> None:
        if pa.types.is_nested(column.values.type):
            raise DataError(f"{column.name!r} holds lists, so rows can't be grouped by it.")
        values, of_row = ids(column)
        self.file.append([of_row + np.int32(self.count)])
        self.values.append(values)
        self.count += len(values)

    def _finish(self) -> tuple[pa.Array, NDArray[np.int32], NDArray[np.int32]]:
        """Return the distinct values and two arrays. A row's value is `value_of_code[of_row]`."""
        values, value_of_code = Distinct.of(pa.concat_arrays(self.values))
        return values, value_of_code, self.file.finish()[0]


class Grouper(Partitioner):
    def classes(self) -> Classes:
        """A row with no value is a group by itself."""
        values, value_of_code, of_row = self._finish()
        missing, count, pieces = values.index("").as_py(), len(values), ArrayFiles(self.scratch, 1)
        for chunk in chunks(len(of_row)):
            groups = value_of_code[of_row[chunk]]
            alone = np.flatnonzero(groups == missing)
            groups[alone], count = count + np.arange(len(alone)), count + len(alone)
            pieces.append([groups])
        return Classes(pieces.finish()[0], range(count))


class Slicer(Partitioner):
    """Divides the rows into slices to report on. A time counts as its day."""

    def __init__(self, role: Role | None, scratch: Scratch) -> None:
        super().__init__(scratch)
        self.role, self.is_time = role, role and kind_of(role).is_time and not role.relative

    def add(self, column: Column) -> None:
        if self.is_time is None:
            is_written = column.is_text and times.any_written_as_time(column.values[:64])
            self.is_time = is_written or times.is_time(column.values.type)
        if self.is_time:
            days = times.seconds(column, self.role.date_order if self.role else None) // times.DAY
            column = Column(column.name, pa.array(days, from_pandas=True))
        super().add(column)

    def classes(self) -> Classes:
        """Give each value a slice. If they are too many, use ranges or merge the rare ones."""
        values, value_of_code, of_row = self._finish()
        counts = np.zeros(len(values), np.int64)
        for chunk in chunks(len(of_row)):
            np.add.at(counts, value_of_code[of_row[chunk]], 1)
        numbers, is_word, _ = try_numbers(Column("", values))
        kind = kind_of(self.role) if self.role else None
        holds_ids = is_word.any() or (kind is not None and kind.has_one_id and not kind.has_numbers)
        if self.is_time:
            slice_of, names = _periods(numbers)
        elif len(values) > MOST_SLICES and not holds_ids:
            slice_of, names = _ranges(numbers, counts)
        else:
            slice_of, names = _commonest(values, numbers, counts)
        used, slice_of = np.unique(slice_of, return_inverse=True)
        value_of_code = slice_of.astype(np.int32)[value_of_code]
        of_row = written(
            (value_of_code[of_row[chunk]] for chunk in chunks(len(of_row))), self.scratch
        )
        return Classes(of_row, [names[index] for index in used])


def _commonest(values: pa.Array, numbers: NDArray[np.float64], counts: Counts) -> Slicing:
    kept = np.argsort(-counts, kind="stable")[:MOST_SLICES]
    kept = kept[np.lexsort([as_numpy(values.take(kept)).astype(str), numbers[kept]])]
    slice_of = np.full(len(values), len(kept))
    slice_of[kept] = np.arange(len(kept))
    texts = values.take(kept).to_pylist()
    names = [repr(name) if name in (MISSING, OTHERS) else name or MISSING for name in texts]
    return slice_of, [*names, OTHERS]


def _ranges(numbers: NDArray[np.float64], counts: Counts) -> Slicing:
    """Each range takes a share of the remaining rows, so one common value can't fill them all."""
    known = np.flatnonzero(~np.isnan(numbers))
    known = known[numbers[known].argsort()]
    below, firsts = np.append(0, counts[known].cumsum()), [0]
    for left in range(RANGES, 1, -1):
        first = below.searchsorted(below[firsts[-1]] + (below[-1] - below[firsts[-1]]) / left)
        if first < len(known):
            firsts.append(int(first))
    starts = np.unique(numbers[known[firsts]])
    texts = [f"{start:.15g}" for start in starts]
    names = [*(f"{a} to under {b}" for a, b in pairwise(texts)), f"{texts[-1]} and over", MISSING]
    return np.where(np.isnan(numbers), len(texts), starts[1:].searchsorted(numbers, "right")), names


def _periods(days: NDArray[np.float64]) -> Slicing:
    """Slice by day or, if that gives too many slices, by the fewest whole weeks that don't."""
    known = days[~np.isnan(days)]
    first, span = (int(known.min()), int(np.ptp(known)) + 1) if len(known) else (0, 0)
    length = 1 if len(known) <= MOST_SLICES else 7 * -(-span // (7 * MOST_SLICES))
    starts, slice_of = np.unique((days - first) // length * length + first, return_inverse=True)
    names = [
        " to ".join(
            str(np.datetime64(int(day), "D")) for day in sorted({start, start + length - 1})
        )
        for start in starts[~np.isnan(starts)]
    ]
    return slice_of, [*names, MISSING]

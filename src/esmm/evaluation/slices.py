"""A log's rows sorted by a column's values: into groups, or into slices to report on."""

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
from esmm.kinds.roles import Role
from esmm.metrics.tasks import Classes
from esmm.runtime.files import Scratch

MOST_SLICES, RANGES = 40, 5
MISSING, OTHERS = "(missing)", "(all others)"

Counts = NDArray[np.int64]
Slicing = tuple[NDArray[np.int64], list[str]]  # each value's slice, and the slices' names


class Sorter:
    """Reads one column, batch by batch."""

    def __init__(self, scratch: Scratch) -> None:
        self.scratch, self.file = scratch, ArrayFiles(scratch, 1)
        self.values: list[pa.Array] = []
        self.count = 0

    def add(self, column: Column) -> None:
        if pa.types.is_nested(column.values.type):
            raise DataError(f"{column.name!r} holds lists, so rows can't be sorted by it.")
        values, of_row = ids(column)
        self.file.append([of_row + np.int32(self.count)])
        self.values.append(values)
        self.count += len(values)

    def _finish(self) -> tuple[pa.Array, NDArray[np.int32], NDArray[np.int32]]:
        """The distinct values; `of_code[of_row]` is each row's among them."""
        values, of_code = Distinct.of(pa.concat_arrays(self.values))
        return values, of_code, self.file.finish()[0]


class Grouper(Sorter):
    def classes(self) -> Classes:
        """A row with no value is a group by itself."""
        values, of_code, of_row = self._finish()
        missing, count, pieces = values.index("").as_py(), len(values), ArrayFiles(self.scratch, 1)
        for at in chunks(len(of_row)):
            own = of_code[of_row[at]]
            alone = np.flatnonzero(own == missing)
            own[alone], count = count + np.arange(len(alone)), count + len(alone)
            pieces.append([own])
        return Classes(pieces.finish()[0], range(count))


class Slicer(Sorter):
    """A time is taken as its day."""

    def __init__(self, role: Role | None, scratch: Scratch) -> None:
        super().__init__(scratch)
        self.role, self.is_time = role, role and role.kind in ("time", "date") and not role.relative

    def add(self, column: Column) -> None:
        if self.is_time is None:
            is_written = column.is_text and times.any_written_as_time(column.values[:64])
            self.is_time = is_written or times.is_time(column.values.type)
        if self.is_time:
            days = times.seconds(column, self.role.date_order if self.role else None) // times.DAY
            column = Column(column.name, pa.array(days, from_pandas=True))
        super().add(column)

    def classes(self) -> Classes:
        """One for each value. Of too many, days and numbers go into ranges, rare words into one."""
        values, of_code, of_row = self._finish()
        counts = np.zeros(len(values), np.int64)
        for at in chunks(len(of_row)):
            np.add.at(counts, of_code[of_row[at]], 1)
        amounts, is_word, _ = try_numbers(Column("", values))
        holds_ids = is_word.any() or (self.role and self.role.kind == "category")
        if self.is_time:
            slice_of, names = _periods(amounts)
        elif len(values) > MOST_SLICES and not holds_ids:
            slice_of, names = _ranges(amounts, counts)
        else:
            slice_of, names = _commonest(values, amounts, counts)
        used, slice_of = np.unique(slice_of, return_inverse=True)
        of_code = slice_of.astype(np.int32)[of_code]
        of_row = written((of_code[of_row[at]] for at in chunks(len(of_row))), self.scratch)
        return Classes(of_row, [names[at] for at in used])


def _commonest(values: pa.Array, amounts: NDArray[np.float64], counts: Counts) -> Slicing:
    kept = np.argsort(-counts, kind="stable")[:MOST_SLICES]
    kept = kept[np.lexsort([as_numpy(values.take(kept)).astype(str), amounts[kept]])]
    slice_of = np.full(len(values), len(kept))
    slice_of[kept] = np.arange(len(kept))
    own = values.take(kept).to_pylist()
    names = [repr(name) if name in (MISSING, OTHERS) else name or MISSING for name in own]
    return slice_of, [*names, OTHERS]


def _ranges(amounts: NDArray[np.float64], counts: Counts) -> Slicing:
    """Each takes its share of the rows that are left, so that one common value can't fill all."""
    known = np.flatnonzero(~np.isnan(amounts))
    known = known[amounts[known].argsort()]
    below, firsts = np.append(0, counts[known].cumsum()), [0]
    for left in range(RANGES, 1, -1):
        first = below.searchsorted(below[firsts[-1]] + (below[-1] - below[firsts[-1]]) / left)
        if first < len(known):
            firsts.append(int(first))
    starts = np.unique(amounts[known[firsts]])
    texts = [f"{start:.15g}" for start in starts]
    names = [*(f"{a} to under {b}" for a, b in pairwise(texts)), f"{texts[-1]} and over", MISSING]
    return np.where(np.isnan(amounts), len(texts), starts[1:].searchsorted(amounts, "right")), names


def _periods(days: NDArray[np.float64]) -> Slicing:
    """Days, or as few whole weeks at a time as give no more slices than are shown."""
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

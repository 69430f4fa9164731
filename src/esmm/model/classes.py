"""A log's rows sorted by a column's values: into groups, or into slices to report on."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.columns import Column
from esmm.data.ids import ids
from esmm.data.numbers import try_numbers
from esmm.data.roles import Role
from esmm.data.text import Distinct, as_numpy
from esmm.data.times import DAY, seconds
from esmm.errors import DataError
from esmm.features.encoded import chunks
from esmm.features.store import ArrayFiles, written
from esmm.files import Scratch
from esmm.metrics.tasks import Classes

MOST_SLICES, RANGES = 40, 5
MISSING, OTHERS = "(missing)", "(all others)"


class Sorter:
    """Reads one column, batch by batch. A time is taken as its day."""

    def __init__(self, role: Role | None, scratch: Scratch) -> None:
        self.role, self.scratch, self.file = role, scratch, ArrayFiles(scratch, 1)
        self.values: list[pa.Array] = []
        self.count = 0

    def add(self, column: Column) -> None:
        if pa.types.is_nested(column.values.type):
            raise DataError(f"{column.name!r} holds lists, so rows can't be sorted by it.")
        if self.role and self.role.kind in ("time", "date") and not self.role.relative:
            days = pa.array(seconds(column, self.role.date_order) // DAY, from_pandas=True)
            column = Column(column.name, days.cast(pa.int32()).cast(pa.date32()))
        values, of_row = ids(column)
        self.file.append([of_row + np.int32(self.count)])
        self.values.append(values)
        self.count += len(values)

    def groups(self) -> Classes:
        """A row with no value is a group by itself."""
        (values, code), [of_row] = Distinct.of(pa.concat_arrays(self.values)), self.file.finish()
        missing, count, pieces = values.index("").as_py(), len(values), ArrayFiles(self.scratch, 1)
        for at in chunks(len(of_row)):
            own = code[of_row[at]]
            alone = np.flatnonzero(own == missing)
            own[alone], count = count + np.arange(len(alone)), count + len(alone)
            pieces.append([own])
        return Classes(pieces.finish()[0], range(count))

    def slices(self) -> Classes:
        """One for each value. Of too many, numbers go into ranges, and rare words into one."""
        (values, code), [of_row] = Distinct.of(pa.concat_arrays(self.values)), self.file.finish()
        counts = np.zeros(len(values), np.int64)
        for at in chunks(len(of_row)):
            np.add.at(counts, code[of_row[at]], 1)
        amounts, is_word, _ = try_numbers(Column("", values))
        if len(values) > MOST_SLICES and not is_word.any() and not self._holds_ids():
            slice_of, names = _ranges(amounts, counts)
        else:
            slice_of, names = _commonest(values, amounts, counts)
        used, slice_of = np.unique(slice_of, return_inverse=True)
        of_code = slice_of.astype(np.int32)[code]
        of_row = written((of_code[of_row[at]] for at in chunks(len(of_row))), self.scratch)
        return Classes(of_row, [names[at] for at in used])

    def _holds_ids(self) -> bool:
        return self.role is not None and self.role.kind == "category"


def _commonest(
    values: pa.Array, amounts: NDArray[np.float64], counts: NDArray[np.int64]
) -> tuple[NDArray[np.int64], list[str]]:
    kept = np.argsort(-counts, kind="stable")[:MOST_SLICES]
    kept = kept[np.lexsort([as_numpy(values.take(kept)).astype(str), amounts[kept]])]
    slice_of = np.full(len(values), len(kept))
    slice_of[kept] = np.arange(len(kept))
    return slice_of, [*(name or MISSING for name in values.take(kept).to_pylist()), OTHERS]


def _ranges(
    amounts: NDArray[np.float64], counts: NDArray[np.int64]
) -> tuple[NDArray[np.int64], list[str]]:
    known = ~np.isnan(amounts)
    shares = np.arange(RANGES) / RANGES
    starts = np.quantile(amounts[known], shares, weights=counts[known], method="inverted_cdf")
    texts = [f"{start:.12g}" for start in np.unique(starts)]
    names = [*(f"{a} to under {b}" for a, b in pairwise(texts)), f"{texts[-1]} and over", MISSING]
    return np.where(known, np.unique(starts)[1:].searchsorted(amounts, "right"), len(texts)), names

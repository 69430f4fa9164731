"""Side tables: features of users or items that many impressions share."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.columns import Batch, Column
from esmm.data.ids import ids, keys, positions
from esmm.data.lists import lists
from esmm.data.log import Log
from esmm.data.numbers import numbers
from esmm.data.readers import aliccp
from esmm.data.readers.frames import FramePart
from esmm.data.roles import Role
from esmm.data.text import as_numpy
from esmm.data.times import seconds
from esmm.errors import DataError


class Side:
    """A table with one row per key. A key that it lacks links to the row past its end."""

    def __init__(self, table: Log, key: Sequence[str]) -> None:
        self.table, self.key = table, tuple(key)
        for name in key:
            table.require(name, "A side table must hold its key. ")

    def __len__(self) -> int:
        return len(self._index[0])

    def link(self, batch: Batch) -> NDArray[np.int64]:
        ordered, row_of = self._index
        wanted = keys([batch[name] for name in self.key])
        return row_of[positions(wanted.values, ordered)][wanted.of_row]

    @cached_property
    def _index(self) -> tuple[pa.Array, NDArray[np.int64]]:
        """The keys in order, and the row of each."""
        chunks = [keys(list(b.columns.values())).expand() for b in self.table.batches(self.key)]
        found = pa.chunked_array(chunks, pa.string()).combine_chunks()
        order = as_numpy(pc.sort_indices(found)).astype(np.int64)
        ordered = found.take(order)
        if len(found) and not ordered[0].as_py():
            self._refuse(order[0], "is no key. Give the row its key, or remove it.")
        if len(repeats := order[1:][as_numpy(pc.equal(ordered[1:], ordered[:-1]))]):
            self._refuse(
                repeats.min(),
                f"repeats an earlier row's key, as {len(repeats):,} rows do in all. A side table "
                "needs one row per key.",
            )
        return ordered, np.append(order, len(order))

    def _refuse(self, row: int, problem: str) -> None:
        for batch in self.table.batches(self.key):
            if row < batch.start + len(batch):
                batch[self.key[0]].cell(int(row) - batch.start).fail(problem)


class KeptSide(Side):
    """A side table in memory, each column read by its role: the form that a model stores."""

    def __init__(self, values: pa.Table, key: Sequence[str]) -> None:
        super().__init__(Log([FramePart(values, "the model's side table")]), key)
        self.values = values.combine_chunks()

    @classmethod
    def of(cls, side: Side, roles: Sequence[Role]) -> Self:
        if not len(side):
            raise DataError(f"{side.table.name} has a header and no rows.")
        chunks = [
            pa.record_batch(
                {name: ids(batch[name]).expand() for name in side.key}
                | {role.source: _settled(batch[role.source], role) for role in roles}
            )
            for batch in side.table.batches([*side.key, *(role.source for role in roles)])
        ]
        kept = cls(pa.Table.from_batches(chunks), side.key)
        kept._index = side._index
        return kept

    def only(self, roles: Sequence[Role]) -> Self:
        """Without the columns that the model has no use for, which may be personal."""
        names = [*self.key, *(role.source for role in roles)]
        return type(self)(self.values.select(names), self.key)

    def column(self, role: Role, link: NDArray[np.int64]) -> Column:
        rows = pa.array(link, mask=link == len(self))
        return Column(role.name, self.values[role.source].chunk(0).take(rows))


class CommonRecords(Side):
    """Ali-CCP's user records. They are larger than memory, and come with each log."""

    @classmethod
    def beside(cls, log: Log) -> list[Self]:
        """Those of `log`: none, unless it is Ali-CCP."""
        skeletons = [part.path for part in log.parts if isinstance(part, aliccp.AliCcpPart)]
        for path in map(aliccp.common_path, skeletons):
            if not path.is_file():
                raise DataError(f"There is no file at {path}, which Ali-CCP's skeleton needs.")
        parts = [aliccp.AliCcpPart(aliccp.common_path(path)) for path in skeletons]
        return [cls(Log(parts), [aliccp.KEY])] if parts else []

    def link(self, batch: Batch) -> NDArray[np.int64]:
        link = super().link(batch)
        batch[aliccp.KEY].refuse(link == len(self), f"has no record in {self.table.name}.")
        return link


def _settled(column: Column, role: Role) -> pa.Array:
    match role.kind:
        case "category":
            return ids(column).expand()
        case "list":
            return lists(column, commas=role.commas, weighted=role.weighted).to_arrow()
        case "number" | "whole":
            return pa.array(numbers(column, role.decimal_comma))
        case "time" | "date":
            microseconds = pa.array(seconds(column, role.date_order) * 1e6, from_pandas=True)
            return microseconds.cast(pa.int64(), safe=False).cast(pa.timestamp("us"))

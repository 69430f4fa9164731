"""Side tables: features of users or items that many impressions share."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.log import Log
from esmm.data.parsing.columns import Batch, Column, normalize_name
from esmm.data.parsing.ids import ids, keys, raw_ids
from esmm.data.parsing.index import Index
from esmm.data.parsing.text import Distinct
from esmm.data.readers import aliccp
from esmm.data.readers.frames import frame_part
from esmm.errors import DataError
from esmm.kinds import Role, stored_column


class SideTable:
    """A table with one row per key. A key that it lacks links to the row past its end."""

    def __init__(self, table: Log, key: Sequence[str]) -> None:
        self.table, self.key = table, tuple(key)
        for name in key:
            table.require(name, "A side table must hold its key. ")

    def __len__(self) -> int:
        return len(self.keys)

    def has_key(self, key: Sequence[str]) -> bool:
        return set(map(normalize_name, key)) == set(map(normalize_name, self.key))

    def link(self, batch: Batch) -> NDArray[np.int64]:
        columns = [batch[name] for name in self.key]
        codes = self._index.codes(keys(columns) if len(columns) > 1 else raw_ids(columns[0]))
        return np.where(codes, codes - 1, len(self)).astype(np.int64)

    @cached_property
    def _index(self) -> Index:
        return Index(self.keys, ", ".join(self.key))

    @cached_property
    def keys(self) -> pa.Array:
        """Each row's key, as text."""
        chunks = [keys(list(b.columns.values())).expand() for b in self.table.batches(self.key)]
        all_keys = pa.chunked_array(chunks, pa.string()).combine_chunks()
        if (empty := all_keys.index("").as_py()) >= 0:
            self._refuse(empty, "is no key. Give the row its key, or remove it.")
        of_row = Distinct.of(all_keys).of_row  # numbered in the order of their first rows
        if len(repeats := 1 + np.flatnonzero(of_row[1:] <= np.maximum.accumulate(of_row)[:-1])):
            self._refuse(
                repeats.min(),
                f"repeats an earlier row's key, as {len(repeats):,} rows do in all. A side table "
                "needs one row per key.",
            )
        return all_keys

    def _refuse(self, row: int, problem: str) -> None:
        for batch in self.table.batches(self.key):
            if row < batch.start + len(batch):
                batch[self.key[0]].cell(int(row) - batch.start).fail(problem)


class StoredSideTable(SideTable):
    """A side table as a model stores it: in memory, with each column parsed by its role."""

    def __init__(self, values: pa.Table, key: Sequence[str]) -> None:
        super().__init__(Log([frame_part(values, "the model's side table")]), key)
        self.values = values.combine_chunks()

    @classmethod
    def of(cls, side: SideTable, roles: Sequence[Role]) -> Self:
        if not len(side):
            raise DataError(f"{side.table.name} has a header and no rows.")
        chunks = [
            pa.record_batch(
                {name: ids(batch[name]).expand() for name in side.key}
                | {role.source: stored_column(batch[role.source], role) for role in roles}
            )
            for batch in side.table.batches([*side.key, *(role.source for role in roles)])
        ]
        stored = cls(pa.Table.from_batches(chunks), side.key)
        stored.keys = side.keys
        return stored

    def only(self, roles: Sequence[Role]) -> Self:
        """Drop the columns that the model does not use, since they may hold personal data."""
        names = [*self.key, *(role.source for role in roles)]
        return type(self)(self.values.select(names), self.key)

    def column(self, role: Role, link: NDArray[np.int64], carried: Column | None = None) -> Column:
        """Return a column for the impressions that `link` leads to.

        `carried` is the impressions' own column of that name, if they have one; the table then
        only fills its missing values. Either argument may have one entry for all the rows.
        """
        if carried is not None:
            values = stored_column(carried, role)
            is_text = pa.types.is_string(values.type)
            is_missing = pc.equal(values, "") if is_text else values.is_null(nan_is_null=True)
            if not is_missing.true_count:
                return Column(role.name, values)
            if is_missing.false_count:
                stored = self.column(role, np.broadcast_to(link, len(values))).original
                return Column(role.name, pc.if_else(is_missing, stored, values))
        rows = pa.array(link, mask=link == len(self))
        return Column(role.name, self.values[role.source].chunk(0).take(rows))


class CommonRecords(SideTable):
    """Ali-CCP's user records. They are larger than memory, and come with each log."""

    @classmethod
    def beside(cls, log: Log) -> list[Self]:
        """Return the common records of `log`, which has none unless it is Ali-CCP."""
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

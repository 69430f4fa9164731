"""Side tables: features of users or items that many impressions share."""

import shlex
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from esmm.data.log import Log
from esmm.data.parsing.columns import Batch, Column, Names, normalize_name
from esmm.data.parsing.ids import ids, keys, raw_ids
from esmm.data.parsing.index import Index
from esmm.data.parsing.text import Distinct
from esmm.data.readers import aliccp
from esmm.data.readers.frames import frame_part
from esmm.errors import DataError, SettingsError
from esmm.impressions.impression_time import times_among
from esmm.kinds import Role, stored_column
from esmm.settings import Settings
from esmm.settings.values import KeyedTable, key_readings


class SideTable:
    """A table with one row per key. A key that it lacks links to the row past its end.

    If `version` names a column of times, a key may repeat; `versions.py` joins such a table.
    """

    def __init__(self, table: Log, key: Sequence[str], version: str | None = None) -> None:
        self.table, self.key, self.version = table, tuple(key), version
        for name in key:
            remedy = "Write @TIME after the last key, as in KEY,KEY@TIME. " * ("@" in name)
            table.require(name, f"A side table must hold its key. {remedy}")

    @staticmethod
    def open(keyed: KeyedTable, settings: Settings) -> "SideTable":
        """Open a --join table. Its columns decide which @, if any, comes before the time."""
        table = Log.open(keyed.table, settings, "the side table")
        find, readings = table.names.find, key_readings(keyed.keys)
        with_key = [(key, version) for key, version in readings if all(map(find, key))]
        complete = [(key, version) for key, version in with_key if version is None or find(version)]
        if len(complete) > 1:
            raise DataError(
                f"{keyed.keys[-1]!r} fits the columns of {table.name} in more than one way, as a "
                "key or as KEY@TIME. Rename the column whose name contains @."
            )
        key, version = (complete or with_key or readings[-1:])[0]
        if version is not None and with_key:
            version = table.require(version, "--join names it as the time of the versions. ")
            if Names(key).find(version):
                raise SettingsError(f"{version!r} can't be both a key and the time in --join.")
        return SideTable(table, key, version)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def log_columns(self) -> tuple[str, ...]:
        """The impressions' columns that `link` reads."""
        return self.key

    def has_key(self, key: Sequence[str]) -> bool:
        """Whether `key`, which may end in @TIME, is this table's."""
        names = set(map(normalize_name, self.key))
        return any(set(map(normalize_name, other)) == names for other, _ in key_readings(key))

    def link(self, batch: Batch) -> NDArray[np.int64]:
        columns = [batch[name] for name in self.key]
        codes = self._index.codes(keys(columns) if len(columns) > 1 else raw_ids(columns[0]))
        return np.where(codes, codes - 1, len(self.keys)).astype(np.int64)

    @cached_property
    def _index(self) -> Index:
        return Index(self.keys, ", ".join(self.key))

    @cached_property
    def keys(self) -> pa.Array:
        """Each row's key, as text."""
        all_keys = row_keys(self.table, self.key)
        if (empty := all_keys.index("").as_py()) >= 0:
            self.refuse(empty, "is no key. Give the row its key, or remove it.")
        if self.version is not None:
            return all_keys
        of_row = Distinct.of(all_keys).of_row  # numbered in the order of their first rows
        if len(repeats := 1 + np.flatnonzero(of_row[1:] <= np.maximum.accumulate(of_row)[:-1])):
            self.refuse(
                repeats.min(),
                f"repeats an earlier row's key, as {len(repeats):,} rows do in all. A side table "
                f"needs one row per key.{self._suggest_versions()}",
            )
        return all_keys

    def _suggest_versions(self) -> str:
        others = [name for name in self.table.columns if not Names(self.key).find(name)]
        times = times_among(self.table, others)
        options = [f"TABLE:{','.join(self.key)}@{name}" for name in others if name in times]
        flags = " or ".join(f"--join {shlex.quote(option)}" for option in options)
        return flags and f" If the rows are versions, join them as of each impression: {flags}."

    def refuse(self, row: int, problem: str) -> None:
        """Raise an error that names a row's line and key."""
        for batch in self.table.batches(self.key):
            if row < batch.start + len(batch):
                batch[self.key[0]].cell(int(row) - batch.start).fail(problem)


def row_keys(table: Log, key: Sequence[str]) -> pa.Array:
    chunks = [keys(list(batch.columns.values())).expand() for batch in table.batches(key)]
    return pa.chunked_array(chunks, pa.string()).combine_chunks()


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
                stored = self._cells(role, np.broadcast_to(link, len(values)))
                return Column(role.name, pc.if_else(is_missing, stored, values))
        if role.length:  # a long vector is not copied into each of its rows
            rows, of_row = np.unique(link, return_inverse=True)
            return Column(
                role.name, pa.DictionaryArray.from_arrays(of_row, self._cells(role, rows))
            )
        return Column(role.name, self._cells(role, link))

    def _cells(self, role: Role, link: NDArray[np.int64]) -> pa.Array:
        return self.values[role.source].chunk(0).take(pa.array(link, mask=link == len(self)))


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

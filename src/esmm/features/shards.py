"""Arrays and lists whose rows are divided among the workers of a process group.

Each worker stores its own rows, and reads them as fast as a single process would. It can read any
other row too, through `ProcessGroup.ask`, so code that needs only a sample can ignore the shards.
Most passes over all rows take `own_chunks` instead, and combine their results. A few, such as the
history's replay, read every row on every worker.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from esmm.distributed import SINGLE_PROCESS, ProcessGroup
from esmm.features.encoded import CHUNK_ROWS, Ragged, Rows, chunks
from esmm.runtime.files import Scratch

Table = TypeVar("Table", bound="NDArray[Any] | Ragged")


class _Sharded(Generic[Table]):
    def __init__(self, local: Table, rows: int, group: ProcessGroup, scratch: Scratch) -> None:
        self.local, self.rows, self.process_group = local, rows, group
        self._key = scratch.enter_context(group.answering(self._own_part))

    def _read_local(self, places: Rows, option: Any) -> Any:
        raise NotImplementedError

    def _own_part(self, rows: Rows, option: Any) -> Any:
        group = self.process_group
        return self._read_local(group.places_in_shard(group.own(rows)), option)

    def _read(self, rows: Rows, option: Any, join: Callable[[list[Any], Rows], Any]) -> Any:
        """`join` gets the workers' parts, and where each of `rows` lies in them, end to end."""
        group = self.process_group
        if ((ranks := group.ranks_of(rows)) == group.rank).all():
            return self._read_local(group.places_in_shard(rows), option)
        places = np.empty(len(rows), np.int64)
        places[ranks.argsort(kind="stable")] = np.arange(len(rows))
        return join(group.ask(self._key, rows, option), places)


class ShardedArray(_Sharded[NDArray[Any]]):
    """It is indexed by a slice or an integer array of rows, and then by one column or a slice.

    An array with a column for each row works only if this worker stores all those rows.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, *self.local.shape[1:]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.rows

    def __array__(self, *_: object, **__: object) -> NDArray[Any]:
        raise TypeError("A sharded array must be read by rows.")

    def __getitem__(self, index: Any) -> NDArray[Any]:
        rows, *columns = index if isinstance(index, tuple) else (index,)
        if isinstance(rows, slice):
            rows = np.arange(*rows.indices(self.rows))
        assert rows.dtype.kind == "i"
        return np.asarray(self._read(rows, columns, _joined_arrays))

    def take(self, rows: Rows, axis: int) -> NDArray[Any]:
        assert axis == 0
        return self[rows]

    def _read_local(self, places: Rows, option: Any) -> NDArray[Any]:
        return np.asarray(self.local[places, *option]) if option else self.local.take(places, 0)


class ShardedLists(_Sharded[Ragged]):
    """It stands for a `Ragged` whose rows each have their own lists."""

    owners = None

    def __init__(self, local: Ragged, rows: int, group: ProcessGroup, scratch: Scratch) -> None:
        super().__init__(local, rows, group, scratch)
        self.fields, self.records = local.fields, rows
        self.entries = sum(group.gather(local.entries))

    def take(self, rows: Rows, *, mean: bool = False) -> tuple[Ragged, NDArray[np.float32]]:
        return cast("tuple[Ragged, NDArray[np.float32]]", self._read(rows, mean, _joined_lists))

    def bags(self, field: int, rows: Rows) -> tuple[Ragged, Rows]:
        return self.take(rows)[0].bags(field, np.arange(len(rows)))

    def _read_local(self, places: Rows, option: bool) -> tuple[Ragged, NDArray[np.float32]]:
        return self.local.take(places, mean=option)


def sharded(local: Table, rows: int, group: ProcessGroup, scratch: Scratch | None) -> Table:
    """Join the workers' `local` parts of a table of so many `rows`. All workers must call this."""
    if group.size == 1:
        return local
    assert scratch is not None
    kind: Any = ShardedLists if isinstance(local, Ragged) else ShardedArray
    return cast("Table", kind(local, rows, group, scratch))


def local_part(table: Table) -> Table:
    return cast("Table", table.local) if isinstance(table, _Sharded) else table


def process_group_of(table: NDArray[Any]) -> ProcessGroup:
    """The workers among whom the rows are divided. A plain array is this process's alone."""
    return table.process_group if isinstance(table, ShardedArray) else SINGLE_PROCESS


def own_chunks(table: NDArray[Any], size: int = CHUNK_ROWS) -> Iterator[Rows]:
    """Yield the rows that this worker stores, up to about `size` at a time."""
    group = process_group_of(table)
    pieces = (group.own(np.r_[chunk]) for chunk in chunks(len(table), size * group.size))
    return filter(len, pieces)


def _joined_arrays(parts: list[NDArray[Any]], places: Rows) -> NDArray[Any]:
    return np.concatenate(parts).take(places, axis=0)


def _joined_lists(
    parts: list[tuple[Ragged, NDArray[np.float32]]], places: Rows
) -> tuple[Ragged, NDArray[np.float32]]:
    tables, totals = zip(*parts, strict=True)
    joined = Ragged(
        tables[0].fields,
        np.concatenate([table.codes for table in tables]),
        np.concatenate([[0], *(np.diff(table.offsets) for table in tables)]).cumsum(),
        np.concatenate([table.weights for table in tables]),
    )
    return joined.take(places)[0], np.concatenate(totals)[places]

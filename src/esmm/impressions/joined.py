"""A log joined with its side tables: the rows as the encoder sees them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import add

import numpy as np

from esmm.data.log import Log, Result
from esmm.data.parsing.columns import Batch, Column
from esmm.impressions.side_tables import SideTable, StoredSideTable
from esmm.kinds import Role, is_shared
from esmm.runtime import progress


@dataclass(frozen=True)
class JoinedBatch(Batch):
    """A batch with its side tables' columns. `carried` has the rows' own versions of those."""

    carried: dict[str, Column] = field(default_factory=dict)


@dataclass
class Impressions:
    log: Log
    sides: Sequence[SideTable]
    roles: Sequence[Role]
    reported: bool = False  # whether a pass has reported the keys that side tables lack

    @property
    def carried(self) -> list[Role]:
        """The stored side tables' columns that the log has too. A training log has none."""
        return [
            role
            for role in self.roles
            if role.side is not None
            and isinstance(self.sides[role.side], StoredSideTable)
            and self.log.names.find(role.name)
        ]

    def map(
        self, label: str, work: Callable[[Batch], Result], also: Sequence[str] = ()
    ) -> Iterator[Result]:
        """Do what `Log.map` does, on batches with each role's column and the columns `also`.

        A side table's lists are not copied into the rows; the batch's links lead to them.
        """
        needed = [role.name for role in self.roles if role.side is None]
        needed += [name for side in self.sides for name in side.log_columns]
        for name in needed:
            self.log.require(name, "The model needs it. ")
        needed += (carried := [role.name for role in self.carried])
        self.log.optional.update(set(carried) - set(also))

        def on_joined(batch: Batch) -> tuple[Result, list[int]]:
            batch = joined(batch, self.sides, self.roles)
            links = zip(self.sides, batch.links, strict=True)
            return work(batch), [int((link == len(side)).sum()) for side, link in links]

        unmatched = [0] * len(self.sides)
        for result, counts in self.log.map(label, on_joined, list(dict.fromkeys([*needed, *also]))):
            unmatched = list(map(add, unmatched, counts))
            yield result
        for side, count in zip(self.sides, unmatched, strict=True):
            if count and not self.reported:
                when = " at or before their time" if side.version else ""
                progress.notice(
                    f"{count:,} of {self.log.rows:,} impressions have no row in the side table on "
                    f"{', '.join(side.key)}{when}; it has no values for them."
                )
        self.reported = True


def records(label: str, side: SideTable, roles: Sequence[Role]) -> Iterator[Batch]:
    """Yield a side table's own rows, with the columns of `roles`."""
    batches = side.table.batches([role.source for role in roles])
    for batch in progress.track(label, batches, len(side)):
        yield replace(batch, columns={role.name: batch[role.source] for role in roles})


def joined(batch: Batch, sides: Sequence[SideTable], roles: Sequence[Role]) -> Batch:
    """Add the side tables' columns, where the rows have no value of their own.

    A key or time column may have one cell, which holds for all the rows.
    """
    if not sides:
        return batch
    links = [side.link(batch) for side in sides]
    columns = {
        role.name: side.column(role, link, batch.columns.get(role.name))
        for index, (side, link) in enumerate(zip(sides, links, strict=True))
        for role in roles
        if role.side == index and not is_shared(role) and isinstance(side, StoredSideTable)
    }
    carried = {name: batch[name] for name in columns.keys() & batch.columns.keys()}
    row_links = tuple(link if len(link) > 1 else np.repeat(link, batch.rows) for link in links)
    return JoinedBatch(batch.columns | columns, batch.start, batch.rows, row_links, carried)

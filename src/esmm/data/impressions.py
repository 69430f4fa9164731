"""A log joined with its side tables: the rows as the encoder sees them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import add

from esmm import progress
from esmm.data.columns import Batch
from esmm.data.log import Log, Result
from esmm.data.roles import Role
from esmm.data.sides import KeptSide, Side


@dataclass
class Impressions:
    log: Log
    sides: Sequence[Side]
    roles: Sequence[Role]
    reported: bool = False  # whether a pass has told of the keys that side tables lack

    def map(
        self, label: str, work: Callable[[Batch], Result], also: Sequence[str] = ()
    ) -> Iterator[Result]:
        """As `Log.map`, on batches with each role's column and the log's columns `also`.

        A side table's lists are not copied into the rows; the batch's links lead to them.
        """
        own = [role.name for role in self.roles if role.side is None]
        own += [name for side in self.sides for name in side.key]
        for name in own:
            self.log.require(name, "The model needs it. ")

        def on_joined(batch: Batch) -> tuple[Result, list[int]]:
            links = zip(
                self.sides, (whole := joined(batch, self.sides, self.roles)).links, strict=True
            )
            return work(whole), [int((link == len(side)).sum()) for side, link in links]

        unmatched = [0] * len(self.sides)
        for result, counts in self.log.map(label, on_joined, list(dict.fromkeys([*own, *also]))):
            unmatched = list(map(add, unmatched, counts))
            yield result
        for side, count in zip(self.sides, unmatched, strict=True):
            if count and not self.reported:
                progress.notice(
                    f"{count:,} of {self.log.rows:,} impressions have no row in the side table on "
                    f"{', '.join(side.key)}; its columns are missing for them."
                )
        self.reported = True


def records(label: str, side: Side, roles: Sequence[Role]) -> Iterator[Batch]:
    """A side table's own rows, with the columns of `roles`."""
    batches = side.table.batches([role.source for role in roles])
    for batch in progress.track(label, batches, len(side)):
        yield replace(batch, columns={role.name: batch[role.source] for role in roles})


def joined(batch: Batch, sides: Sequence[Side], roles: Sequence[Role]) -> Batch:
    if not sides:
        return batch
    links = tuple(side.link(batch) for side in sides)
    columns = {
        role.name: side.column(role, link)
        for index, (side, link) in enumerate(zip(sides, links, strict=True))
        for role in roles
        if role.side == index and role.kind != "list" and isinstance(side, KeptSide)
    }
    return Batch(batch.columns | columns, batch.start, batch.rows, links)

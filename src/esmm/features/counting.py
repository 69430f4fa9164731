"""The second pass over a log: how often each id occurs, and a sample of each amount."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.database import database, on_disk
from esmm.data.parsing.columns import Batch
from esmm.data.parsing.ids import spelled
from esmm.data.parsing.numbers import numbers
from esmm.data.parsing.text import Distinct
from esmm.impressions.joined import records
from esmm.impressions.schema import Schema
from esmm.kinds.roles import Role
from esmm.kinds.values import Aspect, aspects, is_shared, read_values
from esmm.runtime.files import Scratch
from esmm.runtime.threads import for_each
from esmm.settings import Settings

SAMPLE_ROWS = 50_000
SMALL_LOG = 1_000_000  # rows; past it, values seen once would fill the memory

_PARTIAL = pa.schema({"field": pa.int32(), "value": pa.string(), "n": pa.int64()})
_TOTALS = (
    "CREATE TEMP TABLE totals AS SELECT field, value, sum(n)::BIGINT AS n FROM partial GROUP BY ALL"
)
_KEPT = "n >= $least[field + 1]"
_SUMMARY = f"""
    SELECT field, count(*), count(*) FILTER ({_KEPT}),
        coalesce(sum(n) FILTER (value <> '' AND n > 1) / sum(n) FILTER (value <> ''), 0)
    FROM totals GROUP BY field ORDER BY field
"""
_VOCABULARIES = f"SELECT value FROM totals WHERE {_KEPT} ORDER BY field, value"


class Counts(NamedTuple):
    vocabulary: pa.Array  # the values that are frequent enough, sorted
    distinct: int
    repeated: float  # the share of rows whose value is in another row too


NO_COUNTS = Counts(pa.array([], pa.large_string()), 0, 0)


@dataclass
class Amounts:
    """A fair sample of a column, and its extremes from all rows."""

    samples: list[NDArray[np.float32]]
    low: float = np.inf
    high: float = -np.inf
    has_gaps: bool = False

    @classmethod
    def of(cls, amounts: NDArray[np.float32], sampled: NDArray[np.int64]) -> "Amounts":
        low, high = (
            np.fmin.reduce(amounts, initial=np.inf),
            np.fmax.reduce(amounts, initial=-np.inf),
        )
        return cls([amounts[sampled]], float(low), float(high), bool(np.isnan(amounts).any()))

    def merge(self, other: "Amounts") -> None:
        self.samples += other.samples
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.has_gaps |= other.has_gaps


class _Counted(NamedTuple):
    """Of one batch."""

    counts: list[pa.RecordBatch]
    amounts: dict[str, Amounts]
    links: tuple[NDArray[np.int64], ...]


def _least(role: Role, schema: Schema, settings: Settings) -> int:
    """How many rows a value needs to be in the vocabulary."""
    if role.name == schema.group:  # any two rows of a group must stay together
        return 2
    # One row says something to the statistics, and nothing to an embedding.
    is_small = (schema.impressions.log.rows or 0) <= SMALL_LOG
    return settings.min_count or (
        1 if is_small and settings.statistics and role.kind != "list" else 2
    )


class ValueCounts:
    """Counts go to disk batch by batch and are summed there, since an id may never repeat."""

    def __init__(self, schema: Schema, settings: Settings, scratch: Scratch) -> None:
        self.impressions = impressions = schema.impressions
        self.position = schema.position
        keys = [(role.name, aspect) for role in impressions.roles for aspect in aspects(role)]
        self._field = {key: index for index, key in enumerate(keys)}
        self.amounts: dict[str, Amounts] = defaultdict(lambda: Amounts([]))
        self.counts = dict.fromkeys(keys, NO_COUNTS)

        least = [
            _least(role, schema, settings) for role in impressions.roles for _ in aspects(role)
        ]
        limits = {"least": [*least, 0]}  # never empty, so that it has a type
        partial = on_disk(self._partial_counts(), _PARTIAL, scratch)
        with database(scratch, partial=partial) as db:
            db.execute(_TOTALS)
            summary = db.execute(_SUMMARY, limits).fetchall()
            values = db.sql(_VOCABULARIES, params=limits).to_arrow_table()["value"]
        start = 0
        for field, distinct, kept, repeated in summary:
            vocabulary = values[start : start + kept].cast(pa.large_string()).combine_chunks()
            self.counts[keys[field]] = Counts(vocabulary, distinct, repeated)
            start += kept

    def _partial_counts(self) -> Iterator[pa.RecordBatch]:
        impressions, rows = self.impressions, self.impressions.log.rows or 0
        # Sampled by row number, so that neither the format nor the batches change the sample.
        sample = np.sort(np.random.default_rng(0).choice(rows, min(rows, SAMPLE_ROWS), False))
        uses = [np.zeros(len(side) + 1, np.int64) for side in impressions.sides]
        own = [role for role in impressions.roles if not is_shared(role)]

        def counted(batch: Batch) -> _Counted:
            first, end = np.searchsorted(sample, [batch.start, batch.start + len(batch)])
            found, sampled = read_values(own, batch), sample[first:end] - batch.start
            amounts = {n: v.amounts for n, v in found.items() if v.amounts is not None}
            if self.position:
                amounts[self.position] = numbers(batch[self.position]).astype(np.float32)
            ids = [(n, aspect, ids) for n, v in found.items() for aspect, ids in v.ids.items()]
            counts = for_each(lambda own: self._count(*own), ids, len(batch))
            return _Counted(
                counts, {n: Amounts.of(a, sampled) for n, a in amounts.items()}, batch.links
            )

        for counts, amounts, links in impressions.map(
            "Counting", counted, [self.position] if self.position else []
        ):
            yield from counts
            for name, more in amounts.items():
                self.amounts[name].merge(more)
            for side_uses, link in zip(uses, links, strict=True):
                np.add.at(side_uses, link, 1)
        for side, side_uses in enumerate(uses):
            yield from self._shared_counts(side, side_uses)

    def _shared_counts(self, index: int, uses: NDArray[np.int64]) -> Iterator[pa.RecordBatch]:
        """An id in a side table's list counts once for each impression that links to it."""
        roles = [role for role in self.impressions.roles if is_shared(role) and role.side == index]
        for batch in records("Counting", self.impressions.sides[index], roles) if roles else ():
            record_uses = uses[batch.start : batch.start + len(batch)]
            for name, (_, _, lists) in read_values(roles, batch).items():
                assert lists is not None
                yield self._count(name, "value", lists.items, record_uses.repeat(lists.lengths))

    def _count(
        self,
        name: str,
        aspect: Aspect,
        ids: pa.Array | Distinct,
        uses: NDArray[np.int64] | None = None,
    ) -> pa.RecordBatch:
        ids = ids if isinstance(ids, Distinct) else spelled(ids)
        counts = np.bincount(ids.of_row, uses, len(ids.values)).astype(np.int64)
        field = np.full(len(counts), self._field[name, aspect], np.int32)
        return pa.record_batch([field, ids.values, counts], _PARTIAL).filter(counts > 0)

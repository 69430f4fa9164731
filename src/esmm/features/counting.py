"""The second pass over a log: how often each id occurs, and a sample of each numeric input."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from esmm.data.database import database, on_disk
from esmm.data.parsing.columns import Batch
from esmm.data.parsing.ids import canonical_ids
from esmm.data.parsing.numbers import numbers
from esmm.data.parsing.text import Distinct
from esmm.impressions.joined import records
from esmm.impressions.label_cells import sizes
from esmm.impressions.schema import Schema
from esmm.kinds import Aspect, Role, is_shared, kind_of, read_values
from esmm.kinds.base import Vectors
from esmm.runtime.files import Scratch
from esmm.runtime.threads import for_each
from esmm.settings import Settings

SAMPLE_ROWS = 50_000
SAMPLE_VECTORS = 4000  # of those rows, for a column of long vectors
SMALL_LOG = 1_000_000  # rows; in a larger log, the ids that occur once would fill the memory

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


class NumberSample(NamedTuple):
    """A uniform sample of a column's numeric inputs, and their extremes over all the rows."""

    pieces: list[NDArray[np.float32]]  # each is [width, sampled rows of one batch]
    low: NDArray[np.float32]  # [width]; infinite if no value is present
    high: NDArray[np.float32]
    has_missing: NDArray[np.bool_]

    @classmethod
    def of(cls, values: NDArray[np.float32], sampled: NDArray[np.int64]) -> "NumberSample":
        low = np.fmin.reduce(values, axis=1, initial=np.inf)
        high = np.fmax.reduce(values, axis=1, initial=-np.inf)
        return cls([values[:, sampled]], low, high, np.asarray(np.isnan(values).any(axis=1)))

    @classmethod
    def of_vectors(cls, vectors: Vectors, sampled: NDArray[np.int64]) -> "NumberSample":
        """The extremes are only the sample's, and `has_missing` is for whole vectors."""
        sample = cls.of(vectors.values[vectors.owners[sampled]].T, np.arange(len(sampled)))
        is_missing = np.asarray(np.isnan(vectors.values).all(axis=1))
        return sample._replace(has_missing=np.array([is_missing[vectors.owners].any()]))

    def merged(self, other: "NumberSample") -> "NumberSample":
        low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        has_missing = self.has_missing | other.has_missing
        return NumberSample(self.pieces + other.pieces, low, high, has_missing)

    def sorted_values(self, index: int) -> NDArray[np.float32]:
        """Return one input's sampled values, without the missing ones."""
        values = np.concatenate([piece[index] for piece in self.pieces])
        return np.sort(values[~np.isnan(values)])


class _Counted(NamedTuple):
    """What one batch adds."""

    counts: list[pa.RecordBatch]
    samples: dict[str, NumberSample]
    links: tuple[NDArray[np.int64], ...]


def _min_count(role: Role, aspect: Aspect, schema: Schema, settings: Settings) -> int:
    """Return how many rows an id needs to get into the vocabulary."""
    if role.name == schema.group:  # any two rows of a group must stay together
        return 2
    # One row is of use to the target statistics, but is too little to train an embedding.
    is_small = (schema.impressions.log.rows or 0) <= SMALL_LOG
    return settings.min_count or (
        1 if is_small and settings.statistics and not kind_of(role).is_list(aspect) else 2
    )


class ValueCounts:
    """Each batch's counts go to disk and are summed there, since ids may never repeat."""

    def __init__(self, schema: Schema, settings: Settings, scratch: Scratch) -> None:
        self.impressions = impressions = schema.impressions
        self.position, self.counted_by = schema.position, settings.counts
        keys = [
            (role.name, aspect) for role in impressions.roles for aspect in kind_of(role).aspects
        ]
        self._field = {key: index for index, key in enumerate(keys)}
        self._lists = {
            (role.name, aspect)
            for role in impressions.roles
            for aspect in filter(kind_of(role).is_list, kind_of(role).aspects)
        }
        self.samples: dict[str, NumberSample] = {}
        self.counts = dict.fromkeys(keys, NO_COUNTS)

        # This pass comes first, since `_min_count` needs the exact number of rows.
        partial = on_disk(self._partial_counts(), _PARTIAL, scratch)
        least = [
            _min_count(role, aspect, schema, settings)
            for role in impressions.roles
            for aspect in kind_of(role).aspects
        ]
        limits = {"least": [*least, 0]}  # never empty, so that it has a type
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
        # Rows are sampled by number, so that neither the format nor the batches change the sample.
        sample = np.sort(np.random.default_rng(0).choice(rows, min(rows, SAMPLE_ROWS), False))
        uses = [np.zeros(len(side) + 1, np.int64) for side in impressions.sides]
        roles = [role for role in impressions.roles if not is_shared(role)]

        def count_batch(batch: Batch) -> _Counted:
            first, end = np.searchsorted(sample, [batch.start, batch.start + len(batch)])
            parsed, sampled = read_values(roles, batch).items(), sample[first:end] - batch.start
            inputs = {name: values.numbers for name, values in parsed if values.numbers is not None}
            if self.position:
                inputs[self.position] = numbers(batch[self.position]).astype(np.float32)[None]
            fields = [(name, *field) for name, values in parsed for field in values.ids.items()]
            # An id recurs if its row has several impressions.
            uses = sizes(batch[self.counted_by], "count").clip(1, 2) if self.counted_by else None
            counts = for_each(
                lambda field: self._count(*field, None if field[:2] in self._lists else uses),
                fields,
                len(batch),
            )
            samples = {name: NumberSample.of(values, sampled) for name, values in inputs.items()}
            few = sampled[np.arange(first, end) % (len(sample) // SAMPLE_VECTORS + 1) == 0]
            samples |= {n: NumberSample.of_vectors(v.vectors, few) for n, v in parsed if v.vectors}
            return _Counted(counts, samples, batch.links)

        extra_columns = list(filter(None, [self.position, self.counted_by]))
        for counts, samples, links in impressions.map("Counting", count_batch, extra_columns):
            yield from counts
            for name, piece in samples.items():
                earlier = self.samples.get(name)
                self.samples[name] = earlier.merged(piece) if earlier else piece
            for side_uses, link in zip(uses, links, strict=True):
                np.add.at(side_uses, link, 1)
        for side, side_uses in enumerate(uses):
            yield from self._shared_counts(side, side_uses)

    def _shared_counts(self, index: int, uses: NDArray[np.int64]) -> Iterator[pa.RecordBatch]:
        """An id in a side table's list counts once for each impression that links to it."""
        roles = [role for role in self.impressions.roles if is_shared(role) and role.side == index]
        for batch in records("Counting", self.impressions.sides[index], roles) if roles else ():
            record_uses = uses[batch.start : batch.start + len(batch)]
            for role, values in zip(roles, read_values(roles, batch).values(), strict=True):
                lists, aspect = values.lists, kind_of(role).list_aspect
                assert lists is not None
                yield self._count(role.name, aspect, lists.items, record_uses.repeat(lists.lengths))

    def _count(
        self,
        name: str,
        aspect: Aspect,
        ids: pa.Array | Distinct,
        uses: NDArray[Any] | None = None,
    ) -> pa.RecordBatch:
        ids = ids if isinstance(ids, Distinct) else canonical_ids(ids)
        counts = np.bincount(ids.of_row, uses, len(ids.values)).astype(np.int64)
        field = np.full(len(counts), self._field[name, aspect], np.int32)
        return pa.record_batch([field, ids.values, counts], _PARTIAL).filter(counts > 0)

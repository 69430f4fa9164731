"""What the content terms could be made of, whose content it is, and the rows to fit it on."""

from collections.abc import Iterator, Sequence

import numpy as np

from esmm.features.encoded import Encoded, Rows, sample_of, sampling_rng
from esmm.features.encoder import UNKNOWN, Encoder, Field
from esmm.features.hashes import mixed
from esmm.stages.content import Source
from esmm.stages.terms import MOST_BUCKETS, Cross
from esmm.training.statistics.priors import CROSSED_TERMS
from esmm.training.statistics.tasks import Task

MOST_ROWS, MOST_ENTRIES = 1_000_000, 8_000_000
CELLS_PER_ENTRY = 8  # so many numbers of a vector cost as much as one id of a list
PROBED_IDS, LEAST_OVERLAP = 500, 0.3
LONGEST_CROSSED = 100  # ids in the average list; in scoring, a cross takes a look-up for each
MOST_PAIRS = 4 * MOST_BUCKETS
PAIRED_ROWS, LEAST_PAIRS, LEAST_SIMILARITY, NEARLY = 30_000, 50, 0.5, 0.95


def main_sources(encoder: Encoder) -> list[Source]:
    lists = len(encoder.fields) - len(encoder.singles)
    counts = (Source("list", 0), lists), (Source("vector", 0), len(encoder.vector_roles))
    return [source._replace(column=index) for source, count in counts for index in range(count)]


def match_sources(encoder: Encoder, lists: Sequence[Source]) -> list[Source]:
    """Pair each list with the columns whose ids it holds, as a history holds items."""
    return [
        Source("match", source.column, other)
        for source in lists
        for other in encoder.id_columns.values()
        if source.field(encoder).aspect == "value"  # words are no ids
        and _overlap(source.field(encoder), encoder.singles[other]) >= LEAST_OVERLAP
    ]


def _overlap(*fields: Field) -> float:
    """The share of the smaller vocabulary that the larger has too."""
    smaller, larger = sorted(fields, key=lambda field: field.size)
    probed = smaller.vocabulary.take(np.arange(0, smaller.size - 1, smaller.size // PROBED_IDS + 1))
    return np.count_nonzero(larger.index.exact_codes(probed)) / len(probed)


def cross_sources(encoder: Encoder, source: Source, owners: Sequence[int]) -> Iterator[Source]:
    """Pair a list with the fields of fewest values. It tells nothing new of its own `owners`."""
    sizes, first = [field.size for field in encoder.fields], len(encoder.singles) + source.column
    others = sorted(set(range(len(encoder.singles))) - set(owners), key=sizes.__getitem__)
    for other in others[:CROSSED_TERMS]:
        if sizes[first] * sizes[other] <= MOST_PAIRS:
            yield Source("cross", source.column, *Cross.of(first, other, sizes)[1:])


def mean_length(encoded: Encoded, source: Source, rows: Rows) -> float:
    table, bags = encoded.bags(source.column, rows)
    return float((table.offsets[bags + 1] - table.offsets[bags]).sum() / max(len(rows), 1))


def sampled_rows(task: Task) -> Rows:
    """Rows whose content fits in memory. Those that share the largest column's stay together."""
    dataset, features = task.dataset, task.dataset.features
    eligible = max(dataset.funnel.eligible(task.index), 1)
    tables = [(table.entries, table.records, table.owners) for table in features.lists]
    tables += [(v.size // CELLS_PER_ENTRY, len(v), owners) for v, owners in features.vectors]
    costs = [entries * min(1, eligible / records) for entries, records, _ in tables]
    step, owners = int(max(costs) // MOST_ENTRIES + 1), tables[np.argmax(costs)][2]

    def kept(rows: Rows) -> Rows:
        rows = task.eligible(rows)
        records = rows if owners is None else owners[rows]
        return rows.compress(mixed(records.astype(np.uint64)) % np.uint64(step) == 0)

    return sample_of(len(dataset), kept, MOST_ROWS * step / eligible)


def owners_of(encoder: Encoder, task: Task, sources: Sequence[Source]) -> dict[Source, list[int]]:
    """For each source, the id fields that decide its content best, from the fewest values up.

    An item's id decides its title, and a user's id, like a session's, decides the user's history.
    """
    encoded, rows = task.dataset.features, sampled_rows(task)
    rows = rows[:: len(rows) // PAIRED_ROWS + 1]
    pairs = {}
    for field in sorted(encoder.id_columns.values(), key=lambda i: encoder.singles[i].size):
        codes = encoded.codes[rows, field]
        order = np.flatnonzero((codes != UNKNOWN) & (codes != encoder.missing_codes[field]))
        order = order[codes[order].argsort(kind="stable")]
        if len(firsts := np.flatnonzero(np.diff(codes[order]) == 0)) >= LEAST_PAIRS:
            pairs[field] = order[firsts], order[firsts + 1]

    def owners(source: Source) -> list[int]:
        # A few random projections keep the distances between the rows' contents.
        features = source.features(encoded, rows, source.matches(encoder))
        directions = sampling_rng().standard_normal((source.size(encoder), 4), np.float32)
        points = features.times(directions)[features.of_row]
        by_chance = 2 * points.var(axis=0).mean() + 1e-30
        similarities = {
            field: 1 - ((points[one] - points[other]) ** 2).mean() / by_chance
            for field, (one, other) in pairs.items()
        }
        least = max(LEAST_SIMILARITY, NEARLY * max(similarities.values(), default=0))
        return [field for field, similarity in similarities.items() if similarity >= least]

    return {source: owners(source) if pairs else [] for source in sources}

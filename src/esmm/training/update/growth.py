"""Making room in a model for new ids. An id keeps its code until it is forgotten."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray

from esmm.data.parsing.text import Distinct, as_numpy
from esmm.dataset.dataset import Dataset
from esmm.features.encoded import chunks
from esmm.features.encoder import UNKNOWN, Encoder, Field
from esmm.model.model import Model
from esmm.stages.content import ContentTerm
from esmm.stages.statistics import TargetStatistics
from esmm.stages.terms import MOST_BUCKETS, Cross, Terms, crossed_codes
from esmm.training.trainable import Trainable

Sources = NDArray[np.int64]  # for each new code or entry, the old one that it starts from


def grown_field(field: Field, ids: pa.Array, is_stale: NDArray[np.bool_]) -> Field:
    """Add `ids` to the vocabulary. They reuse stale ids' codes first, so the size stays bounded."""
    codes = field.index.codes(Distinct(ids, np.arange(len(ids), dtype=np.int32)))
    is_free = is_stale.copy()
    is_free[codes] = False
    is_free = is_free[1:] | as_numpy(field.vocabulary.is_null())
    new_ids, size = ids.filter(codes == UNKNOWN), len(is_free)
    places = np.append(np.flatnonzero(is_free), size + np.arange(len(new_ids)))[: len(new_ids)]
    # For each place in the new vocabulary, an index into the old ids and then the new; -1 if free.
    sources = np.full(max(size, places.max(initial=-1) + 1), -1)
    sources[:size] = np.where(is_free, -1, np.arange(size))
    sources[places] = size + np.arange(len(new_ids))
    all_ids = pa.concat_arrays([field.vocabulary, new_ids])
    return replace(field, vocabulary=all_ids.take(pa.array(sources, mask=sources < 0)))


def old_codes(old: Field, new: Field) -> Sources:
    """For each new code, the same id's old code, or the unknown code if the id is new."""
    same = pc.equal(old.vocabulary, new.vocabulary[: old.size - 1]).fill_null(False)
    stayed = np.pad(as_numpy(same), (1, new.size - old.size))
    return np.where(stayed, np.arange(new.size), UNKNOWN)


def count_updates_since_seen(
    old: Model, encoder: Encoder, dataset: Dataset
) -> list[NDArray[np.uint16]]:
    """For each field and code, the updates since its id was last seen."""
    idle = [
        np.minimum(counts[old_codes(before, after)], 60_000) + np.uint16(1)
        for counts, before, after in zip(
            old.updates_since_seen, old.encoder.fields, encoder.fields, strict=True
        )
    ]
    features = dataset.features
    for chunk in chunks(len(dataset), 4096):
        columns = list(features.codes[chunk].T)
        for table in features.lists:
            lists, _ = table.take(np.arange(chunk.start, chunk.stop))
            field = np.repeat(
                np.arange(len(lists.offsets) - 1) % lists.fields, np.diff(lists.offsets)
            )
            columns += [lists.codes[field == index] for index in range(lists.fields)]
        for counts, codes in zip(idle, columns, strict=True):
            counts[codes], counts[UNKNOWN] = 0, 0
    return idle


def grown_terms(old: Model, encoder: Encoder) -> tuple[Terms, Sources]:
    assert old.target_statistics is not None
    before = old.target_statistics.terms
    simple = Terms([field.size for field in encoder.singles], before.numbers, bins=before.bins)
    sources = list(map(old_codes, old.encoder.singles, encoder.singles))
    sources += map(np.arange, simple.sizes[simple.fields :])
    crosses = []
    for cross in before.crosses:
        crosses.append(_grown_cross(cross, simple.sizes))
        sources.append(_cross_sources(cross, crosses[-1], dict(enumerate(sources))))
    entries = [start + codes for start, codes in zip(before.starts.tolist(), sources, strict=True)]
    return simple.crossed(crosses), np.concatenate(entries)


def _grown_cross(cross: Cross, sizes: Sequence[int]) -> Cross:
    """A cross with a bucket for each pair grows with its terms. A hashed one stays as it is."""
    if cross.buckets == MOST_BUCKETS:
        return cross
    return Cross.of(cross.first, cross.second, sizes)


def _cross_sources(old: Cross, new: Cross, of_terms: Mapping[int, Sources]) -> Sources:
    if old.buckets == MOST_BUCKETS:
        return np.arange(old.buckets + 1)
    one, other = np.ix_(*(np.flatnonzero(of_terms[term]) for term in old[:2]))
    sources = np.zeros(new.buckets + 1, np.int64)
    sources[crossed_codes(one, other, new.stride, new.buckets)] = crossed_codes(
        one, other, old.stride, old.buckets
    )
    return sources


def _grown_content(term: ContentTerm, old: Encoder, new: Encoder) -> ContentTerm:
    source, first = term.source, len(new.singles) + term.source.column
    if source.sort in ("vector", "match"):
        return term._replace(matches=source.matches(new))
    of_fields = {i: old_codes(old.fields[i], new.fields[i]) for i in (first, source.other)}
    entries = of_fields[first]
    if source.sort == "cross":
        cross = Cross(first, source.other, source.buckets, source.stride)
        grown = _grown_cross(cross, [field.size for field in new.fields])
        entries = _cross_sources(cross, grown, of_fields)
        source = source._replace(buckets=grown.buckets, stride=grown.stride)
    return term._replace(
        source=source, coefficients=term.coefficients[entries], sums=term.sums[entries]
    )


def grown_statistics(old: Model, encoder: Encoder) -> TargetStatistics:
    tables = old.target_statistics
    assert tables is not None
    terms, sources = grown_terms(old, encoder)
    of_fields = sources[: sum(terms.sizes[: terms.fields])]
    return TargetStatistics(
        terms,
        tables.intercepts,
        tables.coefficients[sources],
        tables.target_encodings[of_fields],
        tables.embedding_index[of_fields],
        tuple(_grown_content(term, old.encoder, encoder) for term in tables.content),
    )


def grown_model(old: Model, encoder: Encoder) -> Model:
    """Make a model that scores as `old` does, but takes the codes of `encoder`."""
    target_statistics = old.target_statistics and grown_statistics(old, encoder)
    grown = Model(old.settings, encoder, old.sides, target_statistics, old.goals)
    grown.level, grown.history, grown.rows = old.level, old.history, old.rows
    grown.request, grown.trees = old.request, old.trees
    return with_weights_of(old, Trainable(grown)).finished()


@torch.no_grad()
def with_weights_of(old: Model, new: Trainable) -> Trainable:
    """Copy the weights of `old` into `new`. A new id starts from the unknown id's embedding."""
    learned, weights = Trainable(old), new.backend.state_dict()
    for name, tensor in learned.backend.state_dict().items():
        if ".embeddings." not in name:
            weights[name].copy_(tensor)
    codes = map(old_codes, old.encoder.fields, new.model.encoder.fields)
    pairs = zip(codes, _embeddings(learned), _embeddings(new), strict=True)
    for sources, (old_table, old_rows), (new_table, new_rows) in pairs:
        new_table[new_rows] = old_table[old_rows[sources]]
    return new


def _embeddings(trainable: Trainable) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """For each field, its table and each code's row there."""
    starts = [(t.weight, start) for t in trainable.network.embeddings.tables for start in t.starts]
    fields = zip(starts, trainable.architecture.embedding_rows, strict=True)
    return [(weight, start + torch.from_numpy(rows).long()) for (weight, start), rows in fields]

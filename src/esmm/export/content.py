"""The additive model's content terms as ONNX nodes, as `esmm.stages.content` computes them."""

import numpy as np

from esmm.export.columns import Columns
from esmm.export.graph import Value
from esmm.features.encoder import UNKNOWN
from esmm.stages.content import MOST_MATCHES, ContentTerm


def content_values(columns: Columns, term: ContentTerm) -> Value:
    """Return a term's values, [rows, width]."""
    graph, encoder, source = columns.graph, columns.model.encoder, term.source
    table = term.coefficients[:, 0]
    if source.sort == "vector":
        return columns.vector_product(encoder.vector_roles[source.column], table)
    if source.sort == "match":
        return graph.Gather(table[1:], graph.Min(_match_counts(columns, term), MOST_MATCHES))
    rows, codes, weights, _ = columns.entries(source.field(encoder))
    if source.sort == "cross":
        others = graph.Gather(columns.codes(encoder.singles[source.other]), rows)
        pairs = graph.Mod(graph.Add(graph.Mul(codes, source.stride), others), source.buckets)
        is_known = graph.Greater(graph.Min(codes, others), UNKNOWN)
        codes = graph.Where(is_known, graph.Add(pairs, 1), UNKNOWN)
    weights = graph.Unsqueeze(graph.cast(weights, np.float64), [1])
    lengths = graph.Sqrt(columns.row_sums(rows, graph.Mul(weights, weights), np.float64))
    cells = graph.cast(
        graph.Div(weights, graph.Gather(graph.Max(lengths, 1e-300), rows)), np.float32
    )
    return columns.row_sums(rows, graph.Mul(graph.Gather(table, codes), cells))


def _match_counts(columns: Columns, term: ContentTerm) -> Value:
    """Count how often each row's list holds its id. Text is compared, since ids may be unknown."""
    graph, encoder = columns.graph, columns.model.encoder
    field, other = term.source.field(encoder), encoder.singles[term.source.other]
    rows, ids = columns.entries(field).rows, columns.ids(field)
    is_own = graph.Equal(ids, graph.Gather(columns.ids(other), rows))
    is_match = graph.And(is_own, graph.Not(graph.Equal(ids, "")))
    ones = graph.Unsqueeze(graph.cast(is_match, np.int64), [1])
    return graph.Gather(columns.row_sums(rows, ones, np.int64), 0, axis=1)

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
    rows, codes, weights = columns.entries(source.field(encoder))
    if source.sort != "list":
        others = graph.Gather(columns.codes(encoder.singles[source.other]), rows)
        is_known = graph.Greater(graph.Min(codes, others), UNKNOWN)
    if source.sort == "match":
        is_match = graph.Equal(graph.Gather(term.matches.astype(np.int64), codes), others)
        ones = graph.Unsqueeze(graph.cast(graph.And(is_match, is_known), np.float32), [1])
        counts = graph.cast(graph.Squeeze(columns.row_sums(rows, ones), [1]), np.int64)
        return graph.Gather(table[1:], graph.Min(counts, MOST_MATCHES))
    if source.sort == "cross":
        pairs = graph.Mod(graph.Add(graph.Mul(codes, source.stride), others), source.buckets)
        codes = graph.Where(is_known, graph.Add(pairs, 1), UNKNOWN)
    weights = graph.Unsqueeze(graph.cast(weights, np.float64), [1])
    lengths = graph.Sqrt(columns.row_sums(rows, graph.Mul(weights, weights), np.float64))
    cells = graph.cast(
        graph.Div(weights, graph.Gather(graph.Max(lengths, 1e-300), rows)), np.float32
    )
    return columns.row_sums(rows, graph.Mul(graph.Gather(table, codes), cells))

"""The request features in tensor operations, which are traced into the ONNX graph."""

import numpy as np
import torch
from torch import Tensor

from esmm.export.columns import Columns
from esmm.export.graph import Value
from esmm.kinds.graph import normalised_ids
from esmm.stages.request import RANK_SCALE, RequestFeatures, lead_and_z_score


def request_numbers(columns: Columns, name: str) -> Value:
    """Give each row the place of its request's first row, [rows + 1]. The extra row is alone."""
    graph = columns.graph
    ids = normalised_ids(graph, columns.optional_text(name, "requests"))
    _, firsts, inverse = graph.node("Unique", [ids], 3)
    places = graph.Range(0, graph.Size(ids), 1)
    is_alone = graph.Or(
        graph.RegexFullMatch(ids, pattern=""), graph.Equal(places, graph.Sub(columns.shape, 1))
    )
    return graph.Where(is_alone, places, graph.Gather(firsts, inverse))


def earliest_times(columns: Columns, times: Value, requests: Value) -> Value:
    """As `esmm.features.requests.request_times`."""
    graph = columns.graph
    present = graph.Where(graph.IsNaN(times), np.inf, times)
    earliest = graph.Gather(
        graph.ScatterElements(present, requests, present, reduction="min"), requests
    )
    return graph.Where(graph.Equal(earliest, np.inf), np.nan, earliest)


def compared(spec: RequestFeatures, inputs: Tensor, requests: Tensor) -> Tensor:
    """As `RequestFeatures.compared`. `requests` has a number below the rows' count for each row."""

    def request_sums(terms: Tensor) -> Tensor:
        places = requests[:, None].expand_as(terms)
        return torch.zeros_like(terms).scatter_add(0, places, terms)[requests]

    values, (least, median, most) = inputs.double(), spec.sizes
    count = request_sums(torch.ones_like(values[:, :1]))
    leads, z_scores = lead_and_z_score(values, count, *map(request_sums, (values, values * values)))
    length = ((count / median).log() * ((least <= count) & (count <= most))).double()
    features = [length, z_scores[:, : spec.ranked]]
    if spec.ranked:
        # Ordered by request and then by value, the rows of other requests add the same to all.
        keys = requests[:, None].double() * 2**32 + _lower_less_higher(values[:, : spec.ranked])
        balance = _lower_less_higher(keys)
        features.append((balance - request_sums(balance) / count) * (RANK_SCALE / 2) / count)
    return torch.cat([*features, leads[:, spec.ranked :]], dim=1).float()


def _lower_less_higher(values: Tensor) -> Tensor:
    """For each entry, the entries of its column that are below it, less those above it.

    ONNX's TopK keeps equal values in their order. So an entry is equally far into its run of ties
    whether the column is sorted up or down, and the difference of its two places ignores that.
    """
    places = torch.ones_like(values).cumsum(0)
    ascending, descending = (
        places.scatter(0, values.topk(values.shape[0], dim=0, largest=largest).indices, places)
        for largest in (False, True)
    )
    return ascending - descending

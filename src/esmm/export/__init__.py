"""A model as one ONNX file that takes raw values."""

from copy import copy
from itertools import count

import numpy as np

from esmm.errors import EsmmError
from esmm.export.check import largest_difference
from esmm.export.columns import Columns, input_name, input_types
from esmm.export.content import content_values
from esmm.export.graph import Graph, Value
from esmm.export.history import as_exported, history_inputs
from esmm.export.network import traced, traced_bytes
from esmm.export.request import earliest_times, request_numbers
from esmm.model.labelled_rows import history_of
from esmm.model.model import Model
from esmm.nn.defaults import pytorch_defaults
from esmm.runtime import progress
from esmm.runtime.files import atomic_write
from esmm.runtime.object_storage import Location
from esmm.stages.torch_backend import TorchBackend

TOLERANCE = 1e-5


@pytorch_defaults()
def export(model: Model, path: Location) -> float:
    """Returns how far the file's scores were from the model's. It is kept only if they agree."""
    if model.history and model.history.live:
        model = copy(model)
        model.history = as_exported(history_of(model))
    contents = _graph(model).model().SerializeToString()
    if not (difference := largest_difference(contents, model, TOLERANCE)) <= TOLERANCE:
        raise EsmmError(
            f"The exported scores are up to {difference:.2g} off, so {path} is not written."
        )
    for name in input_types(model):
        if (renamed := input_name(model, name)) != name:
            progress.notice(f"An output is called {name!r}, so that column's input is {renamed!r}.")
    with atomic_write(path) as file:
        file.write(contents)
    return difference


def _graph(model: Model) -> Graph:
    encoder = model.encoder
    names = [*input_types(model), *model.optional_columns]
    prefixes = (f"esmm{number}/" for number in count())
    graph = Graph(next(p for p in prefixes if not any(name.startswith(p) for name in names)))
    columns = Columns(graph, model)

    def as_column(value: Value) -> Value:
        return graph.Unsqueeze(value, [1])

    integers = [*map(columns.codes, encoder.singles), columns.slots()]
    requests = request_numbers(columns, encoder.request) if encoder.request else None
    integers += [requests] if requests else []
    floats = columns.numbers()
    backend = TorchBackend(model.architecture, model.weights)
    for fields, table in zip(encoder.list_tables.values(), backend.list_tables, strict=True):
        embeddings = np.split(table.weight.detach().numpy(), table.starts.tolist()[1:])
        pooled, totals = zip(*map(columns.pooled, fields, embeddings), strict=True)
        floats += [*pooled, *totals]
    floats += [content_values(columns, term) for term in backend.architecture.content]
    if model.history:
        times = earliest_times(columns, columns.times(), requests) if requests else columns.times()
        floats += history_inputs(columns, model.history, times)
    elif model.level:
        rows_by_goals = graph.Concat(columns.shape, [len(model.goals)], axis=0)
        floats.append(graph.Expand(model.level.final.astype(np.float32), rows_by_goals))
    floats.append(as_column(graph.Expand(np.float32(0), columns.shape)))

    inputs = [graph.Concat(*map(as_column, integers), axis=1), graph.Concat(*floats, axis=1)]
    graph.reserve(traced_bytes(backend))
    with_extra_row = graph.splice(traced(backend, model), inputs)
    scores = graph.Slice(with_extra_row, [0], [-1], [1])
    for index, name in enumerate(backend.architecture.output_names):
        graph.output(name, graph.Gather(scores, index))
    return graph

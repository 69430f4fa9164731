"""The forward pass as an ONNX graph, traced from its run on the PyTorch backend."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from onnxscript import opset20 as op
from torch import Tensor, nn

from esmm.export.graph import OPSETS
from esmm.export.request import compared
from esmm.model.model import Model
from esmm.stages.forward import LOOK_UP, SCORE, Blocks, run
from esmm.stages.torch_backend import TorchBackend


class _ForwardPass(nn.Module):
    """The graph's earlier nodes encode the raw columns and pool the lists."""

    def __init__(self, backend: TorchBackend, model: Model) -> None:
        super().__init__()
        self.backend, self.widths = backend, float_widths(backend, model)
        self.is_live = model.history is not None and model.history.live is not None

    def forward(self, integers: Tensor, floats: Tensor) -> Tensor:
        """`integers` holds the codes, the slot and any request. `float_widths` has the rest."""
        normal_scores, *lists, content, history, levels, _ = floats.split_with_sizes(
            self.widths, dim=1
        )
        architecture, pooled, totals = self.backend.architecture, lists[::2], lists[1::2]
        fields = len(architecture.encoder.singles)
        codes, slots = integers[:, :fields], integers[:, fields]
        blocks = Blocks(codes, normal_scores, slots, torch.zeros_like(slots), [], list(totals))
        tables = zip(self.backend.list_tables, pooled, strict=True)
        blocks.list_embeddings = [table.concatenate(part.contiguous()) for table, part in tables]
        blocks.history, blocks.levels = history, levels.T if levels.shape[1] else None
        blocks.content, blocks.is_blended = content, self.is_live
        if spec := architecture.request:
            logits = floats.new_zeros(spec.goals, floats.shape[0])
            if architecture.statistics:
                logits = self.backend.look_up_statistics(codes, blocks)[1]
            inputs = spec.inputs(torch, normal_scores, history, logits.T)
            blocks.request = compared(spec, inputs, integers[:, -1])
        probabilities: Tensor = run([*LOOK_UP, *SCORE], self.backend, blocks).probabilities
        return probabilities


def float_widths(backend: TorchBackend, model: Model) -> list[int]:
    """The widths of the graph's float inputs, side by side.

    They are the normal scores, each list table's embeddings and total weights, the content terms,
    the history features and the levels. A spare column comes last, and keeps the tensor from being
    empty.
    """
    tables = backend.list_tables
    of_lists = (width for t in tables for width in (t.fields * t.weight.shape[1], t.fields))
    history = model.history.features.width if model.history else 0
    levels = len(model.goals) if model.level else 0
    content = model.target_statistics.content_width if model.target_statistics else 0
    return [len(model.encoder.scales), *of_lists, content, history, levels, 1]


def traced_bytes(backend: TorchBackend) -> int:
    """The size of the weights in the traced graph, which doesn't hold the lists' embeddings."""
    tensors = [*backend.parameters(), *backend.buffers()]
    return sum(t.nbytes for t in tensors) - sum(t.weight.nbytes for t in backend.list_tables)


def traced(backend: TorchBackend, model: Model) -> onnx.GraphProto:
    width = len(model.encoder.singles) + 1 + bool(model.request)
    integers = torch.zeros(3, width, dtype=torch.int64)
    rows = {0: torch.export.Dim.DYNAMIC}
    with _quiet(), torch.no_grad():
        program = torch.onnx.export(
            _ForwardPass(backend, model).eval(),
            (integers, torch.zeros(3, sum(float_widths(backend, model)))),
            dynamic_shapes=(rows, rows),
            opset_version=OPSETS[""],
            custom_translation_table={torch.ops.aten.log_sigmoid.default: _log_sigmoid},
            verbose=False,
        )
    assert program is not None
    graph: onnx.GraphProto = program.model_proto.graph
    for node in graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of the machine that exports
    return graph


def _log_sigmoid(x: Any) -> Any:
    """The exporter's version takes the logarithm of a sigmoid, and loses a small rate's digits."""
    return op.Neg(op.Softplus(op.Neg(x)))


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter's remarks about packages that it doesn't need here."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)

"""The second step of encoding and the network, traced from the model's own tensor operations."""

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
from esmm.model.trainable import Trainable
from esmm.nn.embeddings import Bags


class _Tail(nn.Module):
    def __init__(self, trainable: Trainable) -> None:
        super().__init__()
        self.trainable = trainable

    def forward(self, whole: Tensor, real: Tensor) -> Tensor:
        """`whole` is the codes and the slot. `real` is as `real_widths` says, and one spare."""
        model, (*widths, _) = self.trainable, real_widths(self.trainable)
        scores, *lists = real[:, :-1].split_with_sizes(widths, dim=1)
        slot = whole[:, -1]
        inputs = model.looked_up(whole[:, :-1], scores, slot, lists[1::2], torch.zeros_like(slot))
        tables, singles = (
            model.network.embeddings.tables,
            zip(model.single_tables, inputs.bags, strict=True),
        )
        pooled = [*(table.forward(bags) for table, bags in singles), *lists[::2]]
        no_bags = Bags(whole)
        parts = [
            t.concatenate(own.contiguous(), no_bags) for t, own in zip(tables, pooled, strict=True)
        ]
        return model.forward(inputs, parts)


def real_widths(trainable: Trainable) -> list[int]:
    """Of the normal scores, then of each list table's pooled vectors and total weights.

    The spare column keeps the tensor from being empty.
    """
    tables = trainable.list_tables
    of_lists = (width for t in tables for width in (t.fields * t.weight.shape[1], t.fields))
    return [len(trainable.model.encoder.scales), *of_lists, 1]


def traced_bytes(trainable: Trainable) -> int:
    """The size of the tensors that `traced` takes in. Lists are pooled outside its graph."""
    tensors = [*trainable.parameters(), *trainable.buffers()]
    return sum(t.nbytes for t in tensors) - sum(t.weight.nbytes for t in trainable.list_tables)


def traced(trainable: Trainable) -> onnx.GraphProto:
    whole = torch.zeros(3, len(trainable.model.encoder.singles) + 1, dtype=torch.int64)
    rows = {0: torch.export.Dim.DYNAMIC}
    with _quiet(), torch.no_grad():
        program = torch.onnx.export(
            _Tail(trainable).eval(),
            (whole, torch.zeros(3, sum(real_widths(trainable)))),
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
    """The exporter's own is the logarithm of a sigmoid, which loses the digits of a small rate."""
    return op.Neg(op.Softplus(op.Neg(x)))


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on packages that it has no use for here."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)

"""A small ONNX graph builder: `graph.Add(x, 1.0)` adds a node and returns its output."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from esmm.errors import EsmmError
from esmm.kinds.graph import Value

__all__ = ["OPSETS", "Graph", "Value"]

OPSETS = {"": 20, "ai.onnx.ml": 4}  # opset 19 has no StringSplit
IR_VERSION = 9
LARGEST_FILE = 2**31 - 2**24  # bytes: the limit of a protocol buffer, less room for the operators


class Graph:
    """The implementation of `esmm.kinds.graph.Graph`."""

    def __init__(self, prefix: str) -> None:
        """No input's name may begin with `prefix`."""
        self.proto, self.prefix, self._numbers = onnx.GraphProto(name="esmm"), prefix, count()
        self._bytes = 0  # the size of all its tensors

    def __getattr__(self, operator: str) -> Callable[..., Value]:
        return lambda *inputs, **attributes: self.node(operator, inputs, 1, **attributes)[0]

    def node(self, operator: str, inputs: Any, outputs: int, **attributes: Any) -> list[Value]:
        names = [self._name() for _ in range(outputs)]
        sources = [x if isinstance(x, Value) else self.constant(x) for x in inputs]
        self.proto.node.append(helper.make_node(operator, sources, names, **attributes))
        return names

    def constant(self, value: Any, name: str | None = None) -> Value:
        """Add a constant. A Python float becomes a double, and a Python integer an int64."""
        array = np.asarray(value, object if isinstance(value, str) else None)
        self.proto.initializer.append(self._tensor(array, name := name or self._name()))
        return Value(name)

    def cast(self, value: Value, dtype: type[np.generic]) -> Value:
        return self.Cast(value, to=_tensor_type(dtype))

    def input(self, name: str, dtype: type[np.generic], shape: Sequence[str | int]) -> Value:
        self.proto.input.append(helper.make_tensor_value_info(name, _tensor_type(dtype), shape))
        return Value(name)

    def output(self, name: str, value: Value) -> None:
        self.proto.node.append(helper.make_node("Identity", [value], [name]))
        self.proto.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows"]))

    def look_up(self, keys: Value, known: Any, values: Any, default: int) -> Value:
        """Map keys to integers. `known` is an array of int64, doubles or Python strings."""
        if not len(known):
            return self.Expand(default, self.Shape(keys))
        return self.LabelEncoder(
            keys,
            domain="ai.onnx.ml",
            keys_tensor=self._tensor(known),
            values_tensor=self._tensor(np.asarray(values, np.int64)),
            default_tensor=self._tensor(np.array([default], np.int64)),
        )

    def reserve(self, size: int) -> None:
        """Count a tensor's bytes before protobuf is given it, which fails obscurely past 2 GB."""
        self._bytes += size
        if self._bytes > LARGEST_FILE:
            raise EsmmError(
                "An ONNX file holds 2 GB at most, and this model needs more. Raise --min-count, or "
                "lower --dim or --members."
            )

    def splice(self, other: onnx.GraphProto, inputs: list[Value]) -> Value:
        """Run `other` on `inputs`, and return its output. The caller reserves its bytes."""
        other = onnx.compose.add_prefix_graph(other, f"{self._name()}/")
        for source, target in zip(inputs, other.input, strict=True):
            self.proto.node.append(helper.make_node("Identity", [source], [target.name]))
        self.proto.node.extend(other.node)
        self.proto.initializer.extend(other.initializer)
        return Value(other.output[0].name)

    def model(self) -> onnx.ModelProto:
        versions = {node.domain: 1 for node in self.proto.node} | OPSETS  # text needs a further one
        opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
        return helper.make_model(
            self.proto, opset_imports=opsets, ir_version=IR_VERSION, producer_name="esmm"
        )

    def _tensor(self, array: NDArray[Any], name: str | None = None) -> TensorProto:
        if array.dtype == object:  # a string has a tag, and a length of one byte for each 7 bits
            sizes = (len(text.encode()) for text in array.flat)
            self.reserve(sum(size + 2 + size.bit_length() // 8 for size in sizes))
        else:
            self.reserve(array.nbytes)
        return numpy_helper.from_array(array, name)

    def _name(self) -> Value:
        return Value(f"{self.prefix}{next(self._numbers)}")


def _tensor_type(dtype: type[np.generic]) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

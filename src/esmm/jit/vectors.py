"""Short vectors of float32 for kernels, which stay in the processor's registers.

Numba vectorises only long loops, and a kernel's rows are short. LLVM fits these vectors to any
processor. They take `+`, `-`, `*` and `/`, with each other or with a number. A vector runs along
its array's last axis, from the element with the indices `at`, which are not checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from esmm.jit.processor import cpu_features

REGISTER = 16 if "avx512f" in cpu_features() else 8  # floats

_WHOLE = ir.IntType(32)
_ARITHMETIC = {
    operator.add: "fadd", operator.sub: "fsub", operator.mul: "fmul", operator.truediv: "fdiv",
}  # fmt: skip


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__(f"float32x{width}")
        self.width, self.ir = width, ir.VectorType(ir.FloatType(), width)


@register_model(_Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Vector) -> None:
        super().__init__(manager, kind, kind.ir)


def _instruction(typed: Callable[..., Any]) -> Any:
    """`typed` takes Numba's types, and gives the signature and what writes the code."""
    return intrinsic(prefer_literal=True)(typed)


@_instruction
def zeros(_: Any, width: Any) -> Any:
    vector = _Vector(width.literal_value)
    return vector(width), lambda *_: vector.ir(None)


@_instruction
def load(_: Any, width: Any, array: Any, *at: Any) -> Any:
    vector = _Vector(width.literal_value)

    def write(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, at, values, vector.ir), align=4)

    return vector(width, array, types.StarArgTuple(at)), write


@_instruction
def store(_: Any, vector: Any, array: Any, *at: Any) -> Any:
    def write(context: Any, builder: Any, _: Any, values: Any) -> None:
        builder.store(values[0], _address(context, builder, array, at, values, vector.ir), align=4)

    return types.void(vector, array, types.StarArgTuple(at)), write


@_instruction
def prefetch(_: Any, array: Any, *at: Any) -> Any:
    """Ask for an element now, so that it is in the cache when it is read. Any index is harmless."""

    def write(context: Any, builder: Any, _: Any, values: Any) -> None:
        address = _address(context, builder, array, at, values, ir.IntType(8))
        to_read, to_keep, data = _WHOLE(0), _WHOLE(3), _WHOLE(1)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, to_read, to_keep, data)

    return types.void(array, types.StarArgTuple(at)), write


@_instruction
def at_least(_: Any, vector: Any, floor: Any) -> Any:
    def write(context: Any, builder: Any, _: Any, values: Any) -> Any:
        lowest = _spread(context, builder, values[1], floor, vector)
        return builder.select(builder.fcmp_ordered("<", values[0], lowest), lowest, values[0])

    return vector(vector, floor), write


@_instruction
def sqrt(_: Any, vector: Any) -> Any:
    def write(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _call(builder, f"llvm.sqrt.v{vector.width}f32", vector.ir, *values)

    return vector(vector), write


@_instruction
def total(_: Any, vector: Any) -> Any:
    def write(context: Any, builder: Any, _: Any, values: Any) -> Any:
        name, number = f"llvm.vector.reduce.fadd.v{vector.width}f32", vector.ir.element
        return _call(builder, name, number, number(0), *values, fastmath=["reassoc"])

    return types.float32(vector), write


def _address(context: Any, builder: Any, array: Any, at: Any, values: Any, of: Any) -> Any:
    """The last two `values` are the array and its indices."""
    indices = [
        context.cast(builder, builder.extract_value(values[-1], axis), kind, types.intp)
        for axis, kind in enumerate(at)
    ]
    view = context.make_array(array)(context, builder, values[-2])
    pointer = cgutils.get_item_pointer(context, builder, array, view, indices)
    return builder.bitcast(pointer, of.as_pointer())


def _call(builder: Any, name: str, result: Any, *arguments: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    return builder.call(function, arguments, **flags)


def _spread(context: Any, builder: Any, value: Any, kind: Any, vector: _Vector) -> Any:
    if kind == vector:
        return value
    number = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(vector.ir(ir.Undefined), number, _WHOLE(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_WHOLE, vector.width)(None))


def _define(function: Callable[..., Any], name: str) -> None:
    @_instruction
    def apply(_: Any, one: Any, other: Any) -> Any:
        vector = one if isinstance(one, _Vector) else other

        def write(context: Any, builder: Any, _: Any, values: Any) -> Any:
            pairs = zip(values, (one, other), strict=True)
            both = (_spread(context, builder, value, kind, vector) for value, kind in pairs)
            return getattr(builder, name)(*both, flags=["contract"])  # allows fused multiply-add

        return vector(one, other), write

    @overload(function, jit_options={"forceinline": True}, strict=False)  # type: ignore[untyped-decorator]
    def of_vectors(one: Any, other: Any) -> Any:
        if isinstance(one, _Vector) or isinstance(other, _Vector):
            return lambda one, other: apply(one, other)
        return None


for _function, _name in _ARITHMETIC.items():
    _define(_function, _name)

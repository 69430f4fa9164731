"""SIMD vectors of float32 for kernels, which stay in the processor's registers.

Numba vectorises only long loops, and a kernel's rows are short. LLVM maps these vectors to any
processor. They support `+`, `-`, `*` and `/`, with each other or with a number. `load` and `store`
access consecutive elements along an array's last axis, starting at `indices`, with no bounds check.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from esmm.jit.fingerprint import cpu_features

REGISTER = 16 if "avx512f" in cpu_features() else 8  # the number of floats in a register

_INT32 = ir.IntType(32)
_ARITHMETIC = {
    operator.add: "fadd", operator.sub: "fsub", operator.mul: "fmul", operator.truediv: "fdiv",
}  # fmt: skip


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__(f"float32x{width}")
        self.width, self.ir = width, ir.VectorType(ir.FloatType(), width)


@register_model(_Vector)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, value_type: _Vector) -> None:
        super().__init__(manager, value_type, value_type.ir)


def _instruction(definition: Callable[..., Any]) -> Any:
    """Define an intrinsic. `definition` maps Numba types to a signature and a code generator."""
    return intrinsic(prefer_literal=True)(definition)


@_instruction
def zeros(_: Any, width: Any) -> Any:
    vector = _Vector(width.literal_value)
    return vector(width), lambda *_: vector.ir(None)


@_instruction
def load(_: Any, width: Any, array: Any, *indices: Any) -> Any:
    vector = _Vector(width.literal_value)

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, indices, values, vector.ir), align=4)

    return vector(width, array, types.StarArgTuple(indices)), codegen


@_instruction
def store(_: Any, vector: Any, array: Any, *indices: Any) -> Any:
    def codegen(context: Any, builder: Any, _: Any, values: Any) -> None:
        builder.store(
            values[0], _address(context, builder, array, indices, values, vector.ir), align=4
        )

    return types.void(vector, array, types.StarArgTuple(indices)), codegen


@_instruction
def prefetch(_: Any, array: Any, *indices: Any) -> Any:
    """Start loading an element into the CPU cache. An index out of bounds is harmless."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> None:
        address = _address(context, builder, array, indices, values, ir.IntType(8))
        read_access, high_locality, data_cache = _INT32(0), _INT32(3), _INT32(1)
        _call(
            builder,
            "llvm.prefetch.p0",
            ir.VoidType(),
            address,
            read_access,
            high_locality,
            data_cache,
        )

    return types.void(array, types.StarArgTuple(indices)), codegen


@_instruction
def at_least(_: Any, vector: Any, floor: Any) -> Any:
    """Return the element-wise maximum of `vector` and `floor`."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        lowest = _broadcast(context, builder, values[1], floor, vector)
        return builder.select(builder.fcmp_ordered("<", values[0], lowest), lowest, values[0])

    return vector(vector, floor), codegen


@_instruction
def sqrt(_: Any, vector: Any) -> Any:
    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return _call(builder, f"llvm.sqrt.v{vector.width}f32", vector.ir, *values)

    return vector(vector), codegen


@_instruction
def total(_: Any, vector: Any) -> Any:
    """Return the sum of a vector's elements."""

    def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
        name, number = f"llvm.vector.reduce.fadd.v{vector.width}f32", vector.ir.element
        return _call(builder, name, number, number(0), *values, fastmath=["reassoc"])

    return types.float32(vector), codegen


def _address(
    context: Any, builder: Any, array: Any, indices: Any, values: Any, element_type: Any
) -> Any:
    """Compute an element's address. The last two `values` are the array and the indices."""
    positions = [
        context.cast(builder, builder.extract_value(values[-1], axis), index_type, types.intp)
        for axis, index_type in enumerate(indices)
    ]
    view = context.make_array(array)(context, builder, values[-2])
    pointer = cgutils.get_item_pointer(context, builder, array, view, positions)
    return builder.bitcast(pointer, element_type.as_pointer())


def _call(builder: Any, name: str, result: Any, *arguments: Any, **flags: Any) -> Any:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, function_type, name)
    return builder.call(function, arguments, **flags)


def _broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: _Vector) -> Any:
    """Return a vector unchanged, or fill a vector with a number."""
    if value_type == vector:
        return value
    number = context.cast(builder, value, value_type, types.float32)
    first = builder.insert_element(vector.ir(ir.Undefined), number, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, vector.width)(None))


def _define_operator(function: Callable[..., Any], name: str) -> None:
    @_instruction
    def apply(_: Any, left: Any, right: Any) -> Any:
        vector = left if isinstance(left, _Vector) else right

        def codegen(context: Any, builder: Any, _: Any, values: Any) -> Any:
            pairs = zip(values, (left, right), strict=True)
            operands = (
                _broadcast(context, builder, value, value_type, vector)
                for value, value_type in pairs
            )
            # The "contract" flag allows fused multiply-add.
            return getattr(builder, name)(*operands, flags=["contract"])

        return vector(left, right), codegen

    @overload(function, jit_options={"forceinline": True}, strict=False)  # type: ignore[untyped-decorator]
    def vector_overload(left: Any, right: Any) -> Any:
        if isinstance(left, _Vector) or isinstance(right, _Vector):
            return lambda left, right: apply(left, right)
        return None


for _function, _name in _ARITHMETIC.items():
    _define_operator(_function, _name)

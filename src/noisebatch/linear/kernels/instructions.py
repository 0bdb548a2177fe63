"""Machine instructions that Numba does not offer: prefetching, and four floats at a time.

LLVM leaves a loop over a few classes unvectorised. `load` gives a float if `classes` is None and
otherwise four lanes, on which +, −, *, min and max work. So one kernel serves both cases.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 4
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
# Numba's extension interface is untyped.
_intrinsic: Any = intrinsic
_register_model: Any = register_model
_models: Any = models


class _Lanes(types.Type):
    pass


_lanes = _Lanes("noisebatch.lanes")
_register_model(_Lanes)(lambda manager, kind: _models.PrimitiveModel(manager, kind, _VECTOR))


def _address(context: Any, builder: Any, kind: Any, values: Any, element: Any) -> Any:
    """Of `array.flat[offset]`, where `values` starts with those two."""
    data = context.make_array(kind)(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), element.as_pointer())


def _prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start loading `array.flat[offset]` into the cache. An offset past the end is harmless."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _address(context, builder, array, values, cgutils.int8_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        call = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        for_reading, keep_close, is_data = map(cgutils.int32_t, (0, 3, 1))
        builder.call(call, [address, for_reading, keep_close, is_data])

    return types.void(array, types.intp), emit


def _load(_: Any, array: Any, offset: Any, classes: Any) -> Any:
    kind = types.float64 if classes == types.none else _lanes

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _address(context, builder, array, values, context.get_value_type(kind))
        return builder.load(address, align=8)

    return kind(array, types.intp, classes), emit


def _store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _address(context, builder, array, values, values[2].type), align=8)

    return types.void(array, types.intp, value), emit


def _any_positive(_: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        signs = builder.fcmp_ordered(">", values[0], values[0].type(None))
        bits = builder.bitcast(signs, ir.IntType(LANES if value == _lanes else 1))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(value), emit


def _spread(builder: Any, value: Any) -> Any:
    if value.type == _VECTOR:
        return value
    lanes = _VECTOR(ir.Undefined)
    for lane in range(LANES):
        lanes = builder.insert_element(lanes, value, cgutils.int32_t(lane))
    return lanes


def _extend(function: Any, instruction: Any) -> None:
    """Let `function` take lanes, or lanes and a float."""

    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return instruction(builder, *(_spread(builder, value) for value in values))

        return _lanes(*(kind if kind == _lanes else types.float64 for kind in (left, right))), emit

    on_lanes = _intrinsic(apply)

    def choose(left, right):  # type: ignore[no-untyped-def]  # Numba compares the signatures
        return (lambda left, right: on_lanes(left, right)) if _lanes in (left, right) else None

    overload(function, jit_options={"forceinline": True})(choose)


_extend(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
_extend(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=["contract"]))
_extend(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=["contract"]))
_extend(min, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
_extend(max, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
prefetch, load, store, any_positive = map(_intrinsic, (_prefetch, _load, _store, _any_positive))

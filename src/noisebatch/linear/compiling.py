"""How kernels are compiled, and two machine instructions that Numba does not offer.

Numba's disk cache watches only the file that a kernel is in. After editing a function that kernels
in other files call, delete this folder's `__pycache__`.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.integer[Any]]
Function = TypeVar("Function", bound=Callable[..., Any])

LANES = 4
# Sums may be reordered, which lets them use vector instructions. Infinities and NaN stay exact.
_OPTIONS: dict[str, Any] = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


def kernel(function: Function) -> Function:
    return cast(Function, njit(cache=True, nogil=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A part of kernels. Passing arrays in a real call would cost more than a sparse step."""
    return cast(Function, njit(forceinline=True, **_OPTIONS)(function))


def _address(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [offset])


def _prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start loading `array.flat[offset]` into the cache. An offset past the end is harmless."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_address(context, builder, array, *values), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        call = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind)
        for_reading, keep_close, is_data = map(cgutils.int32_t, (0, 3, 1))
        builder.call(call, [address, for_reading, keep_close, is_data])

    return types.void(array, types.intp), emit


def _add_lanes(_: Any, target: Any, at: Any, factor: Any, source: Any, start: Any) -> Any:
    """target.flat[at:at + LANES] += factor * source.flat[start:start + LANES], in float64."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = ir.VectorType(ir.DoubleType(), LANES)
        to = builder.bitcast(_address(context, builder, target, *values[:2]), vector.as_pointer())
        of = builder.bitcast(_address(context, builder, source, *values[3:]), vector.as_pointer())
        factors = vector(ir.Undefined)
        for lane in range(LANES):
            factors = builder.insert_element(factors, values[2], cgutils.int32_t(lane))
        product = builder.fmul(factors, builder.load(of, align=8), flags=["contract"])
        total = builder.fadd(builder.load(to, align=8), product, flags=["contract"])
        builder.store(total, to, align=8)

    return types.void(target, types.intp, types.float64, source, types.intp), emit


prefetch: Any = intrinsic(_prefetch)
add_lanes: Any = intrinsic(_add_lanes)


@inlined
def add_row(target: Floats, row: int, factor: float, source: Floats, source_row: int) -> None:
    """target[row] += factor * source[source_row]. LLVM leaves a loop this short unvectorised."""
    width = target.shape[1]
    whole = width - width % LANES
    for k in range(0, whole, LANES):
        add_lanes(target, np.intp(row) * width + k, factor, source, np.intp(source_row) * width + k)
    for k in range(width % LANES):
        target[row, np.uintp(whole + k)] += factor * source[source_row, np.uintp(whole + k)]

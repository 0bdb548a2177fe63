"""How kernels are compiled.

Numba's disk cache watches only the file that a kernel is in. After editing a function that kernels
in other files call, delete every `__pycache__` under this folder.
"""

import logging
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numba import njit
from numba.core import event
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.integer[Any]]


class _Notice(event.Listener):
    """Says why a first fit is slow. Numba sends no event for a kernel that it finds on disk."""

    given = False

    def on_start(self, started: Any) -> None:
        ours = str(started.data["dispatcher"].py_func.__module__).startswith("noisebatch.")
        if ours and not self.given:
            self.given = True
            logging.getLogger("noisebatch").warning(
                "compiling the solver for this kind of data; later fits skip these few seconds"
            )

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _Notice())


def _compiled[Function: Callable[..., Any]](
    function: Function, *liberties: str, **options: Any
) -> Function:
    # Counting references would cost more than a sparse step. Without it, kernels cannot allocate.
    options |= {"_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}
    return cast(Function, njit(fastmath={"contract", "nsz", *liberties}, **options)(function))


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    return _compiled(function, cache=True, nogil=True)


def summing_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Its sums may be reordered into vector instructions, which only pays for long sums."""
    return _compiled(function, "reassoc", cache=True, nogil=True)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """A part of kernels."""
    return _compiled(function, forceinline=True, no_cpython_wrapper=True)


def summing_part[Function: Callable[..., Any]](function: Function) -> Function:
    """A part of kernels, whose sums may be reordered."""
    return _compiled(function, "reassoc", forceinline=True, no_cpython_wrapper=True)


def called[Function: Callable[..., Any]](function: Function) -> Function:
    """A part of kernels that is seldom needed."""
    return _compiled(function, no_cpython_wrapper=True)

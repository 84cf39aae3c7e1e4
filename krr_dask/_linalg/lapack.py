"""A few of SciPy's LAPACK routines, called so that they release the GIL, which its own wrappers hold.

Each takes a C-ordered square matrix, and works in place on its lower triangle. To LAPACK that is the upper triangle of
a matrix in Fortran's order.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address

from krr_dask._types import Array

_PREFIXES = {np.dtype(np.float32): "s", np.dtype(np.float64): "d"}


@cache
def _routine(name: str, arguments: int) -> Any:
    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address)


def _integer(value: int) -> Any:
    return ctypes.byref(ctypes.c_int(value))


def _call(name: str, matrix: Array, *flags: bytes) -> bool:
    """Call a routine whose arguments are some flags and one square matrix. Return whether it succeeded."""
    order = len(matrix)
    assert matrix.shape == (order, order) and matrix.flags.c_contiguous and matrix.flags.writeable
    status = ctypes.c_int(0)
    arguments = (*flags, _integer(order), matrix.ctypes.data, _integer(max(order, 1)), ctypes.byref(status))
    _routine(_PREFIXES[matrix.dtype] + name, len(arguments))(*arguments)
    return status.value == 0


def factorise(matrix: Array) -> bool:
    """Replace the lower triangle by the Cholesky factor, and return whether the matrix was positive definite."""
    return _call("potrf", matrix, b"U")


def invert_triangle(factor: Array) -> None:
    """Replace a lower triangle by its inverse."""
    _call("trtri", factor, b"U", b"N")


def invert_from_factor(factor: Array) -> None:
    """Replace a Cholesky factor by the lower triangle of its matrix's inverse."""
    _call("potri", factor, b"U")


def clear_upper(matrix: Array) -> None:
    """Set the strict upper triangle to zero."""
    order = len(matrix)
    if order > 1:
        zero = np.zeros(1, matrix.dtype)
        size = _integer(order - 1)
        first = matrix.ctypes.data + matrix.itemsize  # the entry to the right of the corner
        arguments = b"L", size, size, zero.ctypes.data, zero.ctypes.data, first, _integer(order)
        _routine(_PREFIXES[matrix.dtype] + "laset", len(arguments))(*arguments)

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
#: Larger triangles are inverted by halves, which up to a thousand rows takes half the time of OpenBLAS's own way.
_SMALL_TRIANGLE = 80


@cache
def _routine(name: str, arguments: int, library: str = "lapack") -> Any:
    address = get_cython_function_address(f"scipy.linalg.cython_{library}", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address)


def _integer(value: int) -> Any:
    return ctypes.byref(ctypes.c_int(value))


def _placed(matrix: Array) -> tuple[Any, Any]:
    """Return the address and the leading dimension of a matrix, which may be a block of a larger one."""
    return matrix.ctypes.data, _integer(max(matrix.strides[0] // matrix.itemsize, matrix.shape[1], 1))


def _multiply(block: Array, side: bytes, factor: float, triangle: Array) -> None:
    """Multiply a block by a factor and by a lower triangle, which is on the side that LAPACK sees it on."""
    scalar = np.array([factor], block.dtype)
    shape = map(_integer, block.T.shape)
    arguments = side, b"U", b"N", b"N", *shape, scalar.ctypes.data, *_placed(triangle), *_placed(block)
    _routine(_PREFIXES[block.dtype] + "trmm", len(arguments), "blas")(*arguments)


def _call(name: str, matrix: Array, *flags: bytes) -> bool:
    """Call a routine whose arguments are some flags and one square matrix. Return whether it succeeded."""
    order = len(matrix)
    assert matrix.shape == (order, order) and matrix.flags.writeable
    assert order < 2 or matrix.strides[1] == matrix.itemsize
    status = ctypes.c_int(0)
    arguments = (*flags, _integer(order), *_placed(matrix), ctypes.byref(status))
    _routine(_PREFIXES[matrix.dtype] + name, len(arguments))(*arguments)
    return status.value == 0


def factorise(matrix: Array) -> bool:
    """Replace the lower triangle by the Cholesky factor, and return whether the matrix was positive definite."""
    return _call("potrf", matrix, b"U")


def invert_triangle(factor: Array) -> None:
    """Replace a lower triangle by its inverse."""
    if len(factor) <= _SMALL_TRIANGLE:
        _call("trtri", factor, b"U", b"N")
        return
    half = 16 * (len(factor) // 32)
    first, between, last = factor[:half, :half], factor[half:, :half], factor[half:, half:]
    invert_triangle(first)
    invert_triangle(last)
    _multiply(between, b"L", -1, first)
    _multiply(between, b"R", 1, last)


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

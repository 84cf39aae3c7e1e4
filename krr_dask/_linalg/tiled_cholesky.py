"""Left-looking Cholesky factorisation into a ``TiledTriangle``, with one task for each tile of a column.

A tile is made from the finished ones to its left. So the matrix itself is never stored, no tile is written twice, and
the files are their own checkpoint.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.linalg import solve_triangular

from krr_dask._linalg.triangle import TiledTriangle
from krr_dask._types import Array, Stream

#: Makes a fresh tile (i, j) of the matrix that is factorised.
Source = Callable[[int, int], Array]
#: Tiles that one task may hold at once.
TASK_TILES = 6
_SUBSTITUTED = 64


def flushed(values: Array, scale: float) -> Array:
    """Flush to zero, in place, what is negligible beside ``scale``. Its products would be subnormal, and slow."""
    small = values.dtype.type(scale * np.finfo(values.dtype).eps)
    values += small
    values -= small
    return values


def _divide(rows: Array, lower: Array) -> None:
    """Overwrite ``rows`` with ``rows @ lower^-T``, mostly by NumPy's products, since SciPy's solves hold the GIL."""
    if len(lower) <= _SUBSTITUTED:
        rows[:] = solve_triangular(lower, rows.T, lower=True, check_finite=False).T
        return
    half = len(lower) // 2
    _divide(rows[:, :half], lower[:half, :half])
    rows[:, half:] -= rows[:, :half] @ lower[half:, :half].T
    _divide(rows[:, half:], lower[half:, half:])


def _remainder(factor: TiledTriangle, source: Source, i: int, j: int) -> Array:
    """Return tile (i, j) of the Schur complement that the first j columns of tiles leave."""
    values = source(i, j)
    product = np.empty_like(values)
    for k in range(j):
        left = factor.tile(i, k)
        right = left if i == j else factor.tile(j, k)
        values -= np.matmul(left, right.T, out=product)
        del right  # a task has room for only so many tiles
    return values


def _corner(factor: TiledTriangle, source: Source, j: int) -> bool:
    """Factorise diagonal tile j, and tell whether the matrix is positive definite this far."""
    try:
        lower = np.linalg.cholesky(_remainder(factor, source, j, j))
    except np.linalg.LinAlgError:
        return False
    definite = bool(np.isfinite(lower.diagonal()).all())
    if definite:
        factor.put(j, j, flushed(lower, lower.diagonal().min()))
    return definite


def _below(factor: TiledTriangle, source: Source, i: int, j: int) -> bool:
    """Make tile (i, j) below the diagonal, and tell whether the matrix is positive definite this far.

    The first task of a column also makes the next diagonal tile, so that no other task waits for one.
    """
    if factor.find(i, j) is None:
        values = _remainder(factor, source, i, j)
        lower = factor.tile(j, j)
        _divide(values, lower)
        factor.put(i, j, flushed(values, lower.diagonal().min()))
        del values, lower
    return i > j + 1 or _corner(factor, source, i)


def _whole_column(factor: TiledTriangle, j: int) -> bool:
    return all(factor.find(i, j) is not None for i in range(j, factor.count))


def finished_columns(factor: TiledTriangle) -> int:
    """Return the number of columns of tiles that an earlier run left whole.

    Tiles that were made from a lost one are removed: another processor would not round it the same way again.
    """
    first = next((j for j in range(factor.count) if not _whole_column(factor, j)), factor.count)
    has_corner = first < factor.count and factor.find(first, first) is not None
    kept = first + 1 if has_corner else first
    factor.drop(lambda _, j: j >= kept)
    return first


def factorise(stream: Stream, factor: TiledTriangle, source: Any, first: int = 0) -> Iterator[float]:
    """Factorise from column ``first`` on, and yield after each column the share of the work that is done.

    ``source`` is what ``stream`` hands a task as a ``Source``. Raises ``LinAlgError`` unless it is positive definite.
    """
    count = factor.count
    for j in range(first, count):
        definite = j > first or factor.find(j, j) is not None or all(list(stream(_corner, [(factor, source, j)])))
        # Every task is waited for, so that none writes after a failure.
        if not (definite and all(list(stream(_below, ((factor, source, i, j) for i in range(j + 1, count)))))):
            raise np.linalg.LinAlgError("The matrix is not positive definite.")
        done = (j + 1) / count
        yield done**2 * (3 - 2 * done)

"""Cholesky factorisation into a ``TiledTriangle``, a column of tiles at a time, with one task for each tile.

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
    """In place, with zero for what is negligible beside ``scale``: products of such entries are subnormal, and slow."""
    small = values.dtype.type(scale * np.finfo(values.dtype).eps)
    values += small
    values -= small
    return values


def _divide(rows: Array, lower: Array) -> None:
    """``rows @ lower^-T`` in place, mostly by NumPy's products, since SciPy's solves hold the GIL."""
    if len(lower) <= _SUBSTITUTED:
        rows[:] = solve_triangular(lower, rows.T, lower=True, check_finite=False).T
        return
    half = len(lower) // 2
    _divide(rows[:, :half], lower[:half, :half])
    rows[:, half:] -= rows[:, :half] @ lower[half:, :half].T
    _divide(rows[:, half:], lower[half:, half:])


def _remainder(factor: TiledTriangle, source: Source, i: int, j: int) -> Array:
    values = source(i, j)
    product = np.empty_like(values)
    for k in range(j):
        left = factor.tile(i, k)
        values -= np.matmul(left, (left if i == j else factor.tile(j, k)).T, out=product)
    return values


def _corner(factor: TiledTriangle, source: Source, j: int) -> bool:
    """Returns whether the matrix is positive definite this far."""
    try:
        lower = np.linalg.cholesky(_remainder(factor, source, j, j))
    except np.linalg.LinAlgError:
        return False
    if definite := bool(np.isfinite(lower.diagonal()).all()):
        factor.put(j, j, flushed(lower, lower.diagonal().min()))
    return definite


def _below(factor: TiledTriangle, source: Source, i: int, j: int) -> bool:
    """The first task of a column also makes the next corner, so that no other task waits for one."""
    if factor.find(i, j) is None:
        values, lower = _remainder(factor, source, i, j), factor.tile(j, j)
        _divide(values, lower)
        factor.put(i, j, flushed(values, lower.diagonal().min()))
        del values, lower
    return i > j + 1 or _corner(factor, source, i)


def _whole_column(factor: TiledTriangle, j: int) -> bool:
    return all(factor.find(i, j) is not None for i in range(j, factor.count))


def finished_columns(factor: TiledTriangle) -> int:
    """Those that an earlier run left whole.

    Tiles that were made from a lost one are removed: another processor would not round it the same way again.
    """
    first = next((j for j in range(factor.count) if not _whole_column(factor, j)), factor.count)
    kept = first + (first < factor.count and factor.find(first, first) is not None)
    factor.drop(lambda _, j: j >= kept)
    return first


def factorise(stream: Stream, factor: TiledTriangle, source: Any, first: int = 0) -> Iterator[float]:
    """Go on from column ``first``, giving the share of the work that is done after each.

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

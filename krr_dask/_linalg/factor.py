"""Factorisations of symmetric matrices that work in place and avoid threaded OpenBLAS where it crashes.

The OpenBLAS in SciPy's wheel can segfault in a threaded rank-k update from about 16,000 rows. Larger
matrices are factorised in blocks by matrix products, or handed to LAPACK on one thread.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np
import scipy.linalg
from scipy.linalg import lapack

from krr_dask._linalg.lapack import factorise, invert_from_factor
from krr_dask._linalg.threads import blas_threads
from krr_dask._types import Array

SAFE_ORDER = 8192
_PANEL = 1024
#: For more shifts than this, a preconditioner keeps one eigendecomposition in place of a factor for each.
CHOLESKY_SHIFTS = 3
#: For more penalties than this, a direct solver does the same.
CHOLESKY_PENALTIES = 8
EPSILON = float(np.finfo(np.float64).eps)


def _lapack_threads(order: int, threads: int) -> AbstractContextManager[None]:
    return blas_threads(threads if 512 < order <= SAFE_ORDER else 1)


def _panels(order: int, step: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + step, order)) for start in range(0, order, step))


def cholesky_in_place(matrix: Array, threads: int) -> bool:
    """Put the factor in the lower triangle of a C-ordered matrix and leave the strict upper one alone.

    Returns whether the matrix was positive definite.
    """
    order = len(matrix)
    if order <= SAFE_ORDER:
        with _lapack_threads(order, threads):
            return factorise(matrix)
    with blas_threads(threads):
        for start, stop in _panels(order, _PANEL):
            done = matrix[start:stop, :start]
            corner, info = lapack.dpotrf(matrix[start:stop, start:stop] - done @ done.T, lower=1)
            if info:
                return False
            np.copyto(matrix[start:stop, start:stop], corner, where=np.tri(stop - start, dtype=bool))
            for first in range(stop, order, 2 * _PANEL):
                below = matrix[first : first + 2 * _PANEL]
                rest = below[:, start:stop] - below[:, :start] @ done.T
                below[:, start:stop] = scipy.linalg.solve_triangular(corner, rest.T, lower=True, check_finite=False).T
    return True


def cholesky_solve(factor: Array, right: Array) -> Array:
    """Solve a system, given the lower-triangular factor that ``cholesky_in_place`` left."""
    if right.size == 0:
        return right.copy()
    if right.shape[1] == 1:  # two vector solves are several times faster than LAPACK's general routine
        half = scipy.linalg.blas.dtrsv(factor.T, right[:, 0], lower=0, trans=1)
        return scipy.linalg.blas.dtrsv(factor.T, half, lower=0)[:, None]
    return lapack.dpotrs(factor.T, right, lower=0)[0]


def shifted_cholesky(matrix: Array, shift: float, threads: int) -> Array:
    """Return the Cholesky factor of ``matrix + shift I``, raising the shift until there is one.

    The shift may thus be larger than was asked, which suits preconditioners and upper bounds, but not exact solves.
    """
    factor = np.empty(matrix.shape)
    while True:
        factor[:] = matrix
        factor.flat[:: len(factor) + 1] += shift
        if cholesky_in_place(factor, threads):
            return factor
        shift = max(10 * shift, EPSILON * np.trace(matrix), 1e-300)


def inverse_from(factor: Array) -> Array:
    """Return the inverse of the matrix whose Cholesky factor this is. It overwrites the factor."""
    invert_from_factor(factor)
    mirror_upper(factor.T)
    return factor


def mirror_upper(matrix: Array) -> None:
    """Copy the strict upper triangle over the lower one."""
    for start, stop in _panels(len(matrix), 256):
        corner = matrix[start:stop, start:stop]
        np.copyto(corner, corner.T.copy(), where=np.tri(stop - start, k=-1, dtype=bool))
        matrix[stop:, start:stop] = matrix[start:stop, stop:].T


def eigen(matrix: Array, threads: int) -> tuple[Array, Array]:
    """Return the eigenvalues and eigenvectors. It needs room for three more matrices of this size."""
    with _lapack_threads(len(matrix), threads):
        return scipy.linalg.eigh(matrix, driver="evd", check_finite=False)


def inverse_eigenvalues(values: Array, shift: float) -> Array:
    """Return ``1 / (values + shift)``, with zero for those lost in rounding, as in a pseudo-inverse."""
    shifted = values + shift
    resolved = np.abs(shifted) > 8 * EPSILON * np.abs(shifted).max(initial=0)
    return np.divide(1, shifted, out=np.zeros_like(shifted), where=resolved)


def solve_shifted(matrix: Array, right: Array, shifts: Array, threads: int) -> Array | None:
    """Solve ``(matrix + shifts[j] I) x = right[:, j]`` by Cholesky with no second matrix.

    The matrix is as it was on return. Gives None if a system is singular or indefinite.
    """
    solution = np.empty(right.shape)
    diagonal = matrix.diagonal().copy()
    for shift in np.unique(shifts):
        np.fill_diagonal(matrix, diagonal + shift)
        definite = cholesky_in_place(matrix, threads)
        definite = definite and bool(np.all(matrix.diagonal() ** 2 > 8 * EPSILON * (diagonal + shift)))
        if definite:
            solution[:, shifts == shift] = cholesky_solve(matrix, right[:, shifts == shift])
        mirror_upper(matrix)
        np.fill_diagonal(matrix, diagonal)
        if not definite:
            return None
    return solution


def solve_by_eigen(matrix: Array, right: Array, shifts: Array, threads: int) -> Array:
    """Solve what ``solve_shifted`` does from one eigendecomposition, by least squares where it is singular."""
    values, vectors = eigen(matrix, threads)
    inverses = np.column_stack([inverse_eigenvalues(values, shift) for shift in shifts])
    return vectors @ (inverses * (vectors.T @ right))


def pivoted_whitener(matrix: Array, tolerance: float, threads: int, limit: int | None = None) -> tuple[Array, Array]:
    """Return pivots p and the lower-triangular W with ``W matrix[p][:, p] W' = I``, by pivoted Cholesky.

    It destroys the matrix. It stops at pivots below ``tolerance``, which drops dependent rows with no jitter.
    """
    if matrix.diagonal().max(initial=0) <= tolerance:
        return np.zeros(0, np.intp), np.zeros((0, 0))
    with _lapack_threads(len(matrix), threads):
        factor, pivots, rank, _ = lapack.dpstrf(matrix.T, tol=tolerance, lower=0, overwrite_a=1)
        rank = min(rank, limit or rank)
    return pivots[:rank].astype(np.intp) - 1, _inverse_of_lower(factor[:rank, :rank].T, threads)


def ordered_whitener(matrix: Array, threads: int) -> Array | None:
    """Return the lower-triangular W with ``W matrix W' = I``, without pivoting, or None if rows are dependent."""
    return _inverse_of_lower(matrix, threads) if cholesky_in_place(matrix, threads) else None


def _inverse_of_lower(factor: Array, threads: int) -> Array:
    with _lapack_threads(len(factor), threads):
        inverse = lapack.dtrtri(factor.T, lower=0, overwrite_c=1)[0].T
    for row in range(len(inverse)):
        inverse[row, row + 1 :] = 0
    return inverse


def times_lower_transposed(rows: Array, lower: Array) -> Array:
    """Overwrite ``rows`` with ``rows @ lower.T``, skipping the zero half, and return them.

    It uses NumPy's product, which releases the GIL. SciPy's triangular product does not.
    """
    for start, stop in reversed(list(_panels(len(lower), 256))):
        rows[:, start:stop] = rows[:, :stop] @ lower[start:stop, :stop].astype(rows.dtype, copy=False).T
    return rows


def add_gram(gram: Array, rows: Array) -> None:
    """Add ``rows.T @ rows`` to the upper triangle, by panels, with no temporary of the Gram matrix's size."""
    for start, stop in _panels(len(gram), 512):
        panel = rows[:, start:stop]
        gram[start:stop, start:stop] += panel.T @ panel
        gram[start:stop, stop:] += panel.T @ rows[:, stop:]


class ShiftedInverse:
    """Applies ``(matrix + shifts[column] I)^-1`` for a preconditioner, in room for three more matrices."""

    def __init__(self, matrix: Array, shifts: Array, threads: int) -> None:
        self._shifts = shifts
        distinct = np.unique(shifts)
        self._factors: dict[float, Array] = {}
        if len(distinct) <= CHOLESKY_SHIFTS or len(matrix) == 0:
            self._factors = {shift: shifted_cholesky(matrix, shift, threads) for shift in distinct}
        else:
            values, self._vectors = eigen(matrix, threads)
            self._values = np.maximum(values, EPSILON * values[-1])

    def __call__(self, right: Array, columns: Array) -> Array:
        shifts = self._shifts[columns]
        if not self._factors:
            return (right.T @ self._vectors / (self._values + shifts[:, None]) @ self._vectors.T).T
        out = np.empty(right.shape)
        for shift in np.unique(shifts):
            out[:, shifts == shift] = cholesky_solve(self._factors[shift], right[:, shifts == shift])
        return out

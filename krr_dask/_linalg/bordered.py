"""A positive definite system and its Cholesky factor, to which rows can be added without copying either."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from krr_dask._linalg.factor import EPSILON, cholesky_in_place, mirror_upper
from krr_dask._linalg.threads import blas_threads
from krr_dask._types import Array


def _triangular(factor: Array, right: Array, transposed: bool) -> Array:
    if right.shape[1] > 2:
        return scipy.linalg.blas.dtrsm(1.0, factor.T, right.T, side=1, lower=0, trans_a=transposed).T
    return np.column_stack([scipy.linalg.blas.dtrsv(factor.T, own, lower=0, trans=not transposed) for own in right.T])


@dataclass(frozen=True)
class _Panel:
    """Some rows. Their ``corner`` has the factor on and below its diagonal, and the system above it."""

    corner: Array
    diagonal: Array
    #: The system's and the factor's entries in the columns before the corner.
    system: Array
    factor: Array

    @property
    def rows(self) -> slice:
        return slice(start := self.factor.shape[1], start + len(self.corner))

    def corner_times(self, vectors: Array) -> Array:
        pivots = self.corner.diagonal().copy()
        np.fill_diagonal(self.corner, self.diagonal)
        try:
            if vectors.shape[1] == 1:
                return scipy.linalg.blas.dsymv(1.0, self.corner.T, vectors[:, 0], lower=1)[:, None]
            return scipy.linalg.blas.dsymm(1.0, self.corner.T, vectors, lower=1)
        finally:
            np.fill_diagonal(self.corner, pivots)


@dataclass(frozen=True)
class Bordered:
    shift: float
    panels: tuple[_Panel, ...] = ()

    def __len__(self) -> int:
        return self.panels[-1].rows.stop if self.panels else 0

    @property
    def nbytes(self) -> int:
        return sum(own.corner.nbytes + 2 * own.system.nbytes for own in self.panels)

    def extended(self, rows: Array, threads: int) -> "Bordered | None":
        """With more rows of the matrix, up to their own columns. None if it is then singular or indefinite.

        The first rows are factorised in place, and are as they were if that fails.
        """
        system, corner = rows[:, : len(self)], np.ascontiguousarray(rows[:, len(self) :])
        plain, factor, upper = corner.diagonal().copy(), system, None
        if self.panels:
            with blas_threads(threads):
                factor, upper = self._forward(system.T).T, np.triu(corner, 1)
                corner = corner - factor @ factor.T
        corner.flat[:: len(corner) + 1] += self.shift
        if not (
            cholesky_in_place(corner, threads) and np.all(corner.diagonal() ** 2 > 8 * EPSILON * (plain + self.shift))
        ):
            mirror_upper(corner)
            np.fill_diagonal(corner, plain)
            return None
        corner = corner if upper is None else np.tril(corner) + upper
        return Bordered(self.shift, (*self.panels, _Panel(corner, plain + self.shift, system, factor)))

    def _forward(self, right: Array) -> Array:
        out = np.empty(right.shape, order="F")
        for own in self.panels:
            out[own.rows] = _triangular(own.corner, right[own.rows] - own.factor @ out[: own.rows.start], False)
        return out

    def solve(self, right: Array) -> Array:
        out = self._forward(right)
        for own in reversed(self.panels):
            out[own.rows] = _triangular(own.corner, out[own.rows], True)
            out[: own.rows.start] -= own.factor.T @ out[own.rows]
        return out

    def times(self, vectors: Array) -> Array:
        """The system's product, with its shift."""
        out = np.empty(vectors.shape)
        for own in self.panels:
            out[own.rows] = own.corner_times(vectors[own.rows]) + own.system @ vectors[: own.rows.start]
            out[: own.rows.start] += own.system.T @ vectors[own.rows]
        return out

"""Bordered Cholesky: rows are added to a positive definite system without copying it or its factor."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from krr_dask._linalg.factor import EPSILON, cholesky_in_place, mirror_upper
from krr_dask._linalg.threads import blas_threads
from krr_dask._types import Array


def _triangular_solve(factor: Array, right: Array, transposed: bool) -> Array:
    """Return ``L^-1 right``, or ``L^-T right`` if ``transposed``, where L is the lower triangle of ``factor``."""
    if right.shape[1] > 2:
        return scipy.linalg.blas.dtrsm(1.0, factor.T, right.T, side=1, lower=0, trans_a=transposed).T
    columns = [scipy.linalg.blas.dtrsv(factor.T, column, lower=0, trans=not transposed) for column in right.T]
    return np.column_stack(columns)


@dataclass(frozen=True)
class _Panel:
    """Rows that were added together. Their ``corner`` has the factor on and below its diagonal, the system above."""

    corner: Array
    #: The system's diagonal, whose place in the corner the factor takes.
    diagonal: Array
    #: The system's and the factor's entries in the columns before the corner.
    system: Array
    factor: Array

    @property
    def rows(self) -> slice:
        start = self.factor.shape[1]
        return slice(start, start + len(self.corner))

    def corner_times(self, vectors: Array) -> Array:
        """Multiply by the system's diagonal block. The system's diagonal is put into the corner meanwhile."""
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
    """The system ``matrix + shift I`` and its Cholesky factor, as panels of rows."""

    shift: float
    panels: tuple[_Panel, ...] = ()

    def __len__(self) -> int:
        return self.panels[-1].rows.stop if self.panels else 0

    @property
    def nbytes(self) -> int:
        return sum(panel.corner.nbytes + 2 * panel.system.nbytes for panel in self.panels)

    def extended(self, rows: Array, threads: int) -> "Bordered | None":
        """Return the system with more rows, each given up to their diagonal block, or None if it is not definite.

        The first rows are factorised in place, and are as they were if that fails.
        """
        system = rows[:, : len(self)]
        corner = np.ascontiguousarray(rows[:, len(self) :])
        diagonal = corner.diagonal().copy()
        factor = system
        upper = None
        if self.panels:
            with blas_threads(threads):
                factor = self._forward_solve(system.T).T
                upper = np.triu(corner, 1)
                corner = corner - factor @ factor.T
        corner.flat[:: len(corner) + 1] += self.shift
        definite = cholesky_in_place(corner, threads)
        if not (definite and np.all(corner.diagonal() ** 2 > 8 * EPSILON * (diagonal + self.shift))):
            mirror_upper(corner)
            np.fill_diagonal(corner, diagonal)
            return None
        corner = corner if upper is None else np.tril(corner) + upper
        return Bordered(self.shift, (*self.panels, _Panel(corner, diagonal + self.shift, system, factor)))

    def _forward_solve(self, right: Array) -> Array:
        out = np.empty(right.shape, order="F")
        for panel in self.panels:
            remainder = right[panel.rows] - panel.factor @ out[: panel.rows.start]
            out[panel.rows] = _triangular_solve(panel.corner, remainder, transposed=False)
        return out

    def solve(self, right: Array) -> Array:
        """Solve the shifted system by forward and back substitution."""
        out = self._forward_solve(right)
        for panel in reversed(self.panels):
            out[panel.rows] = _triangular_solve(panel.corner, out[panel.rows], transposed=True)
            out[: panel.rows.start] -= panel.factor.T @ out[panel.rows]
        return out

    def times(self, vectors: Array) -> Array:
        """Return the product of the shifted system with the vectors."""
        out = np.empty(vectors.shape)
        for panel in self.panels:
            out[panel.rows] = panel.corner_times(vectors[panel.rows]) + panel.system @ vectors[: panel.rows.start]
            out[: panel.rows.start] += panel.system.T @ vectors[panel.rows]
        return out

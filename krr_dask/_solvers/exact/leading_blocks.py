"""The dense solver for nested training sets, which one factorisation serves."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from krr_dask._linalg.factor import EPSILON, cholesky_in_place
from krr_dask._runtime.context import Context
from krr_dask._solvers.base import RidgeProblem, Solver
from krr_dask._solvers.exact.dense import DensePlan, DenseSolver
from krr_dask._solvers.exact.dual import Dual, DualAnswer
from krr_dask._solvers.method import Training
from krr_dask._tiles.base import spans
from krr_dask._types import Array


class LeadingBlocks(DenseSolver):
    """A dense solver that factorises once for all the sets.

    With the rows in the order of their ranks, each set's Cholesky factor is a leading block of the largest one's.

    The factor lies below the diagonal of the one matrix, and the system stays above it.
    """

    _factor: Array | None = None
    _definite = True

    def _factorise(self, context: Context, shift: float) -> None:
        """Put the weighted, shifted kernel matrix in the order of the ranks, and factorise it in place."""
        labels = self.rows.block(0)
        assert labels.key is not None
        active = labels.w > 0
        order = np.argsort(labels.key[active])
        self._places = np.flatnonzero(active)[order]
        matrix = self._weighted(context, active, np.sqrt(labels.w[active]))
        with context.progress.stage("factorisation"):
            for part in spans(len(order), 256):
                matrix[part] = matrix[part].take(order, axis=1)
            for part in spans(len(order), 256):
                matrix[:, part] = matrix[order, part]
            self._diagonal = matrix.diagonal() + shift
            np.fill_diagonal(matrix, self._diagonal)
            self._definite = cholesky_in_place(matrix, context.budget.threads) and bool(
                np.all(matrix.diagonal() ** 2 > 8 * EPSILON * self._diagonal)
            )
        self._factor = matrix if self._definite else None

    def _padded(self, values: Array) -> Array:
        """Add zeros beyond a set's rows. They stand in for cutting the matrix, which would copy it."""
        return np.pad(values, [(0, len(self._places) - len(values)), (0, 0)])

    def _inverse_times(self, factor: Array, right: Array) -> Array:
        half = scipy.linalg.solve_triangular(factor, self._padded(right), lower=True, check_finite=False)
        half[len(right) :] = 0
        return scipy.linalg.solve_triangular(factor, half, lower=True, trans="T", check_finite=False)[: len(right)]

    def _system_times(self, factor: Array, u: Array) -> Array:
        pivots = factor.diagonal().copy()
        np.fill_diagonal(factor, self._diagonal)
        product = scipy.linalg.blas.dsymm(1.0, factor.T, self._padded(u), lower=1)
        np.fill_diagonal(factor, pivots)
        return product[: len(u)]

    def _solve(self, context: Context, dual: Dual, problem: RidgeProblem) -> DualAnswer:
        if self._factor is None and self._definite:
            self._factorise(context, dual.shifts[0])
        if self._factor is None:  # the smaller sets may still be definite
            return super()._solve(context, dual, problem)
        basis = dual.free.basis
        count = len(dual.shifts)
        order = (np.cumsum(dual.active) - 1)[self._places[: len(dual.scale)]]
        back = np.argsort(order)
        with context.progress.stage("factorisation"):
            solved = self._inverse_times(self._factor, np.hstack([dual.right, basis])[order])[back]
            u, extra = np.split(solved, [count], axis=1)
            u = u - extra @ (np.linalg.pinv(basis.T @ extra) @ (basis.T @ u - dual.total))
            remainder = dual.right - self._system_times(self._factor, u[order])[back]
        return DualAnswer(u, remainder, dual.norms(remainder) <= problem.tol * dual.reference)


@dataclass(frozen=True, kw_only=True)
class LeadingBlocksPlan(DensePlan):
    def prepare(self, context: Context, training: Training) -> Solver:
        return LeadingBlocks(context, training, self.operator, self.request.shape.work.repeated)

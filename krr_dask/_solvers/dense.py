"""The direct solver: the whole kernel matrix on the driver, factorised in place."""

import numpy as np

from krr_dask._data.sizes import size_text
from krr_dask._linalg.factor import eigen, inverse_eigenvalues, solve_by_eigen, solve_shifted
from krr_dask._plan.exact import CHOLESKY_PENALTIES
from krr_dask._runtime.context import Context
from krr_dask._solvers.exact import Dual, DualAnswer, ExactSolver
from krr_dask._types import Array
from krr_dask.errors import BudgetError


class DenseSolver(ExactSolver):
    _matrix: Array | None = None

    def _whole(self) -> Array:
        if self._matrix is None:
            self._matrix = self.operator.matrix()
        return self._matrix

    def _weighted(self, context: Context, active: Array, scale: Array) -> Array:
        with context.progress.stage("kernel matrix"):
            if self.plan.repeated:
                matrix = self._whole().copy() if active.all() else self._whole()[np.ix_(active, active)]
            else:
                matrix = self.operator.restricted(active).matrix()
            if np.any(scale != 1):
                matrix *= scale
                matrix *= scale[:, None]
        return matrix

    def image(self, coefficients: Array) -> Array:
        return self._whole() @ coefficients

    def _solve(self, context: Context, dual: Dual) -> DualAnswer:
        matrix, right, shifts = self._weighted(context, dual.active, dual.scale), dual.right, dual.shifts
        count, threads = len(shifts), context.budget.threads
        distinct, position = np.unique(shifts, return_inverse=True)
        if dual.total is not None:  # one extra column for each penalty eliminates the intercept
            right = np.hstack([right, np.repeat(dual.scale[:, None], len(distinct), axis=1)])
            shifts = np.concatenate([shifts, distinct])
        with context.progress.stage("factorisation"):
            by_eigen = len(distinct) > CHOLESKY_PENALTIES and self.plan.repeated
            solved = None if by_eigen else solve_shifted(matrix, right, shifts, threads)
            singular = solved is None and not by_eigen
            if singular and 4 * matrix.nbytes > context.budget.driver:
                raise BudgetError(
                    "The kernel matrix plus the penalty is singular or indefinite, and a least-squares solution needs "
                    f"{size_text(4 * matrix.nbytes + context.budget.reserved)} of memory. Raise alpha or memory_limit."
                )
            if solved is None:
                solved = solve_by_eigen(matrix, right, shifts, threads)
        u = solved[:, :count]
        if dual.total is not None:
            extra = solved[:, count + position]
            mass = dual.scale @ extra
            u = u - extra * np.divide(dual.scale @ u - dual.total, mass, out=np.zeros(count), where=mass != 0)
        remainder = dual.right - matrix @ u - dual.shifts * u
        return DualAnswer(u, remainder, self.settings.tol * dual.reference, least_squares=singular)

    def leave_one_out(self, context: Context, alphas: Array) -> Array:
        """The weighted mean squared leave-one-out error for each penalty and target, from one decomposition.

        With G the inverse of the system, bordered for the intercept, row i's error is ``u_i / (s_i G_ii)``.
        A singular system scores NaN.
        """
        labels = self.rows.block(0)
        active = labels.w > 0
        scale, y = np.sqrt(labels.w[active]), labels.y[active]
        if self.settings.fit_intercept:
            y = y - y.mean(axis=0)
        matrix = self._weighted(context, active, scale)
        with context.progress.stage("factorisation"):
            values, vectors = eigen(matrix, context.budget.threads)
            projected = vectors.T @ (scale[:, None] * np.column_stack([y, np.ones(len(y))]))
            squares = np.square(vectors, out=matrix)
            errors = np.full((len(alphas), y.shape[1]), np.nan)
            for row, alpha in enumerate(alphas):
                inverse = inverse_eigenvalues(values, alpha)
                if inverse.all():
                    solved, diagonal = vectors @ (inverse[:, None] * projected), squares @ inverse
                    u, extra = solved[:, :-1], solved[:, -1]
                    if self.settings.fit_intercept:
                        u = u - np.outer(extra, scale @ u) / (scale @ extra)
                        diagonal -= extra**2 / (scale @ extra)
                    errors[row] = ((u / diagonal[:, None]) ** 2).sum(axis=0) / labels.w.sum()
        return errors

"""The direct solver: the whole kernel matrix on the driver, factorised in place."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import Rows
from krr_dask._data.sizes import size_text
from krr_dask._linalg.bordered import Bordered
from krr_dask._linalg.factor import (
    CHOLESKY_PENALTIES,
    EPSILON,
    eigen,
    inverse_eigenvalues,
    solve_by_eigen,
    solve_shifted,
)
from krr_dask._model.model import ModelKind
from krr_dask._operators import OPERATORS
from krr_dask._operators.base import OperatorPlan
from krr_dask._operators.direct import Direct
from krr_dask._plan.memory import Needs
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._solvers.base import RidgeProblem, Solver
from krr_dask._solvers.capabilities import Capability, Route
from krr_dask._solvers.exact.dual import (
    EXACT_SETTINGS,
    Dual,
    DualAnswer,
    ExactMethod,
    ExactPlan,
    ExactSolver,
    task_bytes,
)
from krr_dask._solvers.method import Cost, Plan, Training
from krr_dask._types import Array
from krr_dask.errors import BudgetError
from krr_dask.kernels._bound import BoundKernel


class DenseMethod(ExactMethod):
    name = "dense"
    model_kind = ModelKind.DUAL
    routes = (Route(None, frozenset(Capability) - {Capability.ADDED_ROWS_OF_ANY_LOSS}),)
    takes = EXACT_SETTINGS

    def plans(self, request: Request) -> list[Plan]:
        shape, budget, threads = request.shape, request.budget, request.threads
        n = shape.rows
        work = shape.work
        if work.bands:
            banded = Needs(8 * n * ((work.bands + 7) * n + 10 * shape.outputs) + 2 * shape.data_bytes)
            if not banded.fits(budget, 0):
                raise banded.refusal(budget, 0, f"Banded ridge on {n:,} rows", "Use fewer rows")
        block_rows = int(np.clip(8e6 / shape.row_bytes, 64, 512))
        operators = (kind.plan(request, block_rows) for kind in OPERATORS)
        operator = next(filter(None, operators))
        matrices = 2 if work.repeated else 1
        if work.penalties > CHOLESKY_PENALTIES or work.leave_one_out:  # an eigendecomposition
            matrices += 3
        panels = 5 * 8 * min(n, 2048) * min(n, 1024)
        rows = shape.data_bytes * (2 if budget.workers else 1)
        driver = (
            8 * n * (matrices * n + 8 * shape.columns + 4 * shape.terms * (1 + work.penalties))
            + panels
            + rows
            + shape.label_bytes
            + shape.result_bytes(n)
        )
        needs = Needs(driver, task_bytes(shape, operator, True), shape.data_bytes, 2 * 8 * operator.block_rows**2)
        if not needs.fits(budget, threads):
            fix = "Use solver='cg'" if shape.kernel.positive_definite else "Use a positive definite kernel such as rbf"
            raise needs.refusal(budget, threads, f"The dense solver for {n:,} rows", fix)
        cost = Cost(
            memory=needs.on_driver(budget, threads) + budget.reserved,
            worker_memory=needs.on_worker(budget, threads),
            disk=operator.disk,
            passes=1,
            seconds=self._seconds(request),
        )
        return [DensePlan(method=self, request=request, cost=cost, operator=operator)]

    def _seconds(self, request: Request) -> float:
        shape, work = request.shape, request.shape.work

        def solve(share: float, penalties: int) -> float:
            n = (1 if work.leave_one_out else share) * shape.rows
            leaves_one_out = work.leave_one_out and share < 1
            factorising = costs.EIGEN if leaves_one_out or penalties > CHOLESKY_PENALTIES else penalties / 3
            flops = n**2 * (n * factorising + 8 * shape.targets * penalties)
            return flops / costs.FLOPS / request.budget.threads + n**2 * costs.MOVED_ENTRY * (4 + min(penalties, 8))

        entry = shape.kernel.entry_seconds / 2 / request.threads + 4 * costs.MOVED_ENTRY
        return work.seconds(shape.rows**2 * entry, solve)


@dataclass(frozen=True, kw_only=True)
class DensePlan(ExactPlan):
    leaves_one_out = True

    def prepare(self, context: Context, training: Training) -> Solver:
        return DenseSolver(context, training, self.operator, self.request.shape.work.repeated)


def _least_squares(matrix: Array, dual: Dual, tol: float, threads: int) -> DualAnswer:
    """Return the shortest solution of a singular or indefinite system. Destroys the matrix.

    It has converged if no u does better. That is known only where the null space stands clear of the rest, as with
    duplicate rows; otherwise rounding has cut off directions that the exact solution needs.
    """
    free = dual.free
    typical = np.median(np.abs(matrix.diagonal()))
    u = free.basis @ dual.total
    pulled = matrix @ free.basis
    side = pulled - free.basis @ (free.basis.T @ pulled) / 2
    for column, unit in zip(side.T, free.basis.T, strict=True):  # on the directions that keep to the constraint
        matrix -= np.outer(column, unit)
        matrix -= np.outer(unit, column)
    right = dual.right - pulled @ dual.total - dual.shifts * u
    values, vectors = eigen(matrix, threads)
    # What was taken out leaves its rounding behind.
    values[np.abs(values) < 8 * EPSILON * np.abs(free.basis.T @ pulled).max(initial=0)] = 0
    inverses = np.column_stack([inverse_eigenvalues(values, shift) for shift in dual.shifts])
    change = free.without(vectors @ (inverses * (vectors.T @ free.without(right))))
    remainder = right - matrix @ change - dual.shifts * change - free.basis @ (pulled.T @ change)
    reachable = np.linalg.norm((inverses != 0) * (vectors.T @ free.without(remainder)), axis=0)
    clear = np.abs(inverses).max(axis=0) * np.abs(values).max() < 1e13
    clear &= (dual.shifts == 0) & (np.abs(values).max() <= 1e7 * typical)  # else a far row's rounding hides the rest
    norms = np.where(clear, reachable, dual.norms(remainder))
    return DualAnswer(u + change, remainder, norms <= tol * dual.reference, least_squares=True)


class DenseSolver(ExactSolver):
    _matrix: Array | None = None

    def __init__(self, context: Context, training: Training, operator: OperatorPlan, repeated: bool) -> None:
        """``repeated`` says that there will be several solves, for which the kernel matrix is kept."""
        super().__init__(context, training, operator, resident=True)
        self._repeated = repeated

    @classmethod
    def in_memory(cls, context: Context, rows: Rows, kernel: BoundKernel, settings: Settings, repeated: bool) -> Self:
        """Return a solver without a plan, for a few rows whose memory the caller has counted."""
        training = Training(rows, kernel, settings, seed=0, offset=np.zeros(1), trend=None, active=rows.count)
        return cls(context, training, OperatorPlan(Direct, min(rows.count, 1024)), repeated)

    def _whole(self) -> Array:
        """Return the kernel matrix of all the rows, which is computed once."""
        if self._matrix is None:
            self._matrix = self.operator.matrix()
        return self._matrix

    def _weighted(self, context: Context, active: Array, scale: Array) -> Array:
        """Return ``s K s`` on the active rows, as a matrix that the caller may overwrite."""
        with context.progress.stage("kernel matrix"):
            if self._repeated:
                matrix = self._whole().copy() if active.all() else self._whole()[np.ix_(active, active)]
            else:
                matrix = self.operator.restricted(active).matrix()
            if np.any(scale != 1):
                matrix *= scale
                matrix *= scale[:, None]
        return matrix

    def image(self, coefficients: Array) -> Array:
        return self._with_trend(self._whole().__matmul__, coefficients)

    def _border(self, context: Context, dual: Dual, first: int) -> Array:
        """Return the rows of ``s K s`` from the row ``first`` on."""
        kernel = self.operator.kernel
        rows = self.operator.rows.restricted(dual.active)
        with context.progress.stage("kernel matrix"):
            new = rows.take(np.arange(first, rows.count))
            parts = context.runner.local.map(
                lambda number: kernel.tile(new, rows.block(number)).matrix(), zip(rows.occupied)
            )
        return np.hstack(parts) * dual.scale * dual.scale[first:, None]

    def _factorised(self, context: Context, dual: Dual, shift: float) -> Bordered | Array:
        """Return the system's Cholesky factor, extending a cached one if possible; or ``s K s``, if there is none."""
        earlier = self.cached_factor
        self.cached_factor = None
        threads = context.budget.threads
        if isinstance(earlier, Bordered) and earlier.shift == shift and len(earlier) < len(dual.scale):
            border = self._border(context, dual, len(earlier))
            with context.progress.stage("factorisation"):
                factor = earlier.extended(border, threads)
                if factor:
                    return factor
        del earlier
        matrix = self._weighted(context, dual.active, dual.scale)
        with context.progress.stage("factorisation"):
            return Bordered(shift).extended(matrix, threads) or matrix

    def _solve(self, context: Context, dual: Dual, problem: RidgeProblem) -> DualAnswer:
        right = dual.right
        shifts = dual.shifts
        count = len(dual.shifts)
        threads = context.budget.threads
        distinct, position = np.unique(shifts, return_inverse=True)
        basis = dual.free.basis
        rank = dual.free.rank
        one_shift = len(distinct) == 1 and len(dual.scale) > 0
        matrix = (
            self._factorised(context, dual, distinct[0])
            if one_shift
            else self._weighted(context, dual.active, dual.scale)
        )
        if rank:  # extra columns for each penalty eliminate the unpenalised terms
            right = np.hstack([right, np.tile(basis, len(distinct))])
            shifts = np.concatenate([shifts, np.repeat(distinct, rank)])
        with context.progress.stage("factorisation"):
            solve = solve_by_eigen if len(distinct) > CHOLESKY_PENALTIES and self._repeated else solve_shifted
            solved: Array | None
            if isinstance(matrix, Bordered):
                solved = matrix.solve(right)
            else:  # for a single shift, Cholesky has failed already
                solved = None if one_shift else solve(matrix, right, shifts, threads)
            if solved is None:
                assert not isinstance(matrix, Bordered)
                if 4 * matrix.nbytes > context.budget.driver:
                    raise BudgetError(
                        "The kernel matrix plus the penalty is singular or indefinite, and a least-squares solution "
                        f"needs {size_text(4 * matrix.nbytes + context.budget.reserved)} of memory. Raise alpha or "
                        "memory_limit."
                    )
                return _least_squares(matrix, dual, problem.tol, threads)
        u = solved[:, :count]
        extras = np.split(solved[:, count:], len(distinct), axis=1) if rank else []
        for number, extra in enumerate(extras):
            columns = position == number
            u[:, columns] -= extra @ (
                np.linalg.pinv(basis.T @ extra) @ (basis.T @ u[:, columns] - dual.total[:, columns])
            )
        remainder = dual.right - (matrix.times(u) if isinstance(matrix, Bordered) else matrix @ u + dual.shifts * u)
        self.cached_factor = matrix if self.grows and isinstance(matrix, Bordered) else None
        return DualAnswer(u, remainder, dual.norms(remainder) <= problem.tol * dual.reference)

    def leave_one_out(self, context: Context, alphas: Array) -> Array:
        """Return the leave-one-out errors at every penalty, from one eigendecomposition.

        With G the inverse of the system, bordered for the unpenalised terms, row i's error is ``u_i / (s_i G_ii)``.
        A singular system scores NaN.
        """
        labels = self.rows.block(0)
        active = labels.w > 0
        scale = np.sqrt(labels.w[active])
        y = labels.y[active]
        if self._intercept:
            y = y - y.mean(axis=0)
        matrix = self._weighted(context, active, scale)
        basis = self._free(active, scale).basis
        with context.progress.stage("factorisation"):
            values, vectors = eigen(matrix, context.budget.threads)
            projected = vectors.T @ np.hstack([scale[:, None] * y, basis])
            squares = np.square(vectors, out=matrix)
            # A row that alone sets a term of the trend cannot be left out.
            scored = (basis**2).sum(axis=1) < (1 - 1e-9 if basis.shape[1] > 1 else np.inf)
            errors = np.full((len(alphas), y.shape[1]), np.nan)
            for row, alpha in enumerate(alphas):
                inverse = inverse_eigenvalues(values, alpha)
                if inverse.all():
                    solved = vectors @ (inverse[:, None] * projected)
                    diagonal = squares @ inverse
                    u, extra = np.split(solved, [y.shape[1]], axis=1)
                    mixed = extra @ np.linalg.pinv(basis.T @ extra)
                    u = u - mixed @ (basis.T @ u)
                    diagonal = diagonal - np.einsum("ij,ij->i", mixed, extra)
                    errors[row] = ((u[scored] / diagonal[scored, None]) ** 2).sum(axis=0) / (scale[scored] ** 2).sum()
        return errors

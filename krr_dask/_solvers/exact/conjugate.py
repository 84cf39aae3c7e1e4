"""The exact iterative solver: preconditioned CG over stored or recomputed tiles."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask._data.rows import loaded
from krr_dask._linalg import cg
from krr_dask._operators.base import EXACT, ROUGH, Operator
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.stages import once, resumed
from krr_dask._solvers.base import Ridge, iterate
from krr_dask._solvers.exact.dual import Dual, DualAnswer, ExactPlan, ExactSolver
from krr_dask._solvers.method import Training
from krr_dask._solvers.preconditioners.base import Inverse, Preconditioner, Target
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix
from krr_dask.kernels._bound import BoundKernel


@dataclass(frozen=True)
class _Aim(Record):
    """Checkpointed, so that a resumed fit builds the same preconditioner."""

    reduction: float = stored("reduction")
    fast: bool = stored("fast")


def _magnitudes(operator: Operator, scale: Array) -> tuple[float, float]:
    """Estimates of the largest eigenvalue of ``s K s`` and of its entries' root mean square, from a few rows."""
    count = operator.rows.count
    index = np.unique(np.linspace(0, count - 1, 128).astype(np.intp))
    points = operator.rows.take(index)
    sample = operator.kernel.tile(points, points).matrix() * np.outer(scale[index], scale[index])
    return float(np.linalg.eigvalsh(sample)[-1] * count / len(index)), float(np.linalg.norm(sample) / len(index))


def _columns_task(kernel: BoundKernel, block: Any, Z: Matrix, values: Array) -> Array:
    return kernel.tile(loaded(block), Z).product(values)


class _System:
    """With an intercept, CG stays inside the constraint, so the intercept costs no extra column."""

    def __init__(self, operator: Operator, dual: Dual) -> None:
        self._operator, self._dual = operator, dual
        self._last = np.full(dual.right.shape, np.nan), np.empty(dual.right.shape)

    def use(self, preconditioner: Inverse) -> None:
        self._preconditioner, count = preconditioner, len(self._dual.shifts)
        if self._dual.total is not None:
            normal = preconditioner(np.repeat(self._dual.scale[:, None], count, axis=1), np.arange(count))
            self._normal = normal / (self._dual.scale @ normal)

    def _product(self, vectors: Array, columns: Array, fast: bool) -> Array:
        scale = self._dual.scale[:, None]
        product = self._operator.product(scale * vectors, ROUGH if fast else EXACT)
        return scale * product + self._dual.shifts[columns] * vectors

    def remainder(self, solution: Array, columns: Array) -> Array:
        """Remembered, so that the final answer reuses the last true residual."""
        seen, remainders = self._last
        new = (solution != seen[:, columns]).any(axis=0)
        if new.any():
            product = self._product(solution[:, new], columns[new], False) if solution.any() else 0
            seen[:, columns[new]], remainders[:, columns[new]] = (
                solution[:, new],
                self._dual.right[:, columns[new]] - product,
            )
        return remainders[:, columns]

    def apply(self, vectors: Array, columns: Array, fast: bool) -> Array:
        return self._dual.projected(self._product(vectors, columns, fast))

    def residual(self, solution: Array, columns: Array) -> Array:
        return self._dual.projected(self.remainder(solution, columns))

    def precondition(self, residuals: Array, columns: Array) -> Array:
        directions = self._preconditioner(residuals, columns)
        if self._dual.total is not None:
            directions -= self._normal[:, columns] * (self._dual.scale @ directions)
        return self._dual.projected(directions)


class ConjugateSolver(ExactSolver):
    _last_image: tuple[Array, Array] | None = None

    def __init__(self, context: Context, training: Training, plan: ExactPlan, preconditioner: Preconditioner) -> None:
        super().__init__(context, training, plan)
        self._preconditioner = preconditioner

    def _columns_product(self, index: Array, values: Array) -> Array:
        """``K[:, index] @ values`` for sorted positions."""
        kernel, rows = self.operator.kernel, self.operator.rows
        out = np.zeros((rows.count, values.shape[1]))
        for part in spans(len(index), int(rows.offsets[1])):
            Z = rows.tasks.share(rows.take(index[part]))
            out += np.vstack(rows.tasks.map(_columns_task, ((kernel, block, Z, values[part]) for block in rows.shared)))
        return out

    def next_image(self, coefficients: Array) -> Array:
        operator = self.operator
        last, image = self._last_image or np.zeros((2, *coefficients.shape))
        changed = np.flatnonzero((coefficients != last).any(axis=1))
        cheap = len(changed) * self.size * operator.kernel.traits.entry_seconds < 0.6 * operator.pass_seconds()
        # An update keeps the rounding errors of what it cancels.
        if cheap and np.abs(last).max() <= 10 * np.abs(coefficients).max():
            image = image + self._columns_product(changed, coefficients[changed] - last[changed])
        else:
            image = operator.product(coefficients)
        self._last_image = coefficients.copy(), image
        return image

    def _first_state(self, system: _System, dual: Dual, problem: Ridge, fast: bool, noise: float) -> cg.CGState:
        u = np.zeros(dual.right.shape) if dual.start is None else dual.start
        if dual.total is not None:
            u = u + np.outer(dual.scale, dual.total - dual.scale @ u) / (dual.scale @ dual.scale)
        residual = system.residual(u, np.arange(len(dual.shifts)))
        goal = problem.tol * dual.reference
        if problem.gap is not None:
            norms = np.linalg.norm(residual, axis=0)
            goal = np.maximum(np.minimum(np.sqrt(problem.gap), 0.3 * norms), 1e-14 * dual.reference)
        return cg.start(u, residual, goal, fast, noise)

    def _inverse(self, context: Context, operator: Operator, dual: Dual, state: cg.CGState, top: float) -> Inverse:
        reduction = max(float(np.min(state.goal[state.open] / state.best_norm[state.open])), 1e-16)
        aim = once(context, "aim", _Aim, lambda _: _Aim(reduction, state.fast))
        target = Target(
            kernel=operator.kernel,
            rows=operator.rows,
            scale=dual.scale,
            shifts=dual.shifts,
            top=top,
            reduction=aim.reduction,
            pass_seconds=operator.pass_seconds(ROUGH if aim.fast else EXACT, len(dual.shifts)),
        )
        with context.progress.stage("preconditioner"):
            return self._preconditioner.build(context, target)

    def _solve(self, context: Context, dual: Dual, problem: Ridge) -> DualAnswer:
        if not dual.active.any():
            return DualAnswer(dual.right, dual.right, np.ones(len(dual.shifts), bool))
        operator = self.operator.restricted(dual.active)
        system, rank, (top, typical) = _System(operator, dual), 0, _magnitudes(operator, dual.scale)
        noise = 2e-7 * np.sqrt(operator.rows.count) * typical  # the entries' rounding errors add up like a random walk
        state = resumed(context, "cg", cg.CGState) or self._first_state(
            system, dual, problem, operator.gains_when_rough, noise
        )
        if state.open.any():
            system.use(inverse := self._inverse(context, operator, dual, state, top))
            state, rank = iterate(context, system, state, problem.max_steps, problem.tol), inverse.rank
        with context.progress.stage("conjugate gradients"):
            remainder = system.remainder(state.best, np.arange(len(dual.shifts)))
        (context.scratch / f"{context.scope}factor").remove()
        converged = dual.norms(remainder) <= state.goal
        return DualAnswer(state.best, remainder, converged, state.steps, state.history * problem.tol, rank)

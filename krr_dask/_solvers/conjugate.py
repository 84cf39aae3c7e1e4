"""The exact iterative solver: preconditioned CG over stored or recomputed tiles."""

import numpy as np

from krr_dask._blocked.operator import KernelOperator
from krr_dask._linalg import cg
from krr_dask._runtime.context import Context
from krr_dask._solvers.base import iterate
from krr_dask._solvers.exact import Dual, DualAnswer, ExactSolver
from krr_dask._solvers.growth import Growth
from krr_dask._solvers.preconditioner import Preconditioner
from krr_dask._types import Array


def _magnitudes(operator: KernelOperator, scale: Array) -> tuple[float, float]:
    """Estimates of the largest eigenvalue of ``s K s`` and of its entries' root mean square, from a few rows."""
    index = np.unique(np.linspace(0, operator.count - 1, 128).astype(np.intp))
    points = operator.rows(index)
    sample = operator.kernel._tile(points, points).matrix() * np.outer(scale[index], scale[index])
    top = np.linalg.eigvalsh(sample)[-1] * operator.count / len(index)
    return float(top), float(np.linalg.norm(sample) / len(index))


class _System:
    """With an intercept, CG stays inside the constraint, so the intercept costs no extra column."""

    def __init__(self, operator: KernelOperator, dual: Dual) -> None:
        self._operator, self._dual = operator, dual
        self._last = np.full(dual.right.shape, np.nan), np.empty(dual.right.shape)

    def use(self, preconditioner: Preconditioner) -> None:
        self._preconditioner, count = preconditioner, len(self._dual.shifts)
        if self._dual.total is not None:
            normal = preconditioner(np.repeat(self._dual.scale[:, None], count, axis=1), np.arange(count))
            self._normal = normal / (self._dual.scale @ normal)

    def _product(self, vectors: Array, columns: Array, fast: bool) -> Array:
        scale = self._dual.scale[:, None]
        product = self._operator.product(scale * vectors, np.float32 if fast else np.float64)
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

    def image(self, coefficients: Array) -> Array:
        """Between Newton steps, from the last image if few rows have changed."""
        operator = self.operator
        if self.settings.is_ridge or coefficients.shape[1] > 1:
            return operator.product(coefficients)
        last, image = self._last_image or np.zeros((2, *coefficients.shape))
        changed = np.flatnonzero((coefficients != last).any(axis=1))
        cheap = len(changed) * operator.count * operator.entry_seconds < 0.6 * operator.pass_seconds()
        # An update keeps the rounding errors of what it cancels.
        if cheap and np.abs(last).max() <= 10 * np.abs(coefficients).max():
            image = image + operator.columns_product(changed, coefficients[changed] - last[changed])
        else:
            image = operator.product(coefficients)
        self._last_image = coefficients.copy(), image
        return image

    def _first_state(self, system: _System, dual: Dual, fast: bool, noise: float) -> cg.CGState:
        u = np.zeros(dual.right.shape) if dual.start is None else dual.start
        if dual.total is not None:
            u = u + np.outer(dual.scale, dual.total - dual.scale @ u) / (dual.scale @ dual.scale)
        residual = system.residual(u, np.arange(len(dual.shifts)))
        goal = self.settings.tol * dual.reference
        if dual.gap is not None:
            norms = np.linalg.norm(residual, axis=0)
            goal = np.maximum(np.minimum(np.sqrt(dual.gap), 0.3 * norms), 1e-14 * dual.reference)
        return cg.start(u, residual, goal, fast, noise)

    def _solve(self, context: Context, dual: Dual) -> DualAnswer:
        if not dual.active.any():
            return DualAnswer(dual.right, dual.right, dual.reference)
        operator = self.operator.restricted(dual.active)
        system, rank = _System(operator, dual), 0
        top, typical = _magnitudes(operator, dual.scale)
        if (saved := context.load("cg")) is not None:
            state = cg.CGState(**saved)
        else:
            noise = 2e-7 * np.sqrt(operator.count) * typical  # the entries' rounding errors add up like a random walk
            fast = operator.store is None and operator.kernel._gains_from_float32()
            state = self._first_state(system, dual, fast, noise)
        if state.open.any():
            # Checkpointed, so that a resumed fit grows the factor to the same rank.
            reduction = max(float(np.min(state.goal[state.open] / state.best_norm[state.open])), 1e-16)
            aim = context.once("aim", lambda _: {"reduction": reduction, "fast": state.fast})
            seconds = operator.pass_seconds(np.float32 if aim["fast"] else np.float64, len(dual.shifts))
            growth = Growth(context, self.plan, seconds, dual.shifts, top, aim["reduction"])
            preconditioner = Preconditioner(context, operator, dual.scale, dual.shifts, self.plan, growth)
            system.use(preconditioner)
            state, rank = iterate(context, system, state, self.max_steps, self.settings.tol), preconditioner.rank
        with context.progress.stage("conjugate gradients"):
            remainder = system.remainder(state.best, np.arange(len(dual.shifts)))
        (context.scratch / f"{context.scope}factor").remove()
        return DualAnswer(state.best, remainder, state.goal, state.steps, state.history * self.settings.tol, rank)

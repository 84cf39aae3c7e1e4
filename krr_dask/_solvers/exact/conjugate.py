"""The exact iterative solver: preconditioned CG over stored or recomputed tiles."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask._linalg import cg
from krr_dask._operators.accuracy import RESIDUAL_ERROR, STEP_ERROR
from krr_dask._operators.base import Allowance, Operator
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.stages import once, resumed
from krr_dask._solvers.base import RidgeProblem, Solution, iterate
from krr_dask._solvers.exact.dual import Dual, DualAnswer, ExactPlan, ExactSolver
from krr_dask._solvers.method import Training
from krr_dask._solvers.preconditioners.base import Inverse, Preconditioner, ShiftedSystem
from krr_dask._solvers.preconditioners.low_rank import ReusableFactor
from krr_dask._types import Array, Precision

#: An earlier preconditioner serves up to this many times its rows.
_STILL_SUITS = 1.3


@dataclass(frozen=True)
class _PreconditionerGoal(Record):
    """What the preconditioner is built for. It is checkpointed, so that a resumed fit builds the same one."""

    reduction: float = stored("reduction")
    in_float32: bool = stored("fast")


def _magnitudes(operator: Operator, scale: Array) -> tuple[float, float]:
    """Estimate, from a few rows, the largest eigenvalue of ``s K s`` and the root mean square of its entries."""
    count = operator.rows.count
    index = np.unique(np.linspace(0, count - 1, 128).astype(np.intp))
    points = operator.rows.take(index)
    sample = operator.kernel.tile(points, points).matrix() * np.outer(scale[index], scale[index])
    return float(np.linalg.eigvalsh(sample)[-1] * count / len(index)), float(np.linalg.norm(sample) / len(index))


class _ProjectedSystem:
    """The dual system for projected CG. Steps keep to the constraint, so unpenalised terms cost no extra column."""

    def __init__(self, operator: Operator, dual: Dual, goal: Array) -> None:
        self._operator, self._dual, self.goal = operator, dual, goal
        self._last = np.full(dual.right.shape, np.nan), np.empty(dual.right.shape)
        #: The error of each column's last remainder.
        self.error_bound = np.zeros(len(dual.shifts))

    def use(self, preconditioner: Inverse) -> None:
        """Take the preconditioner, and prepare the projection that goes with it."""
        self._preconditioner = preconditioner
        basis = self._dual.free.basis
        _, columns, self._shift_of = np.unique(self._dual.shifts, return_index=True, return_inverse=True)
        #: For each distinct shift, the directions that take a step back inside the constraint.
        self._normals: list[Array] = []
        images = [preconditioner(np.repeat(term[:, None], len(columns), axis=1), columns) for term in basis.T]
        if images:
            by_shift = np.transpose(images, (2, 1, 0))
            self._normals = [image @ np.linalg.pinv(basis.T @ image) for image in by_shift]

    def _product(
        self, vectors: Array, columns: Array, precision: Precision, allowed: Array | None
    ) -> tuple[Array, Array]:
        """Return ``(s K s + shifts) vectors`` and the norms of its errors, which are to stay within ``allowed``.

        With None for that, the product is a step's, and may be off by a small share of its norm.
        """
        scale = self._dual.scale[:, None]
        shifted = self._dual.shifts[columns] * vectors

        def norms(product: Array) -> Array:
            return STEP_ERROR * self._dual.norms(scale * product + shifted) if allowed is None else allowed

        allowance = Allowance(norms, self._dual.scale)
        product, errors = self._operator.product_within(scale * vectors, precision, allowance)
        return scale * product + shifted, errors

    def remainder(self, solution: Array, columns: Array) -> Array:
        """Return ``right - (s K s + shifts) solution``. The last is remembered, for the final answer to reuse."""
        seen, remainders = self._last
        new = (solution != seen[:, columns]).any(axis=0)
        if new.any():
            changed = columns[new]
            product = np.zeros(1)
            if solution.any():
                product, self.error_bound[changed] = self._product(
                    solution[:, new], changed, np.float64, RESIDUAL_ERROR * self.goal[changed]
                )
            seen[:, changed] = solution[:, new]
            remainders[:, changed] = self._dual.right[:, changed] - product
        return remainders[:, columns]

    def apply(self, vectors: Array, columns: Array, precision: Precision) -> Array:
        return self._dual.free.without(self._product(vectors, columns, precision, None)[0])

    def residual(self, solution: Array, columns: Array) -> Array:
        return self._dual.free.without(self.remainder(solution, columns))

    def precondition(self, residuals: Array, columns: Array) -> Array:
        directions = self._preconditioner(residuals, columns)
        for number, normals in enumerate(self._normals):
            of_shift = self._shift_of[columns] == number
            directions[:, of_shift] -= normals @ (self._dual.free.basis.T @ directions[:, of_shift])
        return self._dual.free.without(directions)


class ConjugateSolver(ExactSolver):
    _iterates = True
    _last_image: tuple[Array, Array] | None = None
    #: The name of the preconditioner that was last built.
    _used: str | None = None

    def __init__(self, context: Context, training: Training, plan: ExactPlan, preconditioner: Preconditioner) -> None:
        super().__init__(context, training, plan.operator, plan.resident)
        self._preconditioner = preconditioner

    def next_image(self, coefficients: Array) -> Array:
        operator = self.operator
        last, image = self._last_image or np.zeros((2, *coefficients.shape))
        changed = np.flatnonzero((coefficients != last).any(axis=1))
        cheap = len(changed) * self.size * operator.kernel.traits.entry_seconds < 0.6 * operator.pass_seconds()
        # An update keeps the rounding errors of what it cancels.
        if cheap and np.abs(last).max() <= 10 * np.abs(coefficients).max():
            image = image + operator.columns_product(changed, coefficients[changed] - last[changed])
        else:
            image = operator.product(coefficients)
        self._last_image = coefficients.copy(), image
        return image

    def _first_state(
        self, system: _ProjectedSystem, dual: Dual, problem: RidgeProblem, precision: Precision, noise: float
    ) -> cg.CGState:
        """Return CG's state at the warm start, or at zero, with the residual that each column must reach."""
        u = dual.feasible(np.zeros(dual.right.shape) if dual.start is None else dual.start)
        residual = system.residual(u, np.arange(len(dual.shifts)))
        goal = system.goal
        if problem.gap is not None:
            norms = np.linalg.norm(residual, axis=0)
            goal = np.maximum(np.minimum(np.sqrt(problem.gap), 0.3 * norms), 1e-14 * dual.reference)
        return cg.start(u, residual, goal * self._margin, precision, noise)

    @property
    def _margin(self) -> float:
        """The share of the tolerance that CG may use, if the rest is for the error of the sums."""
        return 1.0 if self.operator.summation == "direct" else 1 / (1 + RESIDUAL_ERROR)

    def _inverse(self, context: Context, operator: Operator, dual: Dual, state: cg.CGState, top: float) -> Inverse:
        """Build the preconditioner, or extend the one that a fit with fewer rows left."""
        reduction = max(float(np.min(state.goal[state.open] / state.best_norm[state.open])), 1e-16)
        aim = once(context, "aim", _PreconditionerGoal, lambda _: _PreconditionerGoal(reduction, state.in_float32))
        shifted = ShiftedSystem(
            kernel=operator.kernel,
            rows=operator.rows,
            scale=dual.scale,
            shifts=dual.shifts,
            top=top,
            reduction=aim.reduction,
            pass_seconds=operator.pass_seconds(np.float32 if aim.in_float32 else np.float64, len(dual.shifts)),
            grows=self.grows,
        )
        earlier = self.cached_factor
        self.cached_factor = None
        with context.progress.stage("preconditioner"):
            if isinstance(earlier, ReusableFactor) and operator.rows.count <= _STILL_SUITS * earlier.first_rows:
                inverse: Inverse = earlier.grown(context, shifted).inverse(context)
            else:
                del earlier
                inverse = self._preconditioner.build(context, shifted)
        self.cached_factor = getattr(inverse, "kept", None)
        return inverse

    def _solve(self, context: Context, dual: Dual, problem: RidgeProblem) -> DualAnswer:
        if not dual.active.any():
            return DualAnswer(dual.right, dual.right, np.ones(len(dual.shifts), bool))
        operator = self.operator.restricted(dual.active)
        system = _ProjectedSystem(operator, dual, problem.tol * dual.reference)
        rank = 0
        top, typical = _magnitudes(operator, dual.scale)
        state = resumed(context, "cg", cg.CGState) or self._first_state(
            system, dual, problem, operator.quickest_precision, operator.rounding(typical)
        )
        system.goal = state.goal
        if state.open.any():
            inverse = self._inverse(context, operator, dual, state, top)
            system.use(inverse)
            state = iterate(context, system, state, problem.max_steps, problem.tol)
            rank = inverse.rank
            self._used = inverse.name
        with context.progress.stage("conjugate gradients"):
            remainder = system.remainder(state.best, np.arange(len(dual.shifts)))
        (context.scratch / f"{context.scope}factor").remove()
        converged = dual.norms(remainder) + system.error_bound <= state.goal / self._margin
        history = state.history * problem.tol * self._margin
        return DualAnswer(state.best, remainder, converged, state.steps, history, rank, error_bound=system.error_bound)

    def solve_last(self, context: Context, name: str, problem: RidgeProblem) -> Solution:
        solution = super().solve_last(context, name, problem)
        if self.operator.summation != "direct" and self.operator.check is None:  # it came from a checkpoint
            self.image(solution.coefficients)
        return solution

    @property
    def facts(self) -> dict[str, Any]:
        known = {"preconditioner": self._used, "tree_check": self.operator.check}
        return {name: value for name, value in known.items() if value}

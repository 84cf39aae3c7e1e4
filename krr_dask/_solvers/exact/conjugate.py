"""The exact iterative solver: preconditioned CG over stored or recomputed tiles."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask._linalg import cg
from krr_dask._operators.base import EXACT, ROUGH, Allowance, Operator
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.stages import once, resumed
from krr_dask._solvers.base import RidgeProblem, Solution, iterate
from krr_dask._solvers.exact.dual import Dual, DualAnswer, ExactPlan, ExactSolver
from krr_dask._solvers.method import Training
from krr_dask._solvers.preconditioners.base import Inverse, Preconditioner, ShiftedSystem
from krr_dask._solvers.preconditioners.low_rank import ReusableFactor
from krr_dask._types import Array

#: Where sums are not direct: the error of a step's product over its norm, and that of a true residual over its goal.
_STEP_ERROR, _DOUBT = 3e-3, 0.1
#: An earlier preconditioner serves up to this many times its rows.
_STILL_SUITS = 1.3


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


class _System:
    """CG stays inside the constraint, so the unpenalised terms cost no extra column."""

    def __init__(self, operator: Operator, dual: Dual, goal: Array) -> None:
        self._operator, self._dual, self.goal = operator, dual, goal
        self._last = np.full(dual.right.shape, np.nan), np.empty(dual.right.shape)
        #: The error of each column's last remainder.
        self.doubt = np.zeros(len(dual.shifts))

    def use(self, preconditioner: Inverse) -> None:
        self._preconditioner, basis = preconditioner, self._dual.free.basis
        _, columns, self._shift_of = np.unique(self._dual.shifts, return_index=True, return_inverse=True)
        normals = [preconditioner(np.repeat(own[:, None], len(columns), axis=1), columns) for own in basis.T]
        #: For each distinct shift, the directions that take a step back inside the constraint.
        self._normals = [
            own @ np.linalg.pinv(basis.T @ own) for own in (np.transpose(normals, (2, 1, 0)) if normals else ())
        ]

    def _product(self, vectors: Array, columns: Array, fast: bool, allowed: Array | None) -> tuple[Array, Array]:
        """Without an error that is ``allowed``, it is a step's."""
        scale, shifted = self._dual.scale[:, None], self._dual.shifts[columns] * vectors

        def norms(product: Array) -> Array:
            return _STEP_ERROR * self._dual.norms(scale * product + shifted) if allowed is None else allowed

        allowance = Allowance(norms, self._dual.scale)
        product, errors = self._operator.product_within(scale * vectors, ROUGH if fast else EXACT, allowance)
        return scale * product + shifted, errors

    def remainder(self, solution: Array, columns: Array) -> Array:
        """Remembered, so that the final answer reuses the last true residual."""
        seen, remainders = self._last
        new = (solution != seen[:, columns]).any(axis=0)
        if new.any():
            own, product = columns[new], np.zeros(1)
            if solution.any():
                product, self.doubt[own] = self._product(solution[:, new], own, False, _DOUBT * self.goal[own])
            seen[:, own], remainders[:, own] = solution[:, new], self._dual.right[:, own] - product
        return remainders[:, columns]

    def apply(self, vectors: Array, columns: Array, fast: bool) -> Array:
        return self._dual.free.without(self._product(vectors, columns, fast, None)[0])

    def residual(self, solution: Array, columns: Array) -> Array:
        return self._dual.free.without(self.remainder(solution, columns))

    def precondition(self, residuals: Array, columns: Array) -> Array:
        directions = self._preconditioner(residuals, columns)
        for number, normals in enumerate(self._normals):
            own = self._shift_of[columns] == number
            directions[:, own] -= normals @ (self._dual.free.basis.T @ directions[:, own])
        return self._dual.free.without(directions)


class ConjugateSolver(ExactSolver):
    _last_image: tuple[Array, Array] | None = None
    _used: str | None = None

    def __init__(self, context: Context, training: Training, plan: ExactPlan, preconditioner: Preconditioner) -> None:
        super().__init__(context, training, plan)
        self._preconditioner = preconditioner

    def next_image(self, coefficients: Array) -> Array:
        operator = self.operator
        last, image = self._last_image or np.zeros((2, *coefficients.shape))
        changed = np.flatnonzero((coefficients != last).any(axis=1))
        cheap = len(changed) * self.size * operator.kernel.traits.entry_seconds < 0.6 * operator.pass_seconds()
        # An update keeps the rounding errors of what it cancels.
        if cheap and np.abs(last).max() <= 10 * np.abs(coefficients).max():
            image = image + self.columns_product(changed, coefficients[changed] - last[changed])
        else:
            image = operator.product(coefficients)
        self._last_image = coefficients.copy(), image
        return image

    def _first_state(self, system: _System, dual: Dual, problem: RidgeProblem, fast: bool, noise: float) -> cg.CGState:
        u = dual.feasible(np.zeros(dual.right.shape) if dual.start is None else dual.start)
        residual, goal = system.residual(u, np.arange(len(dual.shifts))), system.goal
        if problem.gap is not None:
            norms = np.linalg.norm(residual, axis=0)
            goal = np.maximum(np.minimum(np.sqrt(problem.gap), 0.3 * norms), 1e-14 * dual.reference)
        return cg.start(u, residual, goal * self._margin, fast, noise)

    @property
    def _margin(self) -> float:
        """The share of the tolerance that CG may use, if the rest is for the error of the sums."""
        return 1.0 if self.operator.summation == "direct" else 1 / (1 + _DOUBT)

    def _inverse(self, context: Context, operator: Operator, dual: Dual, state: cg.CGState, top: float) -> Inverse:
        reduction = max(float(np.min(state.goal[state.open] / state.best_norm[state.open])), 1e-16)
        aim = once(context, "aim", _Aim, lambda _: _Aim(reduction, state.fast))
        target = ShiftedSystem(
            kernel=operator.kernel,
            rows=operator.rows,
            scale=dual.scale,
            shifts=dual.shifts,
            top=top,
            reduction=aim.reduction,
            pass_seconds=operator.pass_seconds(ROUGH if aim.fast else EXACT, len(dual.shifts)),
            grows=self.grows,
        )
        earlier, self.cached_factor = self.cached_factor, None
        with context.progress.stage("preconditioner"):
            if isinstance(earlier, ReusableFactor) and operator.rows.count <= _STILL_SUITS * earlier.first_rows:
                inverse: Inverse = earlier.grown(context, target).inverse(context)
            else:
                del earlier
                inverse = self._preconditioner.build(context, target)
        self.cached_factor = getattr(inverse, "kept", None)
        return inverse

    def _solve(self, context: Context, dual: Dual, problem: RidgeProblem) -> DualAnswer:
        if not dual.active.any():
            return DualAnswer(dual.right, dual.right, np.ones(len(dual.shifts), bool))
        operator = self.operator.restricted(dual.active)
        system, rank = _System(operator, dual, problem.tol * dual.reference), 0
        top, typical = _magnitudes(operator, dual.scale)
        state = resumed(context, "cg", cg.CGState) or self._first_state(
            system, dual, problem, operator.gains_when_rough, operator.rounding(typical)
        )
        system.goal = state.goal
        if state.open.any():
            system.use(inverse := self._inverse(context, operator, dual, state, top))
            state, rank = iterate(context, system, state, problem.max_steps, problem.tol), inverse.rank
            self._used = inverse.name
        with context.progress.stage("conjugate gradients"):
            remainder = system.remainder(state.best, np.arange(len(dual.shifts)))
        (context.scratch / f"{context.scope}factor").remove()
        converged = dual.norms(remainder) + system.doubt <= state.goal / self._margin
        history = state.history * problem.tol * self._margin
        return DualAnswer(state.best, remainder, converged, state.steps, history, rank, doubt=system.doubt)

    def solve_last(self, context: Context, name: str, problem: RidgeProblem) -> Solution:
        solution = super().solve_last(context, name, problem)
        if self.operator.summation != "direct" and self.operator.check is None:  # it came from a checkpoint
            self.image(solution.coefficients)
        return solution

    @property
    def facts(self) -> dict[str, Any]:
        known = {"preconditioner": self._used, "tree_check": self.operator.check}
        return {name: value for name, value in known.items() if value}

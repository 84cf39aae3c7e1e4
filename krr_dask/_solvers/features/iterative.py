"""CG on the features' normal equations. A step costs n m kernel entries, where the Gram matrix costs n m^2."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import Block
from krr_dask._linalg import cg
from krr_dask._model.basis import Basis
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sum_blocks
from krr_dask._runtime.stages import resumed
from krr_dask._solvers.base import RidgeProblem, Solution, iterate, over_penalty, per_column, relative
from krr_dask._solvers.features.base import FeatureSolver
from krr_dask._types import Array, Precision, State

#: Applies a preconditioner to the residuals of the given columns.
Inverse = Callable[[Array, Array], Array]
#: The squared norm of whitened coefficients counts the whitening's shift, and the penalty must not. True residuals
#: leave all of it out. Steps keep this share, or they would run away along dependent centres.
_STEERING_SHARE = 0.3
_LONG_PASS_SECONDS = 8.0


def _labels(block: Block, offset: Array) -> Array:
    """Return ``w``, ``w y`` and any linear term, whose products with the features make the right-hand sides."""
    columns = [block.w, block.w[:, None] * (block.y - offset)]
    if block.linear is not None:
        columns.append(block.linear)
    return np.column_stack(columns)


def _first_pass(block: Block, basis: Basis, size: int, offset: Array) -> State:
    """Return the block's sums for the right-hand sides and for the features' means."""
    block = block.relevant()
    labels = _labels(block, offset)
    products = (
        basis.tile(block.X).products(np.empty((size, 0)), labels)[1]
        if len(block)
        else np.zeros((size, labels.shape[1]))
    )
    return {"products": products, "totals": labels.sum(axis=0), "squares": block.w @ (block.y - offset) ** 2}


def _normal(
    block: Block,
    basis: Basis,
    coefficients: Array,
    intercept: Array,
    targets: Array | None,
    offset: Array,
    precision: Precision,
) -> State:
    """Return ``[Phi, 1]' w (Phi c + b - (y - offset)[:, targets])``; without ``targets``, y is left out."""
    block = block.take(block.w > 0) if not block.w.all() else block
    if len(block) == 0:
        return {"sum": np.zeros(coefficients.shape), "total": np.zeros(len(intercept))}
    shift = np.broadcast_to(intercept, (len(block), len(intercept)))
    if targets is not None:
        shift = shift - (block.y - offset)[:, targets]
    products, total = basis.tile(block.X, precision).normal_product(coefficients, shift, block.w)
    return {"sum": products, "total": total}


class NormalEquations:
    """The normal equations of centred features. Means are subtracted row by row, so float32 cancels nothing.

    What rounding leaves of them is taken off the sums, so an error in the means counts only by its square.
    """

    inverse: Inverse

    def __init__(
        self, context: Context, solver: "IterativeSolver", problem: RidgeProblem, sums: State, pull: Array
    ) -> None:
        self._context = context
        self._solver = solver
        self._rows = problem.rows
        self.shifts = problem.alphas.ravel()
        count = problem.rows.targets
        self.weight = sums["totals"][0]
        products = solver.features.whitening.products(sums["products"])
        totals = sums["totals"][1:].reshape(-1, count).sum(axis=0)
        fraction = 1 / self.weight if solver.intercept else 0.0
        if products.shape[1] > 1 + count:  # the rows have a linear term
            pull = pull + products[:, 1 + count :]
        self.mean = products[:, 0] * fraction
        self._pull = per_column(pull, problem.alphas)
        self.raw_mean = sums["products"][:, 0] / self.weight if solver.intercept else np.zeros(solver.size)
        self.centre = per_column(totals * fraction, problem.alphas)
        self.right = per_column(products[:, 1 : 1 + count] + pull - np.outer(self.mean, totals), problem.alphas)
        self.squares = per_column(sums["squares"] - totals**2 * fraction, problem.alphas)
        #: What the rows' weighted errors add up to at the best intercept: the sum of any linear term.
        self._error_totals = per_column(totals - sums["totals"][1 : 1 + count], problem.alphas)
        #: Each column's solution at its last true residual, and the mean error of the rows there.
        self._checked = np.full(self.right.shape, np.nan)
        self._mean_errors = np.zeros(len(self.shifts))

    def _checkpoint(self, row_seconds: float, *inputs: Array | bool) -> str | None:
        """Return the name under which a long pass with these inputs resumes midway, or None for a short pass."""
        context = self._context
        if self._rows.count * row_seconds < _LONG_PASS_SECONDS * context.runner.threads:
            return None
        name = "pass-" + hashlib.sha256(b"".join(np.asarray(value).tobytes() for value in inputs)).hexdigest()[:16]
        context.journal.forget(
            lambda saved: saved.startswith(f"{context.scope}pass-") and saved != context.scope + name
        )
        return name

    def _pass(
        self, vectors: Array, columns: Array, intercept: Array, targets: Array | None, precision: Precision
    ) -> Array:
        """Return ``Phi' W (Phi vectors + intercept - y)`` for centred features; without ``targets``, y is zero."""
        features = self._solver.features
        coefficients = features.whitening.coefficients(vectors)
        arguments = (
            features.basis,
            coefficients,
            intercept - self.mean @ vectors,
            targets,
            self._solver.offset,
            precision,
        )
        in_float32 = precision is np.float32
        seconds = features.size * costs.entry(features.entry_seconds, len(intercept), in_float32)
        name = self._checkpoint(seconds, coefficients, arguments[2], columns, in_float32, targets is None)
        sums = sum_blocks(self._context, self._rows, _normal, *arguments, row_seconds=seconds, checkpoint=name)
        total = sums["total"]
        if targets is not None:
            total = total - self._error_totals[columns]
            self._checked[:, columns] = vectors
            self._mean_errors[columns] = total / self.weight
        raw = sums["sum"] - np.outer(self.raw_mean, total)
        shift = features.whitening.shift * (1 - _STEERING_SHARE if targets is None else 1)
        if shift:
            raw -= shift * self.shifts[columns] * coefficients
        return features.whitening.products(raw)

    def apply(self, vectors: Array, columns: Array, precision: Precision) -> Array:
        return self._pass(vectors, columns, np.zeros(len(columns)), None, precision) + self.shifts[columns] * vectors

    def residual(self, solution: Array, columns: Array) -> Array:
        """Return the true residual. Targets are subtracted row by row, before whitening magnifies what cancels."""
        errors = self._pass(solution, columns, self.centre[columns], columns % self._rows.targets, np.float64)
        return self._pull[:, columns] - errors - self.shifts[columns] * solution

    def precondition(self, residuals: Array, columns: Array) -> Array:
        return self.inverse(residuals, columns)

    def mean_errors(self, solution: Array) -> Array:
        """Return the rows' mean error at the intercept that the means give. It is free after a true residual."""
        columns = np.flatnonzero((solution != self._checked).any(axis=0))
        if len(columns):
            self.residual(solution[:, columns], columns)
        return self._mean_errors


class IterativeSolver(FeatureSolver):
    """A solver that runs preconditioned CG on the features' normal equations."""

    def _finish(self, problem: RidgeProblem, system: NormalEquations) -> None:
        """Keep what the posterior needs."""

    def _precision(self, weight: float, alpha: float) -> Precision:
        """Return float32 if its errors, magnified by the whitening and summed over the rows, stay below the penalty."""
        gain = self.features.whitening.gain
        fine = (
            self.features.fast_in_float32 and (3e-7 * gain) ** 2 * weight < 0.1 * alpha and 1e-7 * weight < 30 * alpha
        )
        return np.float32 if fine else np.float64

    def _iterated(
        self, context: Context, problem: RidgeProblem, system: NormalEquations, state: cg.CGState
    ) -> Solution:
        """Run CG from this state to its end, and return the best iterate."""
        shifts = system.shifts
        reference = np.linalg.norm(system.right, axis=0)
        state = iterate(context, system, state, problem.max_steps, problem.tol)
        del system.inverse  # its room goes to the posterior
        self._finish(problem, system)
        return Solution(
            coefficients=state.best,
            intercept=system.centre - system.mean @ state.best + np.resize(self.offset, len(shifts)),
            residual=relative(state.best_norm, reference),
            gap=relative(state.best_norm**2, shifts * system.weight),
            converged=state.best_norm <= state.goal,
            signal=over_penalty(system.squares - np.einsum("ij,ij->j", system.right, state.best), shifts),
            steps=max(state.steps, 1),
            history=state.history * problem.tol,
            reference=reference,
        )


class ColdSolver(IterativeSolver):
    """An iterative solver that starts from zero, after one pass for the right-hand sides."""

    @abstractmethod
    def _preconditioner(
        self, context: Context, problem: RidgeProblem, system: NormalEquations, precision: Precision
    ) -> Inverse:
        """Build an approximate inverse of the system, from kernel entries of this precision."""

    def _solve_rows(self, context: Context, problem: RidgeProblem, pull: Array) -> Solution:
        self._gram = None
        with context.progress.stage("preconditioner"):
            arguments = self.features.basis, self.size, self.offset
            sums = sum_blocks(
                context, problem.rows, _first_pass, *arguments, row_seconds=self._row_seconds, checkpoint="sums"
            )
            system = NormalEquations(context, self, problem, sums, pull)
            shifts = system.shifts
            precision = self._precision(system.weight, shifts.min())
            system.inverse = self._preconditioner(context, problem, system, precision)
        if (state := resumed(context, "cg", cg.CGState)) is None:
            reference = np.linalg.norm(system.right, axis=0)
            goal = problem.tol * reference
            if problem.gap is not None:  # every CG step lowers the objective, so a loose solve is safe
                goal = np.clip(np.sqrt(problem.gap * shifts), 1e-4 * reference, 0.1 * reference)
            state = cg.start(np.zeros(system.right.shape), system.right, goal, precision)
        return self._iterated(context, problem, system, state)

"""A trend around any solver that knows only an intercept, by the Frisch-Waugh-Lovell theorem.

Ridge is linear in its targets. So the trend's terms H are fitted as further targets, and the fit of ``y - H b`` is the
fit of y less that of H times b. What remains is a small least-squares problem in b. It is posed on the true objective,
so the errors of an iterative solver count only by their square.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from krr_dask._data.rows import Block, Rows, Step
from krr_dask._model.parts import FeatureGram, LinearCoefficients, Part, TrendUncertainty
from krr_dask._model.trend import Trend, unpenalised, warn_of_dependent_terms
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sum_blocks
from krr_dask._solvers.base import Exported, RidgeProblem, Solution, Solver, over_penalty, relative
from krr_dask._solvers.least_squares import LeastSquares
from krr_dask._solvers.method import Method, Plan, Training
from krr_dask._types import Array, State

#: The inner problems' tolerance over the caller's, since their residuals add up.
_TIGHTENING = 0.03
#: Where the basis holds the trend, the right-hand side is rounding. Residuals are then relative to this share of that
#: of a term as large as the target.
_LEAST_REFERENCE = 1e-3


def plans_with_trend(method: Method, request: Request) -> list[Plan]:
    """Return the method's plans, with room for a trend's terms as targets if it does not fit them itself."""
    shape = request.shape
    if method.fits_trend or shape.terms == 0:
        return method.plans(request)
    work = replace(shape.work, penalties=max(shape.work.penalties, request.distinct_penalties))
    wider = replace(shape, outputs=shape.outputs + shape.terms, targets=shape.targets + shape.terms, work=work)
    return method.plans(replace(request, shape=wider))


def prepared_solver(context: Context, plan: Plan, training: Training) -> Solver:
    """Return the plan's solver, inside a ``TrendSolver`` if it needs one."""
    if training.trend is None or plan.method.fits_trend:
        return plan.prepare(context, training)
    return TrendSolver(context, plan, training, training.trend)


@dataclass(frozen=True)
class _Detrending:
    """The map from targets to the inner solver's: what least squares leaves of them, and then orthonormal terms."""

    trend: Trend
    #: Coefficients of ``[1, H]``: those of each target's least-squares fit, and those of the orthonormal terms.
    least_squares: Array
    orthonormal: Array

    @classmethod
    def of(cls, context: Context, training: Training, trend: Trend) -> "_Detrending":
        fit = LeastSquares.of(context, training.rows, trend, True, training.offset)
        return cls(trend, fit.fitted, fit.orthonormal[:, 1:])

    def applied(self, block: Block) -> Block:
        terms = unpenalised(self.trend, True, block.X)
        return block.replace(y=np.hstack([block.y - terms @ self.least_squares, terms @ self.orthonormal]))

    def undone(self, block: Block) -> Block:
        fitted = unpenalised(self.trend, True, block.X) @ self.least_squares
        return block.replace(y=block.y[:, : fitted.shape[1]] + fitted)


def _error_products(block: Block, targets: int) -> State:
    """Return, by penalty, the terms' errors' weighted products with all errors, and the targets' squared errors."""
    block = block.take(block.w > 0)
    assert block.f is not None
    columns = block.y.shape[1]
    errors = block.y[:, None] - block.f.reshape(len(block), block.f.shape[1] // columns, columns)
    errors = (np.sqrt(block.w)[:, None, None] * errors).swapaxes(0, 1)
    return {
        "products": errors[:, :, targets:].swapaxes(1, 2) @ errors,
        "squared_errors": np.sum(errors[:, :, :targets] ** 2, axis=1),
        "squared_targets": block.w @ block.y[:, :targets] ** 2,
    }


def _with_trend_values(block: Block, trend: Trend, coefficients: Array) -> Block:
    return block.replace(f=block.f + trend.terms(block.X) @ coefficients)


def _inverse_root(matrix: Array) -> Array:
    """Return a square R whose ``R R'`` is the pseudo-inverse of a matrix with eigenvalues between zero and one."""
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    is_kept = values > max(1e-13 * values.max(initial=0), 1e-20)
    return vectors * is_kept / np.sqrt(np.where(is_kept, values, 1))


class TrendSolver(Solver):
    """A column of its coefficients has the inner solver's, and then those of the trend."""

    #: From the last solve, for each distinct penalty: the functions whose squares the trend adds to the variance.
    _uncertainty: list[tuple[Array, Array]]

    def __init__(self, context: Context, plan: Plan, training: Training, trend: Trend) -> None:
        self._trend = trend
        self._detrending = _Detrending.of(context, training, trend)
        self._targets = training.rows.targets
        self._terms = self._detrending.orthonormal.shape[1]
        inner = replace(training, rows=self._inner_rows(training.rows), offset=np.zeros(1), trend=None)
        self._inner = plan.prepare(context, inner)
        self.rows = self._inner.rows.map(self._detrending.undone, targets=self._targets)
        self.size = self._inner.size
        self.route = self._inner.route

    @property
    def facts(self) -> dict[str, Any]:
        return self._inner.facts

    def _inner_rows(self, rows: Rows) -> Rows:
        return rows.map(self._detrending.applied, targets=self._targets + self._terms)

    def _solved_by(
        self, context: Context, problem: RidgeProblem, solve: Callable[[RidgeProblem], Solution]
    ) -> Solution:
        """Have the inner solver fit the targets and the terms at each distinct penalty, and combine those fits."""
        penalties, positions = np.unique(problem.alphas, return_inverse=True)
        rows = self._inner.rows if problem.rows is self.rows else self._inner_rows(problem.rows)
        alphas = np.repeat(penalties[:, None], rows.targets, axis=1)
        inner = solve(problem.replace(rows=rows, alphas=alphas, tol=_TIGHTENING * problem.tol, start=None))
        scored = self._inner.scored(context, rows, self._inner.image(inner.coefficients), inner.intercept)
        sums = sum_blocks(context, scored, _error_products, self._targets)
        self._uncertainty = []
        by_penalty = [self._combined(inner, sums, number, alpha) for number, alpha in enumerate(penalties)]
        # The problem's columns, among those of every distinct penalty and target.
        wanted = (positions.reshape(problem.alphas.shape) * self._targets + np.arange(self._targets)).ravel()
        joined = {name: np.concatenate([part[name] for part in by_penalty], axis=-1) for name in by_penalty[0]}
        solution = inner.replace(**{name: values[..., wanted] for name, values in joined.items()})
        return solution.replace(converged=solution.residual <= problem.tol)

    def _combined(self, inner: Solution, sums: State, number: int, alpha: float) -> dict[str, Array]:
        """Return the fields of the targets' solution at one penalty, from the fits of the targets and the terms."""
        targets = self._targets
        columns = slice(number * (targets + self._terms), (number + 1) * (targets + self._terms))
        fits = inner.coefficients[:, columns]
        intercepts = inner.intercept[columns]
        of_targets, of_terms = np.split(fits, [targets], axis=1)

        # The objective is a quadratic in b, whose matrix is the Schur complement of the whole system.
        products = sums["products"][number] + alpha * self._inner.inner_products(of_terms, fits)
        root = _inverse_root(products[:, targets:])
        explained = root.T @ products[:, :targets]
        b = root @ explained
        norms = [self._inner.inner_products(fit, fit).item() for fit in of_targets.T[:, :, None]]
        objective = sums["squared_errors"][number] + alpha * np.array(norms) - np.sum(explained**2, axis=0)

        # The part of each orthonormal term that its fit leaves is ``[1, H] @ unexplained`` less that fit.
        unexplained = self._detrending.orthonormal.copy()
        unexplained[0] -= intercepts[targets:]
        self._uncertainty.append((unexplained @ root, of_terms @ root))
        unpenalised_coefficients = self._detrending.least_squares + unexplained @ b

        mixing = np.vstack([np.eye(targets), np.abs(b)])
        references = np.asarray(inner.reference)[columns]
        least = _LEAST_REFERENCE * np.sqrt(sums["squared_targets"]) * references[targets:].max(initial=0)
        reference = np.maximum(references[:targets], least)
        return {
            "coefficients": np.vstack([of_targets - of_terms @ b, unpenalised_coefficients[1:]]),
            "intercept": intercepts[:targets] + unpenalised_coefficients[0],
            "residual": relative((inner.residual[columns] * references) @ mixing, reference),
            "reference": reference,
            "gap": (np.sqrt(inner.gap[columns]) @ mixing) ** 2,
            "signal": over_penalty(np.maximum(objective, 0), np.full(targets, alpha)),
        }

    def solve(self, context: Context, problem: RidgeProblem) -> Solution:
        return self._solved_by(context, problem, partial(self._inner.solve, context))

    def solve_last(self, context: Context, name: str, problem: RidgeProblem) -> Solution:
        return self._solved_by(context, problem, partial(self._inner.solve_last, context, name))

    def solve_fold(
        self, context: Context, number: int, problem: RidgeProblem, parts: Sequence[Step] | None
    ) -> Solution:
        return self._solved_by(context, problem, partial(self._inner.solve_fold, context, number, parts=parts))

    def solve_first(self, context: Context, size: int, problem: RidgeProblem, before: Solution | None) -> Solution:
        return self._solved_by(context, problem, partial(self._inner.solve_first, context, size, before=None))

    def image(self, coefficients: Array) -> Array:
        return np.vstack([self._inner.image(coefficients[: self.size]), coefficients[self.size :]])

    def scored(self, context: Context, rows: Rows, image: Array, intercept: Array, keep: bool = False) -> Rows:
        scored = self._inner.scored(context, rows, image[: self.size], intercept, keep)
        return scored.map(partial(_with_trend_values, trend=self._trend, coefficients=image[self.size :]))

    def _uncertainty_part(self, context: Context) -> TrendUncertainty:
        by_terms, by_fits = zip(*self._uncertainty, strict=True)
        by_basis = [self._inner.export(context, fits, False).coefficients for fits in by_fits]
        return TrendUncertainty(np.stack(by_terms, axis=1), np.stack(by_basis, axis=1))

    def export(self, context: Context, coefficients: Array, with_posterior: bool) -> Exported:
        of_basis, of_trend = np.split(coefficients, [self.size])
        warn_of_dependent_terms(len(of_trend) - self._terms)
        exported = self._inner.export(context, of_basis, with_posterior)
        # The inner solver's sums are those of its own targets, so no rows can be added to them.
        parts: list[Part] = [part for part in exported.parts if isinstance(part, FeatureGram | LinearCoefficients)]
        if any(isinstance(part, FeatureGram) for part in parts):
            parts.append(self._uncertainty_part(context))
        return Exported(exported.basis, exported.coefficients, tuple(parts), of_trend)

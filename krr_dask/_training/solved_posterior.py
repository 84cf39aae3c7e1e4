"""An exact model's posterior from further right-hand sides of its own solver, in that solver's memory and time.

With ``A = K + alpha / w`` and the unpenalised terms H, a functional whose covariance with the rows is b and whose
value on the terms is h has the variance ``prior - b' A^-1 b + d' (H' A^-1 H)^-1 d``, where ``d = h - H' A^-1 b``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from krr_dask._data.rows import Block
from krr_dask._linalg.span import Span
from krr_dask._model.basis import KernelBasis
from krr_dask._model.model import Model
from krr_dask._model.parts import RowWeights
from krr_dask._model.posterior.averages import Averages
from krr_dask._model.posterior.base import ADDED, NOISE, ErrorDraws, JointPosterior
from krr_dask._model.posterior.cg import inverse_root
from krr_dask._model.posterior.prior import PriorDraws
from krr_dask._model.trend import unpenalised
from krr_dask._operators.rows import RowStore
from krr_dask._plan.shape import Work
from krr_dask._runtime.context import Context
from krr_dask._runtime.progress import paced
from krr_dask._settings import Settings
from krr_dask._solvers.base import RidgeProblem
from krr_dask._solvers.method import Plan, Training
from krr_dask._space.neighbors import Map
from krr_dask._tiles.base import spans
from krr_dask._training.diagnostics import report
from krr_dask._training.fit_plan import plan_fit
from krr_dask._training.problem import Data
from krr_dask._types import Array, Matrix
from krr_dask.errors import BudgetError
from krr_dask.kernels._bound import Space

#: The most right-hand sides of one solve hold so many numbers, but they are no fewer and no more than these.
_BATCH_VALUES, _BATCH_COLUMNS = 4_000_000, (16, 1024)


def _with_weights(block: Block, weights: Array) -> Block:
    return Block(block.start, block.X, np.zeros((len(block), 1)), weights[block.start : block.start + len(block)])


def _plan(context: Context, data: Data, settings: Settings, columns: int) -> tuple[Plan, int]:
    """Return the plan for as many of so many right-hand sides at a time as fit, and that number."""
    columns = min(columns, int(np.clip(_BATCH_VALUES // data.rows.count, *_BATCH_COLUMNS)))
    while True:
        wider = Data(data.rows.replace(targets=columns), matrix=data.matrix)
        try:
            plan = plan_fit(context, wider, settings, Work(final_solves=2))[0]
            # A batch that leaves the preconditioner too little would take more steps than it saves.
            if columns == 1 or plan.cost.memory < 0.9 * context.budget.limit:
                return plan, columns
        except BudgetError:
            if columns == 1:
                raise
        columns //= 2


@dataclass(frozen=True)
class _Errors:
    """The prior's draws, less their predictions from noisy values at the training rows."""

    prior: PriorDraws
    basis: KernelBasis
    coefficients: Array
    terms: Callable[[Matrix], Array]
    term_coefficients: Array

    def __call__(self, X: Matrix) -> Array:
        return self.prior(X) - self.basis.product(X, self.coefficients) + self.terms(X) @ self.term_coefficients


class SolvedPosterior(JointPosterior):
    def __init__(self, context: Context, model: Model, data: Data, columns: int) -> None:
        """Prepare the solver of the model's training ``data``, for about so many right-hand sides."""
        self._context = context
        self._model = model
        self._weights = model.required(RowWeights).values
        self._terms = partial(unpenalised, model.trend, model.settings.fit_intercept)
        self._rows = RowStore.of(data.rows)
        self._settings = model.settings.replace(
            **{name: Settings.model_fields[name].default for name in ("trend", "lam", "max_iter", "tile_dir", "tiles")},
            solver=model.facts.solver,
            summation="auto" if model.settings.summation == "regions" else model.settings.summation,
            fit_intercept=False,
            alpha=float(model.alpha.min()),
            tol=min(model.settings.tol, 1e-6),
        )
        rows = data.rows.map(partial(_with_weights, weights=self._weights), targets=1)
        terms = self._rows.mapped(self._terms)
        self._plan, self.batch = _plan(
            context, Data(rows, matrix=data.matrix), self._settings, max(columns, terms.shape[1])
        )
        self._kernel = model.settings.bound_kernel(
            Space(model.features, model.scaler, rows.sparse_width, matrix=data.matrix)
        )
        training = Training(rows, self._kernel, self._settings, 0, np.zeros(1), None, int(np.sum(self._weights > 0)))
        self._solver = self._plan.prepare(context, training)
        self._span = Span.of(terms)
        self._of_terms: dict[float, tuple[Array, Array]] = {}
        self._solves = 0

    def _solve_in_place(self, alpha: float, values: Array) -> Array:
        """Replace each column by its product with the inverse of A, and return them."""
        batches = list(spans(values.shape[1], self.batch))
        for columns in (batches[number] for number in paced(len(batches), "solves")):
            rows = self._solver.rows.map(partial(Block.replace, y=values[:, columns]))
            problem = RidgeProblem(rows, np.full((1, columns.stop - columns.start), alpha), self._settings.tol)
            self._solves += 1
            solution = self._solver.solve(self._context.within(f"solve{self._solves}"), problem)
            report(solution, self._plan, self._settings)
            values[:, columns] = solution.coefficients
        return values

    def _solved_terms(self, alpha: float) -> tuple[Array, Array]:
        """Return ``A^-1 H R`` and R, where ``R R'`` is the covariance of the terms' coefficients."""
        if alpha not in self._of_terms:
            solved = self._solve_in_place(alpha, self._span.basis.copy())
            root = inverse_root(self._span.basis.T @ solved).T
            self._of_terms[alpha] = solved @ root, self._span.mixer @ root
        return self._of_terms[alpha]

    def _noise(self, alpha: float) -> Array:
        """Return each row's noise as a column, with zero for the rows without weight, which no solve looks at."""
        return np.divide(alpha, self._weights, out=np.zeros(len(self._weights)), where=self._weights > 0)[:, None]

    def _at_rows(self, function: Callable[[Matrix], Array], width: int) -> Array:
        """Return a function's values at the training rows."""
        out = np.empty((self._rows.count, width))
        pieces = (
            block[rows] for block in map(self._rows.block, self._rows.occupied) for rows in spans(block.shape[0], 8192)
        )
        done = 0
        for values in self._context.runner.local.stream(function, zip(pieces)):
            out[done : done + len(values)] = values
            done += len(values)
        return out

    def error_draws(self, target: int, prior: PriorDraws) -> ErrorDraws:
        model = self._model
        alpha = float(model.alpha[target])
        with self._context.progress.stage("prior draws"):
            observed = self._at_rows(prior, prior.count)
            noise = prior.normals(len(observed), NOISE)
            noise *= np.sqrt(self._noise(alpha))
            observed += noise
            del noise
        coefficients = self._solve_in_place(alpha, observed)
        solved, root = self._solved_terms(alpha)
        normals = prior.normals(root.shape[1], ADDED)
        for rows in spans(len(solved), 8192):
            coefficients[rows] += solved[rows] @ normals
        assert isinstance(model.basis, KernelBasis)
        basis = KernelBasis.checked_as(model.basis.kernel, model.basis.centers, model.facts.tree_check)
        return _Errors(prior, basis, coefficients, self._terms, root @ normals)

    def variances(self, priors: Array, covariances: Array, terms: Array) -> Array:
        """Return by target the variances of functionals, whose covariances with the training rows are columns."""
        alphas, positions = np.unique(self._model.alpha, return_inverse=True)
        variances = []
        for alpha in alphas.tolist():
            c = self._solve_in_place(alpha, covariances.copy())
            # In this form the solver's error counts only by its square.
            explained = np.sum(c * (2 * covariances - self._solver.image(c) - self._noise(alpha) * c), axis=0)
            solved, root = self._solved_terms(alpha)
            variances.append(priors - explained + np.sum((terms @ root - covariances.T @ solved) ** 2, axis=1))
        return np.column_stack(variances)[:, positions]

    def average_variances(self, averages: Averages, run: Map) -> Array:
        variances = []
        for groups in spans(len(averages), self.batch):
            part = averages.part(groups)
            covariances = self._at_rows(part.kernel_sums(self._kernel), len(part))
            variances.append(
                self.variances(part.prior_variances(self._kernel, run), covariances, part.of(self._terms, run))
            )
        return np.vstack(variances)

"""The ways to solve one cell. Its records come with those that are held out last."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from krr_dask._data.rows import Block, Rows
from krr_dask._model.trend import Trend
from krr_dask._runtime.context import Context, serial_context
from krr_dask._settings import Settings
from krr_dask._solvers.base import RidgeProblem, Solution
from krr_dask._solvers.exact.dense import DenseSolver
from krr_dask._solvers.local.records import HELD_OUT, Layout
from krr_dask._solvers.newton.path import newton_path
from krr_dask._types import Array, State
from krr_dask.kernels._bound import BoundKernel
from krr_dask.losses import Hinge


@dataclass(frozen=True)
class CellFit:
    coefficients: Array
    intercept: Array
    #: Arrays that add up over the cells.
    sums: State
    #: Of a solver that validates: each row's prediction by a fit without it.
    left_out: Array | None = None


@dataclass(frozen=True, kw_only=True)
class CellSolver(ABC):
    """One that ``validates`` gives two sets of coefficients: those of all the rows, then those without the held-out."""

    kernel: BoundKernel
    layout: Layout
    #: By penalty and target.
    alphas: Array
    validates: bool = False

    @property
    def outputs(self) -> int:
        return self.alphas.size * (2 if self.validates else 1)

    @property
    def solved_width(self) -> int:
        return self.layout.input_width + self.outputs + (self.alphas.size if self.validates else 0)

    @abstractmethod
    def __call__(self, records: Array) -> CellFit: ...

    @abstractmethod
    def losses(self, y: Array, f: Array) -> Array:
        """Return the loss of each row and target."""

    def unexplained(self, y: Array, w: Array, f: Array) -> tuple[Array, Array]:
        """Return the targets and the weights that a later stage fits, once this one has given these values."""
        return y - f, w


class _BlankedSolver(DenseSolver):
    """A dense solver whose last rows have a kernel of zero with all rows, so that they act on the intercept alone."""

    blank_rows = 0

    def _whole(self) -> Array:
        is_new = self._matrix is None
        matrix = super()._whole()
        if is_new and self.blank_rows:
            matrix[-self.blank_rows :] = 0
            matrix[:, -self.blank_rows :] = 0
        return matrix


def _sums_of(solution: Solution, weight: float) -> State:
    return {
        "signal": solution.signal,
        "weight": np.array([weight]),
        "gap": weight * solution.gap,
        "squared_residual": weight * solution.residual**2,
        "unconverged": 1.0 - solution.converged,
        "least_squares": np.array([float(solution.least_squares)]),
    }


def _with_weights(block: Block, weights: Array) -> Block:
    return block.replace(w=weights)


@dataclass(frozen=True, kw_only=True)
class ExactCells(CellSolver):
    """Any loss by the dense solver, with an intercept for each cell if the settings have one."""

    settings: Settings
    #: Rows of targets with weights, which join each cell and act on its intercept alone. They keep that finite in a
    #: cell of one class, or of counts that are all zero.
    prior: tuple[Array, Array] | None = None
    #: A trend, and its coefficients for each penalty and target, which are taken off before a ridge problem.
    trend: Trend | None = None
    trend_coefficients: Array | None = None

    @staticmethod
    def needs_prior(settings: Settings) -> bool:
        """Tell whether the loss may have no finite intercept on some rows."""
        is_bounded = settings.is_ridge or type(settings.make_loss()) is Hinge
        return settings.fit_intercept and not is_bounded and bool(settings.classifies or settings.loss_traits.link)

    def losses(self, y: Array, f: Array) -> Array:
        return self.settings.make_loss().value(f, y)

    def _solver(self, context: Context, block: Block) -> DenseSolver:
        blank_rows = 0
        if self.prior is not None:
            y, w = self.prior
            blank_rows = len(w)
            X = np.vstack([block.X, np.repeat(block.X[:1], blank_rows, axis=0)])
            block = Block(0, X, np.vstack([block.y, y]), np.append(block.w, w))
        rows = Rows([block], np.array([0, len(block)]), self.layout.features, block.y.shape[1], in_memory=True)
        is_repeated = self.validates or self.alphas.size > 1 or not self.settings.is_ridge
        solver = _BlankedSolver.in_memory(context, rows, self.kernel, self.settings, is_repeated)
        solver.blank_rows = blank_rows
        return solver

    def _solved(self, context: Context, solver: DenseSolver, rows: Rows, alphas: Array) -> Solution:
        if self.settings.is_ridge:
            return solver.solve(context, RidgeProblem(rows, alphas, self.settings.tol))
        return newton_path(context, self.settings, solver, rows, alphas)

    def __call__(self, records: Array) -> CellFit:
        block = self.layout.block(records).replace(key=None)
        count = len(block)
        alphas = self.alphas
        if self.trend is not None and self.trend_coefficients is not None:
            y = np.tile(block.y, len(alphas)) - self.trend.terms(block.X) @ self.trend_coefficients
            block = block.replace(y=y)
            alphas = alphas.reshape(1, -1)
        context = serial_context()
        solver = self._solver(context, block)
        whole = self._solved(context, solver, solver.rows, alphas)
        sums = _sums_of(whole, block.w.sum())
        if not self.validates:
            return CellFit(whole.coefficients[:count], whole.intercept, sums)
        trained = whole
        weights = solver.rows.block(0).w.copy()
        weights[:count] *= 1 - records[:, HELD_OUT]
        if 0 < np.count_nonzero(weights[:count]) < count:
            trained = self._solved(context, solver, solver.rows.map(partial(_with_weights, weights=weights)), alphas)
        # Only those of the held-out rows are truly left out.
        left_out = solver.image(trained.coefficients)[:count] + trained.intercept
        coefficients = np.hstack([whole.coefficients, trained.coefficients])[:count]
        return CellFit(coefficients, np.append(whole.intercept, trained.intercept), sums, left_out)


@dataclass(frozen=True, kw_only=True)
class TrendMoments(ExactCells):
    """Gives each cell's part of the generalised least-squares system of a trend, for each penalty and target."""

    def __call__(self, records: Array) -> CellFit:
        assert self.trend is not None
        block = self.layout.block(records).replace(key=None)
        terms = self.trend.terms(block.X)
        targets = self.layout.targets
        penalties, positions = np.unique(self.alphas, return_inverse=True)
        alphas = np.repeat(penalties[:, None], targets + terms.shape[1], axis=1)
        context = serial_context()
        solver = replace(self, alphas=alphas)._solver(context, block.replace(y=np.hstack([block.y, terms])))
        coefficients = self._solved(context, solver, solver.rows, alphas).coefficients
        products = (terms.T @ coefficients).reshape(terms.shape[1], *alphas.shape).swapaxes(0, 1)[positions.ravel()]
        columns = np.arange(self.alphas.size)
        sums = {"matrices": products[:, :, targets:], "right": products[columns, :, columns % targets]}
        return CellFit(np.zeros((len(block), self.outputs)), np.zeros(self.outputs), sums)

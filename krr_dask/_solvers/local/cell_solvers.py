"""The ways to solve one cell. Its records come with those that are held out last."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from krr_dask._data.rows import Block, Rows
from krr_dask._linalg import lapack
from krr_dask._model.trend import Trend
from krr_dask._runtime.context import Context, serial_context
from krr_dask._settings import Settings
from krr_dask._solvers.base import RidgeProblem, Solution
from krr_dask._solvers.exact.dense import DenseSolver
from krr_dask._solvers.local.clustering import members_of
from krr_dask._solvers.local.records import HELD_OUT, Layout
from krr_dask._solvers.newton.path import newton_path
from krr_dask._types import Array, Precision, State
from krr_dask.kernels._bound import BoundKernel
from krr_dask.losses import Hinge

#: Up to this bound on its condition number, a cell of the learned kernel is solved in float32. Its predictions then
#: differ by about a thousandth of their error.
_FLOAT32_CONDITION = 1e5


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


def _left_out_errors(root: Array, coefficients: Array, groups: Array | None) -> Array:
    """Return each row's error when it is left out with its group. ``root' root`` is the inverse of the system."""
    errors = coefficients / np.einsum("ij,ij->j", root, root)[:, None]
    shared = [] if groups is None else [members for members in members_of(groups) if len(members) > 1]
    for size in {len(members) for members in shared}:
        rows = np.array([members for members in shared if len(members) == size])
        columns = root.T[rows].astype(float)
        errors[rows] = np.linalg.solve(columns @ columns.swapaxes(1, 2), coefficients[rows])
    return errors


@dataclass(frozen=True, kw_only=True)
class ValidatedRidge(CellSolver):
    """Ridge on centred targets, with its leave-one-out predictions, from one factorisation for each penalty.

    The factor without the held-out rows is a leading block of the whole one. The cell's mean is not free: it has the
    kernel's variance as its prior, so that it shrinks with the rest where the targets are mostly noise.
    """

    validates: bool = True
    #: Whether float32 may be used where the noise keeps the system well conditioned.
    may_round: bool = True

    def _precision(self, block: Block) -> Precision:
        condition = 2 * self.kernel.traits.variance * block.w.sum() / self.alphas.min()
        return np.float32 if self.may_round and condition < _FLOAT32_CONDITION else np.float64

    def _inverse_factor(self, matrix: Array, noise: Array) -> Array:
        """Return the inverse of the Cholesky factor of the matrix plus the noise. It destroys the matrix."""
        matrix[np.diag_indices(len(matrix))] += noise
        if not lapack.factorise(matrix):
            raise np.linalg.LinAlgError("A cell's kernel matrix is not positive definite at this penalty.")
        lapack.invert_triangle(matrix)
        lapack.clear_upper(matrix)
        return matrix

    def __call__(self, records: Array) -> CellFit:
        block = self.layout.block(records)
        trained = len(block) - int(records[:, HELD_OUT].sum())
        mean_variance = self.kernel.traits.variance
        precision = self._precision(block)
        matrix = np.ascontiguousarray(self.kernel.tile(block.X, block.X, precision).lower_triangle())
        matrix += mean_variance
        y = np.tile(block.y, len(self.alphas))
        units = np.maximum(np.abs(y).max(axis=0), 1e-300)  # so that float32 has the range
        shifts = self.alphas.ravel()
        whole, leading, errors = np.zeros((3, *y.shape))
        distinct = np.unique(shifts)
        for shift in distinct:
            columns = shifts == shift
            noise = np.minimum(shift / block.w, 1e30)
            root = self._inverse_factor(matrix if shift == distinct[-1] else matrix.copy(), noise)
            whitened = root @ (y / units)[:, columns].astype(precision)
            head = root[:trained, :trained]
            leading[:trained, columns] = head.T @ whitened[:trained]
            whole[:, columns] = leading[:, columns] + root[trained:].T @ whitened[trained:]
            groups = None if block.key is None else block.key[:trained]
            errors[:trained, columns] = _left_out_errors(head, leading[:trained, columns], groups)
            errors[trained:, columns] = np.linalg.solve(root[trained:, trained:], whitened[trained:])
        whole, leading, errors = whole * units, leading * units, errors * units
        coefficients = np.hstack([whole, leading])
        sums = {"signal": np.einsum("ij,ij->j", y, whole)}
        return CellFit(coefficients, mean_variance * coefficients.sum(axis=0), sums, y - errors)

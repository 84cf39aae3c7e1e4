"""The learned kernel's ways to solve a cell. Each also gives every row's prediction by a fit without it.

A cell's mean is not free. It has the kernel's variance as its prior, so that it shrinks with the rest where the targets
are mostly noise, and stays finite in a cell of one class.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_solve
from scipy.special import expit, log_expit

from krr_dask._data.rows import Block
from krr_dask._linalg import lapack
from krr_dask._solvers.local.cell_solvers import CellFit, CellSolver
from krr_dask._solvers.local.records import HELD_OUT
from krr_dask._space.clustering import members_of
from krr_dask._types import Array, Precision

#: Up to this bound on its condition number, a cell is solved in float32. Its predictions then differ by about a
#: thousandth of their error.
_FLOAT32_CONDITION = 1e5
#: Newton's method stops at a step that gains less than this share of the objective. One more follows.
_LEAST_DECREASE, _MOST_NEWTON_STEPS = 0.02, 20


def _factorised(matrix: Array, noise: Array) -> Array:
    """Put the Cholesky factor of the matrix plus the noise into its lower triangle, and return it."""
    matrix[np.diag_indices(len(matrix))] += np.minimum(noise, 1e30)
    if not lapack.factorise(matrix):
        raise np.linalg.LinAlgError("A cell's kernel matrix is not positive definite at this penalty.")
    return matrix


def _trained_count(records: Array) -> int:
    return int(np.count_nonzero(records[:, HELD_OUT] == 0))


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
    """Ridge on centred targets at one penalty. The factor without the held-out rows is a leading block of the whole."""

    validates: bool = True
    #: Whether float32 may be used where the noise keeps the system well conditioned.
    may_round: bool = True

    @property
    def _alpha(self) -> float:
        return float(self.alphas.flat[0])

    def _matrix(self, X: Array, weight: float) -> Array:
        """Return the lower triangle of the rows' covariance, in a precision that suits this total weight."""
        variance = self.kernel.traits.variance
        is_well_conditioned = 2 * variance * weight / self._alpha < _FLOAT32_CONDITION
        precision: Precision = np.float32 if self.may_round and is_well_conditioned else np.float64
        matrix = np.ascontiguousarray(self.kernel.tile(X, X, precision).lower_triangle())
        matrix += variance
        return matrix

    def _solved(self, matrix: Array, block: Block, trained: int) -> CellFit:
        """Solve ridge on the block, of which the first rows are not held out. It destroys the matrix."""
        root = _factorised(matrix, self._alpha / block.w)
        lapack.invert_triangle(root)
        lapack.clear_upper(root)
        units = np.maximum(np.abs(block.y).max(axis=0), 1e-300)  # so that float32 has the range
        whitened = root @ (block.y / units).astype(root.dtype)
        head = root[:trained, :trained]
        leading, errors = np.zeros((2, *block.y.shape))
        leading[:trained] = head.T @ whitened[:trained]
        whole = leading + root[trained:].T @ whitened[trained:]
        errors[:trained] = _left_out_errors(head, leading[:trained], None if block.key is None else block.key[:trained])
        errors[trained:] = np.linalg.solve(root[trained:, trained:], whitened[trained:])
        coefficients = np.hstack([units * whole, units * leading])
        sums = {"signal": np.einsum("ij,ij->j", block.y, units * whole)}
        return CellFit(
            coefficients, self.kernel.traits.variance * coefficients.sum(axis=0), sums, block.y - units * errors
        )

    def __call__(self, records: Array) -> CellFit:
        block = self.layout.block(records)
        return self._solved(self._matrix(block.X, block.w.sum()), block, _trained_count(records))

    def losses(self, y: Array, f: Array) -> Array:
        return (y - f) ** 2


def _times(lower: Array, vectors: Array) -> Array:
    """Return the product of a symmetric matrix, given by its lower triangle alone, with some vectors."""
    vectors = vectors.astype(lower.dtype)
    return lower @ vectors + lower.T @ vectors - lower.diagonal()[:, None] * vectors


@dataclass(frozen=True, kw_only=True)
class ValidatedLogistic(ValidatedRidge):
    """Logistic regression of two classes by Newton's method. Its last step gives approximate leave-one-out values."""

    #: The log odds of all the rows, which is added to every f.
    offset: float

    def losses(self, y: Array, f: Array) -> Array:
        return -log_expit(y * (f + self.offset))

    def unexplained(self, y: Array, w: Array, f: Array) -> tuple[Array, Array]:
        """Return the targets and the weights of the ridge problem whose answer is Newton's step from f."""
        p = expit(f + self.offset)
        slope = p - (y > 0)
        # A confident mistake has little curvature, and would ask for an endless step.
        curvature = np.maximum(p * (1 - p), np.abs(slope) / 8) + 1e-12
        return -slope / curvature, w * curvature[:, 0] / 2

    def _newton(self, lower: Array, block: Block) -> Array:
        """Return the coefficients that about minimise the objective on these rows."""
        coefficients, f = np.zeros((2, len(block), 1))

        def objective(coefficients: Array, f: Array) -> float:
            return float(block.w @ self.losses(block.y, f)[:, 0] + self._alpha * np.vdot(coefficients, f))

        value = objective(coefficients, f)
        for _ in range(_MOST_NEWTON_STEPS):
            change, weights = self.unexplained(block.y, block.w, f)
            noise = self._alpha / weights
            factor = _factorised(lower.copy(), noise)
            step = cho_solve((factor.T, False), (f + change).astype(factor.dtype), check_finite=False) - coefficients
            del factor
            image = _times(lower, step)
            lengths = 0.5 ** np.arange(-1, 6)
            values = [objective(coefficients + length * step, f + length * image) for length in lengths]
            best = int(np.argmin(values))
            decrease = value - values[best]
            if decrease > 0:
                coefficients, f, value = coefficients + lengths[best] * step, f + lengths[best] * image, values[best]
            if not decrease > _LEAST_DECREASE * value:
                break
        return coefficients

    def __call__(self, records: Array) -> CellFit:
        block = self.layout.block(records)
        trained = _trained_count(records)
        lower = self._matrix(block.X, block.w.sum() / 8)
        lapack.clear_upper(lower)
        coefficients = np.zeros((len(block), 1))
        if trained:
            coefficients[:trained] = self._newton(lower[:trained, :trained], block.take(slice(trained)))
        f = _times(lower, coefficients).astype(float)
        change, weights = self.unexplained(block.y, block.w, f)
        return self._solved(lower, block.replace(y=f + change, w=weights), trained)

"""CG on Nyström's normal equations, preconditioned as if each row lay on its nearest centre.

The whitened features of the centres are the rows of their own factor L. So with d the weight in each centre's cell, the
Gram matrix is about ``L' diag(d) L``, which takes a third of m^3 operations and no whitening.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import Block
from krr_dask._linalg.tiled_cholesky import flushed
from krr_dask._linalg.triangle import TiledTriangle
from krr_dask._model.basis import KernelBasis
from krr_dask._runtime.context import Context, digest
from krr_dask._runtime.passes import sum_blocks
from krr_dask._solvers.base import RidgeProblem
from krr_dask._solvers.features.iterative import ColdSolver, Inverse, NormalEquations
from krr_dask._solvers.features.tiled_whitening import TiledWhitening
from krr_dask._types import Array, Precision, State
from krr_dask.errors import InputError

#: Penalties whose shifts lie within this ratio share a factor, or within a wider one if they would need too many.
_SHARED_RATIO, MOST_FACTORS = 12.0, 4
_ATTEMPTS = 6
#: Float32 resolves the shift while the matrix's trace is at most this many times larger.
_FLOAT32_TRACE = 3e7


def _cells(block: Block, basis: KernelBasis, variances: Array, precision: Precision) -> State:
    """Return the weight in each centre's cell, with each row projected on the one centre that explains most of it."""
    block = block.relevant()
    weights = np.zeros(len(variances))
    inverse = np.divide(1, np.sqrt(variances), out=np.zeros(len(variances)), where=variances > 0)
    stationary = basis.kernel.traits.spectrum is not None
    pieces = basis.tile(block.X, precision).pieces() if len(block) else ()
    for rows, piece in pieces:
        nearest = (piece if stationary else np.abs(piece) * inverse).argmax(axis=1)
        lengths = piece[np.arange(len(piece)), nearest] * inverse[nearest] ** 2
        weights += np.bincount(nearest, block.w[rows] * lengths**2, len(weights))
    return {"weights": weights, "rows": len(block)}


@dataclass(frozen=True)
class _CellGram:
    """The tiles of ``L' diag(roots^2) L - mean mean' + I``."""

    factor: TiledTriangle
    roots: Array
    mean: Array
    precision: Precision

    def _weighted(self, k: int, j: int) -> Array:
        values: Array = self.factor.tile(k, j).astype(self.precision)
        values *= self.roots[self.factor.span(k), None].astype(self.precision)
        return flushed(values, 1.0)

    def __call__(self, i: int, j: int) -> Array:
        mean: Array = self.mean.astype(self.precision)
        values = np.outer(-mean[self.factor.span(i)], mean[self.factor.span(j)])
        product = np.empty_like(values)
        for k in range(i, self.factor.count):
            left = self._weighted(k, i)
            values += np.matmul(left.T, left if i == j else self._weighted(k, j), out=product)
        if i == j:
            values.flat[:: len(values) + 1] += 1
        return values


def _shared(shifts: Array) -> Array:
    """Group the shifts that can share a factor, and return for each the geometric middle of its group."""
    out = np.empty(len(shifts))
    left = np.ones(len(shifts), bool)
    ratio = max(_SHARED_RATIO, 1.01 * (shifts.max() / shifts.min()) ** (1 / MOST_FACTORS))
    while left.any():
        group = left & (shifts <= ratio * shifts[left].min())
        out[group] = np.sqrt(shifts[group].min()) * np.sqrt(shifts[group].max())
        left = left & ~group
    return out


class CellSolver(ColdSolver):
    """The tiled route's solver.

    It fits only the squared loss: Newton's method takes the coefficients' squared norm for the penalty, and here that
    norm also counts the whitening's shift.
    """

    @property
    def _whitening(self) -> TiledWhitening:
        assert isinstance(self.features.whitening, TiledWhitening)
        return self.features.whitening

    def _shifts(self, system: NormalEquations, rows: int) -> Array:
        """Return the penalties, raised for what the cells miss: functions that are small only at the centres."""
        pivots = self._whitening.pivots
        off_centre = max(0.0, 1 - self.size / max(rows, 1))
        missed = system.weight * pivots[-max(self.size // 10, 1) :].mean() / self.size
        shifts = system.shifts + off_centre * (0.7 * system.shifts + 0.5 * missed)
        return _shared(np.maximum(shifts, system.weight * self._whitening.shift / self.size))

    def _factor(
        self, context: Context, name: str, weights: Array, shift: float, room: float
    ) -> tuple[TiledTriangle, float]:
        """Return the Cholesky factor of the matrix over its shift, and that shift, raised if rounding left none."""
        whitening = self._whitening
        store = self._whitening.store
        mean = np.zeros(self.size)
        if self.intercept and weights.any():
            mean = whitening.factor.transposed_product(store.nearby, weights[:, None] / np.sqrt(weights.sum()))[:, 0]
        coarse = weights @ whitening.variances < _FLOAT32_TRACE * shift and 1e-20 < whitening.variances.max() < 1e20
        for attempt in range(0 if coarse else 1, _ATTEMPTS):
            precision: Precision = np.float64 if attempt else np.float32
            factor = store.triangle(f"{name}-{attempt}", precision, room)
            raised = shift * 100.0 ** max(attempt - 1, 0)
            roots = np.sqrt(weights / raised)
            source = _CellGram(store.for_tasks(whitening.factor), roots, mean / np.sqrt(raised), precision)
            try:
                store.fill(context, factor, source)
                return factor, raised
            except np.linalg.LinAlgError:
                factor.folder.remove()
        raise InputError("The fit overflowed. Scale the features, the targets and the weights to moderate sizes.")

    def _preconditioner(
        self, context: Context, problem: RidgeProblem, system: NormalEquations, precision: Precision
    ) -> Inverse:
        whitening, features = self._whitening, self.features
        arguments = features.basis, whitening.variances, np.float32 if features.fast_in_float32 else np.float64
        seconds = self._row_seconds + costs.MOVED_ENTRY * self.size
        cells = sum_blocks(context, problem.rows, _cells, *arguments, row_seconds=seconds, checkpoint="cells")
        shifts = self._shifts(system, cells["rows"])
        kernel_name = whitening.factor.folder.name
        content = hashlib.sha256(cells["weights"].data).hexdigest()
        names = {shift: f"{kernel_name}-cells-{digest(content, shift)}" for shift in np.unique(shifts).tolist()}
        whitening.store.remove_unless(lambda name: name == kernel_name or name.startswith(tuple(names.values())))
        factors = {}
        room = whitening.room
        for shift, name in names.items():
            factors[shift] = self._factor(context, name, cells["weights"], shift, room)
            room -= factors[shift][0].held_bytes

        def inverse(residuals: Array, columns: Array) -> Array:
            out = np.empty(residuals.shape)
            stream = whitening.store.nearby
            for shift in np.unique(shifts[columns]):
                factor, raised = factors[shift]
                chosen = shifts[columns] == shift
                half = factor.solve(stream, residuals[:, chosen])
                out[:, chosen] = factor.solve(stream, half, transposed=True) / raised
            return out

        return inverse

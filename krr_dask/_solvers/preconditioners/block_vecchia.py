"""The inverse of ``F F' + R``, where a block Vecchia approximation stands for R, which is what the factor F leaves.

Each cell of rows is conditioned on some earlier ones. That gives a sparse G with ``R^-1 ~ G' G``, and by Woodbury's
identity the inverse is ``G' (I - W (I + W' W)^-1 W') G`` with ``W = G F``. Whole cells turn the work into matrix
products, so a row can have ten times the neighbours that it could afford alone.
"""

from dataclasses import dataclass

import numpy as np

from krr_dask._linalg.factor import cholesky_solve, shifted_cholesky
from krr_dask._linalg.lapack import clear_upper, factorise, invert_triangle
from krr_dask._operators.rows import RowStore
from krr_dask._runtime.runner import Runner
from krr_dask._space.cell_neighbors import ConditionedCell
from krr_dask._types import Array, Precision
from krr_dask.kernels._bound import BoundKernel


@dataclass(frozen=True)
class Remainder:
    """The matrix ``s K s - F F' + shift`` of some rows that are in memory."""

    kernel: BoundKernel
    rows: RowStore
    scale: Array
    factor: Array
    shift: float

    @property
    def precision(self) -> Precision:
        return self.factor.dtype.type

    def _whitener(self, index: Array, factor: Array) -> Array:
        """Return the inverse of the Cholesky factor at some rows, raising their diagonal if rounding requires."""
        order = np.argsort(index)
        X = self.rows.take(index[order])[np.argsort(order)]
        scale: Array = self.scale[index].astype(self.precision)
        matrix: Array = np.asarray(self.kernel.tile(X, X, self.precision).matrix(), self.precision, order="C")
        if np.any(scale != 1):
            matrix *= np.outer(scale, scale)
        rounding = np.finfo(self.precision).eps * matrix.diagonal() * np.sqrt(len(index))
        matrix -= factor @ factor.T
        added = self.shift + 4 * rounding
        while True:
            lower = matrix.copy()
            lower.flat[:: len(index) + 1] += added
            if factorise(lower) or not np.isfinite(added).all():
                break
            added = 10 * added
        invert_triangle(lower)
        clear_upper(lower)
        return lower

    def rows_for(self, cell: ConditionedCell) -> "_CellRows":
        factor = self.factor[cell.index]
        weights = self._whitener(cell.index, factor)[-cell.size :].copy()
        return _CellRows(cell.index, weights, weights @ factor)


@dataclass(frozen=True)
class _CellRows:
    """A cell's rows of G, in the columns ``index``, and its rows of W."""

    index: Array
    weights: Array
    factor: Array


def _built(remainder: Remainder, cells: list[ConditionedCell]) -> tuple[list[_CellRows], Array]:
    """Return some cells' rows, and their part of ``W' W``."""
    rows = [remainder.rows_for(cell) for cell in cells]
    return rows, sum((cell.factor.T @ cell.factor for cell in rows), np.zeros((1, 1)))


def _whitened(cells: list[_CellRows], vectors: Array) -> tuple[list[Array], Array]:
    """Return some cells' rows of ``G v``, and their part of ``W' G v``."""
    whitened = [cell.weights @ vectors[cell.index] for cell in cells]
    products = (part.T @ cell.factor for cell, part in zip(cells, whitened, strict=True))
    return whitened, sum(products, np.zeros((1, 1))).T


def _spread_back(cells: list[_CellRows], whitened: list[Array], explained: Array, rows: int) -> Array:
    """Return some cells' part of ``G' (whitened - W explained)``."""
    out = np.zeros((rows, explained.shape[1]))
    for cell, part in zip(cells, whitened, strict=True):
        out[cell.index] += ((part - cell.factor @ explained).T @ cell.weights).T
    return out


class BlockVecchiaInverse:
    """It is built and applied in the threads of this process, each of which takes some of the cells."""

    def __init__(self, remainder: Remainder, cells: list[ConditionedCell], runner: Runner) -> None:
        self._runner = runner
        self._precision = remainder.precision
        count = min(runner.threads, len(cells))
        self._shares, grams = zip(
            *runner.map(_built, ((remainder, cells[i::count]) for i in range(count))), strict=True
        )
        self._core = shifted_cholesky(np.sum(grams, axis=0), 1.0, runner.threads)

    def __call__(self, vectors: Array) -> Array:
        """Apply it to each column."""
        units = np.maximum(np.abs(vectors).max(axis=0), 1e-300)  # so that float32 has the range
        scaled = (vectors / units).astype(self._precision)
        whitened, products = zip(*self._runner.map(_whitened, ((share, scaled) for share in self._shares)), strict=True)
        explained = cholesky_solve(self._core, np.sum(products, axis=0)).astype(self._precision)
        tasks = ((share, parts, explained, len(vectors)) for share, parts in zip(self._shares, whitened, strict=True))
        return units * self._runner.reduce(_spread_back, tasks, np.add)

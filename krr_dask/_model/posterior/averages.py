"""Weighted sums of a function over groups of rows, which a posterior treats as it treats single rows."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse

from krr_dask._model.basis import KernelBasis, TreeBasis, held
from krr_dask._space import multipole
from krr_dask._space.neighbors import Map
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix
from krr_dask.kernels._bound import BoundKernel

#: A tree sums more rows than this, to so many digits. A variance is a small difference of such sums.
_TREE_ROWS, _DIGITS = 20_000, 10
_TASK_ROWS = 2048


@dataclass(frozen=True)
class Averages:
    """Rows in the order of their groups, each with its weight in its group's sum."""

    X: Matrix
    groups: Array
    weights: Array

    @property
    def bounds(self) -> Array:
        """Where each group starts, and then the number of rows."""
        return np.flatnonzero(np.diff(self.groups, prepend=-1, append=-1))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def part(self, groups: slice) -> "Averages":
        rows = slice(*self.bounds[[groups.start, groups.stop]])
        return Averages(self.X[rows], self.groups[rows], self.weights[rows])

    def _matrix(self) -> Matrix:
        """Return the weights, by group and row."""
        return sparse.csr_matrix((self.weights, np.arange(len(self.weights)), self.bounds))

    def of(self, function: Callable[[Matrix], Array], run: Map) -> Array:
        """Return each group's sum of a function's values, of which only a few rows' are held at a time."""
        matrix = self._matrix().tocsc()

        def summed(rows: slice) -> tuple[Array, Array]:
            touched = np.unique(matrix.indices[rows])
            return touched, matrix[:, rows][touched] @ function(self.X[rows])

        total = np.zeros((len(self), function(self.X[:1]).shape[1]))
        for batch in spans(len(self.weights), 8 * _TASK_ROWS):
            pieces = [
                slice(batch.start + rows.start, batch.start + rows.stop)
                for rows in spans(batch.stop - batch.start, 256)
            ]
            for touched, sums in run(summed, zip(pieces)):
                total[touched] += sums
        return total

    def kernel_sums(self, kernel: BoundKernel) -> Callable[[Matrix], Array]:
        """Return the function from other rows to their covariance with each group's sum."""
        weights = self._matrix().T
        if len(self.weights) > _TREE_ROWS * len(self) ** 0.5 and multipole.serves(kernel.traits.geometry):
            tree, charges = TreeBasis(kernel, held(self.X), _DIGITS), weights.toarray()
            return lambda X: tree.product(X, charges)
        parts = [slice(*bounds) for bounds in pairwise(self.bounds)]
        bases = [(KernelBasis(kernel, held(self.X[rows])), self.weights[rows, None]) for rows in parts]
        return lambda X: np.hstack([basis.product(X, column) for basis, column in bases])

    def prior_variances(self, kernel: BoundKernel, run: Map) -> Array:
        """Return the variance of each group's sum before any data."""

        def summed(rows: slice) -> float:
            X, weights = self.X[rows], self.weights[rows]
            if len(weights) <= _TASK_ROWS:
                return float(weights @ kernel.tile(X, X).symmetric_product(weights[:, None])[:, 0])
            return float(weights @ Averages(X, self.groups[rows], weights).kernel_sums(kernel)(X)[:, 0])

        return np.array(run(summed, zip(slice(*bounds) for bounds in pairwise(self.bounds))))

"""Ridge on one kernel matrix in memory, at any penalty, from its eigendecomposition."""

import numpy as np

from krr_dask._data.rows import Block
from krr_dask._linalg.factor import eigen
from krr_dask._linalg.likelihood import spectral_cost
from krr_dask._types import Array


def centring_shares(block: Block, intercept: bool) -> Array:
    """Return each row's share in the mean that the intercept takes out. Without an intercept, all are zero."""
    return block.w / block.w.sum() if intercept else np.zeros(len(block))


class RidgeSpectrum:
    """The eigendecomposition that solves weighted ridge on some rows at any penalty."""

    def __init__(self, matrix: Array, block: Block, intercept: bool, threads: int) -> None:
        self._rows = rows = np.flatnonzero(block.w)
        self._matrix = matrix
        self._share = centring_shares(block, intercept)[rows]
        self._scale = np.sqrt(block.w[rows])[:, None]
        self._mean = self._share @ block.y[rows]
        centred = matrix[np.ix_(rows, rows)]
        centred -= self._share @ centred
        centred -= (centred @ self._share)[:, None]
        centred *= self._scale
        centred *= self._scale.T
        values, self._vectors = eigen(centred, threads)
        self.values, self._free = np.maximum(values, 0), int(intercept)
        self._projected = self._vectors.T @ (self._scale * (block.y[rows] - self._mean))

    def likelihood(self, alphas: Array) -> Array:
        """Return the negative log likelihood per row, by penalty and target. An intercept takes one direction out."""
        freedom = max(len(self.values) - self._free, 1)
        return spectral_cost(self.values, self._projected**2 / freedom, alphas, self._free) / freedom

    def errors(self, alphas: Array, test: Block) -> Array:
        """Return the mean squared errors on the rows that have weight, by penalty and target."""
        rows = np.flatnonzero(test.w)
        cross = self._matrix[np.ix_(rows, self._rows)] - (self._share @ self._matrix[self._rows])[self._rows]
        cross -= (cross @ self._share)[:, None]
        cross = (cross * self._scale.T) @ self._vectors
        y = test.y[rows] - self._mean
        shares = test.w[rows] / test.w.sum()
        return np.array([shares @ ((cross / (self.values + alpha)) @ self._projected - y) ** 2 for alpha in alphas])

    def coefficients(self, targets: Array, alphas: Array) -> Array:
        """Return the dual coefficients of these targets, each at its own penalty."""
        out = np.zeros((len(self._matrix), len(targets)))
        out[self._rows] = self._scale * (
            self._vectors @ (self._projected[:, targets] / (self.values[:, None] + alphas))
        )
        out[self._rows] -= np.outer(self._share, out.sum(axis=0))
        return out

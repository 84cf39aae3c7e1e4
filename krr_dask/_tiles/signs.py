"""Sums of weights times the signs of differences, which are the gradient of the L1 distance."""

import numpy as np

from krr_dask._tiles.compiling import compiled
from krr_dask._tiles.vectors import PANEL_BYTES, itemsize, load, maximum, minimum, repeat, total, zeros
from krr_dask._types import Array


@compiled
def _add(weights: Array, x: Array, z: Array, out: Array) -> None:
    """Add the weighted sums of signs to ``out``. ``z`` has a line for each feature.

    The points are so magnified that clipping a difference to [-1, 1] gives its sign.
    """
    lanes = PANEL_BYTES // itemsize(z)
    rows, columns = weights.shape
    features = len(z)
    for first in range(0, columns, 512):
        for i in range(0, rows, 2):
            for f in range(features):
                x0 = repeat(x, i * features + f)
                x1 = repeat(x, (i + 1) * features + f)
                a0 = a1 = zeros(z)
                for j in range(first, min(first + 512, columns), lanes):
                    b = load(z, f * columns + j)
                    a0 = a0 + load(weights, i * columns + j) * minimum(maximum(x0 - b, -1.0), 1.0)
                    a1 = a1 + load(weights, (i + 1) * columns + j) * minimum(maximum(x1 - b, -1.0), 1.0)
                out[i, f] += total(a0)
                out[i + 1, f] += total(a1)


class Signs:
    """The signs of the differences from some points Z, summed in the precision of those points."""

    def __init__(self, Z: Array) -> None:
        self._count = len(Z)
        self._gain = 2.0 ** (np.finfo(Z.dtype).maxexp // 2)
        self._lines = np.zeros((Z.shape[1], -(-len(Z) // 64) * 64), Z.dtype)
        self._lines[:, : len(Z)] = Z.T * self._gain

    def sums(self, X: Array, matrix: Array, factors: Array) -> Array:
        """Return ``sum_j matrix[i, j] factors[..., j] sign(X[i] - Z[j])``."""
        features, columns = self._lines.shape
        kind = self._lines.dtype
        rows = len(X) + len(X) % 2
        x, out = np.zeros((2, rows, features), kind)
        weights = np.zeros((rows, columns), kind)
        x[: len(X)] = X * self._gain
        np.multiply(matrix, factors, out=weights[: len(X), : self._count], casting="same_kind")
        _add(weights, x, self._lines, out)
        return out[: len(X)]

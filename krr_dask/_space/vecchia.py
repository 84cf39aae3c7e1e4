"""Sparse inverse covariances, ``B' D^-1 B``, where B takes from each value what its earlier neighbours predict."""

from dataclasses import dataclass

import numpy as np

from krr_dask._tiles.compiling import compiled
from krr_dask._types import Array


@compiled
def _multiply(neighbors: Array, weights: Array, inverses: Array, v: Array) -> Array:
    out = np.empty(len(v))
    for i in range(len(v)):
        new = v[i]
        for k in range(neighbors.shape[1]):
            new -= weights[i, k] * v[np.uint32(neighbors[i, k])]
        out[i] = new = new * inverses[i]
        for k in range(neighbors.shape[1]):
            out[np.uint32(neighbors[i, k])] -= weights[i, k] * new
    return out


@compiled
def _solve(neighbors: Array, weights: Array, inverses: Array, v: Array) -> Array:
    out = v.copy()
    for i in range(len(v) - 1, -1, -1):
        own = out[i]
        for k in range(neighbors.shape[1]):
            out[np.uint32(neighbors[i, k])] += weights[i, k] * own
    for i in range(len(v)):
        own = out[i] / inverses[i]
        for k in range(neighbors.shape[1] - 1, -1, -1):
            own += weights[i, k] * out[np.uint32(neighbors[i, k])]
        out[i] = own
    return out


@compiled
def _add_diagonal(neighbors: Array, weights: Array, inverses: Array, added: Array, new: Array, pivots: Array) -> None:
    """Incomplete Cholesky from the last row up. ``new`` and ``pivots`` first gather what later rows leave over."""
    count = neighbors.shape[1]
    marks, w, e = np.full(len(added), count, np.uint8), np.zeros(count + 1), np.zeros(count + 1)
    for i in range(len(added) - 1, -1, -1):
        prior, extra = inverses[i], added[i] + max(pivots[i], 0.0)
        pivots[i] = pivot = prior + extra
        for k in range(count):
            w[k], e[k] = weights[i, k], new[i, k]
            new[i, k] = (w[k] * prior - e[k]) / pivot
            marks[neighbors[i, k]] = k
        marks[i] = count
        for k in range(count):
            j = neighbors[i, k]
            if j == i:
                break
            by_w, by_e = (w[k] * extra + e[k]) * prior / pivot, (w[k] * prior - e[k]) / pivot
            pivots[j] += by_w * w[k] + by_e * e[k]
            for other in range(count):
                at = marks[np.uint32(neighbors[j, other])] if neighbors[j, other] != j else count
                new[j, other] += by_w * w[at] + by_e * e[at]
        for k in range(count):
            marks[neighbors[i, k]] = count


@dataclass(frozen=True)
class VecchiaFactor:
    neighbors: Array
    weights: Array
    #: Of the variance that each row's neighbours leave.
    inverses: Array

    def __matmul__(self, vector: Array) -> Array:
        return _multiply(self.neighbors, self.weights, self.inverses, np.ascontiguousarray(vector))

    def solve(self, vector: Array) -> Array:
        return _solve(self.neighbors, self.weights, self.inverses, vector)

    def plus(self, diagonal: Array) -> "VecchiaFactor":
        """About this matrix plus a diagonal one, with the same neighbours."""
        weights, inverses = np.zeros_like(self.weights), np.zeros(len(diagonal))
        _add_diagonal(self.neighbors, self.weights, self.inverses, diagonal, weights, inverses)
        return VecchiaFactor(self.neighbors, weights, inverses)

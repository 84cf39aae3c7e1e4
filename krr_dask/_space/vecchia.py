"""The Vecchia approximation (Vecchia, 1988): a sparse inverse Cholesky factor of a covariance matrix.

The inverse covariance is ``B' D^-1 B``, where B takes from each value what its earlier neighbours predict, and D holds
the conditional variances.
"""

from dataclasses import dataclass

import numpy as np

from krr_dask._tiles.compiling import compiled
from krr_dask._types import Array


@compiled
def _multiply(neighbors: Array, weights: Array, inverses: Array, v: Array) -> Array:
    """Return ``B' D^-1 B v``."""
    out = np.empty(len(v))
    for i in range(len(v)):
        innovation = v[i]
        for k in range(neighbors.shape[1]):
            innovation -= weights[i, k] * v[np.uint32(neighbors[i, k])]
        out[i] = innovation = innovation * inverses[i]
        for k in range(neighbors.shape[1]):
            out[np.uint32(neighbors[i, k])] -= weights[i, k] * innovation
    return out


@compiled
def _solve(neighbors: Array, weights: Array, inverses: Array, v: Array) -> Array:
    """Return ``B^-1 D B^-T v``, by back and then forward substitution."""
    out = v.copy()
    for i in range(len(v) - 1, -1, -1):
        value = out[i]
        for k in range(neighbors.shape[1]):
            out[np.uint32(neighbors[i, k])] += weights[i, k] * value
    for i in range(len(v)):
        value = out[i] / inverses[i]
        for k in range(neighbors.shape[1] - 1, -1, -1):
            value += weights[i, k] * out[np.uint32(neighbors[i, k])]
        out[i] = value
    return out


@compiled
def _add_diagonal(neighbors: Array, weights: Array, inverses: Array, added: Array, new: Array, pivots: Array) -> None:
    """Run incomplete Cholesky from the last row up. ``new`` and ``pivots`` first gather what later rows leave over."""
    count = neighbors.shape[1]
    marks = np.full(len(added), count, np.uint8)
    w = np.zeros(count + 1)
    e = np.zeros(count + 1)
    for i in range(len(added) - 1, -1, -1):
        prior = inverses[i]
        extra = added[i] + max(pivots[i], 0.0)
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
            by_w = (w[k] * extra + e[k]) * prior / pivot
            by_e = (w[k] * prior - e[k]) / pivot
            pivots[j] += by_w * w[k] + by_e * e[k]
            for other in range(count):
                at = marks[np.uint32(neighbors[j, other])] if neighbors[j, other] != j else count
                new[j, other] += by_w * w[at] + by_e * e[at]
        for k in range(count):
            marks[neighbors[i, k]] = count


@dataclass(frozen=True)
class VecchiaFactor:
    """The matrix ``B' D^-1 B``. Row i of B is one at i, and minus ``weights[i]`` at ``neighbors[i]``."""

    neighbors: Array
    weights: Array
    #: The inverse of each row's variance, given its neighbours.
    inverses: Array

    def __matmul__(self, vector: Array) -> Array:
        return _multiply(self.neighbors, self.weights, self.inverses, np.ascontiguousarray(vector))

    def solve(self, vector: Array) -> Array:
        return _solve(self.neighbors, self.weights, self.inverses, vector)

    def plus(self, diagonal: Array) -> "VecchiaFactor":
        """Approximate this matrix plus a diagonal one by incomplete Cholesky, with the same neighbours."""
        weights = np.zeros_like(self.weights)
        inverses = np.zeros(len(diagonal))
        _add_diagonal(self.neighbors, self.weights, self.inverses, diagonal, weights, inverses)
        return VecchiaFactor(self.neighbors, weights, inverses)

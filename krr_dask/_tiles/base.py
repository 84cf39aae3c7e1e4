"""What the solvers may ask of the kernel matrix between two blocks, done with BLAS on cache-sized pieces."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import numpy as np

from krr_dask._types import Array, Precision

PIECE_ENTRIES = 1 << 20


def spans(length: int, step: int) -> Iterator[slice]:
    """Yield consecutive slices of at most ``step`` that cover ``range(length)``."""
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


class Tile(ABC):
    """A matrix K that is made on demand, a few rows at a time. Products come back in float64."""

    def __init__(self, rows: int, columns: int, precision: Precision) -> None:
        self.shape = (rows, columns)
        self.precision = precision

    @abstractmethod
    def piece(self, rows: slice) -> Array:
        """Return a fresh array of the given rows, which start at a multiple of 16."""

    def pieces(self) -> Iterator[tuple[slice, Array]]:
        step = max(128, PIECE_ENTRIES // max(self.shape[1], 1) // 16 * 16)
        return ((rows, self.piece(rows)) for rows in spans(self.shape[0], step))

    def matrix(self) -> Array:
        return self.piece(slice(0, self.shape[0]))

    def lower_triangle(self) -> Array:
        """Return a symmetric K, of which only the entries on and below the diagonal need be right."""
        return self.matrix()

    def product(self, v: Array) -> Array:
        """Return ``K v``."""
        return self.products(v, np.empty((self.shape[0], 0)))[0]

    def symmetric_product(self, v: Array) -> Array:
        """Return ``K v`` where K is known to be symmetric."""
        return self.product(v)

    def products(self, v: Array, u: Array) -> tuple[Array, Array]:
        """Return ``K v`` and ``K' u``, from one evaluation of K."""
        kv, ktu = np.empty((self.shape[0], v.shape[1])), np.zeros((self.shape[1], u.shape[1]))
        v, u = v.astype(self.precision, copy=False), u.astype(self.precision, copy=False)
        for rows, piece in self.pieces():
            kv[rows] = piece @ v
            ktu += (u[rows].T @ piece).T
        return kv, ktu

    def normal_product(self, v: Array, shift: Array, weights: Array) -> tuple[Array, Array]:
        """Return ``K' t`` and the sum of t, where ``t = weights * (K v + shift)``, from one evaluation of K."""
        out = np.zeros(v.shape)
        total = np.zeros(v.shape[1])
        v = v.astype(self.precision, copy=False)
        for rows, piece in self.pieces():
            weighted = weights[rows, None] * (piece @ v + shift[rows])
            out += (weighted.astype(self.precision).T @ piece).T
            total += weighted.sum(axis=0)
        return out, total


class FunctionTile(Tile):
    """A tile whose rows come from a function of their slice."""

    def __init__(self, make: Callable[[slice], Array], rows: int, columns: int, precision: Precision) -> None:
        super().__init__(rows, columns, precision)
        self._make = make

    def piece(self, rows: slice) -> Array:
        return np.asarray(self._make(rows), dtype=self.precision)

"""A kernel between any rows and fixed centres, for callers that come back with a few rows at a time."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Protocol

import numpy as np

from krr_dask._data.repeats import row_keys
from krr_dask._data.rows import dense
from krr_dask._tiles.place_sums import PlaceSums
from krr_dask._types import Array, Matrix
from krr_dask.kernels._bound import BoundKernel
from krr_dask.kernels._nugget import Equality

#: With more rows than this, a fused tile is worth its setting up.
_FEW_ROWS = 32
#: Places that are farther from zero have too few digits left for their differences.
_FARTHEST_PLACE = 1e5


class Centers(Protocol):
    """A kernel with one of its two blocks fixed."""

    def matrix(self, X: Matrix) -> Array:
        """Return the kernel between these rows and the centres."""

    def diagonal(self, X: Matrix) -> Array:
        """Return k(x, x) for each of these rows."""


def _by_tile(kernel: BoundKernel, Z: Array, X: Array) -> Array:
    return kernel.tile(X, Z).matrix()


def _by_places(kernel: BoundKernel, sums: PlaceSums, count: int, X: Array) -> Array:
    return sums.matrix(kernel.places(X), 0, count)


def _by_keys(keys: Array, X: Array) -> Array:
    return (row_keys(X)[:, None] == keys).astype(float)


def _against(kernel: BoundKernel, Z: Array) -> Callable[[Array], Array]:
    """Return the function from rows to their matrix with Z, for a kernel that is made of no others."""
    if isinstance(kernel, Equality):
        return partial(_by_keys, row_keys(Z))
    if kernel.traits.place_terms is not None:
        places = kernel.places(Z)
        if np.abs(places).max(initial=0) <= _FARTHEST_PLACE:
            return partial(_by_places, kernel, PlaceSums(kernel.traits.place_terms, places), len(Z))
    return partial(_by_tile, kernel, Z)


class FixedCenters:
    """Transforms dense centres once, when a few rows first come, and not for every tile."""

    def __init__(self, kernel: BoundKernel, Z: Array) -> None:
        self._kernel = kernel
        self._Z = Z
        self._leaves = kernel.leaves()

    @cached_property
    def _functions(self) -> list[Callable[[Array], Array]]:
        return [_against(leaf.kernel, leaf.transformed(self._Z)) for leaf in self._leaves]

    def matrix(self, X: Matrix) -> Array:
        if X.shape[0] > _FEW_ROWS:
            return self._kernel.tile(X, self._Z).matrix()
        X = dense(X)
        pairs = zip(self._leaves, self._functions, strict=True)
        return self._kernel.combined(function(leaf.transformed(X)) for leaf, function in pairs)

    def diagonal(self, X: Matrix) -> Array:
        return self._kernel.diagonal(X)

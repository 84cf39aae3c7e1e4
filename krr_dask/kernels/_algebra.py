"""Column subsets, multiples, sums and products of bound kernels, each passing on the traits that survive it."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from krr_dask import _costs as costs
from krr_dask._tiles import combined, loops
from krr_dask._tiles.base import Tile
from krr_dask._types import Array, Matrix, Precision
from krr_dask.kernels._bound import BoundKernel, Traits, Transformed


class OnColumns(Transformed):
    def __init__(self, inner: BoundKernel, columns: Array, features: int) -> None:
        self._columns, self._width = columns, features
        super().__init__(inner, self._selected, self._placed, inner.traits.spectrum and self._spectrum)
        geometry = inner.traits.geometry and inner.traits.geometry.on_columns(columns)
        self.traits = replace(self.traits, linear=False, geometry=geometry)

    def _selected(self, X: Matrix) -> Matrix:
        return X[:, self._columns]

    def _placed(self, X: Array, gradients: Array) -> Array:
        out = np.zeros((*gradients.shape[:2], self._width))
        out[:, :, self._columns] = gradients
        return out

    def _spectrum(self, count: int, random: np.random.Generator) -> Array:
        assert self._inner.traits.spectrum is not None
        frequencies = np.zeros((count, self._width))
        frequencies[:, self._columns] = self._inner.traits.spectrum(count, random)
        return frequencies


class Multiple(BoundKernel):
    def __init__(self, inner: BoundKernel, factor: float) -> None:
        self._inner, self._factor, own = inner, factor, inner.traits
        self.traits = replace(
            own,
            variance=factor * own.variance,
            feature_map=own.feature_map and self._features,
            given_as_map=False,
            linear=False,
            geometry=own.geometry and own.geometry.scaled(factor),
        )

    def _features(self, X: Matrix) -> Matrix:
        assert self._inner.traits.feature_map is not None
        return np.sqrt(self._factor) * self._inner.traits.feature_map(X)

    def tile(self, X: Matrix, Z: Matrix, precision: Precision = np.float64) -> Tile:
        return combined.scaled(self._inner.tile(X, Z, precision), self._factor)

    def diagonal(self, X: Matrix) -> Array:
        return self._factor * self._inner.diagonal(X)

    def gradient(self, X: Array, Z: Array, V: Array, factor: Tile | None = None) -> Array:
        return self._factor * self._inner.gradient(X, Z, V, factor)

    def map_gradient(self, X: Array, V: Array) -> Array:
        return np.sqrt(self._factor) * self._inner.map_gradient(X, V)


class Added(BoundKernel):
    def __init__(self, left: BoundKernel, right: BoundKernel) -> None:
        self._parts, a, b = (left, right), left.traits, right.traits
        dearer = max(a, b, key=lambda traits: traits.entry_seconds)
        self.traits = Traits(
            a.entry_seconds + b.entry_seconds,
            fast_in_float32=dearer.fast_in_float32,
            spectrum=a.spectrum and b.spectrum and self._spectrum,
            variance=a.variance + b.variance,
            feature_map=a.feature_map and b.feature_map and self._features,
            origin_free=a.origin_free and b.origin_free,
            geometry=a.geometry and a.geometry.joined(loops.ADD, b.geometry),
            on_globe=a.on_globe or b.on_globe,
        )

    def _spectrum(self, count: int, random: np.random.Generator) -> Array:
        """Each term draws its share of the variance."""
        a, b = (part.traits for part in self._parts)
        assert a.spectrum is not None and b.spectrum is not None
        own = random.permutation(count) + random.random() < count * a.variance / self.traits.variance
        return np.where(own[:, None], a.spectrum(count, random), b.spectrum(count, random))

    def _features(self, X: Matrix) -> Matrix:
        maps = [part.traits.feature_map(X) for part in self._parts if part.traits.feature_map]
        return (
            sparse.hstack(list(map(sparse.csr_matrix, maps)), "csr")
            if any(map(sparse.issparse, maps))
            else np.hstack(maps)
        )

    def tile(self, X: Matrix, Z: Matrix, precision: Precision = np.float64) -> Tile:
        return combined.added(*(part.tile(X, Z, precision) for part in self._parts))

    def diagonal(self, X: Matrix) -> Array:
        return np.add(*(part.diagonal(X) for part in self._parts))

    def gradient(self, X: Array, Z: Array, V: Array, factor: Tile | None = None) -> Array:
        return np.add(*(part.gradient(X, Z, V, factor) for part in self._parts))

    def map_gradient(self, X: Array, V: Array) -> Array:
        left, right = self._parts
        assert left.traits.feature_map is not None
        width = left.traits.feature_map(X[:1]).shape[1]
        return left.map_gradient(X, V[:width]) + right.map_gradient(X, V[width:])


class Multiplied(BoundKernel):
    def __init__(self, left: BoundKernel, right: BoundKernel) -> None:
        self._parts, a, b = (left, right), left.traits, right.traits
        fused, stationary = a.fast_in_float32 and b.fast_in_float32, bool(a.spectrum and b.spectrum)
        self.traits = Traits(
            a.entry_seconds + b.entry_seconds + (0 if fused else costs.GIVEN_ENTRY),
            fast_in_float32=fused,
            spectrum=self._spectrum if stationary else None,
            variance=a.variance * b.variance,
            origin_free=stationary,
            geometry=a.geometry and a.geometry.joined(loops.MULTIPLY, b.geometry),
            on_globe=a.on_globe or b.on_globe,
        )

    def _spectrum(self, count: int, random: np.random.Generator) -> Array:
        return np.add(*(part.traits.spectrum(count, random) for part in self._parts if part.traits.spectrum))

    def tile(self, X: Matrix, Z: Matrix, precision: Precision = np.float64) -> Tile:
        return combined.multiplied(*(part.tile(X, Z, precision) for part in self._parts))

    def diagonal(self, X: Matrix) -> Array:
        return np.multiply(*(part.diagonal(X) for part in self._parts))

    def gradient(self, X: Array, Z: Array, V: Array, factor: Tile | None = None) -> Array:
        pairs = self._parts, self._parts[::-1]
        return np.add(*(a.gradient(X, Z, V, combined.multiplied(b.tile(X, Z), factor)) for a, b in pairs))

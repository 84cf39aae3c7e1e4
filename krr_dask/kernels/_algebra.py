"""Column subsets, multiples, sums and products of bound kernels, each passing on the traits that survive it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy import sparse

from krr_dask import _costs as costs
from krr_dask._tiles import combined, loops
from krr_dask._tiles.base import Tile
from krr_dask._types import Array, Matrix, Precision
from krr_dask.kernels._bound import BoundKernel, Leaf, RandomFeatures, Traits, Transformed


class OnColumns(Transformed):
    """A kernel that sees only some of the columns."""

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
    """A kernel times a positive number."""

    def __init__(self, inner: BoundKernel, factor: float) -> None:
        self._inner = inner
        self._factor = factor
        traits = inner.traits
        self.traits = replace(
            traits,
            variance=factor * traits.variance,
            feature_map=traits.feature_map and self._features,
            given_as_map=False,
            linear=False,
            geometry=traits.geometry and traits.geometry.scaled(factor),
            place_terms=traits.place_terms and tuple(term.times(factor) for term in traits.place_terms),
        )

    def _features(self, X: Matrix) -> Matrix:
        assert self._inner.traits.feature_map is not None
        return np.sqrt(self._factor) * self._inner.traits.feature_map(X)

    def tile(self, X: Matrix, Z: Matrix, precision: Precision = np.float64) -> Tile:
        return combined.scaled(self._inner.tile(X, Z, precision), self._factor)

    def diagonal(self, X: Matrix) -> Array:
        return self._factor * self._inner.diagonal(X)

    def places(self, X: Matrix) -> Array:
        return np.sqrt(self._factor) * self._inner.places(X)

    def leaves(self) -> list[Leaf]:
        return [leaf.times(self._factor) for leaf in self._inner.leaves()]

    def combined(self, values: Iterator[Array]) -> Array:
        return self._factor * self._inner.combined(values)

    def random_features(self, count: int, random: np.random.Generator) -> RandomFeatures | None:
        features = self._inner.random_features(count, random)
        return features and (lambda X: np.sqrt(self._factor) * features(X))

    def gradient(self, X: Array, Z: Array, V: Array, factor: Tile | None = None) -> Array:
        return self._factor * self._inner.gradient(X, Z, V, factor)

    def map_gradient(self, X: Array, V: Array) -> Array:
        return np.sqrt(self._factor) * self._inner.map_gradient(X, V)


class Added(BoundKernel):
    """The sum of two kernels."""

    def __init__(self, left: BoundKernel, right: BoundKernel) -> None:
        self._parts = (left, right)
        a, b = left.traits, right.traits
        dearer = max(a, b, key=lambda traits: traits.entry_seconds)
        self.traits = Traits(
            a.entry_seconds + b.entry_seconds,
            fast_in_float32=dearer.fast_in_float32,
            spectrum=a.spectrum and b.spectrum and self._spectrum,
            variance=a.variance + b.variance,
            feature_map=a.feature_map and b.feature_map and self._features,
            origin_free=a.origin_free and b.origin_free,
            geometry=a.geometry and a.geometry.joined(loops.ADD, b.geometry),
            place_terms=a.place_terms and b.place_terms and a.place_terms + b.place_terms,
            on_globe=a.on_globe or b.on_globe,
            place_width=a.place_width + b.place_width,
        )

    def _spectrum(self, count: int, random: np.random.Generator) -> Array:
        """Draw from the mixture of the two spectra, in proportion to the terms' variances."""
        a, b = (part.traits for part in self._parts)
        assert a.spectrum is not None and b.spectrum is not None
        from_left = random.permutation(count) + random.random() < count * a.variance / self.traits.variance
        return np.where(from_left[:, None], a.spectrum(count, random), b.spectrum(count, random))

    def _features(self, X: Matrix) -> Matrix:
        maps = [part.traits.feature_map(X) for part in self._parts if part.traits.feature_map]
        if any(map(sparse.issparse, maps)):
            return sparse.hstack(list(map(sparse.csr_matrix, maps)), "csr")
        return np.hstack(maps)

    def tile(self, X: Matrix, Z: Matrix, precision: Precision = np.float64) -> Tile:
        return combined.added(*(part.tile(X, Z, precision) for part in self._parts))

    def diagonal(self, X: Matrix) -> Array:
        return np.add(*(part.diagonal(X) for part in self._parts))

    def places(self, X: Matrix) -> Array:
        return np.hstack([part.places(X) for part in self._parts])

    def leaves(self) -> list[Leaf]:
        return [leaf for part in self._parts for leaf in part.leaves()]

    def combined(self, values: Iterator[Array]) -> Array:
        return np.add(*(part.combined(values) for part in self._parts))

    def random_features(self, count: int, random: np.random.Generator) -> RandomFeatures | None:
        left, right = (part.random_features(count, random) for part in self._parts)
        return left and right and (lambda X: left(X) + right(X))

    def gradient(self, X: Array, Z: Array, V: Array, factor: Tile | None = None) -> Array:
        return np.add(*(part.gradient(X, Z, V, factor) for part in self._parts))

    def map_gradient(self, X: Array, V: Array) -> Array:
        left, right = self._parts
        assert left.traits.feature_map is not None
        width = left.traits.feature_map(X[:1]).shape[1]
        return left.map_gradient(X, V[:width]) + right.map_gradient(X, V[width:])


class Multiplied(BoundKernel):
    """The product of two kernels."""

    def __init__(self, left: BoundKernel, right: BoundKernel) -> None:
        self._parts = (left, right)
        a, b = left.traits, right.traits
        fused = a.fast_in_float32 and b.fast_in_float32
        stationary = bool(a.spectrum and b.spectrum)
        self.traits = Traits(
            a.entry_seconds + b.entry_seconds + (0 if fused else costs.GIVEN_ENTRY),
            fast_in_float32=fused,
            spectrum=self._spectrum if stationary else None,
            variance=a.variance * b.variance,
            origin_free=stationary,
            geometry=a.geometry and a.geometry.joined(loops.MULTIPLY, b.geometry),
            on_globe=a.on_globe or b.on_globe,
            place_width=a.place_width + b.place_width,
        )

    def _spectrum(self, count: int, random: np.random.Generator) -> Array:
        return np.add(*(part.traits.spectrum(count, random) for part in self._parts if part.traits.spectrum))

    def tile(self, X: Matrix, Z: Matrix, precision: Precision = np.float64) -> Tile:
        return combined.multiplied(*(part.tile(X, Z, precision) for part in self._parts))

    def diagonal(self, X: Matrix) -> Array:
        return np.multiply(*(part.diagonal(X) for part in self._parts))

    def places(self, X: Matrix) -> Array:
        left, right = self._parts
        return np.hstack([np.sqrt(b.traits.variance) * a.places(X) for a, b in ((left, right), (right, left))])

    def leaves(self) -> list[Leaf]:
        return [leaf.times(b.traits.variance) for a, b in (self._parts, self._parts[::-1]) for leaf in a.leaves()]

    def combined(self, values: Iterator[Array]) -> Array:
        return np.multiply(*(part.combined(values) for part in self._parts))

    def random_features(self, count: int, random: np.random.Generator) -> RandomFeatures | None:
        left, right = (part.random_features(count, random) for part in self._parts)
        return left and right and (lambda X: np.sqrt(count) * left(X) * right(X))

    def gradient(self, X: Array, Z: Array, V: Array, factor: Tile | None = None) -> Array:
        pairs = self._parts, self._parts[::-1]
        return np.add(*(a.gradient(X, Z, V, combined.multiplied(b.tile(X, Z), factor)) for a, b in pairs))

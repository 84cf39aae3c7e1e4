"""A kernel as the solvers use it: bound to the data's width and scaling, and described by its traits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from krr_dask._data.scaler import Scaler
from krr_dask._data.stored_matrix import StoredMatrix
from krr_dask._space.geometry import Geometry
from krr_dask._tiles.base import FunctionTile, Tile, spans
from krr_dask._tiles.place_sums import PlaceTerm
from krr_dask._types import Array, Matrix, Precision
from krr_dask.errors import InputError

_NO_GRADIENT = (
    "The gradient of a precomputed kernel, a FeatureMap or a kernel of your own is not known. Use one of the built-in "
    "kernels, or finite differences."
)
#: Draws ``(count, features)`` angular frequencies from a stationary kernel's Fourier transform.
Spectrum = Callable[[int, np.random.Generator], Array]
#: Takes rows to so many features that their inner products are the kernel on average. Each has a mean of zero.
RandomFeatures = Callable[[Matrix], Array]
#: Wider feature maps are not mixed at random.
_MOST_MIXED = 1024
#: Takes rows, and gradients in what a transform makes of them, to gradients in the rows. All are dense.
Pullback = Callable[[Array, Array], Array]


@dataclass(frozen=True)
class Space:
    """The rows that a kernel will be given. They arrive in the user's units, whatever the scaler."""

    features: int
    scaler: Scaler | None = None
    #: Mean number of stored values in a sparse row; None for dense ones.
    sparse_width: float | None = None
    #: The positions of the longitude and the latitude, if distances go through the Earth.
    globe: tuple[int, ...] = ()
    #: A precomputed kernel's matrix, if it stays in storage. Each row is then just its number.
    matrix: StoredMatrix | None = None

    def subset(self, columns: Array) -> "Space":
        scaler = self.scaler and Scaler(self.scaler.mean[columns], self.scaler.scale[columns])
        seen = columns.tolist()
        globe = tuple(map(seen.index, self.globe)) if set(self.globe) <= set(seen) else ()
        return Space(len(columns), scaler, self.sparse_width and min(self.sparse_width, len(columns)), globe)

    @property
    def stored_width(self) -> float:
        return self.features if self.sparse_width is None else self.sparse_width


@dataclass(frozen=True)
class Traits:
    """All that the rest of the package may know of a kernel."""

    #: The time of one entry, in the units of ``_costs``.
    entry_seconds: float
    positive_definite: bool = True
    #: The most that the rank of its matrices can be.
    rank: float = np.inf
    #: Whether entries in float32 take about half the time.
    fast_in_float32: bool = False
    #: A stationary kernel's spectrum, and its k(x, x).
    spectrum: Spectrum | None = None
    variance: float = 1.0
    #: The map phi with k(x, z) = phi(x) . phi(z), and whether the kernel was given as that map, or only has one.
    feature_map: Callable[[Matrix], Matrix] | None = None
    given_as_map: bool = False
    #: Whether phi is the features themselves.
    linear: bool = False
    #: Whether moving the origin changes a model only in its intercept.
    origin_free: bool = False
    #: Whether rows are rows of the kernel matrix, each followed by its own number.
    precomputed: bool = False
    #: The matrix itself, if rows are only their numbers.
    matrix: StoredMatrix | None = None
    #: The kernel as a program of distances, if it is made of those alone.
    geometry: Geometry | None = None
    #: Whether some distance in it goes through the Earth.
    on_globe: bool = False
    #: The number of coordinates that ``places`` gives; zero unless some part of the kernel is one of distance.
    place_width: int = 0
    #: The whole kernel as a function of places, if it is a sum of kernels of distance.
    place_terms: tuple[PlaceTerm, ...] | None = None


@dataclass(frozen=True)
class Leaf:
    """A kernel that is made of no others, and what is done to the rows before it sees them."""

    kernel: "BoundKernel"
    transforms: tuple[Callable[[Matrix], Matrix], ...] = ()
    #: The square of the factor that its places, and any features, have among those of the whole kernel.
    weight: float = 1.0

    def transformed(self, X: Matrix) -> Matrix:
        for transform in self.transforms:
            X = transform(X)
        return X

    def times(self, factor: float) -> "Leaf":
        return replace(self, weight=factor * self.weight)


class BoundKernel(ABC):
    """A kernel for rows of a known width and scaling."""

    traits: Traits
    #: Set by ``bind``: gives JSON data that changes with the kernel's parameters and scaling.
    stored_name: Callable[[], object]

    @abstractmethod
    def tile(self, X: Matrix, Z: Matrix, precision: Precision = np.float64) -> Tile:
        """Return the kernel matrix between two blocks."""

    def diagonal(self, X: Matrix) -> Array:
        """Return k(x, x) for each row."""
        if self.traits.spectrum or self.traits.geometry:
            return np.full(X.shape[0], self.traits.variance)
        return np.concatenate([np.diag(self.tile(X[rows], X[rows]).matrix()) for rows in spans(X.shape[0], 32)])

    def places(self, X: Matrix) -> Array:
        """Return coordinates whose Euclidean distances rank a row's neighbours about as the kernel does."""
        return np.empty((X.shape[0], 0))

    def leaves(self) -> list[Leaf]:
        """Return the kernels that it is made of, from left to right."""
        return [Leaf(self)]

    def combined(self, values: Iterator[Array]) -> Array:
        """Return its values, given those of each of its leaves in turn. It is traceable."""
        return next(values)

    def random_features(self, count: int, random: np.random.Generator) -> RandomFeatures | None:
        """Draw features from which functions of the prior are made, or return None if the kernel has none."""
        feature_map = self.traits.feature_map
        if feature_map is None or _MOST_MIXED < self.traits.rank < np.inf:
            return None
        seed = random.integers(2**63)

        @cache
        def mixer(width: int) -> Array:
            return np.random.default_rng(seed).standard_normal((width, count)) / np.sqrt(count)

        def features(X: Matrix) -> Array:
            mapped = feature_map(X)
            return mapped @ mixer(mapped.shape[1])

        return features

    def gradient(self, X: Array, Z: Array, V: Array, factor: Tile | None = None) -> Array:
        """Return ``sum_j factor[i, j] dk(x_i, z_j)/dx_i V[j]``, by row, column of V and feature."""
        raise InputError(_NO_GRADIENT)

    def map_gradient(self, X: Array, V: Array) -> Array:
        """Return the gradient of ``feature_map(x_i) @ V``, by row, column of V and feature."""
        raise InputError(_NO_GRADIENT)


def weighted_rows(tile: Tile, V: Array, Z: Array) -> Array:
    """Return ``sum_j tile[i, j] V[j, c] Z[j, f]``, by i, c and f, from one product."""
    return tile.product((V[:, :, None] * Z[:, None]).reshape(len(Z), -1)).reshape(tile.shape[0], V.shape[1], -1)


@dataclass
class Blockwise(BoundKernel):
    """A function of two blocks, whose results are checked."""

    traits: Traits
    function: Callable[[Matrix, Matrix], Array]
    #: What an error calls the kernel.
    label: object
    own_diagonal: Callable[[Matrix], Array] | None = None

    def _checked(self, X: Matrix, Z: Matrix) -> Array:
        values = np.array(self.function(X, Z), dtype=np.float64)
        if values.shape != (X.shape[0], Z.shape[0]):
            raise InputError(
                f"The kernel {self.label!r} returned shape {values.shape} for blocks of {X.shape[0]} and {Z.shape[0]} "
                "rows. It must return one value for each pair of rows."
            )
        if not np.isfinite(values).all():
            raise InputError(
                f"The kernel {self.label!r} gave NaN or infinity. Scale the features, or change its parameters."
            )
        return values

    def tile(self, X: Matrix, Z: Matrix, precision: Precision = np.float64) -> Tile:
        return FunctionTile(lambda rows: self._checked(X[rows], Z), X.shape[0], Z.shape[0], precision)

    def diagonal(self, X: Matrix) -> Array:
        return super().diagonal(X) if self.own_diagonal is None else self.own_diagonal(X)


class Transformed(BoundKernel):
    """A kernel of ``transform(x)``. Only the maker knows the ``spectrum`` of the result, if it has one."""

    def __init__(
        self,
        inner: BoundKernel,
        transform: Callable[[Matrix], Matrix],
        back: Pullback,
        spectrum: Spectrum | None = None,
    ) -> None:
        self._inner = inner
        self._transform = transform
        self._back = back
        traits = inner.traits
        self.traits = replace(
            traits, spectrum=spectrum, geometry=None, feature_map=traits.feature_map and self._features
        )

    def _features(self, X: Matrix) -> Matrix:
        assert self._inner.traits.feature_map is not None
        return self._inner.traits.feature_map(self._transform(X))

    def tile(self, X: Matrix, Z: Matrix, precision: Precision = np.float64) -> Tile:
        x = self._transform(X)
        return self._inner.tile(x, x if Z is X else self._transform(Z), precision)

    def diagonal(self, X: Matrix) -> Array:
        return self._inner.diagonal(self._transform(X))

    def places(self, X: Matrix) -> Array:
        return self._inner.places(self._transform(X))

    def leaves(self) -> list[Leaf]:
        return [replace(leaf, transforms=(self._transform, *leaf.transforms)) for leaf in self._inner.leaves()]

    def combined(self, values: Iterator[Array]) -> Array:
        return self._inner.combined(values)

    def random_features(self, count: int, random: np.random.Generator) -> RandomFeatures | None:
        features = self._inner.random_features(count, random)
        return features and (lambda X: features(self._transform(X)))

    def gradient(self, X: Array, Z: Array, V: Array, factor: Tile | None = None) -> Array:
        return self._back(X, self._inner.gradient(self._transform(X), self._transform(Z), V, factor))

    def map_gradient(self, X: Array, V: Array) -> Array:
        return self._back(X, self._inner.map_gradient(self._transform(X), V))


def standardized(kernel: BoundKernel, space: Space) -> BoundKernel:
    """Return a kernel that scales its rows first, for one that cannot fold the scaling into its parameters."""
    return kernel if space.scaler is None else Transformed(kernel, space.scaler.apply, space.scaler.back)

"""Kernels of the distance between two rows. They run on the compiled tiles."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.named import labels
from krr_dask._data.rows import dense
from krr_dask._space.geometry import Distance, Geometry
from krr_dask._space.globe import in_degrees
from krr_dask._tiles import loops
from krr_dask._tiles.base import Tile, spans
from krr_dask._tiles.combined import multiplied
from krr_dask._tiles.distance import WIDE_FEATURES, distance_tile, middle
from krr_dask._tiles.place_sums import PlaceTerm
from krr_dask._tiles.profiles import CLOSED_FORMS, MaternTable, Profile, map_in_place
from krr_dask._tiles.signs import Signs
from krr_dask._types import Array, Matrix, Precision
from krr_dask.errors import InputError
from krr_dask.kernels._base import Builtin
from krr_dask.kernels._bound import BoundKernel, RandomFeatures, Space, Traits, weighted_rows
from krr_dask.kernels._waves import stratified_frequencies, waves

_LOG2_E, _LN2 = math.log2(math.e), math.log(2)
#: A profile's slope in the distance, over minus the distance, is a multiple of another profile.
_SLOPES = {
    loops.EXPONENTIAL: (loops.EXPONENTIAL, 2 * _LN2),
    loops.MATERN_1: (loops.CUSP, _LN2),
    loops.MATERN_3: (loops.MATERN_1, _LN2**2),
    loops.MATERN_5: (loops.MATERN_3, _LN2**2 / 3),
}
#: About how much longer an L1 distance is than the Euclidean one, where it ranks neighbours.
L1_STRETCH = 3.0
#: Wider rows are not taken for points in space.
_MOST_COORDINATES = 2048


class Labelled(tuple[float, ...]):
    """A value for each feature, which is matched by name if X has names."""

    names: tuple[str, ...]


def keep_positive(kernel: Builtin, name: str) -> None:
    """Check a parameter that is one positive number or one for each feature, and store it as a float or a tuple."""
    given = getattr(kernel, name)
    values = np.asarray(given, dtype=float)
    if values.ndim > 1 or not np.all((values > 0) & np.isfinite(values)):
        raise InputError(f"{name} must be a positive number, or one per feature; got {given}.")
    kept: Any = tuple(values.tolist()) if values.ndim else float(values)
    names = given.names if isinstance(given, Labelled) else labels(given, 0)
    if values.ndim and names is not None and all(isinstance(label, str) for label in names):
        kept = Labelled(kept)
        kept.names = tuple(names)
    object.__setattr__(kernel, name, kept)


def per_feature(kernel: Builtin, name: str, features: int) -> Array:
    """Return a kernel's parameter with one value for each feature."""
    values = np.asarray(getattr(kernel, name))
    if values.ndim and len(values) != features:
        raise InputError(f"{name} has {len(values)} values for {features} features. Give one, or one each.")
    return np.broadcast_to(values, features)


def _gradient(metric: int, profile: Profile, X: Array, Z: Array, units: Array, V: Array, factor: Tile | None) -> Array:
    """Return ``BoundKernel.gradient`` for a ``distance_tile``. At a kink it is the mean of the two slopes."""
    if metric == loops.MANHATTAN:
        signs = Signs(Z)
        out = np.empty((len(X), V.shape[1], X.shape[1]))
        tile = multiplied(distance_tile(metric, profile, X, Z, units, np.float64), factor)
        for rows in spans(len(X), 32):
            piece = tile.piece(rows)
            for column, values in enumerate(np.ascontiguousarray(V.T)):
                out[rows, column] = signs.sums(X[rows], piece, values)
        return -_LN2 * units * out
    slope, size = (MaternTable(profile.nu, slope=True), 1.0) if isinstance(profile, MaternTable) else _SLOPES[profile]
    origin = middle(Z)
    tile = multiplied(distance_tile(metric, slope, X, Z, units, np.float64), factor)
    sums = weighted_rows(tile, V, np.column_stack([Z - origin, np.ones(len(Z))]))
    return size * units**2 * (sums[:, :, :-1] - (X - origin)[:, None] * sums[:, :, -1:])


def _profile_seconds(profile: Profile) -> float:
    return costs.TABULATED_ENTRY if isinstance(profile, MaternTable) else costs.FUSED_ENTRY


class Radial(BoundKernel):
    """A profile of the distance between rows, each feature divided by its scale."""

    def __init__(self, kernel: "DistanceKernel", space: Space) -> None:
        self._kernel = kernel
        self._scales = per_feature(kernel, "length_scale", space.features)
        if space.scaler is not None:
            self._scales = self._scales * space.scaler.scale
        self._metric, self._profile, self._factor = kernel._loop()
        #: The order of the norm.
        self.order = 1 if self._metric == loops.MANHATTAN else 2
        seconds = _profile_seconds(self._profile) + costs.FEATURE * space.features
        stays_sparse = space.sparse_width is not None and space.features >= WIDE_FEATURES
        if stays_sparse:
            seconds = float(np.dot(costs.SPARSE_ENTRY[self.order], [1, space.stored_width]))
        self._stretch = L1_STRETCH if self.order == 1 else 1.0
        term = self.term
        geometry = None
        has_places = space.features <= _MOST_COORDINATES
        if has_places and not stays_sparse:
            columns = tuple(range(space.features))
            scales = tuple(self._factor / self._scales)
            geometry = Geometry((Distance(self._metric, self._profile, columns, scales),))
        self.traits = Traits(
            seconds,
            fast_in_float32=not stays_sparse,
            spectrum=self._spectrum,
            origin_free=True,
            geometry=geometry,
            place_width=space.features if has_places else 0,
            place_terms=(term,) if has_places and isinstance(term.profile, int) else None,
        )

    @property
    def units(self) -> Array:
        """What each feature is multiplied by to make a place."""
        return self._stretch / self._scales

    @property
    def term(self) -> PlaceTerm:
        """The kernel as a function of two places."""
        return PlaceTerm(self._metric, self._profile, len(self._scales), self._factor / self._stretch)

    def _spectrum(self, count: int, random: np.random.Generator) -> Array:
        return self._kernel._spectrum(count, len(self._scales), random) / self._scales

    def places(self, X: Matrix) -> Array:
        if self.traits.place_width == 0:
            return super().places(X)
        return dense(X) * self.units

    def random_features(self, count: int, random: np.random.Generator) -> RandomFeatures:
        frequencies, shares = self._kernel._weighted_spectrum(count, len(self._scales), random)
        return waves(frequencies / self._scales, shares, random)

    def slope(self, values: Array, distances: Array) -> Array:
        """Return -dk/d(r^2) in the L2 norm, or -dk/dr in the L1 norm, from the kernel's values and the distances."""
        return self._kernel._slope(values, distances)

    def tile(self, X: Matrix, Z: Matrix, precision: Precision = np.float64) -> Tile:
        return distance_tile(self._metric, self._profile, X, Z, self._factor / self._scales, precision)

    def gradient(self, X: Array, Z: Array, V: Array, factor: Tile | None = None) -> Array:
        return _gradient(self._metric, self._profile, X, Z, self._factor / self._scales, V, factor)


class Chordal(BoundKernel):
    """A radial kernel whose longitude and latitude stand for a place on the globe, in km."""

    def __init__(self, kernel: "DistanceKernel", space: Space) -> None:
        metric, profile, factor = kernel._loop()
        if metric == loops.MANHATTAN:
            raise InputError(
                "The laplacian kernel adds up distances along axes, which the globe lacks. With "
                "coordinates='lonlat', use matern with nu=0.5."
            )
        columns = [*space.globe, *(column for column in range(space.features) if column not in space.globe)]
        scales = per_feature(kernel, "length_scale", space.features)[columns]
        if scales[0] != scales[1]:
            raise InputError(
                "With coordinates='lonlat', the longitude and the latitude share one length_scale in km; got "
                f"{scales[0]:g} and {scales[1]:g}."
            )
        if space.scaler is not None:
            scales[2:] *= space.scaler.scale[columns[2:]]
        self._term = Distance(metric, profile, tuple(columns), tuple(factor / scales), spherical=True)
        self._kernel = kernel
        self._factor = factor
        self._columns = columns
        self._geometry = Geometry((self._term,))
        #: The kernel as a function of two places.
        self.term = PlaceTerm(metric, profile, space.features + 1, 1.0)
        seconds = _profile_seconds(profile) + costs.FEATURE * (space.features + 1)
        self.traits = Traits(
            seconds,
            fast_in_float32=True,
            geometry=self._geometry,
            on_globe=True,
            place_width=space.features + 1,
            place_terms=(self.term,) if isinstance(profile, int) else None,
        )

    def places(self, X: Matrix) -> Array:
        return self._geometry.places(X) * self._geometry.embedded_units

    def random_features(self, count: int, random: np.random.Generator) -> RandomFeatures:
        frequencies, shares = self._kernel._weighted_spectrum(count, self.term.width, random)
        of_places = waves(frequencies / self._factor, shares, random)
        return lambda X: of_places(self.places(X))

    def tile(self, X: Matrix, Z: Matrix, precision: Precision = np.float64) -> Tile:
        geometry, term = self._geometry, self._term
        x, z = geometry.places(X), geometry.places(Z)
        return distance_tile(term.metric, term.profile, x, z, geometry.embedded_units, precision)

    def gradient(self, X: Array, Z: Array, V: Array, factor: Tile | None = None) -> Array:
        geometry = self._geometry
        term = self._term
        out = np.empty((len(X), V.shape[1], X.shape[1]))
        x, z = geometry.places(X), geometry.places(Z)
        spatial = _gradient(term.metric, term.profile, x, z, geometry.embedded_units, V, factor)
        out[:, :, self._columns] = in_degrees(geometry.chart(X), spatial)
        return out


@dataclass(frozen=True, repr=False)
class DistanceKernel(Builtin):
    """A profile of the distance r between rows, each feature divided by its length scale."""

    length_scale: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        keep_positive(self, "length_scale")

    @abstractmethod
    def _loop(self) -> tuple[int, Profile, float]:
        """Return the compiled metric and profile, and the factor on the features that makes the decay base 2."""

    @abstractmethod
    def _spectrum(self, count: int, features: int, random: np.random.Generator) -> Array:
        """Draw angular frequencies from the kernel's Fourier transform, at unit length scale."""

    @abstractmethod
    def _weighted_spectrum(self, count: int, features: int, random: np.random.Generator) -> tuple[Array, Array]:
        """Draw frequencies that also reach the spectrum's rare parts, with the share of it that each stands for."""

    @abstractmethod
    def _slope(self, values: Array, distances: Array) -> Array:
        """Return the profile's slope, as ``Radial.slope`` defines it."""

    def _form(self, space: Space) -> BoundKernel:
        return Chordal(self, space) if space.globe else Radial(self, space)


def _orthogonal_gaussian(count: int, features: int, random: np.random.Generator) -> Array:
    """Draw standard normal rows that are orthogonal in groups: orthogonal random features (Yu and others, 2016).

    They approximate the kernel with less variance than independent rows.
    """
    group = min(features, count, 512)
    bases, triangles = np.linalg.qr(random.standard_normal((-(-count // group), features, group)))
    bases *= np.sign(np.diagonal(triangles, axis1=1, axis2=2))[:, None, :]
    directions = bases.transpose(0, 2, 1).reshape(-1, features)[:count]
    return directions * np.sqrt(random.chisquare(features, (count, 1)))


class RBF(DistanceKernel):
    """``exp(-r^2 / 2)``, with r the Euclidean distance in length scales."""

    def _loop(self) -> tuple[int, Profile, float]:
        return loops.SQUARED, loops.EXPONENTIAL, math.sqrt(_LOG2_E / 2)

    def _spectrum(self, count: int, features: int, random: np.random.Generator) -> Array:
        return _orthogonal_gaussian(count, features, random)

    def _weighted_spectrum(self, count: int, features: int, random: np.random.Generator) -> tuple[Array, Array]:
        return stratified_frequencies(count, features, np.inf, random)

    def _slope(self, values: Array, distances: Array) -> Array:
        return values / 2


class Laplacian(DistanceKernel):
    """``exp(-r)``, with r the L1 distance in length scales."""

    def _loop(self) -> tuple[int, Profile, float]:
        return loops.MANHATTAN, loops.EXPONENTIAL, _LOG2_E

    def _spectrum(self, count: int, features: int, random: np.random.Generator) -> Array:
        return random.standard_cauchy((count, features))

    def _weighted_spectrum(self, count: int, features: int, random: np.random.Generator) -> tuple[Array, Array]:
        """The spectrum is a product over the features, and so are the shares. With many, those would be too uneven."""
        if features > 2:
            return self._spectrum(count, features, random), np.full(count, 1 / count)
        frequencies, shares = zip(
            *(stratified_frequencies(count, 1, 0.5, random) for _ in range(features)), strict=True
        )
        return np.hstack(frequencies), np.prod(shares, axis=0) * count ** (features - 1)

    def _slope(self, values: Array, distances: Array) -> Array:
        return values


@dataclass(frozen=True, repr=False)
class Matern(DistanceKernel):
    """``2^(1 - nu) / Gamma(nu) t^nu K_nu(t)``, where ``t = sqrt(2 nu) r`` and r is the distance in length scales.

    The smoothness ``nu`` is any positive number. The quickest are 0.5, 1.5 and 2.5, which give ``exp(-t)``,
    ``(1 + t) exp(-t)`` and ``(1 + t + t^2 / 3) exp(-t)``.
    """

    nu: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.nu, Real) and 0 < self.nu < np.inf):
            raise InputError(
                f"nu must be a positive number; got {self.nu!r}. An infinite one is the rbf kernel, and "
                "KernelRidgeCV(nu='auto') learns it."
            )

    def _loop(self) -> tuple[int, Profile, float]:
        table = MaternTable(float(self.nu))
        return loops.SQUARED, CLOSED_FORMS.get(self.nu, table), table.unit

    def _spectrum(self, count: int, features: int, random: np.random.Generator) -> Array:
        student = np.sqrt(2 * self.nu / np.maximum(random.chisquare(2 * self.nu, (count, 1)), 1e-100))
        return _orthogonal_gaussian(count, features, random) * student

    def _weighted_spectrum(self, count: int, features: int, random: np.random.Generator) -> tuple[Array, Array]:
        return stratified_frequencies(count, features, float(self.nu), random)

    def _slope(self, values: Array, distances: Array) -> Array:
        if self.nu not in CLOSED_FORMS:
            table = MaternTable(float(self.nu), slope=True)
            slopes = np.square(table.unit * distances).ravel()
            map_in_place(table, slopes)
            return table.unit**2 / 2 * slopes.reshape(distances.shape)
        t = math.sqrt(2 * self.nu) * distances
        if self.nu == 0.5:
            return np.divide(values, 2 * t, out=np.zeros_like(t), where=t > 0)
        return 1.5 * values / (1 + t) if self.nu == 1.5 else 5 / 6 * values * (1 + t) / (1 + t + t * t / 3)

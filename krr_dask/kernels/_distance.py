"""Kernels of the distance between two rows. They run on the compiled tiles."""

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from krr_dask._data.scaler import Scaler
from krr_dask._tiles import loops
from krr_dask._tiles.base import Tile
from krr_dask._tiles.fused import distance_tile
from krr_dask._types import Array, Matrix, Precision
from krr_dask.errors import InputError
from krr_dask.kernels._base import Kernel

_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class DistanceKernel(Kernel):
    """A profile of the distance r between rows, each feature divided by its length scale."""

    length_scale: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        scales = np.asarray(self.length_scale, dtype=float)
        if scales.ndim > 1 or not np.all((scales > 0) & np.isfinite(scales)):
            raise InputError(f"length_scale must be a positive number, or one per feature; got {self.length_scale}.")
        object.__setattr__(self, "length_scale", tuple(scales.tolist()) if scales.ndim else float(scales))

    @abstractmethod
    def _loop(self) -> tuple[int, int, float]:
        """The compiled metric and profile, and the factor on the features that makes the decay base 2."""

    @abstractmethod
    def _spectrum(self, count: int, features: int, random: np.random.Generator) -> Array:
        """Angular frequencies drawn from the kernel's Fourier transform, at unit length scale."""

    @abstractmethod
    def _slope(self, values: Array, distances: Array) -> Array:
        """-dk/d(r^2) for the L2 kernels, and -dk/dr for the L1 kernel."""

    def _scales(self, features: int) -> Array:
        scales = np.asarray(self.length_scale)
        if scales.ndim and len(scales) != features:
            raise InputError(f"length_scale has {len(scales)} values for {features} features. Give one, or one each.")
        return np.broadcast_to(scales, features)

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        return self._tile(X, Z).matrix()

    def diagonal(self, X: Matrix) -> Array:
        return np.ones(X.shape[0])

    def _tile(self, X: Matrix, Z: Matrix, precision: Precision = np.float64) -> Tile:
        metric, profile, factor = self._loop()
        if X.shape[1] != Z.shape[1]:
            raise InputError(f"The two blocks have {X.shape[1]} and {Z.shape[1]} features; they must have the same.")
        return distance_tile(metric, profile, X, Z, factor / self._scales(X.shape[1]), precision)

    def _entry_seconds(self, features: float) -> float:
        return (1.2 + 0.06 * features) * 1e-9

    def _gains_from_float32(self) -> bool:
        return True

    def _standardized(self, scaler: Scaler) -> Kernel:
        return dataclasses.replace(self, length_scale=tuple(self._scales(len(scaler.scale)) * scaler.scale))


def _orthogonal_gaussian(count: int, features: int, random: np.random.Generator) -> Array:
    """Standard normal rows that are orthogonal in groups, which lowers the variance of random features."""
    group = min(features, count, 512)
    bases, triangles = np.linalg.qr(random.standard_normal((-(-count // group), features, group)))
    bases *= np.sign(np.diagonal(triangles, axis1=1, axis2=2))[:, None, :]
    directions = bases.transpose(0, 2, 1).reshape(-1, features)[:count]
    return directions * np.sqrt(random.chisquare(features, (count, 1)))


class RBF(DistanceKernel):
    """``exp(-r^2 / 2)``, with r the Euclidean distance in length scales."""

    def _loop(self) -> tuple[int, int, float]:
        return loops.SQUARED, loops.EXPONENTIAL, math.sqrt(_LOG2_E / 2)

    def _spectrum(self, count: int, features: int, random: np.random.Generator) -> Array:
        return _orthogonal_gaussian(count, features, random)

    def _slope(self, values: Array, distances: Array) -> Array:
        return values / 2


class Laplacian(DistanceKernel):
    """``exp(-r)``, with r the L1 distance in length scales."""

    def _loop(self) -> tuple[int, int, float]:
        return loops.MANHATTAN, loops.EXPONENTIAL, _LOG2_E

    def _spectrum(self, count: int, features: int, random: np.random.Generator) -> Array:
        return random.standard_cauchy((count, features))

    def _slope(self, values: Array, distances: Array) -> Array:
        return values


@dataclass(frozen=True)
class Matern(DistanceKernel):
    """``exp(-t)``, ``(1 + t) exp(-t)`` or ``(1 + t + t^2 / 3) exp(-t)`` for ``nu`` of 0.5, 1.5 or 2.5.

    Here ``t = sqrt(2 nu) r``, with r the Euclidean distance in length scales.
    """

    nu: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nu not in (0.5, 1.5, 2.5):
            raise InputError(f"nu must be 0.5, 1.5 or 2.5; got {self.nu}. For a smoother kernel use rbf.")

    def _loop(self) -> tuple[int, int, float]:
        profile = {0.5: loops.MATERN_1, 1.5: loops.MATERN_3, 2.5: loops.MATERN_5}[self.nu]
        return loops.SQUARED, profile, math.sqrt(2 * self.nu) * _LOG2_E

    def _spectrum(self, count: int, features: int, random: np.random.Generator) -> Array:
        student = np.sqrt(2 * self.nu / random.chisquare(2 * self.nu, (count, 1)))
        return _orthogonal_gaussian(count, features, random) * student

    def _slope(self, values: Array, distances: Array) -> Array:
        t = math.sqrt(2 * self.nu) * distances
        if self.nu == 0.5:
            return np.divide(values, 2 * t, out=np.zeros_like(t), where=t > 0)
        return 1.5 * values / (1 + t) if self.nu == 1.5 else 5 / 6 * values * (1 + t) / (1 + t + t * t / 3)

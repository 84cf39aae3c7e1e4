"""The kernel protocol, and kernels made from other kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real

import numpy as np

from krr_dask._data.scaler import Scaler
from krr_dask._tiles.base import FunctionTile, Tile, spans
from krr_dask._types import Array, Matrix, Precision
from krr_dask.errors import InputError


class Kernel(ABC):
    """A kernel on two blocks of rows. Implement ``__call__``; the rest has defaults.

    To be saved with a model, a subclass must be importable and keep each constructor argument in an
    attribute of the same name. A frozen dataclass does that.
    """

    @abstractmethod
    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        """The ``(len(X), len(Z))`` matrix of k(x, z). Blocks are float64 arrays, or CSR for sparse input."""

    def diagonal(self, X: Matrix) -> Array:
        """k(x, x) for each row."""
        return np.concatenate([np.diag(self._checked(X[rows], X[rows])) for rows in spans(X.shape[0], 32)])

    @property
    def positive_definite(self) -> bool:
        """Whether every kernel matrix is positive semi-definite. If not, only the dense solver applies."""
        return True

    def __add__(self, other: "Kernel") -> "Kernel":
        return Sum(self, other) if isinstance(other, Kernel) else NotImplemented

    def __mul__(self, other: "Kernel | float") -> "Kernel":
        if isinstance(other, Kernel):
            return Product(self, other)
        return Scaled(self, float(other)) if isinstance(other, Real) else NotImplemented

    __rmul__ = __mul__

    def _checked(self, X: Matrix, Z: Matrix) -> Array:
        values = np.array(self(X, Z), dtype=np.float64)
        if values.shape != (X.shape[0], Z.shape[0]):
            raise InputError(
                f"The kernel {self!r} returned shape {values.shape} for blocks of {X.shape[0]} and {Z.shape[0]} "
                "rows. It must return one value for each pair of rows."
            )
        if not np.isfinite(values).all():
            raise InputError(f"The kernel {self!r} gave NaN or infinity. Scale the features, or change its parameters.")
        return values

    def _tile(self, X: Matrix, Z: Matrix, precision: Precision = np.float64) -> Tile:
        return FunctionTile(lambda rows: self._checked(X[rows], Z), X.shape[0], Z.shape[0], precision)

    def _entry_seconds(self, features: float) -> float:
        """Rough time of one float64 entry on one core. Plans use only its ratio to other such constants."""
        return (12 + 0.06 * features) * 1e-9

    def _gains_from_float32(self) -> bool:
        return False

    def _feature_map(self) -> Callable[[Matrix], Matrix] | None:
        """The map phi with k(x, z) = phi(x) . phi(z), if the kernel has an explicit one."""
        return None

    def _standardized(self, scaler: Scaler) -> "Kernel":
        """This kernel on standardised features, taking rows in the user's units."""
        return _Standardized(self, scaler)


@dataclass(frozen=True)
class _Standardized(Kernel):
    kernel: Kernel
    scaler: Scaler

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        return self.kernel(self.scaler.apply(X), self.scaler.apply(Z))

    def diagonal(self, X: Matrix) -> Array:
        return self.kernel.diagonal(self.scaler.apply(X))

    def _tile(self, X: Matrix, Z: Matrix, precision: Precision = np.float64) -> Tile:
        return self.kernel._tile(self.scaler.apply(X), self.scaler.apply(Z), precision)

    def _entry_seconds(self, features: float) -> float:
        return self.kernel._entry_seconds(features)

    def _feature_map(self) -> Callable[[Matrix], Matrix] | None:
        inner = self.kernel._feature_map()
        return None if inner is None else lambda X: inner(self.scaler.apply(X))


@dataclass(frozen=True)
class _Pair(Kernel):
    left: Kernel
    right: Kernel

    @property
    def positive_definite(self) -> bool:
        return self.left.positive_definite and self.right.positive_definite

    def _entry_seconds(self, features: float) -> float:
        return self.left._entry_seconds(features) + self.right._entry_seconds(features) + 3e-9


class Sum(_Pair):
    """``left(x, z) + right(x, z)``; also written ``left + right``."""

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        return self.left(X, Z) + self.right(X, Z)


class Product(_Pair):
    """``left(x, z) * right(x, z)``; also written ``left * right``."""

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        return self.left(X, Z) * self.right(X, Z)


@dataclass(frozen=True)
class Scaled(Kernel):
    """``factor * kernel(x, z)``; also written ``factor * kernel``."""

    kernel: Kernel
    factor: float

    def __post_init__(self) -> None:
        if not 0 < self.factor < np.inf:
            raise InputError(f"A kernel can only be multiplied by a positive number, not by {self.factor}.")

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        return self.factor * self.kernel(X, Z)

    @property
    def positive_definite(self) -> bool:
        return self.kernel.positive_definite

    def _entry_seconds(self, features: float) -> float:
        return self.kernel._entry_seconds(features) + 2e-9

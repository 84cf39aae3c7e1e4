"""Kernels of inner products and histograms, on BLAS and scikit-learn."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from scipy import sparse
from scipy.special import comb

from krr_dask import _costs as costs
from krr_dask._data.rows import dense, inner_products, squared_norms
from krr_dask._tiles.base import Tile, spans
from krr_dask._tiles.inner import FactoredTile
from krr_dask._types import Array, Matrix, Precision
from krr_dask.errors import InputError
from krr_dask.kernels._base import Builtin
from krr_dask.kernels._bound import Blockwise, BoundKernel, Space, Traits, standardized, weighted_rows


def _unit_rows(X: Matrix) -> Matrix:
    from sklearn.preprocessing import normalize

    return normalize(X)


def _unchanged(X: Matrix) -> Matrix:
    return X


class _Factored(BoundKernel):
    """The linear kernel, whose products cost in proportion to the rows, and not to the entries."""

    def __init__(self, space: Space) -> None:
        seconds = costs.FEATURE * space.stored_width
        self.traits = Traits(
            seconds, rank=space.features, feature_map=_unchanged, given_as_map=True, linear=True, origin_free=True
        )

    def tile(self, X: Matrix, Z: Matrix, precision: Precision = np.float64) -> Tile:
        return FactoredTile(X, Z, precision)

    def diagonal(self, X: Matrix) -> Array:
        return squared_norms(X)

    def gradient(self, X: Array, Z: Array, V: Array, factor: Tile | None = None) -> Array:
        return self.map_gradient(X, Z.T @ V) if factor is None else weighted_rows(factor, V, Z)

    def map_gradient(self, X: Array, V: Array) -> Array:
        return np.broadcast_to(V.T, (len(X), *V.T.shape))


class Linear(Builtin):
    """``x . z``."""

    def _form(self, space: Space) -> BoundKernel:
        return standardized(_Factored(space), space)


@dataclass(frozen=True, repr=False)
class FeatureMap(Builtin):
    """``function(x) . function(z)``, where ``function`` maps a block of rows to a block of features."""

    function: Callable[[Matrix], Matrix]

    def _features(self, X: Matrix) -> Matrix:
        features = self.function(X)
        features = features.tocsr() if sparse.issparse(features) else np.asarray(features, dtype=np.float64)
        values = features.data if sparse.issparse(features) else features
        if features.ndim != 2 or features.shape[0] != X.shape[0] or not np.isfinite(values).all():
            raise InputError("A feature map must return one row of finite numbers for each row that it is given.")
        return features

    def _values(self, X: Matrix, Z: Matrix) -> Array:
        return inner_products(self._features(X), self._features(Z))

    def _form(self, space: Space) -> BoundKernel:
        seconds = costs.BLOCK_ENTRY + costs.FEATURE * space.stored_width
        traits = Traits(seconds, feature_map=self._features, given_as_map=True)
        return standardized(Blockwise(traits, self._values, self), space)


class _Differentiable(Blockwise):
    label: "_Formula"

    def gradient(self, X: Array, Z: Array, V: Array, factor: Tile | None = None) -> Array:
        out = np.empty((len(X), V.shape[1], X.shape[1]))
        for rows in spans(len(X), 128):
            out[rows] = self.label._gradient(X[rows], Z, V, 1.0 if factor is None else factor.piece(rows))
        return out


def _by_inner(slopes: Array, Z: Array, V: Array) -> Array:
    """Return the gradient through ``x . z``, given the kernel's slopes in that inner product."""
    return np.stack([slopes @ (column[:, None] * Z) for column in V.T], axis=1)


def _by_norm(slopes: Array, X: Array, V: Array) -> Array:
    """Return the gradient through ``x . x``, given the kernel's slopes in that squared norm."""
    return 2 * (slopes @ V)[:, :, None] * X[:, None]


class _Formula(Builtin):
    """A kernel that is a NumPy formula on two blocks."""

    _FEATURE_SECONDS: ClassVar[float] = costs.FEATURE

    @abstractmethod
    def _values(self, X: Matrix, Z: Matrix) -> Array: ...

    @abstractmethod
    def _gradient(self, X: Array, Z: Array, V: Array, factor: Array | float) -> Array:
        """Return the gradient, as ``BoundKernel.gradient`` defines it."""

    def _rank(self, features: int) -> float:
        return np.inf

    def _form(self, space: Space) -> BoundKernel:
        traits = Traits(costs.BLOCK_ENTRY + self._FEATURE_SECONDS * space.stored_width, rank=self._rank(space.features))
        return standardized(_Differentiable(traits, self._values, self), space)


class Cosine(_Formula):
    """``x . z / (|x| |z|)``, and 0 for a row of zeros."""

    def _values(self, X: Matrix, Z: Matrix) -> Array:
        return inner_products(_unit_rows(X), _unit_rows(Z))

    def _gradient(self, X: Array, Z: Array, V: Array, factor: Array | float) -> Array:
        units = _unit_rows(X)[:, None]
        norms = np.sqrt(squared_norms(X))[:, None, None]
        pull = _by_inner(factor * np.ones((len(X), len(Z))), _unit_rows(Z), V)
        return (pull - units * np.sum(pull * units, axis=2, keepdims=True)) / np.where(norms > 0, norms, np.inf)


@dataclass(frozen=True, repr=False)
class Polynomial(_Formula):
    """``(gamma x . z + coef0) ** degree``."""

    gamma: float = 1.0
    degree: float = 3
    coef0: float = 1.0

    def _values(self, X: Matrix, Z: Matrix) -> Array:
        base = self.gamma * inner_products(X, Z) + self.coef0
        with np.errstate(invalid="ignore", over="ignore"):
            if self.degree not in (2, 3, 4):
                return base**self.degree
            square = base * base  # many times faster than pow
            return square if self.degree == 2 else square * (base if self.degree == 3 else square)

    def _gradient(self, X: Array, Z: Array, V: Array, factor: Array | float) -> Array:
        lower = Polynomial(self.gamma, self.degree - 1 if self.degree else 0, self.coef0)._values(X, Z)
        return self.degree * self.gamma * _by_inner(factor * lower, Z, V)

    def _rank(self, features: int) -> float:
        return float(comb(features + self.degree, self.degree)) if self.positive_definite else np.inf

    @property
    def positive_definite(self) -> bool:
        return self.coef0 >= 0 and float(self.degree).is_integer()


@dataclass(frozen=True, repr=False)
class Sigmoid(_Formula):
    """``tanh(gamma x . z + coef0)``. Not positive definite."""

    gamma: float = 1.0
    coef0: float = 1.0

    def _values(self, X: Matrix, Z: Matrix) -> Array:
        return np.tanh(self.gamma * inner_products(X, Z) + self.coef0)

    def _gradient(self, X: Array, Z: Array, V: Array, factor: Array | float) -> Array:
        return self.gamma * _by_inner(factor * (1 - self._values(X, Z) ** 2), Z, V)

    @property
    def positive_definite(self) -> bool:
        return False


class Tanimoto(_Formula):
    """``x . z / (|x|^2 + |z|^2 - x . z)``, and 1 between two rows of zeros."""

    def _values(self, X: Matrix, Z: Matrix) -> Array:
        inner = inner_products(X, Z)
        union = squared_norms(X)[:, None] + squared_norms(Z) - inner
        return np.divide(inner, union, out=np.ones(inner.shape), where=union > 0)

    def _gradient(self, X: Array, Z: Array, V: Array, factor: Array | float) -> Array:
        values = self._values(X, Z)
        squares = squared_norms(X)[:, None] + squared_norms(Z)
        shares = factor * (1 + values) / np.where(squares > 0, squares, np.inf)  # over the union
        return _by_inner(shares * (1 + values), Z, V) - _by_norm(shares * values, X, V)


class AdditiveChi2(_Formula):
    """``-sum((x - z)^2 / (x + z))`` for features of zero or more. Not positive definite."""

    _FEATURE_SECONDS = costs.CHI2_FEATURE

    def _values(self, X: Matrix, Z: Matrix) -> Array:
        from sklearn.metrics.pairwise import additive_chi2_kernel

        X, Z = np.array(dense(X)), np.array(dense(Z))
        if min(X.min(), Z.min()) < 0:
            raise InputError(
                "The chi2 kernels need features of zero or more, but X has negative values. "
                "Turn standardize off, or use another kernel."
            )
        return additive_chi2_kernel(X, Z)

    def _gradient(self, X: Array, Z: Array, V: Array, factor: Array | float) -> Array:
        sums = ((x[:, None] + z, z) for x, z in zip(X.T, Z.T, strict=True))
        return np.dstack([(factor * (4 * (z / np.where(total > 0, total, 1)) ** 2 - 1)) @ V for total, z in sums])

    @property
    def positive_definite(self) -> bool:
        return False


@dataclass(frozen=True, repr=False)
class Chi2(_Formula):
    """``exp(-gamma sum((x - z)^2 / (x + z)))`` for features of zero or more."""

    gamma: float = 1.0
    _FEATURE_SECONDS = costs.CHI2_FEATURE

    def _values(self, X: Matrix, Z: Matrix) -> Array:
        return np.exp(self.gamma * AdditiveChi2()._values(X, Z))

    def _gradient(self, X: Array, Z: Array, V: Array, factor: Array | float) -> Array:
        return self.gamma * AdditiveChi2()._gradient(X, Z, V, factor * self._values(X, Z))

"""Kernels of inner products and histograms, on BLAS and scikit-learn."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from sklearn.metrics.pairwise import additive_chi2_kernel
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import row_norms, safe_sparse_dot

from krr_dask._data.rows import dense
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError
from krr_dask.kernels._base import Kernel


def _inner(X: Matrix, Z: Matrix) -> Array:
    return safe_sparse_dot(X, Z.T, dense_output=True)


@dataclass(frozen=True)
class Linear(Kernel):
    """``x . z``."""

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        return _inner(X, Z)

    def _feature_map(self) -> Callable[[Matrix], Matrix]:
        return lambda X: X


@dataclass(frozen=True)
class FeatureMap(Kernel):
    """``function(x) . function(z)``, where ``function`` maps a block of rows to a block of features."""

    function: Callable[[Matrix], Matrix]

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        return _inner(self._features(X), self._features(Z))

    def _features(self, X: Matrix) -> Matrix:
        features = self.function(X)
        features = features.tocsr() if sparse.issparse(features) else np.asarray(features, dtype=np.float64)
        values = features.data if sparse.issparse(features) else features
        if features.ndim != 2 or features.shape[0] != X.shape[0] or not np.isfinite(values).all():
            raise InputError("A feature map must return one row of finite numbers for each row that it is given.")
        return features

    def _feature_map(self) -> Callable[[Matrix], Matrix]:
        return self._features


@dataclass(frozen=True)
class Cosine(Kernel):
    """``x . z / (|x| |z|)``, and 0 for a row of zeros."""

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        return _inner(normalize(X), normalize(Z))


@dataclass(frozen=True)
class Polynomial(Kernel):
    """``(gamma x . z + coef0) ** degree``."""

    gamma: float = 1.0
    degree: float = 3
    coef0: float = 1.0

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        base = self.gamma * _inner(X, Z) + self.coef0
        with np.errstate(invalid="ignore", over="ignore"):
            if self.degree not in (2, 3, 4):
                return base**self.degree
            square = base * base  # many times faster than pow
            return square if self.degree == 2 else square * (base if self.degree == 3 else square)

    @property
    def positive_definite(self) -> bool:
        return self.coef0 >= 0 and float(self.degree).is_integer()


@dataclass(frozen=True)
class Sigmoid(Kernel):
    """``tanh(gamma x . z + coef0)``. Not positive definite."""

    gamma: float = 1.0
    coef0: float = 1.0

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        return np.tanh(self.gamma * _inner(X, Z) + self.coef0)

    @property
    def positive_definite(self) -> bool:
        return False


@dataclass(frozen=True)
class Tanimoto(Kernel):
    """``x . z / (|x|^2 + |z|^2 - x . z)``, and 1 between two rows of zeros."""

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        inner = _inner(X, Z)
        union = row_norms(X, squared=True)[:, None] + row_norms(Z, squared=True) - inner
        return np.divide(inner, union, out=np.ones(inner.shape), where=union > 0)


@dataclass(frozen=True)
class AdditiveChi2(Kernel):
    """``-sum((x - z)^2 / (x + z))`` for features of zero or more. Not positive definite."""

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        X, Z = np.array(dense(X)), np.array(dense(Z))
        if min(X.min(), Z.min()) < 0:
            raise InputError(
                "The chi2 kernels need features of zero or more, but X has negative values. "
                "Turn standardize off, or use another kernel."
            )
        return additive_chi2_kernel(X, Z)

    @property
    def positive_definite(self) -> bool:
        return False

    def _entry_seconds(self, features: float) -> float:
        return (12 + 2 * features) * 1e-9


@dataclass(frozen=True)
class Chi2(Kernel):
    """``exp(-gamma sum((x - z)^2 / (x + z)))`` for features of zero or more."""

    gamma: float = 1.0

    def __call__(self, X: Matrix, Z: Matrix) -> Array:
        return np.exp(self.gamma * AdditiveChi2()(X, Z))

    def _entry_seconds(self, features: float) -> float:
        return AdditiveChi2()._entry_seconds(features)

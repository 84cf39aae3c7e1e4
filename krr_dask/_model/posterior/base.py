"""What every posterior answers, and the mathematics of conditioning on a set of rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
from scipy.linalg import solve_triangular

from krr_dask._linalg.factor import shifted_cholesky
from krr_dask._linalg.span import Span
from krr_dask._model.model import Model
from krr_dask._model.trend import unpenalised
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix

#: For one penalty, factors E and A with a column for each row. The covariance is the prior less E'E plus A'A.
Parts = tuple[Array, Array]


def whitened(factor: Array, columns: Array) -> Array:
    return solve_triangular(factor, columns, lower=True, check_finite=False)


def squares(columns: Array) -> Array:
    return np.einsum("ij,ij->j", columns, columns)


class Posterior(ABC):
    """Prepared once for a model, then asked for blocks of rows. Variances are in units of the signal's.

    With ``kriging`` it counts the uncertainty of the intercept and the trend.
    """

    STEP: ClassVar[int] = 256

    def __init__(self, model: Model, kriging: bool, threads: int) -> None:
        self._model, self._kernel, self._kriging, self._threads = model, model.kernel, kriging, threads
        self._alphas, self._columns = np.unique(model.alpha, return_inverse=True)

    @classmethod
    def held_bytes(cls, model: Model) -> float:
        return 8.0 * len(model.coefficients) ** 2 * (1 + len(np.unique(model.alpha)))

    @property
    @abstractmethod
    def row_seconds(self) -> float: ...

    @abstractmethod
    def _parts(self, X: Matrix, memory: float) -> Iterator[Parts]:
        """Of the rows jointly, for each distinct penalty."""

    def _terms(self, X: Matrix) -> Array:
        model = self._model
        return unpenalised(model.trend if self._kriging else None, self._kriging and model.settings.fit_intercept, X)

    def _prior(self, X: Matrix) -> Array:
        return self._kernel.diagonal(X)

    def _joint_prior(self, X: Matrix) -> Array:
        return self._kernel.tile(X, X).matrix()

    def _variance(self, X: Matrix) -> Array:
        """One column for each distinct penalty."""
        prior = self._prior(X)
        return np.column_stack([prior - squares(less) + squares(more) for less, more in self._parts(X, np.inf)])

    def deviation(self, X: Matrix) -> Array:
        parts = [self._variance(X[rows]) for rows in spans(X.shape[0], self.STEP)]
        return np.sqrt(np.maximum(np.concatenate([np.empty((0, len(self._alphas))), *parts]), 0))[:, self._columns]

    def covariance(self, X: Matrix, memory: float) -> Array:
        """Rows by rows by targets. A cg model conditions on as many rows as fit in ``memory``."""
        prior = self._joint_prior(X)
        matrices = [prior - less.T @ less + more.T @ more for less, more in self._parts(X, memory)]
        return np.stack([matrices[number] for number in self._columns], axis=-1)


class ConditionedProcess:
    """The process given some rows, with their weights and their unpenalised terms."""

    def __init__(self, posterior: Posterior, Z: Matrix, weights: Array, terms: Array, floor: float = 0.0) -> None:
        """``floor`` adds noise of this share of the matrix's trace."""
        self._posterior, self._rows, self._scale = posterior, Z, np.sqrt(weights)
        matrix, threads = self._scaled(Z), posterior._threads
        matrix *= self._scale[:, None]
        self._factors = [shifted_cholesky(matrix, own + floor * np.trace(matrix), threads) for own in posterior._alphas]
        self._spans = [Span.of(whitened(factor, self._scale[:, None] * terms)) for factor in self._factors]

    def _scaled(self, X: Matrix) -> Array:
        values = self._posterior._kernel.tile(X, self._rows).matrix()
        values *= self._scale
        return values

    def parts(self, X: Matrix) -> Iterator[Parts]:
        cross, terms = self._scaled(X).T, self._posterior._terms(X).T
        for factor, span in zip(self._factors, self._spans, strict=True):
            explained = whitened(factor, cross)
            yield explained, span.mixer.T @ terms - span.basis.T @ explained

"""What every posterior answers, and the mathematics of conditioning on a set of rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import islice
from typing import ClassVar

import numpy as np
from scipy.linalg import solve_triangular

from krr_dask._linalg.factor import shifted_cholesky
from krr_dask._linalg.span import Span
from krr_dask._model.model import Model
from krr_dask._model.posterior.averages import Averages
from krr_dask._model.posterior.prior import PriorDraws
from krr_dask._model.trend import unpenalised
from krr_dask._space.neighbors import Map
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix

#: For one penalty, factors E and A with a column for each row. The covariance is the prior less E'E plus A'A.
Parts = tuple[Array, Array]


#: The purposes of normal numbers: the observations' noise, and what is added to the variance.
NOISE, ADDED = range(2)


def whitened(factor: Array, columns: Array) -> Array:
    """Return ``L^-1 columns`` for a lower-triangular Cholesky factor L."""
    return solve_triangular(factor, columns, lower=True, check_finite=False)


def squares(columns: Array) -> Array:
    """Return the squared norm of each column."""
    return np.einsum("ij,ij->j", columns, columns)


#: Takes rows to draws of what the prediction misses there, with a column for each draw.
ErrorDraws = Callable[[Matrix], Array]


class JointPosterior(ABC):
    """A posterior that can treat any number of rows jointly, without their covariance. Its signal variance is one."""

    @abstractmethod
    def error_draws(self, target: int, prior: PriorDraws) -> ErrorDraws:
        """Turn draws from the prior into those of one target's error, by Matheron's rule.

        Each is taken for the truth, observed with noise and predicted as the model predicts its targets.
        """

    @abstractmethod
    def average_variances(self, averages: Averages, run: Map) -> Array:
        """Return the variance of each group's weighted mean, by group and target."""


class Posterior(ABC):
    """A posterior is prepared once for a model, then asked for blocks of rows. Its signal variance is one.

    With ``kriging`` it counts the uncertainty of the intercept and the trend.
    """

    #: The rows whose variances are computed at a time.
    STEP: ClassVar[int] = 256

    def __init__(self, model: Model, kriging: bool, threads: int) -> None:
        self._model = model
        self._kernel = model.kernel
        self._kriging = kriging
        self._threads = threads
        self._alphas, self._columns = np.unique(model.alpha, return_inverse=True)

    @classmethod
    def held_bytes(cls, model: Model) -> float:
        return 8.0 * len(model.coefficients) ** 2 * (1 + len(np.unique(model.alpha)))

    @classmethod
    def in_slabs(cls, model: Model) -> type["Posterior"]:
        """Return the class to use where the model's basis works in slabs for lack of memory."""
        return cls

    @property
    @abstractmethod
    def row_seconds(self) -> float: ...

    @abstractmethod
    def _parts(self, X: Matrix, memory: float) -> Iterator[Parts]:
        """Yield the factors of the rows' joint covariance, for each distinct penalty."""

    def terms(self, X: Matrix) -> Array:
        """Return the unpenalised terms whose uncertainty is counted, which without kriging are none."""
        model = self._model
        return unpenalised(model.trend if self._kriging else None, self._kriging and model.settings.fit_intercept, X)

    def _prior(self, X: Matrix) -> Array:
        return self._kernel.diagonal(X)

    def _joint_prior(self, X: Matrix) -> Array:
        return self._kernel.tile(X, X).matrix()

    def _variance(self, X: Matrix) -> Array:
        """Return each row's variance, with one column for each distinct penalty."""
        prior = self._prior(X)
        parts = self._parts(X, np.inf)
        return np.column_stack([prior - squares(explained) + squares(added) for explained, added in parts])

    def deviation(self, X: Matrix) -> Array:
        """Return the latent standard deviations, by row and target."""
        parts = [self._variance(X[rows]) for rows in spans(X.shape[0], self.STEP)]
        return np.sqrt(np.maximum(np.concatenate([np.empty((0, len(self._alphas))), *parts]), 0))[:, self._columns]

    def covariance(self, X: Matrix, memory: float) -> Array:
        """Return the covariance, rows by rows by targets. A cg model conditions on as many rows as fit ``memory``."""
        prior = self._joint_prior(X)
        matrices = [prior - explained.T @ explained + added.T @ added for explained, added in self._parts(X, memory)]
        return np.stack([matrices[number] for number in self._columns], axis=-1)


class ConditionedProcess:
    """The process conditioned on some rows, with their weights and unpenalised terms, as in universal kriging."""

    def __init__(self, posterior: Posterior, Z: Matrix, weights: Array, terms: Array, floor: float = 0.0) -> None:
        """Factorise the rows' matrix for each penalty. ``floor`` adds noise of this share of its trace."""
        self._posterior = posterior
        self._rows = Z
        self._scale = np.sqrt(weights)
        matrix = posterior._kernel.tile(Z, Z).matrix()
        threads = posterior._threads
        matrix *= self._scale
        matrix *= self._scale[:, None]
        jitter = floor * np.trace(matrix)
        self._factors = [shifted_cholesky(matrix, alpha + jitter, threads) for alpha in posterior._alphas]
        self._spans = [Span.of(whitened(factor, self._scale[:, None] * terms)) for factor in self._factors]

    def values(self, X: Matrix) -> Array:
        """Return the kernel between some rows and its own."""
        return self._posterior._kernel.tile(X, self._rows).matrix()

    def parts(self, X: Matrix) -> Iterator[Parts]:
        return self.parts_from(self.values(X), self._posterior.terms(X))

    def observed(self, penalty: int, prior: PriorDraws) -> Array:
        """Return the prior's draws at its rows, with noise, and whitened as the explained part is."""
        noise = np.sqrt(self._posterior._alphas[penalty]) * prior.normals(len(self._scale), NOISE)
        return whitened(self._factors[penalty], self._scale[:, None] * prior(self._rows) + noise)

    def parts_from(self, values: Array, terms: Array) -> Iterator[Parts]:
        """Yield the parts of rows with these kernel values, which are overwritten, and these unpenalised terms."""
        values *= self._scale
        for factor, span in zip(self._factors, self._spans, strict=True):
            explained = whitened(factor, values.T)
            yield explained, span.mixer.T @ terms.T - span.basis.T @ explained


def drawn_changes(
    parts: Callable[[Matrix], Iterator[Parts]], X: Matrix, penalty: int, prior: PriorDraws, observed: Array
) -> Array:
    """Return ``A'z - E' observed`` for normal z, which is what the data change in each of the prior's draws."""
    out = np.empty((X.shape[0], prior.count))
    normals = None
    for rows in spans(X.shape[0], Posterior.STEP):
        explained, added = next(islice(parts(X[rows]), penalty, None))
        normals = prior.normals(len(added), ADDED) if normals is None else normals
        out[rows] = added.T @ normals - explained.T @ observed
    return out

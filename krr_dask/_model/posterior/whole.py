"""Posteriors that use all that a model knows: the dense solver's rows, or the Gram matrix of some features."""

import warnings
from abc import abstractmethod
from collections.abc import Iterator
from functools import partial

import numpy as np

from krr_dask import _costs as costs
from krr_dask._linalg.factor import shifted_cholesky, times_lower_transposed
from krr_dask._model.basis import KernelBasis
from krr_dask._model.model import Model
from krr_dask._model.parts import FeatureGram, RowWeights, TrendUncertainty
from krr_dask._model.posterior.averages import Averages
from krr_dask._model.posterior.base import (
    ConditionedProcess,
    ErrorDraws,
    JointPosterior,
    Parts,
    Posterior,
    drawn_changes,
    squares,
    whitened,
)
from krr_dask._model.posterior.prior import PriorDraws
from krr_dask._space.neighbors import Map
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix
from krr_dask.errors import ApproximationWarning


class WholePosterior(Posterior, JointPosterior):
    """A posterior whose factors are affine in a row's values of the basis functions and of the unpenalised terms."""

    #: Whether the variance starts from the kernel's, and not from zero.
    has_prior = True

    @abstractmethod
    def parts_from(self, values: Array, terms: Array) -> Iterator[Parts]:
        """Yield the factors for rows with these values, which may be overwritten, and these terms."""

    @abstractmethod
    def _values(self, X: Matrix) -> Array:
        """Return the basis functions at some rows."""

    @abstractmethod
    def _observed(self, penalty: int, prior: PriorDraws) -> Array:
        """Return what the model would see of the prior's draws, whitened as the explained part is."""

    def _parts(self, X: Matrix, memory: float = np.inf) -> Iterator[Parts]:
        return self.parts_from(self._values(X), self.terms(X))

    def _errors(self, penalty: int, prior: PriorDraws, observed: Array, X: Matrix) -> Array:
        changes = drawn_changes(self._parts, X, penalty, prior, observed)
        return changes + prior(X) if self.has_prior else changes

    def error_draws(self, target: int, prior: PriorDraws) -> ErrorDraws:
        penalty = self._columns[target]
        return partial(self._errors, penalty, prior, self._observed(penalty, prior))

    def average_variances(self, averages: Averages, run: Map) -> Array:
        variances = []
        for groups in spans(len(averages), self.STEP):
            part = averages.part(groups)
            prior = part.prior_variances(self._kernel, run) if self.has_prior else 0.0
            parts = self.parts_from(part.of(self._values, run), part.of(self.terms, run))
            variances.append([np.maximum(prior - squares(explained), 0) + squares(added) for explained, added in parts])
        return np.hstack(variances).T[:, self._columns]

    @property
    def row_seconds(self) -> float:
        size = len(self._model.coefficients)
        return size * (self._model.basis.entry_seconds + 2 * size / costs.FLOPS)


class DensePosterior(WholePosterior):
    """The exact posterior, from a Cholesky factorisation over all the training rows."""

    def __init__(self, model: Model, kriging: bool, threads: int) -> None:
        super().__init__(model, kriging, threads)
        assert isinstance(model.basis, KernelBasis)
        rows = model.basis.centers.features_in_memory()
        self._given = ConditionedProcess(self, rows, model.required(RowWeights).values, self.terms(rows))

    def _values(self, X: Matrix) -> Array:
        return self._given.values(X)

    def _observed(self, penalty: int, prior: PriorDraws) -> Array:
        return self._given.observed(penalty, prior)

    def parts_from(self, values: Array, terms: Array) -> Iterator[Parts]:
        return self._given.parts_from(values, terms)


class FeaturePosterior(WholePosterior):
    """Bayesian linear regression on the features, whose variance is ``alpha phi' (Phi' W Phi + alpha)^-1 phi``.

    For Nyström, the prior variance that the centres miss is added, as in the projected process approximation.
    An intercept centres the features, and adds ``alpha / sum(w)``. A trend adds its ``TrendUncertainty``.
    """

    def __init__(self, model: Model, kriging: bool, threads: int) -> None:
        super().__init__(model, kriging, threads)
        self._features = model.required(FeatureGram)
        self._trend = model.part(TrendUncertainty) if kriging else None
        gram = self._features.gram
        # Without an intercept there is nothing to centre, and an infinite weight adds no variance.
        self._mean = np.zeros(1)
        self._weight = np.inf
        if kriging and self._features.sums is not None:
            self._weight = self._features.sums[0]
            sums = self._features.sums[1:]
            self._mean = sums / self._weight
            gram = gram - np.outer(sums, self._mean)
        elif kriging and model.settings.fit_intercept:
            message = (
                "This model is from a release that kept too little to count the intercept's uncertainty. Fit it again."
            )
            warnings.warn(message, ApproximationWarning, stacklevel=2)
        self._factors = [shifted_cholesky(gram, alpha, threads) for alpha in self._alphas]
        self.has_prior = self._features.whitener is not None

    def _prior(self, X: Matrix) -> Array:
        return super()._prior(X) if self.has_prior else np.zeros(X.shape[0])

    def _joint_prior(self, X: Matrix) -> Array:
        return super()._joint_prior(X) if self.has_prior else np.zeros((X.shape[0],) * 2)

    def _values(self, X: Matrix) -> Array:
        return self._model.basis.tile(X).matrix()

    def _observed(self, penalty: int, prior: PriorDraws) -> Array:
        basis, whitener = self._model.basis, self._features.whitener
        if whitener is None:
            return np.empty((0, prior.count))
        assert isinstance(basis, KernelBasis)
        return np.tril(whitener) @ prior(basis.centers.features_in_memory()[self._features.kept])

    def parts_from(self, values: Array, terms: Array) -> Iterator[Parts]:
        features = values
        of_trend = np.empty((len(values), len(self._alphas), 0))
        if self._trend is not None:
            of_trend = np.tensordot(terms, self._trend.by_terms, 1)
            of_trend -= np.tensordot(features, self._trend.by_basis, 1)
        if self._features.whitener is not None:
            features = times_lower_transposed(features[:, self._features.kept], self._features.whitener)
        else:
            features *= self._features.amplitude
        constant = np.full((1, len(values)), self._weight**-0.5)
        for number, (alpha, factor) in enumerate(zip(self._alphas, self._factors, strict=True)):
            of_features = whitened(factor, (features - self._mean).T)
            added = np.sqrt(alpha) * np.vstack([of_features, constant, of_trend[:, number].T])
            yield features.T if self.has_prior else constant[:0], added

    def _variance(self, X: Matrix) -> Array:
        prior = self._prior(X)
        parts = self._parts(X, np.inf)
        variances = [np.maximum(prior - squares(explained), 0) + squares(added) for explained, added in parts]
        return np.column_stack(variances)

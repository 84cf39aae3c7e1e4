"""Posteriors that use all that a model knows: the dense solver's rows, or the Gram matrix of some features."""

import warnings
from collections.abc import Iterator

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import stack
from krr_dask._linalg.factor import shifted_cholesky, times_lower_transposed
from krr_dask._model.basis import KernelBasis
from krr_dask._model.model import Model
from krr_dask._model.posterior.base import ConditionedProcess, Parts, Posterior, squares, whitened
from krr_dask._types import Array, Matrix
from krr_dask.errors import ApproximationWarning


class _Whole(Posterior):
    @property
    def row_seconds(self) -> float:
        size = len(self._model.coefficients)
        return size * (self._model.basis.entry_seconds + 2 * size / costs.FLOPS)


class DensePosterior(_Whole):
    def __init__(self, model: Model, kriging: bool, threads: int) -> None:
        super().__init__(model, kriging, threads)
        assert isinstance(model.basis, KernelBasis)
        centers = model.basis.centers
        rows = stack([centers.block(number).X for number in range(len(centers.parts))])
        self._given = ConditionedProcess(self, rows, model.arrays["weights"], self._terms(rows))

    def _parts(self, X: Matrix, memory: float) -> Iterator[Parts]:
        return self._given.parts(X)


class FeaturePosterior(_Whole):
    """``alpha phi' (Phi' W Phi + alpha)^-1 phi``, plus for Nyström the prior variance that its centres miss.

    An intercept centres the features, and adds ``alpha / sum(w)``.
    """

    def __init__(self, model: Model, kriging: bool, threads: int) -> None:
        super().__init__(model, kriging, threads)
        gram, self._mean, self._weight = model.arrays["gram"], np.zeros(1), np.inf
        if kriging and "feature_sums" in model.arrays:
            self._weight, sums = model.arrays["feature_sums"][0], model.arrays["feature_sums"][1:]
            self._mean = sums / self._weight
            gram = gram - np.outer(sums, self._mean)
        elif kriging and model.settings.fit_intercept:
            message = (
                "This model is from a release that kept too little to count the intercept's uncertainty. Fit it again."
            )
            warnings.warn(message, ApproximationWarning, stacklevel=2)
        self._factors = [shifted_cholesky(gram, alpha, threads) for alpha in self._alphas]
        self._has_centers = "whitener" in model.arrays

    def _prior(self, X: Matrix) -> Array:
        return super()._prior(X) if self._has_centers else np.zeros(X.shape[0])

    def _joint_prior(self, X: Matrix) -> Array:
        return super()._joint_prior(X) if self._has_centers else np.zeros((X.shape[0],) * 2)

    def _parts(self, X: Matrix, memory: float) -> Iterator[Parts]:
        arrays, features = self._model.arrays, self._model.basis.tile(X).matrix()
        if self._has_centers:
            features = times_lower_transposed(features[:, arrays["kept"]], arrays["whitener"])
        else:
            features *= arrays["amplitude"]
        constant = np.full((1, X.shape[0]), self._weight**-0.5)
        for alpha, factor in zip(self._alphas, self._factors, strict=True):
            added = np.sqrt(alpha) * np.vstack([whitened(factor, (features - self._mean).T), constant])
            yield features.T if self._has_centers else constant[:0], added

    def _variance(self, X: Matrix) -> Array:
        prior = self._prior(X)
        parts = self._parts(X, np.inf)
        return np.column_stack([np.maximum(prior - squares(less), 0) + squares(more) for less, more in parts])

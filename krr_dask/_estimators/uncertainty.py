"""Error bars of a ridge model, in the target's units."""

import warnings
from functools import partial
from numbers import Real
from statistics import NormalDist
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from krr_dask._data.checks import require_finite
from krr_dask._data.sizes import size_text
from krr_dask._estimators.availability import available_with, require_intervals, require_posterior
from krr_dask._estimators.base import KernelEstimator
from krr_dask._estimators.signatures import RowValues
from krr_dask._model.conformal import ConformalScale
from krr_dask._model.model import Model
from krr_dask._runtime.opening import open_context
from krr_dask._types import Array
from krr_dask.errors import BudgetError, InputError, SettingWarning


def _deviations(model: Model, noise: bool, values: Array) -> Array:
    f, latent = np.split(values, 2, axis=1)
    return model.in_target_units(f, latent, noise)


def _bounds(model: Model, level: float, values: Array) -> Array:
    f, latent = np.split(values, 2, axis=1)
    quantile = NormalDist().inv_cdf((1 + level) / 2)
    return np.hstack(model.bounds(f, quantile * model.in_fitted_units(latent, noise=True)))


def _calibrated(model: Model, margin: Array, values: Array) -> Array:
    f, spread = np.split(values, 2, axis=1)
    return np.hstack(model.bounds(f, margin * spread))


def _warn_of_unknown_signal(model: Model) -> None:
    if not model.kind.is_dual and model.settings.is_ridge and not model.alpha.all():
        warnings.warn(
            f"Without a penalty the {model.facts.solver} solver cannot tell the signal's variance, so the error bars "
            "are NaN. Fit with a small alpha above zero.",
            SettingWarning,
            stacklevel=3,
        )


class Uncertain(KernelEstimator):
    """An estimator whose predictions have error bars."""

    def _halves(self, values: Any) -> tuple[Any, Any]:
        """Split two results that lie side by side, and shape each as the predictions are."""
        targets = values.shape[1] // 2
        return self._shaped(values[:, :targets]), self._shaped(values[:, targets:])

    @available_with(require_posterior)
    def predict_std(self, X: Any, noise: bool = False) -> RowValues:
        """Return the Gaussian process's standard deviation in the target's units, shaped as the predictions are.

        It counts the uncertainty of the intercept and the trend. With ``noise`` it is that of a new observation of
        weight one. The result is lazy for Dask or Zarr input. The method is absent for losses other than the squared
        one, precomputed and indefinite kernels, ``weights_per_target`` and the tiled route.
        """
        check_is_fitted(self)
        _warn_of_unknown_signal(self._model)
        deviations = partial(_deviations, self._model, bool(noise))
        return self._shaped(self._values(X, deviations, with_std=True, kriging=True))

    @available_with(require_intervals)
    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[RowValues, RowValues]:
        """Return lower and upper bounds that hold a new observation with the probability ``level``.

        With the learned kernel they are calibrated on held-out rows. Otherwise they hold if the errors are Gaussian,
        and the method is absent where ``predict_std`` is.
        """
        self._fitted_model()
        if not (isinstance(level, Real) and 0 < level < 1):
            raise InputError(f"level must lie between 0 and 1, such as 0.95 for 95%; got {level!r}.")
        spread = self._model.part(ConformalScale)
        if spread is not None:
            bounds = partial(_calibrated, self._model, spread.margin(level))
            return self._halves(self._values(X, bounds, spread=spread))
        _warn_of_unknown_signal(self._model)
        bounds = partial(_bounds, self._model, float(level))
        return self._halves(self._values(X, bounds, with_std=True, kriging=True))

    @available_with(require_posterior)
    def predict_cov(self, X: Any) -> np.ndarray:
        """Return the latent covariance in the target's units squared, of shape (rows, rows) or (rows, rows, targets).

        It is held in memory, also for lazy input. The method is absent where ``predict_std`` is.
        """
        features = self._rows_to_predict(X)
        count = features.row_count()
        model = self._model
        _warn_of_unknown_signal(model)
        with open_context(self.memory_limit) as context:
            posterior = self._predictor(context, with_std=True, kriging=True).posterior
            budget = context.budget
            needed = 8 * count * (count * (3 + 2 * len(model.alpha)) + 3 * min(len(model.coefficients), 8192))
            if needed > budget.driver:
                raise BudgetError(
                    f"The covariance of {count:,} rows needs {size_text(needed + budget.reserved)} of memory, but the "
                    f"limit is {size_text(budget.limit)}. Ask for fewer rows, or use predict_std."
                )
            X = features.computed()
            require_finite("X", X, 0)
            assert posterior is not None
            matrices = posterior.covariance(X, budget.driver - needed)
        matrices *= np.maximum(model.signal_variance, 0)
        if model.settings.transform:
            slopes = np.exp(model.decision(X))
            matrices *= slopes[:, None] * slopes
        return matrices[:, :, 0] if self._interface["flat"] else matrices

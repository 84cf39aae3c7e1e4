"""Error bars of a ridge model, in the target's units."""

import warnings
from functools import partial
from numbers import Integral, Real
from statistics import NormalDist
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from krr_dask._data.checks import require_finite, require_variances
from krr_dask._estimators import inputs
from krr_dask._estimators.applying import Prediction, Response, beside
from krr_dask._estimators.availability import available_with, require_deviations, require_intervals, require_posterior
from krr_dask._estimators.base import KernelEstimator
from krr_dask._estimators.features import Features
from krr_dask._estimators.precomputed import precomputed_values
from krr_dask._estimators.signatures import RowValues, Seed
from krr_dask._model.conformal import ConformalScale
from krr_dask._model.model import Model
from krr_dask._model.predict import Predictor
from krr_dask._runtime.opening import open_context
from krr_dask._settings import Settings
from krr_dask._training.joint import Draws, averages_of, has_draws
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError, SettingWarning


def _fitted_deviations(model: Model, noise: bool, values: Array) -> tuple[Array, Array]:
    """Return f and the deviations on its scale. The values are f, the latent deviations, and any known variances."""
    targets = len(model.intercept)
    f, latent, known = np.split(values, [targets, 2 * targets], axis=1)
    deviations = model.in_fitted_units(latent, noise)
    if known.shape[1] == 0:
        return f, deviations
    require_variances(known[:, 0])
    return f, model.with_known_noise(f, deviations, known[:, 0])


def _deviations(model: Model, noise: bool, values: Array) -> Array:
    f, deviations = _fitted_deviations(model, noise, values)
    return model.response_slopes(f) * deviations


def _bounds(model: Model, level: float, values: Array) -> Array:
    f, deviations = _fitted_deviations(model, True, values)
    return np.hstack(model.bounds(f, NormalDist().inv_cdf((1 + level) / 2) * deviations))


def _calibrated(model: Model, margin: Array, values: Array) -> Array:
    f, spread = np.split(values, 2, axis=1)
    return np.hstack(model.bounds(f, margin * spread))


def _by_target(targets: int, draws: Array) -> Array:
    return draws.reshape(len(draws), targets, -1)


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

    def _from_deviations(self, X: Any, response: Response, noise_variance: Any, diagonal: Any) -> Any:
        """Return ``response`` of f, the latent deviations and any known variances, side by side."""
        model = self._fitted_model()
        _warn_of_unknown_signal(model)
        is_precomputed = model.settings.family.precomputed
        if diagonal is not None and not is_precomputed:
            raise InputError("diagonal is k(x, x) for a precomputed kernel. This model computes it, so leave it out.")
        if is_precomputed:
            values = precomputed_values(self, self._rows_to_predict(X), diagonal)
        elif noise_variance is None:
            return self._values(X, response, with_std=True, kriging=True)
        else:
            values = self._values(X, with_std=True, kriging=True)
        return (
            response(values) if noise_variance is None else beside(response, values, noise_variance, "noise_variance")
        )

    @available_with(require_deviations)
    def predict_std(
        self, X: Any, noise: bool = False, *, noise_variance: Any = None, diagonal: Any = None
    ) -> RowValues:
        """Return the Gaussian process's standard deviation in the target's units, shaped as the predictions are.

        It counts the uncertainty of the intercept and the trend. With ``noise`` it is that of a new observation of
        weight one. ``noise_variance``, a number or one for each row, implies ``noise`` and is added to it. A
        precomputed kernel needs ``diagonal``, k(x, x) of the new rows; with any other, the result is lazy for Dask or
        Zarr input. The method is absent for losses other than the squared one, indefinite kernels,
        ``weights_per_target`` and the tiled route.
        """
        deviations = partial(_deviations, self._fitted_model(), bool(noise) or noise_variance is not None)
        return self._shaped(self._from_deviations(X, deviations, noise_variance, diagonal))

    @available_with(require_intervals)
    def predict_interval(
        self, X: Any, level: float = 0.9, *, noise_variance: Any = None, diagonal: Any = None
    ) -> tuple[RowValues, RowValues]:
        """Return lower and upper bounds that hold a new observation with the probability ``level``.

        With the learned kernel they are calibrated on held-out rows. Otherwise they hold if the errors are Gaussian,
        and the method is absent where ``predict_std`` is, whose ``noise_variance`` and ``diagonal`` it takes.
        """
        model = self._fitted_model()
        if not (isinstance(level, Real) and 0 < level < 1):
            raise InputError(f"level must lie between 0 and 1, such as 0.95 for 95%; got {level!r}.")
        spread = model.part(ConformalScale)
        if spread is None:
            return self._halves(
                self._from_deviations(X, partial(_bounds, model, float(level)), noise_variance, diagonal)
            )
        if noise_variance is not None or diagonal is not None:
            raise InputError("The learned kernel's intervals are calibrated, and take no noise_variance or diagonal.")
        return self._halves(self._values(X, partial(_calibrated, model, spread.margin(level)), spread=spread))

    def _drawn_from_covariance(self, X: Any, count: int, seed: int) -> Array:
        """Return draws by row, target and sample, for a kernel that has no random features."""
        model = self._model
        X, matrices = self._covariances(X)
        f = model.decision(X)
        random = np.random.default_rng(seed)
        draws = []
        for mean, matrix in zip(f.T, np.moveaxis(matrices, 2, 0), strict=True):
            values, vectors = np.linalg.eigh(matrix)
            draws.append(
                mean[:, None] + (vectors * np.sqrt(np.maximum(values, 0))) @ random.standard_normal((len(f), count))
            )
        return model.untransformed(np.stack(draws, axis=1))

    @available_with(require_posterior)
    def sample_y(self, X: Any, n_samples: int = 1, random_state: Seed | None = 0) -> RowValues:
        """Return joint draws of the latent function, of shape (rows, samples) or (rows, targets, samples).

        They have the mean of ``predict`` and the covariance of ``predict_cov``, which is never formed. Each draw is one
        function, so the same ``n_samples`` and ``random_state`` continue it on other rows. The result is lazy for Dask
        or Zarr input. A cg model first solves one more right-hand side for each draw.

        Polynomial, chi2 and similar kernels, and your own, have no such functions. They draw from ``predict_cov``.
        """
        model = self._fitted_model()
        if not (isinstance(n_samples, Integral) and n_samples >= 1):
            raise InputError(f"n_samples must be a whole number of one or more; got {n_samples!r}.")
        seed = Settings.checked({"random_state": random_state}).random_state
        seed = int(seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31))
        _warn_of_unknown_signal(model)
        if not has_draws(model):
            draws = self._drawn_from_covariance(X, n_samples, seed)
            return draws[:, 0] if self._interface["flat"] else draws
        features = self._rows_to_predict(X)
        held = 0 if features.is_lazy else 8.0 * features.row_count() * len(model.alpha) * n_samples
        response = np.asarray if self._interface["flat"] else partial(_by_target, len(model.alpha))
        return self._applied(
            features, lambda context: Draws.prepared(context, model, int(n_samples), seed, held), response
        )

    @available_with(require_posterior)
    def predict_average(self, X: Any, groups: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean of the latent function over each group of rows, and its deviation: block kriging.

        ``groups`` has a label for each row, and both results are in the order of the sorted labels. The rows are held
        in memory, but not their covariance. A cg model solves one more right-hand side for each group.
        """
        model = self._fitted_model()
        _warn_of_unknown_signal(model)
        features = self._rows_to_predict(X)
        count = features.row_count()
        codes = inputs.group_codes(groups, count, sort=True)
        with open_context(self.memory_limit) as context:
            needed = 8.0 * count * (2 * model.features + 3 * len(model.alpha) + 8)
            context.budget.require(needed, f"Averaging {count:,} rows", "Ask for fewer groups at a time")
            X = features.computed()
            f = Features.of(X).predicted(context, Prediction(Predictor.of(model, False, context.budget), np.asarray))
            means, deviations = averages_of(context, model, X, f, codes)
        return self._shaped(means), self._shaped(deviations)

    def _covariances(self, X: Any) -> tuple[Matrix, Array]:
        """Return the rows in memory, and their covariance for each target on the scale that was fitted."""
        features = self._rows_to_predict(X)
        count = features.row_count()
        model = self._model
        with open_context(self.memory_limit) as context:
            posterior = self._predictor(context, with_std=True, kriging=True).posterior
            needed = 8 * count * (count * (3 + 2 * len(model.alpha)) + 3 * min(len(model.coefficients), 8192))
            context.budget.require(
                needed, f"The covariance of {count:,} rows", "Ask for fewer rows, or use predict_std"
            )
            X = features.computed()
            require_finite("X", X, 0)
            assert posterior is not None
            matrices = posterior.covariance(X, context.budget.driver - needed)
        matrices *= np.maximum(model.signal_variance, 0)
        return X, matrices

    @available_with(require_posterior)
    def predict_cov(self, X: Any) -> np.ndarray:
        """Return the latent covariance in the target's units squared, of shape (rows, rows) or (rows, rows, targets).

        It is held in memory, also for lazy input. The method is absent where ``predict_std`` is, and for a
        precomputed kernel.
        """
        model = self._fitted_model()
        _warn_of_unknown_signal(model)
        X, matrices = self._covariances(X)
        if model.settings.transform:
            slopes = np.exp(model.decision(X))
            matrices *= slopes[:, None] * slopes
        return matrices[:, :, 0] if self._interface["flat"] else matrices

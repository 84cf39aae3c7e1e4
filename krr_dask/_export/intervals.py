"""The half widths of a model's calibrated intervals, at one traced row."""

import warnings
from abc import ABC, abstractmethod
from numbers import Real

import numpy as np

from krr_dask._export.bases import basis_values
from krr_dask._export.kernels import TracedCenters, TracedKernel, Value
from krr_dask._model.conformal import DEFAULT_LEVEL, ConformalScale, ErrorKernel
from krr_dask._model.model import Model
from krr_dask._model.posterior.whole import DensePosterior, FeaturePosterior
from krr_dask._storage.manifest import Interface
from krr_dask._types import Array
from krr_dask.errors import ApproximationWarning, InputError


class HalfWidths(ABC):
    """Half widths on the scale that was fitted, for each target."""

    def __init__(self, model: Model, level: float, margin: Array) -> None:
        self._model = model
        self.level = level
        self._margin = margin

    @abstractmethod
    def traced(self, x: Value, f: Value) -> Value:
        """Return them for one row with these values of f."""

    @abstractmethod
    def computed(self, X: Array, f: Array) -> Array:
        """Return them as the package does."""


class _Fixed(HalfWidths):
    def traced(self, x: Value, f: Value) -> Value:
        return self._margin[None]

    def computed(self, X: Array, f: Array) -> Array:
        return self._margin


class _Learned(HalfWidths):
    def traced(self, x: Value, f: Value) -> Value:
        spread = self._model.required(ConformalScale)
        return self._margin * spread.at(
            ErrorKernel(self._model.kernel, spread.centers, spread.values, TracedCenters), x, f
        )

    def computed(self, X: Array, f: Array) -> Array:
        spread = self._model.required(ConformalScale)
        return self._margin * spread(ErrorKernel(self._model.kernel, spread.centers, spread.values), X, f)


class _Scaled(HalfWidths):
    """A multiple of the exact deviation of a new observation."""

    def __init__(self, model: Model, level: float, margin: Array) -> None:
        super().__init__(model, level, margin)
        self._posterior = (DensePosterior if model.kind.is_dual else FeaturePosterior)(model, True, 1)

    def traced(self, x: Value, f: Value) -> Value:
        model, posterior = self._model, self._posterior
        constant = [np.ones((1, 1))] if model.settings.fit_intercept else []
        given = np.hstack([basis_values(model.basis, x), *constant, *([model.trend.terms(x)] if model.trend else [])])
        origin = np.zeros((1, model.features))
        count = len(model.coefficients)
        # The factors are affine in what is given, so zero and the unit vectors show them whole.
        probes = np.eye(count + posterior.terms(origin).shape[1] + 1)[:, 1:]
        prior = TracedKernel(model.kernel, origin).diagonal(x) if posterior.has_prior else 0.0

        def squared_norm(factor: Array) -> Value:
            if len(factor) == 0:
                return 0.0
            return ((given @ (factor[:, 1:] - factor[:, :1]).T + factor[:, 0]) ** 2).sum(axis=1)

        variances = [
            prior - squared_norm(explained) + squared_norm(added)
            for explained, added in posterior.parts_from(probes[:, :count], probes[:, count:])
        ]
        by_target = np.column_stack(variances)[:, np.unique(model.alpha, return_inverse=True)[1]]
        return self._margin * model.in_fitted_units(np.sqrt(np.maximum(by_target, 0.0)), noise=True)

    def computed(self, X: Array, f: Array) -> Array:
        return self._margin * self._model.in_fitted_units(self._posterior.deviation(X), noise=True)


def half_widths(model: Model, interface: Interface, level: float | None) -> HalfWidths | None:
    """Return the model's calibrated intervals at this level or else at its own, or None if it has none."""
    if level is not None and not (isinstance(level, Real) and 0 < level < 1):
        raise InputError(f"level must lie between 0 and 1, such as 0.95 for 95%; got {level!r}.")
    interval, scaled, spread = interface.interval, interface.scaled_interval, model.part(ConformalScale)
    if spread is not None:
        wanted = level or (interval.level if interval else DEFAULT_LEVEL)
        return _Learned(model, wanted, spread.margin(wanted)) if level or spread.serves(wanted) else None
    if level is not None and (interval is None or interval.level != level):
        raise InputError(
            f"This model has no intervals that were calibrated for the level {level}. Leave the level out, or fit it "
            f"as a job with test rows and interval: {level}."
        )
    if interval is None:
        return None
    if scaled is not None and scaled.deviations == "exact":
        return _Scaled(model, interval.level, np.array(scaled.margin, float))
    if scaled is not None:
        warnings.warn(
            "ONNX cannot search for a row's neighbours, so the exported intervals have one width. They are calibrated, "
            "but too narrow far from the training rows.",
            ApproximationWarning,
            stacklevel=2,
        )
    return _Fixed(model, interval.level, np.array(interval.margin, float))

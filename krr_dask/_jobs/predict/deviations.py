"""The deviations by which a job's intervals are scaled, so that they widen where the model knows less.

Every prediction with such intervals pays for a deviation, so only cheap ones are used. Which those are depends on the
model alone. Its manifest names the method, since a margin holds only for the deviations that it was calibrated with.
"""

from dataclasses import dataclass

import numpy as np

from krr_dask._model.basis import KernelBasis
from krr_dask._model.model import Model, ModelKind
from krr_dask._model.posterior import posterior_kind
from krr_dask._model.posterior.base import Posterior
from krr_dask._model.posterior.local import TreeCoresetPosterior
from krr_dask._model.posterior.whole import DensePosterior, FeaturePosterior
from krr_dask._model.predict import Predictor
from krr_dask._runtime.budget import Budget
from krr_dask._storage.manifest import DeviationMethod
from krr_dask._tables.cells import note
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError

#: Exact deviations may hold this much memory, which is that of 2,000 rows or components.
_EXACT_BYTES = 64e6
#: And they may take this many operations for as many rows as the model was trained on.
_EXACT_OPERATIONS = 4e11
#: Deviations from neighbours are worked out once for each distinct penalty.
_MOST_PENALTIES = 4


def _kind(model: Model, method: DeviationMethod) -> type[Posterior]:
    if method == "neighbors":
        return TreeCoresetPosterior
    return DensePosterior if model.kind.is_dual else FeaturePosterior


def _held_bytes(model: Model, method: DeviationMethod) -> float:
    held = _kind(model, method).held_bytes(model)
    if method == "exact" and model.kind.is_dual and isinstance(model.basis, KernelBasis):
        held += model.basis.centers.count * model.basis.centers.row_bytes
    return held


def affordable_method(model: Model) -> DeviationMethod | None:
    """Choose how to get the model's deviations, or return None if it has none that are cheap."""
    if model.kind is ModelKind.STAGES:  # each deviation would factorise several cells
        return None
    try:
        posterior_kind(model, kriging=True, memory=0)
    except InputError:
        return None
    signal = model.signal_variance
    if not np.all((model.alpha > 0) & (signal > 0) & np.isfinite(signal)):  # a scale of zero fits no error
        return None
    operations = 2.0 * len(model.coefficients) ** 2 * model.facts.n_train
    is_small = (
        _kind(model, "exact").held_bytes(model) <= _EXACT_BYTES and _held_bytes(model, "exact") <= 2 * _EXACT_BYTES
    )
    if is_small and operations <= _EXACT_OPERATIONS:
        return "exact"
    if model.kind.is_dual and TreeCoresetPosterior.serves(model) and len(np.unique(model.alpha)) <= _MOST_PENALTIES:
        return "neighbors"
    return None


def interval_posterior(
    model: Model, method: DeviationMethod, budget: Budget, in_use: Posterior | None = None
) -> Posterior | None:
    """Prepare the deviations. If they do not fit beside a posterior ``in_use``, warn and return None."""
    needed = _held_bytes(model, method) + model.basis.working_bytes(len(model.intercept))
    if in_use is not None:
        needed += in_use.held_bytes(model)
    if needed > (min(budget.driver, budget.worker) if budget.workers else budget.driver):
        note(
            "The memory limit leaves no room for the model's deviations, so the intervals have one width, and are too "
            "narrow far from the training rows. Raise it."
        )
        return None
    return _kind(model, method)(model, True, budget.threads)


@dataclass(frozen=True, kw_only=True)
class ScaledPredictor(Predictor):
    """A predictor whose spread is the deviation of a new observation, on the scale that was fitted."""

    scaling: Posterior

    @property
    def row_seconds(self) -> float:
        if self.scaling is self.posterior:
            return super().row_seconds
        return super().row_seconds + self.scaling.row_seconds

    @property
    def width(self) -> int:
        return super().width + len(self.model.intercept)

    def scale(self, X: Matrix) -> Array:
        return self.model.in_fitted_units(self.scaling.deviation(X), noise=True)

    def __call__(self, X: Matrix) -> Array:
        values = super().__call__(X)
        if self.scaling is not self.posterior:
            return np.hstack([values, self.scale(X)])
        latent = values[:, len(self.model.intercept) :]
        return np.hstack([values, self.model.in_fitted_units(latent, noise=True)])

    def split(self, values: Array) -> tuple[Array, Array, Array]:
        outputs = len(self.model.intercept)
        return values[:, :outputs], values[:, outputs:-outputs], values[:, -outputs:]


def with_scaled_intervals(predictor: Predictor, method: DeviationMethod, budget: Budget, kriging: bool) -> Predictor:
    """Add the deviations to a predictor, if they fit. ``kriging`` is that of any posterior that it has."""
    model = predictor.model
    posterior = predictor.posterior
    if kriging and isinstance(posterior, _kind(model, method)):
        return ScaledPredictor(model, posterior, scaling=posterior)
    scaling = interval_posterior(model, method, budget, posterior)
    return predictor if scaling is None else ScaledPredictor(model, posterior, scaling=scaling)

"""What a fit returns and what is stored."""

from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from scipy.special import log_expit, softmax

from krr_dask._data.scaler import Scaler
from krr_dask._formats.facts import Facts
from krr_dask._model.basis import Basis
from krr_dask._model.trend import Trend
from krr_dask._settings import Settings
from krr_dask._types import Array, Matrix
from krr_dask.kernels._bound import BoundKernel, Space


class ModelKind(Enum):
    """What the coefficients belong to."""

    #: Every training row: few enough to factorise their matrix, or not.
    DUAL = auto()
    LARGE_DUAL = auto()
    CENTERS = auto()
    FEATURES = auto()

    @property
    def is_dual(self) -> bool:
        return self in (ModelKind.DUAL, ModelKind.LARGE_DUAL)


@dataclass(frozen=True, kw_only=True)
class Model:
    """``f(x) = basis(x) @ coefficients + intercept + trend(x)``, with one column for each target or class."""

    #: As fitted: a tuned width is filled in, and a kernel's columns go by position.
    settings: Settings
    kind: ModelKind
    features: int
    scaler: Scaler | None
    basis: Basis
    coefficients: Array
    intercept: Array
    alpha: Array
    facts: Facts
    #: What some solvers add: weights, the posterior's matrices, linear coefficients.
    arrays: dict[str, Array] = field(default_factory=dict)
    classes: Array | None = None
    #: Its coefficients are among the arrays.
    trend: Trend | None = None

    @property
    def kernel(self) -> BoundKernel:
        """On rows in the user's units."""
        return self.settings.bound_kernel(Space(self.features, self.scaler))

    @property
    def has_probabilities(self) -> bool:
        return self.classes is not None and self.settings.loss_traits.probabilities

    def decision(self, X: Matrix) -> Array:
        if X.shape[0] == 0:
            return np.empty((0, len(self.intercept)))
        f = self.basis.product(X, self.coefficients) + self.intercept
        return f if self.trend is None else f + self.trend.terms(X) @ self.arrays["trend"]

    def in_target_units(self, latent: Array, noise: bool) -> Array:
        """Deviations of f, or with ``noise`` of a new observation of weight one."""
        return np.hypot(latent, np.sqrt(noise * self.alpha)) * np.sqrt(np.maximum(self.arrays["signal_variance"], 0))

    def response(self, f: Array) -> Array:
        """Predictions from values of f: targets in their own units, or each row's class."""
        return self.settings.make_loss().prediction(f) if self.classes is None else self.classes[class_codes(f)]


def class_codes(f: Array) -> Array:
    return (f[..., 0] > 0).astype(np.intp) if f.shape[-1] == 1 else f.argmax(axis=-1)


def probabilities(f: Array) -> Array:
    """Each class's logistic probability against the rest, normalised to sum to one."""
    return softmax(log_expit(np.hstack([-f, f]) if f.shape[1] == 1 else f), axis=1)

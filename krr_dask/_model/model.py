"""What a fit returns and what is stored."""

from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from scipy.special import log_expit, softmax

from krr_dask._data.rows import dense
from krr_dask._data.scaler import Scaler
from krr_dask._formats.facts import Facts
from krr_dask._model.basis import Basis, KernelBasis
from krr_dask._model.trend import Trend
from krr_dask._settings import Settings
from krr_dask._types import Array, Matrix
from krr_dask.kernels._bound import BoundKernel, Space
from krr_dask.losses import Loss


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

    def require_gradient(self) -> None:
        """So that a kernel without one is refused before a lazy result is made."""
        if isinstance(self.basis, KernelBasis):
            self.kernel.gradient(point := dense(self.basis.centers.block(0).X[:1]), point, np.ones((1, 1)))
        else:
            self.basis.gradient(np.zeros((1, self.features)), self.coefficients)

    def gradient(self, X: Array) -> Array:
        """Of the prediction, by row, output and feature."""
        found, loss = self.basis.gradient(X, self.coefficients), self.settings.make_loss()
        if self.trend is not None:
            found = found + self.trend.gradient(X, self.arrays["trend"])
        if self.settings.transform is None and type(loss).prediction is Loss.prediction:
            return found
        f, step = self.decision(X), 1e-5  # a user's loss says nothing of its prediction's slope
        return found * ((self.response(f + step) - self.response(f - step)) / (2 * step))[:, :, None]

    def in_target_units(self, f: Array, latent: Array, noise: bool) -> Array:
        """Deviations of the prediction, or with ``noise`` of a new observation; to first order under a transform."""
        return (np.exp(f) if self.settings.transform else 1.0) * self.in_fitted_units(latent, noise)

    def in_fitted_units(self, latent: Array, noise: bool) -> Array:
        """Deviations of f, or with ``noise`` of a new observation of weight one."""
        return np.hypot(latent, np.sqrt(noise * self.alpha)) * np.sqrt(np.maximum(self.arrays["signal_variance"], 0))

    def _untransformed(self, values: Array) -> Array:
        return self.settings.transform.inverse(values) if self.settings.transform else values

    def response(self, f: Array) -> Array:
        """Predictions from values of f: targets in their own units, or each row's class."""
        if self.classes is not None:
            return self.classes[class_codes(f)]
        return self._untransformed(self.settings.make_loss().prediction(f))

    def errors(self, f: Array, y: Array) -> Array:
        """The least margins whose ``bounds`` hold the targets."""
        if transform := self.settings.transform:
            y = np.where(y > transform.floor, transform.forward(np.where(y > transform.floor, y, 1)), -np.inf)
        return np.abs(y - self.settings.make_loss().prediction(f))

    def bounds(self, f: Array, margin: Array) -> tuple[Array, Array]:
        """Around the predictions, with the margin on the scale that was fitted."""
        middle, floor = self.settings.make_loss().prediction(f), self.settings.loss_traits.floor
        return self._untransformed(np.maximum(middle - margin, floor)), self._untransformed(middle + margin)

    def probabilities(self, f: Array) -> Array:
        """The softmax, or else each class's logistic probability against the rest, normalised to sum to one."""
        if self.settings.is_joint(f.shape[1]):
            return softmax(f, axis=1)
        return softmax(log_expit(np.hstack([-f, f]) if f.shape[1] == 1 else f), axis=1)


def class_codes(f: Array) -> Array:
    return (f[..., 0] > 0).astype(np.intp) if f.shape[-1] == 1 else f.argmax(axis=-1)

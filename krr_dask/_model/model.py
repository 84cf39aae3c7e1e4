"""What a fit returns and what is stored."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, TypeVar

import numpy as np
from scipy.special import log_expit, softmax

from krr_dask._data.rows import dense
from krr_dask._data.scaler import Scaler
from krr_dask._formats.facts import Facts
from krr_dask._model.basis import Basis, KernelBasis
from krr_dask._model.parts import Part
from krr_dask._model.trend import Trend
from krr_dask._settings import Settings
from krr_dask._types import Array, Matrix
from krr_dask.kernels._bound import BoundKernel, Space
from krr_dask.losses import Loss

SomePart = TypeVar("SomePart", bound=Part)


class ModelKind(Enum):
    """What the coefficients belong to."""

    #: Every training row: few enough to factorise their matrix, or not.
    DUAL = auto()
    LARGE_DUAL = auto()
    CENTERS = auto()
    FEATURES = auto()
    #: Whole models of their own, whose sum it is.
    STAGES = auto()

    @property
    def is_dual(self) -> bool:
        return self in (ModelKind.DUAL, ModelKind.LARGE_DUAL)


@dataclass(frozen=True, kw_only=True)
class Model:
    """The function ``f(x) = basis(x) @ coefficients + intercept + trend(x)``, for each target or class."""

    #: The settings as fitted: a tuned width is filled in, and a kernel's columns go by position.
    settings: Settings
    kind: ModelKind
    features: int
    scaler: Scaler | None
    basis: Basis
    coefficients: Array
    intercept: Array
    alpha: Array
    #: For each target of a ridge model, the variance that multiplies the kernel.
    signal_variance: Array
    facts: Facts
    #: What its solver and its tuning add, such as the posterior's matrices and the calibration of its intervals.
    parts: tuple[Part, ...] = ()
    classes: Array | None = None
    trend: Trend | None = None
    trend_coefficients: Array | None = None

    def part(self, kind: type[SomePart]) -> SomePart | None:
        """Return the model's part of this class, or None if it has none."""
        return next((part for part in self.parts if isinstance(part, kind)), None)

    def required(self, kind: type[SomePart]) -> SomePart:
        """Return a part that the model is known to have."""
        part = self.part(kind)
        assert part is not None, f"the model has no {kind.__name__}"
        return part

    def with_parts(self, *parts: Part) -> "Model":
        """Return the model with these parts, in place of any of their classes."""
        replaced = tuple(type(part) for part in parts)
        return replace(self, parts=(*(part for part in self.parts if not isinstance(part, replaced)), *parts))

    def with_facts(self, **facts: Any) -> "Model":
        return replace(self, facts=self.facts.model_copy(update=facts))

    @property
    def kernel(self) -> BoundKernel:
        """The bound kernel, which takes rows in the user's units."""
        return self.settings.bound_kernel(Space(self.features, self.scaler))

    @property
    def has_probabilities(self) -> bool:
        return self.classes is not None and self.settings.loss_traits.probabilities

    def decision(self, X: Matrix) -> Array:
        """Return f at the rows of X, with a column for each target or class."""
        if X.shape[0] == 0:
            return np.empty((0, len(self.intercept)))
        return self.completed(X, self.basis.product(X, self.coefficients))

    def completed(self, X: Matrix, products: Array) -> Array:
        """Return f, given the basis's products with the coefficients at the rows of X. It is traceable."""
        f = products + self.intercept
        return f if self.trend is None else f + self.trend.terms(X) @ self.trend_coefficients

    def require_gradient(self) -> None:
        """Raise if the kernel has no gradient, so that it is refused before a lazy result is made."""
        if isinstance(self.basis, KernelBasis):
            point = dense(self.basis.centers.block(0).X[:1])
            self.kernel.gradient(point, point, np.ones((1, 1)))
        else:
            self.basis.gradient(np.zeros((1, self.features)), self.coefficients)

    def gradient(self, X: Array) -> Array:
        """Return the gradient of the prediction, by row, output and feature."""
        gradient = self.basis.gradient(X, self.coefficients)
        loss = self.settings.make_loss()
        if self.trend is not None and self.trend_coefficients is not None:
            gradient = gradient + self.trend.gradient(X, self.trend_coefficients)
        if self.settings.transform is None and type(loss).prediction is Loss.prediction:
            return gradient
        f = self.decision(X)
        step = 1e-5  # a user's loss says nothing of its prediction's slope, so take central differences
        return gradient * ((self.response(f + step) - self.response(f - step)) / (2 * step))[:, :, None]

    def in_target_units(self, f: Array, latent: Array, noise: bool) -> Array:
        """Return what ``in_fitted_units`` does, in the target's units: to first order, if there is a transform."""
        return self.response_slopes(f) * self.in_fitted_units(latent, noise)

    def response_slopes(self, f: Array) -> Array | float:
        """Return how fast a ridge model's predictions change with f."""
        return np.exp(f) if self.settings.transform else 1.0

    def in_fitted_units(self, latent: Array, noise: bool) -> Array:
        """Return the deviations of f, or with ``noise`` those of a new observation of weight one."""
        noise_variance = self.alpha if noise else np.zeros_like(self.alpha)
        signal_deviation = np.sqrt(np.maximum(self.signal_variance, 0))
        return np.hypot(latent, np.sqrt(noise_variance)) * signal_deviation

    def with_known_noise(self, f: Array, deviations: Any, known: Array | None) -> Any:
        """Return deviations on the fitted scale, widened by each row's known variance in the target's units."""
        return deviations if known is None else np.hypot(deviations, np.sqrt(known)[:, None] / self.response_slopes(f))

    def untransformed(self, values: Array) -> Array:
        """Return values on the scale that was fitted in the target's units."""
        return self.settings.transform.inverse(values) if self.settings.transform else values

    def response(self, f: Array) -> Array:
        """Turn values of f into predictions: targets in their own units, or each row's class."""
        if self.classes is not None:
            return self.classes[class_codes(f)]
        return self.untransformed(self.settings.make_loss().prediction(f))

    def errors(self, f: Array, y: Array) -> Array:
        """Return the least margins whose ``bounds`` hold the targets."""
        if transform := self.settings.transform:
            y = np.where(y > transform.floor, transform.forward(np.where(y > transform.floor, y, 1)), -np.inf)
        return np.abs(y - self.settings.make_loss().prediction(f))

    def bounds(self, f: Array, margin: Array) -> tuple[Array, Array]:
        """Return lower and upper bounds around the predictions. The margin is on the scale that was fitted."""
        middle = self.settings.make_loss().prediction(f)
        floor = self.settings.loss_traits.floor
        return self.untransformed(np.maximum(middle - margin, floor)), self.untransformed(middle + margin)

    def probabilities(self, f: Array) -> Array:
        """Return the softmax, or else each class's logistic probability against the rest, normalised to sum to one."""
        if self.settings.is_joint(f.shape[1]):
            return softmax(f, axis=1)
        return softmax(log_expit(np.hstack([-f, f]) if f.shape[1] == 1 else f), axis=1)


def class_codes(f: Array) -> Array:
    """Return the position of each row's predicted class. A single column of f decides between two by its sign."""
    return (f[..., 0] > 0).astype(np.intp) if f.shape[-1] == 1 else f.argmax(axis=-1)

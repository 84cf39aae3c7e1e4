"""Convex losses of a model's value f and a target y. They know nothing of kernels.

Subclass :class:`Loss` for your own. Class losses take targets of -1 and +1.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from krr_dask._types import Array
from krr_dask.errors import InputError

__all__ = [
    "EpsilonInsensitive",
    "Hinge",
    "Huber",
    "Logistic",
    "Loss",
    "Poisson",
    "Quantile",
    "Squared",
    "SquaredHinge",
]


class Loss(ABC):
    """A loss that is convex in f. Every method works element by element on arrays that broadcast.

    A smooth loss implements ``value``, ``gradient`` and ``curvature``. A loss with kinks implements
    ``value`` and ``smoothed``. To be saved, a subclass must be importable and keep each constructor
    argument in an attribute of the same name.
    """

    @abstractmethod
    def value(self, f: Array, y: Array) -> Array:
        """Return the loss of each element."""

    def gradient(self, f: Array, y: Array) -> Array:
        """Return the first derivative in f."""
        raise InputError(f"{type(self).__name__} must define gradient and curvature, or smoothed if it has kinks.")

    def curvature(self, f: Array, y: Array) -> Array:
        """Return the second derivative in f. It is zero or more, and it may jump."""
        raise InputError(f"{type(self).__name__} must define curvature, the second derivative in f.")

    def smoothed(self, width: float) -> "Loss":
        """Return the Moreau envelope ``min_p value(p, y) + (f - p)^2 / (2 width)``. A smooth loss returns itself."""
        return self

    def check_targets(self, y: Array) -> None:  # noqa: B027 - most losses accept any target
        """Raise ``InputError`` for targets at which the loss is not defined."""

    def prediction(self, f: Array) -> Array:
        """Return what a regressor predicts from f."""
        return f


@dataclass(frozen=True)
class Squared(Loss):
    """``(y - f)^2``."""

    def value(self, f: Array, y: Array) -> Array:
        return (y - f) ** 2

    def gradient(self, f: Array, y: Array) -> Array:
        return 2 * (f - y)

    def curvature(self, f: Array, y: Array) -> Array:
        return np.full(np.broadcast(f, y).shape, 2.0)


@dataclass(frozen=True)
class Logistic(Loss):
    """``log(1 + exp(-y f))``."""

    def value(self, f: Array, y: Array) -> Array:
        return np.logaddexp(0, -y * f)

    def gradient(self, f: Array, y: Array) -> Array:
        return -y * expit(-y * f)

    def curvature(self, f: Array, y: Array) -> Array:
        return expit(y * f) * expit(-y * f)


@dataclass(frozen=True)
class SquaredHinge(Loss):
    """``max(0, 1 - y f)^2``."""

    def value(self, f: Array, y: Array) -> Array:
        return np.maximum(0, 1 - y * f) ** 2

    def gradient(self, f: Array, y: Array) -> Array:
        return -2 * y * np.maximum(0, 1 - y * f)

    def curvature(self, f: Array, y: Array) -> Array:
        return 2.0 * (y * f < 1)


@dataclass(frozen=True)
class Poisson(Loss):
    """``exp(f) - y f``; the prediction is ``exp(f)``."""

    def value(self, f: Array, y: Array) -> Array:
        return self.prediction(f) - y * f

    def gradient(self, f: Array, y: Array) -> Array:
        return self.prediction(f) - y

    def curvature(self, f: Array, y: Array) -> Array:
        return self.prediction(f) + np.zeros_like(y)

    def check_targets(self, y: Array) -> None:
        if y.min() < 0:
            raise InputError(
                f"The poisson loss needs counts of zero or more, but y holds {y.min():g}. Use another loss."
            )

    def prediction(self, f: Array) -> Array:
        return np.exp(np.minimum(f, 300))  # a trial step may be huge, and must not overflow


class _TwoSlopes(Loss):
    """``down * max(low - f, 0) + up * max(f - high, 0)``, the form of every built-in loss with kinks."""

    @abstractmethod
    def _shape(self, y: Array) -> tuple[Array, Array, Array | float, Array | float]:
        """Return ``low``, ``high``, ``down`` and ``up`` for each target."""

    def value(self, f: Array, y: Array) -> Array:
        low, high, down, up = self._shape(y)
        return down * np.maximum(low - f, 0) + up * np.maximum(f - high, 0)

    def smoothed(self, width: float) -> Loss:
        # A subclass with a gradient of its own has made the loss another, smooth one.
        return self if type(self).gradient is not Loss.gradient else _Envelope(self, width)


@dataclass(frozen=True)
class _Envelope(Loss):
    """The Moreau envelope of a loss with two slopes, which rounds each kink with a parabola."""

    loss: _TwoSlopes
    width: float

    def value(self, f: Array, y: Array) -> Array:
        low, high, _, _ = self.loss._shape(y)
        slope = self.gradient(f, y)
        return slope * (f - np.where(slope > 0, high, low) - self.width * slope / 2)

    def gradient(self, f: Array, y: Array) -> Array:
        low, high, down, up = self.loss._shape(y)
        return np.clip((f - high) / self.width, 0, up) - np.clip((low - f) / self.width, 0, down)

    def curvature(self, f: Array, y: Array) -> Array:
        low, high, down, up = self.loss._shape(y)
        in_upper_bend = (f >= high) & (f < high + self.width * up)
        in_lower_bend = (f <= low) & (f > low - self.width * down)
        return (in_upper_bend | in_lower_bend) / self.width


@dataclass(frozen=True)
class Hinge(_TwoSlopes):
    """``max(0, 1 - y f)``."""

    def _shape(self, y: Array) -> tuple[Array, Array, Array | float, Array | float]:
        return y, y, 1.0 * (y > 0), 1.0 * (y < 0)


@dataclass(frozen=True)
class Quantile(_TwoSlopes):
    """``max(quantile (y - f), (quantile - 1) (y - f))``, the pinball loss."""

    quantile: float = 0.5

    def __post_init__(self) -> None:
        if not 0 < self.quantile < 1:
            raise InputError(f"quantile must lie strictly between 0 and 1; got {self.quantile}.")

    def _shape(self, y: Array) -> tuple[Array, Array, Array | float, Array | float]:
        return y, y, self.quantile, 1 - self.quantile


@dataclass(frozen=True)
class EpsilonInsensitive(_TwoSlopes):
    """``max(0, |y - f| - epsilon)``."""

    epsilon: float = 0.1

    def __post_init__(self) -> None:
        if not self.epsilon >= 0:
            raise InputError(f"epsilon must be zero or more; got {self.epsilon}.")

    def _shape(self, y: Array) -> tuple[Array, Array, Array | float, Array | float]:
        return y - self.epsilon, y + self.epsilon, 1.0, 1.0


@dataclass(frozen=True)
class Huber(_TwoSlopes):
    """``(y - f)^2`` within ``delta`` of the target, and ``2 delta |y - f| - delta^2`` beyond."""

    delta: float = 1.0

    def __post_init__(self) -> None:
        if not 0 < self.delta < np.inf:
            raise InputError(f"delta must be a positive number; got {self.delta}.")

    # This loss is the envelope of 2 delta |y - f| at width 1/2. Its own envelopes serve as warm starts.
    def _shape(self, y: Array) -> tuple[Array, Array, Array | float, Array | float]:
        return y, y, 2 * self.delta, 2 * self.delta

    def value(self, f: Array, y: Array) -> Array:
        return _Envelope(self, 0.5).value(f, y)

    def gradient(self, f: Array, y: Array) -> Array:
        return _Envelope(self, 0.5).gradient(f, y)

    def curvature(self, f: Array, y: Array) -> Array:
        return _Envelope(self, 0.5).curvature(f, y)

    def smoothed(self, width: float) -> Loss:
        return self if width <= 0.5 or type(self).gradient is not Huber.gradient else _Envelope(self, width + 0.5)

"""The negative log likelihood as a function of one point: the kernel's hyperparameters, and then the variances."""

from dataclasses import dataclass, replace

import numpy as np

from krr_dask._tuning.likelihood.base import Covariance, Likelihood, Observations, Slopes
from krr_dask._tuning.likelihood.hyperparameters import Hyperparameters, Kind
from krr_dask._tuning.likelihood.periods import cycle_counts
from krr_dask._types import Array

#: The least noise that is learned, over the kernel's variance.
LEAST_NOISE = 1e-9
#: For each kind: how far below and above its typical value it may lie, and how far one step may move it.
_RANGES = {
    Kind.SCALE: (-16, 9, 2),
    Kind.WEIGHT: (-35, 35, 2),
    Kind.SMOOTHNESS: (-np.inf, np.inf, 0.7),
    Kind.PERIOD: (-0.25, 0.25, 0.2),
    Kind.RATIO: (-12, 12, 1),
    Kind.SHEAR: (-1000, 1000, 1),
}
_SMOOTHNESSES = 0.05, 30.0


class Family:
    """The covariances among which one is sought.

    After the kernel's numbers, a point has the logarithm of the noise over the kernel's variance, unless ``alpha`` is
    given. Last comes that of the signal variance, if there is known noise and it is not fixed.
    """

    def __init__(self, hyperparameters: Hyperparameters, rows: Observations, alpha: float | None) -> None:
        settings = hyperparameters.settings
        self.hyperparameters = hyperparameters
        self._space = replace(hyperparameters.space, globe=(0, 1) if settings.coordinates else ())
        self._alpha = alpha
        self._signal = settings.signal_variance
        self._few = rows.X[:: max(1, len(rows) // 32)]
        self._weight = float(rows.weights.mean())
        self._variance = float(np.mean(rows.y**2)) if rows.y.any() else 1.0
        self.learns_noise = alpha is None
        self.learns_signal = rows.known is not None and self._signal is None
        self.kinds = hyperparameters.kinds
        self.typical = hyperparameters.typical(rows.X)
        lows, highs, reach = np.array([_RANGES[kind] for kind in self.kinds], float).reshape(-1, 3).T
        lows, highs = lows + self.typical, highs + self.typical
        lows[self.kinds == Kind.SMOOTHNESS], highs[self.kinds == Kind.SMOOTHNESS] = np.log(_SMOOTHNESSES)
        reach[self.kinds == Kind.PERIOD] /= cycle_counts(hyperparameters.slots, rows.X)
        of_variances = np.array([(np.log(LEAST_NOISE), 12, 2), (-30, 30, 2)])[[self.learns_noise, self.learns_signal]]
        self.lows, self.highs, self.reach = np.hstack([[lows, highs, reach], of_variances.T])

    def point(self, of_kernel: Array, noise: float) -> Array:
        """Return the point with this share of noise, whose signal has about the targets' variance."""
        of_variances = np.array([np.log(noise), 0.0])[[self.learns_noise, self.learns_signal]]
        return np.clip(np.append(of_kernel, of_variances), self.lows, self.highs)

    def normalised(self, point: Array) -> Array:
        """Return the point of the same process whose kernel has a variance of one, if weights and signal are free."""
        is_outermost = [slot.is_outermost for slot in self.hyperparameters.slots for _ in slot.given]
        if self._signal is not None or self._alpha is not None or not any(is_outermost):
            return point
        moved = point.copy()
        moved[np.flatnonzero(is_outermost)] -= np.log(self.covariance(point).bound.diagonal(self._few).mean())
        return moved

    def covariance(self, point: Array) -> Covariance:
        covariance = Covariance(self.hyperparameters.kernel(point), self._space, 0.0, self._signal)
        bound = covariance.bound
        variance = float(bound.diagonal(self._few).mean()) or 1.0
        alpha = self._alpha
        if alpha is None:
            alpha = float(np.exp(point[len(self.kinds)])) * variance * self._weight
        signal = float(np.exp(point[-1])) * self._variance / variance if self.learns_signal else self._signal
        covariance = replace(covariance, alpha=alpha, signal=signal)
        vars(covariance)["bound"] = bound
        return covariance


@dataclass(frozen=True)
class Prior:
    """A weak Gaussian prior on the kernel's numbers, which keeps those finite that the rows say nothing of."""

    middle: Array
    deviation: float

    def offsets(self, point: Array) -> Array:
        return np.pad(point[: len(self.middle)] - self.middle, (0, len(point) - len(self.middle))) / self.deviation


class Cost:
    """The objective of a search: the negative logarithm of a likelihood times a prior."""

    def __init__(self, family: Family, likelihood: Likelihood, prior: Prior) -> None:
        self._family = family
        self._likelihood = likelihood
        self._prior = prior
        self.lows, self.highs, self.reach = family.lows, family.highs, family.reach
        self._last: tuple[Array, Covariance] | None = None

    def _covariance(self, point: Array) -> Covariance:
        """Return the covariance. It is the same object for the same point, so that the likelihood knows it again."""
        if self._last is None or not np.array_equal(self._last[0], point):
            self._last = point, self._family.covariance(point)
        return self._last[1]

    def cost(self, point: Array) -> float:
        covariance = self._covariance(point)
        cost = self._likelihood.sums(covariance).cost(covariance.signal) + np.sum(self._prior.offsets(point) ** 2) / 2
        return float(cost) if np.isfinite(cost) else np.inf

    def slopes(self, point: Array) -> Slopes:
        covariance = self._covariance(point)
        shares = np.array(self._likelihood.STEPS)
        moved = [self._family.covariance(point + share * step) for step in np.diag(self.reach) for share in shares]
        found = self._likelihood.slopes(covariance, moved)
        information = found.information
        of_signal = np.zeros(len(moved))
        if covariance.signal is None:  # each target's signal follows the other numbers, and takes its share
            information = information - np.outer(information[-1], information[-1]) / information[-1, -1]
        else:
            of_signal = np.log([(other.signal or 1) / covariance.signal for other in moved])
        differences = np.kron(np.diag(1 / self.reach), shares / (shares @ shares))
        jacobian = np.column_stack([differences, differences @ of_signal])
        has_prior = np.arange(len(point)) < len(self._prior.middle)
        return Slopes(
            jacobian @ found.gradient + self._prior.offsets(point) / self._prior.deviation,
            jacobian @ information @ jacobian.T + np.diag(has_prior / self._prior.deviation**2),
        )

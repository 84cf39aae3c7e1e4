"""Unpenalised terms beside the intercept: some features, and perhaps their products."""

from dataclasses import dataclass

import numpy as np

from krr_dask._data.rows import dense
from krr_dask._settings import Settings
from krr_dask._types import Array, Matrix


@dataclass(frozen=True)
class Trend:
    """Its features are centred and scaled, so that the terms keep their digits far from the origin."""

    columns: Array
    quadratic: bool
    origin: Array
    scale: Array
    #: Whether the first feature is a longitude.
    wraps: bool

    @classmethod
    def of(cls, settings: Settings, origin: Array, scale: Array) -> "Trend":
        """From the origin and the scale of every feature."""
        columns = np.array(settings.trend if isinstance(settings.trend, list) else range(len(origin)))
        return cls(columns, settings.trend == "quadratic", origin, scale, bool(settings.coordinates))

    def _pairs(self) -> tuple[Array, ...]:
        return np.triu_indices(len(self.columns) * self.quadratic)

    def _scaled(self, X: Matrix) -> Array:
        own = dense(X[:, self.columns]) - self.origin[self.columns]
        if self.wraps:
            own -= 360 * np.round(own / 360) * (self.columns == 0)
        return own / self.scale[self.columns]

    def terms(self, X: Matrix) -> Array:
        own, (first, second) = self._scaled(X), self._pairs()
        return np.hstack([own, own[:, first] * own[:, second]])

    def gradient(self, X: Array, coefficients: Array) -> Array:
        """By row, output and feature."""
        count, outputs = len(self.columns), coefficients.shape[1]
        products, out = np.zeros((count, count, outputs)), np.zeros((len(X), outputs, X.shape[1]))
        products[self._pairs()] = coefficients[count:]
        slopes = coefficients[:count] + np.tensordot(self._scaled(X), products + products.swapaxes(0, 1), 1)
        out[:, :, self.columns] = slopes.swapaxes(1, 2) / self.scale[self.columns]
        return out

    def in_users_units(self, coefficients: Array) -> tuple[Array, Array]:
        """What the intercept gains, and the coefficients of the features and their products as they were given."""
        origin, scale, (first, second) = self.origin[self.columns, None], self.scale[self.columns, None], self._pairs()
        linear, products = (
            coefficients[: len(origin)] / scale,
            coefficients[len(origin) :] / scale[first] / scale[second],
        )
        constant = np.sum(products * origin[first] * origin[second], axis=0) - np.sum(linear * origin, axis=0)
        np.subtract.at(linear, first, products * origin[second])
        np.subtract.at(linear, second, products * origin[first])
        return constant, np.vstack([linear, products])


def term_count(settings: Settings, features: int) -> int:
    if isinstance(settings.trend, list):
        return len(settings.trend)
    return {None: 0, "linear": features, "quadratic": features * (features + 3) // 2}[settings.trend]


def unpenalised(trend: Trend | None, intercept: bool, X: Matrix) -> Array:
    """The constant, and then the trend's terms."""
    constant = np.ones((X.shape[0], int(intercept)))
    return constant if trend is None else np.hstack([constant, trend.terms(X)])

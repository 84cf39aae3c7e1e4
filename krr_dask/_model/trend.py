"""Unpenalised terms beside the intercept: some features, and perhaps their products."""

import warnings
from dataclasses import dataclass

import numpy as np

from krr_dask._data.rows import dense
from krr_dask._settings import Settings
from krr_dask._space.globe import EARTH_KM, in_degrees, in_radians, in_space
from krr_dask._types import Array, Matrix
from krr_dask.errors import SettingWarning

#: In place of the longitude's scale, it says that the trend is one on the sphere.
ON_SPHERE = 0.0


@dataclass(frozen=True)
class Trend:
    """A polynomial of some variables, which are centred and scaled so that they keep their digits far from zero.

    The variables are features, with a longitude taken within 180 degrees of its origin. Where rows go round the globe
    that would make a jump. So *on the sphere* x and y of the place's unit vector stand in for the longitude, and z for
    the latitude, which makes the terms the spherical harmonics of the trend's degree.
    """

    columns: Array
    quadratic: bool
    #: Both have an entry for every feature.
    origin: Array
    scale: Array
    #: Whether the first feature is a longitude.
    wraps: bool

    @classmethod
    def of(cls, settings: Settings, origin: Array, scale: Array) -> "Trend":
        """Make the settings' trend from the origin and the scale of every feature."""
        columns = np.array(settings.trend if isinstance(settings.trend, list) else range(len(origin)))
        return cls(columns, settings.trend == "quadratic", origin, scale, bool(settings.coordinates))

    @property
    def has_longitude(self) -> bool:
        return self.wraps and 0 in self.columns

    @property
    def on_sphere(self) -> bool:
        return self.has_longitude and self.scale[0] == ON_SPHERE

    def _variables(self) -> tuple[Array, Array, Array]:
        """Return their positions, origins and scales. On the sphere, positions count x, y, z and the other features."""
        positions = self.columns
        origin = self.origin
        scale = self.scale
        if self.on_sphere:
            positions = np.insert(positions + 1, np.flatnonzero(positions == 0), 0)
            origin = np.concatenate([[0, 0, np.sin(np.radians(origin[1]))], origin[2:]])
            scale = np.concatenate([np.ones(3), scale[2:]])
        return positions, origin[positions], scale[positions]

    def _pairs(self) -> tuple[Array, Array]:
        """Return the two variables of each product."""
        first, second = np.triu_indices(len(self._variables()[0]) if self.quadratic else 0)
        if not self.on_sphere:
            return first, second
        independent = (first != 2) | (second != 2)  # z^2 is 1 - x^2 - y^2
        return first[independent], second[independent]

    def factors(self) -> list[list[int | str]]:
        """Return the variables that make each term: features by position, and on the sphere also x, y and z."""
        variables = self._variables()[0].tolist()
        if self.on_sphere:
            variables = ["xyz"[position] if position < 3 else position - 1 for position in variables]
        products = [[variables[first], variables[second]] for first, second in zip(*self._pairs(), strict=True)]
        return [[variable] for variable in variables] + products

    def _scaled(self, X: Matrix) -> Array:
        positions, origin, scale = self._variables()
        if self.on_sphere:
            unit_vectors = in_space(in_radians(dense(X[:, :2]))) / EARTH_KM
            others = positions[positions > 2] - 1
            order = np.where(positions > 2, 2 + np.cumsum(positions > 2), positions)
            return (np.hstack([unit_vectors, dense(X[:, others])])[:, order] - origin) / scale
        centred = dense(X[:, positions]) - origin
        if self.wraps:
            centred = centred - np.where(positions == 0, 360.0, 0.0) * np.round(centred / 360)
        return centred / scale

    def terms(self, X: Matrix) -> Array:
        """Return the scaled variables at the rows of X, and their products if it is quadratic. It is traceable."""
        variables = self._scaled(X)
        if not self.quadratic:
            return variables
        first, second = self._pairs()
        return np.hstack([variables, variables[:, first] * variables[:, second]])

    def gradient(self, X: Array, coefficients: Array) -> Array:
        """Return the trend's slopes by row, output and feature."""
        positions, _, scale = self._variables()
        count = len(positions)
        outputs = coefficients.shape[1]
        products = np.zeros((count, count, outputs))
        products[self._pairs()] = coefficients[count:]
        slopes = coefficients[:count] + np.tensordot(self._scaled(X), products + products.swapaxes(0, 1), 1)
        out = np.zeros((len(X), outputs, X.shape[1] + 1 if self.on_sphere else X.shape[1]))
        out[:, :, positions] = slopes.swapaxes(1, 2) / scale
        if not self.on_sphere:
            return out
        out[:, :, :3] /= EARTH_KM
        return in_degrees(in_radians(X), out)

    def in_users_units(self, coefficients: Array) -> tuple[Array, Array]:
        """Return what the intercept gains, and the coefficients of the unscaled variables and their products."""
        origin, scale = (values[:, None] for values in self._variables()[1:])
        first, second = self._pairs()
        linear = coefficients[: len(origin)] / scale
        products = coefficients[len(origin) :] / scale[first] / scale[second]
        constant = np.sum(products * origin[first] * origin[second], axis=0) - np.sum(linear * origin, axis=0)
        np.subtract.at(linear, first, products * origin[second])
        np.subtract.at(linear, second, products * origin[first])
        return constant, np.vstack([linear, products])


def term_count(settings: Settings, features: int) -> int:
    """Count the terms of a trend in the features themselves."""
    if isinstance(settings.trend, list):
        return len(settings.trend)
    return {None: 0, "linear": features, "quadratic": features * (features + 3) // 2}[settings.trend]


def most_terms(settings: Settings, features: int) -> int:
    """Bound the count of terms before the rows have shown whether the trend is on the sphere."""
    count = term_count(settings, features)
    if count == 0 or settings.coordinates is None:
        return count
    return count + (features + 1 if settings.trend == "quadratic" else 1)


def warn_of_dependent_terms(count: int) -> None:
    if count:
        warnings.warn(
            f"{count} of the trend's terms follow from the others on the training rows, so their coefficients are "
            "zero. Leave constant and repeated columns out of the trend.",
            SettingWarning,
            stacklevel=2,
        )


def unpenalised(trend: Trend | None, intercept: bool, X: Matrix) -> Array:
    """Return the unpenalised columns: the constant if there is an intercept, and then the trend's terms."""
    constant = np.ones((X.shape[0], int(intercept)))
    return constant if trend is None else np.hstack([constant, trend.terms(X)])

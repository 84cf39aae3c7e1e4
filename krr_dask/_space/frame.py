"""Coordinates along rotated axes."""

from dataclasses import dataclass, replace

import numpy as np

from krr_dask._data.rows import dense
from krr_dask._space.globe import exact_product, from_plane, on_plane, under_plane
from krr_dask._types import Array, Matrix


@dataclass(frozen=True)
class Frame:
    """The map ``(x[columns] - origin) @ matrix``.

    With a ``center``, the first two of the columns are degrees, and km east and north of it stand in for them.
    """

    columns: tuple[int, ...]
    origin: tuple[float, ...]
    matrix: tuple[tuple[float, ...], ...]
    center: tuple[float, float] | None = None

    def __call__(self, X: Matrix) -> Array:
        """Return the rows' coordinates. It is traceable."""
        flat = dense(X[:, list(self.columns)])
        if self.center is not None:
            flat = np.hstack([on_plane(self.center, flat[:, :2]), flat[:, 2:]])
        return exact_product(flat - np.array(self.origin), np.array(self.matrix))

    def inverse(self, coordinates: Array) -> Array:
        """Return the values in its columns of rows that have these coordinates."""
        flat = coordinates @ np.linalg.pinv(self.matrix) + self.origin
        return flat if self.center is None else np.hstack([under_plane(self.center, flat[:, :2]), flat[:, 2:]])

    def back(self, X: Array, gradients: Array) -> Array:
        """Turn gradients in its coordinates, by row and output, into gradients in the columns of X."""
        columns = list(self.columns)
        flat = gradients @ np.array(self.matrix).T
        if self.center is not None:
            flat[:, :, :2] = from_plane(self.center, X[:, columns[:2]], flat[:, :, :2])
        out = np.zeros((*gradients.shape[:2], X.shape[1]))
        out[:, :, columns] = flat
        return out

    def on_columns(self, columns: Array) -> "Frame":
        return replace(self, columns=tuple(columns[list(self.columns)].tolist()))


@dataclass(frozen=True)
class Axis:
    """One of a frame's coordinates."""

    frame: Frame
    number: int

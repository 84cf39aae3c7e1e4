"""Longitudes and latitudes as places in space, and on a plane that touches the Earth."""

import numpy as np

from krr_dask._types import Array
from krr_dask.errors import InputError

#: The Earth's mean radius.
EARTH_KM = 6371.0088
#: The usual names of columns of longitude and of latitude.
LONGITUDES, LATITUDES = ("lon", "long", "lng", "longitude"), ("lat", "latitude")


def in_radians(degrees: Array) -> Array:
    """Convert longitudes and latitudes from degrees to radians, with the longitudes between -pi and pi.

    It is traceable, and then leaves the check of the latitudes to its caller.
    """
    worst = np.abs(degrees[:, 1]).max(initial=0) if isinstance(degrees, np.ndarray) else 0
    if worst > 90:
        raise InputError(
            f"With coordinates='lonlat' the second feature is the latitude, but it reaches {worst:g} degrees. "
            "Give the longitude first and the latitude second, both in degrees."
        )
    return np.radians(np.column_stack([degrees[:, 0] - 360 * np.round(degrees[:, 0] / 360), degrees[:, 1]]))


def unwrapped(longitudes: Array) -> Array:
    """Return longitudes, in radians, as they rise eastward from the widest gap between them."""
    ordered = np.sort(longitudes)
    west = ordered[np.diff(ordered, prepend=ordered[-1] - 2 * np.pi).argmax()]
    return np.where(longitudes < west, longitudes + 2 * np.pi, longitudes)


def in_space(angles: Array) -> Array:
    """Turn longitude and latitude, in radians, into three coordinates in km. Further columns stay as they are.

    It is traceable.
    """
    across = EARTH_KM * np.cos(angles[:, 1])
    lon = angles[:, 0]
    return np.column_stack([across * np.cos(lon), across * np.sin(lon), EARTH_KM * np.sin(angles[:, 1]), angles[:, 2:]])


def in_degrees(angles: Array, gradients: Array) -> Array:
    """Turn gradients in the coordinates of ``in_space``, by row and output, into gradients in degrees."""
    lon, lat = angles.T[:2, :, None]
    x, y, z = gradients.transpose(2, 0, 1)[:3]
    east = np.cos(lat) * (y * np.cos(lon) - x * np.sin(lon))
    north = z * np.cos(lat) - np.sin(lat) * (x * np.cos(lon) + y * np.sin(lon))
    return np.dstack([np.radians(EARTH_KM) * east, np.radians(EARTH_KM) * north, gradients[:, :, 3:]])


def _local_directions(center: tuple[float, float]) -> Array:
    """Return as columns the unit vectors that point east, north and up at a longitude and a latitude in degrees."""
    lon, lat = np.radians(center)
    up = np.array([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)])
    east = np.array([-np.sin(lon), np.cos(lon), 0])
    return np.column_stack([east, np.cross(up, east), up])


def exact_product(rows: Array, matrix: Array) -> Array:
    """Return ``rows @ matrix``, with each row rounded alike whatever rows it comes with. It is traceable.

    BLAS does not promise that, and a rough kernel would see a distance between two copies of a row.
    """
    total = rows[:, :1] * matrix[0]
    for number in range(1, len(matrix)):
        total = total + rows[:, number : number + 1] * matrix[number]
    return total


def _seen_from(center: tuple[float, float], degrees: Array) -> tuple[Array, Array]:
    """Return km east and north of the line through the centre, and the stereographic projection's factor on them."""
    local = exact_product(in_space(in_radians(degrees)), _local_directions(center))
    return local[:, :2], 2 * EARTH_KM / np.maximum(EARTH_KM + local[:, 2:], 1e-9)


def on_plane(center: tuple[float, float], degrees: Array) -> Array:
    """Return km east and north of a centre, by the stereographic projection, which keeps angles. It is traceable."""
    across, factors = _seen_from(center, degrees)
    return across * factors


def under_plane(center: tuple[float, float], across: Array) -> Array:
    """Return the longitudes and latitudes, in degrees, that ``on_plane`` takes to these km."""
    squares = np.sum(across**2, axis=1, keepdims=True)
    x, y, z = _local_directions(center) @ np.hstack([across, EARTH_KM - squares / (4 * EARTH_KM)]).T
    return np.degrees(np.column_stack([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))]))


def from_plane(center: tuple[float, float], degrees: Array, gradients: Array) -> Array:
    """Turn gradients in the coordinates of ``on_plane``, by row and output, into gradients in degrees."""
    across, factors = (values[:, None] for values in _seen_from(center, degrees))
    upward = -np.sum(gradients * across, axis=2, keepdims=True) * factors**2 / (2 * EARTH_KM)
    return in_degrees(in_radians(degrees), np.dstack([gradients * factors, upward]) @ _local_directions(center).T)


def middle_of(degrees: Array) -> tuple[float, float]:
    """Return the longitude and the latitude under the mean of some places."""
    x, y, z = in_space(in_radians(degrees)).mean(axis=0)
    return float(np.degrees(np.arctan2(y, x))), float(np.degrees(np.arctan2(z, np.hypot(x, y))))

"""Clusters of about equal size: balanced splits along principal directions, refined by Lloyd's algorithm."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from krr_dask._tiles.base import spans
from krr_dask._tiles.distance import middle
from krr_dask._types import Array

#: A cluster is split if it has more than this many times the wanted size, and dissolved below this share of it.
MOST_OVERSIZE, _LEAST_SHARE = 1.5, 0.1
_LLOYD_STEPS, _POWER_STEPS = 3, 4
#: The points from which a principal direction is estimated, and the distances that are computed at a time.
_DIRECTION_POINTS, _DISTANCES_AT_ONCE = 256, 1 << 19
#: A point whose squared distance is this many times its cluster's median is a stray, and does not move the centre.
_STRAY = 100


@dataclass(frozen=True)
class Clusters:
    labels: Array
    centers: Array
    #: The median squared distance of each cluster's points from its centre.
    spreads: Array


def cluster_count(points: int, size: float) -> int:
    return 1 if points <= MOST_OVERSIZE * size else round(points / size)


def nearest(points: Array, centers: Array) -> Array:
    """Return the position of each point's nearest centre."""
    half_norms = np.einsum("ij,ij->i", centers, centers) / 2
    labels = np.empty(len(points), np.intp)
    for rows in spans(len(points), max(1, _DISTANCES_AT_ONCE // len(centers))):
        closeness = points[rows] @ centers.T
        closeness -= half_norms
        labels[rows] = closeness.argmax(axis=1)
    return labels


def _principal_direction(points: Array) -> Array:
    centred = points - points.mean(axis=0)
    direction = centred[np.einsum("ij,ij->i", centred, centred).argmax()]
    for _ in range(_POWER_STEPS):
        direction = (centred @ (direction / (np.abs(direction).max() or 1))) @ centred
    return direction / (np.abs(direction).max() or 1)


def _balanced(points: Array, members: Array, count: int) -> list[Array]:
    """Cut the members into ``count`` parts of equal size. Equal points are cut by their order."""
    if count == 1:
        return [members]
    chosen = points[members]
    along = chosen @ _principal_direction(chosen[:: -(-len(members) // _DIRECTION_POINTS)])
    del chosen
    ordered = members[np.argsort(along, kind="stable")]
    first = count // 2
    cut = len(members) * first // count
    return _balanced(points, ordered[:cut], first) + _balanced(points, ordered[cut:], count - first)


def members_of(labels: Array) -> list[Array]:
    """Return the positions that have each label that occurs, in the labels' order."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def _means(points: Array, parts: list[Array]) -> Array:
    sizes = np.array([len(part) for part in parts])
    shares = np.repeat(1 / sizes, sizes).astype(points.dtype)
    return (
        sparse.csr_matrix((shares, np.concatenate(parts), np.append(0, sizes.cumsum())), (len(parts), len(points)))
        @ points
    )


def _center_and_spread(points: Array) -> tuple[Array, float]:
    center = points.mean(axis=0, dtype=float)
    squares = np.sum((points - center) ** 2, axis=1)
    typical = float(np.median(squares))
    is_stray = squares > _STRAY * typical
    return _center_and_spread(points[~is_stray]) if is_stray.any() else (center, typical)


def clustered(places: Array, size: float) -> Clusters:
    """Return clusters of about ``size`` places, and of at most ``MOST_OVERSIZE`` times that before strays join them."""
    origin = middle(places)
    points = (places - origin).astype(np.float32, copy=False)
    parts = _balanced(points, np.arange(len(points)), cluster_count(len(points), size))
    for _ in range(_LLOYD_STEPS if len(parts) > 1 else 0):
        parts = members_of(nearest(points, _means(points, parts)))
    parts = [piece for part in parts for piece in _balanced(points, part, cluster_count(len(part), size))]
    least = min(_LEAST_SHARE * size, max(map(len, parts)))
    parts = [part for part in parts if len(part) >= least]
    centers, spreads = map(np.array, zip(*(_center_and_spread(points[part]) for part in parts), strict=True))
    labels = np.full(len(points), -1)
    for number, part in enumerate(parts):
        labels[part] = number
    strays = np.flatnonzero(labels < 0)
    labels[strays] = nearest(points[strays], centers)
    return Clusters(labels, centers + origin, spreads)

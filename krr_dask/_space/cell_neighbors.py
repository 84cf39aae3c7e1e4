"""Cells of near points, each with the points of earlier cells that it is best conditioned on."""

from dataclasses import dataclass

import numpy as np

from krr_dask._data.rows import squared_norms
from krr_dask._space.clustering import clustered, members_of
from krr_dask._space.neighbors import Map
from krr_dask._tiles.base import spans
from krr_dask._tiles.distance import middle
from krr_dask._types import Array

#: A point's distances are measured in that to this neighbour within its cell.
_SCALE_NEIGHBOR = 8
#: Wider places are projected on their leading principal directions, which are found from a sample.
_MOST_DIMENSIONS, _SAMPLED_POINTS = 48, 2000
#: The earlier points that are compared with a cell at a time.
_COMPARED_POINTS = 512


@dataclass(frozen=True)
class ConditionedCell:
    """The positions of some earlier points, followed by those of the cell's own ``size`` points."""

    index: Array
    size: int


def projection_for(sample: Array) -> Array | None:
    """Return the matrix that takes wide places like these to a few dimensions, or None if they are narrow."""
    if sample.shape[1] <= _MOST_DIMENSIONS:
        return None
    centred = sample[:: -(-len(sample) // _SAMPLED_POINTS)] - middle(sample)
    centred /= np.maximum(np.sqrt(squared_norms(centred)), 1e-300)[:, None]  # so that no far point decides
    directions = centred.T @ np.random.default_rng(0).normal(size=(len(centred), _MOST_DIMENSIONS))
    for _ in range(3):
        directions = np.linalg.qr(centred.T @ (centred @ directions))[0]
    return directions


def _nearest_earlier(points: Array, start: int, stop: int, count: int) -> Array:
    """Return the points before ``start`` that lie nearest to any of a cell's, in units of that one's own spacing.

    So a point in a sparse part gets its neighbours as surely as one in a dense part.
    """
    if start <= count:
        return np.arange(start)
    origin = middle(points[start:stop]).astype(np.float32)
    members = points[start:stop] - origin
    norms = squared_norms(members)
    within = norms[:, None] + norms - 2 * members @ members.T
    rank = min(_SCALE_NEIGHBOR, len(members) - 1)
    spacings = np.maximum(np.partition(within, rank, axis=1)[:, rank], 1e-4 * norms + 1e-12)
    # One matrix product gives the squared distances over the spacings.
    left = np.column_stack([-2 * members, norms, np.ones_like(norms)]) / spacings[:, None]
    earlier = points[:start] - origin
    right = np.column_stack([earlier, np.ones(start, np.float32), squared_norms(earlier)])
    distances = np.concatenate([(left @ right[part].T).min(axis=0) for part in spans(start, _COMPARED_POINTS)])
    return np.sort(np.argpartition(distances, count)[:count])


def conditioned_cells(places: Array, size: int, count: int, run: Map) -> list[ConditionedCell]:
    """Divide the places into cells of about ``size``, and give each up to ``count`` points of the earlier ones."""
    places = np.clip(places - middle(places), -1e8, 1e8)  # float32 must hold their squares over the least spacing
    cells = members_of(clustered(places, size).labels)
    order = np.concatenate(cells)
    points = places[order].astype(np.float32)
    stops = np.cumsum([len(cell) for cell in cells]).tolist()
    earlier = run(
        _nearest_earlier, ((points, stop - len(cell), stop, count) for cell, stop in zip(cells, stops, strict=True))
    )
    return [
        ConditionedCell(np.append(order[found], cell), len(cell)) for cell, found in zip(cells, earlier, strict=True)
    ]

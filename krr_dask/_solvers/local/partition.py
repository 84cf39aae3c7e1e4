"""Where a stage's regions and cells lie, and the share that each cell has in a prediction.

A centre's share falls from one to zero as its squared distance exceeds the nearest centre's by its *reach*. That is a
continuous function of the place, unlike any choice of the k nearest. A region's cells recede to infinity as the
region's own share falls to zero, so only a few regions' cells are ever looked at.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from krr_dask._data.rows import taken
from krr_dask._data.shuffle import mix
from krr_dask._records import Record, stored
from krr_dask._space.clustering import clustered, members_of, nearest
from krr_dask._tiles.base import spans
from krr_dask._tiles.distance import middle
from krr_dask._types import Array

#: The mean number of regions that are searched for a place, and of cells that are blended there.
_SEARCHED_REGIONS, BLENDED_CELLS = 5.0, 5.0
#: A reach is at most this many times the spread, which binds in few dimensions. No spread counts as less than this
#: share of the usual one, so that a cell of equal rows has a reach too.
_MOST_REACH, _LEAST_SPREAD = 3.5, 0.05
#: Places are clipped at this many times the range of the sample, so that float32 holds their squares.
_CLIP = 1e3
#: A region that attracts this many times its share of the rows, as equal rows do, is dealt out among copies of itself.
CROWDED = 2.5
_CALIBRATING_PLACES, _DISTANCES_AT_ONCE = 1000, 1 << 20


def _squared_distances(points: Array, centers: Array) -> Array:
    """Return the squared distances, less each point's squared norm, which no comparison between centres needs."""
    return np.einsum("ij,ij->i", centers, centers) - 2 * points @ centers.T


def _region_shares(excesses: Array, reaches: Array) -> Array:
    """Return the shares of regions whose squared distances exceed the least by so much. The inner half has all."""
    return np.minimum(2 * (1 - excesses / reaches), 1.0)


def _cell_shares(excesses: Array, reach: float) -> Array:
    return (1 - excesses / reach) ** 2


def _floored(spreads: Array) -> Array:
    positive = spreads[spreads > 0]
    return np.maximum(spreads, _LEAST_SPREAD * np.median(positive) if len(positive) else 1.0)


def _reach_for(excesses: Array, places: int, wanted: float) -> float:
    """Return the multiple of the spreads within which so many places have ``wanted`` centres on average."""
    count = int(wanted * places)
    if len(excesses) <= count:
        return _MOST_REACH
    return float(np.clip(np.partition(excesses, count)[count], 1e-3, _MOST_REACH))


@dataclass(frozen=True)
class Regions(Record):
    """The first level of a partition, which is found from a sample."""

    #: What is subtracted from every place, and the bound at which the difference is clipped.
    origin: Array = stored("origin")
    bound: Array = stored("bound")
    centers: Array = stored("region_centers")
    reaches: Array = stored("region_reaches")

    @classmethod
    def of(cls, places: Array, count: int) -> "Regions":
        """Return about ``count`` regions for rows of which these places are a uniform sample."""
        origin = middle(places)
        extent = np.quantile(np.abs(places - origin).max(axis=1), 0.99) or 1.0
        frame = cls(origin, np.array([_CLIP * extent]), np.zeros((1, len(origin))), np.ones(1))
        if count == 1:
            return frame
        points = frame.centred(places)
        size = len(points) / count
        clusters = clustered(points, size)
        attracted = np.bincount(nearest(points, clusters.centers), minlength=len(clusters.centers))
        kept = attracted > 0
        centers = clusters.centers[kept]
        spreads = _floored(clusters.spreads[kept])
        distances = _squared_distances(points[:: -(-len(points) // _CALIBRATING_PLACES)], centers)
        excesses = (distances - distances.min(axis=1, keepdims=True)) / spreads
        reaches = spreads * _reach_for(excesses.ravel(), len(distances), _SEARCHED_REGIONS)
        copies = np.where(attracted > CROWDED * size, np.ceil(attracted / size), 1).astype(int)[kept]
        return frame.replace(centers=np.repeat(centers, copies, axis=0), reaches=np.repeat(reaches, copies))

    def __len__(self) -> int:
        return len(self.centers)

    def centred(self, places: Array) -> Array:
        return np.minimum(np.maximum(places - self.origin, -self.bound), self.bound)

    @cached_property
    def _distinct(self) -> tuple[Array, Array]:
        """The first of each run of copies, and the run's length."""
        firsts = np.flatnonzero(np.append(True, np.diff(self.centers, axis=0).any(axis=1)))
        return firsts, np.diff(firsts, append=len(self))

    def assigned(self, points: Array, index: Array) -> Array:
        """Return the region of each centred place. Its row's position decides among copies."""
        firsts, copies = self._distinct
        found = nearest(points, self.centers[firsts])
        return firsts[found] + (mix(index, 5) % copies[found].astype(np.uint64)).astype(np.intp)

    def shares(self, points: Array) -> tuple[Array, Array, Array]:
        """Return the pairs of a point and a region with a share above zero, and those shares."""
        found = []
        for rows in spans(len(points), max(1, _DISTANCES_AT_ONCE // len(self))):
            excesses = _squared_distances(points[rows], self.centers)
            excesses -= excesses.min(axis=1, keepdims=True)
            point, region = np.nonzero(excesses < self.reaches)
            share = _region_shares(excesses[point, region], self.reaches[region])
            found.append((rows.start + point, region, share))
        point, region, share = map(np.concatenate, zip(*found, strict=True))
        return point, region, share


@dataclass(frozen=True)
class Cells(Record):
    """The second level of a partition, in the order of the regions."""

    regions: Array = stored("cell_regions")
    centers: Array = stored("cell_centers")
    spreads: Array = stored("cell_spreads")
    #: The multiple of its spread that is each cell's reach, as an array of one number.
    reach: Array = stored("cell_reach")


@dataclass(frozen=True)
class Partition:
    regions: Regions
    cells: Cells

    @classmethod
    def of_one_cell(cls) -> "Partition":
        """Return a partition that needs no places."""
        regions = Regions(np.zeros(1), np.ones(1), np.zeros((1, 1)), np.ones(1))
        return cls(regions, Cells(np.zeros(1, np.intp), np.zeros((1, 1)), np.ones(1), np.ones(1)))

    def __len__(self) -> int:
        return len(self.cells.regions)

    @cached_property
    def _offsets(self) -> Array:
        return np.searchsorted(self.cells.regions, np.arange(len(self.regions) + 1))

    @cached_property
    def _spreads(self) -> Array:
        return _floored(self.cells.spreads)

    def cells_of(self, region: int) -> slice:
        return slice(*self._offsets[region : region + 2].tolist())

    def _excesses(self, points: Array) -> Iterator[tuple[Array, slice, Array]]:
        """Yield for each region its points, its cells, and their squared distances past the least, in spreads."""
        point, region, share = self.regions.shares(points)
        least = np.full(len(points), np.inf)
        found = []
        for pairs in members_of(region):
            cells = self.cells_of(region[pairs[0]])
            rows = point[pairs]
            distances = _squared_distances(points[rows], self.cells.centers[cells])
            distances += np.outer(1 / share[pairs] - 1, self._spreads[cells])
            least[rows] = np.minimum(least[rows], distances.min(axis=1))
            found.append((rows, cells, distances))
        for rows, cells, distances in found:
            yield rows, cells, (distances - least[rows, None]) / self._spreads[cells]

    def calibrated(self, places: Array) -> "Partition":
        """Return the partition with the reach at which places like these blend ``BLENDED_CELLS`` on average."""
        distinct = np.unique(places, axis=0)  # equal rows have many cells at no distance, and would take all the reach
        points = self.regions.centred(distinct[:: -(-len(distinct) // _CALIBRATING_PLACES)])
        excesses = np.concatenate([values.ravel() for *_, values in self._excesses(points)])
        reach = _reach_for(excesses, len(points), BLENDED_CELLS)
        return Partition(self.regions, self.cells.replace(reach=np.array([reach])))

    def shares(self, places: Array) -> Iterator[tuple[int, Array, Array]]:
        """Yield each cell that has a share at some places, with their positions and its unnormalised shares."""
        reach = self.cells.reach[0]
        for rows, cells, excesses in self._excesses(self.regions.centred(places)):
            by_cell = np.ascontiguousarray(excesses.T)
            for number in np.flatnonzero(by_cell.min(axis=1) < reach).tolist():
                near = by_cell[number] < reach
                yield cells.start + number, rows[near], _cell_shares(by_cell[number, near], reach)

    @cached_property
    def _norms(self) -> tuple[Array, Array]:
        """The squared norms of the regions' centres, and of the cells'."""
        return np.sum(self.regions.centers**2, axis=1), np.sum(self.cells.centers**2, axis=1)

    def shares_at(self, place: Array) -> tuple[Array, Array]:
        """Return the cells that have a share at one place, and those shares, in far fewer steps. It is traceable."""
        regions, cells = self.regions, self.cells
        region_norms, cell_norms = self._norms
        doubled = 2 * regions.centred(place)
        distances = region_norms - regions.centers @ doubled
        by_cell = _region_shares(distances - distances.min(), regions.reaches)[cells.regions]
        searched = np.flatnonzero(by_cell > 0)
        spreads = taken(self._spreads, searched)
        distances = taken(cell_norms, searched) - taken(cells.centers, searched) @ doubled
        distances = distances + (1 / by_cell[searched] - 1) * spreads
        excesses = (distances - distances.min()) / spreads
        near = np.flatnonzero(excesses < cells.reach[0])
        return searched[near], _cell_shares(excesses[near], cells.reach[0])

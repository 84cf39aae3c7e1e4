"""Regrouping a map's rows by place, into regions that each hold their part of the dual system."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from krr_dask._data.rows import Block, Rows, dense
from krr_dask._data.shuffle import permuted
from krr_dask._operators.accuracy import CHECKED_ROWS, loneliest
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import rows_at
from krr_dask._runtime.regrouping import RegionRuns, regrouped
from krr_dask._runtime.runner import SerialRunner
from krr_dask._solvers.exact.regions.rounds import Rounds, Spread
from krr_dask._solvers.least_squares import LeastSquares
from krr_dask._space.cuts import Cuts
from krr_dask._space.geometry import Geometry
from krr_dask._space.margins import fine_tree
from krr_dask._space.multipole import tree_of
from krr_dask._space.neighbors import maximin_gaps
from krr_dask._types import Array

#: The sampled rows for each region, which make the regions' sizes agree to a few percent.
_SAMPLED_ROWS = 1000
#: The rows of all the regions from which each product's check draws.
_CHECKABLE_ROWS = 8192
#: The first rows of each region in the maximin order, which the driver puts in one order for the whole map.
_COARSE_ROWS = 16


@dataclass(frozen=True)
class MapRegion(Record):
    """A region's rows that have weight."""

    #: Their positions among all the rows, their features, and the roots of their weights.
    index: Array = stored("index")
    X: Array = stored("X")
    scale: Array = stored("scale")
    #: Their part of an orthonormal basis of the scaled unpenalised terms, and of the right-hand sides.
    basis: Array = stored("basis")
    right: Array = stored("right")
    #: Each row's distance from those before it in the region's maximin order.
    gaps: Array = stored("gaps")


@dataclass(frozen=True)
class Outline(Record):
    """What the driver knows of a region."""

    #: The low and the high corner of its box, in the chart.
    corners: Array = stored("corners")
    #: The positions of its coarse rows, and their places in the kernel's units.
    coarse: Array = stored("coarse")
    coarse_places: Array = stored("coarse_places")
    #: The rows that may be checked, with their features and scales.
    checkable: Array = stored("checkable")
    checkable_X: Array = stored("checkable_X")
    checkable_scale: Array = stored("checkable_scale")
    #: For one from a sparse part, the size of its leaf. One that was drawn at random has -1.
    isolation: Array = stored("isolation")


@dataclass(frozen=True)
class Layout:
    regions: Spread
    outlines: list[Outline]
    #: The number of rows in all the regions.
    rows: int

    @property
    def corners(self) -> Array:
        return np.array([outline.corners for outline in self.outlines])


def cut(context: Context, rows: Rows, geometry: Geometry, count: int, active: int) -> Cuts:
    """Cut about ``count`` regions for the rows, of which ``active`` have weight."""
    size = min(rows.count, math.ceil(_SAMPLED_ROWS * count * rows.count / active))
    index = np.sort(permuted(np.arange(size), rows.count, 0))
    sample = rows_at(context, rows, index)
    has_weight = sample.w > 0
    return Cuts.of(geometry, geometry.chart(sample.X[has_weight]), index[has_weight], count)


def _as_records(block: Block) -> Block:
    """Pack all that a region needs of each row into X: the features, the targets, the weight and the position."""
    return block.replace(X=np.column_stack([dense(block.X), block.y, block.w, block.index]))


@dataclass(frozen=True)
class _Division:
    geometry: Geometry
    cuts: Cuts

    def __len__(self) -> int:
        return len(self.cuts)

    def assigned(self, records: Array, index: Array) -> Array:
        return self.cuts.assigned(self.geometry.chart(records), index)


def _outline(geometry: Geometry, region: MapRegion, checkable_share: float) -> Outline:
    tree = tree_of(geometry, geometry.chart(region.X))
    count = len(region.index)
    drawn = np.random.default_rng(count).choice(count, math.ceil(checkable_share * count), replace=False)
    isolated, sizes = loneliest(tree, CHECKED_ROWS[np.float64] // 4)
    checkable = np.append(drawn, isolated)
    coarse = np.argsort(-region.gaps, kind="stable")[:_COARSE_ROWS].copy()
    return Outline(
        corners=np.array([tree.lows[0], tree.highs[0]]),
        coarse=coarse,
        coarse_places=geometry.places(region.X[coarse]) * geometry.embedded_units,
        checkable=checkable,
        checkable_X=region.X[checkable],
        checkable_scale=region.scale[checkable],
        isolation=np.append(np.full(len(drawn), -1.0), sizes),
    )


def _region(
    runs: RegionRuns, geometry: Geometry, features: int, least_squares: LeastSquares, checkable_share: float
) -> tuple[MapRegion, Outline]:
    records = runs.read()
    records = records[fine_tree(geometry, geometry.chart(records)).order]  # near rows then lie near in memory
    X = np.ascontiguousarray(records[:, :features])
    scale = np.sqrt(records[:, -2])
    basis, left = least_squares.parts(X, records[:, features:-2])
    gaps = maximin_gaps(geometry.places(X) * geometry.embedded_units, SerialRunner().map)
    region = MapRegion(records[:, -1].astype(np.int64), X, scale, scale[:, None] * basis, scale[:, None] * left, gaps)
    return region, _outline(geometry, region, checkable_share)


def laid_out(
    context: Context,
    rounds: Rounds,
    rows: Rows,
    geometry: Geometry,
    cuts: Cuts,
    least_squares: LeastSquares,
    piece_rows: int,
) -> Layout:
    """Regroup the rows and make the regions, from the files of an earlier run as far as those go."""
    records = rows.map(_as_records, features=rows.features + rows.targets + 2)
    pieces = regrouped(context, rounds.folder / "pieces", records, _Division(geometry, cuts), piece_rows)
    count = int(pieces.region_sizes.sum())
    share = min(1.0, _CHECKABLE_ROWS / count)
    work = partial(
        _region, geometry=geometry, features=rows.features, least_squares=least_squares, checkable_share=share
    )
    with context.progress.stage("tree"):
        runs = ((pieces.runs(region),) for region in range(len(cuts)))
        regions, outlines = rounds.build("rows", (MapRegion, Outline), work, [], runs)
    return Layout(regions, outlines, count)

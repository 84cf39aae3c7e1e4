"""Regrouping records by region, out of core.

Each task sorts a *piece* of the input by region and writes it. A region's records are then one run of each piece, in
the order of the input, whatever the pieces are. A piece's index is written last, so the files are their own checkpoint.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from krr_dask._data.location import Location
from krr_dask._data.rows import Block, Rows, read_block
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._solvers.local.partition import Regions
from krr_dask._solvers.local.records import Layout
from krr_dask._solvers.local.row_files import RowFile
from krr_dask._tiles.base import spans
from krr_dask._types import Array
from krr_dask.errors import StorageError
from krr_dask.kernels._bound import BoundKernel

#: About the most values of places that are computed at a time.
_PLACED_VALUES = 1 << 18


@dataclass(frozen=True)
class Placing:
    """The way from records to their centred places."""

    kernel: BoundKernel
    layout: Layout
    regions: Regions

    def __call__(self, records: Array) -> Array:
        points = np.empty((len(records), len(self.regions.origin)), np.float32)
        for rows in spans(len(records), max(64, _PLACED_VALUES // points.shape[1])):
            points[rows] = self.regions.centred(self.kernel.places(records[rows, self.layout.X]))
        return points


@dataclass(frozen=True)
class _PieceIndex(Record):
    offsets: Array = stored("offsets")
    checksums: Array = stored("checksums")


def _sorted_by_region(blocks: Iterable[Block], placing: Placing) -> tuple[Array, Array]:
    """Return the records that have weight in the order of their regions, and where each region's begin."""
    records = []
    labels = []
    for block in blocks:
        has_weight = block.w > 0
        records.append(block.X if has_weight.all() else block.X[has_weight])
        index = block.index[has_weight]
        for rows in spans(len(index), 8192):
            labels.append(placing.regions.assigned(placing(records[-1][rows]), index[rows]))
    regions = np.concatenate([np.zeros(0, np.intp), *labels])
    positions = np.empty(len(regions), np.intp)
    positions[np.argsort(regions, kind="stable")] = np.arange(len(regions))
    ordered = np.empty((len(regions), placing.layout.input_width))
    for part, where in zip(records, np.split(positions, np.cumsum([len(part) for part in records])), strict=False):
        ordered[where] = part
    return ordered, np.append(0, np.bincount(regions, minlength=len(placing.regions)).cumsum())


def _write_piece(file: RowFile, parts: list[list], steps: tuple, placing: Placing) -> _PieceIndex:
    index_file = file.folder / "index.npz"
    try:
        index = _PieceIndex.from_state(index_file.read_arrays())
        if file.is_intact(index.offsets, index.checksums):
            return index
    except StorageError:
        pass
    records, offsets = _sorted_by_region((read_block(start, part, steps) for start, part in parts), placing)
    index = _PieceIndex(offsets, file.write(records, offsets))
    index_file.write_arrays(index.to_state())
    return index


@dataclass(frozen=True)
class RegionRuns:
    """Where one region's records lie: for each piece that has any, its name, and their start, stop and checksum."""

    folder: Location
    width: int
    pieces: list[str]
    runs: Array

    def read(self) -> Array:
        sizes = self.runs[:, 1] - self.runs[:, 0]
        records = np.empty((sizes.sum(), self.width))
        destinations = np.split(records, sizes.cumsum()[:-1])
        for name, (start, _, checksum), rows in zip(self.pieces, self.runs.tolist(), destinations, strict=False):
            RowFile(self.folder / name, self.width).read_into(rows, start, checksum)
        return records


@dataclass(frozen=True)
class Regrouped:
    """The pieces, with their offsets and checksums by piece and region."""

    folder: Location
    width: int
    pieces: Array
    offsets: Array
    checksums: Array

    @property
    def region_sizes(self) -> Array:
        return np.diff(self.offsets, axis=1).sum(axis=0)

    def runs(self, region: int) -> RegionRuns:
        runs = np.column_stack([self.offsets[:, region : region + 2], self.checksums[:, region]])
        has_rows = runs[:, 1] > runs[:, 0]
        return RegionRuns(self.folder, self.width, self.pieces[has_rows].tolist(), runs[has_rows])


def regrouped(context: Context, folder: Location, records: Rows, placing: Placing, piece_rows: int) -> Regrouped:
    """Write the pieces that the folder lacks. Each has whole blocks, and about ``piece_rows`` records."""
    firsts = np.flatnonzero(np.diff(records.offsets[:-1] // piece_rows, prepend=-1))
    bounds = list(zip(firsts.tolist(), [*firsts[1:].tolist(), len(records.parts)], strict=True))
    names = [f"{first}-{stop}" for first, stop in bounds]
    width = placing.layout.input_width
    shared = context.runner.share(placing)
    tasks = (
        (
            RowFile(folder / name, width),
            [[int(records.offsets[number]), records.parts[number]] for number in range(*blocks)],
            records.steps,
            shared,
        )
        for name, blocks in zip(names, bounds, strict=True)
    )
    indexes = []
    with context.progress.stage("regrouping"):
        for index in context.runner.stream(_write_piece, tasks):
            indexes.append(index)
            context.progress.update(f"piece {len(indexes):,} of {len(names):,}", len(indexes) / len(names))
    offsets = np.array([index.offsets for index in indexes])
    return Regrouped(folder, width, np.array(names), offsets, np.array([index.checksums for index in indexes]))

"""Regrouping records by region, out of core.

Each task sorts a *piece* of the input by region and writes it. A region's records are then one run of each piece, in
the order of the input, whatever the pieces are. A piece's index is written last, so the files are their own checkpoint.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from krr_dask._data.location import Location
from krr_dask._data.row_files import RowFile
from krr_dask._data.rows import Block, Rows, read_block
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._tiles.base import spans
from krr_dask._types import Array
from krr_dask.errors import StorageError


class Division(Protocol):
    """A rule that gives each record a region."""

    def __len__(self) -> int:
        """Return the number of regions."""

    def assigned(self, records: Array, index: Array) -> Array:
        """Return the region of each record, given also its position among all the rows."""


@dataclass(frozen=True)
class _PieceIndex(Record):
    offsets: Array = stored("offsets")
    checksums: Array = stored("checksums")


def _sorted_by_region(blocks: Iterable[Block], division: Division, width: int) -> tuple[Array, Array]:
    """Return the records that have weight in the order of their regions, and where each region's begin."""
    records = []
    labels = []
    for block in blocks:
        has_weight = block.w > 0
        records.append(block.X if has_weight.all() else block.X[has_weight])
        index = block.index[has_weight]
        for rows in spans(len(index), 8192):
            labels.append(division.assigned(records[-1][rows], index[rows]))
    regions = np.concatenate([np.zeros(0, np.intp), *labels])
    positions = np.empty(len(regions), np.intp)
    positions[np.argsort(regions, kind="stable")] = np.arange(len(regions))
    ordered = np.empty((len(regions), width))
    for part, where in zip(records, np.split(positions, np.cumsum([len(part) for part in records])), strict=False):
        ordered[where] = part
    return ordered, np.append(0, np.bincount(regions, minlength=len(division)).cumsum())


def _write_piece(file: RowFile, parts: list[list], steps: tuple, division: Division) -> _PieceIndex:
    index_file = file.folder / "index.npz"
    try:
        index = _PieceIndex.from_state(index_file.read_arrays())
        if file.is_intact(index.offsets, index.checksums):
            return index
    except StorageError:
        pass
    blocks = (read_block(start, part, steps) for start, part in parts)
    records, offsets = _sorted_by_region(blocks, division, file.width)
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


def regrouped(context: Context, folder: Location, records: Rows, division: Division, piece_rows: int) -> Regrouped:
    """Write the pieces that the folder lacks. Each has whole blocks, and about ``piece_rows`` records."""
    firsts = np.flatnonzero(np.diff(records.offsets[:-1] // piece_rows, prepend=-1))
    bounds = list(zip(firsts.tolist(), [*firsts[1:].tolist(), len(records.parts)], strict=True))
    names = [f"{records.offsets[first]}-{records.offsets[stop]}" for first, stop in bounds]
    width = records.features
    shared = context.runner.share(division)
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

"""A symmetric matrix that is read a piece at a time, along its own chunks."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from krr_dask._data import graphs
from krr_dask._data.arrays import GraphBlock, is_dask
from krr_dask._data.rows import Deferred, Rows, as_float, dense, even_offsets, loaded
from krr_dask._types import Array

#: Chunks are joined into pieces of about this many entries, since each read has a cost of its own.
_PIECE_ENTRIES = 1 << 20


@dataclass(frozen=True)
class _Region(Deferred):
    array: Any
    rows: slice
    columns: slice

    def load(self) -> Any:
        return self.array[self.rows, self.columns]


@dataclass(frozen=True)
class _Band(Deferred):
    rows: Rows

    def load(self) -> Any:
        return self.rows.block(0).X


def read_piece(piece: Any) -> Array:
    return as_float(dense(loaded(piece)))


def piece_shape(array: Any) -> tuple[int, int]:
    """Return the sides of a piece of whole chunks."""
    sides = array.chunksize if is_dask(array) else getattr(array, "chunks", (1, array.shape[1]))
    height, width = np.minimum(sides, array.shape)
    if height == width:
        height = width = height * max(1, int(_PIECE_ENTRIES**0.5 / height))
    width *= max(1, int(_PIECE_ENTRIES**0.5 / width))
    height *= max(1, int(_PIECE_ENTRIES / (height * width)))
    return int(height), int(width)


def _slices(offsets: Array) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(offsets.tolist())]


def _by_piece(index: Array, offsets: Array) -> Iterator[tuple[int, Array, Array]]:
    """Yield each piece that holds some of these positions, with their places among them and within it."""
    owners = np.searchsorted(offsets, index, side="right") - 1
    for owner in np.unique(owners):
        places = np.flatnonzero(owners == owner)
        yield owner, places, index[places] - offsets[owner]


@dataclass(frozen=True)
class StoredMatrix:
    """A grid of pieces, which begin at these rows and columns."""

    row_offsets: Array
    column_offsets: Array
    pieces: list[list[Any]]

    @classmethod
    def of(cls, array: Any) -> "StoredMatrix":
        """Divide a Zarr, Dask, NumPy or SciPy array."""
        shape = piece_shape(array)
        rows, columns = (even_offsets(size, step) for size, step in zip(array.shape, shape, strict=True))
        if not is_dask(array):
            return cls(rows, columns, [[_Region(array, i, j) for j in _slices(columns)] for i in _slices(rows)])
        array = array.rechunk(shape)
        graph = dict(array.__dask_graph__())
        keys = array.__dask_keys__()
        return cls(rows, columns, [[GraphBlock(graphs.culled(graph, [key]), key) for key in line] for line in keys])

    @classmethod
    def of_rows(cls, rows: Rows) -> "StoredMatrix":
        """Take each block of the rows' features for a piece."""
        alone = (rows.replace(parts=[part], offsets=rows.offsets[i : i + 2]) for i, part in enumerate(rows.parts))
        return cls(rows.offsets, np.array([0, rows.features]), [[_Band(block)] for block in alone])

    @property
    def width(self) -> int:
        return int(self.column_offsets[-1])

    @property
    def piece_entries(self) -> int:
        return int(np.diff(self.row_offsets).max() * np.diff(self.column_offsets).max())

    @property
    def has_square_grid(self) -> bool:
        """Whether each piece above the diagonal mirrors one below it."""
        return np.array_equal(self.row_offsets, self.column_offsets)

    def placed(self, lower: bool = False) -> list[tuple[Any, slice, slice]]:
        """Return the pieces with their rows and columns. With ``lower``, those that mirror another are left out."""
        skips = lower and self.has_square_grid
        return [
            (self.pieces[i][j], rows, columns)
            for i, rows in enumerate(_slices(self.row_offsets))
            for j, columns in enumerate(_slices(self.column_offsets))
            if j <= i or not skips
        ]

    def _entries_read(self, rows: Array, columns: Array) -> int:
        pairs = (rows, self.row_offsets), (columns, self.column_offsets)
        sides = [sum(offsets[i + 1] - offsets[i] for i, *_ in _by_piece(index, offsets)) for index, offsets in pairs]
        return int(sides[0] * sides[1])

    def take(self, rows: Array, columns: Array) -> Array:
        """Return the entries at these rows and columns, from the mirrored ones if those take less reading."""
        if self._entries_read(columns, rows) < self._entries_read(rows, columns):
            return np.ascontiguousarray(self.take(columns, rows).T)
        out = np.empty((len(rows), len(columns)))
        for i, row_places, rows_within in _by_piece(rows, self.row_offsets):
            for j, column_places, columns_within in _by_piece(columns, self.column_offsets):
                values = read_piece(self.pieces[i][j])
                out[np.ix_(row_places, column_places)] = values[np.ix_(rows_within, columns_within)]
        return out

    def diagonal(self, index: Array) -> Array:
        out = np.empty(len(index))
        for i, places, rows_within in _by_piece(index, self.row_offsets):
            for j, among, columns_within in _by_piece(index[places], self.column_offsets):
                out[places[among]] = read_piece(self.pieces[i][j])[rows_within[among], columns_within]
        return out

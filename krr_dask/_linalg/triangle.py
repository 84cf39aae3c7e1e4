"""A lower triangular matrix in square tiles, each held in memory, or in a checksummed file, or both."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy.linalg import solve_triangular

from krr_dask._data.location import Location
from krr_dask._linalg.tile_files import TileBuffer
from krr_dask._types import Array, Precision, Stream
from krr_dask.errors import StorageError


@dataclass(frozen=True)
class TiledTriangle:
    """The tiles (i, j) with ``i >= j``. Each is written once, whole, so a task that is run twice does no harm."""

    order: int
    side: int
    precision: Precision
    folder: Location
    #: The bytes of tiles that stay in this process, and whether those get a file too.
    room: float
    filed: bool
    _held: dict[tuple[int, int], Array] = field(default_factory=dict, repr=False, compare=False)

    @property
    def count(self) -> int:
        """The number of tiles along a side."""
        return -(-self.order // self.side)

    def span(self, i: int) -> slice:
        """Return the rows that the i-th row of tiles covers."""
        return slice(i * self.side, min((i + 1) * self.side, self.order))

    def _shape(self, i: int, j: int) -> tuple[int, int]:
        return min(self.side, self.order - i * self.side), min(self.side, self.order - j * self.side)

    def _bytes_through(self, i: int, j: int) -> int:
        """Return the bytes of all tiles up to and including (i, j), counted row by row."""
        entries = self.side**2 * i * (i + 1) // 2 + self._shape(i, j)[0] * self.span(j).stop
        return entries * np.dtype(self.precision).itemsize

    @property
    def held_bytes(self) -> float:
        return min(self.room, self._bytes_through(self.count - 1, self.count - 1))

    def for_workers(self) -> "TiledTriangle":
        """Return the same matrix, known by its files alone."""
        return dataclasses.replace(self, room=0, _held={})

    def _file(self, i: int, j: int) -> Location:
        return self.folder / f"{i}.{j}"

    def put(self, i: int, j: int, values: Array) -> None:
        """Keep a tile: in memory if there is room, and in a file with its CRC32C if not, or if all are ``filed``."""
        holds = self._bytes_through(i, j) <= self.room
        if holds:
            self._held[i, j] = values
        if self.filed or not holds:
            buffer = TileBuffer(self._shape(i, j), self.precision)
            buffer.values[:] = values
            buffer.write(self._file(i, j))

    def find(self, i: int, j: int) -> Array | None:
        """Return a tile, which must not be changed, or None if it is missing or damaged."""
        if (values := self._held.get((i, j))) is not None:
            return values
        buffer = TileBuffer(self._shape(i, j), self.precision)
        if not buffer.read(self._file(i, j)):
            return None
        if self._bytes_through(i, j) <= self.room:
            self._held[i, j] = buffer.values
        return buffer.values

    def tile(self, i: int, j: int) -> Array:
        """Return a tile, or raise ``StorageError`` if it is missing or damaged."""
        if (values := self.find(i, j)) is None:
            raise StorageError(
                f"The scratch file {self._file(i, j)} is missing or damaged. Check that every worker sees this "
                "storage, then run again: what is missing is rebuilt."
            )
        return values

    def drop(self, chosen: Callable[[int, int], bool]) -> None:
        """Remove the tiles (i, j) for which ``chosen`` is true, from memory and from storage."""
        for place in [place for place in self._held if chosen(*place)]:
            del self._held[place]
        for name in self.folder.names():
            # A hidden file is a write that a kill cut short.
            if name.startswith(".") or chosen(*map(int, name.split("."))):
                (self.folder / name).remove()

    def diagonal(self) -> Array:
        return np.concatenate([self.tile(i, i).diagonal().copy() for i in range(self.count)])

    def _times(self, i: int, j: int, vectors: Array, transposed: bool) -> Array:
        tile = self.tile(i, j)
        return (vectors.T @ tile).T if transposed else tile @ vectors

    def transposed_product(self, stream: Stream, vectors: Array) -> Array:
        """Return ``L' vectors``."""
        out = np.zeros(vectors.shape)
        for j in range(self.count):
            for part in stream(self._times, ((i, j, vectors[self.span(i)], True) for i in range(j, self.count))):
                out[self.span(j)] += part
        return out

    def solve(self, stream: Stream, right: Array, transposed: bool = False) -> Array:
        """Return ``L^-1 right``, or ``L^-T right`` if ``transposed``, reading each tile once."""
        # Columns of unit size stay within the range of float32.
        scale = np.maximum(np.abs(right).max(axis=0), 1e-300)
        out: Array = np.ascontiguousarray(right / scale, self.precision)
        for i in reversed(range(self.count)) if transposed else range(self.count):
            block = out[self.span(i)]
            if transposed:
                tasks = [(k, i, out[self.span(k)], True) for k in range(i + 1, self.count)]
            else:
                tasks = [(i, k, out[self.span(k)], False) for k in range(i)]
            for part in stream(self._times, tasks):
                block -= part
            block[:] = solve_triangular(self.tile(i, i), block, lower=True, trans=int(transposed), check_finite=False)
        return out * scale

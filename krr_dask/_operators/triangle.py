"""Operators that work through the lower triangle of tiles, sharing it out among tasks."""

import math
from abc import abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol

import numpy as np

from krr_dask._operators.base import Operator
from krr_dask._runtime.passes import task_count
from krr_dask._tiles.base import Tile, spans
from krr_dask._types import Array, Matrix, Precision

#: A product in T tasks moves about n√T entries of its vectors, so on a cluster T grows with the work only once a lost
#: task would cost more than these seconds.
_CLUSTER_TASKS_PER_THREAD, _CLUSTER_TASK_SECONDS = 4, 15.0
#: A block as a task reaches it, and the rows of it that take part.
Handle = tuple[Any, Array | None]
#: The rows of some vectors that belong to each of some blocks.
Parts = dict[int, Array]
#: Workers fetch a product's vectors from each other in runs of about this size.
_RUN_BYTES = 1 << 20


class Tiles(Protocol):
    """A source of tiles (i, j) with ``i >= j``, which is sent to each task."""

    def __call__(self, i: int, j: int, rows: Handle, columns: Handle) -> Tile: ...


def _morton(pair: tuple[int, int]) -> int:
    """Return a tile's position along the Z-order (Morton) curve, which interleaves the bits of i and j."""
    return int(f"{pair[0]:b}", 4) * 2 + int(f"{pair[1]:b}", 4)


def _by_number(tiles: Tiles, handles: list[list[Any]]) -> Callable[[int, int], Tile]:
    blocks = {number: (block, keep) for number, block, keep in handles}
    return lambda i, j: tiles(i, j, blocks[i], blocks[j])


def _product_task(tiles: Tiles, handles: list[list[Any]], pairs: Array, parts: list[Parts]) -> Parts:
    tile = _by_number(tiles, handles)
    vectors = ChainMap(*parts)
    out = {number: np.zeros(vectors[number].shape) for number, *_ in handles}
    for i, j in pairs.tolist():
        if i == j:
            out[i] += tile(i, j).symmetric_product(vectors[i])
        else:
            forward, backward = tile(i, j).products(vectors[j], vectors[i])
            out[i] += forward
            out[j] += backward
    return out


def _added(first: Parts, second: Parts) -> Parts:
    return first | {number: first[number] + part if number in first else part for number, part in second.items()}


def _tile_task(tiles: Tiles, handles: list[list[Any]], i: int, j: int) -> Array:
    return _by_number(tiles, handles)(i, j).matrix()


class TiledOperator(Operator):
    """An operator that uses each tile of the lower triangle for both halves of the symmetric matrix."""

    #: The work in a tile on the diagonal, over that in any other.
    _DIAGONAL_SHARE: ClassVar[float]

    @abstractmethod
    def _tiles(self, precision: Precision) -> Tiles: ...

    def _pairs(self) -> list[tuple[int, int]]:
        # Along a Z curve, a run of tiles touches few blocks, so little of each vector goes to each task.
        occupied = self.rows.occupied
        return sorted(((i, j) for i in occupied for j in occupied if j <= i), key=_morton)

    def _groups(self, seconds: float) -> Iterator[Array]:
        """Cut the tiles into runs of equal work, one for each task of a product that takes so long on one core."""
        pairs = np.array(self._pairs())
        sizes = np.diff(self.rows.offsets)
        runner = self.rows.tasks
        work = sizes[pairs].prod(axis=1) * np.where(pairs[:, 0] == pairs[:, 1], self._DIAGONAL_SHARE, 1)
        each = max(_CLUSTER_TASKS_PER_THREAD, math.ceil(seconds / runner.threads / _CLUSTER_TASK_SECONDS))
        most = min(len(pairs), each * runner.threads) if runner.remote else len(pairs)
        owner = ((np.cumsum(work) - work / 2) * task_count(seconds, runner.threads, most) / work.sum()).astype(int)
        return iter(np.split(pairs, np.flatnonzero(np.diff(owner)) + 1))

    def _shared(self, parts: Parts) -> dict[int, Any]:
        """Share the vectors' parts with the workers in runs, and return for each block the run that holds its part."""
        numbers = list(parts)
        shared = dict[int, Any]()
        for run in spans(len(numbers), max(1, _RUN_BYTES // max(part.nbytes for part in parts.values()))):
            shared |= dict.fromkeys(numbers[run], self.rows.tasks.share({i: parts[i] for i in numbers[run]}))
        return shared

    def product(self, vectors: Array, precision: Precision = np.float64) -> Array:
        out = np.zeros(vectors.shape)
        slices = self.rows.slices
        tiles = self._tiles(precision)
        if out.size == 0:
            return out
        runner = self.rows.tasks
        parts = {i: vectors[slices[i]] for i in self.rows.occupied}
        # Where the workers have room, the driver sends the vectors once and receives a few sums, however many they are.
        pooled = runner.pools(4 * vectors.nbytes)
        runs = self._shared(parts) if pooled else {i: {i: part} for i, part in parts.items()}

        def task(pairs: Array) -> tuple:
            numbers = np.unique(pairs).tolist()
            return tiles, self.rows.handles(numbers), pairs, list({id(runs[i]): runs[i] for i in numbers}.values())

        tasks = map(task, self._groups(self.pass_seconds(precision, vectors.shape[1])))
        totals = runner.subtotals(_product_task, tasks, _added) if pooled else runner.stream(_product_task, tasks)
        for total in totals:
            for number, values in total.items():
                out[slices[number]] += values
        return out

    def cross(self, X: Matrix, vectors: Array) -> Array:
        out = np.zeros((X.shape[0], vectors.shape[1]))
        for number, block_rows in enumerate(self.rows.slices):
            Z = self.rows.block(number)
            for rows in spans(Z.shape[0], 8192):
                out += self.kernel.tile(X, Z[rows]).product(vectors[block_rows][rows])
        return out

    def matrix(self) -> Array:
        rows = self.rows
        pairs = self._pairs()
        tiles = self._tiles(np.float64)
        out = np.empty((rows.count, rows.count))
        slices = rows.slices
        tasks = ((tiles, rows.handles(sorted({i, j})), i, j) for i, j in pairs)
        for (i, j), tile in zip(pairs, rows.tasks.stream(_tile_task, tasks), strict=True):
            out[slices[j], slices[i]] = tile.T
            out[slices[i], slices[j]] = tile
        return out

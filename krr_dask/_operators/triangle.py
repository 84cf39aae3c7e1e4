"""Operators that work through the lower triangle of tiles, sharing it out among tasks."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol

import numpy as np

from krr_dask._operators.base import EXACT, Operator
from krr_dask._runtime.passes import task_count
from krr_dask._tiles.base import Tile, spans
from krr_dask._types import Array, Matrix

#: A product in T tasks moves about n√T entries of its vectors, so on a cluster T grows with the work only once a lost
#: task would cost more than these seconds.
_CLUSTER_TASKS_PER_THREAD, _CLUSTER_TASK_SECONDS = 4, 15.0
#: A block as a task reaches it, and the rows of it that take part.
Handle = tuple[Any, Array | None]


class Tiles(Protocol):
    """Goes to each task, and gives tile (i, j) with ``i >= j``."""

    def __call__(self, i: int, j: int, rows: Handle, columns: Handle) -> Tile: ...


def _morton(pair: tuple[int, int]) -> int:
    return int(f"{pair[0]:b}", 4) * 2 + int(f"{pair[1]:b}", 4)


def _by_number(tiles: Tiles, handles: list[list[Any]]) -> Callable[[int, int], Tile]:
    blocks = {number: (block, keep) for number, block, keep in handles}
    return lambda i, j: tiles(i, j, blocks[i], blocks[j])


def _product_task(tiles: Tiles, handles: list[list[Any]], pairs: Array, vectors: dict[int, Array]) -> dict[int, Array]:
    tile, out = _by_number(tiles, handles), {number: np.zeros(vector.shape) for number, vector in vectors.items()}
    for i, j in pairs.tolist():
        if i == j:
            out[i] += tile(i, j).symmetric_product(vectors[i])
        else:
            forward, backward = tile(i, j).products(vectors[j], vectors[i])
            out[i] += forward
            out[j] += backward
    return out


def _tile_task(tiles: Tiles, handles: list[list[Any]], i: int, j: int) -> Array:
    return _by_number(tiles, handles)(i, j).matrix()


class Triangle(Operator):
    #: The work in a tile on the diagonal, over that in any other.
    _DIAGONAL_SHARE: ClassVar[float]

    @abstractmethod
    def _tiles(self, accuracy: float) -> Tiles: ...

    def _pairs(self) -> list[tuple[int, int]]:
        # Along a Z curve, a run of tiles touches few blocks, so little of each vector goes to each task.
        occupied = self.rows.occupied
        return sorted(((i, j) for i in occupied for j in occupied if j <= i), key=_morton)

    def _groups(self, seconds: float) -> Iterator[Array]:
        pairs, sizes, runner = np.array(self._pairs()), np.diff(self.rows.offsets), self.rows.tasks
        work = sizes[pairs].prod(axis=1) * np.where(pairs[:, 0] == pairs[:, 1], self._DIAGONAL_SHARE, 1)
        each = max(_CLUSTER_TASKS_PER_THREAD, math.ceil(seconds / runner.threads / _CLUSTER_TASK_SECONDS))
        most = min(len(pairs), each * runner.threads) if runner.remote else len(pairs)
        owner = ((np.cumsum(work) - work / 2) * task_count(seconds, runner.threads, most) / work.sum()).astype(int)
        return iter(np.split(pairs, np.flatnonzero(np.diff(owner)) + 1))

    def product(self, vectors: Array, accuracy: float = EXACT) -> Array:
        out, slices, tiles = np.zeros(vectors.shape), self.rows.slices, self._tiles(accuracy)
        if out.size == 0:
            return out

        def task(pairs: Array) -> tuple:
            numbers = np.unique(pairs).tolist()
            return tiles, self.rows.handles(numbers), pairs, {i: vectors[slices[i]] for i in numbers}

        groups = self._groups(self.pass_seconds(accuracy, vectors.shape[1]))
        for part in self.rows.tasks.stream(_product_task, map(task, groups)):
            for number, values in part.items():
                out[slices[number]] += values
        return out

    def cross(self, X: Matrix, vectors: Array) -> Array:
        out = np.zeros((X.shape[0], vectors.shape[1]))
        for number, own in enumerate(self.rows.slices):
            Z = self.rows.block(number)
            for rows in spans(Z.shape[0], 8192):
                out += self.kernel.tile(X, Z[rows]).product(vectors[own][rows])
        return out

    def matrix(self) -> Array:
        rows, pairs, tiles = self.rows, self._pairs(), self._tiles(EXACT)
        out, slices = np.empty((rows.count, rows.count)), rows.slices
        tasks = ((tiles, rows.handles(sorted({i, j})), i, j) for i, j in pairs)
        for (i, j), tile in zip(pairs, rows.tasks.stream(_tile_task, tasks), strict=True):
            out[slices[j], slices[i]] = tile.T
            out[slices[i], slices[j]] = tile
        return out

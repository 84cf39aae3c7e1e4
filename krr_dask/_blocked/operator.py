"""The kernel matrix of the training rows as an operator, over stored or recomputed tiles."""

import dataclasses
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from krr_dask._blocked.passes import join, over_blocks, task_count
from krr_dask._blocked.tile_store import TileStore
from krr_dask._data.location import Location
from krr_dask._data.rows import Block, Deferred, Rows, even_offsets, loaded, stack
from krr_dask._runtime.context import Context
from krr_dask._runtime.runner import Runner
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix, Precision
from krr_dask.kernels import Kernel

#: Reading one stored entry from the page cache, checking it and multiplying by it.
READ_SECONDS = 4e-9
#: The time of a float32 entry over that of a float64 one.
FLOAT32_SHARE = 0.45
#: A product in T tasks moves about n√T entries of its vectors, so on a cluster T must not grow with the work.
_CLUSTER_TASKS_PER_THREAD = 4


@dataclass(frozen=True)
class _Spilled(Deferred):
    file: Location

    def load(self) -> Matrix:
        return self.file.read_arrays()["X"]


def hash_rows(hasher: Any, X: Matrix) -> None:
    for array in (
        (X.data, X.indices.astype(np.int64), np.diff(X.indptr).astype(np.int64)) if sparse.issparse(X) else (X,)
    ):
        hasher.update(np.ascontiguousarray(array))


@dataclass(frozen=True)
class Collected:
    """The rows cut into equal blocks for the exact solvers, with their labels on the driver."""

    blocks: list[Any]
    offsets: Array
    labels: Block
    #: A digest of the features alone.
    content: str


def collect(context: Context, rows: Rows, block_rows: int, spill: Location | None) -> Collected:
    """Recut the rows through the driver, one block at a time. With ``spill``, the blocks go to files."""
    blocks: list[Any] = []
    labels, waiting, hasher = list[Block](), list[Matrix](), hashlib.sha256()

    def emit(X: Matrix) -> None:
        hash_rows(hasher, X)
        if spill is not None:
            file = spill / f"rows-{block_rows}-{len(blocks)}.npz"
            file.write_arrays({"X": X})
            X = _Spilled(file)
        blocks.append(X)

    local = dataclasses.replace(context, runner=context.runner.local) if rows.in_memory else context
    for _, (block,) in over_blocks(local, rows, list):
        labels.append(block.without_features())
        X = block.X
        while (missing := block_rows - sum(part.shape[0] for part in waiting)) <= X.shape[0]:
            emit(stack([*waiting, X[:missing]]))
            waiting, X = [], X[missing:]
        if X.shape[0]:
            waiting.append(X)
    if waiting:
        emit(stack(waiting))
    offsets = even_offsets(rows.count, block_rows)
    return Collected(blocks, offsets, join(labels), hasher.hexdigest())


def select(block: Any, keep: Array | None) -> Matrix:
    X = loaded(block)
    return X if keep is None else X[keep]


def _morton(pair: tuple[int, int]) -> int:
    return int(f"{pair[0]:b}", 4) * 2 + int(f"{pair[1]:b}", 4)


class _Tiles:
    """The tiles of one task. Blocks are read only if a tile has to be computed."""

    def __init__(self, kernel: Kernel, store: TileStore | None, blocks: list[list[Any]]) -> None:
        self._kernel, self._store = kernel, store
        self._blocks = {number: (block, keep) for number, block, keep in blocks}

    def recomputed(self, i: int, j: int, precision: Precision) -> Any:
        X = select(*self._blocks[i])
        return self._kernel._tile(X, X if i == j else select(*self._blocks[j]), precision)

    def matrix(self, i: int, j: int) -> Array:
        if self._store is None:
            return self.recomputed(i, j, np.float64).matrix()
        (X, rows), (Z, columns) = self._blocks[i], self._blocks[j]
        tile = self._store.tile(i, j, lambda: self._kernel._tile(loaded(X), loaded(Z)).matrix())
        return tile if rows is None else tile[np.ix_(rows, columns)]


def _product_task(
    kernel: Kernel,
    store: TileStore | None,
    blocks: list[list[Any]],
    pairs: Array,
    vectors: dict[int, Array],
    precision: Precision,
) -> dict[int, Array]:
    tiles = _Tiles(kernel, store, blocks)
    out = {number: np.zeros(vector.shape) for number, vector in vectors.items()}
    for i, j in pairs.tolist():
        if store is not None:
            tile = tiles.matrix(i, j)
            out[i] += tile @ vectors[j]
            if i != j:
                out[j] += (vectors[i].T @ tile).T
        elif i == j:
            out[i] += tiles.recomputed(i, j, precision).symmetric_product(vectors[i])
        else:
            forward, backward = tiles.recomputed(i, j, precision).products(vectors[j], vectors[i])
            out[i] += forward
            out[j] += backward
    return out


def _columns_task(kernel: Kernel, block: Any, Z: Matrix, values: Array) -> Array:
    return kernel._tile(loaded(block), Z).product(values)


def _tile_task(kernel: Kernel, store: TileStore | None, blocks: list[list[Any]], i: int, j: int) -> Array:
    tile = _Tiles(kernel, store, blocks).matrix(i, j)
    return tile if store is None else tile.copy()


@dataclass(frozen=True)
class KernelOperator:
    """K for some or all of the training rows. Only the lower triangle of tiles is ever made."""

    runner: Runner
    kernel: Kernel
    #: Each block as the driver reaches it, and as the runner's tasks do.
    blocks: list[Any]
    shared: list[Any]
    #: The rows of each block that take part; None for all.
    keep: list[Array | None]
    offsets: Array
    entry_seconds: float
    store: TileStore | None = None

    @classmethod
    def in_memory(cls, runner: Runner, kernel: Kernel, X: Matrix, block_rows: int) -> "KernelOperator":
        blocks = [X[rows] for rows in spans(X.shape[0], block_rows)]
        shared, offsets = list(map(runner.share, blocks)), even_offsets(X.shape[0], block_rows)
        return cls(runner, kernel, blocks, shared, [None] * len(blocks), offsets, kernel._entry_seconds(X.shape[1]))

    @property
    def count(self) -> int:
        return int(self.offsets[-1])

    @property
    def slices(self) -> list[slice]:
        return [slice(*bounds) for bounds in pairwise(self.offsets.tolist())]

    @property
    def occupied(self) -> list[int]:
        return np.flatnonzero(np.diff(self.offsets)).tolist()

    def restricted(self, mask: Array) -> "KernelOperator":
        """The operator on the rows where ``mask`` is true. Call it on the whole operator."""
        if mask.all():
            return self
        keep = [np.flatnonzero(mask[rows]) for rows in self.slices]
        return dataclasses.replace(self, keep=list(keep), offsets=np.cumsum([0, *map(len, keep)]))

    def on_driver(self) -> "KernelOperator":
        return dataclasses.replace(self, runner=self.runner.local, shared=self.blocks)

    def rows(self, index: Array) -> Matrix:
        """The features of the rows at these sorted positions."""
        owners = np.searchsorted(self.offsets, index, side="right") - 1
        return stack(
            [select(self.blocks[i], self.keep[i])[index[owners == i] - self.offsets[i]] for i in np.unique(owners)]
        )

    def pass_seconds(self, precision: Precision = np.float64, columns: int = 1) -> float:
        """The rough work in one product, on one core."""
        entry = self.entry_seconds + 0.15e-9 * columns
        if self.store is not None:
            entry = READ_SECONDS + 0.15e-9 * columns
        elif precision is np.float32:
            entry *= FLOAT32_SHARE
        return self.count**2 / 2 * entry

    def _handles(self, numbers: list[int]) -> list[list[Any]]:
        return [[number, self.shared[number], self.keep[number]] for number in numbers]

    def _pairs(self) -> list[tuple[int, int]]:
        # Along a Z curve, a run of tiles touches few blocks, so little of each vector goes to each task.
        occupied = self.occupied
        return sorted(((i, j) for i in occupied for j in occupied if j <= i), key=_morton)

    def _groups(self, seconds: float) -> Iterator[Array]:
        pairs, sizes = np.array(self._pairs()), np.diff(self.offsets)
        work = (
            sizes[pairs[:, 0]]
            * sizes[pairs[:, 1]]
            * np.where((pairs[:, 0] == pairs[:, 1]) & (self.store is None), 0.55, 1)
        )
        threads = self.runner.threads
        most = min(len(pairs), _CLUSTER_TASKS_PER_THREAD * threads) if self.runner.remote else len(pairs)
        count = task_count(seconds, threads, most)
        owner = ((np.cumsum(work) - work / 2) * count / work.sum()).astype(int)
        return iter(np.split(pairs, np.flatnonzero(np.diff(owner)) + 1))

    def product(self, vectors: Array, precision: Precision = np.float64) -> Array:
        """``K @ vectors``, summed in float64 in a fixed order."""
        out, slices = np.zeros(vectors.shape), self.slices
        if out.size == 0:
            return out

        def task(pairs: Array) -> tuple:
            numbers = np.unique(pairs).tolist()
            return (
                self.kernel,
                self.store,
                self._handles(numbers),
                pairs,
                {i: vectors[slices[i]] for i in numbers},
                precision,
            )

        for part in self.runner.stream(
            _product_task, map(task, self._groups(self.pass_seconds(precision, vectors.shape[1])))
        ):
            for number, values in part.items():
                out[slices[number]] += values
        return out

    def columns_product(self, index: Array, values: Array) -> Array:
        """``K[:, index] @ values`` for sorted positions, from recomputed entries. Call it on the whole operator."""
        out = np.zeros((self.count, values.shape[1]))
        for part in spans(len(index), int(self.offsets[1])):
            Z = self.runner.share(self.rows(index[part]))
            out += np.vstack(
                self.runner.map(_columns_task, ((self.kernel, block, Z, values[part]) for block in self.shared))
            )
        return out

    def matrix(self) -> Array:
        """The whole matrix, on the driver."""
        out, slices, pairs = np.empty((self.count, self.count)), self.slices, self._pairs()
        tasks = ((self.kernel, self.store, self._handles(sorted({i, j})), i, j) for i, j in pairs)
        for (i, j), tile in zip(pairs, self.runner.stream(_tile_task, tasks), strict=True):
            out[slices[j], slices[i]] = tile.T
            out[slices[i], slices[j]] = tile
        return out

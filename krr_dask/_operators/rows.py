"""The rows that a kernel matrix is made from, in blocks that tasks can reach."""

import dataclasses
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._data.rows import Block, Deferred, Rows, even_offsets, loaded, stack
from krr_dask._formats.identity import hash_rows
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import join, over_blocks
from krr_dask._runtime.runner import Runner
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix

#: The most blocks in one task of a pass that is linear in the rows.
_SHARD_BLOCKS = 16


@dataclass(frozen=True)
class _Spilled(Deferred):
    file: Location

    def load(self) -> Matrix:
        return self.file.read_arrays()["X"]


@dataclass(frozen=True)
class _Features(Deferred):
    rows: Rows
    number: int

    def load(self) -> Matrix:
        return self.rows.block(self.number).X


def select(block: Any, keep: Array | None) -> Matrix:
    """Load a block, and return its rows at the positions ``keep``, or all of them if that is None."""
    X = loaded(block)
    return X if keep is None else X[keep]


@dataclass(frozen=True)
class RowStore:
    """The features of some rows, in blocks, and the runner whose tasks work on them."""

    #: Each block as this process reaches it, and as the tasks of ``runner`` do.
    blocks: list[Any]
    shared: list[Any]
    #: The rows of each block that take part; None for all.
    keep: list[Array | None]
    offsets: Array
    #: None for a model's centres, which are used inside a task.
    runner: Runner | None = None
    #: A digest of the features, if they were collected.
    content: str = ""

    @classmethod
    def of(cls, rows: Rows) -> "RowStore":
        blocks = [_Features(rows, number) for number in range(len(rows.parts))]
        return cls(blocks, blocks, [None] * len(blocks), rows.offsets)

    @classmethod
    def in_memory(cls, runner: Runner, X: Matrix, block_rows: int) -> "RowStore":
        blocks = [X[rows] for rows in spans(X.shape[0], block_rows)]
        offsets = even_offsets(X.shape[0], block_rows)
        return cls(blocks, list(map(runner.share, blocks)), [None] * len(blocks), offsets, runner)

    @property
    def tasks(self) -> Runner:
        assert self.runner is not None
        return self.runner

    @property
    def count(self) -> int:
        return int(self.offsets[-1])

    @property
    def slices(self) -> list[slice]:
        return [slice(*bounds) for bounds in pairwise(self.offsets.tolist())]

    @property
    def occupied(self) -> list[int]:
        """The numbers of the blocks that have any rows taking part."""
        return np.flatnonzero(np.diff(self.offsets)).tolist()

    def shards(self) -> list[list[int]]:
        """Return the occupied blocks in runs, one for each task. A cluster's tasks are dear, so it gets few."""
        numbers = self.occupied
        threads = self.tasks.threads
        count = threads * -(-len(numbers) // (threads * _SHARD_BLOCKS)) if self.tasks.remote else len(numbers)
        return [run.tolist() for run in np.array_split(np.array(numbers), min(count, len(numbers)))]

    def restricted(self, mask: Array) -> "RowStore":
        """Return a store of the rows where ``mask`` is true. Call it on the whole store only."""
        if mask.all():
            return self
        keep = [np.flatnonzero(mask[rows]) for rows in self.slices]
        return dataclasses.replace(self, keep=list(keep), offsets=np.cumsum([0, *map(len, keep)]))

    def on_driver(self) -> "RowStore":
        return dataclasses.replace(self, runner=self.tasks.local, shared=self.blocks)

    def block(self, number: int) -> Matrix:
        return select(self.blocks[number], self.keep[number])

    def mapped(self, function: Callable[[Matrix], Array]) -> Array:
        """Apply a function to each block on the driver, and join the results. It should give few values a row."""
        return np.concatenate([function(self.block(number)) for number in self.occupied])

    def take(self, index: Array) -> Matrix:
        """Return the features of the rows at these sorted positions."""
        owners = np.searchsorted(self.offsets, index, side="right") - 1
        return stack([self.block(i)[index[owners == i] - self.offsets[i]] for i in np.unique(owners)])

    def run(self, rows: slice) -> Matrix:
        """Return the features of some consecutive rows."""
        first, last = np.searchsorted(self.offsets, [rows.start, rows.stop - 1], side="right") - 1
        starts = zip(range(first, last + 1), self.offsets[first:].tolist(), strict=False)
        return stack([self.block(i)[max(rows.start - start, 0) : rows.stop - start] for i, start in starts])

    def handles(self, numbers: list[int]) -> list[list[Any]]:
        """Return some blocks as a task's arguments, in lists so that a cluster looks inside them."""
        return [[number, self.shared[number], self.keep[number]] for number in numbers]


def collect(context: Context, rows: Rows, block_rows: int, spill: Location | None) -> tuple[RowStore, Block]:
    """Recut the rows through the driver, one block at a time, and keep their labels there.

    With ``spill``, the blocks go to files.
    """
    blocks: list[Any] = []
    labels: list[Block] = []
    waiting: list[Matrix] = []
    hasher = hashlib.sha256()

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
        missing = block_rows - sum(part.shape[0] for part in waiting)
        while missing <= X.shape[0]:
            emit(stack([*waiting, X[:missing]]))
            waiting = []
            X = X[missing:]
            missing = block_rows
        if X.shape[0]:
            waiting.append(X)
    if waiting:
        emit(stack(waiting))
    shared = blocks if spill is not None else list(map(context.runner.share, blocks))
    offsets = even_offsets(rows.count, block_rows)
    return RowStore(blocks, shared, [None] * len(blocks), offsets, context.runner, hasher.hexdigest()), join(labels)

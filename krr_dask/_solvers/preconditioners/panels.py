"""The tasks that make and use the panels of a low-rank factor, each for one shard of the rows.

A shard's panels are a list over the panels, each a list over its blocks.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._data.rows import Deferred, loaded
from krr_dask._operators.rows import select
from krr_dask._records import Record, stored
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix
from krr_dask.errors import StorageError
from krr_dask.kernels._bound import BoundKernel

Panels = list[list[Any]]
#: What a new panel takes off each row's diagonal entry, and its columns of ``F' F``.
Sums = tuple[Array, Array]


@dataclass(frozen=True)
class Recipe(Record):
    """A panel is ``(s k(rows, pivots) - F known') mixer'``."""

    index: Array = stored("index")
    known: Array = stored("known")
    mixer: Array = stored("mixer")
    bfloat16: bool = stored("halved", False)
    #: A digest of the recipes before it.
    chain: str = stored("chain", "")


def _as_bfloat16(panel: Array) -> Array:
    """Round float32 values to their upper 16 bits."""
    return ((panel.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)


def _widened(panel: Array) -> Array:
    """Return a panel of bfloat16 bits as float32, and any other as it is."""
    return np.left_shift(panel, 16, dtype=np.uint32).view(np.float32) if panel.dtype == np.uint16 else panel


@dataclass(frozen=True)
class _Bfloat16Panel(Deferred):
    bits: Array

    def load(self) -> Array:
        return _widened(self.bits)

    def __sizeof__(self) -> int:  # for Dask's account of a worker's memory
        return self.bits.nbytes


@dataclass(frozen=True)
class _Filed(Deferred):
    """A block's panel that has been spilled to a file."""

    file: Location

    def load(self) -> Array:
        return _widened(self.file.read_arrays()["panel"])


def diagonal(kernel: BoundKernel, handles: list[list[Any]]) -> Array:
    """Return k(x, x) at the shard's rows."""
    return np.concatenate([kernel.diagonal(select(block, keep)) for _, block, keep in handles])


@dataclass(frozen=True)
class Extension:
    """How to make a panel. With a folder it is also written there, and read from there if it already exists."""

    kernel: BoundKernel
    pivots: Matrix
    recipe: Recipe
    folder: Location | None
    resident: bool

    def _computed(self, X: Matrix, scale: Array | None, panels: list[Any]) -> Array:
        """Compute the new panel at the rows X, given their earlier panels."""
        known, mixer = self.recipe.known, self.recipe.mixer
        rest = self.kernel.tile(self.pivots, X, known.dtype.type).matrix()
        if scale is not None:
            rest *= scale
        at = 0
        update = np.empty_like(rest)
        for earlier in map(loaded, panels):
            if earlier.dtype != rest.dtype:
                rest, update = rest.astype(earlier.dtype), np.empty(rest.shape, earlier.dtype)
            pivot_rows = known[:, at : at + earlier.shape[1]].astype(earlier.dtype, copy=False)
            rest -= np.matmul(pivot_rows, earlier.T, out=update)
            at += earlier.shape[1]
        for part in spans(len(mixer), 128):  # the mixer is lower triangular
            np.matmul(mixer[part, : part.stop], rest[: part.stop], out=update[part])
        # Column by column in memory, where products with a vector run twice as fast.
        panel = update.astype(mixer.dtype, copy=False).T
        return _as_bfloat16(panel) if self.recipe.bfloat16 else panel

    def of_block(self, handle: list[Any], scale: Array | None, panels: list[Any]) -> Array | Deferred:
        """Return one block's part of the new panel, in the form in which it is kept."""
        number, block, keep = handle
        panel = None
        file = self.folder / f"block-{number}.npz" if self.folder else None
        if file:
            with suppress(StorageError):
                panel = file.read_arrays()["panel"]
        if panel is None:
            panel = self._computed(select(block, keep), scale, panels)
            if file:
                file.write_arrays({"panel": panel})
        if file and not self.resident:
            return _Filed(file)
        return _Bfloat16Panel(panel) if panel.dtype == np.uint16 else panel


def new_panel(extension: Extension, handles: list[list[Any]], scales: list[Array | None], panels: Panels) -> list[Any]:
    """Return the new panel's part for each block of the shard."""
    return [extension.of_block(handle, scales[i], [panel[i] for panel in panels]) for i, handle in enumerate(handles)]


def joined(first: Sums, second: Sums) -> Sums:
    """Combine the sums of two consecutive shards."""
    return np.concatenate([first[0], second[0]]), first[1] + second[1]


def last_sums(panels: Panels) -> Sums:
    """Return the shard's part of the last panel's ``Sums``."""
    explained = []
    products = np.zeros((1, 1))
    for *earlier, last in zip(*panels, strict=True):
        last = loaded(last)
        explained.append(np.einsum("ij,ij->i", last, last))
        products = products + np.vstack([*(loaded(panel).T @ last for panel in earlier), last.T @ last])
    return np.concatenate(explained), products


def rows_of(panels: Panels, wanted: list[Array]) -> Array:
    """Return some rows of F. ``wanted`` has their positions within each block of the shard."""

    def taken(panel: Any, rows: Array) -> Array:
        return _widened(panel.bits[rows]) if isinstance(panel, _Bfloat16Panel) else loaded(panel)[rows]

    return np.block([[taken(panel[i], rows) for panel in panels] for i, rows in enumerate(wanted) if len(rows)])


def transposed_product(panels: Panels, vectors: list[Array]) -> Array:
    """Return the shard's part of ``F' vectors``, given the vectors' rows in each of its blocks."""
    parts = (
        np.hstack([rows.T.astype(panel.dtype, copy=False) @ panel for panel in map(loaded, block_panels)]).T
        for rows, *block_panels in zip(vectors, *panels, strict=True)
    )
    return sum(parts, np.zeros((1, 1)))


def product(panels: Panels, vectors: Array) -> Array:
    """Return the shard's rows of ``F vectors``."""
    parts = []
    for block_panels in zip(*panels, strict=True):
        out = 0
        at = 0
        for panel in map(loaded, block_panels):
            out = out + vectors[at : at + panel.shape[1]].T.astype(panel.dtype, copy=False) @ panel.T
            at += panel.shape[1]
        parts.append(np.asarray(out).T)
    return np.vstack(parts)

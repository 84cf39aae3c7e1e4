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
    halved: bool = stored("halved", False)
    #: A digest of the recipes before it.
    chain: str = stored("chain", "")


def _widened(panel: Array) -> Array:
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
    file: Location

    def load(self) -> Array:
        return _widened(self.file.read_arrays()["panel"])


def diagonal(kernel: BoundKernel, handles: list[list[Any]]) -> Array:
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
        known, mixer = self.recipe.known, self.recipe.mixer
        rest = self.kernel.tile(self.pivots, X, known.dtype.type).matrix()
        if scale is not None:
            rest *= scale
        at, update = 0, np.empty_like(rest)
        for earlier in map(loaded, panels):
            if earlier.dtype != rest.dtype:
                rest, update = rest.astype(earlier.dtype), np.empty(rest.shape, earlier.dtype)
            own = known[:, at : at + earlier.shape[1]].astype(earlier.dtype, copy=False)
            rest -= np.matmul(own, earlier.T, out=update)
            at += earlier.shape[1]
        for part in spans(len(mixer), 128):  # the mixer is lower triangular
            np.matmul(mixer[part, : part.stop], rest[: part.stop], out=update[part])
        # Column by column in memory, where products with a vector run twice as fast.
        panel = update.astype(mixer.dtype, copy=False).T
        return ((panel.view(np.uint32) + 0x8000) >> 16).astype(np.uint16) if self.recipe.halved else panel

    def of_block(self, handle: list[Any], scale: Array | None, panels: list[Any]) -> Array | Deferred:
        (number, block, keep), panel = handle, None
        if file := self.folder and self.folder / f"block-{number}.npz":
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
    return [extension.of_block(handle, scales[i], [panel[i] for panel in panels]) for i, handle in enumerate(handles)]


def joined(first: Sums, second: Sums) -> Sums:
    return np.concatenate([first[0], second[0]]), first[1] + second[1]


def last_sums(panels: Panels) -> Sums:
    explained, products = [], np.zeros((1, 1))
    for *earlier, last in zip(*panels, strict=True):
        last = loaded(last)
        explained.append(np.einsum("ij,ij->i", last, last))
        products = products + np.vstack([*(loaded(panel).T @ last for panel in earlier), last.T @ last])
    return np.concatenate(explained), products


def rows_of(panels: Panels, wanted: list[Array]) -> Array:
    """``wanted`` has the rows of each block."""

    def taken(panel: Any, rows: Array) -> Array:
        return _widened(panel.bits[rows]) if isinstance(panel, _Bfloat16Panel) else loaded(panel)[rows]

    return np.block([[taken(panel[i], rows) for panel in panels] for i, rows in enumerate(wanted) if len(rows)])


def transposed_product(panels: Panels, vectors: list[Array]) -> Array:
    """``vectors`` has the rows of each block."""
    parts = (
        np.hstack([rows.T.astype(panel.dtype, copy=False) @ panel for panel in map(loaded, own)]).T
        for rows, *own in zip(vectors, *panels, strict=True)
    )
    return sum(parts, np.zeros((1, 1)))


def product(panels: Panels, vectors: Array) -> Array:
    parts = []
    for own in zip(*panels, strict=True):
        out, at = 0, 0
        for panel in map(loaded, own):
            out = out + vectors[at : at + panel.shape[1]].T.astype(panel.dtype, copy=False) @ panel.T
            at += panel.shape[1]
        parts.append(np.asarray(out).T)
    return np.vstack(parts)

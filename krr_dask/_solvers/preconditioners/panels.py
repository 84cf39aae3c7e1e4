"""The tasks that make and use the panels of a low-rank factor, each for one shard of the rows.

A shard's panels are a list over the panels, each a list over its blocks. A panel in bfloat16 is held as its bits.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._data.rows import Deferred, loaded
from krr_dask._operators.rows import select
from krr_dask._records import Record, stored
from krr_dask._tiles import bfloat16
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


def _is_bfloat16(panel: Array) -> bool:
    return panel.dtype == np.uint16


def _widened(panel: Array) -> Array:
    """Return a panel of bfloat16 bits as float32, and any other as it is."""
    return bfloat16.widened(panel) if _is_bfloat16(panel) else panel


@dataclass(frozen=True)
class _Filed(Deferred):
    """A block's panel that has been spilled to a file."""

    file: Location

    def load(self) -> Array:
        return self.file.read_arrays()["panel"]


def values_of(block_panels: Iterable[Any]) -> Array:
    """Return a block's rows of F, given its part of each panel."""
    return np.hstack([_widened(loaded(panel)) for panel in block_panels])


def _vectors_times(vectors: Array, panel: Array) -> Array:
    """Multiply a panel, or its transpose, by vectors that are rows."""
    if _is_bfloat16(panel):
        return bfloat16.vectors_times(vectors, panel)
    return vectors.astype(panel.dtype, copy=False) @ panel


def diagonal(kernel: BoundKernel, handles: list[list[Any]]) -> Array:
    """Return k(x, x) at the shard's rows."""
    return np.concatenate([kernel.diagonal(select(block, keep)) for _, block, keep in handles])


@dataclass(frozen=True)
class Extension:
    """How to make a panel. With a folder it is also written there, and read from there if it already exists."""

    kernel: BoundKernel
    pivots: Matrix
    #: The value of s at the pivots, as a column. The recipe's ``known`` times this is their rows of F.
    pivot_scale: Array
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
            precision = np.float32 if _is_bfloat16(earlier) else earlier.dtype
            if precision != rest.dtype:
                rest, update = rest.astype(precision), np.empty(rest.shape, precision)
            pivot_rows = known[:, at : at + earlier.shape[1]].astype(precision, copy=False)
            if _is_bfloat16(earlier) and bfloat16.HAS_PRODUCTS:
                rest = np.ascontiguousarray(rest)
                bits = bfloat16.rounded(pivot_rows * self.pivot_scale)
                bfloat16.RightOperand.of(earlier.T).add_product(bits, rest, -1 / self.pivot_scale[:, 0])
            else:
                rest -= np.matmul(pivot_rows, _widened(earlier).T, out=update)
            at += earlier.shape[1]
        for part in spans(len(mixer), 128):  # the mixer is lower triangular
            np.matmul(mixer[part, : part.stop], rest[: part.stop], out=update[part])
        # Column by column in memory, where products with a vector run twice as fast.
        return (bfloat16.rounded(update) if self.recipe.bfloat16 else update.astype(mixer.dtype, copy=False)).T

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
        return _Filed(file) if file and not self.resident else panel


def new_panel(extension: Extension, handles: list[list[Any]], scales: list[Array | None], panels: Panels) -> list[Any]:
    """Return the new panel's part for each block of the shard."""
    return [extension.of_block(handle, scales[i], [panel[i] for panel in panels]) for i, handle in enumerate(handles)]


def joined(first: Sums, second: Sums) -> Sums:
    """Combine the sums of two consecutive shards."""
    return np.concatenate([first[0], second[0]]), first[1] + second[1]


def _products_with_last(earlier: list[Any], last: Array, values: Array) -> Iterator[Array]:
    """Yield the product of each of a block's panels, transposed, with the last, whose widened ``values`` are given."""
    operand = bfloat16.RightOperand.of(last) if _is_bfloat16(last) and bfloat16.HAS_PRODUCTS else None
    for panel in map(loaded, [*earlier, last]):
        if operand and _is_bfloat16(panel):
            product = np.zeros((panel.shape[1], last.shape[1]), np.float32)
            operand.add_product(panel.T, product)
            yield product
        else:
            yield (values if panel is last else _widened(panel)).T @ values


def last_sums(panels: Panels) -> Sums:
    """Return the shard's part of the last panel's ``Sums``."""
    explained = []
    totals = [np.zeros((1, 1))] * len(panels)
    for *earlier, last in zip(*panels, strict=True):
        last = loaded(last)
        values = _widened(last)
        explained.append(np.einsum("ij,ij->i", values, values))
        for number, product in enumerate(_products_with_last(earlier, last, values)):
            totals[number] = totals[number] + product
    return np.concatenate(explained), np.vstack(totals)


def rows_of(panels: Panels, wanted: list[Array]) -> Array:
    """Return some rows of F. ``wanted`` has their positions within each block of the shard."""
    return np.vstack(
        [values_of(loaded(panel[i])[rows] for panel in panels) for i, rows in enumerate(wanted) if len(rows)]
    )


def transposed_product(panels: Panels, vectors: list[Array]) -> Array:
    """Return the shard's part of ``F' vectors``, given the vectors' rows in each of its blocks."""
    parts = (
        np.hstack([_vectors_times(rows.T, panel) for panel in map(loaded, block_panels)]).T
        for rows, *block_panels in zip(vectors, *panels, strict=True)
    )
    return sum(parts, np.zeros((1, 1)))


def product(panels: Panels, vectors: Array) -> Array:
    """Return the shard's rows of ``F vectors``."""
    parts = []
    for block_panels in zip(*panels, strict=True):
        out = np.zeros((1, 1), vectors.dtype)
        at = 0
        for panel in map(loaded, block_panels):
            out = out + _vectors_times(vectors[at : at + panel.shape[1]].T, panel.T)
            at += panel.shape[1]
        parts.append(out.T)
    return np.vstack(parts)

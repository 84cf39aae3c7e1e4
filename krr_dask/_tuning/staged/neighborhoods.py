"""The rows around a few anchors at the table's full density, which a uniform sample cannot show."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import Block, Rows
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import reduce_blocks
from krr_dask._solvers.local.records import HELD_OUT, Layout
from krr_dask._tiles.base import spans
from krr_dask._types import Array, State
from krr_dask.kernels._bound import BoundKernel

_ROWS_AT_ONCE = 8192


def _nearest_of(first: State, second: State, size: int) -> State:
    """Return the nearer rows of two findings, for each anchor. Rows at equal distances go by their positions."""
    distances, index = (np.hstack([first[name], second[name]]) for name in ("distances", "index"))
    order = np.lexsort((index, distances))[:, :size]
    return {"distances": np.take_along_axis(distances, order, 1), "index": np.take_along_axis(index, order, 1)}


def _search(blocks: Iterable[Block], kernel: BoundKernel, layout: Layout, anchors: Array, size: int) -> State:
    found = {"distances": np.full((len(anchors), size), np.inf), "index": np.full((len(anchors), size), -1)}
    origin = anchors[0]
    anchors = anchors - origin
    for block in blocks:
        for rows in spans(len(block), _ROWS_AT_ONCE):
            records = block.X[rows]
            places = kernel.places(records[:, layout.X]) - origin
            distances = np.einsum("ij,ij->i", places, places) - 2 * anchors @ places.T
            distances[:, (block.w[rows] == 0) | (records[:, HELD_OUT] > 0)] = np.inf
            is_nearer = distances < found["distances"][:, -1:]
            most = min(size, int(is_nearer.sum(axis=1).max()))
            if most:
                # A stable sort of the flags brings each anchor's few candidates to the front.
                keys = distances if most == size else ~is_nearer
                chosen = np.argsort(keys, axis=1, kind="stable")[:, :most]
                nearer = {
                    "distances": np.take_along_axis(distances, chosen, 1),
                    "index": block.start + rows.start + chosen,
                }
                found = _nearest_of(found, nearer, size)
    return found


def nearest_rows(
    context: Context, records: Rows, kernel: BoundKernel, layout: Layout, anchors: Array, size: int
) -> Array:
    """Return the positions of the training records that are nearest to each anchor, the nearest first.

    A line ends in -1 if there are too few.
    """
    found = reduce_blocks(
        context,
        records,
        _search,
        *(kernel, layout, kernel.places(anchors), size),
        row_seconds=kernel.traits.place_width * costs.PLACE,
        merge=partial(_nearest_of, size=size),
        checkpoint="neighborhoods",
    )
    return np.where(np.isfinite(found["distances"]), found["index"], -1)

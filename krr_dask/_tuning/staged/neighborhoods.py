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

_VALUES_AT_ONCE = 1 << 18


def _nearest_of(first: State, second: State, size: int) -> State:
    """Return the nearer rows of two findings, along their last axis. At equal distances the first's go first."""
    distances, index = (np.hstack([first[name], second[name]]) for name in ("distances", "index"))
    order = np.argsort(distances, kind="stable")[..., :size]
    return {"distances": np.take_along_axis(distances, order, -1), "index": np.take_along_axis(index, order, -1)}


def _search(blocks: Iterable[Block], kernel: BoundKernel, layout: Layout, anchors: Array, size: int) -> State:
    found: list[State] = [{"distances": np.full(size, np.inf), "index": np.full(size, -1)} for _ in anchors]
    origin = anchors[0]
    anchors = anchors - origin
    for block in blocks:
        for rows in spans(len(block), max(256, _VALUES_AT_ONCE // len(origin))):
            records = block.X[rows]
            places = kernel.places(records[:, layout.X]) - origin
            norms = np.einsum("ij,ij->i", places, places)
            norms[(block.w[rows] == 0) | (records[:, HELD_OUT] > 0)] = np.inf
            distances = norms - 2 * anchors @ places.T
            for anchor, line in enumerate(distances):
                nearer = np.flatnonzero(line < found[anchor]["distances"][-1])
                if len(nearer):
                    candidates = {"distances": line[nearer], "index": block.start + rows.start + nearer}
                    found[anchor] = _nearest_of(found[anchor], candidates, size)
    return {name: np.array([nearest[name] for nearest in found]) for name in ("distances", "index")}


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

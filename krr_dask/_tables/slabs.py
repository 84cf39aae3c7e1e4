"""Reading an array of many dimensions in the order of its cells, without decoding a chunk again for each piece."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from krr_dask._types import Array


def slabs(shape: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Yield consecutive runs of at most ``most`` cells, as slices of the first axes."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step = most // max(math.prod(shape[axis + 1 :]), 1)
    for *outer, start in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        yield *(slice(at, at + 1) for at in outer), slice(start, min(start + step, shape[axis]))


class SlabReader:
    """Reads one of xarray's variables slab by slab. It holds a *band* of whole chunks, if that fits in ``room``.

    A band ends at the chunks' edges along the first axis on which slabs would cut them, and spans all later axes.
    """

    def __init__(self, variable: Any, room: float) -> None:
        self._variable = variable
        self._room = room
        self._chunks = variable.encoding.get("preferred_chunks", {})
        self._region: dict[str, slice] | None = None
        self._band: Any = None

    def read(self, slab: dict[str, slice]) -> Array:
        """Return the stored values, with the variable's axes.

        The slab has slices of the grid's first axes, in order.
        """
        wanted = {axis: part for axis, part in slab.items() if axis in self._variable.dims}
        region: dict[str, slice] = {}
        for axis, part in slab.items():
            if axis not in wanted:  # the later slabs come back to all the same cells
                break
            if self._chunks.get(axis, 1) > 1:
                return self._across_bands(wanted, region, axis)
            region[axis] = part
        if region == slab or self._bytes(region) > self._room:
            return self._variable.isel(wanted).to_numpy()
        return self._from_band(region, wanted)

    def _across_bands(self, wanted: dict[str, slice], outer: dict[str, slice], axis: str) -> Array:
        """Read a slab from each band that it crosses along ``axis``, or directly if a band does not fit."""
        part = wanted[axis]
        chunk = self._chunks[axis]
        size = self._variable.sizes[axis]
        # Slabs of many chunks would otherwise be read a chunk at a time.
        length = chunk * max(1, (part.stop - part.start) // chunk)
        if self._bytes(outer | {axis: slice(0, min(length, size))}) > self._room:
            return self._variable.isel(wanted).to_numpy()
        pieces = []
        for start in range(part.start - part.start % length, part.stop, length):
            band = slice(start, min(start + length, size))
            shared = slice(max(part.start, band.start), min(part.stop, band.stop))
            pieces.append(self._from_band(outer | {axis: band}, wanted | {axis: shared}))
        return np.concatenate(pieces, axis=self._variable.dims.index(axis))

    def _bytes(self, region: dict[str, slice]) -> int:
        sizes = dict(self._variable.sizes) | {axis: part.stop - part.start for axis, part in region.items()}
        return math.prod(sizes.values()) * self._variable.dtype.itemsize

    def _from_band(self, region: dict[str, slice], wanted: dict[str, slice]) -> Array:
        if region != self._region:
            self._band = None  # before the next is read
            self._band = self._variable.isel(region).compute()
            self._region = region
        within = dict(wanted)
        for axis, band in region.items():
            within[axis] = slice(wanted[axis].start - band.start, wanted[axis].stop - band.start)
        return self._band.isel(within).to_numpy().copy()

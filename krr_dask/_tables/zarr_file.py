"""A Zarr store as a table."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from krr_dask._data.zarr_input import dimensions, encoding, warn_of_absent_chunks
from krr_dask._tables.array_group import ArrayGroup, Member, Read
from krr_dask._tables.binary import MATRIX
from krr_dask._tables.formats import zarr_marker
from krr_dask._tables.grid import is_grid
from krr_dask._tables.slabs import slabs
from krr_dask._types import Array
from krr_dask.errors import InputError


class ZarrFile(ArrayGroup):
    """A group whose arrays are the columns, or one array."""

    kind = "Zarr"

    def _listed(self) -> dict[str, Member]:
        import zarr

        node = zarr.open(self.location.zarr_store(read_only=True), mode="r")
        arrays = {MATRIX: node} if isinstance(node, zarr.Array) else dict(sorted(node.arrays()))
        self._arrays = {name: array for name, array in arrays.items() if array.shape}
        self._marker = zarr_marker(self.location)
        self.is_grid = is_grid(arrays)
        return {
            name: Member(array.shape, array.dtype, array.chunks, encoding(array))
            for name, array in self._arrays.items()
        }

    def require(self, names: Sequence[str]) -> None:
        axes = {key: dimensions(self._arrays[key]) for key in self._named(names)}
        along = {key: axis_names[0] for key, axis_names in axes.items() if axis_names and axis_names[0]}
        if len(set(along.values())) > 1:
            where = ", ".join(f"{name} along {axis}" for name, axis in along.items())
            raise InputError(
                f"The arrays in {self.location} lie along different dimensions ({where}), and form neither rows "
                "nor one grid. Save the variables of one grid alone, or a row for each cell, or "
                "leave out the arrays that are not columns."
            )
        super().require(names)

    def _check(self, key: str, place: str) -> None:
        super()._check(key, place)
        array = self._arrays[key]
        if not warn_of_absent_chunks(array, place) and array.fill_value:  # zero is what an array gets by default
            self._warn_of_fill_values(key, partial(self._rows, key), array.fill_value)

    def _rows(self, key: str, start: int, stop: int) -> Array:
        """Read some rows of an array.

        Zarr decodes several chunks at once; where they would not fit, it is asked for fewer.

        Its setting for their number is left alone, since that is one for the whole process.
        """
        import zarr

        array = self._arrays[key]
        fitting = max(1, self._room / (4 * self._members[key].decoding_bytes))
        if fitting >= (zarr.config.get("async.concurrency") or math.inf) or 0 in array.shape:
            return np.asarray(array[start:stop])
        rows = np.empty((stop - start, *array.shape[1:]), array.dtype)
        height = array.chunks[0]
        widths = array.chunks[1:]
        first_chunk = start // height
        across = [math.ceil(size / width) for size, width in zip(array.shape[1:], widths, strict=True)]
        for down, *others in slabs([math.ceil(stop / height) - first_chunk, *across], int(fitting)):
            top = max(start, (first_chunk + down.start) * height)
            bottom = min(stop, (first_chunk + down.stop) * height)
            columns = [
                slice(part.start * width, part.stop * width) for part, width in zip(others, widths, strict=False)
            ]
            rows[top - start : bottom - start, *columns] = array[top:bottom, *columns]
        return rows

    @contextmanager
    def _opened(self, keys: Sequence[str]) -> Iterator[list[Read]]:
        yield [partial(self._rows, key) for key in keys]

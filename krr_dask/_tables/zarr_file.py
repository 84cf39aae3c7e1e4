"""A Zarr store as a table."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from krr_dask._data.zarr_input import dimensions, encoding, warn_of_absent_chunks
from krr_dask._tables.array_group import ArrayGroup, Member, Read
from krr_dask._tables.binary import MATRIX
from krr_dask._tables.formats import zarr_marker
from krr_dask._tables.grid import is_grid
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
        return {name: Member(own.shape, own.dtype, own.chunks, encoding(own)) for name, own in self._arrays.items()}

    @property
    def is_grid(self) -> bool:
        return is_grid(self._arrays)

    def require(self, names: Sequence[str]) -> None:
        along = {key: axes[0] for key in self._named(names) if (axes := dimensions(self._arrays[key])) and axes[0]}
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
        warn_of_absent_chunks(self._arrays[key], place)

    def _rows(self, key: str, start: int, stop: int) -> Array:
        import zarr

        fitting = self._room // (4 * self._members[key].decoding_bytes)
        with zarr.config.set(
            {"async.concurrency": int(np.clip(fitting, 1, zarr.config.get("async.concurrency") or 10))}
        ):
            return np.asarray(self._arrays[key][start:stop])

    @contextmanager
    def _opened(self, keys: Sequence[str]) -> Iterator[list[Read]]:
        yield [partial(self._rows, key) for key in keys]

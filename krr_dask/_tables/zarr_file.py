"""A Zarr store as a table."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from krr_dask._data.arrays import BLOCK_BYTES
from krr_dask._data.location import Location
from krr_dask._data.sizes import size_text
from krr_dask._data.zarr_input import decoded, dimensions, encoding, warn_of_absent_chunks
from krr_dask._tables.binary import MATRIX, TypedFile, as_column
from krr_dask._tables.file import Batch
from krr_dask._tables.formats import zarr_marker
from krr_dask._tables.grid import is_grid
from krr_dask._tables.listing import files_below
from krr_dask._tables.names import Header
from krr_dask._types import Array
from krr_dask.errors import BudgetError, InputError


def _row_bytes(array: Any) -> int:
    return math.prod(array.shape[1:]) * array.dtype.itemsize


def _decoding_bytes(array: Any) -> int:
    """A chunk is decoded whole, beside its stored bytes."""
    return 2 * math.prod(array.chunks) * array.dtype.itemsize


class ZarrFile(TypedFile):
    """A group whose arrays are the columns, or one array."""

    kind = "Zarr"

    def __init__(self, location: Location, spare: float) -> None:
        import zarr

        super().__init__(location, spare)
        with self._reading():
            node = zarr.open(location.zarr_store(read_only=True), mode="r")
            arrays = {MATRIX: node} if isinstance(node, zarr.Array) else dict(sorted(node.arrays()))
        arrays = {name: array for name, array in arrays.items() if array.shape}
        if not arrays:
            raise InputError(f"The Zarr group {location} holds no arrays.")
        self._arrays, self.header = list(arrays.values()), Header(list(arrays), location)
        self._count = arrays.get(MATRIX, self._arrays[0]).shape[0]
        self.is_grid = is_grid(arrays)
        self._checked: set[str] = set()
        self._marker = zarr_marker(location) or location

    def contents(self) -> list[Location]:
        return [self.location / name for name in sorted(files_below(self.location))]

    def witness(self) -> Location:
        return self._marker

    def entry_rows(self, names: Sequence[str]) -> Sequence[int]:
        return range(0, self._count, max((array.chunks[0] for array in self._named(names).values()), default=1))

    def held_bytes(self, names: Sequence[str]) -> float:
        """A row of chunks, while it is decoded and as it waits."""
        arrays = self._named(names).values()
        return sum(2 * array.chunks[0] * _row_bytes(array) + _decoding_bytes(array) for array in arrays)

    def _named(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: self._arrays[self.header.position(name)] for name in names}

    def has_matrix(self) -> bool:
        """Whether one array is meant to be all the features. A plain x is a coordinate like any other."""
        return MATRIX in self.header.names or (self.header.has(MATRIX) and self._named([MATRIX])[MATRIX].ndim > 1)

    def decodes(self, names: Sequence[str]) -> bool:
        return any(map(encoding, self._named(names).values()))

    def require(self, names: Sequence[str]) -> None:
        arrays = self._named(names)
        along = {name: axes[0] for name, array in arrays.items() if (axes := dimensions(array)) and axes[0]}
        if len(set(along.values())) > 1:
            where = ", ".join(f"{name} along {axis}" for name, axis in along.items())
            raise InputError(
                f"The arrays in {self.location} lie along different dimensions ({where}), and form neither rows "
                "nor one grid. Save the variables of one grid alone, or a row for each cell, or "
                "leave out the arrays that are not columns."
            )
        if len({array.shape[0] for array in arrays.values()}) > 1:
            lengths = ", ".join(f"{name} has {array.shape[0]:,}" for name, array in arrays.items())
            raise InputError(f"The arrays in {self.location} must have the same number of rows, but {lengths}.")
        for name, array in arrays.items():
            self._count = array.shape[0]
            if name not in self._checked:
                self._checked.add(name)
                self._check(array, f"{name} in {self.location}")

    def _check(self, array: Any, name: str) -> None:
        if (needed := _decoding_bytes(array)) > self._spare:
            raise BudgetError(
                f"Decoding one chunk of {name}, of shape {array.chunks}, takes {size_text(needed)}, but the memory "
                f"limit leaves {size_text(self._spare)}. Raise the limit, or save it in chunks of fewer rows."
            )
        with self._reading():
            warn_of_absent_chunks(array, name)

    def _pieces(self, array: Any, skip: int, step: int, most_rows: int) -> Iterator[Array]:
        """Pieces of ``step`` rows. A chunk of more than ``most_rows`` is decoded again for each such stretch."""
        import zarr

        span = min(array.chunks[0] * -(-step // array.chunks[0]), most_rows)
        at_once = int(
            np.clip(self._room // (4 * _decoding_bytes(array)), 1, zarr.config.get("async.concurrency") or 10)
        )
        waiting = array[:0]
        for start in range(skip - skip % span, array.shape[0], span):
            with zarr.config.set({"async.concurrency": at_once}):
                read = array[max(start, skip) : start + span]
            while len(waiting) + len(read) >= step:
                taken = step - len(waiting)
                yield np.concatenate([waiting, read[:taken]])
                waiting, read = waiting[:0], read[taken:]
            waiting = np.concatenate([waiting, read])
            del read
        if len(waiting):
            yield waiting

    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        self.require(names)
        arrays = self._named(names)
        width = sum(math.prod(array.shape[1:]) for array in arrays.values())
        step = int(np.clip(BLOCK_BYTES // max(8 * width, 1), 16, rows))
        most_rows = max(step, int(self._room // max(sum(map(_row_bytes, arrays.values())), 1)))
        streams = [self._pieces(array, skip, step, most_rows) for array in arrays.values()]
        encodings = {name: encoding(array) for name, array in arrays.items()}
        with self._reading():
            for number, pieces in enumerate(zip(*streams, strict=True)):
                columns = {}
                for name, piece in zip(arrays, pieces, strict=True):
                    place = f"{name} in {self.location}"
                    columns[name] = as_column(decoded(piece, encodings[name], place), place)
                yield self._batch(columns, skip + number * step, len(pieces[0]))

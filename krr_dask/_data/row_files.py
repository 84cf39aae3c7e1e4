"""Rows of numbers in a Zarr array of one uncompressed chunk, so that any run of them is one ranged read.

Zarr's checksums cover whole chunks. So each run has its own, which whoever knows the runs keeps.
"""

import json
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import google_crc32c
import numpy as np

from krr_dask._data.location import Location
from krr_dask._types import Array
from krr_dask.errors import StorageError

_CHUNK = "c.0.0"


def _metadata(shape: tuple[int, ...]) -> dict[str, Any]:
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": "float64",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [max(size, 1) for size in shape]}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
        "fill_value": "NaN",
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}],
    }


def _checksum(rows: Array) -> int:
    return int(google_crc32c.value(rows.reshape(-1).view(np.uint8)))


@dataclass(frozen=True)
class RowFile:
    folder: Location
    width: int
    #: What keeps the folder from being removed while the file is in use.
    keeper: object = field(default=None, compare=False)

    @property
    def chunk(self) -> Location:
        return self.folder / _CHUNK

    def write(self, rows: Array, offsets: Array) -> Array:
        """Write the rows, and return the checksum of each run between two offsets."""
        rows = np.ascontiguousarray(rows, "<f8")
        self.chunk.write(rows.reshape(-1).view(np.uint8).data)
        (self.folder / "zarr.json").write(json.dumps(_metadata(rows.shape)).encode())
        return np.array([_checksum(rows[start:stop]) for start, stop in pairwise(offsets.tolist())], np.int64)

    def read_into(self, rows: Array, start: int, checksum: int) -> None:
        """Fill the rows with the run that begins at ``start``, or raise ``StorageError`` if it is not as written."""
        buffer = rows.reshape(-1).view(np.uint8).data
        try:
            is_whole = self.chunk.read_into(buffer, 8 * self.width * start) == len(buffer)
        except FileNotFoundError:
            is_whole = False
        if not is_whole or _checksum(rows) != checksum:
            raise StorageError(
                f"The scratch file {self.chunk} is missing or damaged. Check that every worker sees this storage, then "
                "fit again: with a work folder, only what is missing is rebuilt."
            )

    def read(self, start: int, stop: int, checksum: int) -> Array:
        rows = np.empty((stop - start, self.width), "<f8")
        self.read_into(rows, start, checksum)
        return rows

    def is_intact(self, offsets: Array, checksums: Array) -> bool:
        """Tell whether every run can be read as it was written."""
        try:
            for (start, stop), checksum in zip(pairwise(offsets.tolist()), checksums.tolist(), strict=True):
                if stop > start:
                    self.read(start, stop, checksum)
        except StorageError:
            return False
        return True

"""A tile in a file: its values, and then their CRC32C. That is also how Zarr writes a chunk with that checksum."""

import google_crc32c
import numpy as np

from krr_dask._data.location import Location
from krr_dask._types import Array, Precision

_CHECKSUM_BYTES, _CACHE_LINE = 4, 64


class TileBuffer:
    """Room for one tile with its checksum, through which it is read or written without a copy."""

    def __init__(self, shape: tuple[int, int], precision: Precision) -> None:
        dtype = np.dtype(precision).newbyteorder("<")
        size = shape[0] * shape[1] * dtype.itemsize + _CHECKSUM_BYTES
        room = np.empty(size + _CACHE_LINE, np.uint8)
        self._bytes = room[-room.ctypes.data % _CACHE_LINE :][:size]
        self._content = self._bytes[:-_CHECKSUM_BYTES]
        self._checksum = self._bytes[-_CHECKSUM_BYTES:].view("<u4")
        self.values: Array = self._content.view(dtype).reshape(shape)

    def read(self, file: Location) -> bool:
        """Fill ``values`` from the file, and tell whether it was there and undamaged."""
        try:
            is_whole = file.read_into(self._bytes.data) == len(self._bytes)
        except FileNotFoundError:
            return False
        return is_whole and bool(google_crc32c.value(self._content) == self._checksum[0])

    def write(self, file: Location) -> None:
        self._checksum[0] = google_crc32c.value(self._content)
        file.write(self._bytes.data)

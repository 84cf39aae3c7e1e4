"""Whether a NetCDF-3 file is whole. The NetCDF library reads zeros past the end of one, and does not tell its length.

The header's layout is that of the "File Format Specifications" in the NetCDF User's Guide, for CDF-1, CDF-2 and CDF-5.
"""

import io
import math
import os
from typing import BinaryIO

from krr_dask._data.location import Location
from krr_dask.errors import InputError

#: By the number of the type: byte, char, short, int, float, double, then the unsigned and 64-bit integers of CDF-5.
_VALUE_BYTES = dict(enumerate([1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8], start=1))


def _padded(size: int) -> int:
    return size + -size % 4


class _HeaderReader:
    """A parser of a NetCDF-3 header, which starts after the four magic bytes."""

    def __init__(self, file: BinaryIO, version: int) -> None:
        self._file = file
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8

    def _integer(self, size: int) -> int:
        digits = self._file.read(size)
        if len(digits) < size:
            raise EOFError("it ends within its header")
        return int.from_bytes(digits, "big")

    def _count(self) -> int:
        return self._integer(self._count_bytes)

    def _entries(self) -> range:
        """Read the start of a list, and return a range over its entries. The list's tag is skipped."""
        self._integer(4)
        return range(self._count())

    def _skip_values(self, value_bytes: int = 1) -> None:
        self._file.seek(_padded(self._count() * value_bytes), io.SEEK_CUR)

    def _skip_attributes(self) -> None:
        for _ in self._entries():
            self._skip_values()
            self._skip_values(_VALUE_BYTES[self._integer(4)])

    def end_of_values(self) -> int:
        """Return the byte at which the last value of the file ends."""
        records = self._count()
        if records == 256**self._count_bytes - 1:  # a file that was streamed does not say
            records = 0
        lengths = []
        for _ in self._entries():
            self._skip_values()
            lengths.append(self._count())
        self._skip_attributes()
        ends = [0]
        in_record = []
        for _ in self._entries():
            self._skip_values()
            shape = [lengths[self._count()] for _ in range(self._count())]
            self._skip_attributes()
            size = _VALUE_BYTES[self._integer(4)] * math.prod(length for length in shape if length)
            self._count()  # the size again, which overflows for large variables
            start = self._integer(self._offset_bytes)
            if 0 in shape:  # the length that marks the dimension of records
                in_record.append((start, size))
            else:
                ends.append(start + size)
        if records and in_record:
            sizes = [size for _, size in in_record]
            record_bytes = sizes[0] if len(sizes) == 1 else sum(map(_padded, sizes))
            ends += [start + (records - 1) * record_bytes + size for start, size in in_record]
        return max(ends)


def require_whole(location: Location) -> None:
    """Raise if a local NetCDF-3 file is shorter than its header says. HDF5 makes this check for NetCDF-4."""
    with open(location.url, "rb") as file:
        magic = file.read(4)
        if magic not in (b"CDF\x01", b"CDF\x02", b"CDF\x05"):
            return
        needed = _HeaderReader(file, magic[3]).end_of_values()
    size = os.path.getsize(location.url)
    if size < needed:
        raise InputError(
            f"{location} is cut short: it has {size:,} of the {needed:,} bytes that its header describes. "
            "Save or copy it again."
        )

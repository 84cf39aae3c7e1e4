"""Arrays of a stored model. Zarr reads a lost chunk as its fill value, so each array also has a digest.

Zarr is imported where it is used, since unpickling a model needs this package but no storage.
"""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._data.rows import Deferred
from krr_dask._types import Array
from krr_dask.errors import StorageError

#: Marks the digest of an array that tasks wrote. It is that of its chunks' digests, in hexadecimal and end to end.
OF_CHUNKS = "chunks:"


def damaged(location: Any, why: Any) -> StorageError:
    return StorageError(
        f"The stored model at {location} is incomplete or damaged ({why}). Restore it from a copy, or fit again."
    )


def create_array(location: Location, shape: tuple[int, ...], dtype: Any, chunk_bytes: int = 8 << 20) -> Any:
    """Create an array in chunks of rows. They are compressed column by column, since a column's values recur."""
    import zarr
    from zarr.codecs import Crc32cCodec, TransposeCodec, ZstdCodec

    step = max(1, min(shape[0], chunk_bytes // max(8 * int(np.prod(shape[1:])), 8)))
    return zarr.create_array(
        location.zarr_store(),
        shape=shape,
        chunks=(step, *(max(size, 1) for size in shape[1:])),
        dtype=dtype,
        fill_value=np.nan if np.dtype(dtype).kind == "f" else 0,
        filters=[TransposeCodec(order=(1, 0))] if len(shape) == 2 else [],
        compressors=[ZstdCodec(level=1), Crc32cCodec()],
        config={"write_empty_chunks": True},
    )


def written_chunks(array: Any, pieces: Iterable[Array], first_row: int = 0) -> Iterator[Array]:
    """Write consecutive pieces of rows from the start of a chunk on, and yield each chunk once it is written."""
    step = array.chunks[0]
    waiting = np.empty((0, *array.shape[1:]), array.dtype)
    written = first_row
    for piece in pieces:
        for start in range(0, len(piece), step):
            waiting = np.concatenate([waiting, piece[start : start + step]], dtype=array.dtype)
            while len(waiting) and (len(waiting) >= step or written + len(waiting) == array.shape[0]):
                chunk, waiting = waiting[:step], waiting[step:]
                array[written : written + len(chunk)] = chunk
                written += len(chunk)
                yield np.ascontiguousarray(chunk)


def write_array(location: Location, shape: tuple[int, ...], dtype: Any, pieces: Iterable[Array]) -> str:
    """Write consecutive pieces of rows, holding about one chunk at a time. Return the digest."""
    hasher = hashlib.sha256()
    for chunk in written_chunks(create_array(location, shape, dtype), pieces):
        hasher.update(chunk.data)
    return hasher.hexdigest()


def open_array(location: Location) -> Any:
    import zarr

    try:
        return zarr.open_array(location.zarr_store(read_only=True), mode="r", zarr_format=3)
    except (FileNotFoundError, NotADirectoryError, KeyError, TypeError, ValueError) as error:
        raise damaged(location.parent.parent, f"{location.name} cannot be opened") from error


def array_digest(values: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(values).data).hexdigest()


def _checked_chunks(location: Location, array: Any, digest: str) -> Iterator[tuple[slice, Array]]:
    """Yield each chunk's rows and values, and raise at the end if they do not have the digest."""
    hasher = hashlib.sha256()
    for start in range(0, array.shape[0], array.chunks[0]):
        rows = slice(start, start + array.chunks[0])
        try:
            chunk = np.ascontiguousarray(array[rows])
        except ValueError as error:
            raise damaged(location.parent.parent, f"{location.name} fails its checksum") from error
        hasher.update(array_digest(chunk).encode() if digest.startswith(OF_CHUNKS) else chunk.data)
        yield rows, chunk
    if hasher.hexdigest() != digest.removeprefix(OF_CHUNKS):
        raise damaged(location.parent.parent, f"part of {location.name} is missing")


def verify_array(location: Location, digest: str) -> None:
    deque(_checked_chunks(location, open_array(location), digest), maxlen=0)


def read_array(location: Location, digest: str) -> Array:
    array = open_array(location)
    values = np.empty(array.shape, array.dtype)
    for rows, chunk in _checked_chunks(location, array, digest):
        values[rows] = chunk
    return values


@dataclass(frozen=True)
class StoredChunk(Deferred):
    """One chunk of centres that stay in storage. Centres are finite, so NaN means that it is lost."""

    array: Any
    number: int
    generation: str = ""

    def load(self) -> Array:
        try:
            values = self.array.blocks[self.number]
        except ValueError as error:
            raise damaged(self.array.store, "a chunk of its centres fails its checksum") from error
        if np.isnan(values[0, 0]):
            raise damaged(
                self.array.store,
                "a chunk of its centres is missing: it may have been replaced since it was loaded, or be out of this "
                "worker's sight",
            )
        return np.ascontiguousarray(values)

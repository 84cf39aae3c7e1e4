"""What a user's Zarr array does not show in its values: chunks that are absent, and the encoding of its numbers."""

import asyncio
import math
import warnings
from typing import Any

import numpy as np

from krr_dask._data.cf_encoding import Encoding, encoding_in
from krr_dask._types import Array
from krr_dask.errors import DataWarning, InputError

#: A shard's index has an offset and a length for each chunk. Both are this if the chunk is absent.
_ABSENT = np.iinfo(np.uint64).max
_INDEX_REQUESTS = 16


def absent_chunks(array: Any) -> tuple[int, int]:
    """Return the number of a ``zarr.Array``'s chunks that are absent, and the number that it should have.

    Shards count as chunks if any of them is absent. Otherwise their indexes are read, for the chunks inside them.
    """
    from zarr.core.sync import sync

    prefix = f"{array.path}/".lstrip("/")

    async def listed() -> set[str]:
        return {key.removeprefix(prefix) async for key in array.store.list_prefix(prefix)}

    files = _counts(array.shape, array.shards or array.chunks)
    if not array.store.supports_listing:
        return 0, math.prod(files)
    stored = sync(listed())  # Zarr's count takes time quadratic in the number of chunks
    absent = sum(array.metadata.encode_chunk_key(place) not in stored for place in np.ndindex(*files))
    if absent or not array.shards:
        return absent, math.prod(files)
    total = math.prod(_counts(array.shape, array.chunks))
    return total - sync(_chunks_in_shards(array, list(np.ndindex(*files)))), total


def _counts(shape: tuple[int, ...], piece: tuple[int, ...]) -> tuple[int, ...]:
    """Return how many such pieces cover each axis."""
    return tuple(math.ceil(size / step) for size, step in zip(shape, piece, strict=True))


async def _chunks_in_shards(array: Any, places: list[tuple[int, ...]]) -> int:
    """Return how many chunks these shards hold within the array's bounds."""

    async def count(place: tuple[int, ...]) -> int:
        index = await _shard_index(array, array.metadata.encode_chunk_key(place))
        rest = tuple(size - at * step for size, at, step in zip(array.shape, place, array.shards, strict=True))
        within = index[tuple(map(slice, _counts(rest, array.chunks)))]
        return int(np.count_nonzero(within[..., 0] != _ABSENT))

    held = 0
    for first in range(0, len(places), _INDEX_REQUESTS):
        held += sum(await asyncio.gather(*map(count, places[first : first + _INDEX_REQUESTS])))
    return held


async def _shard_index(array: Any, key: str) -> Array:
    """Read a shard's index as the sharding specification lays it out. Zarr has no public way to read it."""
    from zarr.abc.store import RangeByteRequest, SuffixByteRequest

    sharding = array.metadata.codecs[0].to_dict()["configuration"]
    shape = (*_counts(array.shards, array.chunks), 2)
    checksums = [codec for codec in sharding["index_codecs"] if codec["name"] == "crc32c"]
    size = 8 * math.prod(shape) + 4 * len(checksums)
    where = RangeByteRequest(0, size) if sharding["index_location"] == "start" else SuffixByteRequest(size)
    index = await (array.store_path / key).get(byte_range=where)
    if index is None or len(index) < size:
        raise InputError(f"The shard {array.store_path / key} is cut short. Copy the store again.")
    return np.frombuffer(index.to_bytes(), np.uint64, math.prod(shape)).reshape(shape)


def warn_of_absent_chunks(array: Any, name: str) -> bool:
    """Warn if any of an array's chunks are absent, and return whether they are."""
    return warn_of_absence(*absent_chunks(array), name, array.fill_value)


def warn_of_absence(absent: int, total: int, name: str, fill_value: Any) -> bool:
    """Warn if ``absent`` is not zero, and return whether it is not.

    This is no error, because a writer may leave out a chunk that holds nothing but the fill value.
    """
    if absent:
        warnings.warn(
            f"{absent:,} of the {total:,} chunks of {name} are absent, and are read as the fill value "
            f"{fill_value}. Unless they were saved with only that value, copy the store again.",
            DataWarning,
            stacklevel=2,
        )
    return absent > 0


def dimensions(array: Any) -> tuple[str | None, ...]:
    """Return the names of the axes, or an empty tuple if they have none."""
    return tuple(getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS", ()))


def encoding(array: Any) -> Encoding:
    """Return what the attributes of a ``zarr.Array`` say of its stored numbers."""
    attributes = dict(array.attrs)
    # In format 2, xarray keeps _FillValue as the fill value of the array itself.
    if array.metadata.zarr_format == 2 and dimensions(array) and array.metadata.fill_value is not None:
        attributes["_FillValue"] = array.metadata.fill_value
    return encoding_in(attributes, array.dtype, netcdf=bool(dimensions(array)) and may_hold_default_fill(array.dtype))


def may_hold_default_fill(dtype: np.dtype) -> bool:
    """Return whether NetCDF's default fill value marks missing cells in a Zarr array of this type.

    xarray copies those values to Zarr as numbers, and only that of floats cannot be a measurement.
    """
    return dtype.kind == "f"

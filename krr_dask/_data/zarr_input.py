"""What a user's Zarr array does not show in its values: chunks that are absent, and xarray's encodings."""

import base64
import math
import struct
import warnings
from typing import Any

import numpy as np

from krr_dask._types import Array
from krr_dask.errors import DataWarning, InputError

_PACKING, _MASKS = ("scale_factor", "add_offset", "_Unsigned"), ("_FillValue", "missing_value")
_TIMES = ("units", "calendar", "dtype")
ENCODING_KEYS = _PACKING + _MASKS + _TIMES


def absent_chunks(array: Any) -> tuple[int, int]:
    """How many of a ``zarr.Array``'s stored chunks (its shards, if it has them) are absent, and of how many."""
    from zarr.core.sync import sync

    prefix = f"{array.path}/".lstrip("/")

    async def listed() -> set[str]:
        return {key.removeprefix(prefix) async for key in array.store.list_prefix(prefix)}

    grid = [-(-size // step) for size, step in zip(array.shape, array.shards or array.chunks, strict=True)]
    if not array.store.supports_listing:
        return 0, math.prod(grid)
    stored = sync(listed())  # Zarr's own count takes time quadratic in the number of chunks
    return sum(array.metadata.encode_chunk_key(at) not in stored for at in np.ndindex(*grid)), math.prod(grid)


def warn_of_absent_chunks(array: Any, name: str) -> None:
    warn_of_absence(*absent_chunks(array), name, array.fill_value)


def warn_of_absence(absent: int, total: int, name: str, fill_value: Any) -> None:
    """Only a warning, because a writer may leave out a chunk that holds nothing but the fill value."""
    if absent:
        warnings.warn(
            f"{absent:,} of the {total:,} chunks of {name} are absent, and are read as the fill value "
            f"{fill_value}. Unless they were saved with only that value, copy the store again.",
            DataWarning,
            stacklevel=2,
        )


def dimensions(array: Any) -> tuple[str | None, ...]:
    """The names of the axes; empty if they have none."""
    return tuple(getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS", ()))


def encoding(array: Any) -> dict[str, Any]:
    """The attributes by which xarray would change the stored numbers. Empty if they mean what they say."""
    if array.dtype.kind not in "iuf":
        return {}
    attributes = dict(array.attrs)
    # xarray keeps _FillValue as the array's own fill value in format 2, and a float one as base64 in format 3.
    if array.metadata.zarr_format == 2 and dimensions(array) and array.metadata.fill_value is not None:
        attributes["_FillValue"] = array.metadata.fill_value
    return encoding_in(attributes)


def encoding_in(attributes: dict[str, Any]) -> dict[str, Any]:
    found = {key: attributes[key] for key in _PACKING if key in attributes}
    for key in _MASKS:
        if (mask := attributes.get(key)) is not None and not np.isnan(mask := _mask_value(mask)).all():
            found[key] = mask
    if " since " in str(attributes.get("units")) or str(attributes.get("dtype")).startswith("timedelta64"):
        found |= {key: attributes[key] for key in _TIMES if key in attributes}
    return found


def _mask_value(mask: Any) -> Any:
    if not isinstance(mask, str):
        return mask
    try:
        return struct.unpack("<d", base64.b64decode(mask))[0] if mask.endswith("=") else float(mask)
    except (ValueError, struct.error):  # a word, which no number equals
        return math.nan


def is_encoded(array: Any) -> bool:
    return bool(encoding(array))


def decoded(values: Array, attributes: dict[str, Any], name: str) -> Array:
    """Any part of an array whose ``encoding`` is ``attributes``, as xarray reads it."""
    if not attributes:
        return values
    try:
        import xarray
    except ImportError as error:
        raise InputError(
            f"{name} is encoded (it has {', '.join(attributes)}), and decoding it needs xarray. "
            "Install it with: pip install xarray."
        ) from error
    stored = xarray.Dataset({"values": ([f"axis {axis}" for axis in range(values.ndim)], values, attributes)})
    try:
        dates = xarray.coders.CFDatetimeCoder(use_cftime=False)
        return xarray.decode_cf(stored, decode_times=dates, decode_timedelta=True)["values"].to_numpy()
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(
            f"Cannot decode {name}, which has {attributes}, as numbers or as dates of the standard calendar "
            "between 1678 and 2261. Save it as plain numbers, or leave it out."
        ) from error

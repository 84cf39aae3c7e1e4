"""The cells of a DataArray that NetCDF marks as missing, but that xarray leaves as numbers."""

import warnings
from functools import partial
from typing import Any

import numpy as np

from krr_dask._data.cf_encoding import Encoding, encoding_in, repacked
from krr_dask._types import Array
from krr_dask.errors import DataWarning


def _masked(values: Array, encoding: Encoding, packing: dict[str, Any], name: str) -> Array:
    """Mask the cells that the encoding marks as missing, with a warning if there are any."""
    missing = encoding.missing(repacked(values, packing) if packing else values)
    if not missing.any():
        return values
    warnings.warn(
        f"Some cells of {name} hold a fill value or lie outside its valid range, and count as missing. Leave them "
        "out; or, if its attributes are out of date, call drop_attrs() on it.",
        DataWarning,
        stacklevel=2,
    )
    return np.ma.masked_array(values, missing)


def masked_data(array: Any) -> Any:
    """Return a DataArray's data with those cells masked. It stays lazy if it is Dask's.

    A valid range counts only if the array is as it was read. Arithmetic keeps the attributes but drops the encoding.
    """
    data = array.data
    if array.dtype.kind not in "iuf":
        return data
    stored_type = np.dtype(array.encoding.get("dtype", array.dtype))
    if "dtype" in array.encoding:
        attributes = array.encoding | array.attrs
    else:
        attributes = {key: array.attrs[key] for key in ("_FillValue", "missing_value") if key in array.attrs}
    encoding = encoding_in(attributes, stored_type, netcdf="source" in array.encoding or stored_type.kind == "f")
    if not encoding:
        return data
    unpacked = "scale_factor" in array.encoding or "add_offset" in array.encoding
    packing = array.encoding if unpacked and stored_type.kind in "iu" else {}
    if unpacked and not packing:  # floats cannot be packed again exactly
        return data
    mask = partial(_masked, encoding=encoding, packing=packing, name=f"the DataArray {array.name or ''}".strip())
    if isinstance(data, np.ndarray):
        return mask(data)
    return data.map_blocks(mask, meta=data._meta) if hasattr(data, "map_blocks") else data

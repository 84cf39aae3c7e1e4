"""What stored numbers mean under the NetCDF and CF conventions, in whichever format they are kept.

Cells are marked as missing as the netCDF4 library marks them. xarray does the rest: it unpacks numbers and decodes
times, but it knows neither valid ranges nor NetCDF's default fill values.
"""

import base64
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from krr_dask._types import Array
from krr_dask.errors import InputError

_PACKING, _MARKS = ("scale_factor", "add_offset", "_Unsigned"), ("_FillValue", "missing_value")
_LIMITS, _TIMES = ("valid_range", "valid_min", "valid_max"), ("units", "calendar", "dtype")
ENCODING_KEYS = _PACKING + _MARKS + _LIMITS + _TIMES
#: What NetCDF stores in a cell that is masked or never written, unless there is a ``_FillValue``. Bytes have none.
_DEFAULT_FILLS = {
    "i2": -32767,
    "u2": 65535,
    "i4": -2147483647,
    "u4": 4294967295,
    "i8": -9223372036854775806,
    "u8": 18446744073709551614,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


def default_fill(dtype: np.dtype) -> float | None:
    return _DEFAULT_FILLS.get(f"{dtype.kind}{dtype.itemsize}")


@dataclass(frozen=True)
class Encoding:
    """How one array's stored numbers differ from their meaning. It is false if they do not."""

    #: The attributes by which xarray changes the numbers.
    attributes: dict[str, Any] = field(default_factory=dict)
    #: A cell is missing if it is stored as one of the marks, or below the lowest or above the highest valid number.
    marks: tuple[Any, ...] = ()
    lowest: Any = None
    highest: Any = None

    def __bool__(self) -> bool:
        return bool(self.attributes or self.marks) or self.lowest is not None or self.highest is not None

    def missing(self, stored: Array) -> Array:
        """Mark the stored numbers that stand for a missing value."""
        stored = stored.astype(_meant_type(stored.dtype, self.attributes), copy=False)
        missing = np.zeros(stored.shape, bool)
        for mark in self.marks:
            missing |= stored == mark
        if self.lowest is not None:
            missing |= stored < self.lowest
        if self.highest is not None:
            missing |= stored > self.highest
        return missing


def encoding_in(attributes: Mapping[str, Any], dtype: np.dtype, netcdf: bool = False) -> Encoding:
    """Return the encoding of an array that has these attributes.

    ``netcdf`` says that its numbers may come from NetCDF.
    """
    if dtype.kind not in "iuf":
        return Encoding()
    for_xarray = {key: attributes[key] for key in _PACKING if key in attributes}
    if is_time(attributes) or str(attributes.get("dtype")).startswith("timedelta64"):
        for_xarray |= {key: attributes[key] for key in _TIMES if key in attributes}
    marks = []
    for key in _MARKS:
        numbers = _numbers(attributes.get(key))
        if numbers:
            for_xarray[key] = numbers[0]  # by which xarray chooses the type of the result
            marks += numbers
    # xarray gives floats a _FillValue of NaN when it saves them again, and leaves the default in their cells.
    if netcdf and ("_FillValue" not in attributes or dtype.kind == "f"):
        marks += _numbers(default_fill(dtype))
    lowest, highest = _valid_range(attributes, dtype)
    return Encoding(for_xarray, tuple(_as_stored(mark, dtype, attributes) for mark in marks), lowest, highest)


def is_time(attributes: Mapping[str, Any]) -> bool:
    return " since " in str(attributes.get("units"))


def _numbers(attribute: Any) -> list[Any]:
    """Return the numbers in an attribute, but for NaN. Zarr's format 3 keeps a float fill value as base64."""
    if isinstance(attribute, str):
        try:
            encoded = attribute.endswith("=")
            attribute = struct.unpack("<d", base64.b64decode(attribute))[0] if encoded else float(attribute)
        except (ValueError, struct.error):  # a word, which no number equals
            return []
    values = np.ravel(attribute).tolist()
    return [value for value in values if isinstance(value, int | float) and not math.isnan(value)]


def _meant_type(dtype: np.dtype, attributes: Mapping[str, Any]) -> np.dtype:
    """Return the type that the stored bits stand for.

    NetCDF-3 has no unsigned integers, so an attribute says how to take the bits.
    """
    if dtype.kind not in "iu":
        return dtype
    kind = {"true": "u", "false": "i"}.get(str(attributes.get("_Unsigned")), dtype.kind)
    return np.dtype(f"{kind}{dtype.itemsize}")


def _as_stored(number: Any, dtype: np.dtype, attributes: Mapping[str, Any]) -> Any:
    """Return a number from an attribute, as a cell of this type would hold it."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return dtype.type(number)
    meant = _meant_type(dtype, attributes)
    if meant.kind != dtype.kind and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
        return np.array(number, dtype).astype(meant).item()
    return number


def _valid_range(attributes: Mapping[str, Any], dtype: np.dtype) -> list[Any]:
    """Return the lowest and the highest valid stored number. Either is None if there is no such limit."""
    limits = _numbers(attributes.get("valid_range"))
    if len(limits) != 2:
        limits = [next(iter(_numbers(attributes.get(key))), None) for key in ("valid_min", "valid_max")]
    if _are_unpacked(limits, dtype, attributes):
        limits = [None if limit is None else round(_packed(limit, attributes)) for limit in limits]
        return limits if _scale_and_offset(attributes)[0] > 0 else limits[::-1]
    return [None if limit is None else _as_stored(limit, dtype, attributes) for limit in limits]


def _scale_and_offset(attributes: Mapping[str, Any]) -> tuple[float, float]:
    scales = _numbers(attributes.get("scale_factor"))
    offsets = _numbers(attributes.get("add_offset"))
    return scales[0] if scales and scales[0] else 1.0, offsets[0] if offsets else 0.0


def _packed(number: float, attributes: Mapping[str, Any]) -> float:
    scale, offset = _scale_and_offset(attributes)
    return (number - offset) / scale


def repacked(values: Array, attributes: Mapping[str, Any]) -> Array:
    """Return the integers that were unpacked to these values. They are floats, so that NaN stays."""
    scale, offset = _scale_and_offset(attributes)
    return np.rint((values - offset) / scale)


def _are_unpacked(limits: list[Any], dtype: np.dtype, attributes: Mapping[str, Any]) -> bool:
    """Return whether packed integers have their limits in unpacked units, as in many files older than CF's rule.

    Such limits are floats, and the integers can express them.
    """
    if dtype.kind == "f" or _scale_and_offset(attributes) == (1, 0):
        return False
    span = np.iinfo(_meant_type(dtype, attributes))
    given = [limit for limit in limits if limit is not None]
    return all(isinstance(limit, float) and span.min - 1 < _packed(limit, attributes) < span.max + 1 for limit in given)


def decoded(stored: Array, encoding: Encoding, name: str) -> Array:
    """Decode any part of an array. A missing number becomes NaN, and a missing time NaT.

    Integers come as a masked array if any is missing, so that their type is the same in every part.
    """
    if not encoding:
        return stored
    missing = encoding.missing(stored)
    if not missing.any():
        return _decoded_by_xarray(stored, encoding.attributes, name)
    # A mark could overflow as a date, so any valid number stands in for it.
    stand_in = 0 if missing.all() else stored.flat[np.argmin(missing)]
    values = _decoded_by_xarray(np.where(missing, stand_in, stored), encoding.attributes, name)
    if values.dtype.kind in "iu":
        return np.ma.masked_array(values, missing)
    return np.where(missing, np.array("NaN" if values.dtype.kind == "f" else "NaT", values.dtype), values)


def _decoded_by_xarray(stored: Array, attributes: dict[str, Any], name: str) -> Array:
    """Unpack numbers and decode times with xarray, which is imported only if there are such attributes."""
    if not attributes:
        return stored
    try:
        import xarray
    except ImportError as error:
        raise InputError(
            f"{name} is encoded (it has {', '.join(attributes)}), and decoding it needs xarray. "
            "Install it with: pip install xarray."
        ) from error
    if all(key in attributes for key in _MARKS):  # xarray warns of two, and the cells are marked already
        attributes = {key: value for key, value in attributes.items() if key != "missing_value"}
    dataset = xarray.Dataset({"values": ([f"axis {axis}" for axis in range(stored.ndim)], stored, attributes)})
    refusal = InputError(
        f"Cannot decode {name}, which has {attributes}, as numbers or as dates of the standard calendar "
        "between 1678 and 2261. Save it as plain numbers, or leave it out."
    )
    try:
        values = xarray.decode_cf(dataset, decode_timedelta=True)["values"].to_numpy()
    except (ValueError, TypeError, OverflowError) as error:
        raise refusal from error
    if values.dtype.kind == "O":  # cftime's dates
        raise refusal
    return values

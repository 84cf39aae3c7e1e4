"""Inputs whose axes carry names: pandas, polars, xarray and Dask frames. polars and xarray are never imported."""

from typing import Any

import numpy as np

from krr_dask._data.checks import library
from krr_dask._data.rows import unmasked
from krr_dask._data.xarray_input import masked_data
from krr_dask._types import Array
from krr_dask.errors import InputError


def is_frame(value: Any) -> bool:
    """Return whether a value is a pandas or Dask frame or series."""
    return library(value) == "pandas" and hasattr(value, "iloc") or is_dask_frame(value)


def is_dask_frame(value: Any) -> bool:
    return hasattr(type(value), "map_partitions") and hasattr(type(value), "to_dask_array")


def received(value: Any, name: str) -> Any:
    """Convert polars to pandas, and return other inputs as they are. Refuse those that are not one array."""
    kind = type(value).__name__
    if library(value) == "polars":
        if kind == "LazyFrame":
            raise InputError(
                f"{name} is a polars LazyFrame. Call collect() on it or, if it is too large for that, write it with "
                "sink_parquet() and open it with dask.dataframe.read_parquet()."
            )
        return value.to_pandas()
    if library(value) == "xarray" and kind in ("Dataset", "DataTree"):
        raise InputError(f"{name} is an xarray {kind}. Pass one of its variables, or join them with to_dataarray().")
    return value


def dims(value: Any) -> tuple[Any, ...]:
    return tuple(value.dims) if library(value) == "xarray" else ()


def bare(value: Any) -> Any:
    """Return the array inside a DataArray, lazy if it is Dask's, or any other value. Masked entries become NaN."""
    return unmasked(masked_data(value) if library(value) == "xarray" else value)


def labels(value: Any, axis: int) -> Any:
    """Return the pandas index of an axis, or None if its entries only have positions."""
    if library(value) == "xarray" and axis < value.ndim:
        found = getattr(value, "indexes", {}).get(value.dims[axis])
    elif is_frame(value) and axis < value.ndim and (axis or not is_dask_frame(value)):
        found = value.columns if axis else value.index
    else:
        return None
    return None if found is None or (found.name is None and is_counting(found)) else found


def is_counting(index: Any) -> bool:
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def column_names(value: Any) -> list[str] | None:
    found = labels(value, 1)
    return None if found is None else list(map(str, found))


def matched(value: Any, axis: int, names: Any, what: str, owner: str) -> Any:
    """Return ``value`` with an axis in the order of ``names``. It goes by position if either side has no names."""
    given = None if names is None else labels(value, axis)
    if given is None:
        return value
    import pandas as pd

    wanted = pd.Index(names)
    keys = given.map(str) if wanted.inferred_type == "string" else given
    if keys.equals(wanted):
        return value
    if len(keys) == len(wanted) and keys.is_unique and wanted.is_unique:
        order = keys.get_indexer(wanted)
        if order.min() >= 0:
            return _taken(value, axis, order)
    if given.inferred_type != "string":  # numbers left over from a selection are not names
        return value
    raise InputError(
        f"{what} has the names {given[:20].tolist()}, but {owner} are {wanted[:20].tolist()}. Give it the same names, "
        "or pass a NumPy array to go by position."
    )


def _taken(value: Any, axis: int, order: Array) -> Any:
    if is_dask_frame(value):
        return value[list(value.columns[order])]
    return value.isel({value.dims[axis]: order}) if dims(value) else value.take(order, axis=axis)


def vector(value: Any, names: Any, what: str, owner: str) -> Any:
    """Return a setting with one number for each of ``names``, in their order and without labels."""
    value = bare(matched(received(value, what), 0, names, what, owner))
    return np.asarray(value) if is_frame(value) else value


def columns_like(value: Any, names: Any, their_dims: Any, what: str, owner: str) -> Any:
    """Return a matrix with the columns of another, whose column names and dimensions are given."""
    value = received(value, what)
    if len(dims(value)) == len(their_dims or ()) == 2 and str(value.dims[0]) == str(their_dims[1]):
        value = value.transpose()
    return matched(value, 1, names, what, owner)


def rows_first(inputs: dict[str, Any]) -> dict[str, Any]:
    """Transpose DataArrays so that the dimension shared with X comes first, in the order of X's coordinate."""
    X = inputs["X"]
    arranged = dict(inputs)
    for name, value in inputs.items():
        shared = [dim for dim in dims(X) if dim in dims(value)]
        if name != "X" and shared:
            X = arranged["X"] = X.transpose(shared[0], ...)
            arranged[name] = matched(value.transpose(shared[0], ...), 0, labels(X, 0), name, "the rows of X")
    return arranged


def floats(table: Any) -> Array:
    """Return a pandas frame or series as float64, with NaN for what is missing."""
    dtypes = dict(table.dtypes.items()) if table.ndim == 2 else {table.name: table.dtype}
    try:
        if any(dtype.kind in "cmM" for dtype in dtypes.values()):
            raise TypeError("they hold times or complex numbers")
        return table.astype("float64").to_numpy()
    except (ValueError, TypeError) as error:
        text = [name for name, dtype in dtypes.items() if dtype.kind not in "biuf"]
        raise InputError(
            f"The columns {text} are not numeric ({error}). Code them as numbers, or use a job, which does."
        ) from error

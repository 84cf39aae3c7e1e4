"""Opening NetCDF or Zarr as a dataset of xarray's, whose variables hold the numbers as they are stored."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from krr_dask._data.location import Location
from krr_dask._tables.netcdf_groups import flattened, root_suffices
from krr_dask._tables.netcdf_length import require_whole
from krr_dask.errors import InputError

#: The NetCDF library cannot be entered by two threads.
LOCK = threading.RLock()
#: Each variable is decoded when it is read, so that one which cannot be does not spoil the others.
_AS_STORED = {"mask_and_scale": False, "decode_times": False, "decode_timedelta": False}


def xarray_for(location: Location, netcdf: bool) -> Any:
    """Import and return xarray, or raise an error that says what this location needs."""
    if netcdf and not location.local:
        raise InputError(f"{location} is remote, and NetCDF is read and written only on a file system. Use Zarr.")
    try:
        import xarray

        if netcdf:
            import netCDF4  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"{location} is a grid, which needs {error.name}. Install it with: pip install 'krr-dask[xarray]'."
        ) from error
    return xarray


def _open_zarr(location: Location, stack: ExitStack) -> Any:
    xarray = xarray_for(location, netcdf=False)
    store = location.zarr_store(read_only=True)
    options = {"engine": "zarr", "consolidated": False, "cache": False, "decode_coords": "all", **_AS_STORED}
    return stack.enter_context(xarray.open_dataset(store, **options))


def _open_netcdf(location: Location, wanted: Sequence[str], stack: ExitStack) -> Any:
    """Open a NetCDF file, with its groups flattened if the root lacks a wanted variable."""
    xarray = xarray_for(location, netcdf=True)
    options = {"engine": "netcdf4", "cache": False, "decode_coords": False, **_AS_STORED}
    try:
        dataset = stack.enter_context(xarray.open_dataset(location.url, **options))
    except OSError as error:
        if (error.errno or 0) >= 0:
            raise
        raise ValueError(error.strerror) from error  # the NetCDF library's codes are negative
    require_whole(location)
    if not root_suffices(dataset, wanted):
        groups = xarray.open_groups(location.url, **options)
        for group in groups.values():
            stack.enter_context(group)
        if len(groups) > 1:
            variables = flattened(groups, wanted, location)
            listed = " ".join(str(group.attrs.get("coordinates", "")) for group in groups.values())
            dataset = xarray.Dataset(variables, attrs={"coordinates": listed})
    # Only now, since a variable may name coordinates in another group.
    return xarray.decode_cf(dataset, concat_characters=False, decode_coords="all", **_AS_STORED)


@contextmanager
def stored_dataset(location: Location, netcdf: bool, wanted: Sequence[str]) -> Iterator[Any]:
    """Open a dataset, whose values must be read under ``LOCK``.

    NetCDF's groups are looked into if the root lacks a wanted name.
    """
    stack = ExitStack()
    try:
        with LOCK:
            dataset = _open_netcdf(location, wanted, stack) if netcdf else _open_zarr(location, stack)
        yield dataset
    finally:
        with LOCK:
            stack.close()

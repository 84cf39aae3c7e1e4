"""NetCDF, and grids that xarray wrote to Zarr, as a table with a row for each cell."""

import itertools
import math
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from krr_dask._data.arrays import BLOCK_BYTES
from krr_dask._data.location import Location
from krr_dask._data.zarr_input import dimensions, warn_of_absent_chunks
from krr_dask._space.geometry import LONGITUDES
from krr_dask._tables.binary import MATRIX, TypedFile, as_column
from krr_dask._tables.file import Batch
from krr_dask._tables.formats import zarr_marker
from krr_dask._tables.names import Header
from krr_dask._types import Array
from krr_dask.errors import InputError

#: The NetCDF library cannot be entered by two threads.
_LOCK = threading.RLock()


def xarray_for(location: Location, netcdf: bool) -> Any:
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


def is_grid(arrays: Mapping[str, Any]) -> bool:
    """Whether a Zarr group's variables cover one grid of numbered axes, and are not columns and matrices of rows."""
    axes = {name: dimensions(array) for name, array in arrays.items()}
    if MATRIX in arrays or not all(own and all(own) for own in axes.values()):
        return False
    words = (f"{array.attrs.get('coordinates', '')} {array.attrs.get('bounds', '')}" for array in arrays.values())
    helpers, indexes = set(" ".join(words).split()), {name for name, own in axes.items() if own == (name,)}
    variables = [set(own) for name, own in axes.items() if name not in helpers | indexes]
    placed = {
        axis for name in (helpers | indexes) & set(axes) if arrays[name].dtype.kind in "iuf" for axis in axes[name]
    }
    widest = max(variables, key=len, default=placed)
    return len(widest & placed) > 1 and all(len(own) > 1 and own <= widest for own in variables)


def _slabs(shape: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Consecutive runs of at most so many cells, as slices of the first axes."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step = most // max(math.prod(shape[axis + 1 :]), 1)
    for *outer, start in itertools.product(*map(range, shape[:axis]), range(0, shape[axis], step)):
        yield *(slice(at, at + 1) for at in outer), slice(start, min(start + step, shape[axis]))


class GridFile(TypedFile):
    """The grid is that of the wanted variables. Its coordinates are the first columns, the last axis first."""

    def __init__(self, location: Location, spare: float, wanted: Sequence[str]) -> None:
        super().__init__(location, spare)
        self._marker = zarr_marker(location)
        self.kind = "Zarr" if self._marker else "NetCDF"
        with self._dataset() as dataset:
            axes = {str(name): variable.dims for name, variable in dataset.variables.items() if variable.ndim}
            if not axes:
                raise InputError(f"{location} holds no variables. Save the dataset again.")
            known = Header(list(axes), location)
            used = [list(axes.values())[known.position(name)] for name in wanted if known.has(name)]
            needed = set().union(*used or [axes[name] for name in dataset.data_vars if name in axes] or axes.values())
            across = sorted(dataset.dims, key=lambda axis: axis.lower() in (*LONGITUDES, "x"))
            orders = [*sorted(axes.values(), key=len, reverse=True), across]
            order = next(own for own in [*used, *orders] if needed <= set(own))
            self.sizes: dict[str, int] = {axis: dataset.sizes[axis] for axis in order if axis in needed}
            longitudes = [name for name in axes if name.lower() in LONGITUDES]
            names = dict.fromkeys([*longitudes, *reversed(self.sizes), *dataset.coords, *axes])
            self._coordinates = list(map(str, dataset.coords))
        self._names = [name for name in names if name in axes and set(axes[name]) <= needed]
        self.header, self._count = Header(self._names, location), math.prod(self.sizes.values())

    @contextmanager
    def _dataset(self) -> Iterator[Any]:
        xarray = xarray_for(self.location, self._marker is None)
        source, options = self.location.url, dict[str, Any](engine="netcdf4")
        if self._marker:
            source, options = self.location.zarr_store(read_only=True), {"engine": "zarr", "consolidated": False}
        with self._reading(), _LOCK, warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            try:
                dataset = xarray.open_dataset(source, cache=False, decode_coords="all", **options)
            except OSError as error:
                if (error.errno or 0) >= 0:
                    raise
                raise ValueError(error.strerror) from error  # the NetCDF library's own codes are negative
        try:
            yield dataset
        finally:
            with _LOCK:
                dataset.close()

    def may_be_matrices(self, features: Sequence[str]) -> bool:
        """Whether these are Zarr arrays with no coordinate among them, which also read as rows of numbers."""
        known = Header(self._coordinates, self.location)
        return bool(self._marker and features) and all(self.header.has(own) and not known.has(own) for own in features)

    def coordinates(self) -> dict[str, Any]:
        """Those of the grid, with their attributes, for a map of predictions."""
        with self._dataset() as dataset, _LOCK:
            found = {
                name: own.variable.compute() for name, own in dataset.coords.items() if set(own.dims) <= set(self.sizes)
            }
        for variable in found.values():
            variable.encoding = {}
        return found

    def _values(self, variable: Any, name: str, slab: dict[str, slice], shape: dict[str, int]) -> Array:
        with self._reading(), _LOCK:
            part = variable.isel({axis: slab[axis] for axis in variable.dims if axis in slab}).load()
        values = part.set_dims(shape).transpose(*shape).to_numpy().ravel()
        if values.dtype.kind == "O" and not all(isinstance(value, str) for value in values[:1]):
            raise InputError(
                f"Cannot decode {name} in {self.location} as numbers, text, or dates of the standard calendar. "
                "Save it as plain numbers, or leave it out."
            )
        return values.astype(str) if values.dtype.kind in "OS" else values

    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        stored, first = {name: self._names[self.header.position(name)] for name in names}, 0
        if self._marker and skip == 0:
            import zarr

            group = zarr.open_group(self.location.zarr_store(read_only=True), mode="r")
            for name in stored.values():
                if not np.isnan(np.array(getattr(group[name], "fill_value", 0) or 0, float)):
                    warn_of_absent_chunks(group[name], f"{name} in {self.location}")
        with self._dataset() as dataset:
            for slices in _slabs(list(self.sizes.values()), max(16, BLOCK_BYTES // (8 * max(len(names), 1)))):
                slab = dict(zip(self.sizes, slices, strict=False))
                shape = self.sizes | {axis: own.stop - own.start for axis, own in slab.items()}
                if first + (count := math.prod(shape.values())) > skip:
                    values = {
                        name: self._values(dataset.variables[own], own, slab, shape) for name, own in stored.items()
                    }
                    for start in range(max(skip - first, 0), count, rows):
                        place = f"in {self.location}"
                        columns = {
                            name: as_column(own[start : start + rows], f"{name} {place}")
                            for name, own in values.items()
                        }
                        yield Batch(columns, min(rows, count - start), first + start + 1, f"{self.location}, cell")
                first += count

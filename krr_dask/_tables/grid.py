"""NetCDF, and grids that xarray wrote to Zarr, as a table with a row for each cell."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from krr_dask._data.arrays import BLOCK_BYTES
from krr_dask._data.cf_encoding import decoded, encoding_in, is_time
from krr_dask._data.location import Location
from krr_dask._data.zarr_input import dimensions, may_hold_default_fill, warn_of_absent_chunks
from krr_dask._space.globe import LONGITUDES
from krr_dask._tables.array_group import as_array_column
from krr_dask._tables.binary import MATRIX, TypedFile
from krr_dask._tables.file import Batch
from krr_dask._tables.formats import zarr_marker
from krr_dask._tables.grid_dataset import LOCK, stored_dataset, xarray_for
from krr_dask._tables.names import Header, plain_name
from krr_dask._tables.slabs import SlabReader, slabs
from krr_dask._types import Array
from krr_dask.errors import InputError

#: The attributes by which a coordinate names the variable that has the edges of its cells.
_EDGES = ("bounds", "climatology")


def is_grid(arrays: Mapping[str, Any]) -> bool:
    """Return whether a Zarr group's variables cover one grid of numbered axes, rather than forming a table."""
    axes = {name: dimensions(array) for name, array in arrays.items() if array.shape}
    if MATRIX in axes or not all(names and all(names) for names in axes.values()):
        return False
    references = (str(array.attrs.get(key, "")) for array in arrays.values() for key in ("coordinates", *_EDGES))
    indexes = {name for name, names in axes.items() if names == (name,)}
    helpers = indexes | set(" ".join(references).split())
    measured = [set(names) for name, names in axes.items() if name not in helpers]
    numbered = {axis for name in helpers & set(axes) if arrays[name].dtype.kind in "iuf" for axis in axes[name]}
    widest = max(measured, key=len, default=numbered)
    return len(widest & numbered) > 1 and all(len(names) > 1 and names <= widest for names in measured)


def _grid_sizes(dataset: Any, wanted: Sequence[str], source: Location) -> dict[str, int]:
    """Return the size of each axis of the wanted variables, or else of all measurements.

    The axes are in the order of a variable that has them all.
    """
    axes = {str(name): variable.dims for name, variable in dataset.variables.items() if variable.ndim}
    if not axes:
        raise InputError(f"{source} holds no variables. Save the dataset again.")
    known = Header(list(axes), source)
    used = [list(axes.values())[known.position(name)] for name in wanted if known.has(name)]
    measured = [axes[name] for name in dataset.data_vars if name in axes]
    needed = set().union(*(used or measured or axes.values()))
    widest_first = sorted(axes.values(), key=len, reverse=True)
    longitude_last = sorted(dataset.dims, key=lambda axis: axis.lower() in (*LONGITUDES, "x"))
    order = next(order for order in [*used, *widest_first, longitude_last] if needed <= set(order))
    return {axis: dataset.sizes[axis] for axis in order if axis in needed}


def _names_on_grid(dataset: Any, sizes: dict[str, int]) -> list[str]:
    """Return the variables that have a value for each cell, scalars too.

    Coordinates come first, and the longitude leads.
    """
    variables = {name: variable for name, variable in dataset.variables.items() if set(variable.dims) <= set(sizes)}
    longitudes = [name for name in variables if name.lower() in LONGITUDES]
    coordinates = sorted(dataset.coords, key=lambda name: dataset.variables[name].ndim == 0)
    ordered = dict.fromkeys([*longitudes, *reversed(sizes), *coordinates, *variables])
    return [name for name in ordered if name in variables]


def _is_grid_mapping(variable: Any) -> bool:
    return variable.ndim == 0 and any(key in variable.attrs for key in ("grid_mapping_name", "crs_wkt"))


def _copied(xarray: Any, variable: Any) -> Any:
    """Return a variable that is written as it was stored, but for its chunks and compression."""
    edges = {key: variable.encoding[key] for key in _EDGES if key in variable.encoding}
    unfilled = {} if "_FillValue" in variable.attrs else {"_FillValue": None}
    return xarray.Variable(variable.dims, variable.to_numpy(), variable.attrs | edges, unfilled)


class GridFile(TypedFile):
    """A dataset with a row for each cell of the wanted variables' grid.

    The coordinates are the first columns, the last axis first.

    A scalar can be read as a column, but is in the header only if it is asked for or tells a table's files apart.
    """

    def __init__(self, location: Location, spare: float, wanted: Sequence[str], features: Sequence[str] = ()) -> None:
        super().__init__(location, spare)
        self._marker = zarr_marker(location)
        self.kind = "Zarr" if self._marker else "NetCDF"
        self._wanted = [*wanted, *features]
        with self._dataset() as dataset:
            self.sizes = _grid_sizes(dataset, wanted, location)
            self._coordinates = list(map(str, dataset.coords))
            self._names = _names_on_grid(dataset, self.sizes)
            variables = {name: dataset.variables[name] for name in self._names}
            scalars = {name: variable for name, variable in variables.items() if variable.ndim == 0}
            #: The scalars that place the whole grid, such as its time or its height.
            self.scalar_coordinates = {
                name: self._scalar(variable, name)
                for name, variable in scalars.items()
                if (name in dataset.coords or is_time(variable.attrs)) and not _is_grid_mapping(variable)
            }
            self._cell_bytes = {name: variable.dtype.itemsize for name, variable in variables.items()}
        self._count = math.prod(self.sizes.values())
        self._readable = Header(self._names, location)
        self._hidden = set(scalars)
        asked = set(map(plain_name, self._wanted))
        self.show([name for name in scalars if plain_name(name) in asked])

    def show(self, scalars: Sequence[str]) -> None:
        """Put these scalar variables in the header."""
        self._hidden = self._hidden.difference(scalars)
        self.header = Header([name for name in self._names if name not in self._hidden], self.location)

    @contextmanager
    def _dataset(self) -> Iterator[Any]:
        with self._reading(), stored_dataset(self.location, self._marker is None, self._wanted) as dataset:
            yield dataset

    def _stored_name(self, name: str) -> str:
        if self.header.has(name) or not self._readable.has(name):
            shown = [name for name in self._names if name not in self._hidden]
            return shown[self.header.position(name)]
        return self._names[self._readable.position(name)]

    def require(self, names: Sequence[str]) -> None:
        for name in names:
            self._stored_name(name)

    def held_bytes(self, names: Sequence[str]) -> float:
        """Return the memory for bands of chunks, which is never more than the variables themselves take."""
        return min(self._room, self._count * sum(self._cell_bytes[self._stored_name(name)] for name in names))

    def may_be_matrices(self, features: Sequence[str]) -> bool:
        """Return whether these are Zarr arrays with no coordinate among them, which also read as rows of numbers."""
        coordinates = Header(self._coordinates, self.location)
        are_measurements = all(self.header.has(name) and not coordinates.has(name) for name in features)
        return bool(self._marker and features) and are_measurements

    def coordinates(self) -> Any:
        """Return the grid's stored coordinates, with their bounds and grid mapping, for a map of predictions."""
        xarray = xarray_for(self.location, self._marker is None)
        with self._dataset() as dataset, LOCK:
            mapping = self._grid_mapping(dataset)
            names = [name for name in self._names if name in dataset.coords or name in self.scalar_coordinates]
            if mapping and mapping in dataset.variables:
                names.append(mapping)
            coordinates = {name: _copied(xarray, dataset.variables[name]) for name in names}
            edges = [
                variable.attrs[key] for variable in coordinates.values() for key in _EDGES if key in variable.attrs
            ]
            bounds = {name: _copied(xarray, dataset.variables[name]) for name in edges if name not in coordinates}
        return xarray.Dataset(bounds, coordinates, {"grid_mapping": mapping} if mapping else {})

    def _grid_mapping(self, dataset: Any) -> str | None:
        """Return the grid mapping that the variables on this grid name, or else the file's only one."""
        named = [dataset.variables[name].encoding.get("grid_mapping") for name in self._names]
        present = [name for name, variable in dataset.variables.items() if _is_grid_mapping(variable)]
        return next(filter(None, named), present[0] if len(present) == 1 else None)

    def _decoded(self, stored: Array, attributes: Mapping[str, Any], name: str) -> Array:
        """Decode a variable's stored values. Missing text becomes empty, and a missing number NaN."""
        place = f"{name} in {self.location}"
        if stored.dtype.kind == "O" and not all(isinstance(value, str) for value in stored[:1]):
            raise InputError(f"Cannot decode {place} as numbers or text. Save it as plain numbers, or leave it out.")
        if stored.dtype.kind in "OSU":
            text = stored.astype(str)
            marks = [attributes[key] for key in ("_FillValue", "missing_value") if key in attributes]
            return np.where(np.isin(text, np.array(marks).astype(str)), "", text)
        from_netcdf = self._marker is None or may_hold_default_fill(stored.dtype)
        return decoded(stored, encoding_in(attributes, stored.dtype, from_netcdf), place)

    def _scalar(self, variable: Any, name: str) -> str:
        """Return a text that is the same in two files if their scalars are."""
        with LOCK:
            stored = variable.to_numpy().ravel()
        try:
            return str(self._decoded(stored, variable.attrs, name)[0])
        except InputError:  # which is raised again if the column is used
            return f"{stored[0]} {variable.attrs.get('units')}"

    def _warn_of_absent_chunks(self, names: Sequence[str]) -> None:
        """Warn of absent chunks, unless they read as NaN and so are reported as missing values."""
        import zarr

        group = zarr.open_group(self.location.zarr_store(read_only=True), mode="r")
        for name in names:
            array: Any = group[name]
            reads_as_nan = array.dtype.kind == "f" and array.fill_value is not None and np.isnan(array.fill_value)
            if array.shape and not reads_as_nan:
                warn_of_absent_chunks(array, f"{name} in {self.location}")

    def _cells(self, variable: Any, stored: Array, name: str, shape: dict[str, int]) -> Array:
        """Return a slab of one variable, with a value for each cell."""
        xarray = xarray_for(self.location, self._marker is None)
        places = xarray.Variable(variable.dims, np.arange(stored.size).reshape(stored.shape))
        place_of_cell = places.set_dims(shape).transpose(*shape).to_numpy().ravel()
        return self._decoded(stored.ravel(), variable.attrs, name)[place_of_cell]

    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        stored_names = {name: self._stored_name(name) for name in names}
        if self._marker and skip == 0:
            self._warn_of_absent_chunks(list(stored_names.values()))
        shares = max(len(names), 1)
        with self._dataset() as dataset:
            variables = {name: dataset.variables[stored] for name, stored in stored_names.items()}
            readers = {name: SlabReader(variable, self._room / shares) for name, variable in variables.items()}
            first = 0
            for slices in slabs(list(self.sizes.values()), max(16, BLOCK_BYTES // (8 * shares))):
                slab = dict(zip(self.sizes, slices, strict=False))
                shape = self.sizes | {axis: part.stop - part.start for axis, part in slab.items()}
                count = math.prod(shape.values())
                if first + count > skip:
                    with LOCK:
                        stored = {name: reader.read(slab) for name, reader in readers.items()}
                    cells = {name: self._cells(variables[name], stored.pop(name), name, shape) for name in readers}
                    for start in range(max(skip - first, 0), count, rows):
                        columns = {
                            name: as_array_column(values[start : start + rows], f"{name} in {self.location}")
                            for name, values in cells.items()
                        }
                        yield Batch(columns, min(rows, count - start), first + start + 1, f"{self.location}, cell")
                first += count


def show_differing_scalars(files: Sequence[GridFile]) -> None:
    """Make a column of each scalar coordinate that all these files have, and not with the same value."""
    if not files:
        return
    shared = [name for name in files[0].scalar_coordinates if all(name in file.scalar_coordinates for file in files)]
    differing = [name for name in shared if len({file.scalar_coordinates[name] for file in files}) > 1]
    for file in files:
        file.show(differing)

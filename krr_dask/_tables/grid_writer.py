"""Writing a stream of tables as a dataset of xarray's, with a cell for each row."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from krr_dask._data.location import Location
from krr_dask._tables.grid_dataset import xarray_for


@dataclass(frozen=True)
class OutputGrid:
    """The grid on which predictions are written as a map."""

    sizes: dict[str, int]
    #: A dataset of the coordinates and their bounds. Its attributes are given to each variable of the map.
    coordinates: Any
    #: Variables with a leading dimension ``sample``, each with the columns that it is made of.
    sampled: dict[str, list[str]] = field(default_factory=dict)

    def dataset(self, location: Location, netcdf: bool, tables: Iterable[Any]) -> Any:
        """Gather the tables into one dataset in memory. A missing number is NaN, and a missing text is empty."""
        count = math.prod(self.sizes.values())
        at = 0
        stacks = {name: np.empty((len(parts), count)) for name, parts in self.sampled.items()}
        columns = {
            part: line for name, stack in stacks.items() for part, line in zip(self.sampled[name], stack, strict=True)
        }
        stacked = set(columns)
        for table in tables:
            for name, column in zip(table.column_names, table.columns, strict=True):
                if pa.types.is_timestamp(column.type):
                    values = column.to_numpy()
                elif pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
                    values = column.to_numpy().astype(float)
                else:
                    values = pc.cast(column, pa.string()).fill_null("").to_numpy()
                if name not in columns:
                    columns[name] = np.empty(count, values.dtype)
                columns[name][at : at + len(values)] = values
            at += len(table)
        assert at == count
        shape = tuple(self.sizes.values())
        variables = {
            name.replace("/", "%2F"): (tuple(self.sizes), values.reshape(shape), self.coordinates.attrs)
            for name, values in columns.items()
            if name not in self.coordinates and name not in stacked
        }
        for name, stack in stacks.items():
            variables[name.replace("/", "%2F")] = (
                ("sample", *self.sizes),
                stack.reshape(-1, *shape),
                self.coordinates.attrs,
            )
        return xarray_for(location, netcdf).Dataset(
            variables | dict(self.coordinates.data_vars), self.coordinates.coords
        )


def write_dataset(dataset: Any, location: Location, netcdf: bool) -> None:
    if netcdf:
        dataset.to_netcdf(location.url, engine="netcdf4")
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Consolidated metadata")
        dataset.to_zarr(location.zarr_store(), mode="w-", zarr_format=3, write_empty_chunks=True)

"""Columns that are only carried along, such as identifiers."""

from typing import Any

import numpy as np
import pyarrow as pa

from krr_dask._tables.arrow_values import is_period, period_names
from krr_dask._tables.file import Batch
from krr_dask._types import Array
from krr_dask.errors import InputError


def pack_table(table: Any) -> Array:
    """Return an Arrow table as bytes, to go beside arrays in one file."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def unpack_table(packed: Array) -> Any:
    return pa.ipc.open_stream(pa.py_buffer(packed)).read_all()


def copied_columns(batch: Batch, names: list[str]) -> dict[str, Any]:
    columns = {}
    for name in names:
        values = batch.columns[name]
        if not isinstance(values, pa.Array):
            raise InputError(f"{name!r} is a matrix, so it cannot be copied to the predictions as an identifier.")
        columns[name] = period_names(values) if is_period(values) else values
    return columns

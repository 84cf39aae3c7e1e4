"""Which columns of a file are a stored model's features."""

from dataclasses import replace

import pyarrow as pa

from krr_dask._storage.manifest import Interface
from krr_dask._tables.binary import MATRIX
from krr_dask._tables.cells import note
from krr_dask._tables.coding import Coding, Column
from krr_dask._tables.names import is_unnamed
from krr_dask._tables.table import Table
from krr_dask.errors import InputError


def named_coding(interface: Interface) -> Coding | None:
    """The job's coding, or the column names of a model fitted in Python."""
    if interface.coding is not None:
        return Coding.from_json(interface.coding)
    return Coding([Column(name, "number") for name in interface.feature_names]) if interface.feature_names else None


def _has_matrix(table: Table) -> bool:
    """Whether the file holds features that have no names, and not merely a column that is called X."""
    if table.files[0].delimiter is not None or not table.header.has(MATRIX):
        return False
    if table.header.names == [MATRIX] and table.files[0].location.name.lower().endswith((".npy", ".zarr")):
        return True
    for batch, _ in table.batches([MATRIX], rows=16):
        values = batch.columns[MATRIX]
        return not isinstance(values, pa.Array) or pa.types.is_nested(values.type)
    return False


def _by_name(coding: Coding, table: Table) -> Coding:
    """Names match whatever their case, so two of the model's could find the same column."""
    users: dict[int, str] = {}
    for column in coding.columns:
        if (other := users.setdefault(table.header.position(column.name), column.name)) != column.name:
            raise InputError(
                f"{table.location} has one column for the model's features {other!r} and {column.name!r}. "
                "Give both, spelt exactly so."
            )
    return coding


def _by_position(features: int, table: Table, keep: list[str]) -> Coding:
    names = [name for name in table.header.names if name not in keep and not is_unnamed(name)]
    if len(names) not in (1, features):
        raise InputError(
            f"The model was fitted on {features} unnamed features, but {table.location} has {len(names)} columns. "
            "Give just the features, in order, and name any others with --keep."
        )
    listed = ", ".join(map(repr, names[:8])) + ", ..." * (len(names) > 8)
    note(f"The model was fitted without column names, so the file's columns are taken in order: {listed}.")
    return Coding([Column(name, "number", features // len(names)) for name in names])


def match_columns(coding: Coding | None, features: int, table: Table, keep: list[str]) -> Coding:
    """By name where the model and the file both have names, and by position only where one has none."""
    matrix = [Column(MATRIX, "vector", features)]
    if coding is None:
        return Coding(matrix) if _has_matrix(table) else _by_position(features, table, keep)
    if coding.texts or all(table.header.has(column.name) for column in coding.columns) or not _has_matrix(table):
        return _by_name(coding, table)
    note(f"{table.location} holds a matrix without column names, so its columns are taken in the model's order.")
    return replace(coding, columns=matrix)

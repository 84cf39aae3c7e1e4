"""Columns that are probably not what the user takes them for."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from krr_dask._ingest.sample import TableSample
from krr_dask._tables.cells import CellReader
from krr_dask._tables.coding import Column
from krr_dask._tables.file import Batch
from krr_dask._tables.names import plain_name

_LEAST_ROWS = 20
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|index|uid|serial))$|(?i:^id[\W_])|[a-z](Id|ID)$")
#: So many equal pairs are expected by chance that to find none is a sign of design.
_EXPECTED_PAIRS = 7


def counts_rows(batch: Batch, column: Column) -> bool:
    """Return whether a column's first cells count up by one from 0 or from 1."""
    if column.kind != "number" or batch.count < _LEAST_ROWS:
        return False
    if str(batch.columns[column.name][0].as_py()).strip() not in ("0", "1"):
        return False
    cells = [str(cell).strip() for cell in batch.columns[column.name][:200].to_pylist()]
    first = 1 if cells[0] == "1" else 0
    return cells == [str(first + row) for row in range(len(cells))]


def has_id_name(column: Column) -> bool:
    return bool(_ID_NAME.search(column.name))


def numbers_rows(batch: Batch, column: Column) -> bool:
    """Return whether a column has a different whole number in each row. In rising order, it may as well be a time."""
    values = batch.columns[column.name]
    if column.kind != "number" or not isinstance(values, pa.Array) or len(values) < _LEAST_ROWS:
        return False
    try:
        values = pc.cast(values.drop_null(), pa.int64()).to_numpy()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return False
    if len(values) < _LEAST_ROWS or len(np.unique(values)) < len(values):
        return False
    shuffled = 0 < np.sum(np.diff(values) > 0) < len(values) - 1
    return has_id_name(column) or (shuffled and len(values) ** 2 > 2 * _EXPECTED_PAIRS * np.ptp(values.astype(float)))


def is_identifier(reader: CellReader, batch: Batch, column: Column) -> bool:
    """Return whether a text column has more distinct values than half of its rows."""
    if column.kind != "text":
        return False
    labels = reader.labels(batch, column.name, column.literal).drop_null()
    return len(labels) >= _LEAST_ROWS and 2 * len(pc.unique(labels)) > len(labels)


def diagnose_column(
    reader: CellReader, sample: TableSample, column: Column, named: bool, index: bool
) -> tuple[bool, str | None]:
    """Return whether to use a feature, and what to tell the user.

    A column that the job has ``named`` is always used.
    """
    name = column.name
    batch = sample.of(column.name)
    if not named and counts_rows(sample.first, column):
        return (
            True,
            f"The column {name!r} counts the rows, and is a feature. If it is an index, list it under data.exclude.",
        )
    if not named and index and column.kind != "text":
        return (
            True,
            f"The column {name!r} is a saved index, and is a feature. To leave it out, list it under data.exclude.",
        )
    if not named and numbers_rows(batch, column):
        return True, (
            f"The column {name!r} has another whole number in each row, and is a feature. If it is an identifier, "
            "list it under data.id or data.exclude."
        )
    if column.kind != "text":
        return True, None
    labels = reader.labels(batch, name, column.literal).drop_null()
    levels = pc.unique(labels).to_pylist()
    numeric = [level for level in levels if level.lstrip("+-")[:1].isdigit()]
    if not named and is_identifier(reader, batch, column):
        units = " If it holds numbers with a unit, remove the unit." if len(numeric) == len(levels) else ""
        return False, (
            f"Left out the column {name!r}: with {len(levels):,} different texts in {len(labels):,} rows, such as "
            f"{levels[0][:40]!r}, it looks like an identifier. List it under data.categorical to use it.{units}"
        )
    if len({plain_name(level).rstrip(".") for level in levels}) < len(levels):
        return True, f"The column {name!r} has levels that differ only in letter case or the like; they are kept apart."
    if not named and len(numeric) > max(2, len(levels) / 2):
        return True, (
            f"The column {name!r} is one-hot coded, though most of its levels start like numbers, such as "
            f"{numeric[0][:40]!r}. If it holds numbers, remove any units and list its words under data.na_values."
        )
    return True, None

"""The first rows of a job's input, across its files, from which the kind of each column is judged."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from krr_dask._tables.cells import CellReader, is_text, is_vector, undictionaried
from krr_dask._tables.coding import MOST_LEVELS
from krr_dask._tables.file import Batch
from krr_dask._tables.table import Table

#: Enough for every level of a text to recur.
_ROWS = 2 * MOST_LEVELS + 1
#: In a table wider than this, columns of numbers are judged by the first batch alone.
_COLUMNS = 1000


class TableSample:
    """The first batch of a table, and more rows of the columns that it is too short to judge."""

    def __init__(self, table: Table, first: Batch, reader: CellReader) -> None:
        self.first = first
        self._table = table
        self._reader = reader

    def _undecided(self, name: str) -> bool:
        values = undictionaried(self.first.columns[name])
        if is_vector(values) or pa.types.is_floating(values.type):
            return False
        return len(self.first.columns) <= _COLUMNS or self._reader.kind(self.first, name) != "number"

    @cached_property
    def _parts(self) -> dict[str, list[Any]]:
        """More of each column that the first batch is too short to judge."""
        if self.first.count >= _ROWS:
            return {}
        names = [name for name in self.first.columns if name in self._table.header.names]
        parts: dict[str, list[Any]] = {name: [] for name in names if self._undecided(name)}
        if not parts:
            return parts
        rows = 0
        for batch, _ in self._table.batches(list(parts), rows=_ROWS):
            for name, found in parts.items():
                values = undictionaried(batch.columns[name][: _ROWS - rows])
                if not is_vector(values):
                    found.append(values.cast(pa.string()) if is_text(values) else values)
            rows += batch.count
            if rows >= _ROWS:
                break
        return parts

    def of(self, name: str) -> Batch:
        """Return all the sampled cells of one column."""
        parts = [part for part in self._parts.get(name, []) if part.null_count < len(part)]
        if not parts:
            return self.first
        values = pa.concat_arrays([part for part in parts if part.type == parts[0].type])
        return replace(self.first, columns={name: values}, count=len(values))

    def kind(self, name: str) -> str | None:
        batch = self.of(name)
        kind = self._reader.kind(batch, name)
        if kind == "text" and batch.count > self.first.count and self._reader.kind(self.first, name) == "date":
            return "date"  # each file may write dates in its own way
        return kind

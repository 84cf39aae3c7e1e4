"""The first rows of a job's input, across its files, from which the kind of each column is judged."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from krr_dask._tables.cells import CellReader, is_text, is_vector, undictionaried
from krr_dask._tables.coding import MOST_LEVELS
from krr_dask._tables.file import Batch
from krr_dask._tables.table import Table

#: Enough for every level of a text to recur.
_ROWS = 2 * MOST_LEVELS + 1
#: In a table wider than this, columns of numbers are judged by the first batch alone.
_COLUMNS = 1000
#: The share of the rows in a window is judged at so many places, or from so many batches in a row, of so many rows.
_PROBES, _READ_PROBES, _PROBED_ROWS = 16, 64, 16384


def _probes(table: Table) -> Iterator[Batch]:
    """Yield the window's columns at places that are spread over the table. Text must be read from its start."""
    names = table.window.columns
    files = table.files[:: -(-len(table.files) // _PROBES)]
    for file in files:
        entries = file.entry_rows(names)
        if len(entries) < 2:
            yield from itertools.islice(file.batches(names, 0, _PROBED_ROWS), _READ_PROBES // len(files))
            continue
        for start in entries[:: -(-len(entries) * len(files) // _PROBES)]:
            yield from itertools.islice(file.batches(names, start, _PROBED_ROWS), 1)


def share_in_window(table: Table) -> float:
    """Estimate the share of a table's rows that are in its window. It is one if no row that is looked at is."""
    if not table.window:
        return 1.0
    reader = CellReader(table.dialect, lenient=True, held=[])
    marks = [table.window.keeps(reader, batch) for batch in _probes(table)]
    return sum(map(np.count_nonzero, marks)) / max(sum(map(len, marks)), 1) or 1.0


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
        window = self._table.window
        for whole, _ in self._table.batches(list(dict.fromkeys([*parts, *window.columns])), rows=_ROWS):
            batch = window.selected(self._reader, whole)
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

"""The records of a stage's cells, each cell a run of rows in memory, in a scratch file or in a stored model."""

import os
import uuid
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from krr_dask._data.location import Location
from krr_dask._data.row_files import RowFile
from krr_dask._data.rows import BLOCK_BYTES, Deferred, Rows, loaded
from krr_dask._types import Array

Source = RowFile | Rows
SOURCE, START, STOP, CHECKSUM = range(4)


def _remove(folder: Location, process: int) -> None:
    if os.getpid() == process:  # and not a fork of it
        folder.remove()


class _Keeper:
    """Removes a folder once nothing in this process refers to it. Copies that are sent to workers do nothing."""

    def __init__(self, folder: Location) -> None:
        weakref.finalize(self, _remove, folder, os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _run_of(rows: Rows, start: int, stop: int, recent: dict[tuple[int, int], Array]) -> Array:
    """Return some consecutive rows. ``recent`` keeps the last block that was read, which the next run may need."""
    first, last = np.searchsorted(rows.offsets, [start, stop - 1], side="right") - 1
    pieces = []
    for number in range(first, last + 1):
        key = id(rows), number
        if key not in recent:
            recent.clear()
            recent[key] = loaded(rows.parts[number][0])
        offset = rows.offsets[number]
        pieces.append(recent[key][max(start - offset, 0) : stop - offset])
    return pieces[0] if len(pieces) == 1 else np.vstack(pieces)


@dataclass(frozen=True)
class CellTable(Deferred):
    """As a deferred value it is all its records, cell after cell."""

    sources: tuple[Source, ...]
    #: For each cell: its source, where its rows start and stop there, and in a file their checksum.
    runs: Array
    #: The leading columns of the sources that belong to it.
    width: int

    @classmethod
    def over(cls, rows: Rows, sizes: Array) -> "CellTable":
        """Return the table whose cells, of these sizes, follow each other in the rows."""
        stops = np.cumsum(sizes)
        zeros = np.zeros_like(stops)
        return cls((rows,), np.column_stack([zeros, stops - sizes, stops, zeros]), rows.features)

    @classmethod
    def joined(cls, tables: "list[CellTable]", width: int) -> "CellTable":
        """Return the cells of all the tables, in turn."""
        firsts = np.cumsum([0, *(len(table.sources) for table in tables)])
        runs = [table.runs + [first, 0, 0, 0] for table, first in zip(tables, firsts, strict=False)]
        return cls(tuple(source for table in tables for source in table.sources), np.vstack(runs), width)

    @property
    def sizes(self) -> Array:
        return self.runs[:, STOP] - self.runs[:, START]

    @property
    def nbytes(self) -> float:
        return 8.0 * self.width * int(self.sizes.sum())

    @property
    def in_memory(self) -> bool:
        return all(isinstance(source, Rows) and source.in_memory for source in self.sources)

    def subset(self, cells: Array | slice) -> "CellTable":
        """Return some cells, with only the sources that they need."""
        runs = self.runs[cells].copy()
        used, runs[:, SOURCE] = np.unique(runs[:, SOURCE], return_inverse=True)
        return CellTable(tuple(self.sources[number] for number in used), runs, self.width)

    def cells(self, numbers: Iterable[int]) -> Iterator[Array]:
        """Yield the records of these cells, which must not be changed."""
        recent: dict[tuple[int, int], Array] = {}
        for number in numbers:
            position, start, stop, checksum = self.runs[number].tolist()
            source = self.sources[position]
            if isinstance(source, RowFile):
                yield source.read(start, stop, checksum)[:, : self.width]
            else:
                yield _run_of(source, start, stop, recent)[:, : self.width]

    def load(self) -> Array:
        return np.vstack(list(self.cells(range(len(self.runs)))))

    def as_rows(self) -> Rows:
        """Return the records in blocks of whole cells."""
        stops = np.cumsum(self.sizes)
        ends = np.flatnonzero(np.diff(8 * self.width * (stops - 1) // BLOCK_BYTES, append=-1)) + 1
        parts = [(self.subset(slice(*bounds)), None, None) for bounds in pairwise([0, *ends.tolist()])]
        generations = (source.generation for source in self.sources if isinstance(source, Rows))
        return Rows(
            parts,
            np.append(0, stops[ends - 1]),
            self.width,
            0,
            in_memory=self.in_memory,
            generation=next(filter(None, generations), None),
            is_temporary=self.in_memory or any(isinstance(source, RowFile) for source in self.sources),
        )

    def held(self) -> "CellTable":
        """Return the table with its records in memory."""
        rows = self.as_rows()
        parts = [(part[0].load(), None, None) for part in rows.parts]
        return CellTable.over(Rows(parts, rows.offsets, self.width, 0, in_memory=True), self.sizes)

    def outliving(self, scratch: Location) -> "CellTable":
        """Return the table with its files from this scratch folder in a folder beside it, which goes with the table."""
        folder = scratch.parent / f"krr-dask-model-{uuid.uuid4().hex}"
        keeper = _Keeper(folder)

        def moved(number: int, source: Source) -> Source:
            if not isinstance(source, RowFile) or source.keeper is not None:
                return source
            file = RowFile(folder / str(number), source.width, keeper)
            source.chunk.link_at(file.chunk)
            return file

        return replace(self, sources=tuple(moved(*pair) for pair in enumerate(self.sources)))

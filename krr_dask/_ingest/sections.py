"""A job's input in sections, each with the matching rows of any separate targets."""

import bisect
import itertools
from dataclasses import dataclass

from krr_dask._ingest.layout import Layout
from krr_dask._ingest.readers import Readers
from krr_dask._ingest.source import Source
from krr_dask._tables.dividing import Piece, divided, is_worth_dividing
from krr_dask._tables.file import Extent
from krr_dask._tables.table import Table


@dataclass(frozen=True)
class Section:
    """The part of an input that one task parses."""

    source: Source
    pieces: list[Piece]

    @property
    def opens_file(self) -> bool:
        return self.pieces[0].opens_file

    @property
    def outline(self) -> list:
        return [[file, extent and [extent.start, extent.stop]] for file, extent, _ in self.pieces]


def is_large(source: Source, layout: Layout) -> bool:
    """Return whether tasks are worth it. Targets in a separate file are found by row, which text does not allow."""
    if len(source.tables) > 1 and source.reads_text:
        return False
    return is_worth_dividing(source.table, layout.row_bytes)


def _rows_of(table: Table, offsets: list[int], start: int, stop: int) -> Table:
    numbers = range(bisect.bisect_right(offsets, start) - 1, bisect.bisect_left(offsets, stop))
    return table.narrowed(
        [(at, Extent(max(start - offsets[at], 0), min(stop, offsets[at + 1]) - offsets[at])) for at in numbers]
    )


def _narrowed(source: Source, groups: list[list[Piece]]) -> list[Source]:
    tables = [source.table.narrowed([piece[:2] for piece in group]) for group in groups]
    if len(source.tables) == 1:
        return list(map(source.narrowed, tables))
    apart = source.tables[1]
    offsets = list(itertools.accumulate((file.row_count() for file in apart.files), initial=0))
    edges = itertools.pairwise(itertools.accumulate((table.row_count() for table in tables), initial=0))
    return [source.narrowed(table, _rows_of(apart, offsets, *rows)) for table, rows in zip(tables, edges, strict=True)]


def sections_of(readers: Readers, source: Source, layout: Layout) -> list[Section]:
    """Return the input's sections, or none if it cannot be divided."""
    names = source.require(layout)
    if len(source.tables) > 1 and len({table.row_count() for table in source.tables}) > 1:
        return []  # parsing in turn says what is wrong
    groups = divided(readers.stream, source.table, names, layout.row_bytes)
    return list(map(Section, _narrowed(source, groups), groups))

"""Dividing an input into sections, each for one task to parse. They depend on the input alone."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from krr_dask._jobs.ingest.layout import Layout
from krr_dask._jobs.ingest.readers import Readers
from krr_dask._jobs.ingest.source import Source
from krr_dask._tables.delimited import DelimitedFile
from krr_dask._tables.file import Extent, TableFile
from krr_dask._tables.table import Table
from krr_dask._tables.text_ranges import TextRange

#: A section's size as text, and as the parsed rows of a typed file.
_TEXT_BYTES, _TYPED_BYTES = 16 << 20, 64 << 20
_COMPRESSION = 4


class _Piece(NamedTuple):
    file: int
    #: None for a whole file of text, whose rows are not counted.
    extent: Extent | None
    #: Its size, in sections.
    weight: float


@dataclass(frozen=True)
class Section:
    source: Source
    pieces: list[_Piece]

    @property
    def opens_file(self) -> bool:
        return not (extent := self.pieces[0].extent) or extent.start == 0

    @property
    def outline(self) -> list:
        return [[file, extent and [extent.start, extent.stop]] for file, extent, _ in self.pieces]


def _text_bytes(file: TableFile) -> int:
    return file.location.fs.size(file.location.url)


def _weight(file: TableFile, layout: Layout) -> float:
    if isinstance(text := file.stored, DelimitedFile):
        return _text_bytes(text) * (_COMPRESSION if text.compressed else 1) / _TEXT_BYTES
    return file.row_count() * layout.row_bytes / _TYPED_BYTES


def is_large(source: Source, layout: Layout) -> bool:
    """Whether tasks are worth it. Targets in a file of their own are found by row, which text does not allow."""
    if len(source.tables) > 1 and source.reads_text:
        return False
    return sum(_weight(file, layout) for file in source.table.files) >= 2


def _range_near(table: Table, start: int, stop: int) -> TextRange | None:
    assert isinstance(file := table.files[0].stored, DelimitedFile)
    found = file.range_near(start, stop)
    table.require_unchanged()
    return found


def _text_ranges(readers: Readers, table: Table, weights: list[float]) -> dict[int, list[TextRange | None]]:
    """A quick first look at each large file of text, for where its lines end and how many there are."""
    owners, tasks = [], []
    for number, (file, weight) in enumerate(zip(table.files, weights, strict=True)):
        if isinstance(file.stored, DelimitedFile) and round(weight) > 1 and file.stored.may_have_ranges():
            edges = np.linspace(0, _text_bytes(file), round(weight) + 1).astype(int).tolist()
            tasks += [(table.narrowed([(number, None)]), *pair) for pair in itertools.pairwise(edges)]
            owners += [number] * round(weight)
    ranges: dict[int, list[TextRange | None]] = {}
    for number, found in zip(owners, readers.stream(_range_near, tasks), strict=True):
        ranges.setdefault(number, []).append(found)
    return ranges


def _text_pieces(number: int, weight: float, found: list[TextRange | None]) -> list[_Piece]:
    """One cell of several lines anywhere would shift the rows of all later ranges, so then the file stays whole."""
    ranges = [own for own in found if own and own.rows]
    if not found or len(ranges) < len(found) or any(a.stop != b.start for a, b in itertools.pairwise(ranges)):
        return [_Piece(number, None, weight)]
    starts = itertools.accumulate((own.rows for own in ranges), initial=0)
    return [
        _Piece(number, Extent(start, start + own.rows, (own.start, own.stop)), weight / len(ranges))
        for start, own in zip(starts, ranges, strict=False)
    ]


def _typed_pieces(number: int, weight: float, count: int, entries: Sequence[int]) -> list[_Piece]:
    wanted = np.linspace(0, count, max(round(weight), 1) + 1)[1:-1].astype(int).tolist()
    starts = {entries[bisect.bisect_right(entries, row) - 1] for row in wanted} if entries else set()
    edges = sorted({0, count, *starts})
    return [_Piece(number, Extent(a, b), weight * (b - a) / count) for a, b in itertools.pairwise(edges)]


def _grouped(pieces: list[_Piece]) -> list[list[_Piece]]:
    """Small files share a section."""
    groups, weight = list[list[_Piece]](), np.inf
    for piece in pieces:
        if weight + piece.weight > 1:
            groups.append([])
            weight = 0
        groups[-1].append(piece)
        weight += piece.weight
    return groups


def _rows_of(table: Table, offsets: list[int], start: int, stop: int) -> Table:
    numbers = range(bisect.bisect_right(offsets, start) - 1, bisect.bisect_left(offsets, stop))
    return table.narrowed(
        [(at, Extent(max(start - offsets[at], 0), min(stop, offsets[at + 1]) - offsets[at])) for at in numbers]
    )


def _narrowed(source: Source, groups: list[list[_Piece]]) -> list[Source]:
    tables = [source.table.narrowed([piece[:2] for piece in group]) for group in groups]
    if len(source.tables) == 1:
        return list(map(source.narrowed, tables))
    apart = source.tables[1]
    offsets = list(itertools.accumulate((file.row_count() for file in apart.files), initial=0))
    edges = itertools.pairwise(itertools.accumulate((table.row_count() for table in tables), initial=0))
    return [source.narrowed(table, _rows_of(apart, offsets, *rows)) for table, rows in zip(tables, edges, strict=True)]


def sections_of(readers: Readers, source: Source, layout: Layout) -> list[Section]:
    """Empty if one would hold most of the input, which is then better parsed with checkpoints along the way."""
    table, names, pieces = source.table, source.require(layout), list[_Piece]()
    if len({own.row_count() for own in source.tables[1:] and source.tables}) > 1:
        return []  # parsing in turn says what is wrong
    weights = [_weight(file, layout) for file in table.files]
    ranges = _text_ranges(readers, table, weights)
    for number, (file, weight) in enumerate(zip(table.files, weights, strict=True)):
        if file.delimiter:
            pieces += _text_pieces(number, weight, ranges.get(number, []))
        else:
            pieces += _typed_pieces(number, weight, file.row_count(), file.entry_rows(names))
    if max(piece.weight for piece in pieces) > 0.75 * sum(weights):
        return []
    groups = _grouped(pieces)
    return list(map(Section, _narrowed(source, groups), groups))

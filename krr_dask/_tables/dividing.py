"""Dividing a table into sections, each for one task to read. They depend on the table alone."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from krr_dask._tables.delimited import DelimitedFile
from krr_dask._tables.file import Extent, TableFile
from krr_dask._tables.table import Table
from krr_dask._tables.text_ranges import TextRange
from krr_dask._types import Stream

#: A section's size as text, and as the parsed rows of a typed file.
_TEXT_BYTES, _TYPED_BYTES = 16 << 20, 64 << 20
_COMPRESSION = 4


class Piece(NamedTuple):
    """The rows of one file that belong to one section."""

    file: int
    #: None for a whole file of text, whose rows are not counted.
    extent: Extent | None
    #: Its size, in sections.
    weight: float

    @property
    def opens_file(self) -> bool:
        return not self.extent or self.extent.start == 0


def _text_bytes(file: TableFile) -> int:
    return file.location.fs.size(file.location.url)


def _weight(file: TableFile, row_bytes: float) -> float:
    """Return a file's size in sections."""
    if file.parsed:
        return _text_bytes(file) * (_COMPRESSION if file.compressed else 1) / _TEXT_BYTES
    return file.row_count() * row_bytes / _TYPED_BYTES


def _range_near(table: Table, start: int, stop: int) -> TextRange | None:
    file = table.files[0].stored
    assert isinstance(file, DelimitedFile)
    found = file.range_near(start, stop)
    table.require_unchanged()
    return found


def _text_ranges(stream: Stream, table: Table, weights: list[float]) -> dict[int, list[TextRange | None]]:
    """Scan each large file of text for ranges of whole lines, and return them by the file's number."""
    file_numbers = []
    tasks = []
    for number, (file, weight) in enumerate(zip(table.files, weights, strict=True)):
        if isinstance(file.stored, DelimitedFile) and round(weight) > 1 and file.stored.may_have_ranges():
            edges = np.linspace(0, _text_bytes(file), round(weight) + 1).astype(int).tolist()
            tasks += [(table.narrowed([(number, None)]), *pair) for pair in itertools.pairwise(edges)]
            file_numbers += [number] * round(weight)
    ranges: dict[int, list[TextRange | None]] = {}
    for number, found in zip(file_numbers, stream(_range_near, tasks), strict=True):
        ranges.setdefault(number, []).append(found)
    return ranges


def _text_pieces(number: int, weight: float, found: list[TextRange | None]) -> list[Piece]:
    """Return a piece for each range of a text file.

    One cell of several lines anywhere would shift the rows of all later ranges, so then the file stays whole.
    """
    ranges = [span for span in found if span and span.rows]
    if not found or len(ranges) < len(found) or any(a.stop != b.start for a, b in itertools.pairwise(ranges)):
        return [Piece(number, None, weight)]
    starts = itertools.accumulate((span.rows for span in ranges), initial=0)
    return [
        Piece(number, Extent(start, start + span.rows, (span.start, span.stop)), weight / len(ranges))
        for start, span in zip(starts, ranges, strict=False)
    ]


def _typed_pieces(number: int, weight: float, count: int, entries: Sequence[int]) -> list[Piece]:
    """Cut a typed file into pieces of about a section each, at the ``entries`` where reading can start."""
    wanted = np.linspace(0, count, max(round(weight), 1) + 1)[1:-1].astype(int).tolist()
    starts = {entries[bisect.bisect_right(entries, row) - 1] for row in wanted} if entries else set()
    edges = sorted({0, count, *starts})
    return [Piece(number, Extent(a, b), weight * (b - a) / count) for a, b in itertools.pairwise(edges)]


def _grouped(pieces: list[Piece]) -> list[list[Piece]]:
    """Group consecutive pieces into sections, so that small files share one."""
    groups: list[list[Piece]] = []
    weight = np.inf
    for piece in pieces:
        if weight + piece.weight > 1:
            groups.append([])
            weight = 0
        groups[-1].append(piece)
        weight += piece.weight
    return groups


def is_worth_dividing(table: Table, row_bytes: float) -> bool:
    return sum(_weight(file, row_bytes) for file in table.files) >= 2


def divided(stream: Stream, table: Table, names: Sequence[str], row_bytes: float) -> list[list[Piece]]:
    """Return the pieces of each section.

    Return none if one section would hold most of the table, which is then better read in turn, with checkpoints along
    the way.
    """
    weights = [_weight(file, row_bytes) for file in table.files]
    pieces: list[Piece] = []
    ranges = _text_ranges(stream, table, weights)
    for number, (file, weight) in enumerate(zip(table.files, weights, strict=True)):
        if file.delimiter:
            pieces += _text_pieces(number, weight, ranges.get(number, []))
        else:
            pieces += _typed_pieces(number, weight, file.row_count(), file.entry_rows(names))
    return [] if max(piece.weight for piece in pieces) > 0.75 * sum(weights) else _grouped(pieces)

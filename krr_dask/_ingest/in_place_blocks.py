"""Blocks that are parsed again from a typed input whenever they are needed, and so take no disk."""

import threading
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from krr_dask._ingest.blocks import Levels, ParsedBlock, joined, recoded
from krr_dask._ingest.layout import Layout
from krr_dask._ingest.parsing import Counts, parse
from krr_dask._ingest.source import Position, Source
from krr_dask._tables.cells import Known
from krr_dask._tables.file import Batch
from krr_dask._tables.table import ChangedError
from krr_dask._types import State
from krr_dask.errors import InputError

_threads = threading.local()


class Place(NamedTuple):
    """Where a block lies in its section, and all that is needed to parse it as before. It is stored as a list."""

    start: Position
    stop: int
    #: The rows before it that are not blank.
    above: int
    known: Known
    checksum: int


def checksum(block: State, layout: Layout, levels: Levels) -> int:
    """Return a CRC-32 of a block's values, which does not depend on how its levels are numbered."""
    maps = [np.array([zlib.crc32(level.encode()) >> 1 for level in levels[name]], np.int32) for name in layout.texts]
    block = recoded(block, maps, layout.classifies)
    total = 0
    for name in filter(block.__contains__, ("numbers", "codes", "y", "w", "key", "noise")):
        values = block[name]
        for array in (values.data, values.indices, values.indptr) if sparse.issparse(values) else (values,):
            total = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, total)
    return total


@dataclass(frozen=True)
class OpenSection:
    """What the blocks of one section share."""

    #: Unique to this section in this run.
    token: str
    source: Source
    layout: Layout
    levels: Levels
    rows: int
    #: The rows before it that are not blank, and where its last block stops.
    above: int
    stop: int


class _Cursor:
    """A reader that a thread keeps from block to block, because a row group can only be decoded from its start."""

    def __init__(self, section: OpenSection, start: Position) -> None:
        self.at = section.token, start[2]
        self._batches = section.source.batches(section.layout, start, section.rows)
        self._rest: Batch | None = None

    def until(self, stop: int) -> Iterator[Batch]:
        """Yield the rows up to ``stop``, and keep the rest of the last batch for the next call."""
        while self.at[1] < stop:
            left = stop - self.at[1]
            batch = self._rest or next(self._batches, [None])[0]
            if batch is None:
                raise InputError("it has fewer rows")
            self._rest = batch.part(left, batch.count) if left < batch.count else None
            self.at = self.at[0], self.at[1] + min(left, batch.count)
            yield batch.part(0, left)


@dataclass(frozen=True)
class InputBlock(ParsedBlock):
    """A block that is parsed from the input at each reading, and checked against its first parse."""

    section: OpenSection
    place: Place

    def _parsed(self) -> State:
        section = self.section
        place = self.place
        cursor = vars(_threads).pop("cursor", None)
        if cursor is None or cursor.at != (section.token, place.start[2]):
            cursor = _Cursor(section, place.start)
        source = section.source.knowing(place.known)
        counts = Counts(section.above + place.above)
        levels = {name: list(known_levels) for name, known_levels in section.levels.items()}
        batches = map(source.selected, cursor.until(place.stop))
        block = joined([parse(source, batch, section.layout, levels, counts) for batch in batches if batch.count])
        if checksum(block, section.layout, levels) != place.checksum:
            raise InputError("it has other values")
        # The main thread outlives the job, and would keep the file open.
        if place.stop < section.stop and threading.current_thread() is not threading.main_thread():
            _threads.cursor = cursor
        return block

    def read(self, names: Sequence[str]) -> State:
        try:
            block = self._parsed()
        except InputError as error:  # these rows were parsed once without any
            raise ChangedError(
                f"{self.section.source.table.location} changed during the job, or a worker cannot see it. An input "
                "this large is read again on each pass: leave it as it is, in every worker's sight, and run again."
            ) from error
        return {name: block[name] for name in names}

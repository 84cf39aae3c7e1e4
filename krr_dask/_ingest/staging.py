"""Parsing an input from first row to last on the driver, into checksummed blocks in the job's work folder."""

import json
from dataclasses import dataclass, field

import numpy as np

from krr_dask._data.location import Location
from krr_dask._ingest.blocks import StagedBlock, block_rows, joined, require_room, write_block
from krr_dask._ingest.ingested import Ingested, outset
from krr_dask._ingest.layout import Layout
from krr_dask._ingest.parsing import Counts, parse
from krr_dask._ingest.source import Position, Source
from krr_dask._runtime.context import Context
from krr_dask._tables.coding import Column
from krr_dask._tables.table import ChangedError
from krr_dask._types import State
from krr_dask.errors import StorageError


def _file(folder: Location, number: int) -> Location:
    return folder / f"block-{number:08d}.npz"


def _intact(folder: Location, count: int) -> bool:
    try:
        for number in range(count):
            _file(folder, number).read_arrays()
    except StorageError:
        return False
    return True


@dataclass
class _StagingCheckpoint:
    """How far parsing has come."""

    layout: Layout
    levels: dict[str, list[str]] = field(default_factory=dict)
    counts: Counts = field(default_factory=Counts)
    #: The conventions found in the file being read, and those of all files so far.
    found: dict[str, str] = field(default_factory=dict)
    conventions: dict[str, str] = field(default_factory=dict)
    position: Position = (0, 0, 0)
    done: bool = False
    #: The rows of each block written.
    sizes: list[int] = field(default_factory=list)

    @classmethod
    def from_state(cls, state: State) -> "_StagingCheckpoint":
        data = json.loads(state["state"])
        return cls(
            Layout.from_json(data["layout"]),
            data["levels"],
            Counts.from_json(data["counts"]),
            data["found"],
            data["conventions"],
            tuple(data["position"]),
            data["done"],
            state["sizes"].tolist(),
        )

    def to_state(self) -> State:
        data = {
            "layout": self.layout.to_json(),
            "levels": self.levels,
            "counts": self.counts.to_json(),
            "found": self.found,
            "conventions": self.conventions,
            "position": self.position,
            "done": self.done,
        }
        return {"state": json.dumps(data), "sizes": np.array(self.sizes, np.int64)}

    def next_block_rows(self, waiting: int = 0) -> int:
        """Return the size of the next block. The first are small, so that a small table has some for every thread."""
        return min(block_rows(self.layout, self.levels), max(2048, max(sum(self.sizes), waiting) // 8))


def _write_blocks(folder: Location, parts: list[State], state: _StagingCheckpoint) -> None:
    count = sum(len(part["w"]) for part in parts)
    if not count:
        return
    whole = joined(parts)
    for rows in np.array_split(np.arange(count), max(1, round(count / state.next_block_rows(count)))):
        span = slice(rows[0], rows[-1] + 1)
        write_block(_file(folder, len(state.sizes)), {name: values[span] for name, values in whole.items()})
        state.sizes.append(len(rows))


def _stage(context: Context, source: Source, folder: Location, state: _StagingCheckpoint) -> Column | None:
    """Parse the rest of the rows into blocks. Stop at a column that proves to be misjudged, and return it."""
    layout = state.layout
    reader = source.reader
    total = source.table.row_count()
    waiting: list[State] = []
    reader.found = state.found
    reader.fallback = dict(state.conventions)
    require_room(folder, layout.row_bytes * source.expected_rows * (1 - state.position[2] / max(total, 1)))

    def save() -> None:
        _write_blocks(folder, waiting, state)
        waiting.clear()
        state.found = {} if state.done else reader.found
        state.conventions = reader.conventions
        context.record(folder.name, state.to_state())

    for whole, position in source.batches(layout, state.position, block_rows(layout, {})):
        batch = source.selected(whole)
        if batch.count == 0:
            continue
        if misjudged := source.misjudged(batch, layout):
            return misjudged
        waiting.append(parse(source, batch, layout, state.levels, state.counts))
        state.position = position
        layout.notes.extend(message for message in batch.totals.values() if message not in layout.notes)
        if sum(len(part["w"]) for part in waiting) >= state.next_block_rows() // 2:
            save()
        context.progress.update(f"{position[2]:,} rows", min(position[2] / total, 1))
    state.done = True
    save()
    return None


def _fresh(source: Source, like: Ingested | None, late: list[Column]) -> _StagingCheckpoint:
    conventions = source.reader.fallback if like is None else like.conventions
    return _StagingCheckpoint(*outset(source, like, late), conventions=dict(conventions))


def _resumed(context: Context, folder: Location) -> _StagingCheckpoint | None:
    saved = context.load(folder.name)
    if not saved or not _intact(folder, len(saved["sizes"])):
        return None
    state = _StagingCheckpoint.from_state(saved)
    context.progress.resumed(0 if state.done else len(state.sizes), "block")
    return state


def stage_in_turn(context: Context, source: Source, folder: Location, like: Ingested | None) -> Ingested:
    """Parse an input on the driver, and start again whenever a column's kind proves to be misjudged."""
    late: list[Column] = []
    state = _resumed(context, folder) or _fresh(source, like, late)
    try:
        while not state.done:
            misjudged = _stage(context, source, folder, state)
            if misjudged is None:
                break
            late += [*state.layout.columns, misjudged]
            state = _fresh(source, like, late)
    except ChangedError:  # the blocks so far may mix two versions
        context.record(folder.name, {})
        raise
    blocks = [StagedBlock(_file(folder, number)) for number in range(len(state.sizes))]
    return Ingested(
        folder.name, blocks, np.array(state.sizes), state.layout, state.levels, state.counts, state.conventions
    )

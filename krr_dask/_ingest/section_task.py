"""The task that parses one section."""

import json
from dataclasses import dataclass, field

from krr_dask._data.location import Location
from krr_dask._ingest.blocks import Levels, joined, write_block
from krr_dask._ingest.in_place_blocks import Place, checksum
from krr_dask._ingest.layout import Layout
from krr_dask._ingest.parsing import Counts, parse
from krr_dask._ingest.source import Source
from krr_dask._tables.cells import Known
from krr_dask._tables.coding import Column
from krr_dask._types import State


@dataclass
class Findings:
    """What the driver merges. Levels and counts are those of this section alone."""

    known: Known
    levels: Levels = field(default_factory=dict)
    counts: Counts = field(default_factory=Counts)
    sizes: list[int] = field(default_factory=list)
    #: Where the blocks lie, if they were not written.
    places: list[Place] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    totals: list[str] = field(default_factory=list)
    #: Where the last row is.
    end: str = ""
    misjudged: Column | None = None


def block_file(folder: Location, number: int) -> Location:
    return folder / f"block-{number:06d}.npz"


def first_findings(source: Source, layout: Layout, known: Known) -> Findings:
    """Return the conventions and levels of the first batch, which the other sections are expected to share."""
    source = source.knowing(known)
    found = Findings(known)
    for whole, _ in source.batches(layout):
        batch = source.selected(whole)
        if batch.count and not source.misjudged(batch, layout):
            parse(source, batch, layout, found.levels, found.counts)
        break
    found.known = source.reader.known_at()
    return found


def parse_section(source: Source, layout: Layout, known: Known, rows: int, folder: Location | None) -> Findings:
    """Parse into blocks of about ``rows``, and write them in the folder. Without one, note where they lie."""
    source = source.knowing(known)
    found = Findings(known)
    waiting: list[State] = []
    size = 0

    def finish_block(stop: int) -> None:
        block = joined(waiting)
        waiting.clear()
        if folder is None:
            found.places.append(Place(start, stop, above, known, checksum(block, layout, found.levels)))
        else:
            levels = json.dumps([found.levels[name] for name in layout.texts])
            write_block(block_file(folder, len(found.sizes)), block | {"levels": levels})
        found.sizes.append(size)

    for whole, (file, within, done) in source.batches(layout, rows=rows):
        batch = source.selected(whole)
        if batch.count == 0:
            continue
        if misjudged := source.misjudged(batch, layout):
            return Findings(known, misjudged=misjudged)
        if not size:
            waiting.clear()
            start = (file, within - whole.count, done - whole.count)
            above = found.counts.rows
            known = source.reader.known_at(batch)
        waiting.append(parse(source, batch, layout, found.levels, found.counts))
        found.totals += batch.totals.values()
        found.end = batch.where(batch.count - 1)
        size += len(waiting[-1]["w"])
        if 2 * size >= rows:
            finish_block(done)
            size = 0
    if size:
        finish_block(done)
    found.known = source.reader.known_at()
    found.warnings = source.reader.held or []
    return found

"""Parsing a large input in tasks, to the same rows as parsing it in turn.

How a section is read depends on the conventions found before it. Its task is told what they are expected to be, and
its findings count only if they prove to be that. Otherwise the tasks start again from there.
"""

import logging
import uuid

import numpy as np

from krr_dask._data.location import Location
from krr_dask._ingest.blocks import ParsedBlock, SectionBlock, block_rows, require_room
from krr_dask._ingest.in_place_blocks import InputBlock, OpenSection
from krr_dask._ingest.ingested import Ingested, outset
from krr_dask._ingest.layout import Layout
from krr_dask._ingest.parse_checkpoint import ParseCheckpoint
from krr_dask._ingest.read_in_place import held_bytes, reader_bytes, stays_in_place
from krr_dask._ingest.readers import Readers
from krr_dask._ingest.section_task import block_file, first_findings, parse_section
from krr_dask._ingest.sections import Section, is_large, sections_of
from krr_dask._ingest.source import Source
from krr_dask._runtime.context import Context, digest
from krr_dask._tables.cells import Known
from krr_dask._tables.coding import Column
from krr_dask._tables.labels import BY_VALUE
from krr_dask._tables.table import ChangedError
from krr_dask.errors import InputError, StorageError

_log = logging.getLogger("krr_dask")
#: A section's text, a batch of it in several forms, and a block while it is joined and written.
_TASK_BYTES = 90e6
#: Later levels may make a block this many times too large before parsing starts again.
_OVERSIZE = 4


def _intact(folder: Location, count: int) -> bool:
    try:
        for number in range(count):
            block_file(folder, number).read_arrays()
    except StorageError:
        return False
    return True


def _on_entering(section: Section, known: Known) -> Known:
    """Return the conventions with which a section begins. A new file has found none yet."""
    return Known({}, known.conventions) if section.opens_file else known


class _Parsing:
    """The driver's side of parsing in tasks: it sends out the sections and merges their findings."""

    def __init__(self, context: Context, source: Source, folder: Location, like: Ingested | None, layout: Layout):
        self._context = context
        self._source = source
        self._folder = folder
        self._like = like
        self._held = held_bytes(source, layout)
        self._readers = Readers(context, source.tables, _TASK_BYTES + self._held, "parses")
        self.sections = sections_of(self._readers, source, layout)
        self._outline = digest([section.outline for section in self.sections])
        #: What has been learnt from rows beyond the first: columns' kinds, and the most rows that a block may have.
        self._late: list[Column] = []
        self._most_rows = 1 << 30
        self._expected = Known({}, {})

    def _in_place(self, layout: Layout) -> bool:
        source = self._source
        budget = self._context.budget
        return self._readers.everywhere and stays_in_place(source, layout, self._held, budget, self._folder)

    def fresh(self) -> ParseCheckpoint:
        """Return a checkpoint from which to parse all the sections."""
        layout, levels = outset(self._source, self._like, self._late)
        known = Known({}, self._like.conventions if self._like else dict(BY_VALUE))
        (first,) = self._readers.stream(first_findings, [(self.sections[0].source, layout, known)])
        self._expected = first.known
        rows = min(self._most_rows, block_rows(layout, levels), block_rows(layout, first.levels))
        return ParseCheckpoint(layout, levels, known, self._in_place(layout), rows, self._outline)

    def resumed(self, parsed: ParseCheckpoint) -> ParseCheckpoint | None:
        """Return a saved checkpoint if it is still usable, and otherwise None."""
        if parsed.outline != self._outline:
            return None
        self._late = list(parsed.layout.columns)
        self._most_rows = parsed.rows
        self._expected = parsed.known
        if parsed.in_place and not self._in_place(parsed.layout):
            return None
        staged = [(self._folder / entry.folder, len(entry.sizes)) for entry in parsed.entries() if entry.folder]
        if not all(self._context.runner.stream(_intact, staged)):
            return None
        self._context.progress.resumed(len(parsed.lines) % len(self.sections), "section")
        return parsed

    def _tasks(self, parsed: ParseCheckpoint) -> list[tuple]:
        """Return the arguments of ``parse_section`` for each section that is left.

        A task that was given up may still be writing, so the folder is named after all that decides its blocks.
        """
        first = len(parsed.lines)
        tasks = []
        coding = digest([column.to_json() for column in parsed.layout.columns], parsed.rows, self._outline)
        for number, section in enumerate(self.sections[first:], first):
            known = _on_entering(section, parsed.known if number == first else self._expected)
            folder = None if parsed.in_place else self._folder / f"{number:06d}-{digest(coding, known)}"
            tasks.append((section.source, parsed.layout, known, parsed.rows, folder))
        return tasks

    def _record(self, parsed: ParseCheckpoint) -> None:
        done = len(parsed.lines)
        if done.bit_count() == 1 or done == len(self.sections):  # tasks check only one file of a store
            self._source.require_unchanged()
        self._context.record(self._folder.name, parsed.to_state())
        self._context.progress.update(f"{parsed.counts.rows:,} rows", done / len(self.sections))

    def advance(self, parsed: ParseCheckpoint) -> bool:
        """Parse sections for as long as they are as expected. Return False if all must be parsed again."""
        tasks = self._tasks(parsed)
        if not parsed.in_place:
            left = len(tasks) / len(self.sections)
            require_room(self._folder, left * parsed.layout.row_bytes * self._source.expected_rows)
        results = self._readers.stream(parse_section, tasks)
        for section, (_, _, known, _, folder) in zip(self.sections[len(parsed.lines) :], tasks, strict=True):
            if known != _on_entering(section, parsed.known):
                self._expected = parsed.known
                return True
            found = next(results)
            if found.misjudged:
                self._late += [*parsed.layout.columns, found.misjudged]
                return False
            parsed.add(self._source, found, folder and folder.name)
            fitting = block_rows(parsed.layout, parsed.levels)
            if _OVERSIZE * fitting < parsed.rows:
                self._most_rows = fitting
                return False
            if parsed.in_place and not self._readers.everywhere:
                return False
            self._record(parsed)
        return True

    def ingested(self, parsed: ParseCheckpoint) -> Ingested:
        """Return the parsed input, once the checkpoint holds every section."""
        layout = parsed.layout
        blocks: list[ParsedBlock] = []
        sizes: list[int] = []
        levels = [parsed.levels.get(name, []) for name in layout.texts]
        for section, entry in zip(self.sections, parsed.entries(), strict=True):
            sizes += entry.sizes
            if entry.folder:
                files = (block_file(self._folder / entry.folder, at) for at in range(len(entry.sizes)))
                above = None if self._source.ids else entry.above
                blocks += [SectionBlock(file, levels, layout.classifies, above) for file in files]
            elif entry.places:
                shared = section.source, layout, parsed.levels, parsed.rows, entry.above, entry.places[-1].stop
                opened = OpenSection(uuid.uuid4().hex, *shared)
                blocks += [InputBlock(opened, place) for place in entry.places]
        if parsed.in_place:
            _log.info("Reading %s in place on each pass.", self._source.table.location)
        name = f"{self._folder.name}-{digest(sizes)}"
        held = reader_bytes(self._held) if parsed.in_place else 0.0
        facts = layout, parsed.levels, parsed.counts, parsed.known.conventions
        return Ingested(name, blocks, np.array(sizes), *facts, held)


def parse_in_tasks(context: Context, source: Source, folder: Location, like: Ingested | None) -> Ingested | None:
    """Parse an input by sections. Return None if it is small, or cannot be divided."""
    folder = folder.parent / f"{folder.name}-sections"
    layout = outset(source, like, [])[0]
    source.require(layout)
    if not is_large(source, layout):
        return None
    try:
        parsing = _Parsing(context, source, folder, like, layout)
        if not parsing.sections:
            _log.info("The driver parses %s, which cannot be divided.", source.table.location)
            return None
        saved = context.load(folder.name)
        parsed = (parsing.resumed(ParseCheckpoint.from_state(saved)) if saved else None) or parsing.fresh()
        while len(parsed.lines) < len(parsing.sections):
            if not parsing.advance(parsed):
                context.record(folder.name, {})
                parsed = parsing.fresh()
    except InputError:
        try:  # a half-written input fails in many ways, of which this is the cause
            source.require_unchanged()
        except ChangedError:  # the blocks so far may mix two versions
            context.record(folder.name, {})
            raise
        raise
    return parsing.ingested(parsed)

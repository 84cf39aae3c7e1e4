"""The checkpoint of parsing in tasks: the findings of the sections so far, merged in order."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from krr_dask._ingest.blocks import Levels
from krr_dask._ingest.in_place_blocks import Place
from krr_dask._ingest.layout import Layout
from krr_dask._ingest.parsing import Counts, add_levels
from krr_dask._ingest.section_task import Findings
from krr_dask._ingest.source import Source
from krr_dask._tables.cells import Known
from krr_dask._types import State


class Entry(NamedTuple):
    """One parsed section. It is stored as a list."""

    #: The name of its blocks' folder; None if they are read in place.
    folder: str | None
    #: The rows before it that are not blank.
    above: int
    sizes: list[int]
    places: list[Place]


@dataclass
class ParseCheckpoint:
    """The layout, levels, conventions and blocks of the sections that have been parsed."""

    layout: Layout
    levels: Levels
    known: Known
    in_place: bool
    #: The rows of a block, and a digest of where the sections lie.
    rows: int
    outline: str
    counts: Counts = field(default_factory=Counts)
    #: Each entry as JSON, so that a checkpoint does not encode all of them again.
    lines: list[str] = field(default_factory=list)

    @classmethod
    def from_state(cls, state: State) -> "ParseCheckpoint":
        data = json.loads(state["state"])
        layout = Layout.from_json(data["layout"])
        counts = Counts.from_json(data["counts"])
        rest = data["in_place"], data["rows"], data["outline"], counts, state["sections"].decode().splitlines()
        return cls(layout, data["levels"], Known(*data["known"]), *rest)

    def to_state(self) -> State:
        data = {"layout": self.layout.to_json(), "levels": self.levels, "counts": self.counts.to_json()}
        rest = {"known": self.known, "in_place": self.in_place, "rows": self.rows, "outline": self.outline}
        return {"state": json.dumps(data | rest), "sections": "\n".join(self.lines).encode()}

    def add(self, source: Source, found: Findings, folder: str | None) -> None:
        """Merge the findings of the next section, and give the warnings that its task held back."""
        for message in found.warnings:
            source.reader.warn(message)
        for name, levels in found.levels.items():
            add_levels(source, self.levels, name, levels, found.end)
        self.layout.notes.extend(message for message in found.totals if message not in self.layout.notes)
        self.lines.append(json.dumps(Entry(folder, self.counts.rows, found.sizes, found.places)))
        self.counts = self.counts + found.counts
        self.known = found.known

    def entries(self) -> Iterator[Entry]:
        for folder, above, sizes, stored in map(json.loads, self.lines):
            places = [
                Place(tuple(start), stop, rows_above, Known(*known), crc)
                for start, stop, rows_above, known, crc in stored
            ]
            yield Entry(folder, above, sizes, places)

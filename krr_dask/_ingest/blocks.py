"""Parsed blocks: their size, and those that are kept as files in a job's work folder."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from krr_dask._data.arrays import BLOCK_BYTES
from krr_dask._data.location import Location
from krr_dask._data.rows import stack
from krr_dask._ingest.layout import Layout
from krr_dask._tables.coding import DENSE_LEVELS
from krr_dask._tables.packing import pack_table, unpack_table
from krr_dask._types import Array, State

_MOST_ROWS = 65536
#: The levels of each text column, in the order of their codes.
Levels = dict[str, list[str]]


def block_rows(layout: Layout, levels: Levels) -> int:
    """Return a number of rows that is small enough for a task's memory once the texts are one-hot coded."""
    row_bytes = layout.row_bytes + 8 * min(DENSE_LEVELS, sum(map(len, levels.values())))
    return int(np.clip(BLOCK_BYTES // row_bytes, 16, _MOST_ROWS))


def require_room(folder: Location, size: float) -> None:
    folder.require_space(size, "Staging the parsed rows needs", "Free some, or set model.work_dir to a larger disk.")


def joined(parts: list[State]) -> State:
    ids = pa.concat_tables([part["ids"] for part in parts], promote_options="permissive")
    return {name: stack([part[name] for part in parts]) for name in parts[0] if name != "ids"} | {"ids": ids}


def write_block(file: Location, block: State) -> None:
    file.write_arrays(block | {"ids": pack_table(block["ids"])})


def recoded(block: State, maps: list[Array], classifies: bool) -> State:
    """Return the block with each code replaced by its entry in its column's map.

    The last map is that of any class labels.
    """
    block = dict(block)
    if "codes" in block:
        codes = block["codes"] = block["codes"].copy()
        for column in range(codes.shape[1]):
            codes[:, column] = maps[column][codes[:, column]]
    if classifies and "y" in block:
        block["y"] = maps[-1][block["y"].astype(np.intp)].astype(float)
    return block


class ParsedBlock(ABC):
    """A block of parsed rows, wherever it is kept."""

    @abstractmethod
    def read(self, names: Sequence[str]) -> State:
        """Return some of the arrays that ``parse`` makes, with the codes and row numbers of the whole input."""


@dataclass(frozen=True)
class StagedBlock(ParsedBlock):
    """A parsed block in a file of the work folder."""

    file: Location

    def read(self, names: Sequence[str]) -> State:
        block = self.file.read_arrays(names)
        return block | {"ids": unpack_table(block["ids"])} if "ids" in block else block


@dataclass(frozen=True)
class SectionBlock(StagedBlock):
    """A block written by a task that knew neither the levels nor the number of rows before its section."""

    #: The levels in the whole input, for each of the layout's texts.
    levels: list[list[str]]
    classifies: bool
    #: What to add to the row numbers; None if the rows have identifiers instead.
    above: int | None

    def read(self, names: Sequence[str]) -> State:
        block = super().read([*names, "levels"])
        maps = []
        for section_levels, levels in zip(json.loads(block.pop("levels")), self.levels, strict=True):
            codes = {level: code for code, level in enumerate(levels)}
            maps.append(np.array([codes[level] for level in section_levels], np.int32))
        if "ids" in block and self.above is not None:
            block["ids"] = pa.table({"row": pc.add(block["ids"]["row"], self.above)})
        return recoded(block, maps, self.classifies)

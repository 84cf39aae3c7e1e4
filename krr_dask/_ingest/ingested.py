"""An input once it is parsed, in whichever way."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from krr_dask._data.arrays import BLOCK_BYTES
from krr_dask._ingest.blocks import Levels, ParsedBlock
from krr_dask._ingest.layout import Layout
from krr_dask._ingest.parsing import Counts
from krr_dask._ingest.source import Source
from krr_dask._runtime.context import Context
from krr_dask._tables.coding import Column
from krr_dask._types import Array

_GROUP_BLOCKS = 16
#: A block, its first row and its number of rows.
Placed = tuple[ParsedBlock, int, int]


@dataclass(frozen=True)
class Ingested:
    """A parsed input: its blocks, and what parsing learnt about it."""

    #: What the checkpoints of work on these blocks are named after.
    name: str
    blocks: Sequence[ParsedBlock]
    sizes: Array
    layout: Layout
    #: Each text's levels, in order of appearance.
    levels: Levels
    counts: Counts
    conventions: dict[str, str]
    #: What each thread holds while it reads blocks from the input itself; 0 if they are staged.
    reader_bytes: float = 0

    def in_groups(self, context: Context, function: Callable[..., Any], *arguments: Any, first: int = 0) -> Iterator:
        """Stream ``function(placed blocks, *arguments)`` over groups of blocks, from block ``first`` on.

        The groups are the same on any cluster.
        """
        placed = list(zip(self.blocks, np.cumsum([0, *self.sizes]).tolist(), self.sizes.tolist(), strict=False))
        small = self.sizes.sum() * self.layout.row_bytes < BLOCK_BYTES
        tasks = ((placed[at : at + _GROUP_BLOCKS], *arguments) for at in range(first, len(placed), _GROUP_BLOCKS))
        return (context.runner.local if small else context.runner).stream(function, tasks)


def outset(source: Source, like: Ingested | None, late: list[Column]) -> tuple[Layout, Levels]:
    """Return the layout and the levels that parsing starts from.

    ``like`` is the training data, whose coding a test file shares.
    """
    if like is None:
        return source.layout(late), {}
    layout = replace(like.layout, empty=[], key_kind=None, notes=[])
    return layout, {name: list(levels) for name, levels in like.levels.items()}

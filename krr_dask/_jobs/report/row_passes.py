"""Passes that keep a result for every row of a job in a spool, and reading several such spools in step."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from krr_dask._data.rows import BLOCK_BYTES, Block, Rows
from krr_dask._jobs.dataset import SplitPart
from krr_dask._jobs.predict.spool import Predicted, Spool
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import join
from krr_dask._types import Array

#: A few test rows in each block still take a reading of all of it.
_MOST_BLOCKS = 16
#: Blocks, each with the first and the end of the rows to take from it.
Share = list[tuple[SplitPart, int, int]]
#: Given a shared value, some rows and their identifiers, this returns values and a table with a row for each.
RowFunction = Callable[[Any, Block, Any], tuple[Array, Any]]


def _shares(rows: Rows, skip: int, most: int) -> Iterator[Share]:
    """Divide the rows from ``skip`` on, with at most ``most`` for each task."""
    share: Share = []
    size = 0
    for part, count in zip(rows.parts, np.diff(rows.offsets).tolist(), strict=True):
        for start in range(max(skip - part.start, 0), count, most):
            stop = min(start + most, count)
            if size + stop - start > most or len(share) == _MOST_BLOCKS:
                yield share
                share = []
                size = 0
            share.append((part, start, stop))
            size += stop - start
    if share:
        yield share


def _read(part: SplitPart, start: int, stop: int, with_ids: bool) -> tuple[Block, Any]:
    if not with_ids:
        return part.load().take(slice(start, stop)), None
    block, ids = part.with_ids()
    # A slice of the identifiers would travel with all the rows that it was cut from.
    return block.take(slice(start, stop)), ids.take(np.arange(start, stop))


def _batches(share: Share, with_ids: bool) -> Iterator[tuple[Block, Any]]:
    """Yield the rows with their identifiers, joined up to a block's size, since a local model pays for each call."""
    waiting: list[tuple[Block, Any]] = []
    for number, (part, start, stop) in enumerate(share, 1):
        waiting.append(_read(part, start, stop, with_ids))
        blocks, ids = zip(*waiting, strict=True)
        if number == len(share) or sum(8 * block.X.size for block in blocks) >= BLOCK_BYTES / 2:
            waiting = []
            yield join(blocks), pa.concat_tables(ids, promote_options="permissive") if with_ids else None


def _on_rows(function: RowFunction, shared: Any, share: Share, with_ids: bool) -> Predicted:
    results = [function(shared, block, ids) for block, ids in _batches(share, with_ids)]
    values, tables = zip(*results, strict=True)
    return np.concatenate(values), pa.concat_tables(tables, promote_options="permissive"), None


def fill_spool(
    context: Context,
    spool: Spool,
    rows: Rows,
    function: RowFunction,
    shared: Any,
    task_rows: int,
    with_ids: bool = False,
) -> Spool:
    """Apply the function to the rows that the spool does not hold yet, and return the spool."""
    if spool.done.rows < rows.count:
        shared = context.runner.share(shared)
        tasks = ((function, shared, share, with_ids) for share in _shares(rows, spool.done.rows, task_rows))
        spool.extend(context.runner.stream(_on_rows, tasks), rows.count)
    return spool


class SpoolReader:
    """A reader of a spool in pieces of any length, since each spool's files end at different rows."""

    def __init__(self, spool: Spool) -> None:
        self._files = iter(spool)
        self._values, self._table = next(self._files)

    def take(self, count: int) -> tuple[Array, Any]:
        """Return the values and the table of the next rows."""
        while len(self._table) < count:
            values, table = next(self._files)
            self._values = np.concatenate([self._values, values])
            self._table = pa.concat_tables([self._table, table])
        taken = self._values[:count], self._table.slice(0, count)
        self._values = self._values[count:]
        self._table = self._table.slice(count)
        return taken

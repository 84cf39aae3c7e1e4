"""Whether an input stays in place, to be read again on each pass, or is copied to the work folder."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np

from krr_dask._data.arrays import BLOCK_BYTES
from krr_dask._data.location import Location
from krr_dask._ingest.layout import Layout
from krr_dask._ingest.source import Source
from krr_dask._runtime.budget import Budget
from krr_dask._runtime.context import Context
from krr_dask._runtime.runner import Runner
from krr_dask._tables.file import TableFile

#: A smaller copy is worth its disk, since passes over it are quicker.
_LARGE_COPY_BYTES = 1e9
#: A task decodes a row group or a chunk from its start, so one that is larger when parsed would waste much of a pass.
_LARGEST_STRIDE_BYTES = 64 * BLOCK_BYTES
#: The part of the memory that open readers may take from the fit.
_READERS_SHARE = 1 / 3


def _columns(source: Source, layout: Layout) -> list[list[str]]:
    return [source.require(layout), *(table.header.names for table in source.tables[1:])]


def held_bytes(source: Source, layout: Layout) -> float:
    """Return the memory that the decoders of one task hold."""
    tables = zip(source.tables, _columns(source, layout), strict=True)
    return sum(max(file.held_bytes(names) for file in table.files) for table, names in tables)


def reader_bytes(held: float) -> float:
    """Return the memory of one reader: its decoders, and a block in the forms that it passes through."""
    return held + 4 * BLOCK_BYTES


def _stride(file: TableFile, names: list[str]) -> float:
    """Return the most rows that must be decoded to reach one of them."""
    entries = file.entry_rows(names)
    if not entries:
        return np.inf if file.row_count() else 0
    return entries.step if isinstance(entries, range) else int(np.diff([*entries, file.row_count()]).max())


def is_worth_leaving(source: Source, layout: Layout, folder: Location) -> bool:
    """Return whether the input is typed, can be entered anywhere, and would make a large copy."""
    if any(file.parsed for table in source.tables for file in table.files):
        return False
    if source.expected_rows * layout.row_bytes < min(_LARGE_COPY_BYTES, folder.free_bytes()):
        return False
    names = source.require(layout)
    return all(_stride(file, names) * layout.row_bytes <= _LARGEST_STRIDE_BYTES for file in source.table.files)


def stays_in_place(source: Source, layout: Layout, held: float, budget: Budget, folder: Location) -> bool:
    """Return whether the input is worth leaving in place, and a reader for it fits in memory."""
    room = min(budget.driver, budget.worker / budget.worker_threads) if budget.workers else budget.driver
    return reader_bytes(held) <= _READERS_SHARE * room and is_worth_leaving(source, layout, folder)


@contextmanager
def beside_readers(context: Context, each: float) -> Iterator[Context]:
    """Yield the context with the memory that is left once every thread keeps a reader of ``each`` bytes.

    Local threads are cut to those that fit.
    """
    budget = context.budget
    if not each:
        yield context
    elif budget.workers:
        taken = budget.worker_limit_for(budget.worker_threads * each) - budget.worker_limit_for(0)
        left = replace(budget, reserved=budget.reserved + each, worker_limit=budget.worker_limit - taken)
        yield replace(context, budget=left)
    else:
        threads = int(np.clip(_READERS_SHARE * budget.driver // each, 1, budget.threads))
        left = replace(budget, threads=threads, reserved=budget.reserved + threads * each)
        with closing(Runner(threads)) as runner:  # the readers end with its threads
            yield replace(context, runner=runner, budget=left)

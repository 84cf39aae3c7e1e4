"""Choosing how a job's input is parsed."""

from dataclasses import replace

from krr_dask._data.location import Location
from krr_dask._ingest.ingested import Ingested
from krr_dask._ingest.parallel import parse_in_tasks
from krr_dask._ingest.source import Source
from krr_dask._ingest.staging import stage_in_turn
from krr_dask._runtime.context import Context
from krr_dask._tables.positions import Positions
from krr_dask.errors import InputError


def _folder_for_order(context: Context, source: Source, folder: Location) -> Location:
    """Return the folder for the order in which the files are read.

    Blocks in the plain folder follow the files' alphabetical order, so work begun there is finished in it.
    """
    if not source.order_is_free():
        return folder
    if context.load(folder.name) is None:
        return folder.parent / f"{folder.name}-natural"
    source.read_alphabetically()
    return folder


def _no_rows(source: Source, dropped: int) -> InputError:
    why = f"all {dropped:,} have missing values. Exclude the emptiest columns, or set data.missing to mean"
    return InputError(f"No rows are left in {source.table.location}: {why if dropped else 'it has only a header'}.")


def ingest(context: Context, source: Source, folder: Location, like: Ingested | None = None) -> Ingested:
    """Parse an input, resuming where an earlier run stopped.

    ``like`` is the training data, whose coding a test file shares.
    """
    with context.progress.stage("ingest"):
        folder = _folder_for_order(context, source, folder)
        begun_in_turn = bool(context.load(folder.name))
        data = None if begun_in_turn else parse_in_tasks(context, source, folder, like)
        data = data or stage_in_turn(context, source, folder, like)
    if not data.blocks:
        raise _no_rows(source, data.counts.dropped)
    return replace(data, conventions=data.conventions | Positions.of(source.table, source.targets).to_conventions())

"""One pass over the rows: a flat set of tasks, each looping over a group of blocks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import Block, Rows, Step, read_block, stack
from krr_dask._data.shuffle import permuted
from krr_dask._runtime.context import Context
from krr_dask._types import Array, Matrix, State

#: Long enough to hide Dask's overhead, short enough to checkpoint and to stop promptly.
TASK_SECONDS = 2.0


def task_count(seconds: float, threads: int, most: int) -> int:
    """Return the tasks to cut some work into: a whole number for each thread, so that all finish together."""
    if seconds < costs.STEP:
        return 1
    return int(min(most, threads * np.ceil(seconds / (threads * TASK_SECONDS))))


def _on_blocks(function: Callable[..., Any], steps: Sequence[Step], parts: list[Any], *arguments: Any) -> Any:
    return function((read_block(start, part, steps) for start, part in parts), *arguments)


def over_blocks(
    context: Context,
    rows: Rows,
    function: Callable[..., Any],
    *arguments: Any,
    row_seconds: float | None = None,
    first: int = 0,
    window: int | None = None,
) -> Iterator[tuple[int, Any]]:
    """Yield the end of each group of blocks from ``first`` on, with its ``function(blocks, *arguments)``.

    ``row_seconds``, the rough work for one row, sizes the groups; without it each block is a task.
    """
    total = len(rows.parts)
    runner = context.runner
    if first == total:
        return iter(())
    ends = np.arange(first + 1, total + 1)
    if row_seconds is not None:
        left = rows.count - rows.offsets[first]
        count = task_count(left * (row_seconds + costs.ROW_BYTE * rows.row_bytes), runner.threads, total - first)
        middles = (rows.offsets[first:-1] + rows.offsets[first + 1 :]) / 2 - rows.offsets[first]
        ends = ends[np.append(np.diff((middles * count / left).astype(int)) > 0, True)]
    tasks: Iterator[tuple] = (
        (function, rows.steps, [[int(rows.offsets[i]), rows.parts[i]] for i in range(start, stop)], *arguments)
        for start, stop in zip([first, *ends], ends, strict=False)
    )
    results = (_on_blocks(*task) for task in tasks) if rows.labels_only else runner.stream(_on_blocks, tasks, window)
    return _paired(ends.tolist(), results)


def _paired(ends: list[int], results: Iterator[Any]) -> Iterator[tuple[int, Any]]:
    # Not zip, which keeps its last tuple alive, and with it a large result.
    for end in ends:
        yield end, next(results)


def add_states(total: State, part: State) -> State:
    """Return the sum, made in the new part's arrays so that the old total stays valid for a checkpoint."""
    for name, value in total.items():
        part[name] += value
    return part


def reduce_blocks(
    context: Context,
    rows: Rows,
    function: Callable[..., State],
    *arguments: Any,
    row_seconds: float = 0.0,
    merge: Callable[[State, State], State] = add_states,
    checkpoint: str | None = None,
    window: int | None = None,
) -> State:
    """Merge the tasks' results in order. With a ``checkpoint`` name, the pass resumes where it stopped."""
    total = context.load(checkpoint) if checkpoint else None
    first = total.pop("blocks_done") if total else 0
    context.progress.resumed(first, "block")
    for end, part in over_blocks(
        context, rows, function, *arguments, row_seconds=row_seconds, first=first, window=window
    ):
        total = part if total is None else merge(total, part)
        del part
        if checkpoint:
            context.record(checkpoint, {**total, "blocks_done": end})
            done = rows.offsets[end]
            context.progress.update(f"{done:,} of {rows.count:,} rows", done / rows.count)
    assert total is not None
    return total


def _sum_over(blocks: Iterable[Block], function: Callable[..., State], *arguments: Any) -> State:
    total: State = {}
    for block in blocks:
        total = add_states(total, function(block, *arguments))
    return total


def sum_blocks(context: Context, rows: Rows, function: Callable[..., State], *arguments: Any, **options: Any) -> State:
    """Sum ``function(block, *arguments)`` over the blocks. The options are those of ``reduce_blocks``."""
    return reduce_blocks(context, rows, _sum_over, function, *arguments, **options)


def persist(context: Context, rows: Rows) -> Rows:
    """Read the blocks once and keep them with the threads or workers. The caller has checked that they fit."""
    if rows.labels_only or (rows.in_memory and not rows.steps and not context.runner.remote):
        return rows
    tasks = ((int(start), part, rows.steps) for start, part in zip(rows.offsets, rows.parts, strict=False))
    return rows.replace(parts=context.runner.hold(read_block, tasks), steps=())


def _taken(blocks: Iterable[Block], wanted: Array) -> list[Block]:
    return [
        block.take(wanted[slice(*np.searchsorted(wanted, [block.start, block.start + len(block)]))] - block.start)
        for block in blocks
    ]


def join(blocks: Sequence[Block]) -> Block:
    """Stack blocks into one."""

    def column(name: str) -> Matrix:
        return None if getattr(blocks[0], name) is None else stack([getattr(block, name) for block in blocks])

    return Block(0, *map(column, ("X", "y", "w", "linear", "f", "key", "noise")))


def sample(context: Context, rows: Rows, count: int, seed: int) -> Block:
    """Draw a uniform sample without replacement from all the rows, and return it in their order."""
    return rows_at(context, rows, np.sort(permuted(np.arange(min(count, rows.count)), rows.count, seed)))


def rows_at(context: Context, rows: Rows, wanted: Array) -> Block:
    """Return the rows at these sorted positions."""
    return join([block for _, part in over_blocks(context, rows, _taken, wanted, row_seconds=0.0) for block in part])

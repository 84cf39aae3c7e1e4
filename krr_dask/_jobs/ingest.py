"""Parsing a job's input once, into checksummed blocks in its work folder that every later pass reads."""

import json
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from krr_dask._data.arrays import BLOCK_BYTES
from krr_dask._data.location import Location
from krr_dask._data.rows import stack
from krr_dask._jobs.parsing import LateColumnError, parse
from krr_dask._jobs.source import Layout, Source
from krr_dask._runtime.context import Context
from krr_dask._tables.coding import DENSE_LEVELS, Column
from krr_dask._tables.packing import pack_table
from krr_dask._types import Array, State
from krr_dask.errors import InputError, StorageError

_MOST_ROWS = 65536


@dataclass(frozen=True)
class Ingested:
    folder: Location
    sizes: Array
    layout: Layout
    #: The levels of each text column in order of appearance, which is what the blocks' codes count in.
    levels: dict[str, list[str]]
    counts: dict[str, Any]
    conventions: dict[str, str]

    def file(self, number: int) -> Location:
        return _file(self.folder, number)


def _file(folder: Location, number: int) -> Location:
    return folder / f"block-{number:08d}.npz"


def block_rows(layout: Layout, levels: dict[str, list[str]]) -> int:
    """Small enough for a task's memory once the texts are one-hot coded."""
    return int(
        np.clip(
            BLOCK_BYTES // (layout.row_bytes + 8 * min(DENSE_LEVELS, sum(map(len, levels.values())))), 16, _MOST_ROWS
        )
    )


def _intact(folder: Location, count: int) -> bool:
    try:
        for number in range(count):
            _file(folder, number).read_arrays()
    except StorageError:
        return False
    return True


def _fresh(layout: Layout, levels: dict[str, list[str]]) -> dict:
    counts = {"rows": 0, "dropped": 0, "filled": 0}
    return {
        "layout": asdict(layout),
        "levels": levels,
        "counts": counts,
        "found": {},
        "conventions": {},
        "position": (0, 0, 0),
        "done": False,
    }


def _layout(data: dict) -> Layout:
    columns, targets = ([Column(**column) for column in data[key]] for key in ("columns", "targets"))
    return replace(Layout(**data), columns=columns, targets=targets)


def _stage(context: Context, source: Source, folder: Location, state: dict, sizes: list[int]) -> None:
    layout, waiting = _layout(state["layout"]), list[State]()
    source.reader.found = state["found"]
    source.reader.fallback |= state["conventions"]
    total = source.table.row_count()
    needed = layout.row_bytes * (total - state["position"][2])
    folder.require_space(needed, "Staging the parsed rows needs", "Free some, or set model.work_dir to a larger disk.")

    def write() -> None:
        joined = (
            {name: stack([part[name] for part in waiting]) for name in waiting[0] if name != "ids"} if waiting else {}
        )
        count = len(joined["w"]) if waiting else 0
        ids = pa.concat_tables([part["ids"] for part in waiting], promote_options="permissive") if waiting else []
        # Small blocks first, so that a small table still has some for every thread.
        step = min(block_rows(layout, state["levels"]), max(2048, max(sum(sizes), count) // 8))
        for rows in np.array_split(np.arange(count), max(1, round(count / step))) if count else []:
            own = slice(rows[0], rows[-1] + 1)
            _file(folder, len(sizes)).write_arrays(
                {name: values[own] for name, values in joined.items()} | {"ids": pack_table(ids[own])}
            )
            sizes.append(len(rows))
        waiting.clear()
        state["found"], state["conventions"] = {} if state["done"] else source.reader.found, source.reader.conventions
        context.record(folder.name, {"state": json.dumps(state), "sizes": np.array(sizes, np.int64)})

    for batch, position in source.batches(layout, tuple(state["position"]), block_rows(layout, {})):
        waiting.append(parse(source, batch, layout, state["levels"], state["counts"]))
        state["position"] = position
        full = (
            sum(len(part["w"]) for part in waiting)
            >= min(block_rows(layout, state["levels"]), max(2048, sum(sizes) // 8)) // 2
        )
        if full:
            write()
        context.progress.update(f"{position[2]:,} rows", min(position[2] / total, 1))
    state["done"] = True
    write()


def ingest(context: Context, source: Source, folder: Location, like: Ingested | None = None) -> Ingested:
    """Resumes where an earlier run stopped. ``like`` is the training data, whose coding a test file shares."""
    with context.progress.stage("ingest"):
        saved, late = context.load(folder.name), list[Column]()
        while True:
            if saved is not None and _intact(folder, len(saved["sizes"])):
                state, sizes = json.loads(saved["state"]), saved["sizes"].tolist()
                context.progress.resumed(0 if state["done"] else len(sizes), "block")
            elif like is None:
                state, sizes = _fresh(source.layout(late), {}), []
            else:
                source.reader.fallback = like.conventions
                layout = replace(like.layout, empty=[], key_kind=None, notes=[])
                state, sizes = _fresh(layout, {name: list(levels) for name, levels in like.levels.items()}), []
            try:
                if not state["done"]:
                    _stage(context, source, folder, state, sizes)
                break
            except LateColumnError as error:
                saved, late = None, [*late, *_layout(state["layout"]).columns, error.column]
    if not sizes:
        why = (
            f"all {state['counts']['dropped']:,} have missing values. Exclude the emptiest columns, or set "
            "data.missing to mean"
        )
        raise InputError(
            f"No rows are left in {source.table.location}: "
            f"{why if state['counts']['dropped'] else 'it has only a header'}."
        )
    return Ingested(
        folder, np.array(sizes), _layout(state["layout"]), state["levels"], state["counts"], state["conventions"]
    )

"""A batch of a job's input as checked arrays."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from krr_dask._jobs.source import Layout, Source
from krr_dask._tables.coding import MOST_LEVELS, Column, Gaps, level_codes, read_features
from krr_dask._tables.file import Batch
from krr_dask._tables.packing import copied_columns
from krr_dask._types import Array, State
from krr_dask.errors import InputError


class LateColumnError(Exception):
    """A column that looked empty has values after all, so the rows must be read again with it."""

    def __init__(self, column: Column) -> None:
        self.column = column


def _codes(source: Source, batch: Batch, name: str, text: Any, levels: dict[str, list[str]]) -> Array:
    """Levels are numbered as they appear; the training rows later decide which are kept."""
    known = levels.setdefault(name, [])
    seen = set(known)
    known += [level for level in pc.unique(text.drop_null()).to_pylist() if level not in seen]
    if len(known) > MOST_LEVELS:
        fix = (
            "Is the task regression?"
            if name in source.targets
            else "Group its rare levels, or list it under data.exclude."
        )
        raise InputError(
            f"The column {name!r} has more than {MOST_LEVELS:,} levels by {batch.where(batch.count - 1)}, "
            f"past the limit. {fix}"
        )
    return level_codes(text, known)


def parse(source: Source, batch: Batch, layout: Layout, levels: dict[str, list[str]], counts: dict[str, Any]) -> State:
    """The batch's usable rows as arrays. ``levels`` and ``counts`` gather what is seen on the way."""
    reader, policy = source.reader, source.keys.missing
    for name in layout.empty:
        if column := source.column(batch, name):
            raise LateColumnError(column)
    blank = reader.blank_rows(batch)
    gaps, vital = Gaps(batch, blank), Gaps(batch, blank)
    numbers, texts = read_features(reader, batch, layout.columns, gaps)
    kinds = {
        name: target.kind for name, target in zip(source.targets, layout.targets, strict=True) if target.kind != "text"
    }
    kinds |= dict.fromkeys(source.weight, "number") | dict.fromkeys(
        source.key if layout.key_kind else [], layout.key_kind or ""
    )
    values = dict(zip(kinds, reader.numbers(batch, kinds), strict=True))
    for name in {*source.targets, *source.key} - set(kinds):
        labels = reader.labels(batch, name, name in source.targets and layout.targets[0].literal)
        if name in source.targets:
            own = _codes(source, batch, layout.targets[0].name, labels, levels).astype(float)
        else:  # a group's hash, cut to the digits that a float holds
            own = (pd.util.hash_array(labels.fill_null("").to_numpy(zero_copy_only=False)) >> np.uint64(12)).astype(
                float
            )
        values[name] = np.where(labels.is_null().to_numpy(zero_copy_only=False), np.nan, own)[:, None]
    for name, matrix in values.items():
        vital.add_numbers(name.strip(), matrix)
    w = values[source.weight[0]][:, 0] if source.weight else np.ones(batch.count)
    if np.any(w < 0):
        raise InputError(
            f"{batch.where(int(np.argmax(w < 0)))} has a negative weight in column {source.weight[0]!r}. "
            "Weights must be zero or more."
        )
    if policy == "error":
        for found in (gaps, vital):
            found.refuse("Fill it in, or set data.missing to drop or mean.")
    dropped = vital.rows | (gaps.rows & (policy == "drop"))
    keep = ~blank & ~dropped
    if first := gaps.first or vital.first:
        counts.setdefault("first", first)
    counts["dropped"] += int(dropped.sum())
    counts["filled"] += int((gaps.rows & keep).sum())
    names = [column.name for column in layout.columns if column.kind == "text"]
    codes = [_codes(source, batch, name, text.filter(keep), levels) for name, text in zip(names, texts, strict=True)]
    rows = counts["rows"] + np.cumsum(~blank) - 1
    counts["rows"] += int((~blank).sum())
    return {
        "numbers": numbers if keep.all() else numbers[keep],
        "codes": np.column_stack([np.empty((int(keep.sum()), 0), np.int32), *codes]),
        "y": np.hstack([values[name] for name in source.targets])[keep],
        "w": w[keep],
        "key": values[source.key[0]][keep] if source.key else np.empty((int(keep.sum()), 0)),
        "ids": pa.table(copied_columns(batch, source.ids) or {"row": rows}).filter(keep),
    }

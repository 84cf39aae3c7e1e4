"""A batch of a job's input as checked arrays."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from krr_dask._data.repeats import row_keys
from krr_dask._ingest.layout import Layout
from krr_dask._ingest.source import Source
from krr_dask._tables.coding import MOST_DISTINCT, MOST_LEVELS, Gaps, level_codes, read_features
from krr_dask._tables.file import Batch
from krr_dask._tables.packing import copied_columns
from krr_dask._types import Array, State
from krr_dask.errors import InputError


class TooManyLevelsError(InputError):
    """A text column or a target of classes has more distinct values than the limit."""

    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


@dataclass
class Counts:
    """The numbers of rows that were read, dropped and filled in."""

    rows: int = 0
    dropped: int = 0
    filled: int = 0
    #: Where the first missing value is.
    first: str | None = None

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Counts":
        return cls(data["rows"], data["dropped"], data["filled"], data.get("first"))

    def __add__(self, later: "Counts") -> "Counts":
        sums = self.rows + later.rows, self.dropped + later.dropped, self.filled + later.filled
        return Counts(*sums, self.first or later.first)

    def to_json(self) -> dict[str, Any]:
        counts: dict[str, Any] = {"rows": self.rows, "dropped": self.dropped, "filled": self.filled}
        return counts | ({"first": self.first} if self.first else {})


def add_levels(source: Source, levels: dict[str, list[str]], name: str, found: list[str], where: str) -> None:
    """Append the new levels of a column, and refuse too many.

    Levels are numbered as they appear; the training rows later decide which are kept.
    """
    known = levels.setdefault(name, [])
    seen = set(known)
    known += [level for level in found if level not in seen]
    most = MOST_LEVELS if name in source.targets else MOST_DISTINCT
    if len(known) > most:
        fix = (
            "Is the task regression?"
            if name in source.targets
            else "Group its rare levels, or list it under data.exclude."
        )
        raise TooManyLevelsError(
            f"The column {name!r} has more than {most:,} levels by {where}, past the limit. {fix}",
            name,
        )


def _codes(source: Source, batch: Batch, name: str, text: Any, levels: dict[str, list[str]]) -> Array:
    add_levels(source, levels, name, pc.unique(text.drop_null()).to_pylist(), batch.where(batch.count - 1))
    return level_codes(text, levels[name])


def _role_values(source: Source, batch: Batch, layout: Layout, levels: dict[str, list[str]]) -> dict[str, Array]:
    """Return the columns that are not read as features, each as a matrix with NaN where it is missing."""
    targets = zip(source.targets, layout.targets, strict=True)
    kinds = {name: column.kind for name, column in targets if column.kind != "text"}
    kinds |= dict.fromkeys(source.weight + source.noise, "number")
    kinds |= {name: "date" if source.reader.kind(batch, name) == "date" else "number" for name in source.block_sides}
    if layout.key_kind:
        kinds |= dict.fromkeys(source.key, layout.key_kind)
    values = dict(zip(kinds, source.reader.numbers(batch, kinds), strict=True))
    for name in {*source.targets, *source.key} - set(kinds):
        labels = source.reader.labels(batch, name, name in source.targets and layout.targets[0].literal)
        if name in source.targets:
            codes = _codes(source, batch, layout.targets[0].name, labels, levels)
        else:  # a group's hash, cut to the digits that a float holds
            codes = pd.util.hash_array(labels.fill_null("").to_numpy(zero_copy_only=False)) >> np.uint64(12)
        values[name] = np.where(labels.is_null().to_numpy(zero_copy_only=False), np.nan, codes.astype(float))[:, None]
    return values


def _not_negative(batch: Batch, values: dict[str, Array], name: str, role: str) -> Array:
    column = values[name][:, 0]
    if np.any(column < 0):
        raise InputError(
            f"{batch.where(int(np.argmax(column < 0)))} has a negative {role} in column {name!r}. "
            f"{role.capitalize()}s must be zero or more."
        )
    return column


def _split_keys(source: Source, values: dict[str, Array], count: int) -> Array:
    """Return each row's group, time or hashed block as a column, or no column for a random split."""
    if source.block_sides:
        blocks = np.hstack([np.floor(values[name] / side) for name, side in source.block_sides.items()])
        return (row_keys(blocks) >> np.uint64(12)).astype(float)[:, None]
    return values[source.key[0]] if source.key else np.empty((count, 0))


def _dropped(policy: str, features: Gaps, roles: Gaps) -> Array:
    """Mark the rows to drop for their missing values, or raise if the policy is ``error``.

    A row with no target, weight or key is of no use under any policy.
    """
    if policy == "error":
        for gaps in (features, roles):
            gaps.refuse("Fill it in, or set data.missing to drop or mean.")
    return roles.rows | (features.rows & (policy == "drop"))


def parse(source: Source, batch: Batch, layout: Layout, levels: dict[str, list[str]], counts: Counts) -> State:
    """Return the batch's usable rows as arrays. ``levels`` and ``counts`` gather what is seen on the way."""
    blank = source.reader.blank_rows(batch)
    # A line with nothing in any column in use is often a footnote, so it is counted but never refused.
    unused = batch.rows_among(batch.filled_elsewhere)
    features = Gaps(batch, blank | unused)
    roles = Gaps(batch, blank | unused)
    numbers, texts = read_features(source.reader, batch, layout.columns, features)
    values = _role_values(source, batch, layout, levels)
    for name, matrix in values.items():
        roles.add_numbers(name.strip(), matrix)
    w = _not_negative(batch, values, source.weight[0], "weight") if source.weight else np.ones(batch.count)
    known = {"noise": _not_negative(batch, values, source.noise[0], "variance")} if source.noise else {}
    dropped = _dropped(source.keys.missing, features, roles) | unused
    keep = ~blank & ~dropped
    row_numbers = counts.rows + np.cumsum(~blank) - 1
    counts.first = (
        counts.first or features.first or roles.first or (batch.where(int(unused.argmax())) if unused.any() else None)
    )
    counts.rows += int((~blank).sum())
    counts.dropped += int(dropped.sum())
    counts.filled += int((features.rows & keep).sum())
    names = [column.name for column in layout.columns if column.kind == "text"]
    codes = [_codes(source, batch, name, text.filter(keep), levels) for name, text in zip(names, texts, strict=True)]
    return {
        "numbers": numbers if keep.all() else numbers[keep],
        "codes": np.column_stack([np.empty((int(keep.sum()), 0), np.int32), *codes]),
        "y": np.hstack([values[name] for name in source.targets])[keep],
        "w": w[keep],
        "key": _split_keys(source, values, batch.count)[keep],
        "ids": pa.table(copied_columns(batch, source.ids) or {"row": row_numbers}).filter(keep),
    } | {name: column[keep] for name, column in known.items()}

"""A job's input: which column plays which role, and its batches as checked arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from krr_dask._data.location import Location
from krr_dask._jobs.remarks import remarks
from krr_dask._jobs.schema import DataKeys
from krr_dask._tables.binary import MATRIX, ZarrFile
from krr_dask._tables.cells import CellReader
from krr_dask._tables.coding import MOST_LEVELS, Column, Gaps, level_codes, read_features
from krr_dask._tables.file import Batch
from krr_dask._tables.names import is_unnamed
from krr_dask._tables.table import Table
from krr_dask._types import Array, State
from krr_dask.errors import InputError

#: The key of targets that come from a file of their own; no real column can have it.
_APART = " target"
_FIRST_ROWS = 16384
Position = tuple[int, int, int]


class LateColumnError(Exception):
    """A column that looked empty has values after all, so the rows must be read again with it."""

    def __init__(self, column: Column) -> None:
        self.column = column


@dataclass(frozen=True)
class Layout:
    """What the first rows say about the columns."""

    columns: list[Column]
    targets: list[Column]
    #: Columns with no value so far, and the kind of the column that a time split goes by.
    empty: list[str]
    key_kind: str | None
    notes: list[str]
    #: The size of a parsed row.
    row_bytes: float


def pack_table(table: Any) -> Array:
    """An Arrow table as bytes, to go beside arrays in one file."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def unpack_table(packed: Array) -> Any:
    return pa.ipc.open_stream(pa.py_buffer(packed)).read_all()


def copied_columns(batch: Batch, names: list[str]) -> dict[str, Any]:
    for name in names:
        if not isinstance(batch.columns[name], pa.Array):
            raise InputError(f"{name!r} is a matrix, so it cannot be copied to the predictions as an identifier.")
    return {name: batch.columns[name] for name in names}


class Source:
    def __init__(
        self, keys: DataKeys, table: Location, targets: Location | None, classifies: bool, like: "Source | None" = None
    ) -> None:
        """``like`` is the training source, whose columns a test file must have."""
        self._keys, self._classifies = keys, classifies
        named = [] if targets is not None else keys.target
        self.table = Table(table, named or keys.features, keys.dialect)
        self._apart = None if targets is None else Table(targets, [], keys.dialect)
        header = self.table.header
        if named and header.names == [MATRIX] and named != [MATRIX]:
            raise InputError(
                f"{table} is a bare matrix with no named columns. Give the targets as data.target: {{path: FILE}}."
            )

        def resolved(names: list[str | None], role: str) -> list[str]:
            return [header.names[header.position(name, role)] for name in names if name is not None]

        self._targets = resolved(named, "target column") or [_APART]
        self.ids, self._weight = resolved(list(keys.id), "id column"), resolved([keys.weight], "weight column")
        self._key = [] if like else resolved([keys.split_by[1]], "column to split by")
        self._explicit: set[str] = {header.names[header.position(name)] for name in keys.features if header.has(name)}
        if like is not None:
            self.features: list[str] = like.features
            self._categorical: set[str] = like._categorical
        else:
            self._categorical = set(header.matching(keys.categorical, "categorical column"))
            self.features = self._chosen_features()
        if self._apart is not None:
            files = self.table.files + self._apart.files
            if len(self._apart.header.names) != 1:
                raise InputError(
                    f"{targets} must hold just the targets, but it has the columns {self._apart.header.names}."
                )
            if all(file.delimiter is None for file in files) and self.table.row_count() != self._apart.row_count():
                raise self._mismatch(f" ({self.table.row_count():,} and {self._apart.row_count():,})")
        self.reader = CellReader(keys.dialect, lenient=keys.missing != "error")

    def _chosen_features(self) -> list[str]:
        keys, header = self._keys, self.table.header
        roles = {*self._targets, *self.ids, *self._weight, *(self._key if keys.split_by[0] == "group" else [])}
        if leaked := self._explicit.intersection(self._targets):
            raise InputError(f"{leaked.pop()!r} is both a target and a feature. Remove it from data.features.")
        if keys.features:
            features = header.matching(keys.features, "feature column")
        elif isinstance(self.table.files[0], ZarrFile) and header.has(MATRIX):
            features = header.matching([MATRIX], "array")
        else:
            features = [name for name in header.names if not is_unnamed(name)]
        excluded = set(header.matching(keys.exclude, "column to exclude")) | (roles - self._explicit)
        return [name for name in features if name not in excluded]

    def _mismatch(self, counts: str = "") -> InputError:
        assert self._apart is not None
        return InputError(
            f"{self.table.location} and {self._apart.location} have different numbers of rows{counts}. Give one "
            "target for each row."
        )

    def fingerprint(self) -> list[str]:
        return [table.fingerprint() for table in (self.table, self._apart) if table is not None]

    def require(self, layout: Layout | None = None) -> list[str]:
        """The columns to read, once every file is known to have them."""
        features = self.features if layout is None else [column.name for column in layout.columns] + layout.empty
        names = [
            name
            for name in dict.fromkeys(features + self._targets + self.ids + self._weight + self._key)
            if name != _APART
        ]
        self.table.require(names)
        return names

    def batches(
        self, layout: Layout | None, position: Position = (0, 0, 0), rows: int = 65536
    ) -> Iterator[tuple[Batch, Position]]:
        """Each batch, with the position after it: the table's, and the number of rows done."""
        done, waiting = position[2], None
        apart = None if self._apart is None else (batch for batch, _ in self._apart.batches(self._apart.header.names))
        unwanted = done
        for batch, (file, within) in self.table.batches(self.require(layout), position[:2], rows):
            start = 0
            while start < batch.count:  # a batch is cut where the targets' own file cuts its batches
                piece = batch.part(start, batch.count)
                if apart is not None:
                    while waiting is None or waiting.count <= unwanted:
                        unwanted -= waiting.count if waiting else 0
                        if (waiting := next(apart, None)) is None:
                            raise self._mismatch()
                    own = waiting.part(unwanted, unwanted + piece.count)
                    piece, unwanted = piece.part(0, own.count), unwanted + own.count
                    piece = replace(piece, columns=piece.columns | {_APART: next(iter(own.columns.values()))})
                start, done = start + piece.count, done + piece.count
                yield piece, (file, within - batch.count + start, done)
        if apart is not None and (waiting.count if waiting else 0) + sum(rest.count for rest in apart) > unwanted:
            raise self._mismatch()

    def first_batch(self) -> Batch:
        for batch, _ in self.batches(None, rows=_FIRST_ROWS):
            if not self.reader.blank_rows(batch).all():
                return batch
        raise InputError(f"{self.table.location} has a header but no rows.")

    def _column(self, batch: Batch, name: str) -> Column | None:
        if (kind := self.reader.kind(batch, name)) is None:
            return None
        if name in self._categorical or kind == "text":  # a typed file has nulls of its own
            return Column(name, "text", literal=name in self._categorical or batch.delimiter is None)
        return Column(name, kind, self.reader.numbers(batch, {name: kind})[0].shape[1] if kind == "vector" else 1)

    def layout(self, late: list[Column]) -> Layout:
        """``late`` are columns that are known to have values, though not in the first rows."""
        batch, columns, empty, notes = self.first_batch(), [], [], []
        for name in self.features:
            column = self._column(batch, name) or next((column for column in late if column.name == name), None)
            if column is None:
                empty.append(name)
                notes.append(f"Left out the column {name!r}, which is empty.")
                continue
            use, remark = remarks(self.reader, batch, column, name in self._explicit | self._categorical)
            columns += [column] * use
            notes += [remark] if remark else []
        if not self._keys.features and any(map(is_unnamed, self.table.header.names)):
            notes.append("Left out the columns that have no name, such as a saved index.")
        if not columns:
            raise InputError(
                (
                    f"No feature is left in {self.table.location}. Check data.features and data.exclude. "
                    f"{' '.join(notes)}"
                ).strip()
            )
        targets = [self._column(batch, name) or Column(name, "number") for name in self._targets]
        if self._classifies:
            if len(targets) > 1 or targets[0].width > 1:
                raise InputError("Classification takes one target column of labels.")
            targets = [replace(targets[0], kind="text")]
        elif text := [target.name.strip() for target in targets if target.kind == "text"]:
            raise InputError(
                f"The target {text[0]!r} holds text. To predict classes, set model.task to classification."
            )
        key_kind = None
        if self._keys.split_by[0] == "time" and (key_kind := self.reader.kind(batch, self._key[0])) not in (
            "number",
            "date",
        ):
            raise InputError(f"A time split needs dates or numbers, but the column {self._key[0]!r} holds neither.")
        stored = [batch.columns[column.name] for column in columns]
        widths = [
            1.5 * own.nnz / batch.count if sparse.issparse(own) else c.width
            for c, own in zip(columns, stored, strict=True)
        ]
        return Layout(
            columns, targets, empty, key_kind, notes, 8 * (sum(widths) + sum(target.width for target in targets) + 2)
        )

    def _codes(self, batch: Batch, name: str, text: Any, levels: dict[str, list[str]]) -> Array:
        """Levels are numbered as they appear; the training rows later decide which are kept."""
        known = levels.setdefault(name, [])
        seen = set(known)
        known += [level for level in pc.unique(text.drop_null()).to_pylist() if level not in seen]
        if len(known) > MOST_LEVELS:
            fix = (
                "Is the task regression?"
                if name in self._targets
                else "Group its rare levels, or list it under data.exclude."
            )
            raise InputError(
                f"The column {name!r} has more than {MOST_LEVELS:,} levels by {batch.where(batch.count - 1)}, "
                f"past the limit. {fix}"
            )
        return level_codes(text, known)

    def parse(self, batch: Batch, layout: Layout, levels: dict[str, list[str]], counts: dict[str, Any]) -> State:
        """The batch's usable rows as arrays. ``levels`` and ``counts`` gather what is seen on the way."""
        reader, policy = self.reader, self._keys.missing
        for name in layout.empty:
            if column := self._column(batch, name):
                raise LateColumnError(column)
        blank = reader.blank_rows(batch)
        gaps, vital = Gaps(batch, blank), Gaps(batch, blank)
        numbers, texts = read_features(reader, batch, layout.columns, gaps)
        kinds = {
            name: target.kind
            for name, target in zip(self._targets, layout.targets, strict=True)
            if target.kind != "text"
        }
        kinds |= dict.fromkeys(self._weight, "number") | dict.fromkeys(
            self._key if layout.key_kind else [], layout.key_kind or ""
        )
        values = dict(zip(kinds, reader.numbers(batch, kinds), strict=True))
        for name in {*self._targets, *self._key} - set(kinds):
            labels = reader.labels(batch, name, name in self._targets and layout.targets[0].literal)
            if name in self._targets:
                own = self._codes(batch, layout.targets[0].name, labels, levels).astype(float)
            else:  # a group's hash, cut to the digits that a float holds
                own = (pd.util.hash_array(labels.fill_null("").to_numpy(zero_copy_only=False)) >> np.uint64(12)).astype(
                    float
                )
            values[name] = np.where(labels.is_null().to_numpy(zero_copy_only=False), np.nan, own)[:, None]
        for name, matrix in values.items():
            vital.add_numbers(name.strip(), matrix)
        w = values[self._weight[0]][:, 0] if self._weight else np.ones(batch.count)
        if np.any(w < 0):
            raise InputError(
                f"{batch.where(int(np.argmax(w < 0)))} has a negative weight in column {self._weight[0]!r}. "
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
        codes = [self._codes(batch, name, text.filter(keep), levels) for name, text in zip(names, texts, strict=True)]
        rows = counts["rows"] + np.cumsum(~blank) - 1
        counts["rows"] += int((~blank).sum())
        return {
            "numbers": numbers if keep.all() else numbers[keep],
            "codes": np.column_stack([np.empty((int(keep.sum()), 0), np.int32), *codes]),
            "y": np.hstack([values[name] for name in self._targets])[keep],
            "w": w[keep],
            "key": values[self._key[0]][keep] if self._key else np.empty((int(keep.sum()), 0)),
            "ids": pa.table(copied_columns(batch, self.ids) or {"row": rows}).filter(keep),
        }

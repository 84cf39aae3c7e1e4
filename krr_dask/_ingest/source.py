"""A job's input: which column plays which role, and what kind each is."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import starmap

from scipy import sparse

from krr_dask._data.location import Location
from krr_dask._formats.facts import Roles
from krr_dask._ingest.column_diagnostics import diagnose_column, is_identifier
from krr_dask._ingest.keys import DataKeys
from krr_dask._ingest.layout import Layout
from krr_dask._ingest.sample import TableSample, share_in_window
from krr_dask._tables.array_group import ArrayGroup
from krr_dask._tables.binary import MATRIX
from krr_dask._tables.cells import CellReader, Known
from krr_dask._tables.coding import Column
from krr_dask._tables.file import Batch, note
from krr_dask._tables.names import is_unnamed
from krr_dask._tables.positions import match_positions
from krr_dask._tables.table import Table
from krr_dask._tables.window import no_rows_in_window
from krr_dask._tables.zarr_file import ZarrFile
from krr_dask._types import Stream
from krr_dask.errors import InputError

#: The key of targets that come from a separate file; no real column can have it.
_APART = " target"
_FIRST_ROWS = 16384
#: A file's number, the rows done in that file, and the rows done in all.
Position = tuple[int, int, int]


class Source:
    """A table, with the columns that are its features, targets, weights, identifiers and split key."""

    def __init__(
        self,
        keys: DataKeys,
        table: Location,
        targets: Location | None,
        classifies: bool,
        like: "Source | None" = None,
        spare: float | None = None,
    ) -> None:
        """Open the table, and find each role's columns.

        ``like`` is the training source, whose columns a test file must have. ``spare`` is as for ``Table``.
        """
        self.keys = keys
        self._classifies = classifies
        self._is_test = like is not None
        named = [] if targets is not None else keys.target
        is_whole = targets is None  # targets in a separate file go by position, so no part can be skipped
        window = None if self._is_test else keys.window
        self.table = Table(
            table, named or keys.features, keys.dialect, spare, is_whole, keys.features, window, is_whole
        )
        plain = replace(keys.dialect, format=None)
        self._apart = None if targets is None else Table(targets, [], plain, spare, grids=False)
        header = self.table.header
        if named and header.names == [MATRIX] and named != [MATRIX]:
            raise InputError(
                f"{table} is a bare matrix with no named columns. Give the targets as data.target: {{path: FILE}}."
            )

        def resolved(names: list[str | None], role: str) -> list[str]:
            return [header.names[header.position(name, role)] for name in names if name is not None]

        self.targets = resolved(named, "target column") or [_APART]
        self.ids = resolved(list(keys.id), "id column")
        self.weight = resolved([keys.weight], "weight column")
        self.noise = resolved([keys.noise_variance], "noise_variance column")
        sides = {} if like else keys.block_sides
        self.block_sides = dict(zip(resolved(list(sides), "column of the blocks"), sides.values(), strict=True))
        self.key = [] if like else resolved([keys.split_by[1]], "column to split by")
        self._explicit: set[str] = {header.names[header.position(name)] for name in keys.features if header.has(name)}
        if like is not None:
            self.features: list[str] = like.features
            self._categorical: set[str] = like._categorical
            match_positions(self.table, like.table)
        else:
            self._categorical = set(header.matching(keys.categorical, "categorical column"))
            self.features = self._chosen_features()
        if self._apart is not None:
            self._check_apart(self._apart)
        self.reader = CellReader(keys.dialect, lenient=keys.missing != "error")

    @property
    def tables(self) -> list[Table]:
        """The table, and then that of the targets if they are in a separate file."""
        return [self.table] if self._apart is None else [self.table, self._apart]

    @property
    def roles(self) -> Roles:
        """The columns by which a model of this table is scored."""
        group = self.key if self.keys.split_by[0] == "group" else []
        targets = [] if self._apart else self.targets
        known = {"noise_variance": self.noise[0]} if self.noise else {}
        return Roles(targets=targets, weight=next(iter(self.weight), None), group=next(iter(group), None), **known)

    def narrowed(self, table: Table, apart: Table | None = None) -> "Source":
        """Return the same roles on a part of the rows."""
        part = copy.copy(self)
        part.table = table
        part._apart = apart
        for cached in ("sample", "_first_layout", "expected_rows"):
            vars(part).pop(cached, None)
        return part

    def knowing(self, known: Known) -> "Source":
        """Return a copy for one task, with a new reader that starts from these conventions."""
        part = copy.copy(self)
        part.reader = self.reader.knowing(known)
        return part

    def require_unchanged(self) -> None:
        for table in self.tables:
            table.require_unchanged()

    @property
    def reads_text(self) -> bool:
        return any(file.delimiter for table in self.tables for file in table.files)

    def _check_apart(self, apart: Table) -> None:
        """Check that a separate file of targets has one column and, where rows are counted, as many as the table."""
        if len(apart.header.names) != 1:
            raise InputError(
                f"{apart.location} must hold just the targets, but it has the columns {apart.header.names}."
            )
        if not self._is_test:  # the columns in use decide how many rows a Zarr group has
            self.require()
        counted = all(file.delimiter is None for file in self.table.files + apart.files)
        if counted and self.table.row_count() != apart.row_count():
            counts = f" ({self.table.row_count():,} and {apart.row_count():,})"
            raise self._mismatch(counts)

    def _chosen_features(self) -> list[str]:
        """Return the columns that the job names or implies as features, less those excluded or in another role."""
        keys = self.keys
        header = self.table.header
        roles = {
            *self.targets,
            *self.ids,
            *self.weight,
            *self.noise,
            *(self.key if keys.split_by[0] == "group" else []),
        }
        file = self.table.files[0]
        if leaked := self._explicit.intersection(self.targets):
            raise InputError(f"{leaked.pop()!r} is both a target and a feature. Remove it from data.features.")
        if keys.features:
            features = header.matching(keys.features, "feature column")
        elif isinstance(file, ArrayGroup) and file.has_matrix():
            features = header.matching([MATRIX], "array")
            if others := [name for name in header.names if name not in {*features, *roles, *keys.exclude}]:
                note(
                    f"The features are {features[0]!r} alone. To use {others[0]!r} too, list both under data.features."
                )
        else:
            features = [name for name in header.names if not is_unnamed(name)]
        excluded = set(header.matching(keys.exclude, "column to exclude")) | (roles - self._explicit)
        return [name for name in features if name not in excluded]

    def _mismatch(self, counts: str = "") -> InputError:
        assert self._apart is not None
        headers = ", and a header to both files or neither" if self.reads_text else ""
        return InputError(
            f"{self.table.location} and {self._apart.location} have different numbers of rows{counts}. Give one "
            f"target for each row{headers}."
        )

    def order_is_free(self) -> bool:
        """Return whether alphabetical order differs from the files' natural one, yet gives each row the same target."""
        if all(table.files == table.alphabetical() for table in self.tables):
            return False
        if self._apart is None:
            return True
        feature_files, target_files = (
            [(table.files.index(file), file.row_count()) for file in table.alphabetical()] for table in self.tables
        )
        return feature_files == target_files

    def read_alphabetically(self) -> None:
        for table in self.tables:
            table.files = table.alphabetical()

    def fingerprint(self, stream: Stream = starmap) -> list[str]:
        """Return digests of the tables' bytes, and of whatever else decides the rows or the columns.

        Format 1 of the work folder knew the bytes alone.
        """
        ordered = not self.order_is_free()
        names = [name for name in self._names(None) if self.table.header.has(name)]
        digests = [table.fingerprint(names if table is self.table else None, ordered, stream) for table in self.tables]
        return digests if self._is_test else digests + self._beyond_format_1()

    def _beyond_format_1(self) -> list[str]:
        """List what is now read otherwise than in format 1 under the same bytes, which is mostly nothing."""
        x_only = isinstance(self.table.files[0], ZarrFile) and self.table.header.has(MATRIX) and not self.keys.features
        totals = [f"line {line}" for line in self.sample.first.totals]
        return self._levels_beyond_first_batch() + totals + (self.features[1:] if x_only else [])

    def _levels_beyond_first_batch(self) -> list[str]:
        """Return the texts that the first batch alone would take for identifiers."""
        sample = self.sample
        named = self._explicit | self._categorical
        names = []
        for name in self.features:
            if sample.of(name).count <= sample.first.count or name in named:
                continue
            column = self._column(sample.first, name, self.reader.kind(sample.first, name))
            if column is None or not is_identifier(self.reader, sample.first, column):
                continue
            if not is_identifier(self.reader, sample.of(name), column):
                names.append(name)
        return names

    def _names(self, layout: Layout | None) -> list[str]:
        features = self.features if layout is None else [column.name for column in layout.columns] + layout.empty
        roles = self.targets + self.ids + self.weight + self.key + self.noise + list(self.block_sides)
        names = dict.fromkeys(features + roles + self.table.window.columns)
        return [name for name in names if name != _APART]

    def require(self, layout: Layout | None = None) -> list[str]:
        """Return the columns to read, once every file is known to have them."""
        names = self._names(layout)
        self.table.require(names)
        return names

    def batches(
        self, layout: Layout | None, position: Position = (0, 0, 0), rows: int = 65536
    ) -> Iterator[tuple[Batch, Position]]:
        """Yield each batch, with the position after it: the table's, and the number of rows done."""
        done = position[2]
        waiting = None
        apart = None if self._apart is None else (batch for batch, _ in self._apart.batches(self._apart.header.names))
        unwanted = done
        for batch, (file, within) in self.table.batches(self.require(layout), position[:2], rows):
            start = 0
            while start < batch.count:  # a batch is cut where the targets' file cuts its batches
                piece = batch.part(start, batch.count)
                if apart is not None:
                    while waiting is None or waiting.count <= unwanted:
                        unwanted -= waiting.count if waiting else 0
                        if (waiting := next(apart, None)) is None:
                            raise self._mismatch()
                    targets = waiting.part(unwanted, unwanted + piece.count)
                    piece = piece.part(0, targets.count)
                    unwanted += targets.count
                    piece = replace(piece, columns=piece.columns | {_APART: next(iter(targets.columns.values()))})
                start += piece.count
                done += piece.count
                yield piece, (file, within - batch.count + start, done)
        if apart is not None and (waiting.count if waiting else 0) + sum(rest.count for rest in apart) > unwanted:
            raise self._mismatch()

    def selected(self, batch: Batch) -> Batch:
        """Return the rows of a batch that are in the window. There may be none."""
        return self.table.window.selected(self.reader, batch)

    @cached_property
    def sample(self) -> TableSample:
        reader = replace(self.reader)  # whose warnings do not use up those of parsing
        for whole, _ in self.batches(None, rows=_FIRST_ROWS):
            batch = self.table.window.selected(reader, whole)
            if not reader.blank_rows(batch).all():
                return TableSample(self.table, batch, reader)
        if self.table.window:
            raise no_rows_in_window(self.table.location)
        raise InputError(f"{self.table.location} has a header but no rows.")

    @cached_property
    def expected_rows(self) -> int:
        """About how many rows are in the window."""
        return round(self.table.row_count() * share_in_window(self.table))

    def _column(self, batch: Batch, name: str, kind: str | None) -> Column | None:
        if kind is None:
            return None
        if name in self._categorical or kind == "text":  # a typed file marks its nulls itself
            return Column(name, "text", literal=name in self._categorical or batch.delimiter is None)
        return Column(name, kind, self.reader.numbers(batch, {name: kind})[0].shape[1] if kind == "vector" else 1)

    def _feature(self, name: str, kind: str | None, *batches: Batch) -> Column | None:
        words = kind == "number" and any(self.reader.has_words(batch, name) for batch in batches)
        return self._column(batches[0], name, "text" if words else kind)

    def misjudged(self, batch: Batch, layout: Layout) -> Column | None:
        """Return a column that this batch shows to have values after all, or words among its digits."""
        for name in layout.empty:
            if column := self._feature(name, self.reader.kind(batch, name), batch):
                return column
        for column in [] if self._is_test else layout.columns:
            if column.kind == "number" and self.reader.has_words(batch, column.name):
                return self._column(batch, column.name, "text")
        return None

    def _feature_columns(self, late: dict[str, Column]) -> tuple[list[Column], list[str], list[str]]:
        """Return the columns to use, the names of the empty ones, and what to tell the user."""
        sample = self.sample
        named = self._explicit | self._categorical
        columns = []
        empty = []
        notes = []
        for name in self.features:
            column = late.get(name) or self._feature(name, sample.kind(name), sample.first, sample.of(name))
            if column is None:
                empty.append(name)
                notes.append(f"Left out the column {name!r}, which is empty.")
                continue
            use, remark = diagnose_column(self.reader, sample, column, name in named, name in self.table.files[0].index)
            if use:
                columns.append(column)
            if remark:
                notes.append(remark)
        if not self.keys.features and any(map(is_unnamed, self.table.header.names)):
            notes.append("Left out the columns that have no name, such as a saved index.")
        if not columns:
            advice = " ".join(["Check data.features and data.exclude.", *notes])
            raise InputError(f"No feature is left in {self.table.location}. {advice}")
        return columns, empty, notes

    def _target_columns(self) -> list[Column]:
        """Return the targets with their kinds, and refuse those that do not suit the task."""
        sample = self.sample
        targets = [
            self._column(sample.first, name, sample.kind(name)) or Column(name, "number") for name in self.targets
        ]
        if self._classifies:
            if len(targets) > 1 or targets[0].width > 1:
                raise InputError("Classification takes one target column of labels.")
            return [replace(targets[0], kind="text")]
        if text := [target.name.strip() for target in targets if target.kind == "text"]:
            raise InputError(
                f"The target {text[0]!r} holds text. To predict classes, set model.task to classification."
            )
        return targets

    def _require_measurable_blocks(self) -> None:
        for name in self.block_sides:
            if self.sample.kind(name) not in ("number", "date"):
                raise InputError(
                    f"Blocks need dates or numbers, but the column {name!r} holds neither. Split by group."
                )

    def _time_kind(self) -> str | None:
        if self.keys.split_by[0] != "time":
            return None
        kind = self.sample.kind(self.key[0])
        if kind not in ("number", "date"):
            raise InputError(f"A time split needs dates or numbers, but the column {self.key[0]!r} holds neither.")
        return kind

    def _row_bytes(self, columns: list[Column], targets: list[Column]) -> float:
        batch = self.sample.first
        widths = []
        for column in columns:
            values = batch.columns[column.name]
            widths.append(1.5 * values.nnz / batch.count if sparse.issparse(values) else column.width)
        return 8 * (sum(widths) + sum(target.width for target in targets) + 2)

    def layout(self, late: list[Column]) -> Layout:
        """Return the columns to use and their kinds.

        ``late`` are columns whose kind is known from rows beyond the sample.
        """
        return self._layout(late) if late else replace(self._first_layout, notes=list(self._first_layout.notes))

    @cached_property
    def _first_layout(self) -> Layout:
        return self._layout([])

    def _layout(self, late: list[Column]) -> Layout:
        columns, empty, notes = self._feature_columns({column.name: column for column in late})
        targets = self._target_columns()
        self._require_measurable_blocks()
        return Layout(columns, targets, empty, self._time_kind(), notes, self._row_bytes(columns, targets))

"""A job's input: which column plays which role, and what kind each is."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from scipy import sparse

from krr_dask._data.location import Location
from krr_dask._jobs.remarks import remarks
from krr_dask._jobs.schema import DataKeys
from krr_dask._tables.binary import MATRIX, ZarrFile
from krr_dask._tables.cells import CellReader
from krr_dask._tables.coding import Column
from krr_dask._tables.file import Batch
from krr_dask._tables.names import is_unnamed
from krr_dask._tables.table import Table
from krr_dask.errors import InputError

#: The key of targets that come from a file of their own; no real column can have it.
_APART = " target"
_FIRST_ROWS = 16384
Position = tuple[int, int, int]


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


class Source:
    def __init__(
        self, keys: DataKeys, table: Location, targets: Location | None, classifies: bool, like: "Source | None" = None
    ) -> None:
        """``like`` is the training source, whose columns a test file must have."""
        self.keys, self._classifies = keys, classifies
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

        self.targets = resolved(named, "target column") or [_APART]
        self.ids, self.weight = resolved(list(keys.id), "id column"), resolved([keys.weight], "weight column")
        self.key = [] if like else resolved([keys.split_by[1]], "column to split by")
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
        keys, header = self.keys, self.table.header
        roles = {*self.targets, *self.ids, *self.weight, *(self.key if keys.split_by[0] == "group" else [])}
        if leaked := self._explicit.intersection(self.targets):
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
            for name in dict.fromkeys(features + self.targets + self.ids + self.weight + self.key)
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

    def column(self, batch: Batch, name: str) -> Column | None:
        if (kind := self.reader.kind(batch, name)) is None:
            return None
        if name in self._categorical or kind == "text":  # a typed file has nulls of its own
            return Column(name, "text", literal=name in self._categorical or batch.delimiter is None)
        return Column(name, kind, self.reader.numbers(batch, {name: kind})[0].shape[1] if kind == "vector" else 1)

    def layout(self, late: list[Column]) -> Layout:
        """``late`` are columns that are known to have values, though not in the first rows."""
        batch, columns, empty, notes = self.first_batch(), [], [], []
        for name in self.features:
            column = self.column(batch, name) or next((column for column in late if column.name == name), None)
            if column is None:
                empty.append(name)
                notes.append(f"Left out the column {name!r}, which is empty.")
                continue
            named = name in self._explicit | self._categorical
            use, remark = remarks(self.reader, batch, column, named, name in self.table.files[0].index)
            columns += [column] * use
            notes += [remark] if remark else []
        if not self.keys.features and any(map(is_unnamed, self.table.header.names)):
            notes.append("Left out the columns that have no name, such as a saved index.")
        if not columns:
            raise InputError(
                (
                    f"No feature is left in {self.table.location}. Check data.features and data.exclude. "
                    f"{' '.join(notes)}"
                ).strip()
            )
        targets = [self.column(batch, name) or Column(name, "number") for name in self.targets]
        if self._classifies:
            if len(targets) > 1 or targets[0].width > 1:
                raise InputError("Classification takes one target column of labels.")
            targets = [replace(targets[0], kind="text")]
        elif text := [target.name.strip() for target in targets if target.kind == "text"]:
            raise InputError(
                f"The target {text[0]!r} holds text. To predict classes, set model.task to classification."
            )
        key_kind = None
        if self.keys.split_by[0] == "time" and (key_kind := self.reader.kind(batch, self.key[0])) not in (
            "number",
            "date",
        ):
            raise InputError(f"A time split needs dates or numbers, but the column {self.key[0]!r} holds neither.")
        stored = [batch.columns[column.name] for column in columns]
        widths = [
            1.5 * own.nnz / batch.count if sparse.issparse(own) else c.width
            for c, own in zip(columns, stored, strict=True)
        ]
        return Layout(
            columns, targets, empty, key_kind, notes, 8 * (sum(widths) + sum(target.width for target in targets) + 2)
        )

"""What every kind of input file offers."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from krr_dask._data.location import Location
from krr_dask._tables.names import Header
from krr_dask._types import Array
from krr_dask.errors import DataWarning, InputError


def note(message: str) -> None:
    """Give the user a ``DataWarning``."""
    warnings.warn(message, DataWarning, stacklevel=2)


@dataclass(frozen=True)
class Batch:
    """Rows of one file, in their order. A column is an Arrow array, or a NumPy or SciPy matrix."""

    columns: dict[str, Any]
    count: int
    #: The number that an error gives the first row, after ``place``.
    first: int
    place: str
    #: The separator, if every cell arrived as text; and whether the file has just one column.
    delimiter: str | None = None
    single: bool = False
    #: What is wrong with the lines that could not be split, by their number. Their cells are empty.
    faults: dict[int, str] = field(default_factory=dict)
    #: The warning for each line that was emptied because it is a total, by its number.
    totals: dict[int, str] = field(default_factory=dict)
    #: The numbers of the lines that are empty in these columns but not in the others.
    filled_elsewhere: Sequence[int] = ()
    #: Text columns that stand for folder names, and so have no type of their own.
    untyped: Sequence[str] = ()
    #: Each row's number, if the rows are not consecutive.
    kept_numbers: Array | None = None

    @property
    def numbers(self) -> Array:
        """The number that an error gives each row."""
        return np.arange(self.first, self.first + self.count) if self.kept_numbers is None else self.kept_numbers

    def rows_among(self, numbers: Iterable[int]) -> Array:
        """Mark the rows that have one of these line or row numbers."""
        return np.isin(self.numbers, list(numbers))

    @property
    def damaged(self) -> Array:
        return self.rows_among(self.faults)

    def is_typed(self, name: str) -> bool:
        """Return whether the file itself says what a column holds."""
        return self.delimiter is None and name not in self.untyped

    def where(self, row: int) -> str:
        """Return a row's place as messages give it, such as ``houses.csv, line 12``."""
        return f"{self.place} {self.first + row if self.kept_numbers is None else self.kept_numbers[row]:,}"

    def part(self, start: int, stop: int) -> "Batch":
        columns = {name: values[start:stop] for name, values in self.columns.items()}
        kept = None if self.kept_numbers is None else self.kept_numbers[start:stop]
        count = min(stop, self.count) - start
        return replace(self, columns=columns, count=count, first=self.first + start, kept_numbers=kept)

    def taken(self, is_kept: Array) -> "Batch":
        """Return the marked rows. They keep their numbers in messages."""
        if is_kept.all():
            return self
        rows = np.flatnonzero(is_kept)
        columns = {
            name: values.take(rows) if isinstance(values, pa.Array) else values[rows]
            for name, values in self.columns.items()
        }
        return replace(self, columns=columns, count=len(rows), kept_numbers=self.numbers[rows])


@dataclass(frozen=True)
class Extent:
    """Rows ``start`` to ``stop`` of a file, counted from 0. In text, they lie in these bytes."""

    start: int
    stop: int
    text_bytes: tuple[int, int] | None = None


class TableFile(ABC):
    """One input file, read as batches of named columns."""

    header: Header
    #: Whether every cell arrives as text, and the separator if so.
    delimiter: str | None = None
    #: Columns that pandas saved from a data frame's index.
    index: Sequence[str] = ()
    #: The number of columns, if the file has no names for them.
    unnamed: int | None = None
    #: Whether reading is parsing, and so too slow to repeat on each pass; and whether that is of compressed text.
    parsed = compressed = False

    def __init__(self, location: Location) -> None:
        self.location = location

    @abstractmethod
    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        """Yield the named columns from row ``skip`` on, in batches of at most ``rows`` and of a bounded size."""

    @abstractmethod
    def row_count(self) -> int:
        """Return the number of rows, which for a text file is an estimate."""

    def contents(self) -> list[Location]:
        """Return the files whose bytes decide what is read."""
        return [self.location]

    def byte_ranges(self) -> list[tuple[int, int]] | None:
        """Return the only bytes that are read, if those are not all."""
        return None

    def extremes(self, names: Sequence[str]) -> list[dict[str, Batch]]:
        """Return for each group of rows that can be read alone the least and the greatest value of each column.

        Columns of which the file does not state them are left out. Most files are one group, and state none.
        """
        return [{}]

    def only(self, groups: Sequence[int]) -> "TableFile":
        """Return some of those groups as a file."""
        return self

    def require(self, names: Sequence[str]) -> None:
        """Raise unless these columns can be read together."""
        for name in names:
            self.header.position(name)

    def require_width(self, unnamed: int | None, other: Location) -> None:
        """Raise if this file and another have no column names and differ in their number of columns."""
        if unnamed and self.unnamed not in (None, unnamed):
            raise InputError(
                f"{self.location} has {self.unnamed:,} columns, but {other} has {unnamed:,}. Without a header, files "
                "must have the same columns in the same order."
            )

    def decodes(self, names: Sequence[str]) -> bool:
        """Return whether any of these columns means something other than its stored values."""
        return False

    @property
    def stored(self) -> "TableFile":
        """The file without what its path adds."""
        return self

    def entry_rows(self, names: Sequence[str]) -> Sequence[int]:
        """Return the rows at which reading can start without decoding earlier ones.

        Empty if only the first is known.
        """
        return ()

    def held_bytes(self, names: Sequence[str]) -> float:
        """Return the most memory that a reader of these columns keeps beside its batch."""
        return 0

    def witness(self) -> Location:
        """Return one plain file, by whose version another machine can tell that it sees the same input."""
        return self.location

    def cut(self, extent: Extent) -> "TableFile":
        """Return some of the rows as a file. They keep their numbers in messages."""
        return _RowRange(self, extent)


class _RowRange(TableFile):
    """Some consecutive rows of a typed file, as a file."""

    def __init__(self, file: TableFile, extent: Extent) -> None:
        super().__init__(file.witness())
        self._file = file
        self._extent = extent
        self.header = file.header

    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        left = self.row_count() - skip
        if not left:
            return
        for batch in self._file.batches(names, self._extent.start + skip, rows):
            yield batch.part(0, left)
            left -= batch.count
            if left <= 0:
                return

    def row_count(self) -> int:
        return self._extent.stop - self._extent.start


def folder_values(folders: Sequence[str]) -> dict[str, str]:
    """Return the values that ``name=value`` folders give to columns. A missing one is empty."""
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders)
    return {name: value.replace("__HIVE_DEFAULT_PARTITION__", "") for name, value in pairs}


class PartitionedFile(TableFile):
    """A file below ``name=value`` folders, which stand for columns."""

    def __init__(self, file: TableFile, folders: list[str]) -> None:
        super().__init__(file.location)
        self._values = {name: value for name, value in folder_values(folders).items() if not file.header.has(name)}
        self._file = file
        self.delimiter = file.delimiter
        self.index = file.index
        self.unnamed = file.unnamed
        self.parsed = file.parsed
        self.compressed = file.compressed
        self.header = Header([*file.header.names, *self._values], file.location)

    def _value(self, name: str) -> str | None:
        return self._values.get(self.header.names[self.header.position(name)])

    def _stored(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self._value(name) is None]

    def require(self, names: Sequence[str]) -> None:
        self._file.require(self._stored(names))

    def decodes(self, names: Sequence[str]) -> bool:
        return self._file.decodes(self._stored(names))

    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        values = {name: self._value(name) for name in names}
        for batch in self._file.batches(self._stored(names), skip, rows):
            added = {name: pa.repeat(value, batch.count) for name, value in values.items() if value is not None}
            yield replace(batch, columns=batch.columns | added, untyped=list(added))

    def row_count(self) -> int:
        return self._file.row_count()

    def contents(self) -> list[Location]:
        return self._file.contents()

    def byte_ranges(self) -> list[tuple[int, int]] | None:
        return self._file.byte_ranges()

    def extremes(self, names: Sequence[str]) -> list[dict[str, Batch]]:
        return self._file.extremes(self._stored(names))

    def only(self, groups: Sequence[int]) -> TableFile:
        part = copy.copy(self)
        part._file = self._file.only(groups)
        return part

    @property
    def stored(self) -> TableFile:
        return self._file

    def entry_rows(self, names: Sequence[str]) -> Sequence[int]:
        return self._file.entry_rows(self._stored(names))

    def held_bytes(self, names: Sequence[str]) -> float:
        return self._file.held_bytes(self._stored(names))

    def witness(self) -> Location:
        return self._file.witness()

    def cut(self, extent: Extent) -> TableFile:
        part = copy.copy(self)
        part._file = self._file.cut(extent)
        part.location = self.witness()
        return part

"""What every kind of input file offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from krr_dask._data.location import Location
from krr_dask._tables.names import Header
from krr_dask._types import Array


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of one file. A column is an Arrow array, or a NumPy or SciPy matrix."""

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

    @property
    def damaged(self) -> Array:
        return np.isin(np.arange(self.first, self.first + self.count), list(self.faults))

    def where(self, row: int) -> str:
        return f"{self.place} {self.first + row:,}"

    def part(self, start: int, stop: int) -> "Batch":
        columns = {name: values[start:stop] for name, values in self.columns.items()}
        return replace(self, columns=columns, count=min(stop, self.count) - start, first=self.first + start)


class TableFile(ABC):
    header: Header
    #: Whether every cell arrives as text, and the separator if so.
    delimiter: str | None = None
    #: Columns that pandas saved from a data frame's index.
    index: Sequence[str] = ()

    def __init__(self, location: Location) -> None:
        self.location = location

    @abstractmethod
    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        """The named columns from row ``skip`` on, in batches of at most ``rows`` and of a bounded size."""

    @abstractmethod
    def row_count(self) -> int:
        """Exact, except for text files, where it is an estimate."""

    def contents(self) -> list[Location]:
        """The files whose bytes decide what is read."""
        return [self.location]


class PartitionedFile(TableFile):
    """A file below ``name=value`` folders, which stand for columns."""

    def __init__(self, file: TableFile, folders: list[str]) -> None:
        super().__init__(file.location)
        pairs = (map(unquote, folder.split("=", 1)) for folder in folders)
        self._values = {name: value for name, value in pairs if not file.header.has(name)}
        self._file, self.delimiter, self.index = file, file.delimiter, file.index
        self.header = Header([*file.header.names, *self._values], file.location)

    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        values = {name: self._values.get(self.header.names[self.header.position(name)]) for name in names}
        for batch in self._file.batches([name for name in names if values[name] is None], skip, rows):
            added = {
                name: pa.repeat(value.replace("__HIVE_DEFAULT_PARTITION__", ""), batch.count)
                for name, value in values.items()
                if value is not None
            }
            yield replace(batch, columns=batch.columns | added)

    def row_count(self) -> int:
        return self._file.row_count()

    def contents(self) -> list[Location]:
        return self._file.contents()

"""What every kind of input file offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from krr_dask._data.location import Location
from krr_dask._tables.names import Header


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of one file. A column is an Arrow array, or a NumPy or SciPy matrix."""

    columns: dict[str, Any]
    count: int
    #: The number that an error gives the first row, after ``place``.
    first: int
    place: str

    def where(self, row: int) -> str:
        return f"{self.place} {self.first + row:,}"

    def part(self, start: int, stop: int) -> "Batch":
        columns = {name: values[start:stop] for name, values in self.columns.items()}
        return Batch(columns, min(stop, self.count) - start, self.first + start, self.place)


class TableFile(ABC):
    header: Header
    #: Whether every cell arrives as text, and the separator if so.
    delimiter: str | None = None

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

"""Files of named arrays, each of which is a column or a matrix with a row for each of the table's."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from krr_dask._data.arrays import BLOCK_BYTES
from krr_dask._data.cf_encoding import Encoding, decoded
from krr_dask._data.location import Location
from krr_dask._data.sizes import size_text
from krr_dask._tables.binary import MATRIX, TypedFile, as_column
from krr_dask._tables.file import Batch, note
from krr_dask._tables.names import Header
from krr_dask._types import Array
from krr_dask.errors import BudgetError, InputError

#: A function that returns an array's rows from ``start`` up to ``stop``.
Read = Callable[[int, int], Array]
#: An array is searched for its fill value in at most this many blocks.
_SEARCHED_BLOCKS = 8


@dataclass(frozen=True)
class Member:
    """One array, without its values."""

    shape: tuple[int, ...]
    dtype: np.dtype
    #: The shape of the pieces that are decoded whole.
    chunks: tuple[int, ...]
    encoding: Encoding = Encoding()

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def decoding_bytes(self) -> int:
        """The memory that decoding takes: one chunk, beside its stored bytes."""
        return 2 * math.prod(self.chunks) * self.dtype.itemsize


def as_array_column(values: Array, place: str) -> Any:
    """Return an array's values as a column.

    Times and durations are converted to one of the few units that Arrow has.
    """
    if values.dtype.kind not in "mM" or values.ndim != 1:
        return as_column(values, place)
    unit, multiple = np.datetime_data(values.dtype)
    if values.dtype.kind == "m" and unit in ("Y", "M", "generic"):
        raise InputError(f"{place} holds durations of no fixed length ({values.dtype}). Save them as days or numbers.")
    if values.dtype.kind == "M" and unit == "D" and multiple == 1:
        return as_column(values, place)
    if unit not in ("s", "ms", "us", "ns"):
        unit = "ns" if unit in ("ps", "fs", "as") else "s"
    return pa.array(values.astype(f"{values.dtype.kind}8[{unit}]"))


def _pieces(member: Member, read: Read, skip: int, step: int, most_rows: int) -> Iterator[Array]:
    """Yield pieces of ``step`` rows. A chunk of more than ``most_rows`` is decoded again for each such stretch."""
    count = member.shape[0]
    if skip >= count:
        return
    chunk_rows = member.chunks[0]
    span = min(chunk_rows * -(-step // chunk_rows), most_rows)
    waiting: list[Array] = []
    for start in range(skip - skip % span, count, span):
        rows = read(max(start, skip), min(start + span, count))
        wanted = step - sum(map(len, waiting))
        while len(rows) >= wanted:
            yield np.concatenate([*waiting, rows[:wanted]])
            waiting = []
            rows = rows[wanted:]
            wanted = step
        waiting.append(rows.copy())
        del rows
    if any(map(len, waiting)):
        yield np.concatenate(waiting)


class ArrayGroup(TypedFile):
    """A file whose named arrays are the columns. Each field of an array of records is a column too."""

    def __init__(self, location: Location, spare: float) -> None:
        super().__init__(location, spare)
        with self._reading():
            self._members = {key: member for key, member in self._listed().items() if member.shape}
        if not self._members:
            raise InputError(f"{location} holds no arrays.")
        self._columns: list[tuple[str, Any]] = [
            (key, field) for key, member in self._members.items() for field in member.dtype.names or [None]
        ]
        alone = len(self._members) == 1
        names = []
        for key, field in self._columns:
            if field is None:
                names.append(key)
            else:
                names.append(field if alone else f"{key}/{field}")
        self.header = Header(names, location)
        self._checked: set[str] = set()
        self._count = self._members.get(MATRIX, next(iter(self._members.values()))).shape[0]

    @abstractmethod
    def _listed(self) -> Mapping[str, Member]: ...

    @abstractmethod
    def _opened(self, keys: Sequence[str]) -> AbstractContextManager[list[Read]]: ...

    def _named(self, names: Sequence[str]) -> dict[str, Member]:
        """Return the arrays that hold these columns."""
        keys = (self._columns[self.header.position(name)][0] for name in names)
        return {key: self._members[key] for key in keys}

    def has_matrix(self) -> bool:
        """Return whether one array is meant to be all the features. A plain x is a coordinate like any other."""
        if not self.header.has(MATRIX):
            return False
        return any(key == MATRIX or len(member.shape) > 1 for key, member in self._named([MATRIX]).items())

    def entry_rows(self, names: Sequence[str]) -> Sequence[int]:
        return range(0, self._count, max((member.chunks[0] for member in self._named(names).values()), default=1))

    def held_bytes(self, names: Sequence[str]) -> float:
        """Return the memory for a row of chunks of each array, both while it is decoded and while it waits."""
        members = self._named(names).values()
        return sum(2 * member.chunks[0] * member.row_bytes + member.decoding_bytes for member in members)

    def decodes(self, names: Sequence[str]) -> bool:
        return any(member.encoding.attributes for member in self._named(names).values())

    def require(self, names: Sequence[str]) -> None:
        members = self._named(names)
        if len({member.shape[0] for member in members.values()}) > 1:
            lengths = ", ".join(f"{key} has {member.shape[0]:,}" for key, member in members.items())
            raise InputError(
                f"The arrays in {self.location} must have the same number of rows, but {lengths}. Leave out those "
                "that are not columns with data.exclude, and save a matrix with a row for each case."
            )
        for member in members.values():
            self._count = member.shape[0]
        unchecked = [key for key in members if key not in self._checked]
        if unchecked:
            with self._reading():
                self._check_all(unchecked)
            self._checked.update(unchecked)

    def _check_all(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._check(key, f"{key} in {self.location}")

    def _check(self, key: str, place: str) -> None:
        """Raise if an array cannot be read, and warn if it may not be what was saved."""
        needed = self._members[key].decoding_bytes
        if needed > self._spare:
            raise BudgetError(
                f"Decoding one chunk of {place}, of shape {self._members[key].chunks}, takes {size_text(needed)}, but "
                f"the memory limit leaves {size_text(self._spare)}. Raise the limit, or save it in chunks of "
                "fewer rows."
            )

    def _warn_of_fill_values(self, key: str, read: Read, fill_value: Any) -> None:
        """Warn of cells that hold the fill value, which may be the only sign that they were never written.

        A large array is searched in blocks that are spread evenly from its first row to its last.
        """
        member = self._members[key]
        if member.dtype.kind not in "iuf" or np.isnan(fill_value):
            return
        if member.encoding.missing(np.array([fill_value], member.dtype)).all():
            return
        count = member.shape[0]
        step = max(1, BLOCK_BYTES // max(member.row_bytes, 1))
        starts = list(range(0, count, step))
        if len(starts) > _SEARCHED_BLOCKS:
            starts = np.linspace(0, count - step, _SEARCHED_BLOCKS).astype(int).tolist()
        filled = sum(np.count_nonzero(read(start, min(start + step, count)) == fill_value) for start in starts)
        if filled:
            note(
                f"At least {filled:,} cells of {key} in {self.location} hold its fill value {fill_value}, as cells "
                "that were never written do. Unless that is their value, write them, or list it under data.na_values."
            )

    def _column(self, name: str, pieces: dict[str, Array]) -> Any:
        (key, field) = self._columns[self.header.position(name)]
        place = f"{name} in {self.location}"
        values = decoded(pieces[key], self._members[key].encoding, place) if field is None else pieces[key][field]
        if values.dtype.kind in "SO" and values.ndim == 1 and isinstance(values[0], bytes):
            values = np.char.decode(values.astype(bytes), "utf-8")
        return as_array_column(values, place)

    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        self.require(names)
        members = self._named(names)
        width = sum(math.prod(member.shape[1:]) * len(member.dtype.names or [None]) for member in members.values())
        step = int(np.clip(BLOCK_BYTES // max(8 * width, 1), 16, rows))
        most_rows = max(step, int(self._room // max(sum(member.row_bytes for member in members.values()), 1)))
        with self._reading(), self._opened(list(members)) as reads:
            streams = [_pieces(*pair, skip, step, most_rows) for pair in zip(members.values(), reads, strict=True)]
            for number, pieces in enumerate(zip(*streams, strict=True)):
                by_key = dict(zip(members, pieces, strict=True))
                yield self._batch(
                    {name: self._column(name, by_key) for name in names}, skip + number * step, len(pieces[0])
                )

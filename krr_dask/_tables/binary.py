"""Typed files: Parquet, .npy and sparse .npz, each read a batch at a time."""

import copy
import itertools
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from krr_dask._data.arrays import BLOCK_BYTES
from krr_dask._data.location import Location
from krr_dask._tables.arrow_values import legible
from krr_dask._tables.file import Batch, TableFile
from krr_dask._tables.listing import files_below
from krr_dask._tables.names import Header
from krr_dask._types import Array
from krr_dask.errors import InputError

#: The name of the one column of a file that is a bare matrix.
MATRIX = "X"
#: Arrow's reader of one Parquet column holds a page and a dictionary, each both packed and unpacked, and buffers.
_PAGE_BYTES, _READER_BYTES = 2 << 20, 16 << 10
#: What follows the footer of a Parquet file: its length, and a mark.
_TRAILER_BYTES = 8


def as_column(values: Array, source: object) -> Any:
    """Return a vector as an Arrow array, and a matrix of numbers as it is. Refuse anything else."""
    if values.ndim > 2 or values.dtype.kind not in "biufMUT" or (values.ndim == 2 and values.dtype.kind not in "biuf"):
        raise InputError(f"{source} holds {values.ndim}-dimensional {values.dtype} values. Save rows of real numbers.")
    if values.ndim == 2:
        return values
    return pa.array(values.tolist() if values.dtype.kind == "T" else values.astype(values.dtype.newbyteorder("=")))


def saved_index(schema: Any, header: Header) -> list[str]:
    """Return the columns that pandas saved from a data frame's index."""
    index = (schema.pandas_metadata or {}).get("index_columns", [])
    return [name for name, stored_name in zip(header.names, schema.names, strict=True) if stored_name in index]


def _reader_bytes(sizes: Iterable[int]) -> int:
    """Return the memory that Arrow's readers hold for Parquet column chunks of these sizes."""
    return sum(2 * min(size, _PAGE_BYTES) + _READER_BYTES for size in sizes)


def _has_plain_statistics(kind: Any) -> bool:
    """Tell whether Parquet's least and greatest values of this Arrow type are values of the column as it is read."""
    types = pa.types
    kind = kind.value_type if types.is_dictionary(kind) else kind
    is_number = types.is_signed_integer(kind) or types.is_float32(kind) or types.is_float64(kind)
    is_moment = types.is_timestamp(kind) or types.is_date(kind)
    return is_number or is_moment or types.is_boolean(kind) or types.is_string(kind) or types.is_large_string(kind)


class TypedFile(TableFile):
    """A file that states the types of its values and the number of its rows."""

    kind: str
    _count: int
    #: The file that marks a store of many files.
    _marker: Location | None = None

    def __init__(self, location: Location, spare: float) -> None:
        """Set aside ``spare`` bytes for reading, of which rows that wait their turn may take a quarter."""
        super().__init__(location)
        self._spare = spare
        self._room = spare / 4

    @contextmanager
    def _reading(self) -> Iterator[None]:
        """Turn a library's complaint about the file's content into an ``InputError``. System errors pass through."""
        try:
            yield
        except InputError:
            raise
        except (ValueError, KeyError, EOFError, RuntimeError, OSError, zipfile.BadZipFile, zlib.error) as error:
            if getattr(error, "errno", None):
                raise
            raise InputError(f"Cannot read {self.location} as {self.kind} ({error}). Save or copy it again.") from error

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with self._reading(), self.location.fs.open(self.location.url, "rb") as file:
            yield file

    def row_count(self) -> int:
        return self._count

    def contents(self) -> list[Location]:
        if self._marker is None:
            return [self.location]
        return [self.location / name for name in sorted(files_below(self.location))]

    def witness(self) -> Location:
        return self._marker or self.location

    def _batch(self, columns: dict[str, Any], start: int, count: int) -> Batch:
        return Batch(columns, count, start + 1, f"{self.location}, row")


class ParquetFile(TypedFile):
    """A Parquet file, read in batches within each row group."""

    kind = "Parquet"

    def __init__(self, location: Location, spare: float) -> None:
        super().__init__(location, spare)
        with self._open() as file:
            parquet = pq.ParquetFile(file)
            schema = parquet.schema_arrow
            self._count = parquet.metadata.num_rows
            self._group_rows = [parquet.metadata.row_group(at).num_rows for at in range(parquet.num_row_groups)]
        #: The row groups that are read, and the first row of each among all of the file's.
        self._groups = list(range(len(self._group_rows)))
        self._firsts = list(itertools.accumulate(self._group_rows, initial=0))
        self._names = schema.names
        self.header = Header(schema.names, location)
        self.index = saved_index(schema, self.header)

    def entry_rows(self, names: Sequence[str]) -> Sequence[int]:
        return np.cumsum([0, *(self._group_rows[number] for number in self._groups)])[:-1].tolist()

    def extremes(self, names: Sequence[str]) -> list[dict[str, Batch]]:
        with self._open() as file:
            metadata = pq.read_metadata(file)
        paths = [metadata.schema.column(at).path for at in range(metadata.num_columns)]
        stored = {name: self._names[self.header.position(name)] for name in names}
        chunks = {name: paths.index(path) for name, path in stored.items() if paths.count(path) == 1}
        # Where Arrow gives the stored values another meaning, as it does a duration's, the statistics lack it.
        schema = metadata.schema.to_arrow_schema()
        chunks = {name: at for name, at in chunks.items() if _has_plain_statistics(schema.field(stored[name]).type)}
        narrow = {name: pa.float32() for name in chunks if schema.field(stored[name]).type == pa.float32()}
        found = []
        for number in self._groups:
            statistics = {name: metadata.row_group(number).column(at).statistics for name, at in chunks.items()}
            found.append(
                {
                    name: self._batch(
                        {name: pa.array([known.min, known.max], narrow.get(name))}, self._firsts[number], 2
                    )
                    for name, known in statistics.items()
                    if known is not None and known.has_min_max
                }
            )
        return found

    def only(self, groups: Sequence[int]) -> TableFile:
        part = copy.copy(self)
        part._groups = [self._groups[position] for position in groups]
        part._count = sum(self._group_rows[number] for number in part._groups)
        return part

    def byte_ranges(self) -> list[tuple[int, int]] | None:
        if len(self._groups) == len(self._group_rows):
            return None
        with self._open() as file:
            metadata = pq.read_metadata(file)
            size = file.seek(0, 2)
        ranges = []
        for group in map(metadata.row_group, self._groups):
            for chunk in map(group.column, range(group.num_columns)):
                start = chunk.dictionary_page_offset or chunk.data_page_offset
                ranges.append((start, start + chunk.total_compressed_size))
        return [*ranges, (size - metadata.serialized_size - _TRAILER_BYTES, size)]

    def held_bytes(self, names: Sequence[str]) -> float:
        if not self._group_rows:
            return 0
        wanted = {self._names[self.header.position(name)] for name in names}
        with self._open() as file:
            group = pq.read_metadata(file).row_group(int(np.argmax(self._group_rows)))
        chunks = (group.column(at) for at in range(group.num_columns))
        wanted_chunks = (
            chunk for chunk in chunks if wanted & {chunk.path_in_schema, chunk.path_in_schema.partition(".")[0]}
        )
        return _reader_bytes(chunk.total_uncompressed_size for chunk in wanted_chunks)

    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        stored = {name: self._names[self.header.position(name)] for name in names}
        with self._open() as file:
            # Without the first two options Arrow holds a whole row group, or the whole file. In nanoseconds, which
            # is the default, INT96 dates past 2262 wrap around.
            parquet = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 16, coerce_int96_timestamp_unit="us")
            start = 0
            for number in self._groups:
                group_rows = self._group_rows[number]
                skipped = self._firsts[number] - start
                if start + group_rows <= skip:
                    start += group_rows
                    continue
                for count, table in self._row_group(parquet, number, list(dict.fromkeys(stored.values())), rows):
                    if start + count > skip:
                        columns = {name: legible(table[stored_name]) for name, stored_name in stored.items()}
                        yield self._batch(columns, skipped + start, count).part(max(skip - start, 0), count)
                    start += count

    def _row_group(self, parquet: Any, number: int, names: list[str], rows: int) -> Iterator[tuple[int, dict]]:
        """Yield each batch's length and columns.

        If their readers do not fit in memory together, the columns take turns.
        """
        group = parquet.metadata.row_group(number)
        wanted = set(names)
        chunks = [group.column(i) for i in range(group.num_columns)]
        values = sum(chunk.num_values for chunk in chunks)
        step = int(np.clip(BLOCK_BYTES * group.num_rows // max(8 * values, 1), 16, rows))
        sizes = [chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in wanted]
        turns = math.ceil(_reader_bytes(sizes) / self._room)

        def read(names: list[str]) -> Iterator[tuple[int, dict]]:
            for table in parquet.iter_batches(step, [number], names, use_threads=False):
                yield len(table), {name: table.column(name) for name in names}

        if turns <= 2:
            yield from read(names)
            return
        batch_bytes = step * (8 * len(names) + sum(sizes) / group.num_rows) / 2 + 1000 * len(names)
        held = max(1, int(self._room // batch_bytes))
        for first in range(0, -(-group.num_rows // step), held):
            batches: dict[int, tuple[int, dict]] = {}
            for turn in range(min(turns, len(names))):
                for at, (count, columns) in enumerate(itertools.islice(read(names[turn::turns]), first, first + held)):
                    batches.setdefault(at, (count, {}))[1].update(columns)
            yield from (batches.pop(at) for at in list(batches))


def _npy_header(file: Any) -> tuple[tuple[int, ...], bool, Any]:
    version = np.lib.format.read_magic(file)
    if version == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _take(file: Any, count: int, dtype: Any) -> Array:
    return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)


@dataclass(frozen=True)
class NpyArray:
    """The layout of a ``.npy`` array. It is read and not mapped, since mapped pages count against the memory limit."""

    shape: tuple[int, ...]
    by_column: bool
    dtype: Any
    #: Where the values begin in the file.
    start: int

    @classmethod
    def at(cls, file: Any) -> "NpyArray":
        """Read the header that starts at the file's current position."""
        return cls(*_npy_header(file), file.tell())

    def rows(self, file: Any, start: int, stop: int) -> Array:
        width = math.prod(self.shape[1:])
        count = stop - start

        def read(first: int, count: int) -> Array:
            file.seek(self.start + first * self.dtype.itemsize)
            return _take(file, count, self.dtype)

        if not self.by_column:
            return read(start * width, count * width).reshape(count, *self.shape[1:])
        values = np.empty((count, width), self.dtype)
        for column in range(width):
            values[:, column] = read(column * self.shape[0] + start, count)
        return values.reshape(count, *self.shape[1:])


class NpyFile(TypedFile):
    """A ``.npy`` file: one matrix, or an array of records whose fields are the columns."""

    kind = "a .npy array"

    def __init__(self, location: Location, spare: float) -> None:
        super().__init__(location, spare)
        with self._open() as file:
            self._array = array = NpyArray.at(file)
        if array.dtype.hasobject or not array.shape:
            raise InputError(f"{location} holds Python objects or a single value. Save an array of numbers.")
        self._count = array.shape[0]
        self.header = Header(array.dtype.names or [MATRIX], location)

    def entry_rows(self, names: Sequence[str]) -> Sequence[int]:
        return range(self._count)

    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        fields = self._array.dtype.names
        step = int(np.clip(BLOCK_BYTES // max(8 * math.prod(self._array.shape[1:]), 1), 16, rows))
        with self._open() as file:
            for start in range(skip, self._count, step):
                values = self._array.rows(file, start, min(start + step, self._count))
                arrays = {name: values[fields[self.header.position(name)]] if fields else values for name in names}
                columns = {name: as_column(arrays[name], self.location) for name in names}
                yield self._batch(columns, start, len(values))


class SparseFile(TypedFile):
    """A matrix from ``scipy.sparse.save_npz``. CSR is streamed, and other layouts are loaded whole."""

    kind = "a sparse matrix from scipy.sparse.save_npz"

    def __init__(self, location: Location, spare: float) -> None:
        super().__init__(location, spare)
        with self._open() as file, np.load(file, allow_pickle=False) as archive:
            self._count, self._width = archive["shape"].tolist()
            self._by_row = archive["format"].item() in (b"csr", "csr")
            self._bytes = sum(member.file_size for member in archive.zip.infolist())
        self.header = Header([MATRIX], location)

    def held_bytes(self, names: Sequence[str]) -> float:
        return 0 if self._by_row else 3 * self._bytes

    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        with self._open() as file:
            pieces = self._streamed(file, rows) if self._by_row else [sparse.csr_matrix(sparse.load_npz(file))]
            start = 0
            for piece in pieces:
                batch = self._batch(dict.fromkeys(names, piece), start, piece.shape[0])
                yield from (batch.part(at, at + rows) for at in range(max(skip - start, 0), batch.count, rows))
                start += batch.count

    def _streamed(self, file: Any, rows: int) -> Iterator[Any]:
        """Yield a CSR matrix in pieces of at most ``rows`` rows, reading its three arrays side by side."""
        archive = zipfile.ZipFile(file)
        members = {name: archive.open(f"{name}.npy") for name in ("data", "indices", "indptr")}
        headers = {name: _npy_header(member) for name, member in members.items()}

        def take(name: str, count: int) -> Array:
            return _take(members[name], count, headers[name][2])

        step = int(np.clip(BLOCK_BYTES * self._count // max(12 * headers["data"][0][0], 1), 16, rows))
        pointers = take("indptr", 1)
        for start in range(0, self._count, step):
            pointers = np.append(pointers[-1], take("indptr", min(step, self._count - start)))
            stored = int(pointers[-1] - pointers[0])
            parts = take("data", stored), take("indices", stored), pointers - pointers[0]
            yield sparse.csr_matrix(parts, shape=(len(pointers) - 1, self._width), copy=True)

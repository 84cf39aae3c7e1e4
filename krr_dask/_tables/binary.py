"""Typed files: Parquet, .npy, sparse .npz and Zarr, each read a batch at a time."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from krr_dask._data.arrays import BLOCK_BYTES
from krr_dask._data.location import Location
from krr_dask._tables.file import Batch, TableFile
from krr_dask._tables.names import Header
from krr_dask._types import Array
from krr_dask.errors import InputError

#: The name of the one column of a file that is a bare matrix.
MATRIX = "X"


def _column(values: Array, source: object) -> Any:
    if values.ndim > 2 or values.dtype.kind not in "biufMUT" or (values.ndim == 2 and values.dtype.kind not in "biuf"):
        raise InputError(f"{source} holds {values.ndim}-dimensional {values.dtype} values. Save rows of real numbers.")
    if values.ndim == 2:
        return values
    return pa.array(values.tolist() if values.dtype.kind == "T" else values.astype(values.dtype.newbyteorder("=")))


def _legible(values: Any) -> Any:
    """Bytes that are not text, such as UUIDs, as hexadecimal."""
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    if not any(
        test(values.type) for test in (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary)
    ):
        return values
    try:
        return values.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([value and value.hex() for value in values.to_pylist()], pa.string())


class _TypedFile(TableFile):
    kind: str
    _count: int

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (ValueError, KeyError, EOFError, RuntimeError, OSError, zipfile.BadZipFile) as error:
            if getattr(error, "errno", None):
                raise
            raise InputError(f"Cannot read {self.location} as {self.kind} ({error}). Save or copy it again.") from error

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with self._reading(), self.location.fs.open(self.location.url, "rb") as file:
            yield file

    def row_count(self) -> int:
        return self._count

    def _batch(self, columns: dict[str, Any], start: int, count: int) -> Batch:
        return Batch(columns, count, start + 1, f"{self.location}, row")


class ParquetFile(_TypedFile):
    kind = "Parquet"

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        with self._open() as file:
            parquet = pq.ParquetFile(file)
            self._names, self._count = parquet.schema_arrow.names, parquet.metadata.num_rows
            index = (parquet.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        self.header = Header(self._names, location)
        self.index = [name for name, own in zip(self.header.names, self._names, strict=True) if own in index]

    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        stored = {name: self._names[self.header.position(name)] for name in names}
        with self._open() as file:
            # Without these two options Arrow holds a whole row group, or the whole file.
            parquet, start = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 16), 0
            for number in range(parquet.num_row_groups):
                group = parquet.metadata.row_group(number)
                if start + group.num_rows <= skip:
                    start += group.num_rows
                    continue
                values = sum(group.column(i).num_values for i in range(group.num_columns))
                step = int(np.clip(BLOCK_BYTES * group.num_rows // max(8 * values, 1), 16, rows))
                for table in parquet.iter_batches(step, [number], list(stored.values()), use_threads=False):
                    columns = {name: _legible(table.column(own)) for name, own in stored.items()}
                    if start + len(table) > skip:
                        yield self._batch(columns, start, len(table)).part(max(skip - start, 0), len(table))
                    start += len(table)


def _npy_header(file: Any) -> tuple[tuple[int, ...], bool, Any]:
    version = np.lib.format.read_magic(file)
    return (np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0)(file)


def _take(file: Any, count: int, dtype: Any) -> Array:
    return np.frombuffer(file.read(count * dtype.itemsize), dtype, count)


class NpyFile(_TypedFile):
    """Read, not memory-mapped: mapped pages would count against the memory limit."""

    kind = "a .npy array"

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        with self._open() as file:
            self._shape, self._by_column, self._dtype = _npy_header(file)
            self._start = file.tell()
        if self._dtype.hasobject or not self._shape:
            raise InputError(f"{location} holds Python objects or a single value. Save an array of numbers.")
        self._count, self.header = self._shape[0], Header(self._dtype.names or [MATRIX], location)

    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        width, size = int(np.prod(self._shape[1:])), self._dtype.itemsize
        step = int(np.clip(BLOCK_BYTES // max(8 * width, 1), 16, rows))
        with self._open() as file:

            def read(first: int, count: int) -> Array:
                file.seek(self._start + first * size)
                return _take(file, count, self._dtype)

            for start in range(skip, self._count, step):
                count = min(step, self._count - start)
                if self._by_column:
                    values = np.column_stack([read(column * self._count + start, count) for column in range(width)])
                else:
                    values = read(start * width, count * width)
                values = values.reshape(count, *self._shape[1:])
                fields = {
                    name: values[self._dtype.names[self.header.position(name)]] if self._dtype.names else values
                    for name in names
                }
                yield self._batch({name: _column(field, self.location) for name, field in fields.items()}, start, count)


class SparseFile(_TypedFile):
    kind = "a sparse matrix from scipy.sparse.save_npz"

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        with self._open() as file, np.load(file, allow_pickle=False) as archive:
            self._count, self._width = archive["shape"].tolist()
            self._by_row = archive["format"].item() in (b"csr", "csr")
        self.header = Header([MATRIX], location)

    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        with self._open() as file:
            pieces = self._streamed(file, rows) if self._by_row else [sparse.csr_matrix(sparse.load_npz(file))]
            start = 0
            for piece in pieces:
                batch = self._batch(dict.fromkeys(names, piece), start, piece.shape[0])
                yield from (batch.part(at, at + rows) for at in range(max(skip - start, 0), batch.count, rows))
                start += batch.count

    def _streamed(self, file: Any, rows: int) -> Iterator[Any]:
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


class ZarrFile(_TypedFile):
    """A group whose arrays are the columns, or one array."""

    kind = "Zarr"

    def __init__(self, location: Location) -> None:
        import zarr

        super().__init__(location)
        with self._reading():
            node = zarr.open(location.zarr_store(read_only=True), mode="r")
            self._arrays = {MATRIX: node} if isinstance(node, zarr.Array) else dict(sorted(node.arrays()))
        self._arrays = {name: array for name, array in self._arrays.items() if array.shape}
        if not self._arrays:
            raise InputError(f"The Zarr group {location} holds no arrays.")
        self.header = Header(list(self._arrays), location)
        self._count = self._arrays.get(MATRIX, next(iter(self._arrays.values()))).shape[0]

    def contents(self) -> list[Location]:
        return [self.location / name[1:] for name in self.location.files()]

    def _chunks(self, array: Any, skip: int, step: int) -> Iterator[Array]:
        """Pieces of ``step`` rows, decoding each chunk once."""
        span = array.chunks[0] * -(-step // array.chunks[0])
        waiting = array[:0]
        for start in range(skip - skip % span, array.shape[0], span):
            read = array[max(start, skip) : start + span]
            waiting = np.concatenate([waiting, read]) if len(waiting) else read
            del read
            while len(waiting) >= step:
                yield waiting[:step].copy()
                waiting = waiting[step:]
            waiting = waiting.copy()
        if len(waiting):
            yield waiting

    def batches(self, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        arrays = [list(self._arrays.values())[self.header.position(name)] for name in names]
        if len({array.shape[0] for array in arrays}) > 1:
            lengths = ", ".join(f"{name} has {array.shape[0]:,}" for name, array in zip(names, arrays, strict=True))
            raise InputError(f"The arrays in {self.location} must have the same number of rows, but {lengths}.")
        step = int(np.clip(BLOCK_BYTES // max(8 * sum(int(np.prod(array.shape[1:])) for array in arrays), 1), 16, rows))
        with self._reading():
            for number, pieces in enumerate(zip(*(self._chunks(array, skip, step) for array in arrays), strict=True)):
                columns = {
                    name: _column(piece, f"{name} in {self.location}")
                    for name, piece in zip(names, pieces, strict=True)
                }
                yield self._batch(columns, skip + number * step, len(pieces[0]))

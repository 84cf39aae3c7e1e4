"""A file, a glob or a folder of files, read as one table."""

import copy
import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import psutil

from krr_dask._data.location import Location
from krr_dask._tables import formats
from krr_dask._tables.binary import NpyFile, ParquetFile, SparseFile
from krr_dask._tables.delimited import DelimitedFile
from krr_dask._tables.file import Batch, Extent, PartitionedFile, TableFile
from krr_dask._tables.grid import GridFile
from krr_dask._tables.listing import files_below, input_files
from krr_dask._tables.zarr_file import ZarrFile
from krr_dask._types import Stream
from krr_dask.errors import InputError

_TYPED: dict[str, Callable[[Location, float], TableFile]] = {"parquet": ParquetFile, "npy": NpyFile, "npz": SparseFile}
#: The fields by which remote stores tell one version of a file from the next.
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "LastModified", "last_modified", "mtime", "created")
#: Files share a task once there are twice this many.
_DIGEST_TASKS = 256


class ChangedError(InputError):
    """An input file is no longer the one that was opened."""


@dataclass(frozen=True)
class Dialect:
    """What a user may say about text that cannot be told from the file. None means to work it out."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    na_values: Sequence[str] = ()


def _open(location: Location, wanted: Sequence[str], dialect: Dialect, spare: float, grids: bool) -> TableFile:
    suffix = formats.suffix_of(location)
    if typed := _TYPED.get(formats.FOLDER_KINDS.get(suffix, "")):
        return typed(location, spare)
    if suffix in formats.FOREIGN:
        raise formats.unread_format(location, formats.FOREIGN[suffix])
    if suffix not in formats.TEXT and formats.is_zarr(location):
        store = ZarrFile(location, spare)
        grid = GridFile(location, spare, wanted) if grids and store.is_grid else None
        return grid if grid and len(grid.sizes) > 1 else store
    try:
        return DelimitedFile(location, wanted, dialect.delimiter, dialect.encoding)
    except InputError as error:
        if suffix in formats.NETCDF:
            return GridFile(location, spare, wanted)
        if suffix in formats.LIKELY_FOREIGN:
            raise formats.unread_format(location, formats.LIKELY_FOREIGN[suffix]) from error
        raise


def _version(location: Location) -> str:
    """Changes when a file is written, or any file of a store."""
    try:
        if not location.fs.isfile(location.url):
            if location.local:
                return str([(name, _version(location / name)) for name in sorted(files_below(location))])
            found = location.fs.find(location.url, detail=True)
            return str([(name, *map(found[name].get, _VERSION_FIELDS)) for name in sorted(found)])
        if location.local:
            status = os.stat(location.url)
            return f"{status.st_size} {status.st_mtime_ns} {status.st_ino}"
        return str(list(map(location.fs.info(location.url).get, _VERSION_FIELDS)))
    except FileNotFoundError:
        return "gone"


def _file_digests(witness: "Table", contents: list[Location]) -> list[str]:
    digests = []
    for content in contents:
        with content.fs.open(content.url, "rb") as handle:
            digests.append(hashlib.file_digest(handle, "sha256").hexdigest())
    witness.require_unchanged()
    return digests


class Table:
    """Files are read in the natural order of their names, and their columns are matched by name."""

    def __init__(
        self,
        location: Location,
        wanted: Sequence[str],
        dialect: Dialect,
        spare: float | None = None,
        grids: bool = True,
    ) -> None:
        """``spare`` is the memory that reading may take; by default, what the machine has free.

        Without ``grids``, a Zarr array of two dimensions is a matrix of rows whatever its coordinates.
        """
        self.location, self.dialect = location, dialect
        spare = psutil.virtual_memory().available / 2 if spare is None else spare
        try:
            #: Taken before a byte is read, so that no change goes unseen.
            self.versions = {member: _version(member) for member in input_files(location)}
            self.files = [_open(member, wanted, dialect, spare, grids) for member in self.versions]
        except OSError as error:
            raise InputError(f"Cannot read {location}: {error}.") from error
        for number, file in enumerate(self.files):
            if folders := self._partitions(file):
                self.files[number] = PartitionedFile(file, folders)
        self.header = self.files[0].header
        self._witnessed = dict(self.versions)

    def narrowed(self, pieces: Sequence[tuple[int, Extent | None]]) -> "Table":
        """These files, or extents of them, as a table that is small enough to send with a task."""
        part = copy.copy(self)
        part.files = [self.files[at] if extent is None else self.files[at].cut(extent) for at, extent in pieces]
        for file in part.files:
            if file.location not in self._witnessed:
                self._witnessed[file.location] = _version(file.location)
        part.versions = part._witnessed = {file.location: self._witnessed[file.location] for file in part.files}
        return part

    def witness(self, numbers: Iterable[int]) -> "Table":
        """A table of no rows, whose ``require_unchanged`` passes only where these files are seen as they were."""
        return self.narrowed([(number, Extent(0, 0)) for number in numbers])

    def _partitions(self, file: TableFile) -> list[str]:
        """The ``name=value`` folders that the table's own path does not spell out."""
        given = self.location.url.split("/")
        return [part for part in file.location.url.split("/")[:-1] if "=" in part and part not in given]

    def require(self, names: Sequence[str]) -> None:
        for file in self.files:
            file.require(names)

    def require_unchanged(self, files: Sequence[TableFile] | None = None) -> None:
        """Raises if a file was written since the table was opened. ``batches`` checks this as it goes."""
        for file in files or self.files:
            if _version(file.location) != self.versions[file.location]:
                raise ChangedError(f"{file.location} changed while it was being read. Run again once it is complete.")

    def alphabetical(self) -> list[TableFile]:
        """The files in the plain order of their names, in which format 1 counts them."""
        return sorted(self.files, key=lambda file: file.location.url)

    def row_count(self) -> int:
        return sum(file.row_count() for file in self.files)

    def stored_bytes(self) -> int:
        return sum(file.location.fs.du(file.location.url) for file in self.files)

    def fingerprint(
        self, names: Sequence[str] | None = None, ordered: bool = True, stream: Stream = itertools.starmap
    ) -> str:
        """A digest of every byte, so that a change is seen whatever the files' dates say.

        ``names`` are the columns in use. Unless ``ordered``, it does not matter in which order the files are read.
        """
        files = self.files if ordered else self.alphabetical()
        numbers = {file.location: number for number, file in enumerate(self.files)}
        contents = [file.contents() for file in files]
        flat = [(numbers[file.location], one) for file, own in zip(files, contents, strict=True) for one in own]
        step = max(1, len(flat) // _DIGEST_TASKS)
        groups = (flat[at : at + step] for at in range(0, len(flat), step))
        tasks = [(self.witness({at for at, _ in group}), [one for _, one in group]) for group in groups]
        hasher, digests = hashlib.sha256(), itertools.chain.from_iterable(stream(_file_digests, tasks))
        for file, own in zip(files, contents, strict=True):
            if file.decodes(file.header.names if names is None else names):
                hasher.update(b"decoded")
            partitions = self._partitions(file)
            for content in own:
                hasher.update(f"{content.url.removeprefix(file.location.url)} {partitions} {next(digests)}".encode())
        return hasher.hexdigest()

    def batches(
        self, names: Sequence[str], position: tuple[int, int] = (0, 0), rows: int = 65536
    ) -> Iterator[tuple[Batch, tuple[int, int]]]:
        """Each batch, with the position from which to go on after it: a file's number, and its rows done."""
        for number in range(position[0], len(self.files)):
            done = position[1] if number == position[0] else 0
            for batch in self._unchanged_batches(self.files[number], names, done, rows):
                done += batch.count
                yield batch, (number, done)

    def _unchanged_batches(self, file: TableFile, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        """No checkpoint may hold rows of another version. A store of many files is checked at ever longer intervals."""
        single = file.contents() == [file.location]
        try:
            for number, batch in enumerate(file.batches(names, skip, rows), 1):
                if single or number.bit_count() == 1:
                    self.require_unchanged([file])
                yield batch
        except Exception:  # a half-written file fails in many ways, of which this is the cause
            self.require_unchanged([file])
            raise
        self.require_unchanged([file])

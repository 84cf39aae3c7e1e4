"""A file, a glob or a folder of files, read as one table."""

import glob
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from fsspec.utils import infer_compression

from krr_dask._data.location import Location
from krr_dask._tables.binary import NpyFile, ParquetFile, SparseFile, ZarrFile
from krr_dask._tables.delimited import DelimitedFile
from krr_dask._tables.file import Batch, PartitionedFile, TableFile
from krr_dask.errors import InputError

_TYPED: dict[str, Callable[[Location], TableFile]] = {
    "parquet": ParquetFile,
    "pq": ParquetFile,
    "parq": ParquetFile,
    "npy": NpyFile,
    "npz": SparseFile,
}
_TEXT = ("csv", "tsv", "txt", "tab", "dat")
_OTHER = ("xls", "xlsx", "xlsm", "ods", "json", "jsonl", "pkl", "pickle", "h5", "hdf5", "feather", "arrow")


@dataclass(frozen=True)
class Dialect:
    """What a user may say about text that cannot be told from the file. None means to work it out."""

    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    na_values: Sequence[str] = ()


def _suffix(location: Location) -> str:
    name = location.name.lower()
    return (name.rpartition(".")[0] if infer_compression(name) else name).rpartition(".")[2]


def _is_zarr(location: Location) -> bool:
    return any((location / marker).exists() for marker in ("zarr.json", ".zgroup", ".zarray"))


def _members(location: Location) -> list[Location]:
    fs, url = location.fs, location.url
    if location.exists():
        if fs.isfile(url) or _is_zarr(location):
            return [location]
        below = [name[1:] for name in location.files()]
        visible = [location / path for path in below if not any(part[:1] in "._" for part in path.split("/"))]
        found = [file for file in visible if _suffix(file) in (*_TYPED, "csv", "tsv")]
        if len({_TYPED.get(_suffix(file)) for file in found}) != 1:
            raise InputError(
                f"The folder {location} must hold data files of one kind. Name them with a pattern such as '*.csv'."
            )
        return found
    paths = sorted(fs.glob(url)) if glob.has_magic(url) else []
    if not paths:
        raise InputError(f"{location} does not exist. In a job, a relative path starts at the job file's folder.")
    matches = [Location(path if location.local else fs.unstrip_protocol(path), location.options) for path in paths]
    return [
        member for match in matches if match.name[:1] not in "._" or len(matches) == 1 for member in _members(match)
    ]


def _open(location: Location, wanted: Sequence[str], dialect: Dialect) -> TableFile:
    suffix = _suffix(location)
    if suffix in _TYPED:
        return _TYPED[suffix](location)
    if suffix in _OTHER:
        raise InputError(f"Cannot read .{suffix} files such as {location}. Save it as CSV or Parquet.")
    if suffix not in _TEXT and _is_zarr(location):
        return ZarrFile(location)
    return DelimitedFile(location, wanted, dialect.delimiter, dialect.encoding)


class Table:
    """Files are read in the order of their names, and their columns are matched by name."""

    def __init__(self, location: Location, wanted: Sequence[str], dialect: Dialect) -> None:
        self.location, self.dialect = location, dialect
        try:
            self.files = [_open(member, wanted, dialect) for member in _members(location)]
        except OSError as error:
            raise InputError(f"Cannot read {location}: {error}.") from error
        for number, file in enumerate(self.files):
            if folders := self._partitions(file):
                self.files[number] = PartitionedFile(file, folders)
        self.header = self.files[0].header

    def _partitions(self, file: TableFile) -> list[str]:
        """The ``name=value`` folders that the table's own path does not spell out."""
        given = self.location.url.split("/")
        return [part for part in file.location.url.split("/")[:-1] if "=" in part and part not in given]

    def require(self, names: Sequence[str], role: str = "column") -> None:
        for file in self.files:
            for name in names:
                file.header.position(name, role)

    def row_count(self) -> int:
        return sum(file.row_count() for file in self.files)

    def stored_bytes(self) -> int:
        return sum(file.location.fs.du(file.location.url) for file in self.files)

    def fingerprint(self) -> str:
        """A digest of every byte, so that a change is seen whatever the files' dates say."""
        hasher = hashlib.sha256()
        for file in self.files:
            for content in file.contents():
                partitions = self._partitions(file)
                with content.fs.open(content.url, "rb") as handle:
                    own = hashlib.file_digest(handle, "sha256").hexdigest()
                hasher.update(f"{content.url.removeprefix(file.location.url)} {partitions} {own}".encode())
        return hasher.hexdigest()

    def batches(
        self, names: Sequence[str], position: tuple[int, int] = (0, 0), rows: int = 65536
    ) -> Iterator[tuple[Batch, tuple[int, int]]]:
        """Each batch, with the position from which to go on after it: a file's number, and its rows done."""
        for number in range(position[0], len(self.files)):
            done = position[1] if number == position[0] else 0
            for batch in self.files[number].batches(names, done, rows):
                done += batch.count
                yield batch, (number, done)

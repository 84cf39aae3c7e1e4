"""A file, a glob or a folder of files, read as one table."""

import copy
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import psutil

from krr_dask._data.location import Location
from krr_dask._data.rows import BLOCK_BYTES
from krr_dask._tables.dialect import Dialect
from krr_dask._tables.file import Batch, Extent, PartitionedFile, TableFile, folder_values
from krr_dask._tables.libsvm import LibsvmFile, Numbering, numbering_of, require_same_base
from krr_dask._tables.listing import input_files, version_of
from krr_dask._tables.opening import Opener
from krr_dask._tables.window import Pruning, Window
from krr_dask._types import Stream
from krr_dask.errors import InputError

#: Files share a task once there are twice this many.
_DIGEST_TASKS = 256


class ChangedError(InputError):
    """An input file is no longer the one that was opened."""


def _digest(content: Location, ranges: list[tuple[int, int]] | None) -> str:
    with content.fs.open(content.url, "rb") as handle:
        if ranges is None:
            return hashlib.file_digest(handle, "sha256").hexdigest()
        hasher = hashlib.sha256()
        for start, stop in ranges:
            handle.seek(start)
            for at in range(start, stop, BLOCK_BYTES):
                hasher.update(handle.read(min(BLOCK_BYTES, stop - at)))
        return hasher.hexdigest()


def _file_digests(witness: "Table", contents: list[tuple[Location, list[tuple[int, int]] | None]]) -> list[str]:
    digests = list(itertools.starmap(_digest, contents))
    witness.require_unchanged()
    return digests


class Table:
    """The rows of one or more files.

    Files are read in the natural order of their names, and their columns are matched by name.
    """

    def __init__(
        self,
        location: Location,
        wanted: Sequence[str],
        dialect: Dialect,
        spare: float | None = None,
        grids: bool = True,
        features: Sequence[str] = (),
        window: Window | None = None,
        skips: bool = True,
    ) -> None:
        """Open the files. ``spare`` is the memory that reading may take; by default, what the machine has free.

        Without ``grids``, a Zarr array of two dimensions is a matrix of rows whatever its coordinates. So it is if
        ``features`` are given, and none is a coordinate. With ``skips``, files and row groups that lie outside the
        ``window`` are no part of the table. Its other rows all are, and are for the reader to select.
        """
        self.location = location
        self.dialect = dialect
        spare = psutil.virtual_memory().available / 2 if spare is None else spare
        opener = Opener(wanted, dialect, spare, grids, features)
        self.window = window or Window()
        try:
            #: Taken before a byte is read, so that no change goes unseen.
            self.versions = {member: version_of(member) for member in input_files(location)}
            self.files = self._in_window(opener, skips) if window else self._opened(opener, list(self.versions))
        except OSError as error:
            raise InputError(f"Cannot read {location}: {error}.") from error
        self.versions = {file.location: self.versions[file.location] for file in self.files}
        self.header = self.files[0].header
        self._witnessed = dict(self.versions)
        #: The number of columns, if they are known only by their positions.
        self.unnamed = self.files[0].unnamed
        for file in self.files:
            file.require_width(self.unnamed, self.files[0].location)
        #: How LIBSVM files number their features; None for other formats.
        self.numbering = numbering_of(self._libsvm) if self._libsvm else None
        if self.numbering:
            self.number_as(self.numbering)

    def _opened(self, opener: Opener, members: list[Location]) -> list[TableFile]:
        files = opener.open_all(members)
        folders = map(self._partitions, members)
        return [PartitionedFile(file, names) if names else file for file, names in zip(files, folders, strict=True)]

    def _in_window(self, opener: Opener, skips: bool) -> list[TableFile]:
        """Settle the window, and open the files that are read."""
        folders = {member: folder_values(self._partitions(member)) for member in self.versions}
        opened = cache(lambda member: self._opened(opener, [member])[0])
        pruning = Pruning(self.location, self.window, self.dialect, folders, opened)
        members = pruning.members()
        self.window = pruning.window
        return pruning.narrowed(self._opened(opener, members)) if skips else self._opened(opener, list(folders))

    @property
    def _libsvm(self) -> list[LibsvmFile]:
        return [file.stored for file in self.files if isinstance(file.stored, LibsvmFile)]

    def number_as(self, numbering: Numbering) -> None:
        """Give LIBSVM files the features of the training data."""
        if not self._libsvm:
            return
        require_same_base(self._libsvm, numbering)
        for file in self._libsvm:
            file.number_as(numbering)
        self.numbering = numbering

    def narrowed(self, pieces: Sequence[tuple[int, Extent | None]]) -> "Table":
        """Return these files, or extents of them, as a table that is small enough to send with a task."""
        part = copy.copy(self)
        part.files = [self.files[at] if extent is None else self.files[at].cut(extent) for at, extent in pieces]
        for file in part.files:
            if file.location not in self._witnessed:
                self._witnessed[file.location] = version_of(file.location)
        part.versions = part._witnessed = {file.location: self._witnessed[file.location] for file in part.files}
        return part

    def witness(self, numbers: Iterable[int]) -> "Table":
        """Return a table of no rows, whose ``require_unchanged`` passes only where these files are seen unchanged."""
        return self.narrowed([(number, Extent(0, 0)) for number in numbers])

    def _partitions(self, member: Location) -> list[str]:
        """Return the ``name=value`` folders that the table's own path does not spell out."""
        given = self.location.url.split("/")
        return [part for part in member.url.split("/")[:-1] if "=" in part and part not in given]

    def require(self, names: Sequence[str]) -> None:
        for file in self.files:
            file.require(names)

    def require_unchanged(self, files: Sequence[TableFile] | None = None) -> None:
        """Raise if a file was written since the table was opened. ``batches`` checks this as it goes."""
        for file in files or self.files:
            if version_of(file.location) != self.versions[file.location]:
                raise ChangedError(f"{file.location} changed while it was being read. Run again once it is complete.")

    def alphabetical(self) -> list[TableFile]:
        """Return the files in the plain order of their names, in which format 1 counts them."""
        return sorted(self.files, key=lambda file: file.location.url)

    def row_count(self) -> int:
        return sum(file.row_count() for file in self.files)

    def stored_bytes(self) -> int:
        return sum(file.location.fs.du(file.location.url) for file in self.files)

    def fingerprint(
        self, names: Sequence[str] | None = None, ordered: bool = True, stream: Stream = itertools.starmap
    ) -> str:
        """Return a digest of every byte that may be read, so that a change is seen whatever the files' dates say.

        ``names`` are the columns in use. Unless ``ordered``, it does not matter in which order the files are read.
        """
        files = self.files if ordered else self.alphabetical()
        numbers = {file.location: number for number, file in enumerate(self.files)}
        contents = [file.contents() for file in files]
        flat = [
            (numbers[file.location], (part, file.byte_ranges()))
            for file, parts in zip(files, contents, strict=True)
            for part in parts
        ]
        step = max(1, len(flat) // _DIGEST_TASKS)
        groups = (flat[at : at + step] for at in range(0, len(flat), step))
        tasks = [(self.witness({at for at, _ in group}), [part for _, part in group]) for group in groups]
        hasher = hashlib.sha256()
        digests = itertools.chain.from_iterable(stream(_file_digests, tasks))
        for file, parts in zip(files, contents, strict=True):
            if file.decodes(file.header.names if names is None else names):
                hasher.update(b"decoded")
            partitions = self._partitions(file.location)
            for content in parts:
                hasher.update(f"{content.url.removeprefix(file.location.url)} {partitions} {next(digests)}".encode())
        return hasher.hexdigest()

    def batches(
        self, names: Sequence[str], position: tuple[int, int] = (0, 0), rows: int = 65536
    ) -> Iterator[tuple[Batch, tuple[int, int]]]:
        """Yield each batch, with the position from which to go on after it: a file's number, and its rows done."""
        for number in range(position[0], len(self.files)):
            done = position[1] if number == position[0] else 0
            for batch in self._unchanged_batches(self.files[number], names, done, rows):
                done += batch.count
                yield batch, (number, done)

    def _unchanged_batches(self, file: TableFile, names: Sequence[str], skip: int, rows: int) -> Iterator[Batch]:
        """Yield a file's batches, and raise if it changes, since no checkpoint may hold rows of another version.

        A store of many files is checked at ever longer intervals.
        """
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

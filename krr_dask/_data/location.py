"""A file or folder, on local disk or behind fsspec."""

import glob
import io
import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import fsspec
import numpy as np
from scipy import sparse

from krr_dask._data.remote import RemoteFileSystem
from krr_dask._data.sizes import size_text
from krr_dask._types import State
from krr_dask.errors import BudgetError, InputError, StorageError


def _is_url(text: str) -> bool:
    """Return whether a text starts with a protocol. One letter is a Windows drive, not a protocol."""
    return text.find("://") > 1


@dataclass(frozen=True)
class Location:
    """An absolute path or a URL, with the options that open it. The options may be secret, and never print.

    Its parts are separated by ``/`` on every system.
    """

    url: str
    options: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, path: "str | os.PathLike[str] | Location", options: dict[str, Any] | None = None) -> "Location":
        if isinstance(path, Location):
            return path
        url = os.fspath(path)
        if _is_url(url) and not url.startswith("file://"):
            return cls(url.rstrip("/"), options or {})
        # Zarr's writes are atomic for plain paths, but not for file:// URLs.
        url = re.sub(r"^file://(/(?=[A-Za-z]:))?" if os.path.sep == "\\" else "^file://", "", url)
        return cls(os.path.abspath(os.path.expanduser(url)).replace(os.path.sep, "/"), options or {})

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url.removesuffix('/')}/{name}", self.options)

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return Location(os.path.dirname(self.url) if self.local else self.url.rpartition("/")[0], self.options)

    @property
    def local(self) -> bool:
        return not _is_url(self.url)

    @property
    def _remote_options(self) -> dict[str, Any]:
        return {"use_listings_cache": False, **self.options}

    @property
    def fs(self) -> Any:
        if self.local:
            return fsspec.filesystem("file")
        try:
            return RemoteFileSystem(fsspec.core.url_to_fs(self.url, **self._remote_options)[0])
        except (ImportError, ValueError) as error:
            raise InputError(f"Cannot open {self}: {error}.") from error

    def exists(self) -> bool:
        return bool(self.fs.exists(self.url))

    def is_file(self) -> bool:
        return bool(self.fs.isfile(self.url))

    def is_link(self) -> bool:
        return self.local and os.path.islink(self.url)

    def resolved(self) -> "Location":
        """Return the location to which the symbolic links in this path lead."""
        return Location.of(os.path.realpath(self.url), self.options) if self.local else self

    def holds(self, other: "Location") -> bool:
        """Return whether the other is this or lies below it, by whatever links either is reached."""
        return (other.resolved() / "").url.startswith((self.resolved() / "").url)

    def names(self) -> list[str]:
        """Return the sorted entries of a folder, or none if there is no such folder."""
        try:
            if self.local:
                return sorted(os.listdir(self.url))
            # An object store lists a folder's empty marker, or a file, as an entry of itself.
            paths = {path.rstrip("/") for path in self.fs.ls(self.url, detail=False)}
            return sorted(path.rpartition("/")[2] for path in paths - {self.fs._strip_protocol(self.url).rstrip("/")})
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self) -> list[str]:
        """Return what follows this location in the path of each file at or below it, sorted."""
        root = self.fs._strip_protocol(self.url)
        return sorted(path.removeprefix(root) for path in self.fs.find(root))

    def make_folder(self) -> None:
        if self.local:
            os.makedirs(self.url, exist_ok=True)

    def remove(self) -> None:
        """Remove just what has this name: a link and not what it leads to, a key and not what it would match."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if self.local:
                if os.path.isdir(self.url) and not self.is_link():
                    shutil.rmtree(self.url)
                else:
                    os.remove(self.url)
            elif glob.has_magic(self.url):  # fsspec's bulk removal would take it for a pattern
                for key in self.fs.find(self.url):
                    self.fs.rm_file(key)
            elif self.exists():
                self.fs.rm(self.url, recursive=True)

    def remove_if_empty(self) -> None:
        if self.local:
            with suppress(OSError):
                os.rmdir(self.url)

    def sync(self) -> None:
        """Wait until the files at or below this location are on the disk."""
        for name in self.files() if self.local else []:
            with open(self.url + name, "rb+") as file:
                os.fsync(file.fileno())

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Add this path to system errors that lack one, as a failed write to an open file does."""
        try:
            yield
        except OSError as error:
            if error.errno and not error.filename:
                error.filename = self.url
            raise

    def read(self) -> bytes:
        return bytes(self.fs.cat_file(self.url))

    def read_into(self, buffer: memoryview, start: int = 0) -> int:
        """Fill the buffer from this position of the file, and return the number of bytes read."""
        if not self.local:
            return io.BytesIO(self.fs.cat_file(self.url, start=start, end=start + len(buffer))).readinto(buffer)
        with open(self.url, "rb") as file:
            file.seek(start)
            return file.readinto(buffer)

    def link_at(self, other: "Location") -> None:
        """Make this file appear at another location of the same storage too, without copying it where possible."""
        if self.local:
            other.parent.make_folder()
            with suppress(OSError):  # the file system has no hard links
                os.link(self.url, other.url)
                return
        self.fs.cp_file(self.url, other.url)

    @contextmanager
    def _replacing(self, durable: bool = False) -> Iterator[BinaryIO]:
        """Yield a file whose content takes this local one's place, once all of it is written."""
        self.parent.make_folder()
        partial = self.parent / f".{self.name}.{uuid.uuid4().hex[:8]}.partial"
        try:
            with self.named_in_errors(), open(partial.url, "wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(partial.url, self.url)
        finally:
            partial.remove()

    def write(self, data: bytes | memoryview, durable: bool = False) -> None:
        """Write all of the data or none. ``durable`` also waits until it is on the disk."""
        if not self.local:
            self.fs.pipe_file(self.url, bytes(data))
            return
        with self._replacing(durable) as file:
            file.write(data)

    def write_arrays(self, arrays: State) -> None:
        """Store named arrays, numbers and CSR matrices as one checksummed ``.npz`` file."""
        flat: State = {}
        for name, value in arrays.items():
            if sparse.issparse(value):
                flat |= {f"{name}.{part}": getattr(value, part) for part in ("data", "indices", "indptr", "shape")}
            else:
                flat[name] = value
        if self.local:
            with self._replacing() as file:
                np.savez(file, **flat)
            return
        buffer = io.BytesIO()
        np.savez(buffer, **flat)
        self.write(buffer.getbuffer())

    def read_arrays(self, names: Sequence[str] | None = None) -> State:
        """Return all that ``write_arrays`` stored, or just the named arrays."""
        try:
            with np.load(self.url if self.local else io.BytesIO(self.read()), allow_pickle=False) as file:
                flat = {name: file[name] for name in file.files if names is None or name.partition(".")[0] in names}
            flat = {name: value.item() if value.ndim == 0 else value for name, value in flat.items()}
        except (FileNotFoundError, zipfile.BadZipFile, ValueError, EOFError, NotImplementedError) as error:
            raise StorageError(
                f"The scratch file {self} is missing or damaged ({error}). Check that every worker sees this "
                "storage, then run again: what is missing is rebuilt."
            ) from error
        for name in [name.removesuffix(".indptr") for name in flat if name.endswith(".indptr")]:
            *parts, shape = (flat.pop(f"{name}.{part}") for part in ("data", "indices", "indptr", "shape"))
            flat[name] = sparse.csr_matrix(tuple(parts), shape=tuple(shape))
        return flat

    def zarr_store(self, read_only: bool = False) -> Any:
        from zarr.storage import FsspecStore, LocalStore

        if self.local:
            return LocalStore(self.url, read_only=read_only)
        return FsspecStore.from_url(self.url, storage_options=self._remote_options, read_only=read_only)

    def free_bytes(self) -> float:
        if not self.local:
            return float("inf")
        if os.path.exists(self.url) or self.parent == self:
            return shutil.disk_usage(self.url).free
        return self.parent.free_bytes()

    def require_space(self, size: float, what: str, fix: str) -> None:
        free = self.free_bytes()
        if size > free:
            raise BudgetError(f"{what} {size_text(size)} of disk, but {self} has {size_text(free)} free. {fix}")

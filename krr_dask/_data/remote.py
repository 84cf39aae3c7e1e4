"""fsspec's remote file systems, without two habits that do not suit tables.

Their files read far ahead (50 MB on S3) and drop it all at the next seek, so a format that takes its columns in turns
fetches many times its size. And ``isfile`` answers False when the request fails, so that a fault passes for a fact.
"""

import errno
import io
import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fsspec.compression import compr
from fsspec.core import get_compression
from fsspec.spec import AbstractBufferedFile

Answer = TypeVar("Answer")

#: The seconds to wait before each further try. The store's library has already repeated what it sees as transient.
_PAUSES = (0.1, 1.0)
#: The bytes that are fetched and not read stay within this many, and this share of those that are read.
_FREE_BYTES, _UNREAD_SHARE = 32 << 10, 0.125
#: The most that one request fetches ahead, and the most that one file holds.
_AHEAD_BYTES, _HELD_BYTES = 8 << 20, 16 << 20
_MOST_STRETCHES = 1024


def _retried(request: Callable[[], Answer], path: str) -> Answer:
    """Return the answer to a request that changes nothing.

    If every try fails, the error names the path and the cause.
    """
    pauses = list(_PAUSES)
    while True:
        try:
            return request()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            raise
        except OSError as error:
            if not pauses:
                code = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
                cause = f"a request to the store failed {len(_PAUSES) + 1} times ({error.strerror or error})"
                raise OSError(code, cause, path) from error
        time.sleep(pauses.pop(0))


class ReadAheadFile(io.BufferedIOBase):
    """A remote file that reads ahead at many places at once, and only as far as its use so far has earned.

    Requests therefore grow while a file is read in order, and no order of reading fetches much more than it asks for.
    """

    def __init__(self, file: AbstractBufferedFile, path: str) -> None:
        """Wrap an fsspec file, which must have been opened without a cache."""
        self._file = file
        self._path = path
        self._size = file.size
        self._position = 0
        #: The stretches that were fetched ahead, by their first byte, the oldest first.
        self._stretches: dict[int, bytes] = {}
        self._bytes_fetched = self._bytes_read = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if origin + offset < 0:
            raise OSError("Cannot seek before the start of the file")
        self._position = origin + int(offset)
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._position + int(size), self._size)
        pieces = []
        while self._position < stop:
            piece = self._take_held(stop) or self._fetch(stop)
            if not piece:
                break
            pieces.append(piece)
            self._position += len(piece)
            self._bytes_read += len(piece)
        return b"".join(pieces)

    def read1(self, size: int = -1) -> bytes:
        return self.read(io.DEFAULT_BUFFER_SIZE if size < 0 else size)

    def close(self) -> None:
        self._stretches.clear()
        self._file.close()
        super().close()

    def _start_of_stretch(self) -> int | None:
        """Return the start of the stretch that holds the next byte, if any does."""
        for start, stretch in reversed(self._stretches.items()):
            if start <= self._position < start + len(stretch):
                return start
        return None

    def _take_held(self, stop: int) -> bytes:
        """Return the held bytes from here towards ``stop``. A stretch is dropped once it has been read to its end."""
        start = self._start_of_stretch()
        if start is None:
            return b""
        stretch = self._stretches[start]
        if stop >= start + len(stretch):
            del self._stretches[start]
        return stretch[self._position - start : stop - start]

    def _fetch(self, stop: int) -> bytes:
        """Return the bytes from here towards ``stop``, by one request that ends before the next held stretch."""
        unread = self._bytes_fetched - self._bytes_read
        earned = _FREE_BYTES + int(_UNREAD_SHARE * self._bytes_read) - unread
        ahead = min(max(earned, 0), _AHEAD_BYTES)
        later_starts = [start for start in self._stretches if start > self._position]
        end = min([stop + ahead, self._size, *later_starts])
        fetched = _retried(partial(self._range, self._position, end), self._path)
        self._bytes_fetched += len(fetched)
        wanted = stop - self._position
        if len(fetched) > wanted:
            self._hold(stop, fetched[wanted:])
        return fetched[:wanted]

    def _range(self, start: int, stop: int) -> bytes:
        self._file.seek(start)
        return bytes(self._file.read(stop - start))

    def _hold(self, start: int, stretch: bytes) -> None:
        self._stretches[start] = stretch
        while len(self._stretches) > _MOST_STRETCHES or sum(map(len, self._stretches.values())) > _HELD_BYTES:
            del self._stretches[next(iter(self._stretches))]


class RemoteFileSystem:
    """An fsspec file system whose failed questions are asked again, and whose files fetch little more than is read."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._inner,)

    def _ask(self, method: str, path: str, **options: Any) -> Any:
        return _retried(partial(getattr(self._inner, method), path, **options), path)

    def info(self, path: str) -> dict[str, Any]:
        return self._ask("info", path)

    def exists(self, path: str) -> bool:
        return self._ask("exists", path)

    def isfile(self, path: str) -> bool:
        try:
            return self.info(path)["type"] == "file"
        except FileNotFoundError:
            return False

    def isdir(self, path: str) -> bool:
        return self._ask("isdir", path)

    def size(self, path: str) -> int:
        return self._ask("size", path)

    def du(self, path: str) -> int:
        return self._ask("du", path)

    def ls(self, path: str, **options: Any) -> Any:
        return self._ask("ls", path, **options)

    def find(self, path: str, **options: Any) -> Any:
        return self._ask("find", path, **options)

    def glob(self, path: str) -> list[str]:
        return self._ask("glob", path)

    def cat_file(self, path: str, **options: Any) -> bytes:
        return self._ask("cat_file", path, **options)

    def open(self, path: str, mode: str = "rb", compression: str | None = None, **options: Any) -> Any:
        if mode != "rb":
            return self._inner.open(path, mode, compression=compression, **options)
        file = self._ask("open", path, mode=mode, **{"cache_type": "none", **options})
        # Other files are in memory or on the disk, or are streams of unknown length.
        if isinstance(file, AbstractBufferedFile) and file.seekable() and file.size is not None:
            file = ReadAheadFile(file, path)
        return compr[get_compression(path, compression)](file, mode="r")

"""Opening a file of text that may be compressed."""

import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
from fsspec.compression import compr, register_compression
from fsspec.utils import infer_compression

from krr_dask._data.location import Location
from krr_dask._tables.formats import suffix_of
from krr_dask.errors import InputError


class _ArrowReader(io.BufferedReader):
    """A buffered reader of a file that one of Arrow's codecs decompresses."""

    def __init__(self, file: Any, codec: str) -> None:
        super().__init__(pa.CompressedInputStream(file, codec))
        #: The compressed file, under the name that gzip gives it.
        self.fileobj = file


def _open_with_arrow(file: Any, mode: str, codec: str) -> Any:
    return _ArrowReader(file, codec) if "r" in mode else pa.CompressedOutputStream(file, codec)


# fsspec knows these only if a package is installed for each, and Arrow always has them.
for _codec, _suffix in (("zstd", "zst"), ("lz4", "lz4")):
    if _codec not in compr:
        register_compression(_codec, partial(_open_with_arrow, codec=_codec), _suffix)


@contextmanager
def unpacked(location: Location) -> Iterator[Any]:
    try:
        with location.fs.open(location.url, "rb", compression=infer_compression(location.url)) as file:
            yield file
    except (EOFError, OSError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):
            raise
        raise InputError(f"Cannot read {location} ({error}). It may be cut short; copy it again.") from error


def require_one_member(location: Location) -> None:
    """Refuse a zip archive of several data files, of which fsspec would read just the first."""
    if infer_compression(location.url) == "zip":
        with unpacked(location), location.fs.open(location.url, "rb") as file:
            names = [name for name in zipfile.ZipFile(file).namelist() if not name.startswith("__MACOSX/")]
        if any(suffix_of(Location(name)) in ("csv", "tsv", suffix_of(Location(names[0]))) for name in names[1:]):
            raise InputError(f"{location} holds several files ({', '.join(names[:3])}). Unpack it first.")

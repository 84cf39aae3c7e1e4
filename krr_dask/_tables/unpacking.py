"""Opening a file of text that may be compressed."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fsspec.utils import infer_compression

from krr_dask._data.location import Location
from krr_dask._tables.formats import suffix_of
from krr_dask.errors import InputError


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
    """fsspec would read the first file of a zip archive, and ignore the others."""
    if infer_compression(location.url) == "zip":
        with unpacked(location), location.fs.open(location.url, "rb") as file:
            names = [name for name in zipfile.ZipFile(file).namelist() if not name.startswith("__MACOSX/")]
        if any(suffix_of(Location(name)) in ("csv", "tsv", suffix_of(Location(names[0]))) for name in names[1:]):
            raise InputError(f"{location} holds several files ({', '.join(names[:3])}). Unpack it first.")

"""An archive of dense arrays from ``numpy.savez`` as a table."""

import struct
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from krr_dask._data.location import Location
from krr_dask._tables.array_group import ArrayGroup, Member, Read
from krr_dask._tables.binary import NpyArray, SparseFile, TypedFile
from krr_dask.errors import InputError

#: The part of a zip member's header that has a fixed size. It ends with the sizes of the two parts that follow.
_ZIP_HEADER = struct.Struct("<26xHH")


class NpzFile(ArrayGroup):
    """A ``.npz`` archive whose arrays are the columns."""

    kind = "a .npz archive"

    def _listed(self) -> dict[str, Member]:
        self._arrays: dict[str, NpyArray] = {}
        self._packed: set[str] = set()
        members = {}
        with self._open() as file, zipfile.ZipFile(file) as archive:
            for entry in (entry for entry in archive.infolist() if entry.filename.endswith(".npy")):
                with archive.open(entry) as member:
                    key = entry.filename.removesuffix(".npy")
                    array = NpyArray.at(member)
                chunks = (1, *array.shape[1:])
                if entry.compress_type == zipfile.ZIP_STORED:  # read in place, since zipfile seeks by reading
                    file.seek(entry.header_offset)
                    above = sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))) + file.tell()
                    array = replace(array, start=above + array.start)
                else:
                    self._packed.add(key)
                    # Every pass unpacks all the columns, so each should take as many rows as there is room for.
                    chunks = (max(array.shape[0], 1), 1) if array.by_column else chunks
                self._arrays[key] = array
                members[key] = Member(array.shape, array.dtype, chunks)
        return members

    def entry_rows(self, names: Sequence[str]) -> Sequence[int]:
        return () if self._packed.intersection(self._named(names)) else super().entry_rows(names)

    def _check(self, key: str, place: str) -> None:
        if self._arrays[key].dtype.hasobject:
            raise InputError(
                f"{place} holds Python objects, which are never loaded. Save numbers, or text with astype(str), or "
                "list it under data.exclude."
            )

    @contextmanager
    def _opened(self, keys: Sequence[str]) -> Iterator[list[Read]]:
        with self._open() as file, zipfile.ZipFile(file) as archive, ExitStack() as stack:
            sources = (stack.enter_context(archive.open(f"{key}.npy")) if key in self._packed else file for key in keys)
            yield [partial(self._arrays[key].rows, source) for key, source in zip(keys, sources, strict=True)]


def open_npz(location: Location, spare: float) -> TypedFile:
    """Open an archive as dense arrays, or as a sparse matrix if SciPy saved it."""
    archive = NpzFile(location, spare)
    return SparseFile(location, spare) if {"format", "shape"} <= archive._arrays.keys() else archive

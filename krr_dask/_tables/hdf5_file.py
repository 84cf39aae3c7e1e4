"""An HDF5 file as a table. A dataset in a group is named by its path, such as ``train/X``."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from krr_dask._data.cf_encoding import ENCODING_KEYS, default_fill, encoding_in
from krr_dask._data.zarr_input import warn_of_absence
from krr_dask._tables.array_group import ArrayGroup, Member, Read
from krr_dask._tables.file import note
from krr_dask._types import Array
from krr_dask.errors import InputError

#: What stands in the header for a link that is not followed.
_UNKNOWN = Member((0,), np.dtype(float), (1,))
#: HDF5 itself follows no more soft links in one path.
_MOST_LINKS = 16


class _LinkError(Exception):
    """A link is not followed. The message goes on from its name."""


def _attribute(value: Any) -> Any:
    """Return an attribute as a plain value. HDF5 often keeps one number as an array, and text as bytes."""
    value = np.ravel(value)[0] if np.size(value) == 1 else value
    return value.decode() if isinstance(value, bytes) else value


def _member(dataset: Any, netcdf: bool) -> Member:
    """Describe a dataset.

    A NetCDF-4 file that is too old to say that it is one is known by NetCDF's default fill value.
    """
    attributes = {key: _attribute(dataset.attrs[key]) for key in ENCODING_KEYS if key in dataset.attrs}
    fill_value = default_fill(dataset.dtype)
    netcdf = netcdf or (fill_value is not None and dataset.fillvalue == fill_value)
    chunks = dataset.chunks or (1, *dataset.shape[1:])
    return Member(dataset.shape, dataset.dtype, chunks, encoding_in(attributes, dataset.dtype, netcdf))


def _followed(group: Any, path: str, links: int = 0) -> Any:
    """Return the group or dataset at a path. No other file is opened on the way."""
    import h5py

    node = group.file["/"] if path.startswith("/") else group
    for name in (name for name in path.split("/") if name not in ("", ".")):
        link = node.get(name, getlink=True) if isinstance(node, h5py.Group) else None
        if link is None or links > _MOST_LINKS:
            raise _LinkError("is a link that leads nowhere. Mend it")
        if isinstance(link, h5py.ExternalLink):
            raise _LinkError(f"is a link to {link.path} in another file, {link.filename}. Copy it into this one")
        node = _followed(node, link.path, links + 1) if isinstance(link, h5py.SoftLink) else node[name]
    return node


def _rows(dataset: Any, start: int, stop: int) -> Array:
    return dataset[start:stop]


class Hdf5File(ArrayGroup):
    """An HDF5 file, in which a dataset is a column under each name that leads to it."""

    kind = "HDF5"

    @contextmanager
    def _root(self) -> Iterator[Any]:
        import h5py

        with ExitStack() as stack:
            source = self.location.url if self.location.local else stack.enter_context(self._open())
            # Each chunk is read once, so the cache has one slot. Without any, HDF5 reads a few values at a time.
            yield stack.enter_context(h5py.File(source, "r", rdcc_nslots=1, rdcc_nbytes=int(self._spare)))

    def _datasets(self, group: Any, prefix: str = "", above: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
        """Yield each path below a group, with its dataset. HDF5's walk passes over all but the first hard link."""
        import h5py

        for name in sorted(group):
            try:
                node = _followed(group, name)
            except _LinkError as error:
                self._unfollowed[prefix + name] = str(error)
                continue
            if "pandas_type" in node.attrs:
                raise InputError(
                    f"{self.location} is in the layout of pandas' to_hdf, which holds pickles and is never loaded. "
                    "Save the frame with to_parquet."
                )
            if isinstance(node, h5py.Dataset) and node.shape:
                yield prefix + name, node
            elif isinstance(node, h5py.Group) and node not in (*above, group):  # no loop
                yield from self._datasets(node, f"{prefix}{name}/", (*above, group))

    def _listed(self) -> dict[str, Member]:
        #: Why each link that is not followed cannot be read.
        self._unfollowed: dict[str, str] = {}
        #: The first path that leads to each path's dataset.
        self._first_paths: dict[str, str] = {}
        members = {}
        paths: dict[Any, str] = {}
        with self._root() as root:
            netcdf = "_NCProperties" in root.attrs
            for path, dataset in self._datasets(root["/"]):
                members[path] = _member(dataset, netcdf)
                self._first_paths[path] = paths.setdefault(dataset.id, path)
        return members | dict.fromkeys(self._unfollowed, _UNKNOWN)

    def require(self, names: Sequence[str]) -> None:
        used: dict[str, str] = {}
        for key in self._named(names):
            if key in self._unfollowed:
                raise InputError(f"{key} in {self.location} {self._unfollowed[key]}, or list it under data.exclude.")
            other = used.setdefault(self._first_paths[key], key)
            if other != key and not {other, key} <= self._checked:
                note(f"{other} and {key} in {self.location} are one dataset. List one of them under data.exclude.")
        super().require(names)

    def _check_all(self, keys: Sequence[str]) -> None:
        super()._check_all(keys)
        with self._root() as root:
            for key in keys:
                self._check_storage(key, root[key])

    def _check_storage(self, key: str, dataset: Any) -> None:
        """Raise if the values are not in this file, and warn if some may never have been written."""
        import h5py

        place = f"{key} in {self.location}"
        if dataset.is_virtual or dataset.external:  # neither a change nor a loss of them would be noticed
            raise InputError(f"The values of {place} lie in other files. Name those with a pattern such as '*.h5'.")
        absent = 0
        total = 1
        if dataset.chunks:
            total = math.prod(math.ceil(size / step) for size, step in zip(dataset.shape, dataset.chunks, strict=True))
            absent = total - dataset.id.get_num_chunks()
        elif dataset.size and not dataset.id.get_storage_size():
            absent = 1
        if warn_of_absence(absent, total, place, dataset.fillvalue):
            return
        if dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED:
            self._warn_of_fill_values(key, partial(_rows, dataset), dataset.fillvalue)

    @contextmanager
    def _opened(self, keys: Sequence[str]) -> Iterator[list[Read]]:
        with self._root() as root:
            yield [partial(_rows, root[key]) for key in keys]

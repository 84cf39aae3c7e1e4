"""An HDF5 file as a table. A dataset in a group is named by its path, such as ``train/X``."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from krr_dask._data.zarr_input import ENCODING_KEYS, encoding_in, warn_of_absence
from krr_dask._tables.array_group import ArrayGroup, Member, Read
from krr_dask._types import Array
from krr_dask.errors import InputError


def _attribute(value: Any) -> Any:
    """HDF5 often keeps one number as an array, and text as bytes."""
    value = np.ravel(value)[0] if np.size(value) == 1 else value
    return value.decode() if isinstance(value, bytes) else value


def _member(dataset: Any) -> Member:
    attributes = {key: _attribute(dataset.attrs[key]) for key in ENCODING_KEYS if key in dataset.attrs}
    encoding = encoding_in(attributes) if dataset.dtype.kind in "iuf" else {}
    return Member(dataset.shape, dataset.dtype, dataset.chunks or (1, *dataset.shape[1:]), encoding)


def _rows(dataset: Any, start: int, stop: int) -> Array:
    return dataset[start:stop]


class Hdf5File(ArrayGroup):
    kind = "HDF5"

    @contextmanager
    def _root(self) -> Iterator[Any]:
        import h5py

        with ExitStack() as stack:
            source = self.location.url if self.location.local else stack.enter_context(self._open())
            # Each chunk is read once, so the cache has one slot. Without any, HDF5 reads a few values at a time.
            yield stack.enter_context(h5py.File(source, "r", rdcc_nslots=1, rdcc_nbytes=int(self._spare)))

    def _listed(self) -> dict[str, Member]:
        import h5py

        members = {}

        def visit(path: str, node: Any) -> None:
            if "pandas_type" in node.attrs:
                raise InputError(
                    f"{self.location} is in the layout of pandas' to_hdf, which holds pickles and is never loaded. "
                    "Save the frame with to_parquet."
                )
            if isinstance(node, h5py.Dataset) and node.shape:
                members[path] = _member(node)

        with self._root() as root:
            root.visititems(visit)
        return members

    def _check(self, key: str, place: str) -> None:
        super()._check(key, place)
        with self._root() as root:
            dataset = root[key]
            if dataset.is_virtual or dataset.external:  # neither a change nor a loss of them would be noticed
                raise InputError(f"The values of {place} lie in other files. Name those with a pattern such as '*.h5'.")
            if dataset.chunks:
                total = math.prod(-(-size // step) for size, step in zip(dataset.shape, dataset.chunks, strict=True))
                warn_of_absence(total - dataset.id.get_num_chunks(), total, place, dataset.fillvalue)
            elif dataset.size and not dataset.id.get_storage_size():
                warn_of_absence(1, 1, place, dataset.fillvalue)

    @contextmanager
    def _opened(self, keys: Sequence[str]) -> Iterator[list[Read]]:
        with self._root() as root:
            yield [partial(_rows, root[key]) for key in keys]

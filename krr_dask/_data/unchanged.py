"""Telling whether a block that is read again still holds the same rows."""

import functools
from typing import Any

import numpy as np
from scipy import sparse

from krr_dask._types import Array
from krr_dask.errors import InputError


def signature(block: Any) -> Array:
    """Return a few numbers that follow a block's values and their order, but not their last digits.

    A checksum would not do: another processor, or number of BLAS threads, rounds the same work differently.
    """
    values = np.asarray(block.tocsr().data if sparse.issparse(block) else block)
    if values.size == 0:
        return np.array([block.shape[0], 0.0, 0.0])
    if values.dtype.kind not in "biuf":
        import pandas as pd

        values = pd.util.hash_array(values.ravel().astype(object)) / 2.0**64
    values = values.reshape(len(values), -1)
    rows, columns = (np.cos(np.arange(size) ** 2.0) for size in values.shape)
    with np.errstate(all="ignore"):
        norms = np.sqrt(np.einsum("ij,ij->j", values, values, dtype=float, casting="unsafe")) + 1e-300
        order = np.einsum("i,ij->j", rows, values, dtype=float, casting="unsafe") / norms
        return np.array([block.shape[0], *(np.stack([order, np.log(norms)]) @ (2 + columns) / len(columns) ** 0.5)])


def same(first: Array, second: Array) -> bool:
    return np.allclose(first, second, rtol=0, atol=1e-4, equal_nan=True)


@functools.lru_cache(maxsize=1 << 15)
def _first_reading(place: tuple[str, int]) -> list[Array]:
    """Return the list in which this process keeps the first signature that it saw at a place."""
    return []


def unchanged(block: Any, name: str, place: tuple[str, int], expected: Array | None = None) -> Any:
    """Return the block, or raise if it lacks the ``expected`` signature.

    By default, that is the first one that this process saw at ``place``.
    """
    found = signature(block)
    if expected is None:
        seen = _first_reading(place)
        seen.append(found)
        del seen[1:]
        expected = seen[0]
    if not same(found, expected):
        raise InputError(
            f"The rows of {name} changed between two readings: its files were rewritten, or it is computed with "
            "random numbers. Call persist() on it, or save it and pass the saved copy."
        )
    return block

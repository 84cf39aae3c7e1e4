"""Compiles a loop with Numba, and keeps the machine code on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from krr_dask._tiles import vectors

_VECTORS_DIGEST = hashlib.sha256(Path(vectors.__file__).read_bytes()).hexdigest()[:8]


def compiled(function: Callable[..., Any]) -> Any:
    # Numba's cache watches only the loop's file; the name ties each entry to the intrinsics as well.
    function.__qualname__ += f"_{_VECTORS_DIGEST}"
    try:
        return numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:  # no folder is writable
        return numba.njit(function, nogil=True, error_model="numpy")

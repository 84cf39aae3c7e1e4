"""BLAS threads: one while Dask supplies the parallelism, and all for the driver's own factorisations."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import scipy.linalg  # noqa: F401 - SciPy loads its own OpenBLAS, which the controller has to find
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_holders = 0
_limiter: Any = None


@functools.cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def serial_blas() -> Iterator[None]:
    """One BLAS thread. The limit is process-wide, so it lasts until the last thread that asked has left."""
    global _holders, _limiter
    with _lock:
        if _holders == 0:
            _limiter = _blas().limit(limits=1)
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if _holders == 0:
                _limiter.restore_original_limits()


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """``count`` BLAS threads for one large operation."""
    with serial_blas(), _blas().limit(limits=count):
        yield

"""BLAS threads: one while Dask supplies the parallelism, and all for the driver's own factorisations."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import psutil
import scipy.linalg  # noqa: F401 - SciPy loads its own OpenBLAS, which the controller has to find
from dask.system import CPU_COUNT
from threadpoolctl import ThreadpoolController

_WRITTEN_BY_NANNY = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_VARIABLES = (*_WRITTEN_BY_NANNY, "BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "NUMBA_NUM_THREADS")
#: The OpenBLAS in NumPy's wheels starts no more threads than this.
_OPENBLAS_THREADS = 64


def _nanny_has_run() -> bool:
    """Tell whether Dask's Nanny has put its workers' variables, thread limits too, in this process's environment."""
    marks = {"MALLOC_TRIM_THRESHOLD_", "PYTHONHASHSEED"}
    return marks <= os.environ.keys() and not marks <= psutil.Process().environ().keys()


def _unlimited(library: Any) -> int:
    """Return a library's threads when nobody has limited them. Only OpenBLAS is known to take every core."""
    if library.internal_api == "openblas" and library.threading_layer != "disabled" and not _nanny_has_run():
        return int(min(CPU_COUNT, _OPENBLAS_THREADS))
    return int(library.num_threads)


_LIBRARIES = ThreadpoolController().select(user_api="blas").lib_controllers
_UNLIMITED = [_unlimited(library) for library in _LIBRARIES]
_lock = threading.Lock()
#: What each caller now inside asked for, and the libraries' threads before the first came.
_requests: list[int | None] = []
_outside: list[int] = []


def thread_limit() -> int:
    """Return the least limit that threadpoolctl or the environment puts on this process, or else its cores."""
    with _lock:
        counts = _outside if _requests else [library.num_threads for library in _LIBRARIES]
        limits = [count for count, usual in zip(counts, _UNLIMITED, strict=True) if count < usual]
    given = {name: os.environ.get(name, "") for name in _VARIABLES}
    if _nanny_has_run():
        at_start = psutil.Process().environ()
        given |= {name: at_start.get(name, "") for name in _WRITTEN_BY_NANNY if given[name] == "1"}
    outermost = (value.partition(",")[0].strip() for value in given.values())  # OpenMP takes one for each level
    return min([CPU_COUNT, *limits, *(int(value) for value in outermost if value.isdecimal() and int(value))])


def _set_threads(library: Any, count: int) -> None:
    # Recent threadpoolctl ignores all but the first thread that set OpenBLAS's count. Ours take turns under the lock.
    release = getattr(library, "clear_controlling_thread", lambda force: None)
    release(force=True)
    library.set_num_threads(count)
    release(force=True)


def _apply() -> None:
    """Give each library the least count that is requested, or the count it had once no request is left."""
    least = min((count for count in _requests if count), default=1)
    for library, before in zip(_LIBRARIES, _outside, strict=True):
        wanted = least if _requests else before
        if library.num_threads != wanted:
            _set_threads(library, wanted)


@contextmanager
def _requesting(count: int | None) -> Iterator[None]:
    """Hold a request for a number of BLAS threads.

    The setting is process-wide, so the least request holds: a large factorisation is safe only on one thread.
    """
    with _lock:
        if not _requests:
            _outside[:] = [library.num_threads for library in _LIBRARIES]
        _requests.append(count)
        _apply()
    try:
        yield
    finally:
        with _lock:
            _requests.remove(count)
            _apply()


def serial_blas() -> AbstractContextManager[None]:
    """Keep BLAS to one thread outside ``blas_threads``, until the last thread that asked has left."""
    return _requesting(None)


def blas_threads(count: int) -> AbstractContextManager[None]:
    """Allow BLAS at most ``count`` threads for one large operation."""
    return _requesting(count)

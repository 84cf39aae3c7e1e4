"""Compiles a loop with Numba, and keeps the machine code on disk where many processes may share it."""

import hashlib
import inspect
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from krr_dask._tiles import vectors
from krr_dask._tiles.internals import PROCESSOR, moves_explained

with moves_explained():
    from numba import __version__, njit
    from numba.core.serialize import dumps

#: The files whose compiled functions others may call.
_SHARED_FILES = ("vectors.py", "loops.py", "warps.py", "place_sums.py")
#: Numba's cache watches only the loop's own file, and has one index for all processors and versions.
_SHARED_CODE = b"".join(Path(vectors.__file__).with_name(name).read_bytes() for name in _SHARED_FILES)
_SUFFIX = hashlib.sha256(_SHARED_CODE + repr((PROCESSOR, __version__)).encode()).hexdigest()[:12]


class _CheckedFiles:
    """Numba's index and data files, where anything but the very code that was asked for is a miss.

    Two processes that save at once can leave the index of one pointing to the code of the other, and Numba would
    run it. So each entry carries its key, and a checksum of its code and source.
    """

    def __init__(self, files: Any, source: bytes) -> None:
        self._files = files
        self._source = source
        self.flush = files.flush

    def _checksum(self, code: bytes) -> bytes:
        return hashlib.sha256(self._source + code).digest()

    def load(self, key: Any) -> Any:
        with suppress(Exception):  # a damaged pickle can raise anything
            saved_key, checksum, code = self._files.load(key)
            if saved_key == key and checksum == self._checksum(code):
                return pickle.loads(code)
        return None

    def save(self, key: Any, data: Any) -> None:
        code = dumps(data)
        entry = (key, self._checksum(code), code)
        with suppress(OSError):  # a full disk only costs the next process a compilation
            try:
                self._files.save(key, entry)
            except Exception:  # saving reads the index, which may be damaged
                self.flush()
                self._files.save(key, entry)


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function with Numba, without the GIL, and cache it on disk if some folder is writable."""
    function.__qualname__ += f"_{_SUFFIX}"
    try:
        loop: Any = njit(function, nogil=True, cache=True, error_model="numpy", **options)
    except RuntimeError:  # no folder is writable
        return njit(function, nogil=True, error_model="numpy", **options)
    if loop is not function:  # as it is under NUMBA_DISABLE_JIT
        with moves_explained():
            source = Path(inspect.getfile(function)).read_bytes()
            loop._cache._cache_file = _CheckedFiles(loop._cache._cache_file, source)
    return loop


def compiled_in_place(function: Callable[..., Any], **options: Any) -> Any:
    """Compile a function that neither makes nor returns an array, without the counting of references to arrays.

    That counting takes atomic instructions at every call, which in a short inner loop are a sixth of the time.
    """
    return compiled(function, _nrt=False, **options)


def compiled_for_sums(function: Callable[..., Any]) -> Any:
    """Compile in place a function whose sums may be taken in any order, so that they can use vector instructions."""
    return compiled_in_place(function, fastmath={"reassoc", "contract"})

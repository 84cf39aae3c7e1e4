"""The parts of Numba and llvmlite that the loops use though no release promises to keep them."""

import importlib.metadata
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager

from krr_dask.errors import KrrDaskError

#: Not touched until a loop is compiled, when Numba would bury the cause in pages of typing errors.
_USED_LATER = (
    "llvmlite.ir:IRBuilder.shuffle_vector",
    "llvmlite.ir:Type.as_pointer",
    "llvmlite.ir:Undefined",
    "llvmlite.ir:VectorType",
    "numba.core.base:BaseContext.cast",
    "numba.core.base:BaseContext.get_constant",
    "numba.core.base:BaseContext.get_value_type",
    "numba.core.base:BaseContext.make_array",
    "numba.core.caching:IndexDataCacheFile.load",
    "numba.core.caching:IndexDataCacheFile.save",
    "numba.core.cgutils:get_or_insert_function",
    "numba.core.options:DefaultOptions._nrt",
)


@contextmanager
def moves_explained() -> Iterator[None]:
    """Turn the errors that a change inside Numba would cause into one that says which release to install."""
    try:
        yield
    except (ImportError, AttributeError, TypeError, IndexError) as error:
        found = " with ".join(f"{name} {importlib.metadata.version(name)}" for name in ("numba", "llvmlite"))
        raise KrrDaskError(
            f"krr_dask cannot compile its loops with {found} ({error}). Upgrade krr_dask, or install a Numba "
            "that it was tested with: pip install 'numba>=0.61,<0.69'."
        ) from error


with moves_explained():
    from numba.core.registry import cpu_target

    #: The processor that Numba compiles for: its triple, name and features.
    PROCESSOR = cpu_target.target_context.codegen().magic_tuple()
    FEATURES = PROCESSOR[2].split(",")
    for _name in _USED_LATER:
        pkgutil.resolve_name(_name)

"""The kernel matrix as a lazy Dask array."""

from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from krr_dask._data import named
from krr_dask._data.aligned import aligned
from krr_dask._data.arrays import dask_rows, is_lazy, opened, sized
from krr_dask._data.rows import as_float, unmasked
from krr_dask._estimators.signatures import KernelChoice
from krr_dask._linalg.threads import serial_blas
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError
from krr_dask.kernels._binding import bind
from krr_dask.kernels._bound import BoundKernel, Space
from krr_dask.kernels._composed import by_position, finder
from krr_dask.kernels._named import family, make_kernel, warn_of_idle_arguments

if TYPE_CHECKING:
    import dask.array


def _matrix(X: Any, name: str) -> Any:
    X = opened(named.bare(X), name)
    if not is_lazy(X):
        return check_array(X, accept_sparse="csr", input_name=name)
    if X.ndim != 2:
        raise InputError(f"{name} must have the shape (rows, features); got {X.ndim} dimension(s).")
    return aligned({name: X}, {name: named.floats})[name] if named.is_dask_frame(X) else sized(X)


def _blocked(X: Any, rows: int) -> Any:
    import dask.array as da

    if is_lazy(X):
        return dask_rows(X, rows).rechunk((rows, -1))
    return da.from_array(X, chunks=(rows, -1), asarray=not sparse.issparse(X))


def _tile(X: Matrix, Z: Matrix, kernel: BoundKernel) -> Array:
    X, Z = (as_float(check_array(unmasked(block), accept_sparse="csr", input_name="X")) for block in (X, Z))
    with serial_blas():
        return kernel.tile(X, Z).matrix()


def kernel_matrix(
    X: Any, Z: Any = None, kernel: KernelChoice = "rbf", *, chunks: int | tuple[int, int] = 2048, **parameters: Any
) -> "dask.array.Array":
    """Return the matrix of k(X[i], Z[j]) as a lazy Dask array. Nothing is computed until a block is asked for.

    Parameters
    ----------
    X, Z : NumPy, pandas, polars, xarray, SciPy sparse, Dask or Zarr, of shape (rows, features)
        Z defaults to X. Named columns are matched to X's.
    kernel : str, krr_dask.kernels.Kernel or callable, default='rbf'
        As for :class:`KernelRidge`, except ``"precomputed"``.
    chunks : int or (int, int), default=2048
        Rows and columns in a block, which takes 8 bytes for each entry.
    **parameters
        ``gamma``, ``degree``, ``coef0``, ``kernel_params``, ``length_scale`` and ``nu``.

    Returns
    -------
    dask.array.Array of shape (len(X), len(Z)), float64

    Examples
    --------
    >>> import numpy as np
    >>> from krr_dask import kernel_matrix
    >>> K = kernel_matrix(np.arange(1000.0)[:, None], gamma=1.0, chunks=100)
    >>> K.shape
    (1000, 1000)
    >>> K[0, :3].compute().round(2).tolist()
    [1.0, 0.37, 0.02]
    """
    import dask.array as da

    sizes = chunks if isinstance(chunks, tuple) else (chunks, chunks)
    if len(sizes) != 2 or not all(isinstance(size, Integral) and size > 0 for size in sizes):
        raise InputError(f"chunks must be a positive integer, or a pair of them; got {chunks!r}.")
    if family(kernel).precomputed:
        raise InputError("A precomputed kernel is already the matrix. Use dask.array.from_array on it.")
    X = named.received(X, "X")
    names = named.column_names(X)
    owner = "the columns of X"
    Z = named.columns_like(Z, names, named.dims(X), "Z", owner)
    if (scale := parameters.get("length_scale")) is not None:
        parameters["length_scale"] = named.vector(scale, names, "length_scale", owner)
    X = _matrix(X, "X")
    left = _blocked(X, sizes[0])
    right = _blocked(X if Z is None else _matrix(Z, "Z"), sizes[1])
    if left.shape[1] != right.shape[1]:
        raise InputError(f"X has {left.shape[1]} features but Z has {right.shape[1]}; they must have the same.")
    features = left.shape[1]
    located = by_position(kernel, features, finder(names))
    bound = bind(make_kernel(located, features, **parameters), Space(features))
    warn_of_idle_arguments(kernel, parameters)
    return da.blockwise(
        _tile, "ij", left, "ik", right, "jk", kernel=bound, concatenate=True, align_arrays=False, meta=np.empty((0, 0))
    )

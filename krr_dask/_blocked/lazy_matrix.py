"""The kernel matrix as a lazy Dask array."""

from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from krr_dask._data.arrays import dask_rows, is_lazy
from krr_dask._data.rows import as_float
from krr_dask._linalg.threads import serial_blas
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError
from krr_dask.kernels import Kernel
from krr_dask.kernels._named import make_kernel


def _blocked(X: Any, name: str, rows: int) -> Any:
    import dask.array as da

    if is_lazy(X):
        X = dask_rows(X, rows)
        if X.ndim != 2:
            raise InputError(f"{name} must have the shape (rows, features); got {X.shape}.")
        return X.rechunk((rows, -1))
    X = check_array(X, accept_sparse="csr", input_name=name)
    return da.from_array(X, chunks=(rows, -1), asarray=not sparse.issparse(X))


def _tile(X: Matrix, Z: Matrix, kernel: Kernel) -> Array:
    X, Z = (as_float(check_array(block, accept_sparse="csr", input_name="X")) for block in (X, Z))
    with serial_blas():
        return kernel._tile(X, Z).matrix()


def kernel_matrix(
    X: Any, Z: Any = None, kernel: Any = "rbf", *, chunks: int | tuple[int, int] = 2048, **parameters: Any
) -> Any:
    """The matrix of k(X[i], Z[j]) as a lazy Dask array. Nothing is computed until a block is asked for.

    Parameters
    ----------
    X, Z : NumPy, pandas, SciPy sparse, Dask or Zarr, of shape (rows, features)
        Z defaults to X.
    kernel : str, Kernel or callable
        As for :class:`KernelRidge`, except ``"precomputed"``.
    chunks : int or (int, int)
        Rows and columns in a block, which takes 8 bytes for each entry.
    **parameters
        ``gamma``, ``degree``, ``coef0``, ``kernel_params``, ``length_scale`` and ``nu``.

    Returns
    -------
    dask.array.Array of shape (len(X), len(Z)), float64
    """
    import dask.array as da

    sizes = chunks if isinstance(chunks, tuple) else (chunks, chunks)
    if len(sizes) != 2 or not all(isinstance(size, Integral) and size > 0 for size in sizes):
        raise InputError(f"chunks must be a positive integer, or a pair of them; got {chunks!r}.")
    if kernel == "precomputed":
        raise InputError("A precomputed kernel is already the matrix. Use dask.array.from_array on it.")
    if hasattr(X, "columns") and hasattr(Z, "columns") and list(X.columns) != list(Z.columns):
        raise InputError("X and Z have different columns, or the same in another order. Use Z[X.columns].")
    left, right = _blocked(X, "X", sizes[0]), _blocked(X if Z is None else Z, "Z", sizes[1])
    if left.shape[1] != right.shape[1]:
        raise InputError(f"X has {left.shape[1]} features but Z has {right.shape[1]}; they must have the same.")
    made = make_kernel(kernel, left.shape[1], **parameters)
    return da.blockwise(
        _tile, "ij", left, "ik", right, "jk", kernel=made, concatenate=True, align_arrays=False, meta=np.empty((0, 0))
    )

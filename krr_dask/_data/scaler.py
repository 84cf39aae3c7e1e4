"""Standardising features."""

from dataclasses import dataclass

from scipy import sparse

from krr_dask._types import Array, Matrix


@dataclass(frozen=True)
class Scaler:
    """The map ``(X - mean) / scale``. Sparse features stay sparse if the mean is zero."""

    mean: Array
    scale: Array

    def apply(self, X: Matrix) -> Matrix:
        if sparse.issparse(X):
            if not self.mean.any():
                return sparse.csr_matrix(X @ sparse.diags(1 / self.scale))
            X = X.toarray()
        return (X - self.mean) / self.scale

    def back(self, X: Array, gradients: Array) -> Array:
        """Convert gradients with respect to the scaled features into gradients with respect to X."""
        return gradients / self.scale

"""The span of a few columns, some of which may depend on the others."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from krr_dask._types import Array

#: A column that the others explain to this share of its norm adds nothing.
_DEPENDENT = 1e-9


@dataclass(frozen=True)
class Span:
    """An orthonormal basis of some columns' span, and the matrix that makes it from them."""

    #: The basis equals ``columns @ mixer``.
    basis: Array
    mixer: Array

    @classmethod
    def of(cls, columns: Array) -> "Span":
        """Orthonormalise the columns by Gram-Schmidt, run twice. A column that depends on earlier ones is dropped."""
        kept = list[int]()
        mixer = np.zeros((columns.shape[1], 0))
        basis = np.empty(columns.shape, order="F")
        triangle = np.zeros((columns.shape[1],) * 2)
        for number, column in enumerate(columns.T):
            at = len(kept)
            known = basis[:, :at]
            rest = column
            triangle[:, at] = 0
            for _ in range(2):  # once leaves rounding errors of the size of what it removes
                projection = rest @ known
                triangle[:at, at] += projection
                rest = rest - known @ projection
            norm = np.linalg.norm(rest)
            if norm > _DEPENDENT * np.linalg.norm(column):
                basis[:, at] = rest / norm
                triangle[at, at] = norm
                kept.append(number)
        count = len(kept)
        if count:
            mixer = np.zeros((columns.shape[1], count))
            mixer[kept] = scipy.linalg.solve_triangular(triangle[:count, :count], np.eye(count))
        return cls(basis[:, :count], mixer)

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    def without(self, vectors: Array) -> Array:
        """Return the vectors less their projection on the span."""
        return vectors - self.basis @ (self.basis.T @ vectors) if self.rank else vectors

    def coefficients(self, vectors: Array) -> Array:
        """Return the least-squares coefficients of the vectors in the original columns."""
        return self.mixer @ (self.basis.T @ vectors)

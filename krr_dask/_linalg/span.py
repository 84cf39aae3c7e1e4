"""The span of a few columns, some of which may depend on the others."""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from krr_dask._types import Array

#: A column that the others explain to this share of its norm adds nothing.
_DEPENDENT = 1e-9


@dataclass(frozen=True)
class Span:
    #: Orthonormal, and equal to ``columns @ mixer``.
    basis: Array
    mixer: Array

    @classmethod
    def of(cls, columns: Array) -> "Span":
        """Of dependent columns, the earlier ones are used."""
        kept, mixer = list[int](), np.zeros((columns.shape[1], 0))
        basis = np.empty(columns.shape, order="F")
        triangle = np.zeros((columns.shape[1],) * 2)
        for number, column in enumerate(columns.T):
            known, rest, at = basis[:, : len(kept)], column, len(kept)
            triangle[:, at] = 0
            for _ in range(2):  # once leaves rounding errors of the size of what it removes
                triangle[:at, at] += (part := rest @ known)
                rest = rest - known @ part
            if (norm := np.linalg.norm(rest)) > _DEPENDENT * np.linalg.norm(column):
                basis[:, at], triangle[at, at] = rest / norm, norm
                kept.append(number)
        if count := len(kept):
            mixer = np.zeros((columns.shape[1], count))
            mixer[kept] = scipy.linalg.solve_triangular(triangle[:count, :count], np.eye(count))
        return cls(basis[:, :count], mixer)

    @property
    def rank(self) -> int:
        return self.basis.shape[1]

    def without(self, vectors: Array) -> Array:
        return vectors - self.basis @ (self.basis.T @ vectors) if self.rank else vectors

    def coefficients(self, vectors: Array) -> Array:
        """Of the columns, by least squares."""
        return self.mixer @ (self.basis.T @ vectors)

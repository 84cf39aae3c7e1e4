"""The latent Gaussian-process deviation of a ridge model: ``sqrt(k(x, x) - k' (K + alpha / w)^-1 k)``."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from krr_dask._data.rows import dense, stack
from krr_dask._linalg.factor import EPSILON, shifted_cholesky, times_lower_transposed
from krr_dask._model.basis import KernelBasis
from krr_dask._model.model import Model, ModelKind
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError

#: Training rows that a cg model conditions each prediction on.
NEIGHBOURS = 256
#: Past this size the two m x m matrices of the posterior are not kept with a model.
MOST_COMPONENTS = 8192


def _explained(factor: Array, columns: Array) -> Array:
    solved = solve_triangular(factor, columns, lower=True, check_finite=False)
    return np.einsum("ij,ij->j", solved, solved)


class Posterior(ABC):
    """Prepared once for a model, then asked for blocks of rows."""

    def __init__(self, model: Model) -> None:
        self._model, self._kernel = model, model.kernel
        self._alphas, self._columns = np.unique(model.alpha, return_inverse=True)

    @abstractmethod
    def _variance(self, X: Matrix) -> Array:
        """One column for each distinct penalty."""

    def deviation(self, X: Matrix) -> Array:
        parts = [self._variance(X[rows]) for rows in spans(X.shape[0], 256)]
        return np.sqrt(np.maximum(np.concatenate([np.empty((0, len(self._alphas))), *parts]), 0))[:, self._columns]


class _Dense(Posterior):
    def __init__(self, model: Model, threads: int) -> None:
        super().__init__(model)
        assert isinstance(model.basis, KernelBasis)
        centers = model.basis.centers
        self._scale = np.sqrt(model.arrays["weights"])
        self._rows = stack([centers.block(number).X for number in range(len(centers.parts))])
        matrix = self._scaled(self._rows)
        matrix *= self._scale[:, None]
        self._factors = [shifted_cholesky(matrix, alpha, threads) for alpha in self._alphas]

    def _scaled(self, X: Matrix) -> Array:
        values = self._kernel.tile(X, self._rows).matrix()
        values *= self._scale
        return values

    def _variance(self, X: Matrix) -> Array:
        cross, prior = self._scaled(X).T, self._kernel.diagonal(X)
        return np.column_stack([prior - _explained(factor, cross) for factor in self._factors])


class _Nearest(Posterior):
    """Conditions on the most informative training rows only. Leaving rows out can only raise the variance."""

    def _neighbours(self, X: Matrix) -> tuple[Array, Array]:
        assert isinstance(self._model.basis, KernelBasis)
        centers, weights = self._model.basis.centers, self._model.arrays["weights"]
        scores, index = np.empty((X.shape[0], 0)), np.empty((X.shape[0], 0), np.intp)
        for number in range(len(centers.parts)):
            block = centers.block(number)
            for rows in spans(len(block), 4096):
                own, Z = block.index[rows], block.X[rows]
                # The variance that each row alone would explain.
                gain = weights[own] / (weights[own] * self._kernel.diagonal(Z) + self._alphas[0] + 1e-300)
                scores = np.hstack([scores, self._kernel.tile(X, Z).matrix() ** 2 * gain])
                index = np.hstack([index, np.broadcast_to(own, (X.shape[0], len(own)))])
                if scores.shape[1] > NEIGHBOURS:
                    best = np.argpartition(scores, -NEIGHBOURS, axis=1)[:, -NEIGHBOURS:]
                    scores, index = np.take_along_axis(scores, best, 1), np.take_along_axis(index, best, 1)
        wanted, positions = np.unique(index, return_inverse=True)
        return wanted, positions.reshape(index.shape)

    def _variance(self, X: Matrix) -> Array:
        assert isinstance(self._model.basis, KernelBasis)
        centers = self._model.basis.centers
        wanted, positions = self._neighbours(X)
        owners = np.searchsorted(centers.offsets, wanted, side="right") - 1
        near = stack([centers.block(i).X[wanted[owners == i] - centers.offsets[i]] for i in np.unique(owners)])
        scales = np.sqrt(self._model.arrays["weights"][wanted])
        X = sparse.csr_matrix(X) if sparse.issparse(near) else dense(X)
        out = np.repeat(self._kernel.diagonal(X)[:, None], len(self._alphas), axis=1)
        for row, own in enumerate(positions):
            Z, scale = near[own], scales[own]
            values = self._kernel.tile(stack([Z, X[row : row + 1]]), Z).matrix() * scale
            matrix = values[:-1] * scale[:, None]
            # Extra noise of the size of the rounding error keeps the bound on the safe side.
            floor = 8 * EPSILON * np.trace(matrix)
            for column, alpha in enumerate(self._alphas):
                out[row, column] -= _explained(shifted_cholesky(matrix, alpha + floor, 1), values[-1:].T)[0]
        return out


class _Features(Posterior):
    """``alpha phi' (Phi' W Phi + alpha)^-1 phi``, plus for Nyström the prior variance that its centres miss."""

    def __init__(self, model: Model, threads: int) -> None:
        super().__init__(model)
        self._factors = [shifted_cholesky(model.arrays["gram"], alpha, threads) for alpha in self._alphas]

    def _variance(self, X: Matrix) -> Array:
        arrays, missed = self._model.arrays, 0.0
        features = self._model.basis.tile(X).matrix()
        if "whitener" in arrays:
            features = times_lower_transposed(features[:, arrays["kept"]], arrays["whitener"])
            missed = np.maximum(self._kernel.diagonal(X) - np.einsum("ij,ij->i", features, features), 0)
        else:
            features *= arrays["amplitude"]
        pairs = zip(self._alphas, self._factors, strict=True)
        return np.column_stack([missed + alpha * _explained(factor, features.T) for alpha, factor in pairs])


def posterior_bytes(model: Model) -> float:
    """Memory that preparing the posterior takes; raises if the model has none."""
    if model.classes is not None or not model.settings.is_ridge:
        raise InputError("A standard deviation is defined only for regression with the squared loss.")
    if (traits := model.kernel.traits).precomputed or not traits.positive_definite:
        raise InputError(
            "A standard deviation needs k(x, x) from a positive definite kernel, and not a precomputed one."
        )
    if not model.kind.is_dual and "gram" not in model.arrays:
        raise InputError(
            f"A model with more than {MOST_COMPONENTS:,} components keeps no posterior, nor does one from the tiled "
            "route. Fit with fewer, and with route='gram' or 'cg'."
        )
    order = NEIGHBOURS if model.kind is ModelKind.LARGE_DUAL else len(model.coefficients)
    return 8.0 * order**2 * (1 + len(np.unique(model.alpha)))


def make_posterior(model: Model, threads: int) -> Posterior:
    if model.kind is ModelKind.LARGE_DUAL:
        return _Nearest(model)
    return (_Dense if model.kind.is_dual else _Features)(model, threads)

"""What the kernel is learned to minimise on a batch.

Each function takes the inverse of the batch's covariance K, with the noise on its diagonal. It returns a *sensitivity*:
the symmetric matrix M for which the objective changes by ``tr(M dK) / 2``.
"""

import numpy as np

from krr_dask._data.rows import Block
from krr_dask._linalg.factor import inverse_from, shifted_cholesky
from krr_dask._types import Array


def inverted(covariance: Array) -> Array:
    """Return the inverse of a positive definite matrix."""
    return inverse_from(shifted_cholesky(covariance, 0.0, 1))


def same_group(batch: Block) -> Array | None:
    """Return which pairs of rows share a group, or None if each row is alone in its own."""
    if batch.key is None or len(np.unique(batch.key)) == len(batch):
        return None
    return batch.key[:, None] == batch.key


def held_out_error(inverse: Array, batch: Block, offset: float) -> tuple[float, Array]:
    """Return the weighted mean squared error when each row is left out with its group, and a sensitivity.

    The objective is ``log(error + offset)`` times half the rows, which puts it on the scale of a likelihood.
    """
    coefficients, weights, together = inverse @ batch.y, batch.w[:, None], same_group(batch)
    if together is None:
        diagonal = inverse.diagonal()[:, None]
        residuals = coefficients / diagonal
        pulls = weights * residuals / diagonal
        root = inverse * np.sqrt(np.abs(2 * np.sum(pulls * residuals, axis=1)))
        by_divisor = root @ root.T
    else:  # a group's block of the inverse takes the place of a row's diagonal entry
        blocks = inverted(inverse * together)
        residuals = blocks @ coefficients
        pulls = blocks @ (weights * residuals)
        pairs = together * (residuals @ pulls.T)
        by_divisor = inverse @ (pairs + pairs.T) @ inverse
    by_coefficients = (inverse @ pulls) @ coefficients.T
    error = float(batch.w @ np.sum(residuals**2, axis=1)) / len(batch)
    return error, (by_divisor - by_coefficients - by_coefficients.T) / (error + offset + 1e-300)


def likelihood_sensitivity(inverse: Array, y: Array) -> Array:
    """Return the sensitivity of the negative log marginal likelihood, averaged over the targets."""
    coefficients = inverse @ y
    return inverse - coefficients @ coefficients.T / y.shape[1]


def residual_kurtosis(inverse: Array, y: Array) -> float:
    """Return the kurtosis of the standardised leave-one-out residuals, which is three if they are Gaussian."""
    squares = np.sum((inverse @ y) ** 2, axis=1) / inverse.diagonal()
    return float(np.mean((squares / squares.mean()) ** 2)) if squares.any() else 3.0

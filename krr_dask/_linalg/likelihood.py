"""The marginal likelihood of a Gaussian process, with its signal variance profiled out."""

import numpy as np

from krr_dask._types import Array


def profiled_cost(quadratic_forms: Array, log_determinant: Array | float, freedom: float) -> Array:
    """Return the negative log likelihood of each target, up to a term that depends on ``freedom`` alone.

    For the covariance C of unit signal variance, ``quadratic_forms`` are ``y' C^-1 y`` and ``log_determinant`` is that
    of C. With unpenalised terms both are those of the restricted likelihood (REML), and the degrees of ``freedom``
    are the rows less the terms.
    """
    return (freedom * np.log(np.maximum(quadratic_forms, 1e-300)) + log_determinant) / 2


def spectral_cost(eigenvalues: Array, squares: Array, alphas: Array, removed: int) -> Array:
    """Return ``profiled_cost`` by penalty and target, given the kernel matrix's spectrum.

    ``squares`` are the targets' squared coordinates in the eigenvectors. So many directions have been ``removed`` from
    the matrix for unpenalised terms. Their eigenvalues of zero are no part of the restricted likelihood.
    """
    shifted = eigenvalues + alphas[:, None]
    log_determinants = np.log(shifted).sum(axis=1) - removed * np.log(alphas)
    return profiled_cost((1 / shifted) @ squares, log_determinants[:, None], max(len(eigenvalues) - removed, 1))

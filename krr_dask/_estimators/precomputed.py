"""Precomputed kernels: reading a lazy matrix in place, and error bars from the training matrix."""

from dataclasses import replace
from typing import Any

import numpy as np

from krr_dask._data import named
from krr_dask._data.arrays import is_dask, is_lazy, opened, rows_from_arrays, sized
from krr_dask._data.checks import require_finite, require_variances
from krr_dask._data.rows import as_float, dense
from krr_dask._data.stored_matrix import StoredMatrix
from krr_dask._estimators.features import Features
from krr_dask._model.trend import unpenalised
from krr_dask._runtime.opening import open_context
from krr_dask._tiles.base import spans
from krr_dask._training.problem import Data
from krr_dask._training.solved_posterior import SolvedPosterior
from krr_dask._types import Array
from krr_dask.errors import InputError


def numbered_rows(count: int) -> Array:
    """Return what stands for the rows of a matrix that stays in storage."""
    return np.arange(float(count))[:, None]


def stored_matrix(K: Any) -> StoredMatrix:
    if K.dtype.kind not in "biuf":
        raise InputError(f"X holds {K.dtype} values, not real numbers. A precomputed kernel must be numeric.")
    return StoredMatrix.of(sized(K))


def _as_array(K: Any) -> Any:
    K = opened(named.bare(named.received(K, "X_fit_")), "X_fit_")
    if named.is_dask_frame(K):
        return K.to_dask_array(lengths=True)
    return sized(K) if is_lazy(K) or hasattr(K, "tocsr") else np.asarray(K)


def _training_matrix(estimator: Any) -> Any:
    count = estimator._model.features
    if "X_fit_" not in vars(estimator):
        raise InputError(
            "A stored model does not hold its precomputed kernel, which error bars need. Set model.X_fit_ to the "
            "matrix that it was fitted on."
        )
    K = _as_array(estimator.X_fit_)
    if K.shape != (count, count):
        raise InputError(f"X_fit_ must be the {count:,} x {count:,} matrix that was fitted; got the shape {K.shape}.")
    return K


def _diagonal(given: Any, count: int) -> Array:
    if given is None:
        raise InputError("With a precomputed kernel, error bars need k(x, x) of the new rows. Pass it as diagonal=.")
    diagonal = np.asarray(named.bare(given), float)
    if diagonal.shape not in ((), (count,)):
        raise InputError(f"diagonal must be one number, or one for each of the {count:,} rows; got {diagonal.shape}.")
    diagonal = np.broadcast_to(diagonal, count)
    require_variances(diagonal, name="diagonal")
    return diagonal


def precomputed_values(estimator: Any, features: Features, diagonal: Any) -> Array:
    """Return f and the latent deviations side by side, by one more right-hand side of the solver for each row."""
    model = estimator._model
    new = _as_array(features.X)
    diagonal = _diagonal(diagonal, new.shape[0])
    K = _training_matrix(estimator)
    data = Data(rows_from_arrays(numbered_rows(model.features)), matrix=stored_matrix(K))
    values = []
    with open_context(estimator.memory_limit) as context:
        if not is_lazy(K):  # it is not worth sending
            context = replace(context, runner=context.runner.local, budget=replace(context.budget, workers=0))
        posterior = SolvedPosterior(context, model, data, len(diagonal))
        for rows in spans(len(diagonal), posterior.batch):
            covariances = as_float(dense(new[rows].compute() if is_dask(new) else new[rows]))
            require_finite("X", covariances, rows.start)
            terms = unpenalised(None, model.settings.fit_intercept, covariances)
            variances = posterior.variances(diagonal[rows], covariances.T, terms)
            if np.any(variances < -1e-4 * diagonal[rows, None] - 1e-300):
                raise InputError(
                    "diagonal is less than the training rows explain of it, so it is not k(x, x) of the same kernel, "
                    "or the kernel is not positive definite. Check both."
                )
            values.append(np.hstack([model.decision(covariances), np.sqrt(np.maximum(variances, 0))]))
    return np.vstack(values)

"""What a fit returns and what is stored."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import log_expit, softmax

from krr_dask._data.scaler import Scaler
from krr_dask._model.basis import Basis
from krr_dask._settings import Settings
from krr_dask._types import Array, Matrix
from krr_dask.kernels import Kernel
from krr_dask.losses import Logistic


def working_kernel(settings: Settings, features: int, scaler: Scaler | None) -> Kernel:
    """The kernel on rows in the user's units."""
    kernel = settings.make_kernel(features)
    return kernel if scaler is None else kernel._standardized(scaler)


@dataclass(frozen=True)
class Model:
    """``f(x) = basis(x) @ coefficients + intercept``, with one column for each target or class."""

    #: As fitted: a tuned width is filled in.
    settings: Settings
    features: int
    scaler: Scaler | None
    basis: Basis
    coefficients: Array
    intercept: Array
    alpha: Array
    #: How the fit went, as JSON data: solver, iterations, residual and so on.
    facts: dict[str, Any]
    #: What some solvers add: weights, the posterior's matrices, linear coefficients.
    arrays: dict[str, Array] = field(default_factory=dict)
    classes: Array | None = None

    @property
    def kernel(self) -> Kernel:
        return working_kernel(self.settings, self.features, self.scaler)

    @property
    def is_dual(self) -> bool:
        return self.facts["solver"] in ("dense", "cg")

    @property
    def has_probabilities(self) -> bool:
        return self.classes is not None and self.settings.has_loss(Logistic)

    def decision(self, X: Matrix) -> Array:
        if X.shape[0] == 0:
            return np.empty((0, len(self.intercept)))
        return self.basis.product(X, self.coefficients) + self.intercept

    def response(self, f: Array) -> Array:
        """Predictions from values of f: targets in their own units, or each row's class."""
        return self.settings.make_loss().prediction(f) if self.classes is None else self.classes[class_codes(f)]


def class_codes(f: Array) -> Array:
    return (f[..., 0] > 0).astype(np.intp) if f.shape[-1] == 1 else f.argmax(axis=-1)


def probabilities(f: Array) -> Array:
    """Each class's logistic probability against the rest, normalised to sum to one."""
    return softmax(log_expit(np.hstack([-f, f]) if f.shape[1] == 1 else f), axis=1)

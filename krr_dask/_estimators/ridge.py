"""Kernel ridge regression, with given or tuned settings."""

import warnings
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin

from krr_dask._estimators.applying import Response
from krr_dask._estimators.base import KernelEstimator
from krr_dask._estimators.gradients import Differentiable
from krr_dask._estimators.partial_fit import Incremental
from krr_dask._estimators.tuned import Tuned
from krr_dask._estimators.uncertainty import Uncertain
from krr_dask._model.model import Model
from krr_dask._types import Array
from krr_dask.errors import SettingWarning

#: Deviations differ much if one is more than this many times the other.
_UNLIKE = 2.0


def _with_latent(response: Response, values: Array) -> Array:
    f, latent = np.split(values, 2, axis=1)
    return np.hstack([response(f), latent])


def _warn_of_latent_units(model: Model) -> None:
    """Warn if the latent deviation is far from ``predict_std``. It goes by the model, since X may be lazy."""
    factors = np.sqrt(np.maximum(model.arrays["signal_variance"], 0))
    unlike = factors[(factors > _UNLIKE) | (factors < 1 / _UNLIKE)]
    if model.settings.transform:
        difference = f"is on the scale of the {model.settings.target_transform} of the target"
    elif len(unlike):
        difference = f"assumes a signal of deviation 1, where this target's is {unlike[0]:.3g}"
    elif model.trend is not None:
        difference = "leaves out the trend's uncertainty, which outgrows it away from the training rows"
    else:
        return
    warnings.warn(
        f"return_std gives the latent deviation, which {difference}. For error bars in the target's units, use "
        "predict_std or predict_interval.",
        SettingWarning,
        stacklevel=3,
    )


class _Ridge(MultiOutputMixin, RegressorMixin, Uncertain, Differentiable, Incremental):
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict in one pass over X: a NumPy array, or a lazy Dask array for Dask or Zarr input.

        With ``return_std``, also return the latent Gaussian-process deviation
        ``sqrt(k(x, x) - k' (K + alpha I)^-1 k)``. For error bars in the target's units, use ``predict_std``; a
        ``SettingWarning`` says so where the two differ much.
        """
        if not return_std:
            return self._shaped(self._values(X, self._response()))
        values = self._values(X, partial(_with_latent, self._response()), with_std=True)
        _warn_of_latent_units(self._model)
        return self._halves(values)

    score = KernelEstimator.score


class KernelRidge(_Ridge):
    """Kernel ridge regression for data of any size.

    Minimises ``sum_i w_i (y_i - f(x_i))^2 + alpha |f|^2`` over ``f(x) = sum_j c_j k(x_j, x) + b``, so that
    ``c = (K + alpha I)^-1 y`` without weights or an intercept. With the same arguments, the exact solvers
    give the answer of ``sklearn.kernel_ridge.KernelRidge``.

    Parameters
    ----------
    alpha, lam : float or array of shape (targets,), optional
        The penalty, on the summed or the mean loss: ``alpha = lam * sum(w)``. Neither means ``alpha=1``.
    kernel : str, krr_dask.kernels.Kernel or callable on two rows
    gamma, degree, coef0, kernel_params
        As in scikit-learn.
    length_scale : float or array of shape (features,), optional
        The width of rbf, laplacian and matern, in place of ``gamma``.
    nu : {0.5, 1.5, 2.5}
        The smoothness of matern.
    fit_intercept, standardize : bool
        Fit an unpenalised b jointly; scale features to weighted mean 0 and deviation 1.
    solver : {"auto", "exact", "dense", "cg", "nystrom", "random_features", "primal"}
        ``dense`` takes 8 n^2 bytes and one pass; ``cg`` takes memory linear in n and tens of passes. The
        other three take memory that does not depend on n.
    n_components, centers, route
        The size of an approximation; "uniform", "rpcholesky" or an array; "auto", "gram", "cg", "sampled" or "tiled".
    tiles : {"auto", "zarr", "recompute"}
        Whether the exact solvers store kernel tiles.
    tile_dir, work_dir : path or URL, optional
        A lasting tile store; scratch and checkpoints, with which an interrupted fit resumes.
    block_size : int, optional
        Rows on each side of an exact solver's tile.
    tol, max_iter
        The true residual to reach, relative to the norm of y, and the most CG steps (500).
    memory_limit : str or int, optional
        The most memory that a call adds to the process, such as "2GB".
    random_state, verbose
    trend : {"linear", "quadratic"} or list of columns, optional
        Unpenalised terms, fitted jointly with an intercept: universal kriging.
    coordinates : {"lonlat"}, optional
        The first two features are degrees. Distances, and ``length_scale``, are km through the Earth.
    preconditioner : {"auto", "low_rank", "neighbors"}
    summation : {"auto", "direct", "tree"}
        How cg gets to the same answer. A tree serves one to three dimensions, in near-linear time.
    target_transform : {"log", "log1p"}, optional
        Fit a skewed target on this scale. Predictions come back in its own units, and estimate the median.
    deviations : {"auto", "exact"}
        With "exact", a cg model's standard deviations are within 5% of the dense solver's. It may be set after a fit.

    Attributes
    ----------
    intercept_, residual_, duality_gap_, signal_variance_ : float or array of shape (targets,)
    solver_, n_iter_, converged_, n_features_in_, feature_names_in_
    dual_coef_ : array of shape (centres,) or (centres, targets)
        For dense and cg, with ``X_fit_``; for nystrom, with ``centers_``.
    coef_ : array of shape (features,) or (targets, features)
        For the primal, random features, and any linear kernel.
    trend_coef_ : array of shape (terms,) or (targets, terms)
        Where rows go round the globe, x, y and z of the unit sphere stand in for the longitude and the latitude.
    residual_check_ : dict or None
        How a tree's sums were checked against direct ones.
    """

    def __init__(
        self,
        alpha: Any = None,
        *,
        lam: Any = None,
        kernel: Any = "linear",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        length_scale: Any = None,
        nu: float = 1.5,
        fit_intercept: bool = False,
        standardize: bool = False,
        solver: str = "auto",
        n_components: int | None = None,
        centers: Any = "uniform",
        route: str = "auto",
        tiles: str = "auto",
        tile_dir: Any = None,
        block_size: int | None = None,
        tol: float = 1e-6,
        max_iter: int | None = None,
        memory_limit: str | int | None = None,
        work_dir: Any = None,
        random_state: Any = None,
        verbose: int = 0,
        trend: Any = None,
        coordinates: str | None = None,
        preconditioner: str = "auto",
        summation: str = "auto",
        target_transform: str | None = None,
        deviations: str = "auto",
    ) -> None:
        self._keep(locals())

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit X of shape (rows, features) to y of shape (rows,) or (rows, targets).

        Each may be NumPy, pandas, polars, xarray, Dask or Zarr, and X may be SciPy sparse. An active
        ``distributed.Client`` does the work; without one, threads in this process do.
        """
        return self._fit(X, y, sample_weight)


class KernelRidgeCV(Tuned, _Ridge):
    """:class:`KernelRidge` with its penalty, and optionally its width, chosen on held-out rows.

    All penalties share one decomposition, preconditioner or Gram matrix. Given neither penalties nor a
    width, it learns one length scale and takes a grid of penalties from the data.

    Parameters
    ----------
    alphas, lams : array, optional
        The penalties to try.
    gammas, length_scales : array, optional
        The widths to try.
    length_scale : float, array, "auto" or "per_feature", optional
        A fixed width, or one or one for each feature learned from the marginal likelihood. In a sum or a product,
        the two words learn every term's scales and weight.
    cv : int, float, "likelihood", splitter or pairs of index arrays, optional
        Consecutive folds, or a random hold-out fraction. None leaves one out on the dense solver,
        and otherwise holds out 20%. "likelihood" holds nothing out, and learns the penalty with the scales.
    alpha_per_target : bool
        Choose a penalty for each target.
    weights_per_target : bool
        Banded ridge: choose a penalty, and weights for the terms of a sum, for each target. Without ``cv`` they are
        chosen by the marginal likelihood. It holds a matrix of 8 n^2 bytes for each term, and seven more.

    The other parameters are those of :class:`KernelRidge`.

    Attributes
    ----------
    alpha_ : float or array of shape (targets,)
    gamma_, length_scale_
        The width used, whichever applies.
    kernel_ : krr_dask.kernels.Kernel
        As it was fitted, with its columns by position.
    kernel_weights_ : array of shape (targets, terms)
        With ``weights_per_target``. Each row sums to one.
    cv_results_ : dict of arrays
        One entry for each candidate: ``alpha``, ``lam``, the width, ``mse``, ``mse_std``,
        ``mse_per_target`` and ``converged``.
    """

    def __init__(
        self,
        alphas: Any = None,
        *,
        lams: Any = None,
        gammas: Any = None,
        length_scales: Any = None,
        cv: Any = None,
        alpha_per_target: bool = False,
        weights_per_target: bool = False,
        kernel: Any = "rbf",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        length_scale: Any = None,
        nu: float = 1.5,
        fit_intercept: bool = False,
        standardize: bool = False,
        solver: str = "auto",
        n_components: int | None = None,
        centers: Any = "uniform",
        route: str = "auto",
        tiles: str = "auto",
        tile_dir: Any = None,
        block_size: int | None = None,
        tol: float = 1e-6,
        max_iter: int | None = None,
        memory_limit: str | int | None = None,
        work_dir: Any = None,
        random_state: Any = None,
        verbose: int = 0,
        trend: Any = None,
        coordinates: str | None = None,
        preconditioner: str = "auto",
        summation: str = "auto",
        target_transform: str | None = None,
        deviations: str = "auto",
    ) -> None:
        self._keep(locals())

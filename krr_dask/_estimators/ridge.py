"""Kernel ridge regression, with given or tuned settings."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Self, overload

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin

from krr_dask._estimators.applying import Response
from krr_dask._estimators.base import KernelEstimator
from krr_dask._estimators.docstrings import (
    FOR_TUNED,
    REGRESSION_ATTRIBUTES,
    TUNED_ATTRIBUTES,
    documented,
)
from krr_dask._estimators.gradients import Differentiable
from krr_dask._estimators.partial_fit import IncrementalRegressor
from krr_dask._estimators.signatures import (
    CentersChoice,
    Folder,
    KernelChoice,
    Numbers,
    RowValues,
    Seed,
    TrendChoice,
    TunedScale,
)
from krr_dask._estimators.tuned import Tuned
from krr_dask._estimators.uncertainty import Uncertain
from krr_dask._model.model import Model
from krr_dask._settings import (
    CoordinatesName,
    DeviationsName,
    PreconditionerName,
    RouteName,
    SolverName,
    SummationName,
    TilesName,
    TransformName,
)
from krr_dask._types import Array
from krr_dask.errors import SettingWarning

#: Deviations differ much if one is more than this many times the other.
_UNLIKE = 2.0


def _with_latent(response: Response, values: Array) -> Array:
    f, latent = np.split(values, 2, axis=1)
    return np.hstack([response(f), latent])


def _warn_of_latent_units(model: Model) -> None:
    """Warn if the latent deviation is far from ``predict_std``. It goes by the model, since X may be lazy."""
    factors = np.sqrt(np.maximum(model.signal_variance, 0))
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


class _Ridge(MultiOutputMixin, RegressorMixin, Uncertain, Differentiable, IncrementalRegressor):
    """The predictions of a ridge regression."""

    @overload
    def predict(self, X: Any, return_std: Literal[False] = False) -> RowValues: ...

    @overload
    def predict(self, X: Any, return_std: Literal[True]) -> tuple[RowValues, RowValues]: ...

    @overload
    def predict(self, X: Any, return_std: bool) -> RowValues | tuple[RowValues, RowValues]: ...

    def predict(self, X: Any, return_std: bool = False) -> RowValues | tuple[RowValues, RowValues]:
        """Return the predictions, of shape (rows,) or (rows, targets). They are lazy for Dask or Zarr input.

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


@documented(attributes=REGRESSION_ATTRIBUTES)
class KernelRidge(_Ridge):
    """Kernel ridge regression for data of any size.

    It minimises ``sum_i w_i (y_i - f(x_i))^2 + alpha |f|^2`` over ``f(x) = sum_j c_j k(x_j, x) + b``, so that
    ``c = (K + alpha I)^-1 y`` without weights or an intercept. With the same arguments, the exact solvers
    give the answer of ``sklearn.kernel_ridge.KernelRidge``.

    Examples
    --------
    >>> import numpy as np
    >>> from krr_dask import KernelRidge
    >>> X = np.linspace(0, 6, 60)[:, None]
    >>> y = np.sin(X[:, 0])
    >>> model = KernelRidge(alpha=1e-3, kernel="rbf").fit(X, y)
    >>> model.predict([[1.0], [4.0]]).round(2).tolist()
    [0.84, -0.76]
    >>> near, far = model.predict_std([[3.0], [9.0]])
    >>> bool(far > 10 * near)
    True
    """

    def __init__(
        self,
        alpha: Numbers | None = None,
        *,
        lam: Numbers | None = None,
        kernel: KernelChoice = "linear",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        length_scale: Numbers | None = None,
        nu: float = 1.5,
        fit_intercept: bool = False,
        standardize: bool = False,
        solver: SolverName = "auto",
        n_components: int | None = None,
        centers: CentersChoice = "uniform",
        route: RouteName = "auto",
        tiles: TilesName = "auto",
        tile_dir: Folder | None = None,
        block_size: int | None = None,
        tol: float = 1e-6,
        max_iter: int | None = None,
        memory_limit: str | int | None = None,
        work_dir: Folder | None = None,
        random_state: Seed | None = None,
        verbose: int = 0,
        trend: TrendChoice | None = None,
        coordinates: CoordinatesName | None = None,
        preconditioner: PreconditionerName = "auto",
        summation: SummationName = "auto",
        target_transform: TransformName | None = None,
        deviations: DeviationsName = "auto",
        cell_size: int | None = None,
        signal_variance: float | None = None,
    ) -> None:
        self._keep(locals())

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, noise_variance: Any = None) -> Self:
        """Fit X of shape (rows, features) to y of shape (rows,) or (rows, targets).

        Each may be NumPy, pandas, polars, xarray, Dask or Zarr, and X may be SciPy sparse. An active
        ``distributed.Client`` does the work; without one, threads in this process do.

        ``noise_variance`` is the known variance of each observation, or one for all, in the target's units squared. It
        comes on top of the noise that ``alpha`` stands for, which may then be zero.
        """
        return self._fit(X, y, sample_weight, noise_variance=noise_variance)


@documented(
    FOR_TUNED, attributes=(*TUNED_ATTRIBUTES, *REGRESSION_ATTRIBUTES, "kernel_weights_", "log_marginal_likelihood_")
)
class KernelRidgeCV(Tuned, _Ridge):
    """:class:`KernelRidge` with its penalty, and optionally its width, chosen on held-out rows.

    All penalties share one decomposition, preconditioner or Gram matrix. Given neither penalties nor a
    width, it learns one length scale and takes a grid of penalties from the data.

    Examples
    --------
    >>> import numpy as np
    >>> from krr_dask import KernelRidgeCV
    >>> random = np.random.default_rng(0)
    >>> X = random.uniform(0, 6, size=(100, 1))
    >>> y = np.sin(X[:, 0]) + 0.1 * random.normal(size=100)
    >>> model = KernelRidgeCV(alphas=[1e-8, 0.1, 100], gamma=1.0).fit(X, y)
    >>> model.alpha_
    0.1
    >>> model.predict([[1.5]]).round(1).tolist()
    [1.0]
    """

    def __init__(
        self,
        alphas: Numbers | None = None,
        *,
        lams: Numbers | None = None,
        gammas: Numbers | None = None,
        length_scales: Sequence[Numbers] | np.ndarray | None = None,
        cv: Any = None,
        alpha_per_target: bool = False,
        weights_per_target: bool = False,
        kernel: KernelChoice = "rbf",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        length_scale: TunedScale | None = None,
        nu: float | Literal["auto"] = 1.5,
        fit_intercept: bool = False,
        standardize: bool = False,
        solver: SolverName = "auto",
        n_components: int | None = None,
        centers: CentersChoice = "uniform",
        route: RouteName = "auto",
        tiles: TilesName = "auto",
        tile_dir: Folder | None = None,
        block_size: int | None = None,
        tol: float = 1e-6,
        max_iter: int | None = None,
        memory_limit: str | int | None = None,
        work_dir: Folder | None = None,
        random_state: Seed | None = None,
        verbose: int = 0,
        trend: TrendChoice | None = None,
        coordinates: CoordinatesName | None = None,
        preconditioner: PreconditionerName = "auto",
        summation: SummationName = "auto",
        target_transform: TransformName | None = None,
        deviations: DeviationsName = "auto",
        cell_size: int | None = None,
        signal_variance: float | None = None,
    ) -> None:
        self._keep(locals())

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, *, noise_variance: Any = None) -> Self:
        """Tune, then fit all the rows. ``groups`` goes to the splitter given as ``cv``.

        ``noise_variance`` is as for :class:`KernelRidge`. With it, and with no ``cv`` or grid, the likelihood chooses.
        """
        return self._fit(X, y, sample_weight, groups, noise_variance=noise_variance)

"""Kernel learning with any convex loss, with the penalty and the width chosen on held-out rows."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from krr_dask._estimators.convex import Classifier, Regressor
from krr_dask._estimators.docstrings import (
    FOR_CLASSIFIERS,
    FOR_TUNED,
    REGRESSION_ATTRIBUTES,
    TUNED_ATTRIBUTES,
    documented,
)
from krr_dask._estimators.signatures import (
    CentersChoice,
    ClassificationLoss,
    ClassWeights,
    Folder,
    KernelChoice,
    Numbers,
    RegressionLoss,
    Seed,
    TrendChoice,
    TunedScale,
)
from krr_dask._estimators.tuned import Tuned
from krr_dask._settings import (
    CoordinatesName,
    MultiClassName,
    PreconditionerName,
    RouteName,
    SolverName,
    SummationName,
    TilesName,
    TransformName,
)


@documented(FOR_TUNED, attributes=(*TUNED_ATTRIBUTES, *REGRESSION_ATTRIBUTES))
class KernelRegressorCV(Tuned, Regressor):
    """:class:`KernelRegressor` with its penalty, and optionally its width, chosen by its loss on held-out rows.

    Each penalty's fit starts from the last one's.

    Examples
    --------
    >>> import numpy as np
    >>> from krr_dask import KernelRegressorCV
    >>> random = np.random.default_rng(0)
    >>> X = random.uniform(0, 6, size=(100, 1))
    >>> y = np.sin(X[:, 0]) + 0.1 * random.normal(size=100)
    >>> model = KernelRegressorCV([1e-8, 0.1, 100], gamma=1.0, loss="huber", cv=3).fit(X, y)
    >>> model.alpha_
    0.1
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
        loss: RegressionLoss = "squared",
        delta: float = 1.0,
        quantile: float = 0.5,
        epsilon: float = 0.1,
        kernel: KernelChoice = "rbf",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        length_scale: TunedScale | None = None,
        nu: float | Literal["auto"] = 1.5,
        fit_intercept: bool = True,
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
        cell_size: int | None = None,
    ) -> None:
        self._keep(locals())


@documented(FOR_TUNED, FOR_CLASSIFIERS, attributes=(*TUNED_ATTRIBUTES, "classes_"))
class KernelClassifierCV(Tuned, Classifier):
    """:class:`KernelClassifier` with its penalty, and optionally its width, chosen on held-out rows.

    The score is the log loss for the logistic loss, and otherwise the error rate.

    Examples
    --------
    >>> import numpy as np
    >>> from krr_dask import KernelClassifierCV
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> y = np.where(np.hypot(*X.T) < 1, "inside", "outside")
    >>> model = KernelClassifierCV(gamma=0.5, cv=3).fit(X, y)
    >>> model.predict([[0, 0], [2, 0]]).tolist()
    ['inside', 'outside']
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
        loss: ClassificationLoss = "logistic",
        class_weight: ClassWeights | None = None,
        kernel: KernelChoice = "rbf",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        length_scale: TunedScale | None = None,
        nu: float | Literal["auto"] = 1.5,
        fit_intercept: bool = True,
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
        multi_class: MultiClassName = "ovr",
        cell_size: int | None = None,
    ) -> None:
        self._keep(locals())

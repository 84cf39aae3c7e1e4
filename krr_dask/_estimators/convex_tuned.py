"""Kernel learning with any convex loss, with the penalty and the width chosen on held-out rows."""

from typing import Any

from krr_dask._estimators.convex import Classifier, Regressor
from krr_dask._estimators.tuned import Tuned


class KernelRegressorCV(Tuned, Regressor):
    """:class:`KernelRegressor`, tuned as :class:`KernelRidgeCV` is, by its own loss on the held-out rows.

    Each penalty's fit starts from the last one's. ``cv_results_`` has ``loss`` in place of ``mse``.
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
        loss: Any = "squared",
        delta: float = 1.0,
        quantile: float = 0.5,
        epsilon: float = 0.1,
        kernel: Any = "rbf",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        length_scale: Any = None,
        nu: float = 1.5,
        fit_intercept: bool = True,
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
    ) -> None:
        self._keep(locals())


class KernelClassifierCV(Tuned, Classifier):
    """:class:`KernelClassifier`, tuned as :class:`KernelRidgeCV` is.

    The score is ``log_loss`` for the logistic loss, and otherwise ``error_rate``. A number of folds shuffles the rows.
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
        loss: Any = "logistic",
        class_weight: Any = None,
        kernel: Any = "rbf",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        length_scale: Any = None,
        nu: float = 1.5,
        fit_intercept: bool = True,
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
        multi_class: str = "ovr",
    ) -> None:
        self._keep(locals())

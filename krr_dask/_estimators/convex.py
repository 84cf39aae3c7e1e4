"""Kernel learning with any convex loss."""

from typing import Any, Self

from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from krr_dask._estimators import inputs
from krr_dask._estimators.base import KernelEstimator
from krr_dask._estimators.gradients import Differentiable
from krr_dask._loss_traits import loss_traits
from krr_dask._model.model import Model
from krr_dask._settings import Settings
from krr_dask._types import Array


class Regressor(MultiOutputMixin, RegressorMixin, Differentiable):
    loss: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = loss_traits(self.loss).floor >= 0
        return tags

    def predict(self, X: Any) -> Any:
        """f(X), or ``exp(f(X))`` for the Poisson loss. Lazy for Dask or Zarr input."""
        return self._shaped(self._values(X, self._response()))

    score = KernelEstimator.score


def _has_probabilities(estimator: Any) -> bool:
    return loss_traits(estimator.loss).probabilities


class Classifier(ClassifierMixin, KernelEstimator):
    def _settings(self, parameters: dict[str, Any]) -> Settings:
        return super()._settings(parameters | {"task": "classification"})

    def _targets(self, y: Any) -> tuple[Array | None, Any]:
        return inputs.labels(y)

    def _adopt(self, model: Model, interface: dict[str, Any], X: Any = None) -> Self:
        self.classes_ = model.classes
        return super()._adopt(model, interface, X)

    def decision_function(self, X: Any) -> Any:
        """f(X): of shape (rows,) for two classes, positive for the second, and otherwise (rows, classes)."""
        return self._shaped(self._values(X))

    def predict(self, X: Any) -> Any:
        """The class with the largest f. Lazy for Dask or Zarr input."""
        return self._values(X, self._response())

    score = KernelEstimator.score

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Any:
        """Probabilities of shape (rows, classes), in the order of ``classes_``."""
        check_is_fitted(self)
        return self._values(X, self._model.probabilities)


class KernelRegressor(Regressor):
    """Minimises ``sum_i w_i loss(f(x_i), y_i) + alpha |f|^2`` as a series of weighted ridge problems.

    Parameters
    ----------
    loss : {"squared", "huber", "quantile", "epsilon_insensitive", "poisson"} or krr_dask.losses.Loss
    delta, quantile, epsilon : float
        The parameter of the Huber, quantile and epsilon-insensitive loss.
    tol, max_iter
        The duality gap to reach, relative to the objective, and the most Newton steps (300).

    The other parameters and the attributes are those of :class:`KernelRidge`, and ``residual_`` is the
    relative gap. The kernel defaults to rbf, with an intercept.
    """

    def __init__(
        self,
        alpha: Any = None,
        *,
        lam: Any = None,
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

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit each column of y in turn; the inputs are those of :meth:`KernelRidge.fit`."""
        return self._fit(X, y, sample_weight)


class KernelClassifier(Classifier):
    """Minimises ``sum_i w_i loss(f(x_i), y_i) + alpha |f|^2`` with y of -1 and +1, each class against the rest.

    scikit-learn's ``C`` is ``1 / (2 alpha)``.

    Parameters
    ----------
    loss : {"logistic", "squared_hinge", "hinge", "squared"} or krr_dask.losses.Loss
        The squared loss solves all classes in shared passes, and is by far the fastest.
    class_weight : "balanced" or dict, optional
        Factors on the sample weights.
    multi_class : {"ovr", "softmax"}
        With the logistic loss, "softmax" fits all the classes' probabilities jointly.

    The other parameters and the attributes are those of :class:`KernelRegressor`, with ``classes_``.
    """

    def __init__(
        self,
        alpha: Any = None,
        *,
        lam: Any = None,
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

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit labels of any sortable type; the other inputs are those of :meth:`KernelRidge.fit`."""
        return self._fit(X, y, sample_weight)

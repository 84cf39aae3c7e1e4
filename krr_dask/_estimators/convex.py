"""Kernel learning with any convex loss."""

from typing import Any, Self

from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin

from krr_dask._estimators import inputs
from krr_dask._estimators.availability import available_with, require_probabilities
from krr_dask._estimators.base import KernelEstimator
from krr_dask._estimators.docstrings import FOR_CLASSIFIERS, REGRESSION_ATTRIBUTES, documented
from krr_dask._estimators.gradients import Differentiable
from krr_dask._estimators.partial_fit import IncrementalClassifier, IncrementalRegressor
from krr_dask._estimators.signatures import (
    CentersChoice,
    ClassificationLoss,
    ClassWeights,
    Folder,
    KernelChoice,
    Numbers,
    RegressionLoss,
    RowValues,
    Seed,
    TrendChoice,
)
from krr_dask._loss_traits import loss_traits
from krr_dask._model.model import Model
from krr_dask._settings import (
    CoordinatesName,
    MultiClassName,
    PreconditionerName,
    RouteName,
    Settings,
    SolverName,
    SummationName,
    TilesName,
    TransformName,
)
from krr_dask._types import Array


class Regressor(MultiOutputMixin, RegressorMixin, Differentiable, IncrementalRegressor):
    """The predictions of a regression with any loss."""

    loss: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = loss_traits(self.loss).floor >= 0
        return tags

    def predict(self, X: Any) -> RowValues:
        """Return f(X), or ``exp(f(X))`` for the Poisson loss. The result is lazy for Dask or Zarr input."""
        return self._shaped(self._values(X, self._response()))

    score = KernelEstimator.score


class Classifier(ClassifierMixin, IncrementalClassifier):
    """The labels and the predictions of a classifier."""

    def _settings(self, parameters: dict[str, Any]) -> Settings:
        return super()._settings(parameters | {"task": "classification"})

    def _targets(self, y: Any, classes: Any) -> tuple[Array | None, Any]:
        return inputs.labels(y, classes)

    def _adopt(self, model: Model, interface: dict[str, Any], X: Any = None) -> Self:
        self.classes_ = model.classes
        return super()._adopt(model, interface, X)

    def decision_function(self, X: Any) -> RowValues:
        """Return f(X), of shape (rows, classes). For two classes it is one value, positive for the second."""
        return self._shaped(self._values(X))

    def predict(self, X: Any) -> RowValues:
        """Return each row's class, the one with the largest f. The result is lazy for Dask or Zarr input."""
        return self._values(X, self._response())

    score = KernelEstimator.score

    @available_with(require_probabilities)
    def predict_proba(self, X: Any) -> RowValues:
        """Return probabilities of shape (rows, classes), in the order of ``classes_``. It needs the logistic loss."""
        return self._values(X, self._fitted_model().probabilities)


@documented(attributes=REGRESSION_ATTRIBUTES)
class KernelRegressor(Regressor):
    """Kernel regression with any convex loss, such as Huber's, a quantile's or the Poisson likelihood.

    It minimises ``sum_i w_i loss(f(x_i), y_i) + alpha |f|^2`` by Newton's method, each step of which is a weighted
    ridge problem for the solvers of :class:`KernelRidge`.

    Examples
    --------
    >>> import numpy as np
    >>> from krr_dask import KernelRegressor
    >>> X = np.linspace(0, 6, 60)[:, None]
    >>> y = np.sin(X[:, 0])
    >>> y[15] = 50  # an outlier, near x = 1.5
    >>> model = KernelRegressor(alpha=0.1, loss="huber", delta=0.1).fit(X, y)
    >>> model.predict([[1.5]]).round(1).tolist()
    [1.0]
    """

    def __init__(
        self,
        alpha: Numbers | None = None,
        *,
        lam: Numbers | None = None,
        loss: RegressionLoss = "squared",
        delta: float = 1.0,
        quantile: float = 0.5,
        epsilon: float = 0.1,
        kernel: KernelChoice = "rbf",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        length_scale: Numbers | None = None,
        nu: float = 1.5,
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

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit each column of y in turn; the inputs are those of :meth:`KernelRidge.fit`."""
        return self._fit(X, y, sample_weight)


@documented(FOR_CLASSIFIERS, attributes=["classes_"])
class KernelClassifier(Classifier):
    """Kernel classification: logistic regression, a support vector machine or least squares.

    It minimises ``sum_i w_i loss(f(x_i), y_i) + alpha |f|^2`` with y of -1 and +1, by default for each class against
    the rest. scikit-learn's ``C`` is ``1 / (2 alpha)``.

    Examples
    --------
    >>> import numpy as np
    >>> from krr_dask import KernelClassifier
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> y = np.where(np.hypot(*X.T) < 1, "inside", "outside")
    >>> model = KernelClassifier(alpha=0.01).fit(X, y)
    >>> model.predict([[0, 0], [2, 0]]).tolist()
    ['inside', 'outside']
    >>> model.predict_proba([[0, 0]]).round(1).tolist()
    [[1.0, 0.0]]
    """

    def __init__(
        self,
        alpha: Numbers | None = None,
        *,
        lam: Numbers | None = None,
        loss: ClassificationLoss = "logistic",
        class_weight: ClassWeights | None = None,
        kernel: KernelChoice = "rbf",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        length_scale: Numbers | None = None,
        nu: float = 1.5,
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

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit labels of any sortable type; the other inputs are those of :meth:`KernelRidge.fit`."""
        return self._fit(X, y, sample_weight)

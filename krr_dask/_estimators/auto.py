"""Estimators that need no hints: they code a raw table, and learn the kernel."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted, validate_data

from krr_dask._data import named
from krr_dask._estimators import inputs
from krr_dask._estimators.convex import Classifier, Regressor
from krr_dask._estimators.docstrings import (
    FOR_CLASSIFIERS,
    FOR_LEARNED,
    LEARNED_ATTRIBUTES,
    documented,
)
from krr_dask._estimators.features import Features
from krr_dask._estimators.signatures import (
    ClassificationLoss,
    ClassWeights,
    Folder,
    RegressionLoss,
    Seed,
)
from krr_dask._estimators.tuned import Tuned
from krr_dask._estimators.uncertainty import Uncertain
from krr_dask._model.model import Model
from krr_dask._model.parts import Importances
from krr_dask._settings import (
    EffortName,
    MultiClassName,
    Settings,
    SolverName,
    TransformName,
    learned_defaults,
)
from krr_dask._specs import describe
from krr_dask._tuning.learned.earlier import WarmStart
from krr_dask.errors import InputError


class _Auto(Tuned):
    """What the estimators that code a raw table and learn their kernel do alike."""

    kernel = "learned"
    categorical: Any
    tol: float | None
    warm_start: bool

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _settings(self, parameters: dict[str, Any]) -> Settings:
        given = {name: value for name, value in parameters.items() if name not in ("categorical", "warm_start")}
        for name, default in learned_defaults(given["effort"], given["loss"]).items():
            if given.get(name) is None:
                given[name] = default
        return super()._settings(given | {"kernel": self.kernel})

    def _features(self, X: Any) -> Features:
        from krr_dask._tables import frames

        text_columns = [] if self.categorical is None else list(map(str, np.atleast_1d(self.categorical)))
        most_bytes = inputs.bytes_made_at_once(self)
        if not (named.is_frame(X) and X.ndim == 2):
            if text_columns:
                raise InputError("categorical names columns of a data frame, but X is an array. Pass a data frame.")
            X = super()._features(X).X
            if not isinstance(X, np.ndarray):
                return Features.of(X)
            coding = frames.matrix_coding(X)
            return Features.of(frames.coded_matrix(X, coding, most_bytes), coding=coding)
        is_lazy = named.is_dask_frame(X)
        coding = frames.frame_coding(X, text_columns)
        no_rows = X._meta if is_lazy else X.iloc[:0]
        validate_data(self, no_rows.rename(columns=str), reset=True, skip_check_array=True)
        convert = partial(frames.densely_encoded, coding=coding, quiet=True)
        if not is_lazy:
            X = frames.coded_frame(X, coding, most_bytes, quiet=True)
        return Features.of(X, convert, coding)

    def _coded(self, X: Any) -> Features:
        """Code X as in the fit. After a fit on an array, its columns go by position."""
        check_is_fitted(self)
        if hasattr(self, "feature_names_in_") or "job" in self._interface or "coding" not in self._interface:
            return super()._coded(X)
        X = inputs.features(self, named.received(X, "X"), reset=False)
        return super()._coded(X.map_partitions(named.floats) if named.is_dask_frame(X) else X)

    def _start(self, features: Features, width: int) -> WarmStart | None:
        if not isinstance(self.warm_start, bool | np.bool_):
            raise InputError(
                f"warm_start must be True or False; got {self.warm_start!r}. Load a model, and set it there."
            )
        if not (self.warm_start and self.__sklearn_is_fitted__()):
            return None
        return WarmStart.of(self._model, self._service.coding, features.coding, width)

    def _adopt(self, model: Model, interface: dict[str, Any], X: Any = None) -> Self:
        super()._adopt(model, interface, X)
        self.feature_importances_ = model.required(Importances).shares
        self.stages_ = model.basis.stage_count
        self.n_features_in_ = len(self.feature_importances_)
        return self

    def _stored_parameters(self) -> dict[str, Any]:
        later = {"warm_start": True} if self.warm_start else {}  # earlier releases refuse a parameter that they lack
        return super()._stored_parameters() | describe({"categorical": self.categorical, "tol": self.tol}) | later


@documented(FOR_LEARNED, attributes=(*LEARNED_ATTRIBUTES, "signal_variance_"))
class AutoKernelRegressor(_Auto, Regressor, Uncertain):
    """Regression on a raw table, with a kernel that is learned from it.

    It learns a warp and a scale for each feature, in a sum of Matérn and Laplacian terms, at a cost that does not grow
    with the rows. On few or noisy rows it holds back, down to a linear model or a constant. Held-out rows choose the
    penalty and calibrate ``predict_interval``; repeated rows, and any ``groups`` given to ``fit``, are held out
    together. Then it fits all the rows: as :class:`KernelRegressor` would, or past 6,000 rows in stages of local
    cells. A job with ``kernel: learned`` makes the same model.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> from krr_dask import AutoKernelRegressor
    >>> random = np.random.default_rng(0)
    >>> table = pd.DataFrame({"area": random.uniform(30, 90, 60), "town": ["Ayr", "Ely"] * 30})
    >>> price = 3 * table.area + 20 * (table.town == "Ely") + random.normal(0, 5, 60)
    >>> model = AutoKernelRegressor(effort="fast").fit(table, price)
    >>> round(model.score(table, price), 1)
    1.0
    >>> model.feature_names_in_[model.feature_importances_.argmax()]
    'area'
    >>> lower, upper = model.predict_interval(table, level=0.8)
    """

    def __init__(
        self,
        effort: EffortName = "standard",
        *,
        loss: RegressionLoss = "squared",
        delta: float = 1.0,
        quantile: float = 0.5,
        epsilon: float = 0.1,
        target_transform: TransformName | None = None,
        categorical: Sequence[str] | None = None,
        cv: Any = None,
        solver: SolverName = "auto",
        n_components: int | None = None,
        tol: float | None = None,
        max_iter: int | None = None,
        memory_limit: str | int | None = None,
        work_dir: Folder | None = None,
        random_state: Seed | None = 0,
        verbose: int = 0,
        cell_size: int | None = None,
        time_limit: float | str | None = None,
        warm_start: bool = False,
    ) -> None:
        self._keep(locals())


@documented(FOR_CLASSIFIERS, FOR_LEARNED, attributes=(*LEARNED_ATTRIBUTES, "classes_"))
class AutoKernelClassifier(_Auto, Classifier):
    """Classification on a raw table, with a kernel that is learned from it.

    It learns the kernel as :class:`AutoKernelRegressor` does, and then fits all the rows: as :class:`KernelClassifier`
    would, or past a few thousand rows in stages of local cells.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> from krr_dask import AutoKernelClassifier
    >>> random = np.random.default_rng(0)
    >>> table = pd.DataFrame({"area": random.uniform(30, 90, 60), "town": ["Ayr", "Ely"] * 30})
    >>> size = np.where(table.area + random.normal(0, 8, 60) > 60, "large", "small")
    >>> model = AutoKernelClassifier(effort="fast").fit(table, size)
    >>> model.predict(pd.DataFrame({"area": [35, 85], "town": "Ayr"})).tolist()
    ['small', 'large']
    """

    def __init__(
        self,
        effort: EffortName = "standard",
        *,
        loss: ClassificationLoss = "logistic",
        multi_class: MultiClassName | None = None,
        class_weight: ClassWeights | None = None,
        categorical: Sequence[str] | None = None,
        cv: Any = None,
        solver: SolverName = "auto",
        n_components: int | None = None,
        tol: float | None = None,
        max_iter: int | None = None,
        memory_limit: str | int | None = None,
        work_dir: Folder | None = None,
        random_state: Seed | None = 0,
        verbose: int = 0,
        cell_size: int | None = None,
        time_limit: float | str | None = None,
        warm_start: bool = False,
    ) -> None:
        self._keep(locals())

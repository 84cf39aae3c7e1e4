"""What the estimators that choose their own settings do alike."""

from numbers import Real
from typing import Any, Self

import numpy as np

from krr_dask._data.arrays import is_lazy
from krr_dask._estimators import inputs
from krr_dask._estimators.base import KernelEstimator
from krr_dask._formats.identity import TUNE_KEYS, counted
from krr_dask._model.model import Model
from krr_dask._runtime.context import Context
from krr_dask._settings import Search, Settings
from krr_dask._specs import describe
from krr_dask._training.problem import Data
from krr_dask._tuning import folds
from krr_dask._tuning.search import tune
from krr_dask.errors import InputError


class Tuned(KernelEstimator):
    def _settings(self, parameters: dict[str, Any]) -> Settings:
        return super()._settings({name: value for name, value in parameters.items() if name not in Search.model_fields})

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Tune, then fit all the rows. ``groups`` goes to the splitter given as ``cv``."""
        return self._fit(X, y, sample_weight, groups)

    def _train(
        self, context: Context, data: Data, settings: Settings, parameters: dict[str, Any], given: dict[str, Any]
    ) -> Model:
        search = Search.checked({name: value for name, value in parameters.items() if name in Search.model_fields})
        count, y, groups = data.rows.count, given["y"], given["groups"]
        cv = search.held_out(settings, count)
        if cv is not None and not isinstance(cv, Real):
            y, groups = (np.asarray(values) if is_lazy(values) else values for values in (y, groups))
            made = folds.from_splitter(search.cv, count, y, groups)
        elif groups is not None:
            raise InputError("groups would be ignored with this cv. Pass a splitter such as GroupKFold as cv.")
        else:
            seed = settings.random_state if isinstance(settings.random_state, int | np.integer) else 0
            learned = settings.family.learned  # it holds out the rows that a job would
            made = folds.by_position(cv, count, int(seed) + learned, shuffle=settings.classifies or learned)
        identity = None if search.cv is None else made.description + made.identity
        share, divided = folds.training_share(cv, len(made.train)), made.parts is not None
        scheme = folds.Scheme(
            make=lambda _: made, count=len(made.train), share=share, divided=divided, identity=identity
        )
        return tune(context, data, settings, search, scheme)

    def _adopt(self, model: Model, interface: dict[str, Any], X: Any = None) -> Self:
        settings = model.settings
        self.alpha_ = np.array(settings.alpha) if isinstance(settings.alpha, list) else settings.alpha
        if isinstance(settings.alpha, list) and interface["flat"] and len(settings.alpha) == 1:
            self.alpha_ = settings.alpha[0]
        self.gamma_ = settings.gamma
        self.length_scale_ = (
            np.array(settings.length_scale) if isinstance(settings.length_scale, list) else settings.length_scale
        )
        self.kernel_ = kernel = settings.make_kernel(model.features)
        self.__dict__.pop("kernel_weights_", None)
        if "kernel_weights" in model.arrays:
            self.kernel_weights_ = model.arrays["kernel_weights"]
        if settings.gamma is None and settings.length_scale is None:  # the default width
            self.gamma_ = settings.family.gamma(None, model.features) or getattr(kernel, "gamma", None)
            self.length_scale_ = getattr(kernel, "length_scale", None)
        assert model.facts.tuning is not None
        self.cv_results_ = {name: _column(name, values) for name, values in model.facts.tuning.results.items()}
        return super()._adopt(model, interface, X)

    def _stored_parameters(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in (*Search.model_fields, "gamma") if hasattr(self, name)}
        given = counted(given, {"weights_per_target": False}, TUNE_KEYS | {"gamma"})
        stored = inputs.named_parameters(given, self._interface.get("names", {}))
        return describe(stored | {"cv": stored["cv"] if isinstance(stored["cv"], Real | str) else None})


def _column(name: str, values: list[Any]) -> Any:
    """A stored model spells NaN as null. Lists stay lists, so that the table makes a data frame."""
    if any(isinstance(value, list) for value in values):
        return [np.array(value, float) for value in values]
    return np.array(values, bool if name == "converged" else float)

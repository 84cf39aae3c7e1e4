"""What the estimators that choose their own settings do alike."""

import hashlib
from functools import partial
from numbers import Real
from typing import Any, Literal, Self

import numpy as np

from krr_dask._data.arrays import is_lazy
from krr_dask._estimators import inputs
from krr_dask._estimators.base import KernelEstimator
from krr_dask._estimators.features import Features
from krr_dask._formats.facts import BY_LIKELIHOOD
from krr_dask._formats.identity import TUNE_KEYS, counted
from krr_dask._model.basis import BandedBasis
from krr_dask._model.model import Model
from krr_dask._runtime.context import Context
from krr_dask._settings import Search, Settings
from krr_dask._specs import describe
from krr_dask._training.problem import Data
from krr_dask._tuning import folds
from krr_dask._tuning.learned.earlier import WarmStart
from krr_dask._tuning.search import tune
from krr_dask.errors import InputError
from krr_dask.kernels._distance import Matern
from krr_dask.kernels._rotated import Rotated


def _scheme(settings: Settings, search: Search, count: int, y: Any, groups: Any) -> folds.Scheme:
    """Return how the ``count`` rows are to be held out."""
    if search.by_likelihood and count < 2:
        raise InputError("The likelihood needs at least two rows; got n_samples=1.")
    cv = search.held_out(settings, count)
    learned = settings.family.learned
    seed = int(settings.random_state) if isinstance(settings.random_state, int | np.integer) else 0
    if learned:  # it holds out the rows that a job would
        seed += 1
    groups = np.asarray(groups) if is_lazy(groups) else groups
    codes = inputs.group_codes(groups, count).astype(np.uint64) if learned and groups is not None else None
    split: Literal["random", "group", "splitter"]
    if cv is not None and not isinstance(cv, Real):
        split = "splitter"
        made = folds.from_splitter(search.cv, count, np.asarray(y) if is_lazy(y) else y, groups)
    elif codes is not None:
        split = "group"
        made = folds.by_unit(cv, codes, seed)
    elif groups is not None:
        raise InputError("groups would be ignored with this cv. Pass a splitter such as GroupKFold as cv.")
    else:
        split = "random"
        made = folds.by_position(cv, count, seed, shuffle=settings.classifies or learned)
    identity = None if search.cv is None else made.description + made.identity
    if codes is not None and split == "group":
        identity = made.description + hashlib.sha256(codes.data).hexdigest()
    return folds.Scheme(
        make=lambda _: made,
        count=len(made.train),
        share=folds.training_share(cv, len(made.train)),
        divided=made.parts is not None,
        identity=identity,
        split=split,
        seed=seed,
        grouping=None if codes is None else partial(folds.with_groups, codes=codes),
    )


class Tuned(KernelEstimator):
    """An estimator that chooses its penalty, and perhaps its kernel, before it fits all the rows."""

    def _settings(self, parameters: dict[str, Any]) -> Settings:
        return super()._settings({name: value for name, value in parameters.items() if name not in Search.model_fields})

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Tune, then fit all the rows. ``groups`` goes to the splitter given as ``cv``.

        The estimators that learn their kernel need no splitter: they keep each group together wherever they hold
        rows out.
        """
        return self._fit(X, y, sample_weight, groups)

    def _train(
        self,
        context: Context,
        data: Data,
        settings: Settings,
        parameters: dict[str, Any],
        given: dict[str, Any],
        features: Features,
    ) -> Model:
        search = Search.checked({name: value for name, value in parameters.items() if name in Search.model_fields})
        scheme = _scheme(settings, search, data.rows.count, given["y"], given["groups"])
        return tune(context, data, settings, search, scheme, start=self._start(features, data.rows.features))

    def _start(self, features: Features, width: int) -> WarmStart | None:
        """Return what a fit on these features, of this width once they are coded, starts from."""
        return None

    def _adopt(self, model: Model, interface: dict[str, Any], X: Any = None) -> Self:
        settings = model.settings
        self.alpha_ = np.array(settings.alpha) if isinstance(settings.alpha, list) else settings.alpha
        if isinstance(settings.alpha, list) and interface["flat"] and len(settings.alpha) == 1:
            self.alpha_ = settings.alpha[0]
        self.gamma_ = settings.gamma
        self.length_scale_ = (
            np.array(settings.length_scale) if isinstance(settings.length_scale, list) else settings.length_scale
        )
        self.kernel_ = settings.make_kernel(model.features)
        for name in ("kernel_weights_", "log_marginal_likelihood_", "nu_"):
            self.__dict__.pop(name, None)
        matern = self.kernel_.kernel if isinstance(self.kernel_, Rotated) else self.kernel_
        if isinstance(matern, Matern):
            self.nu_ = matern.nu
        if isinstance(model.basis, BandedBasis):
            self.kernel_weights_ = model.basis.weights
        if settings.gamma is None and settings.length_scale is None:  # the default width
            self.gamma_ = settings.family.gamma(None, model.features) or getattr(self.kernel_, "gamma", None)
            self.length_scale_ = getattr(self.kernel_, "length_scale", None)
        assert model.facts.tuning is not None
        if model.facts.tuning.cv == BY_LIKELIHOOD:
            found = model.facts.tuning.log_likelihood
            self.log_marginal_likelihood_ = np.nan if found is None else found
        self.cv_results_ = {name: _column(name, values) for name, values in model.facts.tuning.results.items()}
        return super()._adopt(model, interface, X)

    def _stored_parameters(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in (*Search.model_fields, "gamma") if hasattr(self, name)}
        given = counted(given, {"weights_per_target": False}, TUNE_KEYS | {"gamma"})
        stored = inputs.named_parameters(given, self._interface.get("names", {}))
        if isinstance(getattr(self, "nu", None), str):
            stored["nu"] = self.nu
        if isinstance(self.kernel, str) and isinstance(self._model.settings.kernel, Rotated):
            stored |= {"kernel": self.kernel, "nu": self.nu}
        return describe(stored | {"cv": stored["cv"] if isinstance(stored["cv"], Real | str) else None})


def _column(name: str, values: list[Any]) -> Any:
    """Return a column of ``cv_results_``, with NaN for null. Lists stay lists, so that it fits in a data frame."""
    if any(isinstance(value, list) for value in values):
        return [np.array(value, float) for value in values]
    return np.array(values, bool if name == "converged" else float)

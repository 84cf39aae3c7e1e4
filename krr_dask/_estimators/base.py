"""What all the estimators do alike: fit through the one training path, predict, save."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.validation import check_is_fitted

from krr_dask._data import named
from krr_dask._data.aligned import Convert, aligned
from krr_dask._data.arrays import dask_rows, is_lazy, large_blocks_explained, lazy_features, opened
from krr_dask._data.location import Location
from krr_dask._estimators import inputs
from krr_dask._estimators.applying import Prediction, Response
from krr_dask._estimators.availability import available_with, require_novelty
from krr_dask._estimators.features import Features
from krr_dask._estimators.precomputed import numbered_rows, stored_matrix
from krr_dask._estimators.service import Service, as_mappings
from krr_dask._estimators.signatures import Folder, RowValues
from krr_dask._formats.facts import Roles
from krr_dask._model.basis import KernelBasis
from krr_dask._model.conformal import ConformalScale
from krr_dask._model.model import Model, ModelKind
from krr_dask._model.parts import LinearCoefficients
from krr_dask._model.predict import Novelties, Predictor
from krr_dask._model.ranges import Ranges
from krr_dask._runtime.context import Context
from krr_dask._runtime.notebook import notebook_bar
from krr_dask._runtime.opening import open_context
from krr_dask._runtime.progress import shown
from krr_dask._settings import Settings
from krr_dask._solvers.choice import require_known_solver
from krr_dask._specs import describe
from krr_dask._storage.manifest import Interface
from krr_dask._storage.model_state import Packer, model_from_state, model_state, require_readable, upgraded
from krr_dask._training import factor_cache
from krr_dask._training.added_rows import on_growable_route
from krr_dask._training.problem import Data, reads_in_place
from krr_dask._tuning.known_noise import fit
from krr_dask._types import Array
from krr_dask.kernels._base import Builtin
from krr_dask.kernels._composed import finder
from krr_dask.kernels._named import family

#: The attributes that are dictionaries in which a kernel or a loss may stand.
_NESTED_STATE = ("_interface", "_fitted_parameters")


@contextmanager
def working(settings: Settings) -> Iterator[Context]:
    """Open the context of a fit, and show its progress as ``verbose`` asks."""
    with (
        shown(settings.verbose > 0),
        open_context(settings.memory_limit) as context,
        notebook_bar(context.progress, settings.verbose >= 0),
    ):
        yield context


class KernelEstimator(BaseEstimator):
    """The base of the estimators. A subclass says how its input is checked and its model is trained."""

    _model: Model
    #: JSON data that is stored with the model: whether y was one-dimensional, and what a job adds.
    _interface: dict[str, Any]
    _service: Service
    kernel: Any
    memory_limit: Any

    def _keep(self, arguments: dict[str, Any]) -> None:
        """Set each of the constructor's arguments as an attribute, unchanged, as scikit-learn requires."""
        for name in self._get_param_names():
            setattr(self, name, arguments[name])

    def _settings(self, parameters: dict[str, Any]) -> Settings:
        settings = Settings.checked(parameters)
        require_known_solver(settings.solver)
        return settings

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = family(self.kernel).precomputed
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def _features(self, X: Any) -> Features:
        return Features.of(inputs.features(self, X, reset=True))

    def _targets(self, y: Any, classes: Any) -> tuple[Array | None, Any]:
        """Return the classes, which a regression does not have, and y as numbers. ``classes`` may be known already."""
        return None, inputs.numbers(y, "y")

    def _train(
        self,
        context: Context,
        data: Data,
        settings: Settings,
        parameters: dict[str, Any],
        given: dict[str, Any],
        features: Features,
    ) -> Model:
        return fit(context, data, settings)

    def _aligned(self, context: Context, features: Features, given: dict[str, Any]) -> dict[str, Any]:
        """Return the inputs, with Dask's as arrays whose rows belong together. ``features`` is the checked X."""
        converts: dict[str, Convert] = {"X": features.convert, "sample_weight": named.floats, "groups": np.asarray}
        converts["noise_variance"] = named.floats
        converts["y"] = np.asarray if is_classifier(self) else named.floats
        # A pandas X goes in as it came, because its index can show that a lazy y is in another order.
        values = {"X": features.X if features.is_lazy else given["X"]}
        values |= {name: opened(named.bare(value), name) for name, value in given.items() if name != "X"}
        budget = context.budget
        limit = budget.worker_limit if budget.workers else budget.limit
        values = aligned(values, converts, budget.threads, limit)
        return values if features.is_lazy else values | {"X": features.X}

    def _fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        groups: Any = None,
        rows_follow: bool = False,
        classes: Any = None,
        noise_variance: Any = None,
    ) -> Self:
        """Fit from scratch. With ``rows_follow``, do so in a way that lets ``partial_fit`` add to the model."""
        before = dict(vars(self))
        try:
            given = inputs.received(X=X, y=y, sample_weight=sample_weight, groups=groups, noise_variance=noise_variance)
            names = inputs.names_of(given["X"], given["y"])
            parameters = inputs.named_parameters(self.get_params(deep=False), names)
            settings = self._settings(parameters)
            inputs.require_targets(self, y)
            features = self._features(given["X"])
            if "_model" in before:
                factor_cache.pop(self._model)
            with working(settings) as context:
                K = features.X if is_lazy(features.X) and not named.is_frame(features.X) else None
                matrix = stored_matrix(K) if K is not None and reads_in_place(settings) else None
                if matrix is not None:
                    given["X"] = numbered_rows(matrix.row_offsets[-1])
                    features = Features.of(given["X"])
                given = self._aligned(context, features, given)
                classes, y = self._targets(given["y"], classes)
                rows = inputs.rows_of(given, y)
                feature_names = getattr(self, "feature_names_in_", names.get("features"))
                column_groups = list(features.coding.groups().values()) if features.coding else None
                data = Data(
                    rows,
                    classes,
                    find=finder(feature_names),
                    groups=column_groups,
                    grows=classes is None,
                    rows_follow=rows_follow,
                    has_noise=noise_variance is not None,
                    matrix=matrix,
                )
                settings = self._with_penalties_by_class(settings, data)
                if rows_follow:
                    settings = on_growable_route(context, data, settings)
                with large_blocks_explained(data.rows):
                    model = self._train(context, data, settings, parameters, given, features)
        except BaseException:  # a failed fit leaves the earlier one whole
            self.__dict__ = before
            raise
        interface: dict[str, Any] = {"flat": len(y.shape) == 1 or classes is not None}
        if names:
            interface["names"] = names
        if features.coding:
            interface["coding"] = features.coding.to_json()
        if isinstance(self.kernel, Builtin | dict) and self.kernel != model.settings.kernel:
            interface["kernel"] = copy.deepcopy(self.kernel)  # the model's kernel has its columns by position
        return self._adopt(model, interface, given["X"] if matrix is None else K)

    def _with_penalties_by_class(self, settings: Settings, data: Data) -> Settings:
        """Return the settings, with a penalty that is named by class in the order of the classes."""
        if data.classes is None or data.outputs == 1:
            return settings
        name = "alpha" if settings.lam is None else "lam"
        penalty = getattr(self, name, None)
        if named.labels(penalty, 0) is None:
            return settings
        return settings.replace(**{name: named.vector(penalty, data.classes, name, "the classes").tolist()})

    def _adopt(self, model: Model, interface: dict[str, Any], X: Any = None) -> Self:
        """Set the fitted attributes, shaped as scikit-learn's ``Ridge`` and ``KernelRidge`` shape theirs."""
        for name in ("dual_coef_", "coef_", "X_fit_", "centers_", "signal_variance_", "trend_coef_", "_predictors"):
            self.__dict__.pop(name, None)
        self._model = model
        self._interface = interface
        self._service = Service(model, interface)
        facts = model.facts
        self.solver_ = facts.solver
        self.n_iter_ = facts.iterations
        self.converged_ = facts.converged
        self.n_features_in_ = model.features
        self.residual_ = self._shaped(np.array(facts.residual, float))
        self.duality_gap_ = self._shaped(np.array(facts.duality_gap, float))
        self.residual_check_ = None if facts.tree_check is None else facts.tree_check.model_dump(exclude={"digits"})
        if model.settings.is_ridge and model.classes is None:
            self.signal_variance_ = self._shaped(model.signal_variance)
        self._set_coefficients(model)
        if model.kind is ModelKind.CENTERS:
            self.centers_ = _centers_of(model)
        elif model.kind.is_dual:
            training_rows = _centers_of(model) if X is None else X
            if training_rows is not None:
                self.X_fit_ = training_rows
        return self

    def _set_coefficients(self, model: Model) -> None:
        self.intercept_ = self._shaped(model.intercept)
        if model.kind is ModelKind.FEATURES:
            self.coef_ = self._shaped(model.coefficients).T
        elif model.kind is not ModelKind.STAGES:
            self.dual_coef_ = self._shaped(model.coefficients)
        linear = model.part(LinearCoefficients)
        if linear is not None:
            self.coef_ = self._shaped(linear.values).T
            if model.scaler is not None and not model.settings.standardize:  # it was only centred, to keep its digits
                self.intercept_ = self._shaped(model.intercept - model.scaler.mean @ linear.values)
        if model.trend is not None and model.trend_coefficients is not None:
            constant, coefficients = model.trend.in_users_units(model.trend_coefficients)
            self.intercept_ = self.intercept_ + self._shaped(constant)
            self.trend_coef_ = self._shaped(coefficients).T

    def __getattr__(self, name: str) -> Any:
        """Make a local model's ``X_fit_`` and ``dual_coef_`` when they are asked for, since they are copies."""
        form = self._model.basis.dual_form() if name in ("X_fit_", "dual_coef_") and "_model" in vars(self) else None
        if form is None:
            return object.__getattribute__(self, name)  # for its error, which may be that of an absent method
        table = form.table.features_in_memory() if form.is_held else lazy_features(form.table)
        return table[:, form.features] if name == "X_fit_" else self._shaped(table[:, form.coefficients])

    def _shaped(self, columns: Any) -> Any:
        """Return the values without their last axis, over the targets, if y had no such axis."""
        if not self._interface["flat"] or columns.shape[-1] != 1:
            return columns
        return columns[0] if columns.ndim == 1 else columns[:, 0]

    def _coded(self, X: Any) -> Features:
        """Return X checked against the fit. A job's model takes a raw table, and codes it as the job did."""
        check_is_fitted(self)
        X = named.received(X, "X")
        names = self._interface.get("names", {})
        if "coding" in self._interface:
            from krr_dask._tables.frames import coded_input

            return Features.of(*coded_input(self._interface["coding"], X))
        if not (named.is_frame(X) and hasattr(self, "feature_names_in_")):  # scikit-learn checks a frame's names
            features = names.get("features", getattr(self, "feature_names_in_", None))
            X = named.columns_like(X, features, names.get("dims"), "X", "the fitted columns")
        return Features.of(inputs.features(self, X, reset=False))

    def _rows_to_predict(self, X: Any) -> Features:
        """Return what ``_coded`` does. X may also be a mapping, or a list of them."""
        self._fitted_model()
        features = self._service.plainly_coded(X)
        if features is not None:
            return Features.of(features)
        rows = as_mappings(X)
        return self._coded(
            X if rows is None else self._service.as_frame(rows, getattr(self, "feature_names_in_", None))
        )

    def _predictor(self, context: Context, with_std: bool, kriging: bool) -> Predictor:
        """Return a predictor. The latest one with a posterior is kept, since that is costly to prepare."""
        if not with_std:
            return Predictor.of(self._model, False, context.budget)
        asked = getattr(self, "deviations", self._model.settings.deviations)
        deviations = Settings.checked({"deviations": asked}).deviations
        key = kriging, deviations
        kept = getattr(self, "_predictors", {})
        if key not in kept:
            model = replace(self._model, settings=self._model.settings.replace(deviations=deviations))
            kept = {key: Predictor.of(model, True, context.budget, kriging)}
            self._predictors = kept
        return kept[key]

    def _values(
        self,
        X: Any,
        response: Response = np.asarray,
        with_std: bool = False,
        kriging: bool = False,
        spread: ConformalScale | None = None,
    ) -> Any:
        """Return ``response`` of the values of f, and of the latent deviations or the spread beside them if asked."""

        def predictor(context: Context) -> Predictor:
            return replace(self._predictor(context, with_std, kriging), spread=spread)

        features = self._rows_to_predict(X)
        if not (with_std or features.is_lazy) and self._service.is_small(features.X):
            return response(self._service.values(features.X, with_spread=spread is not None))
        return self._applied(features, predictor, response, self._service.ranges)

    def _applied(
        self,
        features: Features,
        predictor: Callable[[Context], Predictor],
        response: Response,
        ranges: Ranges | None = None,
    ) -> Any:
        """Return ``response`` of the predictor's values at these rows. The result is lazy if they are."""
        with open_context(self.memory_limit) as context:
            return features.predicted(context, Prediction(predictor(context), response, ranges=ranges))

    def _fitted_model(self) -> Model:
        """Return the model, or raise scikit-learn's error. Its own check takes as long as a small prediction."""
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        return self._model

    def _response(self) -> Response:
        return self._fitted_model().response

    @available_with(require_novelty)
    def predict_novelty(self, X: Any) -> RowValues:
        """Return for each row the share of the training rows that the model knew better, from 0 to 1.

        Rows like the training rows get values all over that range. It is 1 for a level that training never saw, and for
        a value well beyond a column's range. The result is lazy for Dask or Zarr input. The method is absent for a
        precomputed kernel, and for primal and random-feature models of over 2,000 features.
        """
        features = self._rows_to_predict(X)
        if not features.is_lazy and self._service.is_small(features.X):
            return self._service.novelties(features.X)
        predictor = Novelties(self._model, novelty=self._service.novelty)
        return self._applied(features, lambda _: predictor, np.ravel)

    def to_onnx(self, path: Folder, level: float | None = None, storage_options: dict[str, Any] | None = None) -> None:
        """Write the model with its column coding as one ONNX file, which predicts without this package.

        A model of an array has the float64 input ``X``, and one of a table has an input for each column. The outputs
        are ``prediction``, and where they apply ``probabilities``, ``lower`` and ``upper``. ``level`` is that of the
        learned kernel's intervals; None means the job's, or 0.9. It needs the ``onnx`` extra, and checks the file if
        onnxruntime is installed.
        """
        from krr_dask._export.file import export_model

        model, interface = self._stored_form()
        export_model(model, Interface.model_validate(interface), Location.of(path, storage_options), level)

    def _like_fitted(self, X: Any, y: Any, sample_weight: Any, noise_variance: Any = None) -> dict[str, Any]:
        """Return the inputs by name, with the targets in the fitted order."""
        names = self._interface.get("names", {})
        given = inputs.received(X=X, y=y, sample_weight=sample_weight, noise_variance=noise_variance)
        targets = names.get("targets", self._interface.get("targets"))
        if len(targets or ()) > 1:
            given["y"] = named.columns_like(given["y"], targets, names.get("target_dims"), "y", "the fitted targets")
        return given

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R², or a classifier's accuracy. Rows pair as in ``fit``; y and the predictions are held in memory."""
        check_is_fitted(self)
        given = self._like_fitted(X, y, sample_weight)
        metric = accuracy_score if is_classifier(self) else r2_score
        if not any(is_lazy(named.bare(value)) for value in given.values()):
            predicted = self.predict(given["X"])
            return metric(named.bare(given["y"]), predicted, sample_weight=named.bare(given["sample_weight"]))
        import dask

        features = self._coded(given["X"])
        with open_context(self.memory_limit) as context:
            given = self._aligned(context, features, given)
            prediction = Prediction(Predictor(self._model), self._response())
            predicted = Features.of(given["X"]).predicted(context, prediction)
            y, predicted, weights = dask.compute(given["y"], predicted, given["sample_weight"], traverse=False)
        return metric(y, predicted, sample_weight=weights)

    def __getstate__(self) -> dict[str, Any]:
        """Return the attributes, with the model in its stored form, so that a pickle outlives the private classes."""
        packer = Packer()
        state = packer.pack(super().__getstate__())
        state.pop("_predictors", None)
        state.pop("_service", None)
        for name in _NESTED_STATE:
            if state.get(name):
                state[name] = packer.pack(state[name])
        if "_model" in state:
            state["_stored_model"] = model_state(state.pop("_model"), packer)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the attributes. An earlier release's state holds the model itself, and lacks later parameters."""
        stored = state.get("_stored_model")
        if stored is not None:
            require_readable(stored)
        packer = Packer(None if stored is None else stored["written_by"])
        state = packer.unpack(state)
        for name in _NESTED_STATE:
            if state.get(name):
                state[name] = packer.unpack(state[name])
        if stored is not None:
            state["_model"] = model_from_state(state.pop("_stored_model"), packer)
        elif "_model" in state:
            state["_model"] = upgraded(state["_model"])
        state.pop("_predictors", None)
        declared = inspect.signature(type(self)).parameters.values()
        defaults = {
            parameter.name: parameter.default for parameter in declared if parameter.default is not parameter.empty
        }
        super().__setstate__(defaults | state)
        if self.__sklearn_is_fitted__():
            self._service = Service(self._model, self._interface)

    def _stored_parameters(self) -> dict[str, Any]:
        """Return the constructor's arguments that the model's settings do not hold, as JSON data."""
        return {}

    def save(self, path: Folder, storage_options: dict[str, Any] | None = None) -> None:
        """Store the fitted model as a Zarr group, with no pickle. ``load_model`` opens it.

        A model already at ``path`` is replaced only once the new one is complete. ``path`` may be a URL,
        with ``storage_options`` for fsspec.
        """
        from krr_dask._storage.model_store import save_model

        save_model(Location.of(path, storage_options), *self._stored_form())

    def _stored_form(self) -> tuple[Model, dict[str, Any]]:
        """Return the model and its interface as they are stored."""
        model = self._fitted_model()
        names = self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else None
        interface = dict(self._interface)
        given_names = interface.pop("names", {})
        if "dims" in given_names:  # so that a DataArray's columns still go by name
            names = given_names.get("features")
        kind = next(cls.__name__ for cls in type(self).__mro__ if cls.__module__.startswith("krr_dask."))
        by_name = {"kernel": describe(interface.pop("kernel"))} if "kernel" in interface else {}
        interface |= {
            "estimator": kind,
            "parameters": self._stored_parameters() | by_name,
            "feature_names": names,
        }
        targets = given_names.get("targets") or given_names.get("target")
        return model.with_facts(roles=Roles(targets=targets)) if targets else model, interface


def _centers_of(model: Model) -> Any:
    """Return the centres as one array, which is lazy if they are in storage.

    There is none for a precomputed kernel, nor once rows have been added to those in storage.
    """
    if not isinstance(model.basis, KernelBasis):
        return None
    centers = model.basis.centers
    if centers.in_memory:
        return centers.features_in_memory()
    return dask_rows(centers.parts[0][0].array) if isinstance(centers.parts[0], tuple) else None

"""What all the estimators do alike: fit through the one training path, predict, save."""

import os
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from krr_dask._data.arrays import dask_rows, is_lazy, rows_from_arrays
from krr_dask._data.checks import require_finite
from krr_dask._data.location import Location
from krr_dask._data.rows import as_float, stack
from krr_dask._estimators import inputs
from krr_dask._linalg.threads import serial_blas
from krr_dask._model.basis import KernelBasis
from krr_dask._model.model import Model
from krr_dask._model.predict import Predictor
from krr_dask._runtime.context import Context
from krr_dask._runtime.opening import open_context
from krr_dask._runtime.progress import shown
from krr_dask._settings import Settings
from krr_dask._tiles.base import spans
from krr_dask._training.fit import fit
from krr_dask._training.problem import Data
from krr_dask._types import Array, Matrix


def _predict_block(predictor: Predictor, X: Matrix, first_row: int) -> Array:
    X = as_float(X)
    require_finite("X", X, first_row)
    with serial_blas():
        return predictor(X)


def _predict_lazy_block(X: Matrix, predictor: Predictor, block_info: Any = None) -> Array:
    return _predict_block(predictor, X, block_info[0]["array-location"][0][0])


class KernelEstimator(BaseEstimator):
    _model: Model
    #: JSON data that is stored with the model: whether y was one-dimensional, and what a job adds.
    _interface: dict[str, Any]
    kernel: Any
    memory_limit: Any

    def _keep(self, arguments: dict[str, Any]) -> None:
        for name in self._get_param_names():
            setattr(self, name, arguments[name])

    def _settings(self) -> Settings:
        return Settings.checked(self.get_params(deep=False))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = isinstance(self.kernel, str) and self.kernel == "precomputed"
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def _targets(self, y: Any) -> tuple[Array | None, Any]:
        return None, inputs.numbers(y, "y")

    def _fit(self, X: Any, y: Any, sample_weight: Any, train: Callable[[Context, Data, Settings], Model] = fit) -> Self:
        before = dict(vars(self))
        try:
            settings = self._settings()
            inputs.require_targets(self, y)
            X = inputs.features(self, X, reset=True)
            classes, y = self._targets(y)
            data = Data(rows_from_arrays(X, y, inputs.weights(sample_weight)), classes)
            with shown(bool(settings.verbose)), open_context(settings.memory_limit) as context:
                model = train(context, data, settings)
        except BaseException:  # a failed fit leaves the earlier one whole
            self.__dict__ = before
            raise
        return self._adopt(model, {"flat": len(y.shape) == 1 or classes is not None}, X)

    def _adopt(self, model: Model, interface: dict[str, Any], X: Any = None) -> Self:
        """Set the fitted attributes, shaped as scikit-learn's ``Ridge`` and ``KernelRidge`` shape theirs."""
        for name in ("dual_coef_", "coef_", "X_fit_", "centers_", "signal_variance_", "_predictor"):
            self.__dict__.pop(name, None)
        self._model, self._interface, facts = model, interface, model.facts
        self.solver_, self.n_iter_, self.converged_ = facts["solver"], facts["iterations"], facts["converged"]
        self.n_features_in_, self.intercept_ = model.features, self._shaped(model.intercept)
        self.residual_, self.duality_gap_ = (
            self._shaped(np.array(facts[name], float)) for name in ("residual", "duality_gap")
        )
        if model.settings.is_ridge and model.classes is None:
            self.signal_variance_ = self._shaped(model.arrays["signal_variance"])
        if model.is_dual or self.solver_ == "nystrom":
            self.dual_coef_ = self._shaped(model.coefficients)
        else:
            self.coef_ = self._shaped(model.coefficients).T
        if "linear" in model.arrays:
            self.coef_ = self._shaped(model.arrays["linear"]).T
            if model.scaler is not None and not model.settings.standardize:  # only centred, for its digits
                self.intercept_ = self._shaped(model.intercept - model.scaler.mean @ model.arrays["linear"])
        if model.is_dual and (X is not None or isinstance(model.basis, KernelBasis)):
            self.X_fit_ = _stored_rows(model) if X is None else X
        elif self.solver_ == "nystrom":
            self.centers_ = _stored_rows(model)
        return self

    def _shaped(self, columns: Any) -> Any:
        """Without the targets' axis if y had none."""
        if not self._interface["flat"] or columns.shape[-1] != 1:
            return columns
        return columns[0] if columns.ndim == 1 else columns[:, 0]

    def _coded(self, X: Any) -> Any:
        """A job's model takes a raw table, and codes it as the job did."""
        if "coding" not in self._interface:
            return inputs.features(self, X, reset=False)
        from krr_dask._tables.frames import coded_input

        return coded_input(self._interface["coding"], X)

    def _values(self, X: Any, with_std: bool = False) -> Any:
        """f for each row and output, then the latent deviations if asked. Lazy for lazy input."""
        check_is_fitted(self)
        X = self._coded(X)
        with open_context(self.memory_limit) as context:
            predictor = Predictor(self._model)
            if with_std:
                predictor = self._predictor = getattr(self, "_predictor", None) or Predictor.of(
                    self._model, True, context.budget
                )
            width, runner = len(self._model.intercept) * (1 + with_std), context.runner
            if is_lazy(X):
                import dask

                X = dask_rows(X)
                shared = dask.delayed(predictor, traverse=False)
                return X.map_blocks(_predict_lazy_block, shared, chunks=(X.chunks[0], (width,)), meta=np.empty((0, 0)))
            count = X.shape[0]
            if count * predictor.row_seconds < 0.01:
                runner = runner.local
            step = min(
                predictor.task_rows(),
                max(16, (8 << 20) // X.shape[1] // 8),
                max(256, -(-count // (2 * runner.threads))),
            )
            shared, out = runner.share(predictor), np.empty((count, width))
            tasks = ((shared, X[rows], rows.start) for rows in spans(count, step))
            for rows, values in zip(spans(count, step), runner.stream(_predict_block, tasks), strict=True):
                out[rows] = values
            return out

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_predictor"}

    def _stored_parameters(self) -> dict[str, Any]:
        """Constructor arguments that the model's own settings do not hold."""
        return {}

    def save(self, path: "str | os.PathLike[str]", storage_options: dict[str, Any] | None = None) -> None:
        """Store the fitted model as a Zarr group, with no pickle. ``load_model`` opens it.

        A model already at ``path`` is replaced only once the new one is complete. ``path`` may be a URL,
        with ``storage_options`` for fsspec.
        """
        from krr_dask._storage.model_store import save_model

        check_is_fitted(self)
        names = self.feature_names_in_.tolist() if hasattr(self, "feature_names_in_") else None
        kind = next(cls.__name__ for cls in type(self).__mro__ if cls.__module__.startswith("krr_dask."))
        interface = self._interface | {
            "estimator": kind,
            "parameters": self._stored_parameters(),
            "feature_names": names,
        }
        save_model(Location.of(path, storage_options), self._model, interface)


def _stored_rows(model: Model) -> Any:
    assert isinstance(model.basis, KernelBasis)
    centers = model.basis.centers
    if centers.in_memory:
        return stack([centers.block(number).X for number in range(len(centers.parts))])
    return dask_rows(centers.parts[0][0].array)


def mapped(function: Callable[[Array], Array], values: Any, example: Array) -> Any:
    """Apply a function of whole rows to eager or lazy values; ``example`` is its result for one row."""
    if not is_lazy(values):
        return function(values)
    chunks = (values.chunks[0], *((size,) for size in example.shape[1:]))
    return values.map_blocks(function, chunks=chunks, drop_axis=[1] * (example.ndim == 1), meta=example[:0])

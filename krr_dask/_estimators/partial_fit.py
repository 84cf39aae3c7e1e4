"""Adding rows to a fitted model."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from krr_dask._data import named
from krr_dask._data.arrays import is_lazy, large_blocks_explained
from krr_dask._estimators import inputs
from krr_dask._estimators.availability import available_with, require_added_rows
from krr_dask._estimators.base import KernelEstimator, working
from krr_dask._formats.identity import counted
from krr_dask._model.model import Model
from krr_dask._settings import OPERATIONAL, Settings
from krr_dask._training.added_rows import grown
from krr_dask._training.added_rows_warnings import warn_of_kept_basis, warn_of_rows_beyond_warps
from krr_dask.errors import InputError, SettingWarning

#: Parameters whose later changes draw no warning. Most take effect; ``cv`` may be a generator, which cannot be kept.
_FREE_TO_CHANGE = OPERATIONAL | {"deviations", "cv", "warm_start"}


class _Incremental(KernelEstimator):
    """An estimator to whose model rows can be added."""

    #: The parameters when the model was fitted or loaded. A pickle of an earlier release has none.
    _fitted_parameters: dict[str, Any] | None = None

    def _fixed_parameters(self) -> dict[str, Any]:
        """Return the parameters that added rows cannot change, with those inside a kernel object."""
        return {name: value for name, value in self.get_params().items() if name.split("__")[0] not in _FREE_TO_CHANGE}

    def _adopt(self, model: Model, interface: dict[str, Any], X: Any = None) -> Self:
        self._fitted_parameters = self._fixed_parameters()
        return super()._adopt(model, interface, X)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.__sklearn_is_fitted__() and self._fitted_parameters is None:
            self._fitted_parameters = self._fixed_parameters()

    def _warn_of_changed_parameters(self) -> None:
        fitted = self._fitted_parameters or {}
        now = self._fixed_parameters()
        replaced = {name: value for name, value in now.items() if name in fitted and value is not fitted[name]}
        changed = counted(replaced, fitted, frozenset())
        if changed:
            warnings.warn(
                f"partial_fit keeps the settings that the model was fitted with, so the change of {', '.join(changed)} "
                "has no effect. Call fit with all the rows to apply it.",
                SettingWarning,
                stacklevel=3,
            )

    def _feature_names(self) -> Sequence[str] | None:
        """Return the names of the features that the kernel sees, if the input had any."""
        names = getattr(self, "feature_names_in_", None)
        coding = self._service.coding
        return names if names is None or coding is None else coding.feature_names()

    def _add_rows(self, X: Any, y: Any, sample_weight: Any, classes: Any = None, noise_variance: Any = None) -> Self:
        if not self.__sklearn_is_fitted__():
            X, y, sample_weight = (
                value if is_lazy(named.bare(value)) else copy.deepcopy(value) for value in (X, y, sample_weight)
            )
            self._fit(X, y, sample_weight, rows_follow=True, classes=classes, noise_variance=noise_variance)
            warn_of_kept_basis(self._model)
            return self
        inputs.require_targets(self, y)
        self._warn_of_changed_parameters()
        warn_of_kept_basis(self._model)
        operational = {name: value for name, value in self.get_params(deep=False).items() if name in OPERATIONAL}
        settings = Settings.checked(operational)
        given = self._like_fitted(X, y, sample_weight, noise_variance)
        features = self._coded(given["X"])
        with working(settings) as context:
            given = self._aligned(context, features, given)
            _, y = self._targets(given["y"], self._model.classes)
            rows = inputs.rows_of(given, y)
            with large_blocks_explained(rows):
                changes = {name: getattr(settings, name) for name in operational}
                model = grown(context, self._model, rows, changes, has_noise=noise_variance is not None)
            warn_of_rows_beyond_warps(context, model, rows, self._feature_names())
        fitted_parameters = self._fitted_parameters
        interface = dict(self._interface)
        if "job" in interface:  # it is no longer the model that the job would make
            interface["job"] = {"rows": "added"}
        self._adopt(model, interface)
        self._fitted_parameters = fitted_parameters
        return self


class IncrementalRegressor(_Incremental):
    @available_with(require_added_rows)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, *, noise_variance: Any = None) -> Self:
        """Add rows, to get the model of all the rows so far with the kernel, alpha, scaling and centres kept.

        The first call is ``fit``, on a route that can add rows. A local model solves only the cells that gain rows. A
        failed call leaves the model as it was. A warning says when what is kept falls short: a parameter has changed
        since, the first rows were too few for the centres, or the new ones lie outside the range that the kernel was
        learned on. With ``noise_variance``, here or in the first fit, the signal variance is kept too.

        Losses other than the squared one need the local solver. The method is absent for a precomputed kernel,
        ``weights_per_target``, and approximations that keep no sums of their rows.
        """
        return self._add_rows(X, y, sample_weight, noise_variance=noise_variance)


class IncrementalClassifier(_Incremental):
    @available_with(require_added_rows)
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add rows to a local model, solving only the cells that gain some. The kernel and alpha are kept.

        The first call is ``fit``, and needs ``classes`` if later rows will have labels that its y lacks. A failed call
        leaves the model as it was. The method is absent with other solvers, and with ``class_weight="balanced"``.
        """
        if classes is not None and self.__sklearn_is_fitted__():
            fitted = np.asarray(self._model.classes)
            if not np.array_equal(np.unique(classes), fitted):
                raise InputError(f"classes differs from the model's, {fitted.tolist()}. Leave it out, or call fit.")
        return self._add_rows(X, y, sample_weight, classes)

"""Methods that are absent where the settings rule them out, so that ``hasattr`` tells whether one can work.

A fitted estimator goes by the settings that it was fitted with, and any other by its parameters. Each ``require_``
function raises an ``InputError`` that says why the method is absent and what to do.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar, cast

from sklearn.base import is_classifier

from krr_dask._model import novelty
from krr_dask._model.conformal import ConformalScale
from krr_dask._settings import Settings
from krr_dask._solvers.capabilities import Capability
from krr_dask._solvers.choice import METHODS
from krr_dask._training.added_rows import growth_of, require_growable
from krr_dask.errors import InputError
from krr_dask.kernels._base import Builtin, Kernel
from krr_dask.kernels._similarity import FeatureMap

_Method = TypeVar("_Method", bound=Callable[..., Any])
Requirement = Callable[[Any], None]
_EXACT = "solver='exact'"


class UnavailableError(InputError, AttributeError):
    """The estimator's settings rule out the method that was asked for."""


class _ConditionalMethod:
    """A descriptor like that of scikit-learn's ``available_if``, whose error keeps the reason in its message."""

    def __init__(self, function: Callable[..., Any], requirement: Requirement) -> None:
        @functools.wraps(function)
        def checked(estimator: Any, *arguments: Any, **keywords: Any) -> Any:
            return self.__get__(estimator)(*arguments, **keywords)

        self._function = function
        self._requirement = requirement
        self._unbound = checked
        self.__doc__ = function.__doc__

    def __get__(self, estimator: Any, owner: type | None = None) -> Callable[..., Any]:
        if estimator is None:
            return self._unbound
        try:
            self._requirement(estimator)
        except InputError as error:
            raise UnavailableError(
                f"This {type(estimator).__name__} has no {self._function.__name__}. {error}"
            ) from None
        return MethodType(self._function, estimator)


def available_with(requirement: Requirement) -> Callable[[_Method], _Method]:
    """Return a decorator that makes a method absent from the estimators that fail the requirement."""

    def decorate(function: _Method) -> _Method:
        return cast(_Method, _ConditionalMethod(function, requirement))

    return decorate


def _settings_of(estimator: Any) -> Settings:
    """Return the fitted settings, or else the deciding parameters, unchecked since only ``fit`` may refuse them."""
    if estimator.__sklearn_is_fitted__():
        return estimator._model.settings
    names = ("kernel", "degree", "coef0", "loss", "solver", "route", "class_weight")
    return Settings.model_construct(**{name: getattr(estimator, name) for name in names if hasattr(estimator, name)})


def _is_banded(estimator: Any) -> bool:
    if estimator.__sklearn_is_fitted__():
        return hasattr(estimator, "kernel_weights_")
    return bool(getattr(estimator, "weights_per_target", False))


def _require_of_route(estimator: Any, capability: Capability) -> None:
    """Refuse if the route that was taken, or the one that the parameters name, does not declare the capability."""
    source = estimator._model.facts if estimator.__sklearn_is_fitted__() else _settings_of(estimator)
    routes = METHODS[source.solver].routes if source.solver in METHODS else ()
    named = [route for route in routes if route.name == source.route]
    if routes and not any(capability in route.supports for route in named or routes):
        cause = capability.refusal.format(
            subject=f"the {source.route} route" if named else f"the {source.solver} solver"
        )
        serving = [f"route={route.name!r}" for route in routes if capability in route.supports]
        raise InputError(f"{cause} Fit with {' or '.join(serving) or _EXACT}.")


def _is_indefinite(settings: Settings) -> bool:
    if isinstance(settings.kernel, Kernel):
        return not settings.kernel.positive_definite
    try:
        return not settings.make_kernel(features=1).positive_definite
    except (TypeError, ValueError):  # fit explains what is wrong with the parameters
        return False


def _has_gradient(kernel: Any) -> bool:
    """Tell whether all of the kernel's mathematics is this package's."""
    if isinstance(kernel, str | dict):
        return kernel != "precomputed"
    if not isinstance(kernel, Builtin) or isinstance(kernel, FeatureMap) or kernel._is_overridden():
        return False
    return all(_has_gradient(part) for part in vars(kernel).values() if isinstance(part, Kernel))


def require_probabilities(estimator: Any) -> None:
    if not _settings_of(estimator).loss_traits.probabilities:
        raise InputError("Only the logistic loss gives probabilities. Fit with it, or use decision_function.")


def require_gradient(estimator: Any) -> None:
    if not _has_gradient(_settings_of(estimator).kernel):
        raise InputError(
            "The gradient is not known for a precomputed kernel, a FeatureMap or a kernel of your own. Fit with other "
            "kernels of krr_dask.kernels, or take differences of predict."
        )


def require_novelty(estimator: Any) -> None:
    if estimator.__sklearn_is_fitted__():
        novelty.require_novelty(estimator._model)
    elif _settings_of(estimator).family.precomputed:
        raise InputError("Novelty needs the rows' own features, and not a precomputed kernel. Fit those.")


def require_deviations(estimator: Any) -> None:
    settings = _settings_of(estimator)
    if not settings.is_ridge:
        raise InputError("A standard deviation is defined only for regression with the squared loss. Fit with that.")
    if _is_banded(estimator):
        raise InputError(
            "With weights_per_target each target has a kernel of its own, and there are no standard deviations. Fit "
            "one target with its weighted sum to get them."
        )
    if _is_indefinite(settings):
        raise InputError("A standard deviation needs a positive definite kernel. Fit with one such as rbf.")
    _require_of_route(estimator, Capability.DEVIATIONS)


def require_posterior(estimator: Any) -> None:
    require_deviations(estimator)
    if _settings_of(estimator).family.precomputed:
        raise InputError(
            "It needs the kernel between the new rows, which a precomputed one does not give. Fit the features with a "
            "kernel such as rbf, or use predict_std."
        )


def require_intervals(estimator: Any) -> None:
    """Intervals come from the calibration of a learned kernel, or else from the posterior."""
    if estimator.__sklearn_is_fitted__():
        is_calibrated = estimator._model.part(ConformalScale) is not None
    else:
        settings = _settings_of(estimator)
        is_calibrated = settings.family.learned and settings.loss_traits.central
    if not is_calibrated:
        require_deviations(estimator)


def _require_added_rows_of_any_loss(settings: Settings) -> None:
    capability = Capability.ADDED_ROWS_OF_ANY_LOSS
    able = [name for name, method in METHODS.items() if any(capability in route.supports for route in method.routes)]
    is_left_to_auto = settings.solver == "auto" and settings.family.learned
    if settings.solver not in able and not is_left_to_auto:
        raise InputError(f"{capability.refusal.format(subject=f'solver={settings.solver!r}')} Use solver={able[0]!r}.")


def require_added_rows(estimator: Any) -> None:
    if estimator.__sklearn_is_fitted__():
        growth_of(estimator._model)
        return
    settings = _settings_of(estimator)
    require_growable(settings, _is_banded(estimator))
    if is_classifier(estimator) or not settings.is_ridge:
        _require_added_rows_of_any_loss(settings)
    if getattr(estimator, "trend", None) is not None:
        _require_of_route(estimator, Capability.TREND_AND_ADDED_ROWS)
    _require_of_route(estimator, Capability.ADDED_ROWS)

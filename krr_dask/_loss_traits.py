"""The losses by name, and what the rest of the package may know of each beyond its mathematics."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import xlogy

from krr_dask import losses
from krr_dask._types import Array
from krr_dask.errors import InputError
from krr_dask.losses import Loss

_MATHEMATICS = ("value", "gradient", "curvature", "smoothed", "prediction")


def _no_terms(loss: Any, f: Array, y: Array) -> dict[str, Array]:
    return {}


def _pinball(loss: Any, f: Array, y: Array) -> dict[str, Array]:
    return {"pinball_loss": loss.value(f, y), "coverage": y <= loss.prediction(f)}


def _deviance(loss: Any, f: Array, y: Array) -> dict[str, Array]:
    rate = loss.prediction(f)
    return {"poisson_deviance": 2 * (xlogy(y, y / rate) - y + rate)}


def _log_counts(y: Array, mean: Array) -> Array:
    return np.log(y + 0.5 * np.minimum(mean, 1) + 1e-300)


@dataclass(frozen=True)
class LossTraits:
    """What the estimators, the solvers and the report need to know of a loss."""

    kind: type[Loss]
    #: The setting that is its parameter, if it has one.
    parameter: str | None = None
    regresses: bool = True
    classifies: bool = False
    #: Whether it is ridge regression, which needs no Newton steps.
    ridge: bool = False
    probabilities: bool = False
    #: Whether it predicts the middle of the targets, around which an interval makes sense.
    central: bool = True
    #: The bound that predictions stay above.
    floor: float = -np.inf
    #: Maps targets, given their means, to the units of f; None if they are in those already.
    link: Callable[[Array, Array], Array] | None = None
    #: Each row's part in the further test metrics.
    test_terms: Callable[[Any, Array, Array], dict[str, Array]] = _no_terms

    def check_means(self, means: Array) -> None:
        """Refuse targets whose means no finite intercept can reach."""
        if np.any(means <= self.floor):
            raise InputError(
                "Every count of a target is zero, so its Poisson rate has no finite logarithm. Leave that target out."
            )


#: Every built-in loss, by the value of the ``loss`` setting that asks for it.
LOSSES = {
    "squared": LossTraits(losses.Squared, classifies=True, ridge=True),
    "huber": LossTraits(losses.Huber, "delta"),
    "quantile": LossTraits(losses.Quantile, "quantile", central=False, test_terms=_pinball),
    "epsilon_insensitive": LossTraits(losses.EpsilonInsensitive, "epsilon"),
    "poisson": LossTraits(losses.Poisson, floor=0.0, link=_log_counts, test_terms=_deviance),
    "logistic": LossTraits(losses.Logistic, regresses=False, classifies=True, probabilities=True),
    "squared_hinge": LossTraits(losses.SquaredHinge, regresses=False, classifies=True),
    "hinge": LossTraits(losses.Hinge, regresses=False, classifies=True),
}
_UNKNOWN = LossTraits(Loss, classifies=True)  # type: ignore[type-abstract]


def _overrides(loss: Loss, kind: type[Loss]) -> bool:
    return any(getattr(type(loss), name) is not getattr(kind, name) for name in _MATHEMATICS)


def loss_traits(loss: Any) -> LossTraits:
    """Return the traits of a loss, given by name or as an object.

    A subclass has its parent's traits, but is not solved as ridge regression if it changes the mathematics.
    """
    if isinstance(loss, str):
        return LOSSES.get(loss, _UNKNOWN)
    traits = next((traits for traits in LOSSES.values() if isinstance(loss, traits.kind)), _UNKNOWN)
    return replace(traits, parameter=None, ridge=traits.ridge and not _overrides(loss, traits.kind))


def check_subclass(loss: Loss, classifies: bool) -> None:
    """Refuse a subclass that changes a built-in loss's value but inherits the derivatives of the old one."""
    kind = loss_traits(loss).kind
    if kind is Loss or not _overrides(loss, kind):
        return
    f = np.array([[-20.3], [-2.37], [-0.61], [0.13], [0.83], [1.7], [3.1], [20.3]])
    y = np.array([-1.0, 1.0] if classifies else [0.5, 2.0])
    smoothed = loss.smoothed(1e-6)
    step = 1e-4
    slopes = (loss.value(f + step, y) - loss.value(f - step, y)) / (2 * step)
    if not np.allclose(smoothed.gradient(f, y), slopes, rtol=1e-3, atol=1e-6):
        raise InputError(
            f"The gradient of {type(loss).__name__} is not the derivative of its value. A subclass of "
            f"{kind.__name__} that changes one must define value, gradient and curvature, or smoothed if it has kinks."
        )

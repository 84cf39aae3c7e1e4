"""The Gaussian-process uncertainty of a ridge model: ``k(x, x) - k' (K + alpha / w)^-1 k``, and the trend's part."""

from krr_dask._model.model import Model, ModelKind
from krr_dask._model.posterior.base import Posterior
from krr_dask._model.posterior.iterated import Iterated
from krr_dask._model.posterior.local import Nearest, Surrounded
from krr_dask._model.posterior.whole import Dense, Features
from krr_dask.errors import InputError

#: Past this size the two m x m matrices of the posterior are not kept with a model.
MOST_COMPONENTS = 8192
#: The most rows that are factorised for a cg model: for ``predict_std``, and when exact deviations are asked for.
_UNASKED_ROWS, _FACTORISED_ROWS = 10_000, 30_000


def _of_cg(model: Model, kriging: bool, memory: float) -> type[Posterior]:
    rows, exact = len(model.coefficients), model.settings.deviations == "exact"
    if not exact and (kriging or model.facts.tree_check) and Surrounded.serves(model):
        return Surrounded
    most = _FACTORISED_ROWS if exact else _UNASKED_ROWS * kriging
    if rows <= most and 1.5 * Dense.held_bytes(model) <= memory:
        return Dense
    return Iterated if exact else Nearest


def posterior_kind(model: Model, kriging: bool, memory: float) -> type[Posterior]:
    """Raises if the model has none."""
    if model.classes is not None or not model.settings.is_ridge:
        raise InputError("A standard deviation is defined only for regression with the squared loss.")
    if "kernel_weights" in model.arrays:
        raise InputError(
            "With weights_per_target each target has a kernel of its own, and there are no standard deviations. Fit "
            "one target with its weighted sum to get them."
        )
    if (traits := model.kernel.traits).precomputed or not traits.positive_definite:
        raise InputError(
            "A standard deviation needs k(x, x) from a positive definite kernel, and not a precomputed one."
        )
    if not model.kind.is_dual and "gram" not in model.arrays:
        raise InputError(
            f"A model with more than {MOST_COMPONENTS:,} components keeps no posterior, nor does one from the tiled "
            "route. Fit with fewer, and with route='gram' or 'cg'."
        )
    if model.kind is ModelKind.LARGE_DUAL:
        return _of_cg(model, kriging, memory)
    return Dense if model.kind.is_dual else Features

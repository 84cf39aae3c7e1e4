"""The Gaussian-process uncertainty of a ridge model: ``k(x, x) - k' (K + alpha / w)^-1 k``, and the trend's part."""

import warnings
from functools import singledispatch

from krr_dask._model.basis import BandedBasis
from krr_dask._model.model import Model, ModelKind
from krr_dask._model.parts import FeatureGram, Part, RowWeights
from krr_dask._model.posterior.base import Posterior
from krr_dask._model.posterior.cg import CGPosterior
from krr_dask._model.posterior.local import NEIGHBOURS, NeighborPosterior, TreeCoresetPosterior
from krr_dask._model.posterior.whole import DensePosterior, FeaturePosterior
from krr_dask.errors import ApproximationWarning, InputError

#: Past this size the two m x m matrices of the posterior are not kept with a model.
MOST_COMPONENTS = 8192
#: The most rows that are factorised for a cg model: for ``predict_std``, and when exact deviations are asked for.
_UNASKED_ROWS, _FACTORISED_ROWS = 10_000, 30_000


def _warn_of_additive_terms(model: Model) -> None:
    """Warn if conditioning on the nearest rows will overstate the deviations.

    A term that sees few of the columns is pinned down by rows all along the others, and not by the near ones.
    """
    geometry = model.kernel.traits.geometry
    if geometry is not None and geometry.is_sum and not geometry.has_one_metric:
        warnings.warn(
            "The kernel sums terms that measure distance differently, so these deviations, which come from the "
            f"{NEIGHBOURS} nearest rows, may be several times too large. Set deviations='exact' on the model.",
            ApproximationWarning,
            stacklevel=2,
        )


def _cg_posterior_kind(model: Model, kriging: bool, memory: float) -> type[Posterior]:
    """Choose the posterior of an exact model that was not factorised when it was fitted."""
    rows = len(model.coefficients)
    has_room = 1.5 * DensePosterior.held_bytes(model) <= memory
    if model.settings.deviations == "exact":
        return DensePosterior if rows <= _FACTORISED_ROWS and has_room else CGPosterior
    factorises = kriging and rows <= _UNASKED_ROWS and has_room
    if (kriging or model.facts.tree_check) and TreeCoresetPosterior.serves(model):
        return DensePosterior if factorises and TreeCoresetPosterior.is_loose(model) else TreeCoresetPosterior
    if factorises:
        return DensePosterior
    _warn_of_additive_terms(model)
    return NeighborPosterior


@singledispatch
def posterior_from(part: Part, model: Model, kriging: bool, memory: float) -> type[Posterior] | None:
    """Return the class of posterior that a model can have by this part. A solver registers its parts that give one."""
    return None


@posterior_from.register
def _from_rows(part: RowWeights, model: Model, kriging: bool, memory: float) -> type[Posterior]:
    return _cg_posterior_kind(model, kriging, memory) if model.kind is ModelKind.LARGE_DUAL else DensePosterior


@posterior_from.register
def _from_features(part: FeatureGram, model: Model, kriging: bool, memory: float) -> type[Posterior]:
    return FeaturePosterior


def require_posterior(model: Model) -> None:
    """Refuse a model that is no Gaussian process of its rows' features."""
    if model.classes is not None or not model.settings.is_ridge:
        raise InputError("A standard deviation is defined only for regression with the squared loss.")
    if isinstance(model.basis, BandedBasis):
        raise InputError(
            "With weights_per_target each target has a kernel of its own, and there are no standard deviations. Fit "
            "one target with its weighted sum to get them."
        )
    traits = model.kernel.traits
    if not traits.positive_definite:
        raise InputError("A standard deviation needs a positive definite kernel.")
    if traits.precomputed:
        raise InputError(
            "With a precomputed kernel, a standard deviation needs k(x, x) of the new rows. In Python, use "
            "predict_std(K, diagonal=...)."
        )


def posterior_kind(model: Model, kriging: bool, memory: float) -> type[Posterior]:
    """Return the class of posterior that suits the model and the memory, or raise ``InputError`` if it has none."""
    require_posterior(model)
    for part in model.parts:
        kind = posterior_from(part, model, kriging, memory)
        if kind is not None:
            return kind
    raise InputError(
        f"This model keeps no posterior. That of features is kept for up to {MOST_COMPONENTS:,} components, on the "
        "routes that support predict_std. Fit with fewer, and leave route at 'auto'."
    )

"""How new a row is to a model: the share of the training rows that it knew better.

A row's *remoteness* is its distance to the nearest of the model's own rows, between the kernel's places. Novelty is the
rank of that among the training rows' remoteness. A warp is flat beyond the training range, and an unseen level lies
among the known ones, so those two are looked for apart.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import Block, Rows, dense, inner_products, squared_norms
from krr_dask._formats.facts import Profile
from krr_dask._model import profile as profiling
from krr_dask._model.basis import KernelBasis
from krr_dask._model.model import Model, ModelKind
from krr_dask._model.parts import RowWeights
from krr_dask._model.ranges import Ranges
from krr_dask._runtime.context import Context, serial_context
from krr_dask._runtime.passes import sample
from krr_dask._tiles.base import spans
from krr_dask._tiles.distance import middle
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError
from krr_dask.kernels._bound import BoundKernel

if TYPE_CHECKING:
    from krr_dask._tables.coding import Coding

#: Rows are compared with at most so many of the model's rows, and so many values of their places.
_KNOWN_ROWS, _KNOWN_VALUES = 10_000, 4_000_000
#: The training rows whose remoteness is the scale, and the quantiles of it that a profile keeps.
_RANKED_ROWS, _KEPT_QUANTILES = 1000, 200
_DISTANCES_AT_ONCE = 1 << 20
#: Under this share of the squared norms, a squared distance is rounding.
_ROUNDING = 1e-13


def holds_training_rows(model: Model) -> bool:
    return model.kind.is_dual or model.kind is ModelKind.STAGES


def is_own_profile(model: Model) -> bool:
    """Tell whether a model holds so few training rows that ``known_profile`` reads them all. It then stores none."""
    return model.kind.is_dual and len(model.coefficients) * model.features <= _KNOWN_VALUES


def has_novelty(model: Model) -> bool:
    has_rows = model.kind is not ModelKind.FEATURES
    return not model.settings.family.precomputed and (has_rows or model.facts.profile is not None)


def require_novelty(model: Model) -> None:
    if not has_novelty(model):
        raise InputError(
            "Novelty needs some training rows or a profile of them. A precomputed kernel has neither, nor has a primal "
            f"or random-feature model of over {profiling.MOST_FEATURES:,} features or from an earlier release. Fit "
            "again on the features."
        )


def own_rows(context: Context, model: Model, count: int) -> Matrix:
    """Return a uniform sample of the rows with weight that a model holds, as centres or in its cells."""
    form = model.basis.dual_form()
    if form is not None:
        return _drawn(context, form.table, count).X[:, form.features]
    assert isinstance(model.basis, KernelBasis)
    drawn = _drawn(context, model.basis.centers.map(_keyed_by_position), count)
    weights = model.part(RowWeights)
    has_weight = np.ones(len(drawn), bool) if weights is None else weights.values[drawn.key] > 0
    return drawn.X[has_weight] if has_weight.any() else drawn.X


def _keyed_by_position(block: Block) -> Block:
    return block.replace(key=block.index)


def _drawn(context: Context, rows: Rows, count: int) -> Block:
    return sample(serial_context() if rows.in_memory else context, rows, count, 17)


def known_profile(context: Context, model: Model) -> Profile | None:
    """Return the model's profile. If none was stored, it is that of a sample of the rows that the model holds."""
    if model.facts.profile is not None or not has_novelty(model) or model.features > profiling.MOST_FEATURES:
        return model.facts.profile
    rows = dense(own_rows(context, model, _KNOWN_VALUES // model.features))
    few = rows[:: -(-len(rows) // profiling.sample_size(model.features))]
    return profiling.profile_of(few, rows.min(axis=0), rows.max(axis=0))


def known_ranges(context: Context, model: Model, coding: "Coding | None") -> Ranges | None:
    profile = known_profile(context, model)
    return None if profile is None else Ranges.of(model, profile, coding)


@dataclass(frozen=True)
class _Places:
    """Coordinates for rows: those of a kernel of distance, or else the features in units of their deviations."""

    kernel: BoundKernel | None
    deviations: Array | None

    def __call__(self, X: Matrix) -> Matrix:
        if self.kernel is not None:
            return self.kernel.places(X)
        return X if self.deviations is None else dense(X) / self.deviations


class _NearestKnown:
    """The distance from any row to the nearest of some known ones."""

    def __init__(self, context: Context, model: Model, profile: Profile | None) -> None:
        """Take the known rows from the model. One of features has none, and knows only the training rows' mean."""
        kernel = model.kernel
        deviations = None if profile is None else np.nan_to_num(np.array(profile.deviations, float))
        if deviations is not None:
            deviations[deviations == 0] = 1
        self._places = _Places(kernel if kernel.traits.place_width else None, deviations)
        if model.kind is ModelKind.FEATURES:
            assert profile is not None
            self.rows = np.nan_to_num(np.array([profile.means], float))
        else:
            width = max(kernel.traits.place_width, min(model.features, profiling.MOST_FEATURES))
            self.rows = own_rows(context, model, min(_KNOWN_ROWS, _KNOWN_VALUES // width))
        places = self._places(self.rows)
        self._origin = middle(places) if isinstance(places, np.ndarray) else None
        self._known = self._centred(places)
        self._norms = squared_norms(self._known)
        self.row_seconds = 2 * self._known.size / costs.FLOPS + 3 * len(self._norms) * costs.MOVED_ENTRY

    def _centred(self, places: Matrix) -> Matrix:
        return places if self._origin is None else np.clip(dense(places) - self._origin, -1e100, 1e100)

    def remoteness(self, X: Matrix, are_trained: bool = False) -> Array:
        """Return the squared distances. A training row's is to the nearest known row other than itself."""
        out = np.empty(X.shape[0])
        for rows in spans(len(out), max(1, _DISTANCES_AT_ONCE // len(self._norms))):
            places = self._centred(self._places(X[rows]))
            norms = squared_norms(places)
            distances = self._norms - 2 * inner_products(places, self._known)
            if are_trained and len(self._norms) > 1:
                least, second = np.partition(distances, 1)[:, :2].T + norms
                least = np.where(least > _ROUNDING * norms, least, second)
            else:
                least = distances.min(axis=1) + norms
            out[rows] = np.where(least > _ROUNDING * norms, least, 0)
        return out

    def ranked(self, trained: Matrix) -> Array:
        """Return the sorted remoteness of some of these training rows."""
        return np.sort(self.remoteness(trained[:: -(-trained.shape[0] // _RANKED_ROWS)], are_trained=True))


def remoteness_quantiles(model: Model, profile: Profile, trained: Array) -> list[float]:
    """Return quantiles of the remoteness of these training rows, for the profile of a model that holds few or none."""
    ranked = _NearestKnown(serial_context(), model, profile).ranked(trained)
    return ranked[:: -(-len(ranked) // _KEPT_QUANTILES)].tolist()


def _features_of_two_answers(coding: "Coding") -> list[int]:
    features = (coding.features_of(column.name)[0] for column in coding.numeric if column.kind == "boolean")
    return [feature for feature in features if feature not in coding.flags]


class Novelty:
    """Gives each row's novelty, from zero to one."""

    def __init__(self, context: Context, model: Model, coding: "Coding | None") -> None:
        require_novelty(model)
        profile = known_profile(context, model)
        self._nearest = _NearestKnown(context, model, profile)
        if profile is None or profile.remoteness is None:
            self._ranked = self._nearest.ranked(self._nearest.rows)
        else:
            self._ranked = np.array(profile.remoteness, float)
        self._ranges = None if profile is None else Ranges.of(model, profile, coding)
        self._levels = [] if coding is None else [coding.features_of(column.name) for column in coding.texts]
        #: The features of yes and no that had no other answer in training. One is given as the mean, between them.
        self._answers = [] if coding is None else _features_of_two_answers(coding)
        #: The feature of each pool of rare and unseen levels, with the share of the training rows outside it.
        self._pools = {
            features[-1]: 0.0 if profile is None else profiling.share_of_zeros(profile, features[-1])
            for column, features in zip(coding.texts if coding else [], self._levels, strict=True)
            if column.pooled
        }

    @property
    def row_seconds(self) -> float:
        return self._nearest.row_seconds

    def __call__(self, X: Matrix) -> Array:
        novelty = np.searchsorted(self._ranked, self._nearest.remoteness(X)) / len(self._ranked)
        if self._ranges is not None:
            novelty += (1 - novelty) * self._ranges.excess(X)
        for feature, share in self._pools.items():
            novelty = np.maximum(novelty, share * dense(X[:, [feature]])[:, 0])
        for features in self._levels:
            is_unseen = np.asarray(X[:, features].sum(axis=1)).ravel() == 0
            novelty[is_unseen] = 1
        novelty[(dense(X[:, self._answers]) % 1 > 0).any(axis=1)] = 1
        return novelty

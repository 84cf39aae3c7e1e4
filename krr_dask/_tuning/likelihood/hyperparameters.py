"""What is learned of a kernel, as one vector that a likelihood can be maximised over."""

import copy
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import numpy as np

from krr_dask._data.rows import dense
from krr_dask._settings import Settings
from krr_dask._space.globe import EARTH_KM, in_radians, middle_of, on_plane, unwrapped
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError, TuningWarning
from krr_dask.kernels._base import Builtin, Kernel, Product, Scaled, Sum, summands
from krr_dask.kernels._bound import Space
from krr_dask.kernels._distance import RBF, DistanceKernel, Laplacian, Matern
from krr_dask.kernels._periodic import Periodic
from krr_dask.kernels._rotated import Rotated

MOST_HYPERPARAMETERS, MOST_ROTATED = 300, 10
#: Axes are learned on a plane that touches the globe, for rows within this many km of that point.
_FARTHEST_ON_PLANE = 7000


class Kind(Enum):
    """What a number of the vector is. It is the logarithm of that, except for a shear."""

    SCALE = auto()
    WEIGHT = auto()
    SMOOTHNESS = auto()
    PERIOD = auto()
    #: Of rotated axes: a feature's scale over the first one's, and how much of one feature is added to another.
    RATIO = auto()
    SHEAR = auto()


@dataclass(frozen=True)
class _View:
    """The features that a part of the kernel sees."""

    #: Their positions in the rows, or None once they have been rotated.
    positions: Array | None
    #: Each one's spread, in the units of its length scale.
    spreads: Array
    #: Where the longitude and the latitude are among them, if both are.
    globe: tuple[int, ...] = ()
    #: Along learned axes, the proportions that every term's scales have.
    proportions: Array | None = None

    def subset(self, columns: Array) -> "_View":
        globe = Space(len(self.spreads), globe=self.globe).subset(columns).globe
        return _View(None if self.positions is None else self.positions[columns], self.spreads[columns], globe)


@dataclass(frozen=True)
class Slot:
    """Some consecutive numbers of the vector, which belong to one term."""

    kind: Kind
    term: Kernel
    view: _View
    #: Their values in the kernel as it was given, and values that suit any rows with these spreads.
    given: Array
    typical: Array
    #: Whether it weighs a term of the outermost sum.
    is_outermost: bool = False


def spreads(settings: Settings, space: Space, X: Matrix) -> Array:
    """Return each feature's spread in the units of its length scale. A stray value moves it little."""
    chart = np.array(dense(X[:: max(1, X.shape[0] // max(200, min(20_000, 10**6 // X.shape[1])))]))
    if settings.coordinates:
        chart[:, :2] = in_radians(chart)
        chart[:, 0] = unwrapped(chart[:, 0])
    found = np.ptp(np.quantile(chart, [0.02, 0.98], axis=0), axis=0) / 3.5
    found = np.where(found > 0, found, chart.std(axis=0))
    if settings.coordinates:
        found[:2] = EARTH_KM * min(1.0, float(np.linalg.norm(found[:2])))
    return found if space.scaler is None else found / space.scaler.scale


def center_for_axes(settings: Settings, X: Matrix) -> Array:
    """Return the place where rotated axes are to hold on the globe, or nothing if none are learned there."""
    if not (settings.coordinates and settings.length_scale == "full"):
        return np.zeros(0)
    degrees = dense(X[:, :2])
    center = middle_of(degrees)
    if np.quantile(np.linalg.norm(on_plane(center, degrees), axis=1), 0.99) > _FARTHEST_ON_PLANE:
        raise InputError(
            "length_scale='full' rotates axes on a map of a region, but these rows reach more than "
            f"{_FARTHEST_ON_PLANE:,} km from their middle. Use 'auto', or fit one region at a time."
        )
    return np.round(center, 4)


def _with(kernel: Kernel, /, **changes: Any) -> Kernel:
    if type(kernel).__module__.startswith("krr_dask."):
        return replace(kernel, **changes)  # type: ignore[type-var]
    return copy.copy(kernel).set_params(**changes)


def _is_isotropic(kernel: Kernel) -> bool:
    """Tell whether a kernel is made of distances in all its features, so that one set of axes can serve its terms."""
    if not isinstance(kernel, Builtin) or kernel._is_overridden() or kernel._selection is not None:
        return False
    if isinstance(kernel, Sum | Product):
        return _is_isotropic(kernel.left) and _is_isotropic(kernel.right)
    return _is_isotropic(kernel.kernel) if isinstance(kernel, Scaled) else isinstance(kernel, Matern | RBF)


def _principal_axes(scales: Array, shears: Array) -> tuple[Array, Array]:
    """Return the length scales, the longest first, and the orthonormal axes of ``shear(x / scales)``."""
    shear = np.eye(len(scales))
    shear[np.triu_indices(len(scales), 1)] = shears
    _, inverses, axes = np.linalg.svd(shear / scales)
    largest = axes[np.arange(len(axes)), np.abs(axes).argmax(axis=1)]
    return 1 / inverses[::-1], (axes * np.sign(largest)[:, None])[::-1]


#: Gives the numbers of a slot.
_Source = Callable[[Slot], Array]


@dataclass(frozen=True)
class Hyperparameters:
    """The scales, weights, smoothnesses, periods and axes that the settings leave open, in a fixed order."""

    settings: Settings
    space: Space
    learns_periods: bool = False
    #: What ``spreads`` gave, which only the slots' typical values depend on; and what ``center_for_axes`` gave.
    spreads: Array | None = None
    center: Array | None = None

    @functools.cached_property
    def _given(self) -> Kernel:
        return self.settings.make_kernel(self.space.features)

    @property
    def _learns_scales(self) -> bool:
        return isinstance(self.settings.length_scale, str)

    def _scale_indices(self, view: _View) -> Array:
        """Return which of one term's length scales each of its features follows."""
        count = len(view.spreads)
        is_unlike = view.positions is None or (view.globe and count > 2)  # km and days cannot share a scale
        if view.proportions is not None or (self.settings.length_scale == "auto" and not is_unlike):
            return np.zeros(1, int)
        indices = np.arange(count)
        if view.globe:
            indices[view.globe[1]] = view.globe[0]
        return np.unique(indices, return_inverse=True)[1]

    def _scales(self, kernel: Any, view: _View, source: _Source) -> Array:
        """Return the term's one length scale, or one for each feature."""
        indices = self._scale_indices(view)
        order = 1 if isinstance(kernel, Laplacian) else 2
        if len(indices) == 1:
            typical = np.array([np.linalg.norm(view.spreads, order)])
        else:
            typical = view.spreads * len(indices) ** (1 / order)
        typical = np.where((typical > 0) & (not isinstance(kernel, Periodic)), typical, 1.0)
        given = np.log(np.atleast_1d(kernel.length_scale))
        given = given if len(given) == len(indices) else np.full(len(indices), given.mean())
        firsts = np.unique(indices, return_index=True)[1]
        return np.exp(source(Slot(Kind.SCALE, kernel, view, given[firsts], np.log(typical[firsts]))))[indices]

    def _on_learned_axes(self, kernel: Kernel, view: _View, source: _Source) -> Kernel:
        """Return an isotropic kernel along axes that all its terms share, so that one tree can sum them."""
        count = len(view.spreads)
        if count > MOST_ROTATED:
            raise InputError(
                f"length_scale='full' serves up to {MOST_ROTATED} features, not {count:,}. Use 'per_feature', or give "
                "the kernel fewer columns."
            )
        sizes = np.where(view.spreads > 0, view.spreads, 1.0)
        typical, none = np.log(sizes[1:] / sizes[0]), np.zeros(count * (count - 1) // 2)
        ratios = np.exp(np.append(0, source(Slot(Kind.RATIO, kernel, view, typical, typical))))
        proportions, axes = _principal_axes(ratios, source(Slot(Kind.SHEAR, kernel, view, none, none)))
        center = None
        if view.globe:
            center = (0.0, 0.0) if self.center is None else tuple(self.center.tolist())
        along_axes = _View(None, np.full(count, sizes[0]), proportions=proportions)
        return Rotated(self._rebuilt(kernel, along_axes, source), axes.tolist(), center)

    def _leaf(self, kernel: Any, view: _View, source: _Source) -> Kernel:
        if isinstance(kernel, Matern) and self.settings.nu == "auto":
            given = np.log([kernel.nu])
            kernel = _with(kernel, nu=float(np.exp(source(Slot(Kind.SMOOTHNESS, kernel, view, given, given))[0])))
        if isinstance(kernel, Periodic) and self.learns_periods:
            given = np.log(np.atleast_1d(kernel.period))
            periods = np.exp(source(Slot(Kind.PERIOD, kernel, view, given, given)))
            kernel = _with(kernel, period=periods if np.ndim(kernel.period) else periods[0])
        if not self._learns_scales:
            return kernel
        scales = self._scales(kernel, view, source) * (1 if view.proportions is None else view.proportions)
        return _with(kernel, length_scale=scales if len(scales) > 1 else scales[0])

    def _weighted_sum(self, kernel: Sum, view: _View, source: _Source) -> Kernel:
        terms = summands(kernel.left) + summands(kernel.right)
        scaled = [term if type(term) is Scaled and term.columns is None else Scaled(term) for term in terms]
        bare = [self._rebuilt(term.kernel, view, source) for term in scaled]
        weighted: list[Kernel] = []
        for term, given in zip(bare, scaled, strict=True):
            slot = Slot(Kind.WEIGHT, term, view, np.log([given.factor]), np.zeros(1), kernel == self._given)
            weighted.append(Scaled(term, float(np.exp(source(slot)[0]))))
        return _with(functools.reduce(Sum, weighted), columns=kernel.columns)

    def _rebuilt(self, kernel: Kernel, view: _View, source: _Source) -> Kernel:
        """Return the kernel with each open number replaced by what the source gives for its slot."""
        if not isinstance(kernel, Builtin) or kernel._is_overridden():
            return kernel
        if kernel._selection is not None:
            view = view.subset(np.array(kernel._selection, int))
        if self.settings.length_scale == "full" and len(view.spreads) > 1 and view.positions is not None:
            inner = kernel.kernel if isinstance(kernel, Rotated) else _with(kernel, columns=None)
            if _is_isotropic(inner):
                return _with(self._on_learned_axes(inner, view, source), columns=kernel._selection)
        if isinstance(kernel, Sum) and self._learns_scales:
            return self._weighted_sum(kernel, view, source)
        if isinstance(kernel, Sum | Product):
            left = self._rebuilt(kernel.left, view, source)
            return _with(kernel, left=left, right=self._rebuilt(kernel.right, view, source))
        if isinstance(kernel, Rotated):
            view = _View(None, np.linalg.norm(kernel.matrix * view.spreads, axis=1))
        if isinstance(kernel, Scaled | Rotated):
            return _with(kernel, kernel=self._rebuilt(kernel.kernel, view, source))
        return self._leaf(kernel, view, source) if isinstance(kernel, DistanceKernel | Periodic) else kernel

    def _walk(self, source: _Source) -> Kernel:
        features = self.space.features
        globe = (0, 1) if self.settings.coordinates else ()
        view = _View(np.arange(features), np.ones(features) if self.spreads is None else self.spreads, globe)
        return self._rebuilt(self._given, view, source)

    @functools.cached_property
    def slots(self) -> list[Slot]:
        """The slots in order. A weight's term has its typical scales."""
        found = list[Slot]()

        def typical(slot: Slot) -> Array:
            found.append(slot)
            return slot.typical

        self._walk(typical)
        return found

    @property
    def kinds(self) -> Array:
        """The kind of each number of the vector."""
        return np.array([slot.kind for slot in self.slots for _ in slot.given], object)

    def check(self) -> None:
        """Refuse settings that ask to learn what the kernel does not have, or too much."""
        kinds = self.kinds.tolist()
        if self.settings.nu == "auto" and Kind.SMOOTHNESS not in kinds:
            raise InputError("nu='auto' learns the smoothness of a matern kernel, but there is none. Leave nu out.")
        if self.settings.length_scale == "full" and self.space.features > 1 and Kind.RATIO not in kinds:
            raise InputError(
                "length_scale='full' rotates the axes of a matern or rbf kernel of several features, but there is "
                "none. Use 'per_feature'."
            )
        if self._learns_scales and not kinds:
            raise InputError(
                "The kernel has 0 scales and weights to learn. Only those of the built-in kernels of distance are "
                "learned, and not those of a subclass with mathematics of its own. Leave length_scale out."
            )
        if len(kinds) > MOST_HYPERPARAMETERS:
            raise InputError(
                f"The kernel has {len(kinds):,} scales and weights to learn, not 1 to {MOST_HYPERPARAMETERS}. Use "
                "length_scale='auto'."
            )

    def typical(self, X: Matrix) -> Array:
        """Return the point at which typical rows are one scale apart, and all the terms of a sum vary alike."""
        few = X[:: max(1, X.shape[0] // 200)]
        space = replace(self.space, globe=(0, 1) if self.settings.coordinates else ())

        def values(slot: Slot) -> Array:
            if slot.kind is not Kind.WEIGHT or slot.view.positions is None:
                return slot.typical
            matrix = Scaled(slot.term, columns=slot.view.positions.tolist())._bound(space).tile(few, few).matrix()
            variation = matrix.diagonal().mean() - matrix.mean()
            return np.log([1 / variation if variation > 1e-12 * abs(matrix.mean()) else 1.0])

        return np.concatenate([np.zeros(0), *map(values, self.slots)])

    def kernel(self, point: Array) -> Kernel:
        """Return the kernel at a point."""
        numbers = iter(point.tolist())
        return self._walk(lambda slot: np.array([next(numbers) for _ in slot.given]))

    def changes(self, point: Array) -> dict[str, Any]:
        """Return the changes to the settings that give the kernel these values. A named kernel stays so if it can."""
        if len(point) == 0:
            return {}
        kernel: Any = self.kernel(point)
        if self.settings.family.composed or isinstance(kernel, Rotated):
            return {"kernel": kernel, "length_scale": None, "nu": Settings.model_fields["nu"].default}
        changes = {"nu": kernel.nu} if self.settings.nu == "auto" else {}
        if self._learns_scales:
            is_list = self.settings.length_scale == "per_feature" or np.ndim(kernel.length_scale)
            changes["length_scale"] = np.atleast_1d(kernel.length_scale).tolist() if is_list else kernel.length_scale
        return changes


def warn_of_unit_scales(settings: Settings, space: Space) -> None:
    """Warn of a term that keeps its default scale. A named kernel's is learned unasked, so a user may expect that."""
    slots = Hyperparameters(settings.replace(length_scale="auto"), space).slots
    terms = [slot.term for slot in slots if slot.kind is Kind.SCALE]
    unscaled = [term for term in terms if isinstance(term, DistanceKernel) and term.length_scale == 1]
    if unscaled:
        message = f"{unscaled[0]!r} keeps its scale of 1. To learn every scale and weight, tune length_scale='auto'."
        warnings.warn(message, TuningWarning, stacklevel=2)

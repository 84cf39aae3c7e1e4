"""The terms of the learned kernel: their parameters, their matrices on a batch, and the way back to the parameters."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from krr_dask._tiles.base import spans
from krr_dask._tiles.signs import Signs
from krr_dask._tiles.warps import Knots, Warp, interpolated
from krr_dask._tuning.learned.earlier import EarlierKernel
from krr_dask._types import Array
from krr_dask.kernels._base import Kernel, Scaled, Sum
from krr_dask.kernels._bound import Space
from krr_dask.kernels._distance import L1_STRETCH, DistanceKernel, Radial
from krr_dask.kernels._similarity import Linear
from krr_dask.kernels._warped import Warped

#: The weak priors' deviations: of a log scale, a piece's log slope, its change to the next, and a mixing entry.
_SCALE, _SLOPE, _BEND, _MIXING = 2.0, 1.0, 1.0, 0.3
#: Mixing entries are many, so each moves more slowly. Past the first number of features they are also held ever closer
#: to zero, or their noise would swamp a sharp effect of one feature. Past the second there are none.
_MIXING_RATE, _FREELY_MIXED, _MOST_MIXED = 0.3, 26, 160
#: The linear term goes on for this many times a feature's range beyond the training rows, and is then constant.
_LINEAR_REACH = 3
#: A term with less than this share of the noise's variance would only slow the solve, and is left out.
_NEGLIGIBLE = 0.01
#: A slope that has vanished is resumed as this share of the first one.
_LEAST_FACTOR = 1e-12
#: Places are worked out for about this many values at a time, and at least this many rows.
_PLACED_VALUES, _PLACED_ROWS = 2**17, 64

#: Takes a sensitivity M to the gradient of ``tr(M K) / 2`` in the parameters.
Backward = Callable[[Array], Array]


class Role(IntEnum):
    """What a parameter does. All but the mixing entries are logarithms."""

    VARIANCE = 0
    COMMON_SCALE = 1
    SCALE = 2
    SLOPE = 3
    MIXING = 4
    LINEAR_SCALE = 5
    NOISE = 6
    RELEVANCE = 7


@dataclass(frozen=True)
class Form:
    kernel: DistanceKernel
    #: In each feature's warp.
    pieces: int
    mixes: bool = False


def _knots(column: Array, pieces: int) -> Array:
    """Return knots at quantiles. Where a few values hold most rows, the rarer ones get some knots too."""
    distinct = np.unique(column)
    if len(distinct) <= pieces + 1:
        return distinct
    sources = [(column, pieces)]
    if 10 * len(distinct) < len(column):
        sources.append((distinct, pieces // 3))
    knots = [np.quantile(values, np.linspace(0, 1, count + 1), method="nearest") for values, count in sources]
    return np.unique(np.concatenate(knots))


def _first_rises(column: Array, knots: Array) -> Array:
    """Return a warp's first rise from each knot to the next: halfway between the standardised feature and its rank."""
    if len(knots) <= 2:
        return np.array([1.5, 0.0])[-len(knots) :]
    ordered, unit = np.sort(column), np.abs(knots).max()
    ranks = (np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, "right")) / (2 * len(column))
    return np.append(np.diff(knots / unit) / (column / unit).std() + math.sqrt(12) * np.diff(ranks), 0) / 2


def _absent_variance(earlier: EarlierKernel) -> float:
    """Return the log variance of a term that an earlier kernel had left out."""
    return math.log(min(_NEGLIGIBLE * earlier.noise, 1) / 2)


class WarpedTerm:
    """A kernel of distance on warped features.

    Its parameters are its variance, a common scale, each feature's scale, each piece's slope, and any mixing matrix.
    """

    def __init__(self, form: Form, X: Array) -> None:
        each, features = [_knots(column, form.pieces) for column in X.T], X.shape[1]
        self._form, self._knots, self._radial = form, Knots.of(each), Radial(form.kernel, Space(features))
        self._first = np.concatenate([_first_rises(*pair) for pair in zip(X.T, each, strict=True)])
        self._owners = np.repeat(np.arange(features), np.diff(self._knots.starts))
        mixed = features**2 if form.mixes and 1 < features <= _MOST_MIXED else 0
        self._ends = np.cumsum([1, 1, features, len(self._first)])
        self.mixing_freedom = min(1, _FREELY_MIXED / features) ** 2
        self.rates = np.append(np.ones(self._ends[-1]), np.full(mixed, _MIXING_RATE * self.mixing_freedom))
        roles = [Role.VARIANCE, Role.COMMON_SCALE, Role.SCALE, Role.SLOPE, Role.MIXING]
        self.roles = np.repeat(roles, [1, 1, features, len(self._first), mixed])
        # Of the levels of a text, few differ between any two rows.
        counts = np.diff(self._knots.starts)
        width = max(np.sum(counts > 2) + math.sqrt(np.sum(counts == 2)), 1)
        self.start = np.zeros(len(self.rates))
        self.start[:2] = -0.5, -math.log(1.1 * width if self._radial.order == 1 else math.sqrt(2 * width))

    def _rises(self, point: Array) -> Array:
        _, common, scales, slopes, _ = np.split(point, self._ends)
        return self._first * np.exp(common + scales[self._owners] + slopes)

    def resumed(self, earlier: EarlierKernel) -> Array:
        """Return the parameters that come closest to an earlier kernel. A new level gets the scale of the others."""
        point = self.start.copy()
        term = earlier.term(self._form.kernel)
        if term is None:
            point[0] = _absent_variance(earlier)
            return point
        variance, common, scales, slopes, mixing = np.split(point, self._ends)
        variance[:] = math.log(term.variance)
        starts = self._knots.starts
        scales[:] = np.nan
        for feature, (start, stop) in enumerate(itertools.pairwise(starts)):
            rises = term.rises(feature, self._knots.places[start:stop])
            if rises is not None and len(rises):
                logs = np.log(np.maximum(rises / self._first[start : stop - 1], _LEAST_FACTOR))
                scales[feature] = logs.mean()
                slopes[start : stop - 1] = logs - logs.mean()
        is_known = ~np.isnan(scales)
        levels = scales[is_known & (np.diff(starts) == 2)]
        common[:] = scales[is_known].mean() if is_known.any() else common
        scales[~is_known] = np.median(levels) if len(levels) else common[0]
        scales -= common
        if len(mixing) and term.matrix is not None:
            mixing[:] = (term.matrix - np.eye(len(scales))).ravel()
        return point

    def warp(self, point: Array) -> Warp:
        """Return the warp that these parameters describe. Each feature's starts from zero."""
        rises = self._rises(point)
        mixing = point[self._ends[-1] :]
        values = np.cumsum(rises) - rises
        values -= values[self._knots.starts[:-1]][self._owners]
        features = len(self._knots.starts) - 1
        return Warp(self._knots, values, np.eye(features) + mixing.reshape(features, -1) if len(mixing) else None)

    def places(self, point: Array, X: Array) -> Array:
        """Return points whose Euclidean distances rank neighbours about as the term does."""
        return self.warp(point)(X) * (L1_STRETCH if self._radial.order == 1 else 1)

    def matrix(self, point: Array, X: Array) -> tuple[Array, Backward]:
        """Return the term's matrix on these rows, and the way back from it to the parameters."""
        warp = self.warp(point)
        below, shares = self._knots.located(X)
        variance = self.variance(point)
        bent = interpolated(warp.values, below, shares)
        bent -= bent.mean(axis=0)
        Z = bent if warp.matrix is None else bent @ warp.matrix
        values = self._radial.tile(Z, Z).matrix()

        def gradient(M: Array) -> Array:
            pull, mixing = variance * self._pull(M, values, Z), np.zeros(0)
            if warp.matrix is not None:
                pull, mixing = pull @ warp.matrix.T, (bent.T @ pull).ravel()
            # A piece lifts the rows in it by their shares, and those beyond it in full. Each feature's pulls sum to 0.
            whole = np.bincount(below.ravel(), pull.ravel(), len(self._first))
            part = np.bincount(below.ravel(), (pull * shares).ravel(), len(self._first))
            slopes = (part - np.cumsum(whole)) * self._rises(point)
            first = variance * np.vdot(M, values) / 2, slopes.sum()
            return np.concatenate([first, np.bincount(self._owners, slopes), slopes, mixing])

        return variance * values, gradient

    def _pull(self, M: Array, values: Array, Z: Array) -> Array:
        """Return the gradient in the warped and mixed rows Z, at which the kernel has these ``values``."""
        if self._radial.order == 1:
            points = Z.astype(np.float32)
            sums = Signs(points).sums(points, M, values)
            return sums.mean(axis=0, dtype=float) - sums
        norms = np.einsum("ij,ij->i", Z, Z)
        weights = M * self._radial.slope(values, np.sqrt(np.maximum(norms + norms[:, None] - 2 * Z @ Z.T, 0)))
        return 2 * (weights @ Z - weights.sum(axis=1)[:, None] * Z)

    def prior_gradient(self, point: Array) -> Array:
        """Return the gradient of the weak priors that a large table's descent uses."""
        _, _, scales, slopes, mixing = np.split(point, self._ends)
        bends = np.diff(slopes) * (self._first[1:] * self._first[:-1] > 0) / _BEND**2
        smoothing = slopes / _SLOPE**2 - np.diff(bends, prepend=0, append=0)
        return np.concatenate([[0, 0], scales / _SCALE**2, smoothing, mixing / (_MIXING * self.mixing_freedom) ** 2])

    def variance(self, point: Array) -> float:
        return math.exp(point[0])

    def kernel(self, point: Array, total: float) -> Kernel:
        """Return the term as a kernel, with its share of the ``total`` variance."""
        warp, cuts = self.warp(point), self._knots.starts[1:-1]
        knots, values = ([line.tolist() for line in np.split(flat, cuts)] for flat in (self._knots.places, warp.values))
        warped = Warped(self._form.kernel, knots, values, None if warp.matrix is None else warp.matrix.tolist())
        return Scaled(warped, math.exp(point[0]) / total)


class LinearTerm:
    """The inner product of the standardised features. Its parameters are its variance and each feature's scale."""

    def __init__(self, X: Array) -> None:
        ranges, self._means = np.ptp(X, axis=0), X.mean(axis=0)
        self._varies = ranges > 0
        ranges = np.where(self._varies, ranges, 1)
        relative = (X - self._means) / ranges * self._varies
        # A rare level keeps its small variance. Standardised, its few rows would count as much as all the others.
        two_valued = np.all((X.min(axis=0) == X) | (X.max(axis=0) == X), axis=0)
        deviations = np.where(two_valued, 0.5, relative.std(axis=0))
        squares = np.mean((relative / deviations) ** 2, axis=0)
        self._squares = squares / max(squares.sum(), 1)
        self._slopes = self._varies / (ranges * deviations * math.sqrt(max(squares.sum(), 1)))
        self._ends = np.column_stack([X.min(axis=0) - _LINEAR_REACH * ranges, X.max(axis=0) + _LINEAR_REACH * ranges])
        self.start = np.zeros(1 + X.shape[1])
        self.roles = np.repeat([Role.VARIANCE, Role.LINEAR_SCALE], [1, X.shape[1]])

    def resumed(self, earlier: EarlierKernel) -> Array:
        """Return the parameters that come closest to an earlier kernel."""
        point = self.start.copy()
        term = earlier.term(Linear())
        if term is None:
            point[0] = _absent_variance(earlier)
            return point
        point[0] = math.log(term.variance)
        for feature in np.flatnonzero(self._varies).tolist():
            rises = term.rises(feature, self._ends[feature])
            if rises is not None:
                factor = rises[0] / np.ptp(self._ends[feature]) / self._slopes[feature]
                point[1 + feature] = math.log(max(factor, _LEAST_FACTOR))
        return point

    def _scaled_slopes(self, point: Array) -> Array:
        return self._slopes * np.exp(point[0] / 2 + point[1:])

    def places(self, point: Array, X: Array) -> Array:
        """Return no places, since the term ranks no neighbours."""
        return np.empty((len(X), 0))

    def matrix(self, point: Array, X: Array) -> tuple[Array, Backward]:
        """Return the term's matrix on these rows, and the way back from it to the parameters."""
        Z = (X - self._means) * self._scaled_slopes(point)

        def gradient(M: Array) -> Array:
            by_scales = np.einsum("ij,ij->j", M @ Z, Z)
            return np.append(by_scales.sum() / 2, by_scales)

        return Z @ Z.T, gradient

    def variance(self, point: Array) -> float:
        """Return the mean of the term's diagonal over the training rows."""
        return float(self._squares @ np.exp(point[0] + 2 * point[1:]))

    def kernel(self, point: Array, total: float) -> Kernel:
        """Return the term as a kernel, with its share of the ``total`` variance."""
        variance = self.variance(point)
        values = (self._ends - self._means[:, None]) * (self._scaled_slopes(point) / math.sqrt(variance))[:, None]
        counts = 1 + self._varies  # a constant feature has one knot
        knots = [ends[:count] for ends, count in zip(self._ends.tolist(), counts, strict=True)]
        lines = [ends[:count] for ends, count in zip(values.tolist(), counts, strict=True)]
        return Scaled(Warped(Linear(), knots, lines), variance / total)


@dataclass(frozen=True)
class Learned:
    """A kernel whose variance is about one."""

    kernel: Kernel
    #: The noise's variance over the kernel's, which is the ridge penalty for rows of weight one.
    noise: float
    #: The batches' held-out squared error at the end, summed over the pool's targets.
    error: float


class TermSum:
    """Terms whose parameters lie end to end in one point. Whatever follows them there is ignored."""

    def __init__(self, terms: Sequence[WarpedTerm | LinearTerm]) -> None:
        self._terms = terms
        self._ends = np.cumsum([len(term.start) for term in terms])
        self.start = np.concatenate([term.start for term in terms])
        self.roles = np.concatenate([term.roles for term in terms])

    def split(self, point: Array) -> list[Array]:
        """Return each term's parameters."""
        return np.split(point, self._ends)[:-1]

    def resumed(self, earlier: EarlierKernel) -> Array:
        """Return the terms' parameters that come closest to an earlier kernel."""
        return np.concatenate([term.resumed(earlier) for term in self._terms])

    def _parts(self, point: Array) -> list[tuple[WarpedTerm | LinearTerm, Array]]:
        return list(zip(self._terms, self.split(point), strict=True))

    def variance(self, point: Array) -> float:
        return sum(term.variance(parameters) for term, parameters in self._parts(point))

    def places(self, point: Array, X: Array) -> Array:
        """Return points whose Euclidean distances rank neighbours about as the kernel does."""
        parts = self._parts(point)

        def placed(rows: Array) -> Array:
            return np.hstack([term.places(parameters, rows) for term, parameters in parts])

        origin = placed(X[:_PLACED_ROWS]).mean(axis=0)  # so that float32 keeps the distances' digits
        places = np.empty((len(X), len(origin)), np.float32)
        for rows in spans(len(X), max(_PLACED_ROWS, _PLACED_VALUES // X.shape[1])):
            places[rows] = placed(X[rows]) - origin
        return places

    def matrix(self, point: Array, X: Array) -> tuple[Array, Backward]:
        """Return the kernel's matrix on these rows, and the way back from it to the parameters."""
        pairs = [term.matrix(parameters, X) for term, parameters in self._parts(point)]
        total = functools.reduce(np.add, [matrix for matrix, _ in pairs])
        return total, lambda M: np.concatenate([backward(M) for _, backward in pairs])

    def learned(self, point: Array, noise: float, error: float) -> Learned:
        """Return the kernel at this point, without its negligible terms."""
        parts, total = self._parts(point), self.variance(point)
        variances = [term.variance(parameters) for term, parameters in parts]
        least = min(_NEGLIGIBLE * noise, max(variances))
        kept = [part for part, variance in zip(parts, variances, strict=True) if variance >= least]
        kernel = functools.reduce(Sum, [term.kernel(parameters, total) for term, parameters in kept])
        return Learned(kernel, noise / total, error)

"""One term of the learned kernel: its parameters, its matrix on a batch, and the way back from that to them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from krr_dask._tiles.signs import Signs
from krr_dask._tiles.warps import Knots, Warp, interpolated
from krr_dask._types import Array
from krr_dask.kernels._base import Kernel, Scaled
from krr_dask.kernels._bound import Space
from krr_dask.kernels._distance import DistanceKernel, Radial
from krr_dask.kernels._warped import Warped

#: The priors' deviations: of a feature's log scale, a piece's log slope, its change to the next, and a mixing entry.
_SCALE, _SLOPE, _BEND, _MIXING = 2.0, 1.0, 1.0, 0.3
#: Mixing entries are many, so each moves more slowly. Past the first number of features they are also held ever closer
#: to zero, or their noise would swamp a sharp effect of one feature. Past the second there are none.
_MIXING_RATE, _FREELY_MIXED, _MOST_MIXED = 0.3, 26, 160


@dataclass(frozen=True)
class Form:
    kernel: DistanceKernel
    #: In each feature's warp.
    pieces: int
    mixes: bool = False


def _knots(column: Array, pieces: int) -> Array:
    """At quantiles. Where a few values hold most rows, the rarer ones get some knots too."""
    distinct = np.unique(column)
    if len(distinct) <= pieces + 1:
        return distinct
    sources = [(column, pieces)] + [(distinct, pieces // 3)] * (10 * len(distinct) < len(column))
    knots = [np.quantile(own, np.linspace(0, 1, count + 1), method="nearest") for own, count in sources]
    return np.unique(np.concatenate(knots))


def _first_rises(column: Array, knots: Array) -> Array:
    """From each knot to the next: halfway between the standardised feature and its rank."""
    if len(knots) <= 2:
        return np.array([1.5, 0.0])[-len(knots) :]
    ordered, unit = np.sort(column), np.abs(knots).max()
    ranks = (np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, "right")) / (2 * len(column))
    return np.append(np.diff(knots / unit) / (column / unit).std() + math.sqrt(12) * np.diff(ranks), 0) / 2


class Term:
    """Parameters: logarithms of the variance and of a common, each feature's and each piece's slope; a mixing."""

    def __init__(self, form: Form, X: Array) -> None:
        each, features = [_knots(column, form.pieces) for column in X.T], X.shape[1]
        self._form, self._knots, self._radial = form, Knots.of(each), Radial(form.kernel, Space(features))
        self._first = np.concatenate([_first_rises(*pair) for pair in zip(X.T, each, strict=True)])
        self._owners = np.repeat(np.arange(features), np.diff(self._knots.starts))
        mixed = features**2 * (form.mixes and 1 < features <= _MOST_MIXED)
        self._ends = np.cumsum([1, 1, features, len(self._first)])
        self._freedom = min(1, _FREELY_MIXED / features) ** 2
        self.rates = np.append(np.ones(self._ends[-1]), np.full(mixed, _MIXING_RATE * self._freedom))
        # Of the levels of a text, few differ between any two rows.
        counts = np.diff(self._knots.starts)
        width = max(np.sum(counts > 2) + math.sqrt(np.sum(counts == 2)), 1)
        self.start = np.zeros(len(self.rates))
        self.start[:2] = -0.5, -math.log(1.1 * width if self._radial.order == 1 else math.sqrt(2 * width))

    def _rises(self, point: Array) -> Array:
        _, common, scales, slopes, _ = np.split(point, self._ends)
        return self._first * np.exp(common + scales[self._owners] + slopes)

    def warp(self, point: Array) -> Warp:
        values, mixing = np.cumsum(rises := self._rises(point)) - rises, point[self._ends[-1] :]
        values -= values[self._knots.starts[:-1]][self._owners]
        features = len(self._knots.starts) - 1
        return Warp(self._knots, values, np.eye(features) + mixing.reshape(features, -1) if len(mixing) else None)

    def places(self, point: Array, X: Array) -> Array:
        """Where Euclidean distance ranks neighbours about as the term does."""
        places = self.warp(point)(X)
        return ((places - places.mean(axis=0)) * (3 if self._radial.order == 1 else 1)).astype(np.float32)

    def matrix(self, point: Array, X: Array) -> tuple[Array, Callable[[Array], Array]]:
        """With the gradient of ``tr(M K) / 2`` in the parameters, as a function of a symmetric M."""
        warp, (below, shares), variance = self.warp(point), self._knots.located(X), math.exp(point[0])
        bent = interpolated(warp.values, below, shares)
        bent -= bent.mean(axis=0)
        Z = bent if warp.matrix is None else bent @ warp.matrix
        values = self._radial.tile(Z, Z).matrix()

        def gradient(M: Array) -> Array:
            pull, mixing = variance * self._pull(M, values, Z), np.zeros(0)
            if warp.matrix is not None:
                pull, mixing = pull @ warp.matrix.T, (bent.T @ pull).ravel()
            # A piece lifts the rows in it by their shares, and those beyond it in full. Each feature's pulls sum to 0.
            whole, part = (np.bincount(below.ravel(), own.ravel(), len(self._first)) for own in (pull, pull * shares))
            slopes = (part - np.cumsum(whole)) * self._rises(point)
            first = variance * np.vdot(M, values) / 2, slopes.sum()
            return np.concatenate([first, np.bincount(self._owners, slopes), slopes, mixing])

        return variance * values, gradient

    def _pull(self, M: Array, values: Array, Z: Array) -> Array:
        """The gradient in the places."""
        if self._radial.order == 1:
            sums = Signs(points := Z.astype(np.float32)).sums(points, M, values)
            return sums.mean(axis=0, dtype=float) - sums
        norms = np.einsum("ij,ij->i", Z, Z)
        weights = M * self._radial.slope(values, np.sqrt(np.maximum(norms + norms[:, None] - 2 * Z @ Z.T, 0)))
        return 2 * (weights @ Z - weights.sum(axis=1)[:, None] * Z)

    def prior_gradient(self, point: Array) -> Array:
        _, _, scales, slopes, mixing = np.split(point, self._ends)
        bends = np.diff(slopes) * (self._first[1:] * self._first[:-1] > 0) / _BEND**2
        smoothing = slopes / _SLOPE**2 - np.diff(bends, prepend=0, append=0)
        return np.concatenate([[0, 0], scales / _SCALE**2, smoothing, mixing / (_MIXING * self._freedom) ** 2])

    def kernel(self, point: Array, total: float) -> Kernel:
        """With its share of the ``total`` variance."""
        warp, cuts = self.warp(point), self._knots.starts[1:-1]
        knots, values = ([own.tolist() for own in np.split(flat, cuts)] for flat in (self._knots.places, warp.values))
        warped = Warped(self._form.kernel, knots, values, None if warp.matrix is None else warp.matrix.tolist())
        return Scaled(warped, math.exp(point[0]) / total)

"""Piecewise linear functions of each feature, in a loop quick enough to run for every tile."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from krr_dask._data.rows import dense
from krr_dask._tiles.compiling import compiled
from krr_dask._types import Array, Matrix

Table = Sequence[Sequence[float]]
_SIDES: tuple[Any, ...] = "left", "right"


@compiled
def _locate(X: Array, knots: Array, starts: Array, below: Array, shares: Array) -> None:
    """Find each value's piece among its feature's knots, by a binary search without branches."""
    for i in range(len(X)):
        for j in range(X.shape[1]):
            x = X[i, j]
            low = starts[j]
            size = starts[j + 1] - starts[j] - 1
            if size == 0:
                below[i, j], shares[i, j] = low, 0.0
                continue
            while size > 1:
                half = size >> 1
                low = low + half * (knots[low + half] <= x)
                size = size - half
            below[i, j], shares[i, j] = low, min(max((x - knots[low]) / (knots[low + 1] - knots[low]), 0.0), 1.0)


@compiled
def interpolated(values: Array, below: Array, shares: Array) -> Array:
    """Interpolate linearly between the values at the knots, at the places that ``Knots.located`` found."""
    out = np.empty_like(shares)
    for i in range(len(out)):
        for j in range(out.shape[1]):
            low = values[below[i, j]]
            out[i, j] = low + shares[i, j] * (values[min(below[i, j] + 1, len(values) - 1)] - low)
    return out


@compiled
def bend(line: Array, least: float, most: float, knots: Array, values: Array, out: Array) -> None:
    """Write one feature's warped values into ``out``. They are known to lie between ``least`` and ``most``.

    Adding up those pieces' parts runs on vectors, and so is quicker than searching for each value's piece.
    """
    first = 0
    while first + 1 < len(knots) and knots[first + 1] <= least:
        first += 1
    start = values[first]
    for i in range(len(line)):
        out[i] = start
    for piece in range(first, len(knots) - 1):
        low = knots[piece]
        if low >= most:
            break
        length = knots[piece + 1] - low
        slope = (values[piece + 1] - values[piece]) / length
        for i in range(len(line)):
            along = line[i] - low if line[i] > low else 0.0
            out[i] += slope * (along if along < length else length)


@compiled
def _bend_lines(lines: Array, knots: Array, starts: Array, values: Array, out: Array) -> None:
    for feature in range(len(lines)):
        start, stop = starts[feature], starts[feature + 1]
        bend(lines[feature], -np.inf, np.inf, knots[start:stop], values[start:stop], out[feature])


@dataclass(frozen=True)
class Knots:
    """Every feature's knots, end to end."""

    places: Array
    #: Where each feature's knots begin, and last the number of all knots.
    starts: Array

    @classmethod
    def of(cls, knots: Sequence[Sequence[float] | Array]) -> "Knots":
        return cls(np.concatenate(knots, dtype=float), np.cumsum([0, *map(len, knots)]))

    def located(self, X: Matrix) -> tuple[Array, Array]:
        """Return, for each value, the knot that begins its piece, and how far along that piece it lies."""
        below = np.empty(X.shape, np.int32)
        shares = np.empty(X.shape)
        X = np.require(dense(X), np.float64, ["C", "W"])
        _locate(X, np.array(self.places), np.array(self.starts), below, shares)
        return below, shares

    @cached_property
    def pieces(self) -> Array:
        """The knots that begin a piece, which are all but each feature's last."""
        return np.setdiff1d(np.arange(len(self.places)), self.starts[1:] - 1)

    @cached_property
    def _ramps(self) -> tuple[Array, Array, Array]:
        """Each piece's feature, start and length."""
        features = np.searchsorted(self.starts, self.pieces, "right") - 1
        return features, self.places[self.pieces], np.diff(self.places)[self.pieces]

    def ramps(self, X: Array) -> Array:
        """Return how much of each piece lies below each row's value, from zero to one. It is traceable."""
        features, lows, lengths = self._ramps
        return np.minimum(np.maximum((X[:, features] - lows) / lengths, 0.0), 1.0)


@dataclass(frozen=True)
class Warp:
    """A piecewise linear function of each feature, followed by a ``matrix`` that mixes them if there is one."""

    knots: Knots
    values: Array
    matrix: Array | None

    @classmethod
    def of(cls, knots: Table, values: Table, matrix: Table | None) -> "Warp":
        return cls(Knots.of(knots), np.concatenate(values, dtype=float), None if matrix is None else np.array(matrix))

    @property
    def width(self) -> int:
        return len(self.knots.starts) - 1 if self.matrix is None else self.matrix.shape[1]

    def __call__(self, X: Matrix) -> Array:
        lines = np.array(dense(X).T, np.float64, order="C")
        knots = self.knots
        bent = np.empty(lines.shape)
        _bend_lines(lines, np.array(knots.places), np.array(knots.starts), np.array(self.values), bent)
        return bent.T if self.matrix is None else bent.T @ self.matrix

    def back(self, X: Array, gradients: Array) -> Array:
        """Pull gradients in the warped rows back to the rows. At a knot, the slopes on its two sides are averaged."""
        slopes = np.empty(X.shape)
        cuts = self.knots.starts[1:-1]
        by_feature = zip(np.split(self.knots.places, cuts), np.split(self.values, cuts), strict=True)
        for feature, (knots, values) in enumerate(by_feature):
            pieces = np.pad(np.diff(values) / np.diff(knots), 1)
            slopes[:, feature] = sum(pieces[np.searchsorted(knots, X[:, feature], side)] for side in _SIDES) / 2
        return slopes[:, None] * (gradients if self.matrix is None else gradients @ self.matrix.T)

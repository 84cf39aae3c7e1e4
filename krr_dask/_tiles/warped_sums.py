"""A sum of kernels of distance on warped features, between one row and the raw rows of a cell, in one compiled call.

That is a prediction's whole work in a cell of the learned kernel, so no places need be kept.
"""

from collections.abc import Sequence

import numpy as np

from krr_dask._tiles import place_sums, warps
from krr_dask._tiles.compiling import compiled
from krr_dask._tiles.place_sums import PlaceTerm, packed_terms
from krr_dask._tiles.vectors import WIDE_BYTES
from krr_dask._tiles.warps import Warp
from krr_dask._types import Array

_OVERRUN = WIDE_BYTES // 8


@compiled
def _mix(bent: Array, varies: Array, matrix: Array, places: Array) -> None:
    """Write ``matrix' bent`` into ``places``. Many features, such as most levels of a text, do not vary in a cell."""
    features, count = bent.shape
    used = np.zeros(features + 3, np.intp)
    factors = np.zeros((features + 3, features))
    common = np.zeros(features)
    size = 0
    for feature in range(features):
        for coordinate in range(features):
            if varies[feature]:
                factors[size, coordinate] = matrix[feature, coordinate]
            else:
                common[coordinate] += bent[feature, 0] * matrix[feature, coordinate]
        used[size] = feature
        size += varies[feature]
    for coordinate in range(features):
        out, start = places[coordinate], common[coordinate]
        for row in range(count):
            out[row] = start
        for at in range(0, size, 4):  # four lines at a time, for a quarter of the stores
            a, b, c, d = bent[used[at]], bent[used[at + 1]], bent[used[at + 2]], bent[used[at + 3]]
            p, q = factors[at, coordinate], factors[at + 1, coordinate]
            r, s = factors[at + 2, coordinate], factors[at + 3, coordinate]
            for row in range(count):
                out[row] += (p * a[row] + q * b[row]) + (r * c[row] + s * d[row])


@compiled
def _place_lines(rows: Array, knots: Array, values: Array, starts: Array, mixes: Array, matrices: Array) -> Array:
    """Return the places of the rows, whose first columns are their features, with a line for each coordinate."""
    count = len(rows)
    terms, features = starts.shape[0], starts.shape[1] - 1
    raw = np.empty((features, count))
    least, most = np.full(features, np.inf), np.full(features, -np.inf)
    for row in range(count):
        for feature in range(features):
            value = rows[row, feature]
            raw[feature, row] = value
            least[feature] = value if value < least[feature] else least[feature]
            most[feature] = value if value > most[feature] else most[feature]
    lines = np.empty((terms * features, count))
    unmixed = np.empty((features, count))
    for term in range(terms):
        places = lines[term * features : (term + 1) * features]
        bent = places if mixes[term] < 0 else unmixed
        for feature in range(features):
            start, stop = starts[term, feature], starts[term, feature + 1]
            warps.bend(
                raw[feature], least[feature], most[feature], knots[start:stop], values[start:stop], bent[feature]
            )
        if mixes[term] >= 0:
            _mix(unmixed, least < most, matrices[mixes[term]], places)
    return lines


@compiled
def _cell_sums(
    codes: Array, numbers: Array, place: Array, lines: Array, records: Array, first: int, out: Array
) -> float:
    """Write the entries' products with the records' columns from ``first`` on, and return the largest entry."""
    count = len(records)
    matrix = np.empty((1, count))
    place_sums.entries(codes, numbers, place, lines, 0, np.empty(count + _OVERRUN), matrix)
    largest = 0.0
    for row in range(count):
        largest = max(largest, matrix[0, row])
    for output in range(len(out)):
        total = 0.0
        for row in range(count):
            total += matrix[0, row] * records[row, first + output]
        out[output] = total
    return largest


class WarpedSums:
    """The kernel with these terms. A term's places are as wide as the rows: its warp times its ``units``."""

    def __init__(self, terms: tuple[PlaceTerm, ...], bends: Sequence[Warp], units: Sequence[Array]) -> None:
        self._codes, self._numbers = packed_terms(terms)
        firsts = np.cumsum([0, *(len(warp.values) for warp in bends)])
        starts = np.array([first + warp.knots.starts for first, warp in zip(firsts, bends, strict=False)])
        values = []
        mixes = []
        matrices: list[Array] = []
        for warp, factors in zip(bends, units, strict=True):
            if warp.matrix is None:
                values.append(warp.values * np.repeat(factors, np.diff(warp.knots.starts)))
                mixes.append(-1)
            else:
                values.append(warp.values)
                mixes.append(len(matrices))
                matrices.append(warp.matrix * factors)
        knots = np.concatenate([warp.knots.places for warp in bends])
        self._warps = knots, np.concatenate(values), starts, np.array(mixes), np.array(matrices, ndmin=3)

    def place(self, row: Array) -> Array:
        """Return the place of one row, as a matrix of one line."""
        return _place_lines(row.reshape(1, -1).copy(), *self._warps).reshape(1, -1)

    def in_cell(self, place: Array, records: Array, first: int, out: Array) -> float:
        """Put ``k(x, cell) @ records[:, first:]`` in ``out`` for the row at this place. Return the largest entry."""
        lines = _place_lines(records, *self._warps)
        return _cell_sums(self._codes, self._numbers, place, lines, records, first, out)

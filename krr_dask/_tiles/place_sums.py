"""A sum of kernels of distance between places that are at hand, with none of a fused tile's cost of setting up."""

from dataclasses import dataclass, replace

import numpy as np

from krr_dask._tiles import loops
from krr_dask._tiles.compiling import compiled
from krr_dask._tiles.profiles import Profile
from krr_dask._tiles.vectors import WIDE_BYTES
from krr_dask._types import Array


@dataclass(frozen=True)
class PlaceTerm:
    """``weight * profile(metric(unit * (x - z)))`` on the next ``width`` coordinates of two places."""

    metric: int
    profile: Profile
    width: int
    unit: float
    weight: float = 1.0

    def times(self, factor: float) -> "PlaceTerm":
        """Return the term of the kernel times a factor, whose places are longer by its root."""
        return replace(self, unit=self.unit / factor**0.5, weight=self.weight * factor)


def packed_terms(terms: tuple[PlaceTerm, ...]) -> tuple[Array, Array]:
    """Return the terms' codes and numbers, as the compiled loop takes them. It reads no tables."""
    codes = np.array([(term.metric, term.profile, term.width) for term in terms], np.int64)
    return codes, np.array([(term.unit, term.weight) for term in terms], np.float64)


@compiled
def entries(codes: Array, numbers: Array, x: Array, lines: Array, first: int, scratch: Array, out: Array) -> None:
    """Fill ``out`` with the entries between the places x and the columns of ``lines`` from ``first`` on."""
    count = out.shape[1]
    for row in range(len(x)):
        sums = out[row]
        sums[:] = 0.0
        coordinate = 0
        for term in range(len(codes)):
            is_manhattan = codes[term, 0] == loops.MANHATTAN
            scratch[:] = 0.0
            for _ in range(codes[term, 2]):
                value, line = x[row, coordinate], lines[coordinate, first : first + count]
                if is_manhattan:
                    for j in range(count):
                        scratch[j] += abs(line[j] - value)
                else:
                    for j in range(count):
                        scratch[j] += (line[j] - value) ** 2
                coordinate += 1
            unit = numbers[term, 0] if is_manhattan else numbers[term, 0] ** 2
            for j in range(count):
                scratch[j] *= unit
            loops.apply_profile(codes[term, 1], scratch, 0, count)
            weight = numbers[term, 1]
            for j in range(count):
                sums[j] += weight * scratch[j]


class PlaceSums:
    """The kernel between any places and runs of some given ones."""

    def __init__(self, terms: tuple[PlaceTerm, ...], places: Array) -> None:
        self._codes, self._numbers = packed_terms(terms)
        self._lines = np.ascontiguousarray(places.T)

    def matrix(self, places: Array, first: int, count: int) -> Array:
        """Return the entries between these places and ``count`` of the given ones."""
        out = np.empty((len(places), count))
        scratch = np.empty(count + WIDE_BYTES // 8)  # the profile runs over the end
        entries(self._codes, self._numbers, np.ascontiguousarray(places), self._lines, first, scratch, out)
        return out

"""Profiles that have no short formula, as tables of polynomials for the compiled loops.

The Matérn profile of smoothness nu is a mixture of Gaussians, ``E exp(-r^2 / (2 g))`` with g drawn from a gamma law of
shape nu and mean one. The trapezoidal rule in log g gives that to all digits, for any nu.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from krr_dask._tiles import loops
from krr_dask._tiles.base import spans
from krr_dask._types import Array

#: The smoothnesses that need no table.
CLOSED_FORMS = {0.5: loops.MATERN_1, 1.5: loops.MATERN_3, 2.5: loops.MATERN_5}
#: The mixture is cut off where its density has fallen by ``exp`` of this.
_DEPTH = 40.0
#: A Gaussian whose log g is less than this has vanished at the smallest distance in a table.
_NARROWEST = -85.0


@dataclass(frozen=True)
class MaternTable:
    """The Matérn profile as a function of ``s = (unit r)^2``; or with ``slope``, minus twice its derivative in s."""

    nu: float
    slope: bool = False

    @property
    def unit(self) -> float:
        """What a distance in length scales is multiplied by, so that the profile vanishes within the table."""
        return math.sqrt(2 * min(self.nu, 2.5)) * math.log2(math.e)

    @property
    def polynomials(self) -> Array:
        """The coefficients of each piece, as ``loops.apply_table`` reads them."""
        return _polynomials(self)


#: One of the loops' own profiles by its number, or a table.
Profile = int | MaternTable


def _mixture(table: MaternTable) -> tuple[Array, Array]:
    """Return the rates and the weights of the terms ``exp(-rate s)`` that add up to the profile."""
    nu = table.nu
    step = 1 / math.sqrt(25 + 4 * nu)
    decay = max(nu - 1 if table.slope else nu, 1e-9)  # of the integrand, towards narrow Gaussians
    lowest = max(_NARROWEST, -_DEPTH / decay - math.sqrt(2 * _DEPTH / decay))
    highest = math.log1p(_DEPTH / nu + math.sqrt(2 * _DEPTH / nu))
    logs = np.arange(lowest, highest + step, step)
    weights = np.exp(nu * (logs - np.expm1(logs)))
    cut_off = weights[0] * math.exp(-nu * step) / -math.expm1(-nu * step)  # a geometric series
    weights /= weights.sum() + cut_off
    rates = np.exp(-logs) / (2 * table.unit**2)
    return rates, 2 * rates * weights if table.slope else weights


@lru_cache(maxsize=32)
def _polynomials(table: MaternTable) -> Array:
    """Interpolate each piece at Chebyshev nodes. The first piece, at zero, and the last are constant."""
    rates, weights = _mixture(table)
    nodes = np.cos(np.pi * (np.arange(loops.TABLE_TERMS) + 0.5) / loops.TABLE_TERMS)
    octaves, parts = np.divmod(np.arange(loops.TABLE_PIECES - 2), loops.PIECES_PER_OCTAVE)
    mantissas = 1 + (parts[:, None] + (nodes + 1) / 2) / loops.PIECES_PER_OCTAVE
    squares = mantissas * 2.0 ** (octaves[:, None] + loops.LOWEST_OCTAVE)
    values = np.empty(squares.shape)
    for octave in spans(len(squares), loops.PIECES_PER_OCTAVE):
        alive = rates * squares[octave].min() < 5 * _DEPTH
        values[octave] = np.exp(-squares[octave, :, None] * rates[alive]) @ weights[alive]
    middles = values.mean(axis=1, keepdims=True)
    polynomials = np.zeros((loops.TABLE_PIECES, loops.TABLE_TERMS))
    polynomials[1:-1] = np.linalg.solve(np.vander(nodes, increasing=True), (values - middles).T).T
    polynomials[1:-1, :1] += middles
    polynomials[0, 0] = 0.0 if table.slope else 1.0
    return polynomials


def packed_profiles(profiles: Sequence[Profile]) -> tuple[list[int], Array]:
    """Return the number of each profile in a program, and the tables that those numbers point into."""
    tables = list(dict.fromkeys(profile for profile in profiles if isinstance(profile, MaternTable)))
    numbers = [
        loops.TABULATED + loops.TABLE_PIECES * tables.index(profile) if isinstance(profile, MaternTable) else profile
        for profile in profiles
    ]
    if len(tables) == 1:
        return numbers, tables[0].polynomials
    return numbers, np.vstack([np.empty((0, loops.TABLE_TERMS)), *(table.polynomials for table in tables)])


def map_in_place(profile: Profile, values: Array) -> None:
    """Turn a flat array of a metric's values into kernel entries. Without a table, it must come from ``aligned``."""
    (number,), tables = packed_profiles([profile])
    loops.apply_formula_or_table(number, tables, values, 0, len(values))


def has_cusp(profile: Profile) -> bool:
    """Tell whether the profile is so steep near zero that it magnifies the rounding error of a squared distance."""
    if isinstance(profile, MaternTable):
        return profile.nu <= (2 if profile.slope else 1)
    return profile in (loops.MATERN_1, loops.CUSP)

"""Holding tree sums to an allowance: each is compared with direct sums on some rows, and repeated if it misses."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from krr_dask._records import Record, stored
from krr_dask._space.kdtree import KDTree, half_sides
from krr_dask._types import Array, Precision

Product = TypeVar("Product")
#: The error of a step's product over its norm, and that of a true residual over its goal.
STEP_ERROR, RESIDUAL_ERROR = 1e-3, 0.1
_FIRST_DIGITS, _MOST_DIGITS = 3, 17
#: Up to so many digits, float32's rounding of the tiles is not above the error of interpolation.
_FLOAT32_DIGITS = 5
#: The digits by which the measured error falls for each that is asked for.
_GAIN = 1.35
#: Vectors that differ by less than this share from those of the last exact product need only the difference summed.
_SMALL_CHANGE = 0.01
#: Rows that are summed directly: drawn at random, and beside those a quarter as many from where the rows are sparsest.
CHECKED_ROWS = {np.float32: 32, np.float64: 256}


def loneliest(tree: KDTree, count: int) -> tuple[Array, Array]:
    """Return the position of one point in each of the widest leaves, and those leaves' sizes."""
    leaves = np.flatnonzero(tree.children == 0)
    sizes = half_sides(tree)[leaves].max(axis=1)
    widest = np.argsort(-sizes, kind="stable")[:count]
    return tree.order[tree.starts[leaves[widest]]], sizes[widest]


@dataclass(frozen=True)
class DirectSums:
    """Some rows of a product by direct sums, with the factors that turn their errors into an estimate for all."""

    factors: Array
    values: Array
    #: The kernel's variance times the norm of each vector, which sets the rounding error of a sum.
    magnitudes: Array

    def errors(self, sums: Array) -> Array:
        """Estimate the norm of each column's errors, from a product's values at the same rows."""
        return np.linalg.norm(self.factors[:, None] * (sums - self.values), axis=0)

    def excess(self, sums: Array, allowed: Array) -> float:
        """Return the largest of the columns' errors, each over what it is allowed, or over rounding if that is more."""
        rounding = 2e-15 * np.linalg.norm(self.factors) * self.magnitudes
        rounding += 1e-14 * np.linalg.norm(self.factors[:, None] * self.values, axis=0)
        return float(np.max(self.errors(sums) / np.maximum(np.maximum(allowed, rounding), 1e-300)))


@dataclass(frozen=True)
class Digits(Record):
    """The accuracy that rough and exact products have so far needed. It is zero before the first exact one."""

    rough: int = stored("rough_digits", _FIRST_DIGITS)
    exact: int = stored("exact_digits", 0)

    def for_change(self, share: float) -> int | None:
        """Return the digits for a change of this share in an exact product's vectors, or None if it is not small."""
        if not (self.exact and share < _SMALL_CHANGE):
            return None
        spared = math.floor(-math.log10(max(share, 1e-300)) / _GAIN)
        return max(self.exact - spared, _FIRST_DIGITS)

    def raised_until_passed(
        self, precision: Precision, attempt: Callable[[int, Precision], tuple[Product, float]]
    ) -> tuple["Digits", Product]:
        """Repeat a product with more digits until its excess is at most one, or they can rise no further.

        ``attempt`` makes it with some digits and tiles of some precision, and returns it with its excess. An exact
        product needs two digits more than a rough one. The first is tried with the rough digits, which is cheap.
        """
        is_step = precision is np.float32
        digits = self.rough if is_step else self.exact or self.rough
        least = self.rough if is_step else min(self.rough + 2, _MOST_DIGITS)
        while True:
            is_rough = digits <= _FLOAT32_DIGITS and (is_step or digits < least)
            product, excess = attempt(digits, np.float32 if is_rough else np.float64)
            if digits == _MOST_DIGITS or (digits >= least and not excess > 1):
                return self.replace(rough=digits) if is_step else self.replace(exact=digits), product
            margin = 1 if is_step else 2  # many steps repay the risk of a second miss
            more = math.ceil(math.log10(margin * excess) / _GAIN) if excess > 1 else 0
            digits = min(max(digits + more, least), _MOST_DIGITS)
            del product

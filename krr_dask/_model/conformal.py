"""Normalised conformal prediction (Papadopoulos and others, 2002; Lei and others, 2018).

A small ridge regression on held-out rows predicts how large a row's error is likely to be: its *spread*. The scores are
those rows' errors over their spreads, and an interval is a quantile of the scores times the spread.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import eigh

from krr_dask._linalg.factor import eigen
from krr_dask._model.parts import Part
from krr_dask._records import stored
from krr_dask._runtime.budget import Budget
from krr_dask._tiles.base import spans
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError
from krr_dask.kernels._bound import BoundKernel, Space
from krr_dask.kernels._centers import Centers, FixedCenters
from krr_dask.kernels._distance import Matern

#: The shares of the model's own kernel, of one on the plain features, and of one on the prediction's rank.
_LEARNED, _PLAIN, _LEVEL = 0.3, 0.3, 0.4
_PENALTIES = np.logspace(-0.5, 4, 10)
#: An error counts as at most this many times the expected one.
_WILD, _ROUNDS = 5.0, 4
_ROWS_AT_ONCE = 512
#: The level of the intervals of a model that no job has given one.
DEFAULT_LEVEL = 0.9


def conformal_rank(count: int, level: float) -> int:
    """Return the rank of the score that a new one stays under with this probability. Past ``count``, none does."""
    return math.ceil((count + 1) * level - 1e-9)


class ErrorKernel:
    """The kernel of the regression on errors, between any rows and the held-out ones.

    ``values`` are the held-out rows' values of f. It is traceable, if what ``fixed`` makes is.
    """

    def __init__(
        self,
        kernel: BoundKernel,
        Z: Array,
        values: Array,
        fixed: Callable[[BoundKernel, Array], Centers] = FixedCenters,
    ) -> None:
        features = Z.shape[1]
        scales = np.where(np.ptp(Z, axis=0) > 0, np.maximum(Z.std(axis=0), np.ptp(Z, axis=0) / 4), 1)
        self._sorted_values = np.sort(values.T)
        self._steps = np.linspace(0, 1, len(values))
        self._deviations = np.sqrt(np.maximum(kernel.diagonal(Z), 1e-300))
        self._learned = fixed(kernel, Z)
        self._plain = fixed(Matern((scales * math.sqrt(features)).tolist())._bound(Space(features)), Z)
        self._level = fixed(Matern(0.4)._bound(Space(1)), self._ranks(values))

    def _ranks(self, f: Array) -> Array:
        """Return each row's rank among the held-out ones. With several targets it is the mean of theirs."""
        ranks = [np.interp(f[:, target], known, self._steps) for target, known in enumerate(self._sorted_values)]
        return sum(ranks[1:], ranks[0])[:, None] / len(ranks)

    def matrix(self, X: Matrix, f: Array) -> Array:
        # As a correlation, since a linear term makes the kernel grow with the features.
        matrix = self._learned.matrix(X)
        matrix *= _LEARNED / np.sqrt(np.maximum(self._learned.diagonal(X), 1e-300))[:, None]
        matrix /= self._deviations
        matrix += _PLAIN * self._plain.matrix(X)
        matrix += _LEVEL * self._level.matrix(self._ranks(f))
        return matrix


class _LeaveOneOut:
    """The residuals of ridge regression at each penalty, when a row is left out with the other rows of its unit.

    It destroys the matrix.
    """

    def __init__(self, matrix: Array, units: Array | None, budget: Budget) -> None:
        if 8 * matrix.nbytes <= budget.driver:
            values, self._vectors = eigen(matrix, budget.threads)
        else:  # slower, but with no room besides the vectors
            values, self._vectors = eigh(matrix.T, driver="evr", overwrite_a=True, check_finite=False)
        self._inverses = 1 / (values + _PENALTIES[:, None])
        self._diagonals = self._inverses @ np.square(self._vectors, out=matrix).T
        self._shared: list[Array] = []
        if units is not None:
            keys, counts = np.unique(units, return_counts=True)
            self._shared = [np.flatnonzero(units == key) for key in keys[counts > 1]]

    def coefficients(self, y: Array) -> Array:
        """Return the dual coefficients by penalty, row and target."""
        return self._vectors @ (self._inverses[:, :, None] * (self._vectors.T @ y))

    def residuals(self, coefficients: Array) -> Array:
        """Return the residuals that go with these coefficients, which the inverse's diagonal blocks divide."""
        residuals = coefficients / self._diagonals[:, :, None]
        for rows in self._shared:
            vectors = self._vectors[rows]
            for penalty, inverses in enumerate(self._inverses):
                block = (vectors * inverses) @ vectors.T
                residuals[penalty, rows] = np.linalg.solve(block, coefficients[penalty, rows])
        return residuals


@dataclass(frozen=True)
class ConformalScale(Part):
    """A fitted spread, with its conformal scores."""

    first_format = 2
    outlives_added_rows = True

    #: The held-out rows, and the values of f that were predicted for them.
    centers: Array = stored("spread_centers")
    values: Array = stored("spread_values")
    #: The coefficients of the error's logarithm, for each target; the last row is the intercept.
    coefficients: Array = stored("spread_coefficients")
    #: Each held-out error over the spread that the other rows predict for it, sorted.
    scores: Array = stored("spread_scores")

    @staticmethod
    def fitting_bytes(rows: int, features: int) -> float:
        """Return the least memory with which so many held-out rows are fitted."""
        return 8.0 * rows * (3 * rows + 6 * features)

    @classmethod
    def fitted(
        cls, kernel: BoundKernel, X: Array, f: Array, errors: Array, units: Array | None, budget: Budget
    ) -> "ConformalScale":
        """Fit the ``errors`` of values ``f`` from models that did not see these rows.

        Rows with equal ``units`` have errors that go together, so none of them helps to predict another's.
        """
        error_kernel = ErrorKernel(kernel, X, f)
        matrix = np.vstack([error_kernel.matrix(X[rows], f[rows]) for rows in spans(len(f), _ROWS_AT_ONCE)])
        leave_out = _LeaveOneOut(matrix, units, budget)
        errors = errors + 1e-300
        targets = np.arange(f.shape[1])
        working = np.log(errors + 0.01 * errors.mean(axis=0))
        for _ in range(_ROUNDS):
            mean = working.mean(axis=0)
            solved = leave_out.coefficients(working - mean)
            missed = leave_out.residuals(solved)
            best = (missed**2).sum(axis=1).argmin(axis=0)
            left_out = working - missed[best, :, targets].T
            ratios = errors / np.exp(left_out)
            # Fisher scoring for the mean error, which unlike the mean logarithm makes little of lucky hits.
            working = left_out + np.minimum(ratios, _WILD) - 1
        coefficients = np.vstack([solved[best, :, targets].T, mean])
        return cls(X, f, coefficients, np.sort(ratios, axis=0))

    def worth(self, count: int) -> "ConformalScale":
        """Return a copy with only ``count`` evenly spaced scores, for held-out rows that are worth only so many."""
        positions = ((np.arange(count) + 0.5) * len(self.scores) / count).astype(int)
        return replace(self, scores=self.scores[positions])

    def at(self, error_kernel: ErrorKernel, X: Matrix, f: Array) -> Array:
        """Return the spread of each row and target, given the values of f there. It is traceable."""
        return np.exp(error_kernel.matrix(X, f) @ self.coefficients[:-1] + self.coefficients[-1])

    def __call__(self, error_kernel: ErrorKernel, X: Matrix, f: Array) -> Array:
        """Return the spreads of any number of rows."""
        out = np.empty(f.shape)
        for rows in spans(len(f), _ROWS_AT_ONCE):
            out[rows] = self.at(error_kernel, X[rows], f[rows])
        return out

    def serves(self, level: float) -> bool:
        """Tell whether there are enough scores for an interval at this level."""
        return conformal_rank(len(self.scores), level) <= len(self.scores)

    def margin(self, level: float) -> Array:
        """Return the quantile of the scores by which the spread is multiplied, for each target."""
        if not self.serves(level):
            count = len(self.scores)
            raise InputError(
                f"The {count:,} held-out rows support a level of at most {math.floor(1e4 * count / (count + 1)) / 1e4}"
                f", not {level}. Ask for a lower level, or hold out more rows."
            )
        return self.scores[conformal_rank(len(self.scores), level) - 1]

"""The exact likelihood, with the average information (Gilmour, Thompson and Cullis, 1995) for its curvature."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from krr_dask._linalg.factor import cholesky_in_place, inverse_from, shifted_cholesky
from krr_dask._linalg.threads import blas_threads
from krr_dask._runtime.context import Context
from krr_dask._tuning.likelihood.base import Covariance, Likelihood, Observations, Slopes, Sums
from krr_dask._types import Array
from krr_dask.kernels._base import Kernel, Scaled, summands


@dataclass(frozen=True)
class _Factorised:
    covariance: Covariance
    factor: Array
    #: An orthonormal basis of the whitened terms, and what that leaves of the whitened targets.
    basis: Array
    residuals: Array
    sums: Sums


def _weighted_terms(kernel: Kernel) -> list[tuple[Kernel, float]]:
    terms = summands(kernel)
    return [
        (term.kernel, term.factor) if type(term) is Scaled and term.columns is None else (term, 1.0) for term in terms
    ]


class ExactLikelihood(Likelihood):
    description = "exact"
    MOST_TARGETS = 64
    #: The inverse magnifies the rounding in a difference, so the steps are long, and central.
    STEPS = (-2e-3, 2e-3)

    def __init__(self, context: Context, rows: Observations) -> None:
        self.rows = rows
        self._run = context.runner.local.map
        self._threads = context.budget.threads
        self._last: _Factorised | None = None

    @staticmethod
    def needed_bytes(rows: float) -> float:
        return 8 * 3 * rows**2 + 40e6

    def _factor(self, covariance: Covariance) -> Array:
        """Return the Cholesky factor. Where rounding leaves none, it is that of a little more noise."""
        tile = covariance.bound.tile(self.rows.X, self.rows.X)
        noise = covariance.noise(self.rows)
        matrix = np.ascontiguousarray(tile.lower_triangle())
        matrix.flat[:: len(matrix) + 1] += noise
        if cholesky_in_place(matrix, self._threads):
            return matrix
        matrix = tile.matrix()
        matrix.flat[:: len(matrix) + 1] += noise
        return shifted_cholesky(matrix, 0.0, self._threads)

    def _factorised(self, covariance: Covariance) -> _Factorised:
        if self._last is not None and self._last.covariance is covariance:
            return self._last
        self._last = None
        rows = self.rows
        factor = self._factor(covariance)
        whitened = solve_triangular(factor, np.hstack([rows.terms, rows.y]), lower=True, check_finite=False)
        terms, targets = np.split(whitened, [rows.terms.shape[1]], axis=1)
        basis, triangle = np.linalg.qr(terms)
        residuals = targets - basis @ (basis.T @ targets)
        log_determinant = 2 * (np.log(factor.diagonal()).sum() + np.log(np.abs(triangle.diagonal())).sum())
        sums = Sums(log_determinant, np.sum(residuals**2, axis=0), len(rows) - terms.shape[1])
        self._last = _Factorised(covariance, factor, basis, residuals, sums)
        return self._last

    def sums(self, covariance: Covariance) -> Sums:
        return self._factorised(covariance).sums

    def _projection(self, covariance: Covariance) -> tuple[Array, Array, Sums]:
        """Return the inverse covariance P of the contrasts, ``P y`` over each signal's deviation, and the sums."""
        found = self._factorised(covariance)
        self._last = None  # its factor is overwritten
        scaled = found.residuals / np.sqrt(found.sums.signals(covariance.signal))
        solved = solve_triangular(
            found.factor, np.hstack([found.basis, scaled]), lower=True, trans="T", check_finite=False
        )
        explained, u = np.split(solved, [found.basis.shape[1]], axis=1)
        with blas_threads(self._threads if len(u) > 512 else 1):
            projection = inverse_from(found.factor)
            if explained.size:
                projection -= explained @ explained.T
        return projection, u, found.sums

    def slopes(self, covariance: Covariance, moved: list[Covariance]) -> Slopes:
        rows = self.rows
        projection, u, sums = self._projection(covariance)

        def measured(term: Kernel) -> Array:
            """Return ``tr(P K)``, followed by the entries of ``K u``."""
            trace = 0.0
            pulled = np.empty(u.shape)
            for piece_rows, piece in term._bound(covariance.space).tile(rows.X, rows.X).pieces():
                trace += float(np.vdot(projection[piece_rows], piece))
                pulled[piece_rows] = piece @ u
            return np.append(trace, pulled)

        # A step changes few terms of a sum, and a weight none, so each distinct term is measured once.
        by_step = [_weighted_terms(each.kernel) for each in (covariance, *moved)]
        distinct = list[Kernel]()
        for term, _ in (pair for pairs in by_step for pair in pairs):
            if term not in distinct:
                distinct.append(term)
        measures = self._run(measured, zip(distinct))
        noise = covariance.noise(rows)
        changes = np.zeros((len(moved), 1 + u.size))
        for change, other, terms in zip(changes, moved, by_step[1:], strict=True):
            for (term, weight), (before, old_weight) in zip(terms, by_step[0], strict=True):
                change += weight * measures[distinct.index(term)] - old_weight * measures[distinct.index(before)]
            more_noise = other.noise(rows) - noise
            change += np.append(projection.diagonal() @ more_noise, more_noise[:, None] * u)

        targets = u.shape[1]
        traces, pulls = changes[:, 0], changes[:, 1:].reshape(len(moved), *u.shape)
        along_u = np.tensordot(pulls, u)
        projected = np.tensordot(pulls, projection, (1, 0)).swapaxes(1, 2)
        products = np.tensordot(pulls, projected, ((1, 2), (1, 2)))
        fit = np.sum(sums.squares / sums.signals(covariance.signal))
        gradient = np.append(targets * traces - along_u, targets * sums.freedom - fit)
        information = np.block([[products, along_u[:, None]], [along_u, fit]])
        return Slopes(gradient / 2, information / 2)

"""Tall-skinny QR, streamed over the rows, which does not square the condition number of raw features.

With many targets or penalties, the normal equations stand in wherever that number is small enough to be squared.
"""

from collections.abc import Iterable

import numpy as np
import scipy.linalg

from krr_dask._data.rows import Block
from krr_dask._linalg.factor import EPSILON, SAFE_ORDER, eigen
from krr_dask._linalg.threads import blas_threads
from krr_dask._model.parts import FeatureGram
from krr_dask._runtime.context import Context
from krr_dask._solvers.base import RidgeProblem, Solution, per_column
from krr_dask._solvers.features.base import WhitenedFeatures
from krr_dask._solvers.features.one_pass import PIECE_ROWS, OnePassSolver, RowSums, weighted_pieces
from krr_dask._types import Array, State

_MANY_TARGETS, _MANY_PENALTIES = 64, 4
#: The most that the normal equations' condition number may be.
_CONDITION = 1e7


def _by_cholesky(rows: Array, size: int) -> Array | None:
    """Return the R of the rows from their Gram matrix, or None if that would lose digits.

    The columns past ``size`` are targets, and each keeps only the norm of what the features leave of it.
    """
    used = rows[rows[:, :size].any(axis=1)]
    if len(used) < size:
        return None
    products = used[:, :size].T @ used
    factor, failed = scipy.linalg.lapack.dpotrf(products[:, :size])
    if failed:
        return None
    inverse = scipy.linalg.lapack.dtrtri(factor)[0]
    top = inverse.T @ products[:, size:]
    squares = np.einsum("ij,ij->j", rows[:, size:], rows[:, size:])
    left = squares - np.einsum("ij,ij->j", top, top)
    if np.einsum("ij,ij,i", inverse, inverse, products.diagonal()) > _CONDITION or np.any(left < 1e-4 * squares):
        return None
    return np.block([[factor, top], [np.zeros((len(left), size)), np.diag(np.sqrt(left))]])


def _triangle(*parts: Array, targets: int = 0) -> Array:
    """Return the R of the stacked rows, whose last ``targets`` columns are targets."""
    rows = np.vstack(parts)
    if targets >= _MANY_TARGETS:
        rows = rows[rows.any(axis=1)]
        if (found := _by_cholesky(rows, rows.shape[1] - targets)) is not None:
            return found
    return np.asarray(np.linalg.qr(rows, mode="r"))


def _square(triangle: Array) -> Array:
    """Pad a triangle to a square with rows of zeros, which go last so that they cannot disturb it."""
    return np.pad(triangle, [(0, triangle.shape[1] - len(triangle)), (0, 0)])


def _qr_summary(blocks: Iterable[Block], features: WhitenedFeatures, offset: Array, targets: int) -> State:
    order = 1 + features.size + targets
    waiting = [np.zeros((0, order))]
    linear = np.zeros((1 + features.size, targets))
    for piece in weighted_pieces(blocks, features, offset, linear, max(4 * PIECE_ROWS, 2 * order)):
        waiting.append(piece)
        if sum(map(len, waiting)) > order:  # fewer rows take no more room than their triangle
            waiting = [_triangle(*waiting, targets=targets)]
    return {
        "matrix": _square(waiting[0] if len(waiting) == 1 else _triangle(*waiting, targets=targets)),
        "linear": linear,
    }


def _by_eigen(design: Array, y: Array, pull: Array, alphas: Array, threads: int) -> tuple[Array, Array, Array] | None:
    """Return the three arrays of ``_by_qr`` from one eigendecomposition, or None if that would lose digits."""
    shifts = alphas.ravel()
    with blas_threads(threads if 256 < len(design) <= SAFE_ORDER else 1):
        gram = design.T @ design
        right = design.T @ y
        values, vectors = eigen(gram, threads)
        if values[-1] > _CONDITION * (values[0] + shifts.min()) or values[-1] <= 0:
            return None
        rotated = vectors.T @ (right + pull)
        lost = vectors.T @ (right - pull) if pull.any() else None
        z = rotated[:, None] / (values[:, None, None] + alphas)
        beta = vectors @ z.reshape(len(z), -1)
        if len(alphas) == 1:
            norms = np.linalg.norm(gram @ beta + shifts * beta - right - pull, axis=0)
        else:  # for a path, a bound from the decomposition's own errors costs far less
            norms = np.linalg.norm(gram @ vectors - vectors * values) * np.sqrt(np.einsum("ij,ij->j", beta, beta))
            norms += per_column(np.linalg.norm(vectors @ rotated - right - pull, axis=0), alphas)
    gained = np.einsum("ipt,it->pt", z, rotated if lost is None else lost)
    return beta, norms, np.maximum((y**2).sum(axis=0) - gained, 0).ravel()


def _by_qr(design: Array, y: Array, pull: Array, alphas: Array, lengths: Array) -> tuple[tuple[Array, ...], bool]:
    """Return the coefficients, their residuals' norms and the objectives; and whether any system was singular."""
    size = design.shape[1]
    shifts = alphas.ravel()
    y = per_column(y, alphas)
    pull = per_column(pull, alphas)
    beta = np.empty((size, len(shifts)))
    singular = False
    for shift in np.unique(shifts):
        columns = shifts == shift
        penalty = np.sqrt(shift) * np.eye(size, size + columns.sum())
        triangle = _triangle(np.hstack([design, y[:, columns]]), penalty)[:size]
        r = triangle[:, :size]
        z = triangle[:, size:]
        if shift > 0 or np.all(np.abs(r.diagonal()) > 1000 * EPSILON * lengths):
            pulled = scipy.linalg.solve_triangular(r, pull[:, columns], trans="T")
            beta[:, columns] = scipy.linalg.solve_triangular(r, z + pulled)
        else:
            cutoff = 1000 * EPSILON * lengths.max() / max(np.abs(r).max(), 1e-300)
            beta[:, columns] = scipy.linalg.lstsq(r, z, cond=cutoff)[0] if cutoff < 1 else 0
            singular = True
    errors = y - design @ beta
    norms = np.linalg.norm(design.T @ errors + pull - shifts * beta, axis=0)
    return (beta, norms, (errors**2).sum(axis=0) + shifts * (beta**2).sum(axis=0)), singular


class QRSolver(OnePassSolver):
    """A one-pass solver whose summary is the triangle R of ``sqrt(w) [1, Phi, y]``."""

    _summarise = staticmethod(_qr_summary)

    def _target_diagonal(self, corner: Array) -> Array:
        return np.linalg.norm(corner, axis=0)

    def _restore_features(self, kept: RowSums, features: FeatureGram, corner: Array) -> None:
        corner[:] = kept.triangle

    def _model_sums(self, summary: State) -> RowSums:
        return super()._model_sums(summary).replace(triangle=summary["matrix"][: 1 + self.size, : 1 + self.size].copy())

    def _merged(self, first: State, second: State) -> State:
        with blas_threads(self._threads if len(first["matrix"]) in range(512, SAFE_ORDER) else 1):
            matrix = _triangle(first["matrix"], second["matrix"], targets=first["linear"].shape[1])
        return {"matrix": _square(matrix), "linear": first["linear"] + second["linear"]}

    def _solve(self, context: Context, summary: State, problem: RidgeProblem) -> Solution:
        matrix = summary["matrix"]
        linear = summary["linear"]
        size = self.size
        alphas = problem.alphas
        weight = matrix[0, 0] ** 2
        raw = matrix[: 1 + size, 1 : 1 + size]
        self._gram = raw.T @ raw
        self._totals = matrix[0, 0] * matrix[0, : 1 + size]
        mean = np.zeros(size)
        centre = np.zeros(alphas.shape[1])
        first = 0
        if self.intercept:  # without its first row, the triangle is that of the centred columns
            mean = raw[0] / matrix[0, 0]
            centre = matrix[0, 1 + size :] / matrix[0, 0] + linear[0] / weight
            first = 1
        y, rest = np.split(matrix[first:, 1 + size :], [1 + size - first])
        design = raw[first:]
        pull = linear[1:] - np.outer(mean, linear[0])
        singular = False
        many = alphas.shape[1] >= _MANY_TARGETS or len(np.unique(alphas)) >= _MANY_PENALTIES
        found: tuple[Array, ...] | None = _by_eigen(design, y, pull, alphas, context.budget.threads) if many else None
        if found is None:
            found, singular = _by_qr(design, y, pull, alphas, np.linalg.norm(raw, axis=0))
        beta, norms, objective = found
        objective += per_column((rest**2).sum(axis=0), alphas)
        right = per_column(np.linalg.norm(design.T @ y + pull, axis=0)[None], alphas)
        return self._solution(
            beta, per_column(centre, alphas) - mean @ beta, norms, right, objective, weight, problem, singular
        )

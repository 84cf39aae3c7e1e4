"""Banded ridge: each target gets its own weights for the terms of a sum, and its own penalty.

One eigendecomposition of a candidate's kernel matrix scores every target at every penalty. Without folds the score is
the marginal likelihood, which costs next to nothing and is less noisy than held-out rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from krr_dask._data.rows import Block
from krr_dask._formats.facts import BY_LIKELIHOOD, Tuning
from krr_dask._linalg.factor import EPSILON, eigen
from krr_dask._linalg.threads import blas_threads
from krr_dask._model.basis import BandedBasis, held
from krr_dask._model.model import Model
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import join, over_blocks
from krr_dask._runtime.stages import resumed
from krr_dask._settings import Search, Settings
from krr_dask._solvers.base import Exported, Solution, relative
from krr_dask._training.fit import model_of
from krr_dask._training.problem import Problem
from krr_dask._tuning.folds import Folds
from krr_dask._types import Array
from krr_dask.errors import InputError
from krr_dask.kernels._base import Kernel, summands

#: Default penalties, over the mean eigenvalue.
_GRID = np.logspace(-6, 5, 45)


@dataclass(frozen=True)
class _Best(Record):
    """For each target, among the candidates so far."""

    scores: Array = stored("scores")
    candidates: Array = stored("candidates")
    alphas: Array = stored("alphas")
    coefficients: Array = stored("coefficients")
    #: Each candidate's mean score at the targets' best penalties.
    means: Array = stored("means")


def term_count(kernel: object, settings: Settings) -> int:
    """Refuses what banded ridge cannot do."""
    count = len(summands(kernel)) if isinstance(kernel, Kernel) else 1
    if count < 2 or not (isinstance(kernel, Kernel) and kernel.positive_definite):
        raise InputError(
            "weights_per_target needs a sum of positive definite kernels, such as Linear(columns=...) + "
            "Linear(columns=...)."
        )
    plain = settings.is_ridge and not (settings.classifies or settings.coordinates or settings.trend is not None)
    if not plain or settings.solver not in ("auto", "exact", "dense"):
        raise InputError(
            "weights_per_target serves a regression with the squared loss on the dense solver, with no trend or "
            "coordinates. Leave it out."
        )
    return count


def candidates(terms: int) -> Array:
    """Shares of the variance: even ones, each term alone, and mixtures from sparse to dense."""
    random, count = np.random.default_rng(0), min(9 * (terms - 1), 80)
    mixtures = [random.dirichlet(np.full(terms, 1.0 if number % 3 else 0.4)) for number in range(count)]
    return np.vstack([np.full(terms, 1 / terms), np.eye(terms), mixtures])


class _Spectrum:
    """Weighted ridge on some rows, at any penalty."""

    def __init__(self, matrix: Array, block: Block, intercept: bool, threads: int) -> None:
        self._rows = rows = np.flatnonzero(block.w)
        self._share, self._scale = intercept * block.w[rows] / block.w.sum(), np.sqrt(block.w[rows])[:, None]
        self._matrix, self._mean, own = matrix, self._share @ block.y[rows], matrix[np.ix_(rows, rows)]
        own -= self._share @ own
        own -= (own @ self._share)[:, None]
        own *= self._scale
        own *= self._scale.T
        values, self._vectors = eigen(own, threads)
        self.values, self._free = np.maximum(values, 0), int(intercept)
        self._projected = self._vectors.T @ (self._scale * (block.y[rows] - self._mean))

    def likelihood(self, alphas: Array) -> Array:
        """Its negative logarithm for each row, by penalty and target. An intercept takes one direction out."""
        shifted, count = self.values + alphas[:, None], max(len(self.values) - self._free, 1)
        logs = np.log(shifted).sum(axis=1) - self._free * np.log(alphas)
        return (np.log(np.maximum((1 / shifted) @ self._projected**2 / count, 1e-300)) + logs[:, None] / count) / 2

    def errors(self, alphas: Array, test: Block) -> Array:
        """Mean squares on the rows that have weight, by penalty and target."""
        rows = np.flatnonzero(test.w)
        cross = self._matrix[np.ix_(rows, self._rows)] - (self._share @ self._matrix[self._rows])[self._rows]
        cross -= (cross @ self._share)[:, None]
        cross, y, w = (cross * self._scale.T) @ self._vectors, test.y[rows] - self._mean, test.w[rows] / test.w.sum()
        return np.array([w @ ((cross / (self.values + own)) @ self._projected - y) ** 2 for own in alphas])

    def coefficients(self, targets: Array, alphas: Array) -> Array:
        out = np.zeros((len(self._matrix), len(targets)))
        out[self._rows] = self._scale * (
            self._vectors @ (self._projected[:, targets] / (self.values[:, None] + alphas))
        )
        out[self._rows] -= np.outer(self._share, out.sum(axis=0))
        return out


def _searched(
    context: Context,
    problem: Problem,
    search: Search,
    folds: Folds | None,
    block: Block,
    matrices: Array,
    weights: Array,
) -> _Best:
    targets, intercept, threads = block.y.shape[1], problem.settings.fit_intercept, context.budget.threads
    first = np.full(targets, np.inf), np.zeros(targets, int), np.ones(targets), np.zeros(block.y.shape), np.zeros(0)
    best = resumed(context, "banded", _Best) or _Best(*first)
    context.progress.resumed(len(best.means), "candidate")
    for number in range(len(best.means), len(weights)):
        matrix = np.tensordot(weights[number], matrices, 1)
        whole = _Spectrum(matrix, block, intercept, threads)
        given = search.alphas or np.multiply(search.lams or [], problem.survey.weight).tolist()
        alphas = np.sort(given)[::-1] if given else (whole.values.mean() or 1) * _GRID[:: -2 if folds else -1]
        alphas = np.maximum(alphas, EPSILON * whole.values.sum() + 1e-300)
        if folds:
            pairs = zip(folds.train, folds.test, strict=True)
            each = [_Spectrum(matrix, a(block), intercept, threads).errors(alphas, b(block)) for a, b in pairs]
        scores = np.mean(each, axis=0) if folds else whole.likelihood(alphas)
        least, chosen = scores.min(axis=0), alphas[scores.argmin(axis=0)]
        gains, coefficients = least < best.scores, best.coefficients.copy()
        coefficients[:, gains] = whole.coefficients(np.flatnonzero(gains), chosen[gains])
        best = _Best(
            np.where(gains, least, best.scores),
            np.where(gains, number, best.candidates),
            np.where(gains, chosen, best.alphas),
            coefficients,
            np.append(best.means, least.mean()),
        )
        context.record("banded", best.to_state())
        context.progress.update(f"candidate {number + 1} of {len(weights)}", (number + 1) / len(weights))
    return best


def _solution(problem: Problem, block: Block, f: Array, best: _Best) -> Solution:
    """With the true residual of each target's own system."""
    scale, share = np.sqrt(block.w)[:, None], problem.settings.fit_intercept * block.w / block.w.sum()
    intercept, right = share @ (block.y - f), scale * (block.y - share @ block.y)
    u = np.divide(best.coefficients, scale, out=np.zeros(f.shape), where=scale > 0)
    norms = np.linalg.norm(scale * (block.y - f - intercept) - best.alphas * u, axis=0)
    residual = relative(norms, np.linalg.norm(right, axis=0))
    return Solution(
        coefficients=best.coefficients,
        intercept=intercept,
        residual=residual,
        gap=norms**2 / block.w.sum(),
        converged=residual <= problem.settings.tol,
        signal=np.einsum("ij,ij->j", right, u),
        steps=1,
        history=residual.max(keepdims=True),
    )


def banded(context: Context, problem: Problem, search: Search, folds: Folds | None) -> tuple[Model, Tuning]:
    settings, terms = problem.settings, BandedBasis.terms_of(problem.settings, problem.space)
    with context.progress.stage("kernel matrix"):
        block = join([own for _, (own,) in over_blocks(context, problem.rows, list)])
        matrices = np.empty((len(terms), len(block), len(block)))

        def fill(number: int) -> None:
            matrices[number] = terms[number].tile(block.X, block.X).matrix()

        context.runner.local.map(fill, zip(range(len(terms))))
    sizes = np.array([own.diagonal().mean() - settings.fit_intercept * own.mean() for own in matrices])
    weights = candidates(len(terms)) / np.where(sizes > 1e-12 * sizes.max(), sizes, sizes.max() or 1)
    weights /= weights.sum(axis=1, keepdims=True)
    with context.progress.stage("validation"), blas_threads(context.budget.threads):
        best = _searched(context, problem, search, folds, block, matrices, weights)
        chosen = weights[best.candidates]
        f = np.sum([matrix @ (best.coefficients * own) for matrix, own in zip(matrices, chosen.T, strict=True)], axis=0)
    basis = BandedBasis(problem.kernel, held(block.X), terms, chosen)
    exported = Exported(basis, best.coefficients, {"weights": block.w, "kernel_weights": chosen})
    problem = replace(problem, settings=settings.replace(lam=None, alpha=best.alphas.tolist()))
    metric, cv = ("mse", folds.description) if folds else ("negative_log_likelihood", BY_LIKELIHOOD)
    results = {
        "kernel_weights": weights.tolist(),
        metric: best.means.tolist(),
        "targets": np.bincount(best.candidates, minlength=len(weights)).tolist(),
    }
    model = model_of(context, problem, _solution(problem, block, f, best), exported, best.alphas)
    return model, Tuning(metric=metric, cv=cv, results=results, width={})

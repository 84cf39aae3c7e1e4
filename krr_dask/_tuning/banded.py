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
    """The best of the candidates so far, for each target."""

    scores: Array = stored("scores")
    candidates: Array = stored("candidates")
    alphas: Array = stored("alphas")
    coefficients: Array = stored("coefficients")
    #: Each candidate's mean score at the targets' best penalties.
    means: Array = stored("means")


def term_count(kernel: object, settings: Settings) -> int:
    """Return the number of terms in the kernel's sum, and refuse what banded ridge cannot do."""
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
    """Return the terms' shares of the variance: even ones, each term alone, and mixtures from sparse to dense."""
    random, count = np.random.default_rng(0), min(9 * (terms - 1), 80)
    mixtures = [random.dirichlet(np.full(terms, 1.0 if number % 3 else 0.4)) for number in range(count)]
    return np.vstack([np.full(terms, 1 / terms), np.eye(terms), mixtures])


def _centring_shares(block: Block, intercept: bool) -> Array:
    """Return each row's share in the mean that the intercept takes out. Without an intercept, all are zero."""
    return block.w / block.w.sum() if intercept else np.zeros(len(block))


class _RidgeSpectrum:
    """The eigendecomposition that solves weighted ridge on some rows at any penalty."""

    def __init__(self, matrix: Array, block: Block, intercept: bool, threads: int) -> None:
        self._rows = rows = np.flatnonzero(block.w)
        self._matrix = matrix
        self._share = _centring_shares(block, intercept)[rows]
        self._scale = np.sqrt(block.w[rows])[:, None]
        self._mean = self._share @ block.y[rows]
        centred = matrix[np.ix_(rows, rows)]
        centred -= self._share @ centred
        centred -= (centred @ self._share)[:, None]
        centred *= self._scale
        centred *= self._scale.T
        values, self._vectors = eigen(centred, threads)
        self.values, self._free = np.maximum(values, 0), int(intercept)
        self._projected = self._vectors.T @ (self._scale * (block.y[rows] - self._mean))

    def likelihood(self, alphas: Array) -> Array:
        """Return the negative log likelihood per row, by penalty and target. An intercept takes one direction out."""
        shifted, count = self.values + alphas[:, None], max(len(self.values) - self._free, 1)
        logs = np.log(shifted).sum(axis=1) - self._free * np.log(alphas)
        return (np.log(np.maximum((1 / shifted) @ self._projected**2 / count, 1e-300)) + logs[:, None] / count) / 2

    def errors(self, alphas: Array, test: Block) -> Array:
        """Return the mean squared errors on the rows that have weight, by penalty and target."""
        rows = np.flatnonzero(test.w)
        cross = self._matrix[np.ix_(rows, self._rows)] - (self._share @ self._matrix[self._rows])[self._rows]
        cross -= (cross @ self._share)[:, None]
        cross = (cross * self._scale.T) @ self._vectors
        y = test.y[rows] - self._mean
        shares = test.w[rows] / test.w.sum()
        return np.array([shares @ ((cross / (self.values + alpha)) @ self._projected - y) ** 2 for alpha in alphas])

    def coefficients(self, targets: Array, alphas: Array) -> Array:
        """Return the dual coefficients of these targets, each at its own penalty."""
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
    """Try each candidate's ``weights`` on the terms' ``matrices``, with a checkpoint after each."""
    targets, intercept, threads = block.y.shape[1], problem.settings.fit_intercept, context.budget.threads
    first = np.full(targets, np.inf), np.zeros(targets, int), np.ones(targets), np.zeros(block.y.shape), np.zeros(0)
    best = resumed(context, "banded", _Best) or _Best(*first)
    context.progress.resumed(len(best.means), "candidate")
    for number in range(len(best.means), len(weights)):
        matrix = np.tensordot(weights[number], matrices, 1)
        whole = _RidgeSpectrum(matrix, block, intercept, threads)
        given = search.alphas or np.multiply(search.lams or [], problem.survey.weight).tolist()
        alphas = np.sort(given)[::-1] if given else (whole.values.mean() or 1) * _GRID[:: -2 if folds else -1]
        alphas = np.maximum(alphas, EPSILON * whole.values.sum() + 1e-300)
        if folds:
            errors = [
                _RidgeSpectrum(matrix, train(block), intercept, threads).errors(alphas, test(block))
                for train, test in zip(folds.train, folds.test, strict=True)
            ]
            scores = np.mean(errors, axis=0)
        else:
            scores = whole.likelihood(alphas)
        least = scores.min(axis=0)
        chosen = alphas[scores.argmin(axis=0)]
        gains = least < best.scores
        coefficients = best.coefficients.copy()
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
    """Return the best coefficients, whose values are ``f``, with the true residual of each target's system."""
    scale = np.sqrt(block.w)[:, None]
    share = _centring_shares(block, problem.settings.fit_intercept)
    intercept = share @ (block.y - f)
    right = scale * (block.y - share @ block.y)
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
    """Fit banded ridge, and return the model with the account of its search."""
    settings, terms = problem.settings, BandedBasis.terms_of(problem.settings, problem.space)
    with context.progress.stage("kernel matrix"):
        block = join([part for _, (part,) in over_blocks(context, problem.rows, list)])
        matrices = np.empty((len(terms), len(block), len(block)))

        def fill(number: int) -> None:
            matrices[number] = terms[number].tile(block.X, block.X).matrix()

        context.runner.local.map(fill, zip(range(len(terms))))
    sizes = np.array([matrix.diagonal().mean() for matrix in matrices])
    if settings.fit_intercept:  # what is constant in a term is no variance
        sizes -= [matrix.mean() for matrix in matrices]
    weights = candidates(len(terms)) / np.where(sizes > 1e-12 * sizes.max(), sizes, sizes.max() or 1)
    weights /= weights.sum(axis=1, keepdims=True)
    with context.progress.stage("validation"), blas_threads(context.budget.threads):
        best = _searched(context, problem, search, folds, block, matrices, weights)
        chosen = weights[best.candidates]
        pairs = zip(matrices, chosen.T, strict=True)
        f = np.sum([matrix @ (best.coefficients * term_weights) for matrix, term_weights in pairs], axis=0)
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

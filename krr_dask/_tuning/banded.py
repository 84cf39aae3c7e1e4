"""Banded ridge: each target gets its own weights for the terms of a sum, and its own penalty.

One eigendecomposition of a candidate's kernel matrix scores every target at every penalty. Without folds the score is
the marginal likelihood, which costs next to nothing and is less noisy than held-out rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from krr_dask._data.rows import Block
from krr_dask._formats.facts import BY_LIKELIHOOD, Tuning
from krr_dask._linalg.factor import EPSILON
from krr_dask._linalg.threads import blas_threads
from krr_dask._model.basis import BandedBasis, held
from krr_dask._model.model import Model
from krr_dask._model.parts import RowWeights
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import join, over_blocks
from krr_dask._runtime.stages import CheckpointedLoop
from krr_dask._settings import Search, Settings
from krr_dask._solvers.base import Exported, Solution, relative
from krr_dask._solvers.exact.spectrum import RidgeSpectrum, centring_shares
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
    if not settings.is_ridge or settings.classifies or settings.coordinates or settings.trend is not None:
        raise InputError(
            "weights_per_target serves a regression with the squared loss, and no trend or coordinates. Leave it out."
        )
    return count


def candidates(terms: int) -> Array:
    """Return the terms' shares of the variance: even ones, each term alone, and mixtures from sparse to dense."""
    random, count = np.random.default_rng(0), min(9 * (terms - 1), 80)
    mixtures = [random.dirichlet(np.full(terms, 1.0 if number % 3 else 0.4)) for number in range(count)]
    return np.vstack([np.full(terms, 1 / terms), np.eye(terms), mixtures])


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
    loop = CheckpointedLoop(context, "banded", _Best, "candidate")
    best = loop.resume(lambda: _Best(*first), lambda saved: len(saved.means))
    for number in range(len(best.means), len(weights)):
        matrix = np.tensordot(weights[number], matrices, 1)
        whole = RidgeSpectrum(matrix, block, intercept, threads)
        given = search.alphas or np.multiply(search.lams or [], problem.survey.weight).tolist()
        alphas = np.sort(given)[::-1] if given else (whole.values.mean() or 1) * _GRID[:: -2 if folds else -1]
        alphas = np.maximum(alphas, EPSILON * whole.values.sum() + 1e-300)
        if folds:
            errors = [
                RidgeSpectrum(matrix, train(block), intercept, threads).errors(alphas, test(block))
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
        loop.record(best, f"candidate {number + 1} of {len(weights)}", (number + 1) / len(weights))
    return best


def _solution(problem: Problem, block: Block, f: Array, best: _Best) -> Solution:
    """Return the best coefficients, whose values are ``f``, with the true residual of each target's system."""
    scale = np.sqrt(block.w)[:, None]
    share = centring_shares(block, problem.settings.fit_intercept)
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
    exported = Exported(basis, best.coefficients, (RowWeights(block.w),))
    problem = replace(problem, settings=settings.replace(lam=None, alpha=best.alphas.tolist()))
    metric, cv = ("mse", folds.description) if folds else ("negative_log_likelihood", BY_LIKELIHOOD)
    results = {
        "kernel_weights": weights.tolist(),
        metric: best.means.tolist(),
        "targets": np.bincount(best.candidates, minlength=len(weights)).tolist(),
    }
    model = model_of(context, problem, _solution(problem, block, f, best), exported, best.alphas)
    return model, Tuning(metric=metric, cv=cv, results=results, width={})

"""Learning the kernel by stochastic descent on the leave-one-out error of small batches.

Each step has a batch of random rows, which shows the long ranges, and one of a random row's nearest neighbours, which
shows what the whole fit will see. The marginal likelihood in place of that error leaves skewed targets a fifth worse.
"""

import functools
import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import Block, Rows, dense
from krr_dask._linalg.factor import inverse_from, shifted_cholesky
from krr_dask._linalg.threads import serial_blas
from krr_dask._plan.shape import Shape
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sample
from krr_dask._runtime.stages import resumed
from krr_dask._training.problem import Problem
from krr_dask._tuning.evidence import MOST_FEATURES, unit_targets
from krr_dask._tuning.learned.terms import Form, Term
from krr_dask._types import Array
from krr_dask.errors import InputError
from krr_dask.kernels._base import Kernel, Sum
from krr_dask.kernels._distance import Laplacian, Matern


@dataclass(frozen=True)
class Effort:
    forms: tuple[Form, ...]
    rows: int
    steps: int
    rate: float
    #: The penalty is chosen with a share of a fold's rows, and a tolerance: for ridge, and for other losses.
    ridge: tuple[float, float]
    others: tuple[float, float]


_TWO = Form(Matern(), 8, mixes=True), Form(Laplacian(), 24)
_THREE = Form(Matern(nu=2.5), 8, mixes=True), Form(Matern(nu=0.5), 8), Form(Laplacian(), 24)
EFFORTS = {
    "fast": Effort(_TWO, 160, 50, 0.22, (0.25, 8e-3), (0.25, 5e-2)),
    "standard": Effort(_THREE, 256, 120, 0.16, (0.55, 3e-3), (1, 1e-2)),
    "best": Effort(_THREE, 512, 500, 0.08, (1, 1e-3), (1, 3e-3)),
}
#: Batches come from a sample of at most this many rows and values.
_POOL_ROWS, _POOL_VALUES, _MOST_TARGETS = 60_000, 3_000_000, 64
#: Steps between two searches for neighbours in the current kernel, and between checkpoints.
_ROUND = 10
#: Adam's memories, and the share of the steps at the end whose points are averaged.
_MOMENTUM, _SQUARES, _AVERAGED = 0.85, 0.98, 0.3
_LEAST_NOISE, _REACH = 1e-7, 12.0
#: A batch's error counts relative to itself plus this share of the usual one, so that easy batches do not rule.
_USUAL = 0.5


@dataclass(frozen=True)
class _Descent(Record):
    #: The terms' parameters, and last the logarithm of the noise.
    point: Array = stored("point")
    momentum: Array = stored("momentum")
    squares: Array = stored("squares")
    average: Array = stored("average")
    usual: float = stored("usual", 0.0)
    steps: int = stored("steps", 0)


def _pool_rows(rows: int, features: int) -> int:
    return min(rows, _POOL_ROWS, _POOL_VALUES // features)


def needed_bytes(shape: Shape, effort: Effort) -> float:
    if shape.features > MOST_FEATURES:
        raise InputError(
            f"The learned kernel handles up to {MOST_FEATURES:,} features, not {shape.features:,}. Use the rbf or "
            "the linear kernel, or fewer columns."
        )
    pool = _pool_rows(shape.rows, shape.features) * (56 * shape.features + 24 * shape.outputs)
    return pool + 2 * 8 * 14 * effort.rows * (effort.rows + shape.features) + 10e6


def seconds(shape: Shape, effort: Effort) -> float:
    rows = min(effort.rows, shape.rows)
    entry = len(effort.forms) * (costs.LEARNED_ENTRY + 4 * costs.FEATURE * shape.features) + 4 * rows / costs.FLOPS
    return effort.steps * (rows**2 * entry + costs.STEP)


def leave_one_out(matrix: Array, y: Array, w: Array, usual: float) -> tuple[float, Array]:
    """The weighted mean squared error, and the M for which ``tr(M dK) / 2`` is the change in ``log(error + usual)``.

    That is times half the rows, as in a likelihood. The noise is on the matrix's diagonal.
    """
    inverse = inverse_from(shifted_cholesky(matrix, 0.0, 1))
    solved, diagonal = inverse @ y, inverse.diagonal()[:, None]
    missed = solved / diagonal
    pulls = w[:, None] * missed / diagonal
    root, pulled = inverse * np.sqrt(np.abs(2 * np.sum(pulls * missed, axis=1))), (inverse @ pulls) @ solved.T
    error = float(w @ np.sum(missed**2, axis=1)) / len(w)
    return error, (root @ root.T - pulled - pulled.T) / (error + usual + 1e-300)


class _Learner:
    def __init__(self, pool: Block, effort: Effort, seed: int) -> None:
        self._pool, self._effort, self._seed, self._rows = pool, effort, seed, min(effort.rows, len(pool))
        self.terms = [Term(form, pool.X) for form in effort.forms]
        self._ends = np.cumsum([len(term.start) for term in self.terms])
        self.start = np.hstack([*(term.start for term in self.terms), -2.0])
        self._rates = effort.rate * np.hstack([*(term.rates for term in self.terms), 1.0])

    def parts(self, point: Array) -> list[tuple[Term, Array]]:
        return list(zip(self.terms, np.split(point, self._ends), strict=False))

    def variances(self, point: Array) -> tuple[float, float]:
        """Of the terms together, and of the noise."""
        total = sum(math.exp(own[0]) for _, own in self.parts(point))
        return total, math.exp(point[-1]) + _LEAST_NOISE * total

    def gradient(self, point: Array, index: Array, usual: float) -> tuple[float, Array]:
        batch = self._pool.take(index)
        matrices, gradients = zip(*(term.matrix(own, batch.X) for term, own in self.parts(point)), strict=True)
        matrix = functools.reduce(np.add, matrices)
        matrix[np.diag_indices(len(batch))] += self.variances(point)[1] / batch.w
        error, M = leave_one_out(matrix, batch.y, batch.w, usual)
        return error, np.hstack(
            [*(own(M) for own in gradients), math.exp(point[-1]) * (M.diagonal() @ (0.5 / batch.w))]
        )

    def _moved(self, now: _Descent, errors: Array, gradient: Array) -> _Descent:
        priors = np.hstack([*(term.prior_gradient(own) for term, own in self.parts(now.point)), 0.0])
        gradient, steps, total = gradient + priors * self._rows / len(self._pool), now.steps + 1, self._effort.steps
        momentum = _MOMENTUM * now.momentum + (1 - _MOMENTUM) * gradient
        squares = _SQUARES * now.squares + (1 - _SQUARES) * gradient**2
        step = momentum / (1 - _MOMENTUM**steps) / (np.sqrt(squares / (1 - _SQUARES**steps)) + 1e-6)
        point = np.clip(now.point - min(1, 2.05 - 2 * steps / total) * self._rates * step, -_REACH - 6, _REACH)
        average = now.average + (point - now.average) / max(steps - round((1 - _AVERAGED) * total), 1)
        usual = now.usual + (errors.mean() - now.usual) / min(steps, 10)
        return _Descent(point, momentum, squares, average, usual, steps)

    def round(self, context: Context, now: _Descent) -> _Descent:
        run, count = context.runner.local.map, len(self._pool)
        places = np.hstack([term.places(own, self._pool.X) for term, own in self.parts(now.point)])
        halves = np.einsum("ij,ij->i", places, places) / 2

        def batch(near: bool) -> tuple[float, Array]:
            random = np.random.default_rng([self._seed, now.steps, near])
            if near:
                index = np.argpartition(halves - places @ places[random.integers(count)], self._rows - 1)[: self._rows]
            else:
                index = random.choice(count, self._rows, replace=False)
            return self.gradient(now.point, index, _USUAL * now.usual)

        for _ in range(_ROUND):
            found = run(batch, [(False,), (True,)]) if self._rows < count else [batch(False)]
            errors, gradients = map(np.array, zip(*found, strict=True))
            now = self._moved(now, errors, gradients.mean(axis=0))
        return now


def _pool(context: Context, problem: Problem, rows: Rows) -> Block:
    """With targets of unit variance, and weights of mean one."""
    settings = problem.settings
    pool = sample(context, rows, _pool_rows(rows.count, rows.features), problem.seed + 1).relevant()
    if len(pool) == 0:
        raise InputError("Too few rows have weight to learn a kernel from. Remove the rows of weight zero.")
    y = pool.y[:, :: -(-rows.targets // _MOST_TARGETS)]
    if link := settings.loss_traits.link:
        y = link(y, y.mean(axis=0))
    elif not (settings.is_ridge or settings.classifies):  # its loss is there to resist outliers
        y = np.clip(y, *np.quantile(y, [0.01, 0.99], axis=0))
    if settings.classifies:  # a rare class counts for less, as it does in the loss
        y = y - np.average(y, axis=0, weights=pool.w)
    else:
        y = unit_targets(pool.replace(y=y), True) * math.sqrt(len(pool))
    return Block(0, np.array(dense(pool.X)), y, np.maximum(pool.w / pool.w.mean(), 1e-12))


def learned_kernel(context: Context, problem: Problem, rows: Rows) -> tuple[Kernel, float]:
    """The kernel, whose variance is one, and the ridge penalty that goes with it."""
    effort = EFFORTS[problem.settings.effort]
    with context.progress.stage("learning the kernel"), serial_blas():
        learner = _Learner(_pool(context, problem, rows), effort, problem.seed)
        zeros = partial(np.zeros, len(learner.start))
        now = resumed(context, "descent", _Descent) or _Descent(learner.start, zeros(), zeros(), zeros())
        context.progress.resumed(now.steps * (now.steps < effort.steps), "step")
        while now.steps < effort.steps:
            context.record("descent", (now := learner.round(context, now)).to_state())
            context.progress.update(f"step {now.steps} of {effort.steps}", now.steps / effort.steps)
    total, noise = learner.variances(now.average)
    # A term far below the noise would only slow the solve.
    parts = learner.parts(now.average)
    least = min(0.01 * noise, max(math.exp(own[0]) for _, own in parts))
    kernel = functools.reduce(Sum, [term.kernel(own, total) for term, own in parts if math.exp(own[0]) >= least])
    return kernel, noise / total * problem.survey.weight / problem.survey.active

"""Length scales and the noise level from the Gaussian-process marginal likelihood of a sample of rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from sklearn.metrics import pairwise_distances
from sklearn.utils.sparsefuncs import mean_variance_axis

from krr_dask import _costs as costs
from krr_dask._data.rows import Block, dense
from krr_dask._linalg.factor import cholesky_solve, eigen, inverse_from, shifted_cholesky
from krr_dask._linalg.threads import blas_threads
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sample
from krr_dask._runtime.stages import resumed
from krr_dask._training.problem import Problem
from krr_dask._tuning.knobs import Knobs
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError
from krr_dask.kernels._bound import BoundKernel, Space
from krr_dask.kernels._distance import Radial

#: The rows from which length scales are learned, and the middle of the default penalties.
SAMPLE_ROWS, GRID_ROWS = 1500, 1000
MOST_FEATURES = 2000
LEAST_NOISE = 1e-9
#: A weak prior on each log scale, which keeps an irrelevant feature's scale finite.
PRIOR_DEVIATION = 3.0
#: The step in a logarithm by which slopes are taken.
STEP = 1e-5


@dataclass(frozen=True)
class _Search(Record):
    #: The answer once ``done``. Until then, a row for each evaluation so far: its point, its cost and its gradient.
    point: Array = stored("point")
    done: bool = stored("done")


@dataclass(frozen=True)
class Width(Record):
    scales: Array = stored("scales")
    #: Each feature's spread in units of its scale.
    relevance: Array = stored("relevance")
    #: If all the rows were used: the penalty that they prefer, and the cost that it has for each.
    noise: float = stored("noise", 0.0)
    cost: float = stored("cost", 0.0)


def weighted_sample(context: Context, problem: Problem, size: int) -> Block:
    block = sample(context, problem.rows, size, problem.seed + 1).relevant()
    if len(block) == 0:
        raise InputError(
            "Too few rows have weight to learn a width or a penalty from a sample. Remove the rows of weight zero."
        )
    return block


def unit_targets(sample: Block, centre: bool) -> Array:
    """Each target with unit norm, so that all count alike; constant ones say nothing and are left out."""
    y = sample.y - centre * np.average(sample.y, axis=0, weights=sample.w)
    norms = np.linalg.norm(y, axis=0)
    return y[:, norms > 0] / norms[norms > 0]


def noise_ratio(sample: Block, kernel: BoundKernel, centre: bool, threads: int) -> float:
    """The penalty that the sample's marginal likelihood prefers for this kernel."""
    scale = np.sqrt(sample.w)
    matrix = kernel.tile(sample.X, sample.X).matrix()
    for axis in (0, 1) if centre else ():
        matrix -= np.average(matrix, axis, sample.w, keepdims=True)
    values, vectors = eigen(matrix * np.outer(scale, scale), threads)
    values, squares = np.abs(values), (vectors.T @ (scale[:, None] * unit_targets(sample, centre))) ** 2
    unit = values.mean() or 1.0
    if squares.shape[1] == 0:
        return float(unit)
    # Raw features on very different scales need a penalty far below the mean eigenvalue, and QR can solve for it.
    least = -13 if kernel.traits.given_as_map else np.log10(LEAST_NOISE) + 2
    grid = unit * 10 ** np.arange(least, 2.1, 0.5)
    costs = [len(values) * np.log((1 / (values + a)) @ squares).mean() + np.log(values + a).sum() for a in grid]
    return float(grid[np.argmin(costs)])


def _profiled(values: Array, noise: Array, y: Array, threads: int) -> tuple[float, Array, float]:
    """The cost, the M with which it changes by ``tr(M dK) / 2``, and its slope in the noise's logarithm."""
    values[np.diag_indices(len(y))] += noise
    factor = shifted_cholesky(values, 0.0, threads)
    solved = cholesky_solve(factor, y)
    fits = np.einsum("ij,ij->j", solved, y)
    cost = len(y) / 2 * np.log(fits).mean() + np.log(factor.diagonal()).sum()
    M = inverse_from(factor)
    M -= (solved * (len(y) / fits / len(fits))) @ solved.T
    return cost, M, M.diagonal() @ noise / 2


def _with_prior(point: Array, cost: float, by_scale: Array, by_noise: float, count: int) -> tuple[float, Array]:
    offsets = point[:-1] / PRIOR_DEVIATION
    return float(cost + offsets @ offsets / 2) / count, np.append(
        by_scale + offsets / PRIOR_DEVIATION, by_noise
    ) / count


class _Evidence:
    """The negative log likelihood, with the signal variance profiled out, in log scales and log noise.

    ``kernel`` has a length scale of one.
    """

    def __init__(self, X: Matrix, y: Array, w: Array, kernel: Radial, typical: Array, threads: int) -> None:
        self._X, self._y, self._noise, self._kernel = X, y, w.mean() / w, kernel
        self._typical, self._threads = typical, threads
        self._manhattan = kernel.order == 1

    def __call__(self, point: Array) -> tuple[float, Array]:
        scales, noise, count = self._typical * np.exp(point[:-1]), np.exp(point[-1]) * self._noise, len(self._y)
        X = self._X / scales[0] if sparse.issparse(self._X) else self._X / scales
        with blas_threads(self._threads):
            distances = pairwise_distances(X, metric="manhattan" if self._manhattan else "euclidean")
            values = self._kernel.tile(X, X).matrix()
            slope = self._kernel.slope(values, distances)
            cost, M, by_noise = _profiled(values, noise, self._y, self._threads)
            M *= slope
            if len(scales) == 1:
                by_scale = np.array([np.vdot(M, distances) / 2 if self._manhattan else np.vdot(M, distances**2)])
            elif self._manhattan:
                by_scale = np.array([np.vdot(M, np.abs(column[:, None] - column)) / 2 for column in X.T])
            else:
                by_scale = 2 * (M.sum(axis=1) @ X**2 - np.einsum("ij,ij->j", X, M @ X))
        return _with_prior(point, cost, by_scale, by_noise, count)


def minimised(
    context: Context,
    evidence: Callable[[Array], tuple[float, Array]],
    starts: list[Array],
    name: str,
    gain: float = 1e-5,
) -> Array:
    """A resumed search replays its evaluations, so that it ends just where an unbroken one would."""
    saved, size = resumed(context, name, _Search), len(starts[0])
    if saved is not None and saved.done:
        return saved.point
    known = {row[:size].tobytes(): row for row in (saved.point if saved and saved.point.ndim == 2 else [])}

    def evaluated(point: Array) -> tuple[float, Array]:
        if (key := point.tobytes()) not in known:
            known[key] = np.hstack([point, *evidence(point)])
            context.record(name, _Search(np.array(list(known.values())), False).to_state())
            expected = costs.ONE_SCALE_EVALUATIONS if size <= 2 else costs.EACH_SCALE_EVALUATIONS
            context.progress.update(f"noise ratio {np.exp(point[-1]):.1e}", len(known) / max(expected, len(known) + 3))
        return known[key][size], known[key][size + 1 :].copy()

    start = min(starts, key=lambda point: evaluated(point)[0])
    bounds = [(min(-7.0, own - 4), 9.0) for own in start[:-1]] + [(np.log(LEAST_NOISE), 5.0)]
    options = {"maxiter": 60, "ftol": gain, "gtol": max(10 * gain, 1e-6)}
    point = minimize(evaluated, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    context.record(name, _Search(point, True).to_state())
    return point


def _without_far_rows(sample: Block) -> Block:
    """A stray value thousands of times beyond the rest would set its feature's spread, and so the scale."""
    if sparse.issparse(sample.X):
        return sample
    low, high = np.quantile(sample.X, [0.02, 0.98], axis=0, method="nearest")
    reach = np.where(high > low, 1000 * (high - low), np.inf)
    return sample.take(((low - reach <= sample.X) & (high + reach >= sample.X)).all(axis=1))


def _scales(context: Context, sample: Block, kernel: Radial, per_feature: bool, centre: bool) -> Width:
    X, features, threads = sample.X, sample.X.shape[1], context.budget.threads
    if per_feature and features > MOST_FEATURES:
        raise InputError(
            f"length_scale='per_feature' handles up to {MOST_FEATURES:,} features, not {features:,}. Use 'auto'."
        )
    if sparse.issparse(X) and not per_feature:
        spread = np.sqrt(mean_variance_axis(X, axis=0)[1])
    else:
        X = dense(X) - dense(X[:1])
        X -= X.mean(axis=0)
        spread = X.std(axis=0)
    order = kernel.order
    # Scales at which typical rows are one unit apart. Per feature, each starts from its own spread.
    typical = np.array([np.linalg.norm(spread, order) or 1.0])
    shape = np.where(spread > 0, spread, spread.max() or 1.0) * features ** (1 / order) if per_feature else typical
    y = unit_targets(sample, centre)
    scales = shape
    if y.shape[1] and len(y) > 2:
        starts = [np.log([scale, noise]) for scale in (0.25, 1, 4) for noise in (1e-3, 0.3)]
        X = X / shape if per_feature else X
        unit = np.ones(1) if per_feature else typical
        point = minimised(context, _Evidence(X, y, sample.w, kernel, unit, threads), starts, "one-scale")
        scales = shape * np.exp(point[0])
        if per_feature and features > 1:
            evidence = _Evidence(X, y, sample.w, kernel, np.full(features, np.exp(point[0])), threads)
            scales = scales * np.exp(
                minimised(context, evidence, [np.append(np.zeros(features), point[1])], "scales")[:-1]
            )
    return Width(scales, spread / scales)


def _composed(context: Context, problem: Problem, block: Block) -> Width:
    """Each knob's effect on the kernel matrix is taken by a difference, which serves any composition."""
    knobs, threads = Knobs(problem), context.budget.threads
    start, is_scale = knobs.start(block.X)
    if len(start) > 8 and len(block) > GRID_ROWS:
        block = block.take(np.linspace(0, len(block) - 1, GRID_ROWS).astype(np.intp))
    y = unit_targets(block, centre := problem.settings.fit_intercept)

    def matrix(logs: Array) -> Array:
        kernel = problem.settings.replace(**knobs.changes(start * np.exp(logs))).bound_kernel(problem.space)
        values = kernel.tile(block.X, block.X).matrix()
        for axis in (0, 1) if centre else ():
            values -= np.average(values, axis, block.w, keepdims=True)
        values += centre
        return values

    def evidence(point: Array) -> tuple[float, Array]:
        values, noise = matrix(point[:-1]), np.exp(point[-1]) * block.w.mean() / block.w
        cost, M, by_noise = _profiled(values.copy(), noise, y, threads)

        def slope(step: Array) -> float:
            return float(np.vdot(M, matrix(point[:-1] + step) - values)) / (2 * STEP)

        slopes = context.runner.local.map(slope, zip(STEP * np.eye(len(start))))
        return _with_prior(point, cost, np.array(slopes), by_noise, len(y))

    if y.shape[1] == 0 or len(y) <= 2:
        return Width(start, np.zeros(0))
    starts = [np.append(is_scale * np.log(scale), np.log(noise)) for scale in (0.1, 0.4, 2) for noise in (1e-2, 0.3)]
    return Width(start * np.exp(minimised(context, evidence, starts, "knobs")[:-1]), np.zeros(0))


def learned_width(context: Context, problem: Problem) -> Width:
    settings, block = problem.settings, _without_far_rows(weighted_sample(context, problem, SAMPLE_ROWS))
    if link := settings.loss_traits.link:
        block = block.replace(y=link(block.y, problem.survey.y_mean))
    if settings.family.composed:
        with context.progress.stage("length scales"):
            return _composed(context, problem, block)
    if problem.space.scaler is not None:
        block = block.replace(X=problem.space.scaler.apply(block.X))
    kernel = settings.replace(length_scale=1.0).bound_kernel(Space(problem.space.features))
    assert isinstance(kernel, Radial)
    with context.progress.stage("length scales"):
        return _scales(context, block, kernel, settings.length_scale == "per_feature", settings.fit_intercept)

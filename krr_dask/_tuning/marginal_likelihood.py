"""A named kernel's length scales, and the middle of a grid of penalties, from the likelihood of a sample of rows.

Its gradient has a closed form, so it serves thousands of scales, for which the differences in ``likelihood`` would be
too slow. With a trend it is the restricted likelihood.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from krr_dask import _costs as costs
from krr_dask._data.rows import Block, dense
from krr_dask._linalg.factor import cholesky_solve, eigen, inverse_from, shifted_cholesky
from krr_dask._linalg.likelihood import profiled_cost, spectral_cost
from krr_dask._linalg.span import Span
from krr_dask._linalg.threads import blas_threads
from krr_dask._model.trend import Trend, unpenalised
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sample
from krr_dask._runtime.stages import resumed
from krr_dask._training.problem import Problem
from krr_dask._tuning.likelihood.learning import PRIOR_DEVIATION, Estimate
from krr_dask._tuning.likelihood.objective import LEAST_NOISE
from krr_dask._types import Array, Matrix
from krr_dask.errors import InputError
from krr_dask.kernels._bound import BoundKernel, Space
from krr_dask.kernels._distance import Radial

#: The rows from which length scales are learned, and the middle of the default penalties.
SAMPLE_ROWS, GRID_ROWS = 1500, 1000
MOST_FEATURES = 2000
#: What a trend leaves of a target is rounding error if it is under this share of the target.
_ROUNDING = 1e-13


@dataclass(frozen=True)
class _Search(Record):
    #: The answer once ``done``. Until then, a row for each evaluation so far: its point, its cost and its gradient.
    point: Array = stored("point")
    done: bool = stored("done")


@dataclass(frozen=True)
class TrendedSample(Block):
    """Some of a problem's rows that have weight, with the trend that will be fitted to them."""

    trend: Trend | None = None


def weighted_sample(context: Context, problem: Problem, size: int) -> TrendedSample:
    block = sample(context, problem.rows, size, problem.seed + 1).relevant()
    if len(block) == 0:
        raise InputError(
            "Too few rows have weight to learn a width or a penalty from a sample. Remove the rows of weight zero."
        )
    return TrendedSample(**vars(block), trend=problem.trend)


def _trend_span(block: Block, trend: Trend) -> Span:
    """Return the span of the constant and the trend's terms, with each row multiplied by the root of its weight."""
    return Span.of(np.sqrt(block.w)[:, None] * unpenalised(trend, True, block.X))


def _trend_basis(block: Block, trend: Trend | None) -> Array:
    """Return independent columns that span the constant and the trend's terms. Without a trend there are none."""
    if trend is None:
        return np.empty((len(block), 0))
    return _trend_span(block, trend).basis / np.sqrt(block.w)[:, None]


def unit_targets(sample: Block, centre: bool, trend: Trend | None = None) -> Array:
    """Return each target less its mean or its least-squares trend, and with unit norm, so that all count alike.

    A target of which nothing is left says nothing of the kernel, and is left out.
    """
    y, rounding = sample.y, np.zeros(sample.y.shape[1])
    if centre:
        y = y - np.average(y, axis=0, weights=sample.w)
    if trend is not None:
        scale = np.sqrt(sample.w)[:, None]
        y = _trend_span(sample, trend).without(scale * y) / scale
        rounding = _ROUNDING * np.linalg.norm(sample.y, axis=0)
    norms = np.linalg.norm(y, axis=0)
    varies = norms > rounding
    return y[:, varies] / norms[varies]


def noise_ratio(sample: TrendedSample, kernel: BoundKernel, centre: bool, threads: int) -> float:
    """Return the penalty that the sample's marginal likelihood prefers for this kernel."""
    scale = np.sqrt(sample.w)
    matrix = kernel.tile(sample.X, sample.X).matrix()
    for axis in (0, 1) if centre else ():
        matrix -= np.average(matrix, axis, sample.w, keepdims=True)
    matrix *= np.outer(scale, scale)
    spent = 0
    if sample.trend is not None:
        span = _trend_span(sample, sample.trend)
        matrix, spent = span.without(span.without(matrix).T), span.rank
    values, vectors = eigen(matrix, threads)
    values = np.abs(values)
    squares = (vectors.T @ (scale[:, None] * unit_targets(sample, centre, sample.trend))) ** 2
    unit = values.mean() or 1.0
    if squares.shape[1] == 0:
        return float(unit)

    # Raw features on very different scales need a penalty far below the mean eigenvalue, and QR can solve for it.
    least = -13 if kernel.traits.given_as_map else np.log10(LEAST_NOISE) + 2
    alphas = unit * 10 ** np.arange(least, 2.1, 0.5)
    return float(alphas[spectral_cost(values, squares, alphas, spent).mean(axis=1).argmin()])


def _profiled(values: Array, noise: Array, y: Array, terms: Array, threads: int) -> tuple[float, Array, float]:
    """Return the cost, the M with which it changes by ``tr(M dK) / 2``, and its slope in the noise's logarithm.

    The likelihood is restricted to what the independent columns of ``terms`` cannot explain.
    """
    values[np.diag_indices(len(y))] += noise
    factor = shifted_cholesky(values, 0.0, threads)
    half_log_determinant = np.log(factor.diagonal()).sum()
    solved = cholesky_solve(factor, y)
    explained = np.empty(terms.shape)
    if terms.size:
        basis, triangle = np.linalg.qr(solve_triangular(factor, terms, lower=True, check_finite=False))
        half_log_determinant += np.log(np.abs(triangle.diagonal())).sum()
        explained = solve_triangular(factor, basis, lower=True, trans="T", check_finite=False)
        solved -= explained @ (explained.T @ y)
    freedom = len(y) - terms.shape[1]
    fits = np.einsum("ij,ij->j", solved, y)
    cost = profiled_cost(fits, 2 * half_log_determinant, freedom).mean()
    M = inverse_from(factor)
    M -= (solved * (freedom / fits / len(fits))) @ solved.T
    if terms.size:
        M -= explained @ explained.T
    return cost, M, M.diagonal() @ noise / 2


def _with_prior(point: Array, cost: float, by_scale: Array, by_noise: float, count: int) -> tuple[float, Array]:
    """Return the cost and its gradient per row, with the prior on the log scales added."""
    offsets = point[:-1] / PRIOR_DEVIATION
    gradient = np.append(by_scale + offsets / PRIOR_DEVIATION, by_noise)
    return float(cost + offsets @ offsets / 2) / count, gradient / count


class _MarginalLikelihood:
    """The negative log likelihood, with the signal variance profiled out, in log scales and log noise.

    ``kernel`` has a length scale of one, and ``terms`` is a basis of the trend, if there is one.
    """

    def __init__(
        self, X: Matrix, y: Array, w: Array, kernel: Radial, typical: Array, threads: int, terms: Array | None = None
    ) -> None:
        self._terms = np.empty((len(y), 0)) if terms is None else terms
        self._X, self._y, self._noise, self._kernel = X, y, w.mean() / w, kernel
        self._typical, self._threads = typical, threads
        self._manhattan = kernel.order == 1

    def __call__(self, point: Array) -> tuple[float, Array]:
        scales = self._typical * np.exp(point[:-1])
        noise = np.exp(point[-1]) * self._noise
        X = self._X / scales[0] if sparse.issparse(self._X) else self._X / scales
        with blas_threads(self._threads):
            from sklearn.metrics import pairwise_distances

            distances = pairwise_distances(X, metric="manhattan" if self._manhattan else "euclidean")
            values = self._kernel.tile(X, X).matrix()
            slope = self._kernel.slope(values, distances)
            cost, M, by_noise = _profiled(values, noise, self._y, self._terms, self._threads)
            M *= slope
            if len(scales) == 1:
                by_scale = np.array([np.vdot(M, distances) / 2 if self._manhattan else np.vdot(M, distances**2)])
            elif self._manhattan:
                by_scale = np.array([np.vdot(M, np.abs(column[:, None] - column)) / 2 for column in X.T])
            else:
                by_scale = 2 * (M.sum(axis=1) @ X**2 - np.einsum("ij,ij->j", X, M @ X))
        return _with_prior(point, cost, by_scale, by_noise, len(self._y))


def _minimised(
    context: Context, objective: Callable[[Array], tuple[float, Array]], starts: list[Array], name: str
) -> Array:
    """Return the minimum that L-BFGS finds from the best start.

    A resumed search replays its evaluations, so that it ends just where an unbroken one would.
    """
    saved, size = resumed(context, name, _Search), len(starts[0])
    if saved is not None and saved.done:
        return saved.point
    known = {row[:size].tobytes(): row for row in (saved.point if saved and saved.point.ndim == 2 else [])}

    def evaluated(point: Array) -> tuple[float, Array]:
        key = point.tobytes()
        if key not in known:
            known[key] = np.hstack([point, *objective(point)])
            context.record(name, _Search(np.array(list(known.values())), False).to_state())
            expected = costs.ONE_SCALE_EVALUATIONS if size <= 2 else costs.EACH_SCALE_EVALUATIONS
            context.progress.update(f"noise ratio {np.exp(point[-1]):.1e}", len(known) / max(expected, len(known) + 3))
        return known[key][size], known[key][size + 1 :].copy()

    start = min(starts, key=lambda point: evaluated(point)[0])
    bounds = [(min(-7.0, log_scale - 4), 9.0) for log_scale in start[:-1]] + [(np.log(LEAST_NOISE), 5.0)]
    options = {"maxiter": 60, "ftol": 1e-5, "gtol": 1e-4}
    from scipy.optimize import minimize

    point = minimize(evaluated, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
    context.record(name, _Search(point, True).to_state())
    return point


def without_far_rows(sample: Block) -> Block:
    """Return the rows without a stray value, which would set its feature's spread and so the scale."""
    if sparse.issparse(sample.X):
        return sample
    low, high = np.quantile(sample.X, [0.02, 0.98], axis=0, method="nearest")
    reach = np.where(high > low, 1000 * (high - low), np.inf)
    return sample.take(((low - reach <= sample.X) & (high + reach >= sample.X)).all(axis=1))


def _scales(context: Context, problem: Problem, sample: Block) -> Estimate:
    """Learn the one length scale of a named kernel, or one for each feature."""
    settings, scaler, features = problem.settings, problem.space.scaler, problem.space.features
    per_feature, threads = settings.length_scale == "per_feature", context.budget.threads
    kernel = settings.replace(length_scale=1.0).bound_kernel(Space(features))
    if not isinstance(kernel, Radial):
        raise InputError(f"The kernel {settings.kernel!r} cannot learn its length_scale. Give a number.")
    X = sample.X if scaler is None else scaler.apply(sample.X)
    if per_feature and features > MOST_FEATURES:
        raise InputError(
            f"length_scale='per_feature' handles up to {MOST_FEATURES:,} features, not {features:,}. Use 'auto'."
        )
    if sparse.issparse(X) and not per_feature:
        from sklearn.utils.sparsefuncs import mean_variance_axis

        spread = np.sqrt(mean_variance_axis(X, axis=0)[1])
    else:
        X = dense(X) - dense(X[:1])
        X -= X.mean(axis=0)
        spread = X.std(axis=0)
    order = kernel.order
    # Scales at which typical rows are one unit apart. Per feature, each starts from its own spread.
    typical = np.array([np.linalg.norm(spread, order) or 1.0])
    shape = np.where(spread > 0, spread, spread.max() or 1.0) * features ** (1 / order) if per_feature else typical
    y = unit_targets(sample, settings.fit_intercept, problem.trend)
    terms = _trend_basis(sample, problem.trend)
    scales = shape
    if y.shape[1] and len(y) > 2:
        starts = [np.log([scale, noise]) for scale in (0.25, 1, 4) for noise in (1e-3, 0.3)]
        X = X / shape if per_feature else X
        unit = np.ones(1) if per_feature else typical
        of_one = _MarginalLikelihood(X, y, sample.w, kernel, unit, threads, terms)
        point = _minimised(context, of_one, starts, "one-scale")
        scales = shape * np.exp(point[0])
        if per_feature and features > 1:
            of_each = _MarginalLikelihood(X, y, sample.w, kernel, np.full(features, np.exp(point[0])), threads, terms)
            point = _minimised(context, of_each, [np.append(np.zeros(features), point[1])], "scales")
            scales = scales * np.exp(point[:-1])
    return Estimate(scales, spread / scales)


def learned_scales(context: Context, problem: Problem) -> Estimate:
    """Learn a named kernel's scales from a sample of the rows."""
    block = without_far_rows(weighted_sample(context, problem, SAMPLE_ROWS))
    link = problem.settings.loss_traits.link
    if link:
        block = block.replace(y=link(block.y, problem.survey.y_mean))
    # Earlier releases' evaluations with a trend were of another function, and cannot be replayed.
    return _scales(context if problem.trend is None else context.within("invariant"), problem, block)

"""Length scales and the noise level from Vecchia's (1988) approximation to the marginal likelihood of all the rows.

Each row is conditioned on its nearest earlier ones only. A sample would not do: its rows lie far apart, so it cannot
tell a short range from noise.
"""

from dataclasses import dataclass, replace

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import Block
from krr_dask._linalg.likelihood import profiled_cost
from krr_dask._model.trend import unpenalised
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import join, over_blocks
from krr_dask._settings import Search, Settings
from krr_dask._space.conditioning import conditioned, with_targets
from krr_dask._space.geometry import Geometry
from krr_dask._space.multipole import MOST_DIMENSIONS
from krr_dask._space.neighbors import TASK_ROWS, earlier_neighbors
from krr_dask._tiles.base import spans
from krr_dask._training.problem import Problem
from krr_dask._tuning.hyperparameters import Hyperparameters, spreads
from krr_dask._tuning.marginal_likelihood import (
    LEAST_NOISE,
    PRIOR_DEVIATION,
    SAMPLE_ROWS,
    STEP,
    Width,
    minimised,
    search_scope,
    unit_targets,
)
from krr_dask._types import Array
from krr_dask.errors import InputError

#: Neighbours of each row: in up to three dimensions, in more, and where the rows are few enough for that to be free.
_NEAR, _WIDE, _FEW = 15, 30, 60
_MOST_SCALES, _MOST_TARGETS = 12, 16
#: The search starts on so many runs of so many rows, each still given its neighbours among all the rows.
_FIRST_RUNS, _RUN_ROWS = 16, 512
_EVALUATIONS, _PRECISION = 12, 1e-9


def _neighbor_count(rows: int, dimensions: int) -> int:
    return _FEW if rows <= 2 * SAMPLE_ROWS else _NEAR if dimensions <= MOST_DIMENSIONS else _WIDE


def needed_bytes(request: Request) -> float:
    """Return what the driver holds: copies of all the rows, and their neighbours."""
    shape = request.shape
    return (
        3 * shape.data_bytes
        + shape.rows * (4 * _neighbor_count(shape.rows, shape.features) + 60 + 16 * shape.terms)
        + 30e6
    )


def seconds(request: Request, per_feature: bool) -> float:
    """Return the time to find the neighbours and to search, with slopes taken by differences."""
    shape, count = request.shape, _neighbor_count(request.shape.rows, request.shape.features)
    evaluations = _EVALUATIONS * (2 + (shape.features if per_feature else 1))
    row = count * shape.features * costs.NEIGHBOR + evaluations * count**2 * 2 * costs.FUSED_ENTRY
    return shape.rows * row / request.budget.threads


def is_used(request: Request, approximate: bool, settings: Settings, search: Search) -> bool:
    """Return whether a search learns by this likelihood. It refuses one that asks for it and cannot have it."""
    shape, per_feature = request.shape, settings.length_scale == "per_feature"
    if search.by_likelihood:
        if shape.kernel.geometry is None or (per_feature and shape.features > _MOST_SCALES):
            raise InputError(
                f"cv='likelihood' serves rbf, laplacian, matern, and their sums and products, with up to "
                f"{_MOST_SCALES} scales to learn. Use another cv."
            )
        return True
    return _pays(request, approximate, settings) and not lacks_memory(request, approximate, settings)


def _pays(request: Request, approximate: bool, settings: Settings) -> bool:
    """Return whether it is worth using unasked: for an exact fit in few dimensions, which can follow a short range."""
    shape = request.shape
    few = shape.features <= MOST_DIMENSIONS and shape.rows > SAMPLE_ROWS and not approximate
    return isinstance(settings.length_scale, str) and bool(shape.kernel.geometry and (settings.coordinates or few))


def lacks_memory(request: Request, approximate: bool, settings: Settings) -> bool:
    """Return whether only the memory limit keeps it from being used."""
    cramped = not settings.coordinates and needed_bytes(request) >= request.budget.driver
    return cramped and _pays(request, approximate, settings)


@dataclass(frozen=True)
class _VecchiaLikelihood:
    """The negative log likelihood per row, with the signal variance and the trend profiled out.

    A point holds the logarithms of the scales, and last that of the noise over the kernel's variance.
    """

    context: Context
    problem: Problem
    #: The scales where the logarithms are zero, and the logarithm that each follows; empty if they are given.
    scales: Array
    scale_indices: Array
    points: Array
    neighbors: Array
    #: The targets, and then the unpenalised terms.
    values: Array
    targets: int
    noise: Array
    #: The rows that count.
    runs: list[slice]

    def scales_at(self, point: Array) -> Array:
        return self.scales * np.exp(point[self.scale_indices])

    def _sums(self, geometry: Geometry, rows: slice, ratio: float) -> tuple[float, Array]:
        """Return these rows' sum of log conditional variances, and the products of their standardised residuals."""
        index, noise = with_targets(self.neighbors, rows, self.noise)
        noise *= ratio * geometry.variance
        left = conditioned(geometry, self.points, index, noise, self.values)[1][:, 0]
        variances = np.maximum(left[:, 0], noise[:, -1])
        return np.log(variances).sum(), (left[:, 1:].T / variances) @ left[:, 1:]

    def cost(self, point: Array) -> float:
        geometry, ratio = _geometry(self.problem, self.scales_at(point)), np.exp(point[-1])
        count = sum(rows.stop - rows.start for rows in self.runs)
        parts = self.context.runner.local.map(self._sums, ((geometry, rows, ratio) for rows in self.runs))
        log_determinant, products = (np.sum(sums, axis=0) for sums in zip(*parts, strict=True))
        targets, terms = slice(self.targets), slice(self.targets, None)
        trend = np.linalg.pinv(products[terms, terms], 1e-12) @ products[terms, targets]
        explained = np.sum(products[terms, targets] * trend, axis=0)
        squares = products.diagonal()[targets]
        unexplained = np.maximum(squares - explained, 1e-14 * squares)
        prior = np.sum((point[:-1] / PRIOR_DEVIATION) ** 2)
        return float(profiled_cost(unexplained, log_determinant, count).mean() + prior / 2) / count

    def __call__(self, point: Array) -> tuple[float, Array]:
        """Return the cost, and its gradient by forward differences."""
        cost = self.cost(point)
        return cost, np.array([self.cost(point + step) - cost for step in STEP * np.eye(len(point))]) / STEP


def _geometry(problem: Problem, scales: Array) -> Geometry:
    """Return the kernel's geometry at these scales, or at its given ones if there are none."""
    settings = problem.settings
    if len(scales) and settings.family.composed:
        settings = settings.replace(**Hyperparameters(problem).changes(scales))
    elif len(scales):
        settings = settings.replace(length_scale=scales.tolist() if len(scales) > 1 else float(scales[0]))
    geometry = settings.bound_kernel(problem.space).traits.geometry
    assert geometry is not None
    return geometry


def _likelihood(
    context: Context, problem: Problem, block: Block, scales: Array, scale_indices: Array
) -> _VecchiaLikelihood:
    geometry, settings = _geometry(problem, scales), problem.settings
    points, count = geometry.places(block.X), _neighbor_count(len(block), problem.space.features)
    order, neighbors = earlier_neighbors(points * geometry.embedded_units, count, context.runner.local.map)
    y = unit_targets(block, settings.fit_intercept, problem.trend)
    y = y[:, :: max(1, -(-y.shape[1] // _MOST_TARGETS))]
    values = np.hstack([y, unpenalised(problem.trend, settings.fit_intercept, block.X)])[order]
    noise = np.minimum(block.w.mean() / block.w[order], 1e50)
    runs = list(spans(len(block), min(TASK_ROWS, len(block) // 2 + 1)))
    return _VecchiaLikelihood(
        context, problem, scales, scale_indices, points[order], neighbors, values, y.shape[1], noise, runs
    )


def _best(context: Context, likelihood: _VecchiaLikelihood, size: int, name: str, start: Array | None = None) -> Array:
    """Return the best point for ``size`` scales. Without a ``start``, a search on a few runs of rows finds one."""
    if likelihood.targets == 0:
        return np.zeros(size + 1)
    if start is None:
        runs = list(spans(len(likelihood.noise), _RUN_ROWS))
        few = replace(likelihood, runs=runs[:: -(-len(runs) // _FIRST_RUNS)])
        # From the data's extent down to the rows' spacing.
        logs = -np.arange(0, 1 + np.log(len(likelihood.noise)) / min(likelihood.problem.space.features, 3), 1.5)
        grid = [np.append(np.full(size, log), noise) for log in (logs if size else logs[:1]) for noise in (-7, -1)]
        start = minimised(context, few, [min(grid, key=few.cost)], f"{name}-start", _PRECISION)
    # The slope of a tiny noise's logarithm is too flat to follow back up.
    return minimised(context, likelihood, [start, np.append(start[:-1], max(start[-1], -7))], name, _PRECISION)


def learned_from_all(context: Context, problem: Problem) -> Width:
    """Learn the noise, and any scales that the settings leave open, from all the rows."""
    settings, features = problem.settings, problem.space.features
    context = search_scope(context, problem)
    with context.progress.stage("length scales"):
        block = join([part.relevant() for _, (part,) in over_blocks(context, problem.rows, list)])
        if link := settings.loss_traits.link:
            block = block.replace(y=link(block.y, problem.survey.y_mean))
        scales, scale_indices, sizes = np.zeros(0), np.zeros(0, int), np.zeros(0)
        if isinstance(settings.length_scale, str) and settings.family.composed:
            scales = Hyperparameters(problem).start(block.X)[0]
            scale_indices = np.arange(len(scales))
        elif settings.length_scale == "per_feature":
            sizes = spreads(problem, block.X)
            scales = np.where(sizes > 0, sizes, sizes.max() or 1.0)
            scale_indices = np.arange(features)
            if settings.coordinates:  # the longitude and the latitude share a scale
                scale_indices = np.maximum(scale_indices - 1, 0)
        elif settings.length_scale == "auto":
            sizes = spreads(problem, block.X)
            scales, scale_indices = np.array([np.linalg.norm(sizes) or 1.0]), np.zeros(1, int)
        size = int(scale_indices.max(initial=-1)) + 1
        likelihood = _likelihood(context, problem, block, scales, scale_indices)
        point = _best(context, likelihood, size, "all-rows")
        if size > 1 and np.ptp(point[:-1]) > 0.5:  # the nearest rows are others in the learned scales
            scales = likelihood.scales_at(point)
            del likelihood
            likelihood = _likelihood(context, problem, block, scales, scale_indices)
            point = _best(context, likelihood, size, "all-rows-again", np.append(np.zeros(size), point[-1]))
        scales = likelihood.scales_at(point)
        noise = max(np.exp(point[-1]), LEAST_NOISE) * block.w.mean() * _geometry(problem, scales).variance
        return Width(
            scales,
            sizes / scales if len(sizes) else sizes,
            float(noise),
            likelihood.cost(point) if likelihood.targets else 0.0,
        )

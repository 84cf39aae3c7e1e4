"""Maximising the likelihood: which way to compute it, where to start, and what that takes."""

import logging
import warnings
from dataclasses import dataclass, replace

import numpy as np

from krr_dask import _costs as costs
from krr_dask._data.rows import Block
from krr_dask._model.trend import unpenalised
from krr_dask._plan.shape import Request
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._training.problem import Problem
from krr_dask._tuning.likelihood.base import Likelihood, Observations
from krr_dask._tuning.likelihood.exact import ExactLikelihood
from krr_dask._tuning.likelihood.hyperparameters import Hyperparameters, Kind, center_for_axes, spreads
from krr_dask._tuning.likelihood.objective import Cost, Family, Prior
from krr_dask._tuning.likelihood.periods import likely_periods
from krr_dask._tuning.likelihood.scoring import USUAL_STEPS, Minimum, minimised
from krr_dask._tuning.likelihood.sequential import BlockLikelihood, NeighborLikelihood, SequentialLikelihood
from krr_dask._types import Array
from krr_dask.errors import TuningWarning
from krr_dask.kernels._bound import Space

_log = logging.getLogger("krr_dask")
#: The likelihood of up to so many rows is exact. Past the second number, a search by neighbours comes first.
EXACT_ROWS, _QUICK_ROWS = 2500, 600
#: The prior's deviation where held-out rows will have the last word, and where the likelihood itself does.
PRIOR_DEVIATION, _VAGUE = 3.0, 30.0
_NOISE_SHARES = (1e-4, 1e-2, 0.3)


@dataclass(frozen=True)
class Estimate(Record):
    """What a likelihood has learned."""

    #: From a sample's search for a named kernel's scales, and from earlier releases, in place of ``point``.
    scales: Array = stored("scales")
    #: With a scale for each feature, its spread in units of that scale.
    relevance: Array = stored("relevance")
    #: The likeliest penalty, or zero if the rows were too few a sample to tell; and the cost for each row and target.
    noise: float = stored("noise", 0.0)
    cost: float = stored("cost", 0.0)
    #: The numbers of ``Hyperparameters``, and their ``center``.
    point: Array | None = stored("point", None)
    center: Array | None = stored("center", None)
    #: The signal variance, if all the targets share one.
    signal: float | None = stored("signal", None)
    log_likelihood: float | None = stored("log_likelihood", None)
    #: How the likelihood was computed.
    method: str | None = stored("method", None)


def _neighbor_count(rows: int, dimensions: int, numbers: int) -> int:
    """Return the neighbours of each row. Few will do for one scale on a large map."""
    return 15 if dimensions <= 2 and numbers <= 1 and rows > 20_000 else 30


def _has_room_for_exact(rows: int, memory: float) -> bool:
    return rows <= _QUICK_ROWS or (rows <= EXACT_ROWS and ExactLikelihood.needed_bytes(rows) < memory / 2)


def needed_bytes(request: Request) -> float:
    """Return what the driver holds to learn from all the rows: copies of them, and their neighbours."""
    shape = request.shape
    by_row = 180 if shape.kernel.geometry else 600 + 16 * shape.kernel.place_width
    return 3 * shape.data_bytes + shape.rows * (by_row + 16 * shape.terms) + 30e6


def seconds(request: Request, rows: int, numbers: int) -> float:
    """Return the time to learn so many of the kernel's numbers from so many rows."""
    kernel = request.shape.kernel
    evaluations = numbers + 3
    if rows <= EXACT_ROWS:
        step = rows**2 * (rows / costs.FLOPS + evaluations * (kernel.entry_seconds + 2 * costs.MOVED_ENTRY))
        return USUAL_STEPS * (step / request.budget.threads + evaluations * costs.STEP / 4)
    if kernel.geometry:
        count = _neighbor_count(rows, len(kernel.geometry.columns), numbers)
        row, search = count**2 * 2 * kernel.entry_seconds, count * request.shape.features * costs.NEIGHBOR
    else:
        size = BlockLikelihood.LANDMARKS + BlockLikelihood.NEAR + BlockLikelihood.BLOCK_ROWS
        row, search = size**2 * (2 * kernel.entry_seconds + size / costs.FLOPS) / BlockLikelihood.BLOCK_ROWS, 1e-5
    visits = evaluations * (USUAL_STEPS * min(rows, 8192) + 4 * rows)
    return (rows * search + visits * row) / request.budget.threads


class _Search:
    """One search for the maximum, from rough likelihoods to the best that the rows allow."""

    def __init__(self, context: Context, family: Family, rows: Observations, prior_deviation: float) -> None:
        self._context = context
        self._family = family
        self._rows = rows
        self._prior = Prior(family.typical, prior_deviation)

    def _cost(self, likelihood: Likelihood) -> Cost:
        return Cost(self._family, likelihood, self._prior)

    def _minimised(self, likelihood: Likelihood, start: Array, name: str) -> Minimum:
        least_gain = 1e-4 if isinstance(likelihood, ExactLikelihood) else 0.02 + 1e-6 * len(self._rows)
        return minimised(self._context, self._cost(likelihood), start, name, least_gain)

    def _spread_scales(self) -> list[Array]:
        """Return the typical point with scales from the rows' extent down to their spacing, alike and staggered."""
        family = self._family
        slots = family.hyperparameters.slots
        is_length = [slot.kind is Kind.SCALE and not hasattr(slot.term, "period") for slot in slots]
        sizes = [len(slot.given) for slot in slots]
        shrunk = np.repeat(is_length, sizes)
        if not shrunk.any():
            return [family.typical]
        # Terms that start alike would stay alike.
        stagger = np.repeat(np.cumsum(is_length) - 1, sizes) * 1.5 / max(sum(is_length) - 1, 1)
        features = max(len(slot.view.spreads) for slot in slots)
        depths = np.arange(0, 1 + np.log(len(self._rows)) / min(features, 3), 1.5)
        return [family.typical - shrunk * (depth + stagger) for depth in depths]

    def _with_best_noise(self, cost: Cost, of_kernel: Array) -> tuple[float, Array]:
        shares = _NOISE_SHARES if self._family.learns_noise else _NOISE_SHARES[:1]
        points = [self._family.point(of_kernel, share) for share in shares]
        return min(((cost.cost(point), point) for point in points), key=lambda pair: pair[0])

    def _with_best_periods(self, cost: Cost, of_kernel: Array, candidates: list[Array]) -> Array:
        """Return the kernel's numbers with each period in turn replaced by the likeliest of its candidates."""
        for position, periods in zip(np.flatnonzero(self._family.kinds == Kind.PERIOD), candidates, strict=True):
            trials = np.tile(of_kernel, (len(periods) + 1, 1))
            trials[1:, position] = periods
            of_kernel = min(trials, key=lambda trial: cost.cost(self._family.point(trial, 1e-2)))
        return of_kernel

    def _starts(self, likelihood: Likelihood) -> list[Array]:
        """Return the start that the kernel was given with, if any, and one from the data unless that is worse."""
        family = self._family
        cost = self._cost(likelihood)
        slots = family.hyperparameters.slots
        candidates = likely_periods(slots, self._rows.X, self._rows.y)
        spread = np.array(self._spread_scales())
        for position, periods in zip(np.flatnonzero(family.kinds == Kind.PERIOD), candidates, strict=True):
            spread[:, position] = next(iter(periods), spread[0, position])
        best = min(spread, key=lambda of_kernel: cost.cost(family.point(of_kernel, 3e-2)))
        best[family.kinds == Kind.PERIOD] = family.typical[family.kinds == Kind.PERIOD]
        from_data = self._with_best_noise(cost, self._with_best_periods(cost, best, candidates))
        is_informed = any(slot.given.any() for slot in slots if slot.kind is Kind.SCALE)
        if not (is_informed and family.hyperparameters.settings.family.composed):
            return [from_data[1]]
        given = np.concatenate([slot.given for slot in slots])
        from_user = self._with_best_noise(cost, self._with_best_periods(cost, given, candidates))
        return [from_user[1]] if from_user[0] <= from_data[0] else [from_user[1], from_data[1]]

    def _from_afar(self, likelihood: Likelihood) -> Array:
        starts = enumerate(self._starts(likelihood))
        found = [self._minimised(likelihood, start, f"start{number}") for number, start in starts]
        return min(found, key=lambda minimum: minimum.cost).point

    def _sequential(self, point: Array) -> SequentialLikelihood:
        """Return a likelihood whose rows are conditioned on those that are near them at this point."""
        covariance = self._family.covariance(point)
        rows = self._rows.with_few_targets(SequentialLikelihood.MOST_TARGETS)
        geometry = covariance.bound.traits.geometry
        if geometry is None:
            return BlockLikelihood(self._context, rows, covariance)
        count = _neighbor_count(len(rows), len(geometry.columns), len(self._family.kinds))
        return NeighborLikelihood(self._context, rows, covariance, count)

    def _has_other_neighbors(self, before: Array, after: Array) -> bool:
        """Tell whether the kernel's distances have changed by more than a common factor."""
        kinds = self._family.kinds
        change = (after - before)[: len(kinds)]
        of_scales = change[kinds == Kind.SCALE]
        has_turned = np.any(np.abs(change[(kinds == Kind.SHEAR) | (kinds == Kind.RATIO)]) > 0.25)
        has_shifted = np.any((np.abs(change) > self._family.reach[: len(kinds)])[kinds == Kind.PERIOD])
        return bool(has_turned or has_shifted or (len(of_scales) > 1 and np.ptp(of_scales) > 0.5))

    def _by_sequence(self) -> tuple[Array, SequentialLikelihood]:
        """Search on a few rows until their neighbours are those of the kernel that is found."""
        anchor = self._family.point(self._family.typical, 1e-2)
        likelihood = self._sequential(anchor)
        point = self._from_afar(likelihood.on_few_rows())
        for number in range(2):
            if not self._has_other_neighbors(anchor, point):
                break
            del likelihood
            anchor = point
            likelihood = self._sequential(anchor)
            point = self._minimised(likelihood.on_few_rows(), point, f"again{number}").point
        return point, likelihood

    def run(self) -> tuple[Array, Likelihood]:
        """Return the best point, and the likelihood of all the targets that it was found by."""
        context, rows = self._context, self._rows
        if not _has_room_for_exact(len(rows), context.budget.driver):
            point, sequential = self._by_sequence()
            return self._minimised(sequential, point, "all").point, sequential.with_targets(rows)
        exact = ExactLikelihood(context, rows.with_few_targets(ExactLikelihood.MOST_TARGETS))
        has_geometry = self._family.covariance(self._family.point(self._family.typical, 1)).bound.traits.geometry
        if len(rows) > _QUICK_ROWS and has_geometry:
            point = self._minimised(exact, self._by_sequence()[0], "exact").point
        else:
            point = self._from_afar(exact)
        return point, ExactLikelihood(context, rows)


def open_numbers(settings: Settings, space: Space, learns_periods: bool) -> int:
    """Return how many of the kernel's numbers are to be learned, or refuse the settings."""
    hyperparameters = Hyperparameters(settings, space, learns_periods)
    hyperparameters.check()
    return len(hyperparameters.kinds)


def estimated(
    context: Context, problem: Problem, block: Block, decides: bool = False, alpha: float | None = None
) -> Estimate:
    """Learn what the settings leave open from these rows, and the penalty unless ``alpha`` is given.

    If the likelihood ``decides`` alone, it also learns periods, and its prior is next to none.
    """
    settings = problem.settings
    if link := settings.loss_traits.link:
        block = block.replace(y=link(block.y, problem.survey.y_mean))
    is_profiled = block.noise is None and settings.signal_variance is None
    rows = Observations.of(block, unpenalised(problem.trend, settings.fit_intercept, block.X), not is_profiled)
    hyperparameters = Hyperparameters(settings, problem.space, decides)
    if hyperparameters.slots:
        sizes, center = spreads(settings, problem.space, block.X), center_for_axes(settings, block.X)
        hyperparameters = replace(hyperparameters, spreads=sizes, center=center)
    family = Family(hyperparameters, rows, alpha)
    point = family.point(family.typical, 1.0)
    found = Estimate(np.zeros(0), np.zeros(0), center=hyperparameters.center)
    if rows.y.size and len(rows) > rows.terms.shape[1] + 1:
        search = _Search(context.within("scoring"), family, rows, _VAGUE if decides else PRIOR_DEVIATION)
        point, likelihood = search.run()
        point = family.normalised(point)
        covariance = family.covariance(point)
        cost = likelihood.sums(covariance).cost(covariance.signal)
        _log.info("The log likelihood of %s rows is %.2f (%s).", f"{len(rows):,}", -cost, likelihood.description)
        found = found.replace(cost=cost / rows.y.size, log_likelihood=-cost, method=likelihood.description)
    elif decides or family.learns_signal:
        message = (
            "The rows are too few, or the trend leaves too little of the targets, for a likelihood. The variances and "
            "scales are mere defaults. Give them, or more rows."
        )
        warnings.warn(message, TuningWarning, stacklevel=2)
    covariance = family.covariance(point)
    scales = getattr(covariance.kernel, "length_scale", None)
    if settings.length_scale == "per_feature" and not settings.family.composed:
        found = found.replace(relevance=hyperparameters.spreads / np.asarray(scales))
    return found.replace(point=point[: len(family.kinds)], noise=covariance.alpha, signal=covariance.signal)

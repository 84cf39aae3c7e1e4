"""A training problem: checked and surveyed, and ready for a solver."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from krr_dask._data.location import Location
from krr_dask._data.rows import Block, Rows
from krr_dask._data.scaler import Scaler
from krr_dask._data.stored_matrix import StoredMatrix
from krr_dask._formats.identity import kernel_identity, settings_identity
from krr_dask._model.trend import ON_SPHERE, Trend
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context, digest
from krr_dask._runtime.runner import Runner
from krr_dask._runtime.stages import once
from krr_dask._settings import Settings
from krr_dask._solvers.base import DEFAULT_STEPS, RidgeProblem, Solver
from krr_dask._solvers.method import Plan, Training
from krr_dask._solvers.trend import prepared_solver
from krr_dask._training.classes import as_signs, output_count
from krr_dask._training.diagnostics import announce, warn_of_asymmetry
from krr_dask._training.longitudes import occupied_arc
from krr_dask._training.survey import Survey, survey, survey_matrix
from krr_dask._types import Array
from krr_dask.kernels._bound import BoundKernel, Space
from krr_dask.kernels._composed import Finder, by_position, located, require_longitude_first

_log = logging.getLogger("krr_dask")
#: A mean of this many deviations leaves an inner product half of its digits.
_FAR = 1e4


def reads_in_place(settings: Settings) -> bool:
    """Tell whether the kernel is precomputed, and is not to be copied to a store of tiles."""
    return settings.family.precomputed and settings.tiles != "zarr" and settings.tile_dir is None


def _number_alone(block: Block) -> Block:
    return block.replace(X=block.index[:, None].astype(float))


@dataclass(frozen=True)
class Data:
    """Rows as the caller gives them. With classes, y is one column of positions in ``classes``."""

    rows: Rows
    classes: Array | None = None
    #: Features that standardising leaves alone.
    unscaled: Array | None = None
    #: Finds the features of a named column, if there are names.
    find: Finder | None = None
    #: The features of each input column, if that is not one each.
    groups: list[list[int]] | None = None
    #: Whether more rows may be added to the model; and if these are such rows, the space that it was fitted in.
    grows: bool = False
    space: Space | None = None
    #: Whether they are known to follow, so that the solver must be able to add them.
    rows_follow: bool = False
    #: Whether the settings are those of a fitted model, so that some have done their work already.
    refits: bool = False
    #: Whether the blocks have known noise.
    has_noise: bool = False
    #: A precomputed kernel that stays in storage. The one feature of each row is then its number.
    matrix: StoredMatrix | None = None

    @property
    def features(self) -> int:
        """The width of the rows that the model will be given."""
        return self.rows.features if self.matrix is None else self.matrix.width

    def in_storage(self, settings: Settings) -> "Data":
        """Return the data with a precomputed kernel's rows left in storage, unless they are in memory already."""
        if self.matrix is not None or self.rows.in_memory or not reads_in_place(settings):
            return self
        numbers = self.rows.map(_number_alone, features=1, sparse_width=None)
        return dataclasses.replace(self, rows=numbers, matrix=StoredMatrix.of_rows(self.rows))

    @property
    def are_added(self) -> bool:
        """Whether the rows are being added to a model."""
        return self.space is not None

    @property
    def outputs(self) -> int:
        return self.rows.targets if self.classes is None else output_count(self.classes)

    def located(self, settings: Settings) -> Settings:
        """Return the settings with the kernel's and the trend's columns given by position."""
        features = self.rows.features
        trend = settings.trend
        if settings.coordinates and self.find:
            require_longitude_first(self.find)
        if isinstance(trend, list):
            trend = located(trend, range(features), self.find, "trend")
        return settings.replace(kernel=by_position(settings.kernel, features, self.find), trend=trend)

    def kernel(self, settings: Settings) -> BoundKernel:
        """Return the kernel, bound to the rows as they are before any scaling."""
        return self.located(settings).bound_kernel(
            Space(self.features, None, self.rows.sparse_width, matrix=self.matrix)
        )


@dataclass(frozen=True, kw_only=True)
class Problem:
    """The surveyed rows, with the settings and the plan by which they are to be fitted."""

    #: With one column of y for each output; a class is +1 against -1 for the rest.
    rows: Rows
    settings: Settings
    plan: Plan
    survey: Survey
    space: Space
    classes: Array | None
    seed: int
    trend: Trend | None = None
    #: Whether the settings' kernel has been learned.
    learned: bool = False
    grows: bool = False
    #: With known noise: the signal variance for which the weights hold, and the tolerance that they need.
    signal: float | None = None
    tighter_tol: float | None = None

    @property
    def kernel(self) -> BoundKernel:
        return self.settings.bound_kernel(self.space)

    @property
    def calibrates(self) -> bool:
        """Whether held-out rows give the model its intervals."""
        return self.learned and self.classes is None and self.settings.loss_traits.central

    def alphas(self) -> Array:
        """Return the penalty of each target, as alpha."""
        settings, targets = self.settings, self.rows.targets
        given = settings.alpha if settings.lam is None else np.multiply(settings.lam, self.survey.weight)
        return np.broadcast_to(np.asarray(1.0 if given is None else given, dtype=float), targets).copy()

    @property
    def training(self) -> Training:
        # Newton's problems are about changes, which lie near zero.
        offset = self.survey.y_mean if self.settings.fit_intercept and self.settings.is_ridge else np.zeros(1)
        return Training(self.rows, self.kernel, self.settings, self.seed, offset, self.trend, self.survey.active)

    def solver(self, context: Context) -> Solver:
        return prepared_solver(context, self.plan, self.training)

    def ridge(self, rows: Rows, alphas: Array) -> RidgeProblem:
        return RidgeProblem(
            rows, alphas, self.tighter_tol or self.settings.tol, self.settings.max_iter or DEFAULT_STEPS
        )


@dataclass(frozen=True)
class _Seed(Record):
    value: int = stored("seed")


def _numbered(block: Block) -> Block:
    """Append each row's number to its features, which is how a precomputed kernel finds its column."""
    index = block.index[:, None].astype(float)
    return block.replace(
        X=sparse.hstack([block.X, index], format="csr") if sparse.issparse(block.X) else np.hstack([block.X, index])
    )


def begun(plans: list[Plan], folder: Callable[[Plan], Location]) -> Plan:
    """Return the plan whose work an earlier run left, though the budget or the release may now prefer another."""
    return next((plan for plan in plans if (folder(plan) / "checkpoints").names()), plans[0])


def _surveyed(
    context: Context, data: Data, plan: Plan, settings: Settings, hashed: bool
) -> tuple[Survey, Scaler | None]:
    """Return the survey, and any scaler: the one asked for, or one that moves the origin to save a kernel's digits."""
    rows = data.rows
    traits = plan.request.shape.kernel
    is_sparse = data.rows.sparse_width is not None
    moves = (
        traits.origin_free
        and traits.spectrum is None
        and settings.fit_intercept
        and not (plan.method.centres_features or is_sparse)
    )
    arguments = rows, settings.make_loss(), 0 if data.classes is None else len(data.classes)
    facts = survey(context, *arguments, settings.standardize or moves or settings.trend is not None, hashed)
    if settings.standardize:
        degrees = np.arange(rows.features) < (2 if settings.coordinates else 0)
        return facts, facts.scaler(is_sparse, degrees if data.unscaled is None else degrees | data.unscaled)
    if moves and len(facts.x_mean) == 0:  # from a checkpoint that has no moments
        facts = survey(context, *arguments, True, hashed, "moments")
    origin = _far_origin(facts, traits.linear) if moves else np.zeros(0)
    return facts, Scaler(origin, np.ones(rows.features)) if origin.any() else None


def _far_origin(facts: Survey, linear: bool) -> Array:
    """Return the means of the features that lie far from zero. One that a stray value has pulled away is no origin."""
    size = np.abs(facts.x_mean)
    spread = facts.x_deviation
    least = spread[spread > 0].min(initial=np.inf)
    if linear:  # format 1 moves every feature or none
        mean = np.where((size < spread) & (size > _FAR * least), 0, facts.x_mean)
        return mean * (np.abs(mean).max() > 100 * spread.min())
    # Moving changes the latent deviation, so a composed kernel is left alone until half of its digits are at stake.
    return facts.x_mean * (size > _FAR * np.where(spread > 0, spread, least))


def _origin_of_format_1(settings: Settings, facts: Survey, scaler: Scaler | None) -> bool:
    """Return whether format 1's checkpoints have this origin: it left kernel objects at zero, and followed strays."""
    if not isinstance(settings.kernel, str) or len(facts.x_mean) == 0:
        return scaler is None
    followed = np.abs(facts.x_mean).max() > 100 * facts.x_deviation.min()
    return np.array_equal(scaler.mean, facts.x_mean) if scaler else not followed


def _placed_trend(context: Context, rows: Rows, settings: Settings, facts: Survey) -> tuple[Context, Trend]:
    """Return the trend, with any seam away from the rows, and the scope of the checkpoints that are in its terms."""
    trend = Trend.of(settings, facts.x_mean, np.where(facts.x_deviation > 0, facts.x_deviation, 1))
    if not trend.has_longitude:
        return context, trend
    arc = occupied_arc(context, rows)
    if arc is not None and arc.is_as_written and arc.origin == arc.mean:
        return context, trend
    origin = trend.origin.copy()
    scale = trend.scale.copy()
    if arc is None:
        _log.info("The rows go round the globe or reach a pole, so the trend is one of x, y and z on the sphere.")
        origin[0] = 0
        scale[0] = ON_SPHERE
    else:
        origin[0] = arc.origin
        scale[0] = (arc.east - arc.west) / 4 or 1
    return context.within("globe"), Trend.of(settings, origin, scale)


def _seed(context: Context, settings: Settings) -> int:
    """Return the fit's seed. It is checkpointed, so that a fit without a random_state resumes with the same draws."""

    def draw(_: Context) -> _Seed:
        if isinstance(settings.random_state, int | np.integer):
            return _Seed(np.random.RandomState(settings.random_state).randint(2**31 - 1))
        context.journal.discard(context.scope)  # what a lost seed led to cannot be used
        return _Seed((settings.random_state or np.random).randint(2**31 - 1))

    return int(once(context, "seed", _Seed, draw).value)


def _with_threads(stack: ExitStack, context: Context, threads: int) -> Context:
    """Return the context with the number of threads that the plan has memory for."""
    if threads == context.budget.threads:
        return context
    runner = context.runner
    if not runner.remote:
        runner = Runner(threads)
        stack.callback(runner.close)
    return dataclasses.replace(context, runner=runner, budget=dataclasses.replace(context.budget, threads=threads))


@contextmanager
def prepared(
    context: Context, data: Data, settings: Settings, plans: list[Plan], extra: Any = None
) -> Iterator[tuple[Context, Problem]]:
    """Survey the rows, and open checkpoints that belong to just these rows and settings, and ``extra``."""
    data = data.in_storage(settings)
    if settings.transform:
        data = dataclasses.replace(data, rows=data.rows.map(settings.transform.applied))
    rows = data.rows
    settings = data.located(settings)
    plan = plans[0]
    needs_folder = settings.work_dir is not None and not context.journal.lasting
    with ExitStack() as stack:
        context = _with_threads(stack, context, plan.request.budget.threads)
        facts, scaler = _surveyed(context, data, plan, settings, needs_folder)
        scaler = data.space.scaler if data.space else scaler
        if data.classes is not None:
            rows, facts = as_signs(rows, facts, data.classes, settings.class_weight, data.are_added)
        elif settings.fit_intercept and not data.are_added:
            settings.loss_traits.check_means(facts.y_mean)
        if data.matrix is not None:
            facts = dataclasses.replace(
                facts, fingerprint=facts.fingerprint ^ survey_matrix(context, data.matrix, needs_folder)
            )
        elif settings.family.precomputed:
            rows = rows.map(_numbered, features=rows.features + 1)
        if needs_folder:
            kernel = kernel_identity(data.kernel(settings), rows.block(0).X)
            content = facts.fingerprint, rows.count, kernel, settings_identity(settings)

            def folder(plan: Plan) -> Location:
                return Location.of(settings.work_dir) / f"fit-{digest(*content, plan.method.name, plan.route, extra)}"

            plan = begun(plans, folder)
            context = stack.enter_context(context.checkpointed(folder(plan)))
        if not (settings.standardize or _origin_of_format_1(settings, facts, scaler)):
            context = context.within("moved")
        trend = None
        if settings.trend is not None:
            context, trend = _placed_trend(context, rows, settings, facts)
        announce(plan, settings, refits=data.refits or data.are_added)
        space = Space(data.features, scaler, rows.sparse_width, matrix=data.matrix)
        if settings.family.precomputed:
            warn_of_asymmetry(context, rows, settings.bound_kernel(space))
        seed = _seed(context, settings)
        yield (
            context,
            Problem(
                rows=rows,
                settings=settings,
                plan=plan,
                survey=facts,
                space=space,
                classes=data.classes,
                seed=seed,
                trend=trend,
                grows=data.grows,
            ),
        )

"""The local solver as the planner sees it."""

from dataclasses import dataclass, replace

from krr_dask import _costs as costs
from krr_dask._linalg.factor import CHOLESKY_PENALTIES
from krr_dask._model.basis import Basis
from krr_dask._model.model import Model, ModelKind
from krr_dask._plan.memory import Needs
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context
from krr_dask._settings import Settings
from krr_dask._solvers.base import Solver
from krr_dask._solvers.capabilities import Capability, Route
from krr_dask._solvers.growth import Growth
from krr_dask._solvers.local.basis import HELD_SHARE, KEYS, MOST_STAGES, TABLES, StagedBasis
from krr_dask._solvers.local.growth import LocalGrowth
from krr_dask._solvers.local.posterior import CellEvidence
from krr_dask._solvers.local.scores import has_stages, starts_by_newton
from krr_dask._solvers.local.sizes import Sizes, default_cell_size
from krr_dask._solvers.local.solver import LocalSolver
from krr_dask._solvers.method import Cost, Method, Plan, StoredBasis, Training

#: About the test rows of a job that are predicted in one call, which visits their cells once.
_PREDICTED_TOGETHER = 16_384
_UNSUPPORTED = {
    Capability.INDEFINITE_KERNEL,
    Capability.PRECOMPUTED_KERNEL,
    Capability.KERNEL_WITHOUT_DISTANCE,
    Capability.WEIGHTS_PER_TARGET,
    Capability.TREND_AND_ADDED_ROWS,
}


@dataclass(frozen=True, kw_only=True)
class LocalPlan(Plan):
    keeps_time = True

    sizes: Sizes
    #: The stages that its model is expected to have.
    stages: float = 1

    @property
    def largest_cell_size(self) -> int:
        """The largest cells, up to 4,000 rows, that the budget has room for."""
        request = self.request
        larger = (replace(self.sizes, cell_size=size) for size in range(4000, self.sizes.cell_size, -250))
        fitting = (sizes for sizes in larger if _needs(request, sizes).fits(request.budget, request.threads))
        return next(fitting, self.sizes).cell_size

    @property
    def detail(self) -> str:
        return f"cells of {self.sizes.cell_size:,} rows"

    @property
    def approximation(self) -> str:
        return f"a local approximation in {self.detail}"

    def prediction_seconds(self, rows: float) -> float:
        calls = max(1, rows / _PREDICTED_TOGETHER)
        return self.stages * calls * self.sizes.prediction_seconds(rows / calls)

    def prepare(self, context: Context, training: Training) -> Solver:
        return LocalSolver(training, self.sizes)


def _needs(request: Request, sizes: Sizes) -> Needs:
    settings, work = request.settings, request.shape.work
    if settings.family.learned and has_stages(settings):
        matrices = 2 if starts_by_newton(settings, request.shape.outputs) else 1
    elif settings.is_ridge and not work.repeated and request.distinct_penalties == 1 and not request.shape.terms:
        matrices = 2
    else:
        matrices = 4 if work.penalties <= CHOLESKY_PENALTIES else 7
    needs = sizes.needs(matrices)
    held = min(sizes.kept_bytes * (MOST_STAGES if settings.family.learned else 1), HELD_SHARE * request.budget.driver)
    return replace(needs, driver=needs.driver + held)


def _seconds(request: Request, sizes: Sizes) -> float:
    shape, work = request.shape, request.shape.work
    is_ridge = request.settings.is_ridge
    cells = shape.rows / sizes.cell_size
    steps = 0.0 if is_ridge else cells * costs.CELL_NEWTON_STEP

    def fit(solves: float) -> float:
        return (sizes.seconds(solves) + solves * steps) * (2 if shape.terms else 1)

    scoring = sizes.prediction_seconds((1 - work.share) * shape.block_rows)
    fold = work.share * fit(work.fold_solves * work.penalties) + scoring * shape.rows / shape.block_rows
    return (work.widths * work.folds * fold + fit(work.final_solves)) / request.threads


class Local(Method):
    name = "local"
    model_kind = ModelKind.STAGES
    approximate = True
    fits_trend = True
    shares_nested_fits = False
    routes = (Route(None, frozenset(Capability) - _UNSUPPORTED),)
    takes = ("cell_size",)
    parts = (CellEvidence,)
    basis_keys = KEYS
    tables = TABLES
    streams_tables = True

    def takes_with(self, settings: Settings) -> tuple[str, ...]:
        """The learned kernel's global part has ``n_components`` centres."""
        return (*self.takes, "n_components") if settings.family.learned else self.takes

    def growth(self, model: Model) -> Growth:
        return LocalGrowth(model)

    def load_basis(self, stored: StoredBasis) -> Basis:
        return StagedBasis.loaded(stored)

    def plans(self, request: Request) -> list[Plan]:
        shape, budget, settings = request.shape, request.budget, request.settings
        sizes = Sizes.of(request, settings.cell_size or default_cell_size(shape))
        needs = _needs(request, sizes)
        if not needs.fits(budget, request.threads):
            what = f"The local solver with cells of {sizes.cell_size:,} rows"
            raise needs.refusal(budget, request.threads, what, "Use a smaller cell_size")
        cost = Cost(
            memory=needs.on_driver(budget, request.threads) + budget.reserved,
            worker_memory=needs.on_worker(budget, request.threads),
            disk=shape.rows * (sizes.record_bytes + sizes.solved_bytes),
            passes=3 * (1 + shape.work.folds),
            seconds=_seconds(request, sizes),
        )
        return [LocalPlan(method=self, request=request, cost=cost, sizes=sizes)]

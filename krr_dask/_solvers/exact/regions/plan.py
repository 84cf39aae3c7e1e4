"""Planning a fit by regions: how large they may be, what stays in memory, and what that costs."""

import math
from dataclasses import dataclass

import numpy as np

from krr_dask import _costs as costs
from krr_dask._operators.tree import Tree
from krr_dask._plan.memory import Needs
from krr_dask._plan.shape import Request
from krr_dask._runtime.context import Context
from krr_dask._solvers.base import Solver
from krr_dask._solvers.exact.regions.solver import RegionSolver, Sizes
from krr_dask._solvers.method import Cost, Method, Plan, Training
from krr_dask._solvers.preconditioners.neighbors import MOST_FACTORS, NEIGHBOR_COUNTS, Neighbors
from krr_dask._space.multipole import serves

ROUTE = "regions"
#: Larger regions have thinner margins, but fit the processor's caches less well. ``auto`` takes none that are smaller.
_MOST_ROWS, FEWEST_ROWS = 500_000, 50_000
#: A region's rows with its margins over those without, by the dimension: as a rule, and at the widest overlap.
_USUAL_SPREAD, _WIDEST_SPREAD = {1: 1.0, 2: 1.2, 3: 1.8}, {1: 1.4, 2: 2.0, 3: 3.2}
#: The sources that regions send each other in an exact product, over their rows.
_SOURCES = {1: 0.02, 2: 0.3, 3: 3.0}
#: The tasks of one step, for each region.
_STEP_TASKS = 11


def can_serve(request: Request) -> bool:
    """Tell whether the request is for one ridge fit with a penalty, of a kernel that a tree can sum."""
    settings, work = request.settings, request.shape.work
    is_one_fit = settings.is_ridge and not work.repeated and work.penalties == 1 and not settings.family.learned
    has_its_parts = settings.preconditioner != "low_rank" and settings.tiles != "zarr" and settings.tile_dir is None
    return is_one_fit and has_its_parts and request.least_penalty > 0 and serves(request.shape.kernel.geometry)


@dataclass(frozen=True, kw_only=True)
class RegionPlan(Plan):
    advice = "Raise the penalty, tol or max_iter"
    iterates = True
    needs_shared_scratch = True
    sizes: Sizes

    @property
    def tiles(self) -> str:
        return Tree.name

    @property
    def detail(self) -> str:
        return f"summation: {self.sizes.regions:,} regions; preconditioner: {Neighbors.name}"

    def prepare(self, context: Context, training: Training) -> Solver:
        return RegionSolver(training, self.sizes)


class _Sizing:
    """The bytes that a row takes in each part of the work."""

    def __init__(self, request: Request) -> None:
        shape = request.shape
        assert shape.kernel.geometry is not None
        self._request = request
        self.dimensions = len(shape.kernel.geometry.columns)
        self.neighbors = NEIGHBOR_COUNTS[self.dimensions]
        self.factors = min(request.distinct_penalties, MOST_FACTORS)
        self.record = 8 * (shape.features + shape.targets + 2)
        terms = shape.terms + 1
        #: A region, its margins, and all of CG's vectors that are alive at once.
        self.vectors = self.record + 8 * terms + 40 + 8 * (16 * shape.targets + 3 * terms * self.factors)
        self.inverses = self.factors * (12 * self.neighbors + 28)

    def needs(self, region_rows: float) -> Needs:
        """Return the memory without what is held between rounds."""
        shape, budget = self._request.shape, self._request.budget
        task = region_rows * (self.vectors + _WIDEST_SPREAD[self.dimensions] * (self.inverses + 100)) + 20e6
        model = 8 * (2 * shape.outputs + 1)
        # Margins grow with a region's surface, and a cluster's messages are copied on their way.
        thinness = (_MOST_ROWS / region_rows) ** (1 / self.dimensions)
        mail = (
            _SOURCES[self.dimensions] * thinness * 8 * (self.dimensions + shape.targets) * (4 if budget.workers else 2)
        )
        return Needs(shape.rows * max(model, mail) + shape.reading_bytes, max(task, shape.reading_bytes))


def _region_count(request: Request, sizing: _Sizing) -> int:
    """Return the fewest regions that fit, as a whole number for each thread."""
    rows, threads = request.shape.rows, request.threads
    if request.settings.block_size is not None:
        candidates = [math.ceil(rows / request.settings.block_size)]
    else:
        sizes = np.geomspace(_MOST_ROWS, FEWEST_ROWS, 11)
        candidates = [min(threads * math.ceil(rows / size / threads), math.ceil(rows / 1000)) for size in sizes]
    for count in candidates:
        if sizing.needs(rows / count).fits(request.budget, threads):
            return count
    refusals = (
        sizing.needs(rows / count).refusal(
            request.budget, threads, f"The cg solver for {rows:,} rows", "Use solver='nystrom'"
        )
        for count in candidates
    )
    raise min(refusals, key=lambda refusal: refusal.needed)


def _seconds(request: Request, sizing: _Sizing, count: int, steps: float, filed_bytes: float) -> float:
    shape = request.shape
    geometry = shape.kernel.geometry
    assert geometry is not None
    spread = _USUAL_SPREAD[sizing.dimensions]
    neighbors = Neighbors(
        driver_bytes=0,
        worker_bytes=0,
        disk=0,
        geometry=geometry,
        count=sizing.neighbors,
        factors=sizing.factors,
        threads=1,
        share=1,
    )
    making, applying = neighbors.seconds(shape.rows, shape.targets, steps)
    rough, exact = (Tree.seconds(shape.kernel, shape.rows, kind, shape.targets) for kind in (np.float32, np.float64))
    rebuilding = shape.rows * (costs.TREE_ROW / 2 + filed_bytes * costs.FILED_FACTOR_BYTE)
    work = spread * (making + steps * (rough + applying) + 2 * exact) + (steps + 6) * rebuilding
    tasks = count * steps * _STEP_TASKS * costs.CLUSTER_TASK if request.budget.workers else 0
    return work / min(request.threads, count) + tasks


def region_plan(method: Method, request: Request) -> RegionPlan:
    """Return the plan, or raise ``TooSmallError`` if not even small regions fit."""
    shape, budget, threads = request.shape, request.budget, request.threads
    sizing = _Sizing(request)
    count = _region_count(request, sizing)
    needs = sizing.needs(shape.rows / count)
    driver, worker = needs.on_driver(budget, threads), needs.on_worker(budget, threads)
    # A worker may be left with one region more than its share.
    rows_held = shape.rows * (1 / budget.workers + 1 / count) if budget.workers else shape.rows
    room = (budget.worker - worker if budget.workers else budget.driver - driver) / rows_held
    inverses = _USUAL_SPREAD[sizing.dimensions] * sizing.inverses
    holds_vectors = sizing.vectors <= room
    holds_inverses = sizing.vectors + 1.25 * inverses <= room
    held = (sizing.vectors if holds_vectors else 0) + (inverses if holds_inverses else 0)
    steps = costs.NEAR_STEPS_PER_DIGIT * -math.log10(request.settings.tol)
    cost = Cost(
        memory=driver + budget.reserved + (0 if budget.workers else held * rows_held),
        worker_memory=worker + (held * rows_held if budget.workers else 0),
        disk=shape.rows * (sizing.record + sizing.vectors + inverses),
        passes=steps,
        seconds=_seconds(request, sizing, count, steps, sizing.vectors + inverses - held),
    )
    sizes = Sizes(
        regions=count,
        piece_rows=2 * math.ceil(shape.rows / count),
        neighbors=sizing.neighbors,
        holds_vectors=holds_vectors,
        holds_inverses=holds_inverses,
    )
    return RegionPlan(method=method, request=request, cost=cost, route=ROUTE, sizes=sizes)

"""The routes of ridge on m features, which take one pass over the rows or run CG, and their plans."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar

from krr_dask import _costs as costs
from krr_dask._linalg.factor import CHOLESKY_PENALTIES
from krr_dask._model.model import Model
from krr_dask._model.parts import FeatureGram, TrendUncertainty
from krr_dask._plan.memory import Needs, TooSmallError
from krr_dask._plan.shape import Request
from krr_dask._solvers.capabilities import Capability, Route
from krr_dask._solvers.features.base import FeatureMethod, FeaturePlan, Passes
from krr_dask._solvers.features.growth import SummedGrowth
from krr_dask._solvers.features.one_pass import PIECE_ROWS, GramSolver, RowSums
from krr_dask._solvers.features.sampled import SampledSolver, sample_share
from krr_dask._solvers.features.sketched import SketchedSolver
from krr_dask._solvers.growth import Growth
from krr_dask._solvers.method import Cost, Plan

#: What every route supports that reduces the rows to one summary, whatever its features are.
ONE_PASS_SUPPORTS = frozenset(
    {
        Capability.TREND,
        Capability.KERNEL_WITHOUT_DISTANCE,
        Capability.OTHER_LOSSES,
        Capability.REPEATED_FITS,
        Capability.ZERO_PENALTY,
        Capability.DEVIATIONS,
        Capability.ADDED_ROWS,
    }
)


def approximation_routes(*kernels: Capability) -> tuple[Route, ...]:
    """Return the routes that all approximations have, for one whose features can stand for these kinds of kernel."""
    gram = ONE_PASS_SUPPORTS | set(kernels)
    # The sample is drawn by a bound on each row's leverage, k(x, x) / alpha, known only for a kernel with a spectrum.
    sampled = frozenset({Capability.TREND, Capability.KERNEL_WITHOUT_DISTANCE, Capability.DEVIATIONS, *kernels})
    sampled -= {Capability.KERNEL_WITHOUT_SPECTRUM, Capability.GLOBE}
    return Route("gram", gram), Route("cg", gram - {Capability.ADDED_ROWS}), Route("sampled", sampled)


def default_components(rows: int) -> int:
    """Return 4 sqrt(n) to the nearest hundred, between 500 and 4,000."""
    return int(min(4000, max(500, 100 * round(4 * math.sqrt(rows) / 100))))


def sketch_size(components: int) -> int:
    """Return the rows of the sketch. More mean fewer steps, but its Gram matrix costs rows times m squared."""
    return max(min(8000, max(4096, 8 * components)), components * (4 if components <= 6000 else 2))


@dataclass(frozen=True, kw_only=True)
class Drawing:
    """The memory and time that drawing a method's features takes."""

    components: int
    #: The basis, the matrix that whitens it, and the driver's peak while they are made.
    basis_bytes: float = 0
    whitener_bytes: float = 0
    peak_bytes: float = 0
    seconds: float = 0
    #: The part of that peak and time that goes to choosing the basis, before any whitening.
    choosing_bytes: float = 0
    choosing_seconds: float = 0


class SummingMethod(FeatureMethod):
    """A method of features that has a route of one pass, whose models keep their sums so that rows can be added."""

    parts = (FeatureGram, RowSums, TrendUncertainty)

    def growth(self, model: Model) -> Growth:
        return SummedGrowth(self, model)


@dataclass(frozen=True, kw_only=True)
class _IterativePlan(FeaturePlan):
    advice = "Raise the penalty, tol or max_iter, or use route='gram'"
    iterates = True


def with_rows(request: Request, needs: Needs, window: int, passes: float, seconds: float) -> tuple[Cost, bool]:
    """Return the cost, and whether the rows stay in memory between passes, as they do if they take little of it."""
    shape, budget, repeated = request.shape, request.budget, request.shape.work.repeated
    held = shape.data_bytes + shape.score_bytes
    driver = needs.on_driver(budget, window)
    worker = needs.on_worker(budget, window)
    if budget.workers:
        if repeated:
            held *= 3
        resident = held <= 0.5 * budget.workers * (budget.worker - worker)
        if shape.in_memory:  # the scheduler, which may live in the driver, keeps what it was sent
            resident = resident and 2 * shape.data_bytes <= budget.driver - driver
            if resident:
                driver += 2 * shape.data_bytes
        if resident:
            worker += held / budget.workers
    else:
        resident = held <= 0.5 * (budget.driver - driver) and (passes != 1 or shape.in_memory)
        if resident:
            driver += held
    return Cost(memory=driver + budget.reserved, worker_memory=worker, passes=passes, seconds=seconds), resident


def one_pass(
    request: Request, m: int, needs: Needs, row_seconds: float, prepare: float, refusal: tuple[str, str]
) -> tuple[Cost, Passes]:
    """Plan a solver that sums the rows into one summary.

    ``row_seconds`` is the time to add a row, and ``prepare`` that to draw the features. ``refusal`` has the words for a
    budget that is too small: what is planned, and the fix.
    """
    shape, budget, work = request.shape, request.budget, request.shape.work
    window = next((tasks for tasks in range(request.threads, 0, -1) if needs.fits(budget, tasks)), None)
    if window is None:
        raise needs.refusal(budget, 1, *refusal)
    summing = shape.rows * (row_seconds + costs.ROW_BYTE * shape.row_bytes) / window
    scoring = shape.rows * m * costs.entry(shape.kernel.entry_seconds, shape.columns) / request.threads

    def solve(share: float, penalties: int) -> float:
        factorising = costs.EIGEN if penalties > CHOLESKY_PENALTIES else penalties / 3
        seconds = m**2 * (m * factorising / costs.FLOPS / budget.threads + 20 * costs.MOVED_ENTRY)
        # A Newton step scores the rows that it fits, and a fold those that it does not.
        scored = share if work.final_solves > 1 else 1 - share
        return seconds + scored * scoring + (0 if work.divided else share * summing)

    passes = 1 if work.divided else work.solves
    if work.divided:  # one pass sums the parts for all the folds
        prepare += summing
    cost, resident = with_rows(request, needs, window, passes, work.seconds(prepare, solve))
    return cost, Passes(resident=resident, window=window, repeated=work.repeated)


def best_first(plans: list[Plan]) -> list[Plan]:
    """Sort plans by time. One pass cannot fail to converge and gives the exact posterior, so CG has to win clearly."""
    return sorted(plans, key=lambda plan: 1.5 * plan.cost.seconds + 0.5 if plan.iterates else plan.cost.seconds)


class Approximation(SummingMethod):
    """A method whose features only approximate the kernel, with a choice of routes."""

    approximate = True
    takes: ClassVar[tuple[str, ...]] = ("n_components", "route")

    @abstractmethod
    def drawing(self, request: Request) -> Drawing:
        """Return how many features the request gets, and what drawing them takes."""

    def _refusal(self, m: int) -> tuple[str, str]:
        return f"The {self.name} solver with {m:,} components", "Use a smaller n_components"

    def _gram(self, request: Request, drawing: Drawing, spare_matrices: int = 0) -> FeaturePlan:
        """Plan the gram route: one pass that sums the features' Gram matrix."""
        shape = request.shape
        work = request.shape.work
        m = drawing.components
        square = 8.0 * (m + shape.targets + 1) ** 2
        matrices = 3 + spare_matrices
        if work.folds and work.final_solves == 1:  # each fold's summary, and their sum
            matrices += work.folds + 1
        if work.penalties > CHOLESKY_PENALTIES:  # an eigendecomposition
            matrices += 3
        driver = matrices * square + drawing.whitener_bytes + 8 * 8 * m * shape.columns + shape.result_bytes(m)
        task = 8 * (m + shape.targets) * (2 * min(PIECE_ROWS, shape.block_rows) + 512)
        needs = Needs(
            max(driver, drawing.peak_bytes) + drawing.basis_bytes,
            shape.reading_bytes + task + 2 * drawing.basis_bytes,
            drawing.whitener_bytes,
            square,
        )
        # Nearly dependent centres or a tight tol double the operations, but they slow the cg route too.
        row = m * (shape.kernel.entry_seconds + 2 * costs.MOVED_ENTRY) + 1.15 * (m + shape.targets) ** 2 / costs.FLOPS
        cost, passes = one_pass(request, m, needs, row, drawing.seconds, self._refusal(m))
        return FeaturePlan(
            method=self, request=request, cost=cost, route="gram", components=m, solver=GramSolver, passes=passes
        )

    def _sampled(self, request: Request, drawing: Drawing) -> Plan:
        """Plan the sampled route: a Gram pass over the sample, and then the passes of CG."""
        shape = request.shape
        m = drawing.components
        entry = request.shape.kernel.entry_seconds
        share = sample_share(shape, m, request.least_penalty)
        gram = self._gram(request, drawing, spare_matrices=4 if shape.targets > 1 else 2)
        steps = max(1, costs.SAMPLED_STEPS_PER_DIGIT * (-math.log10(request.settings.tol) - 2))
        entries = costs.entry(entry, shape.targets) * (2 if steps > 4 else 1)
        entries += (steps + 1.5) * costs.entry(entry, shape.targets, shape.kernel.fast_in_float32)
        reading = 0 if shape.in_memory else (steps + 3) * costs.ROW_BYTE * shape.row_bytes
        seconds = share * gram.cost.seconds + drawing.seconds + shape.rows * (m * entries + reading) / request.threads
        return _IterativePlan(
            method=self,
            request=request,
            cost=replace(gram.cost, passes=steps + 3, seconds=seconds),
            route="sampled",
            components=m,
            solver=SampledSolver,
            passes=replace(gram.passes, sample_share=share),
        )

    def _sketched(self, request: Request, drawing: Drawing) -> Plan:
        """Plan the cg route: passes that sketch the features, and then those of CG."""
        shape = request.shape
        budget = request.budget
        threads = request.threads
        m = drawing.components
        size = min(sketch_size(m), max(8000, shape.rows))
        driver = 8.0 * m * (m * (2 if shape.columns == 1 else 4) + 16 * shape.columns + 1024) + shape.result_bytes(m)
        driver += drawing.whitener_bytes + drawing.basis_bytes
        task = shape.reading_bytes + 3 * 8 * max(1 << 20, 128 * m) + 2 * drawing.basis_bytes
        # The sketch is built in rounds, each a pass that takes a share of the rows, until a round's part fits.
        for rounds in (1, 2, 4, 8, 16, 32):
            part = 8.0 * math.ceil(size / rounds) * m
            needs = Needs(max(driver + 2 * part, drawing.peak_bytes), task, 0, part)
            if needs.fits(budget, threads):
                break
        else:
            raise needs.refusal(budget, threads, *self._refusal(m))
        tol = request.settings.tol if shape.work.final_solves == 1 else 0.01  # Newton's steps are rough
        steps = costs.FEATURE_STEPS_PER_DIGIT * -math.log10(tol)
        squares = (size * (2 if drawing.whitener_bytes else 1) + m) * m * m / costs.FLOPS / budget.threads

        def solve(share: float, penalties: int) -> float:
            # Columns of large penalties finish early.
            entry = shape.kernel.entry_seconds
            columns = shape.targets * (1 + 0.6 * (penalties - 1))
            entries = 3.5 * costs.entry(entry, columns) + 2 * costs.MOVED_ENTRY
            entries += steps * costs.entry(entry, columns, shape.kernel.fast_in_float32)
            reading = 0 if shape.in_memory else (steps + 3 + rounds) * costs.ROW_BYTE * shape.row_bytes
            return share * shape.rows * (m * entries + reading) / threads + squares

        seconds = shape.work.seconds(drawing.seconds, solve)
        cost, resident = with_rows(request, needs, threads, (steps + 3 + rounds) * shape.work.solves, seconds)
        passes = Passes(
            resident=resident,
            window=threads,
            repeated=shape.work.repeated,
            sketch_rows=math.ceil(size / rounds),
            sketch_rounds=rounds,
        )
        return _IterativePlan(
            method=self, request=request, cost=cost, route="cg", components=m, solver=SketchedSolver, passes=passes
        )

    def plans(self, request: Request) -> list[Plan]:
        drawing = self.drawing(request)
        planners = {"gram": self._gram, "cg": self._sketched, "sampled": self._sampled}
        serving = {route.name for route in self.serving_routes(request)}
        if "sampled" in serving and request.settings.route == "auto":
            share = sample_share(request.shape, drawing.components, request.least_penalty)
            if share >= 0.5:  # so large a sample saves nothing
                serving.remove("sampled")
        plans: list[Plan] = []
        refusals: list[TooSmallError] = []
        for name, planner in planners.items():
            if name in serving:
                try:
                    plans.append(planner(request, drawing))
                except TooSmallError as refusal:
                    refusals.append(refusal)
        if not plans:
            raise min(refusals, key=lambda refusal: refusal.needed)
        return best_first(plans)

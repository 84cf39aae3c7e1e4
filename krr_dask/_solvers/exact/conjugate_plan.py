"""Planning the exact iterative solver: an operator, where the rows stay, and a preconditioner in what is left."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from krr_dask import _costs as costs
from krr_dask._model.model import ModelKind
from krr_dask._operators import OPERATORS
from krr_dask._operators.base import OperatorPlan
from krr_dask._plan.memory import Needs, TooSmallError
from krr_dask._plan.shape import Request, Shape
from krr_dask._runtime.context import Context
from krr_dask._solvers.base import Solver
from krr_dask._solvers.capabilities import Capability, Restriction, Route
from krr_dask._solvers.exact.conjugate import ConjugateSolver
from krr_dask._solvers.exact.dual import EXACT_SETTINGS, ExactMethod, ExactPlan, task_bytes
from krr_dask._solvers.exact.regions import plan as regions
from krr_dask._solvers.method import Cost, Plan, Training
from krr_dask._solvers.preconditioners import PRECONDITIONERS
from krr_dask._solvers.preconditioners.base import NoRoomError, Preconditioner, Room
from krr_dask._space.multipole import serves
from krr_dask.errors import InputError


@dataclass(frozen=True, kw_only=True)
class ConjugatePlan(ExactPlan):
    advice = "Raise the penalty, tol, max_iter or memory_limit"
    iterates = True
    preconditioner: Preconditioner

    @property
    def detail(self) -> str:
        sums = super().detail if self.operator.kind.summation == "direct" else "summation: tree"
        return f"{sums}; preconditioner: {self.preconditioner.description}"

    def prepare(self, context: Context, training: Training) -> Solver:
        return ConjugateSolver(context, training, self, self.preconditioner)


def _block_rows(shape: Shape, threads: int) -> int:
    """Return the rows of a block.

    There should be enough tiles to share out evenly, each large enough to hide its overhead and small enough to cache.
    """
    most = max(256, min(4096, int(16e6 / shape.row_bytes)))
    most = min(most, max(64, int(math.sqrt(0.5 / shape.kernel.entry_seconds))))
    count = max(math.ceil(shape.rows / most), min(2 * math.ceil(math.sqrt(2 * threads)), math.ceil(shape.rows / 512)))
    if count > 1 and count % 2:
        count += 1
    return math.ceil(shape.rows / count)


def _refusal(request: Request) -> tuple[str, str]:
    """Return what does not fit in memory, and a smaller fit that these settings allow."""
    fix = "Use fewer rows" if request.shape.kernel.precomputed else "Use solver='nystrom'"
    return f"The cg solver for {request.shape.rows:,} rows", fix


def _needs(request: Request, operator: OperatorPlan, kind: type[Preconditioner]) -> tuple[Needs, bool]:
    """Return the memory needed, and whether it includes the rows, which stay in memory if they take little of it."""
    shape = request.shape
    budget = request.budget
    threads = request.threads
    n = request.shape.rows
    # CG holds two states of five vectors, and each task a part of the product.
    vectors = 16 * shape.columns + 3 * shape.outputs + 16 + shape.terms * (4 + shape.work.penalties)
    driver = 8 * n * vectors + shape.result_bytes(n)
    driver += kind.LEAST_BYTES + shape.reading_bytes + operator.driver_bytes
    result = 0.0
    if operator.kind.summation == "direct":
        result = 8 * 3 * shape.columns * min(n, 8 * operator.block_rows + n / math.sqrt(threads))
    copies = 3 if budget.workers else 1
    for resident in (True, False):
        held = shape.data_bytes if resident else 0
        task = task_bytes(shape, operator, resident) + kind.TASK_ROW_BYTES * operator.block_rows
        needs = Needs(driver + copies * held, task, held + operator.worker_bytes / max(budget.workers, 1), result)
        share = max(copies * held / max(budget.driver, 1), held / max(budget.worker, 1) if budget.workers else 0)
        if needs.fits(budget, threads) and share <= 0.4:
            return needs, resident
    raise needs.refusal(budget, threads, *_refusal(request))


def _seconds(request: Request, operator: OperatorPlan, preconditioner: Preconditioner) -> float:
    shape, work = request.shape, request.shape.work

    def solve(share: float, penalties: int) -> float:
        # Of a path's columns, half are still open in an average step.
        rows = share * shape.rows
        columns = shape.targets * (1 + penalties) / 2
        tol = request.settings.tol if work.final_solves == 1 else 0.03
        steps = preconditioner.steps(tol) * (costs.PATH_STEPS if penalties > 1 else 1)
        making, applying = preconditioner.seconds(rows, columns, steps)
        rough, exact = (
            operator.kind.seconds(shape.kernel, rows, precision, columns) for precision in (np.float32, np.float64)
        )
        vectors = rows * columns * 40 * costs.MOVED_ENTRY + costs.STEP
        exact_products = 1 if request.settings.tol >= costs.ONE_RESIDUAL_TOL and work.final_solves == 1 else 2
        if share < 1:  # a fold also scores its held-out rows
            exact_products += 1
        once = (making + steps * (rough + applying) + exact_products * exact) / request.threads + steps * vectors
        return once * (costs.GRID_ROUNDS if penalties > 1 and work.open_ended else 1)

    return work.seconds(operator.setup_seconds / request.threads, solve)


class ConjugateMethod(ExactMethod):
    name = "cg"
    model_kind = ModelKind.LARGE_DUAL
    routes = (
        Route(
            None,
            frozenset(Capability)
            - {Capability.INDEFINITE_KERNEL, Capability.WEIGHTS_PER_TARGET, Capability.ADDED_ROWS_OF_ANY_LOSS},
        ),
    )
    takes = (*EXACT_SETTINGS, "preconditioner", "summation")
    restrictions = (
        *(
            Restriction(
                "summation",
                summation,
                lambda request: serves(request.shape.kernel.geometry),
                "one to three dimensions, with rbf, matern, and sums and products of them whose terms see every column "
                "at like scales",
            )
            for summation in ("tree", regions.ROUTE)
        ),
        Restriction(
            "preconditioner",
            "neighbors",
            lambda request: request.shape.kernel.geometry is not None or request.shape.kernel.place_width > 0,
            "rbf, laplacian, matern, and other kernels with a term of distance, on up to 2,048 features",
        ),
    )

    def _plan(self, request: Request, operator: OperatorPlan, kind: type[Preconditioner]) -> Plan | None:
        """Return the plan for this operator and kind of preconditioner, or None if that kind does not apply."""
        shape, budget, threads = request.shape, request.budget, request.threads
        needs, resident = _needs(request, operator, kind)
        driver = needs.on_driver(budget, threads)
        worker = needs.on_worker(budget, threads)
        room = Room(
            driver=budget.driver - driver,
            workers=budget.workers * (budget.worker - worker),
            block_rows=operator.block_rows,
            rows_on_driver=resident,
            entry_seconds=operator.kind.seconds(shape.kernel, shape.rows, np.float32, 0) / (shape.rows**2 / 2),
        )
        try:
            preconditioner = kind.plan(request, room)
        except NoRoomError as error:
            needs = replace(needs, driver=needs.driver + error.needed)
            raise needs.refusal(budget, threads, *_refusal(request)) from None
        if preconditioner is None:
            return None
        cost = Cost(
            memory=driver + preconditioner.driver_bytes + budget.reserved,
            worker_memory=worker + preconditioner.worker_bytes,
            disk=operator.disk + (0 if resident else shape.data_bytes) + preconditioner.disk,
            passes=preconditioner.steps(request.settings.tol) * shape.work.solves,
            seconds=_seconds(request, operator, preconditioner),
        )
        return ConjugatePlan(
            method=self, request=request, cost=cost, operator=operator, resident=resident, preconditioner=preconditioner
        )

    def _plan_on_driver(self, request: Request) -> Plan:
        """Return the quickest of the plans in which the driver holds CG's vectors."""
        block_rows = _block_rows(request.shape, request.threads)
        plans = list[Plan | None]()
        refusals = []
        settings = request.settings
        operators = (
            kind.plan(request, block_rows) for kind in OPERATORS if settings.summation in ("auto", kind.summation)
        )
        preconditioners = [kind for kind in PRECONDITIONERS if settings.preconditioner in ("auto", kind.name)]
        for operator in filter(None, operators):
            for kind in preconditioners:
                try:
                    plans.append(self._plan(request, operator, kind))
                except TooSmallError as refusal:
                    refusals.append(refusal)
        if refusals and not any(plan and plan.cost.disk <= request.free_disk for plan in plans):
            plans.clear()  # more memory is the better advice
        if not any(plans):
            raise min(refusals, key=lambda refusal: refusal.needed)
        return min(filter(None, plans), key=lambda plan: plan.cost.seconds)

    def plans(self, request: Request) -> list[Plan]:
        summation = request.settings.summation
        by_regions = partial(regions.region_plan, self)
        if summation == regions.ROUTE:
            if not regions.can_serve(request):
                raise InputError(
                    "summation='regions' serves one fit with the squared loss, a penalty above zero and the neighbour "
                    "preconditioner. Use summation='auto', or tune with cv='likelihood', which fits only once."
                )
            return [by_regions(request)]
        planners = [self._plan_on_driver]
        if summation != "direct" and regions.can_serve(request) and request.shape.rows >= 4 * regions.FEWEST_ROWS:
            planners.append(by_regions)
        plans, refusals = [], []
        for planner in planners:
            try:
                plans.append(planner(request))
            except TooSmallError as refusal:
                refusals.append(refusal)
        if not plans:
            raise min(refusals, key=lambda refusal: refusal.needed)
        return sorted(plans, key=lambda plan: (plan.cost.disk > request.free_disk, plan.cost.seconds))

    def supports(self, route_name: str | None, capability: Capability) -> bool:
        """A fit by regions gives the same model as any other."""
        return super().supports(None, capability)

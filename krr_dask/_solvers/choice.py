"""The solvers, and which one ``auto`` takes. Whether to approximate depends on n and d alone, never on the budget."""

import dataclasses
import math
from contextlib import suppress

from krr_dask._data.checks import nearest
from krr_dask._data.sizes import size_text
from krr_dask._plan.memory import TooSmallError
from krr_dask._plan.shape import Request
from krr_dask._runtime.budget import Budget
from krr_dask._solvers.capabilities import Capability, needed_by
from krr_dask._solvers.exact.conjugate_plan import ConjugateMethod
from krr_dask._solvers.exact.dense import DenseMethod
from krr_dask._solvers.features.fourier import RandomFeatures
from krr_dask._solvers.features.nystrom import Nystrom
from krr_dask._solvers.features.primal import Primal
from krr_dask._solvers.local.method import Local
from krr_dask._solvers.method import Method, Plan
from krr_dask._solvers.refusals import require_served
from krr_dask._solvers.trend import plans_with_trend
from krr_dask.errors import BudgetError, InputError

_DENSE, _CG, _PRIMAL, _NYSTROM, _LOCAL = DenseMethod(), ConjugateMethod(), Primal(), Nystrom(), Local()
#: Every solver, by the value of the ``solver`` setting that asks for it.
METHODS: dict[str, Method] = {
    method.name: method for method in (_DENSE, _CG, _PRIMAL, _NYSTROM, RandomFeatures(), _LOCAL)
}
DENSE_ROWS = 3000
#: The most rows that ``auto`` solves exactly with the learned kernel, unless each class needs solves of its own.
LEARNED_EXACT_ROWS = 6000
PRIMAL_FEATURES = 8192
_EXACT_WORK = 4e12
_QUICK_SECONDS = 1800
#: Where solvers are compared, so that every machine makes the same choice.
_ANY_MACHINE = Budget(limit=1e13, threads=2)


def require_known_solver(name: str) -> None:
    choices = ["auto", "exact", *METHODS]
    if name not in choices:
        raise InputError(f"Unknown solver {name!r}. {nearest(name, choices)}")


def exact_rows(features: float) -> int:
    """Return the most rows that ``auto`` solves exactly, when each has so many features."""
    return int(math.sqrt(_EXACT_WORK / (features + 32)))


def _factorising_is_quicker(request: Request) -> bool:
    """Return whether dense beats cg: one factorisation serves all targets, while each adds to every CG step."""
    if request.shape.targets < 8 or request.shape.rows > 50_000:
        return False
    if any(restriction.is_violated(request) for restriction in _CG.restrictions):
        return False  # cg has no plan to compare, and the request will be refused
    anywhere = dataclasses.replace(request, budget=_ANY_MACHINE, free_disk=math.inf)
    return _DENSE.plans(anywhere)[0].cost.seconds < _CG.plans(anywhere)[0].cost.seconds


def _why_local(request: Request) -> str | None:
    """Return why ``auto`` takes the local solver for this request, or None if it does not."""
    shape, settings = request.shape, request.settings
    if settings.solver != "auto" or not settings.family.learned:
        return None
    if Capability.ADDED_ROWS_OF_ANY_LOSS in needed_by(request):
        return "only its models can be given more rows under this loss"
    most = LEARNED_EXACT_ROWS if settings.is_ridge or shape.outputs == 1 else DENSE_ROWS
    if settings.time_limit is not None:
        most = DENSE_ROWS
    if shape.rows > most:
        return f"{shape.rows:,} rows are past the {most:,} for which the learned kernel is solved exactly"
    return None


def _candidates(request: Request) -> list[tuple[Method, str]]:
    """Return the solvers in order of preference, with the reason for each."""
    reason = _why_local(request)
    return _without_local(request) if reason is None else [(_LOCAL, reason)]


def _without_local(request: Request) -> list[tuple[Method, str]]:
    """Return the candidates by the rule for a given kernel. All in one list give the same model."""
    shape, settings = request.shape, request.settings
    n, width, kernel = shape.rows, shape.map_width, shape.kernel
    if settings.solver in METHODS:
        return [(METHODS[settings.solver], "it was asked for")]
    if not kernel.positive_definite:
        return [(_DENSE, "the kernel is not positive definite")]
    if shape.work.bands:
        return [(_DENSE, "each target weighs the kernel's terms for itself")]
    limit = exact_rows(min(shape.row_bytes / 8, shape.features))
    exact = settings.solver == "exact" or n <= limit or kernel.precomputed
    has_narrow_map = kernel.given_as_map and width is not None and width < n and width <= PRIMAL_FEATURES
    found: list[tuple[Method, str]] = []
    # The exact solvers eliminate a trend, where the primal would have to tell it from features that may equal it.
    if has_narrow_map and not (exact and shape.terms) and _PRIMAL.serving_routes(request):
        found.append((_PRIMAL, f"there are fewer features ({width:,}) than rows"))
    elif not exact:
        # If Nyström cannot serve the request, a refusal is kinder than an exact fit that may take days unasked.
        return [(_NYSTROM, f"{n:,} rows are past the {limit:,} that auto solves exactly at this width")]
    elif n <= DENSE_ROWS:
        found.append((_DENSE, f"{n:,} rows are few enough to factorise"))
    elif request.least_penalty == 0:
        found.append((_DENSE, "without a penalty the system may be singular"))
    elif _factorising_is_quicker(request):
        found.append((_DENSE, f"for {shape.targets:,} targets, factorising is quicker than iterating"))
    if not found:
        return [(_CG, f"{n:,} rows are too many to factorise quickly, and few enough to solve exactly")]
    if exact:
        preferred, _ = found[0]
        found.append((_CG, f"the {preferred.name} solver does not fit in memory"))
    return found


def serving_route(request: Request) -> str:
    """Return the ``route`` setting that holds the preferred solver to a route that serves the request, or refuse."""
    method, _ = _candidates(request)[0]
    require_served(method, request, METHODS)
    if "route" not in method.takes:
        return request.settings.route
    return method.serving_routes(request)[0].name or "auto"


def _fitting(request: Request, candidates: list[tuple[Method, str]] | None = None) -> list[Plan]:
    """Return the candidates' plans that fit the budget. If none does, raise the refusal that asks for the least."""
    plans: list[Plan] = []
    refusals: list[TooSmallError] = []
    for method, reason in candidates or _candidates(request):
        require_served(method, request, METHODS)
        try:
            plans += [dataclasses.replace(plan, reason=reason) for plan in plans_with_trend(method, request)]
        except TooSmallError as refusal:
            refusals.append(refusal)
    if not plans:
        raise min(refusals, key=lambda refusal: refusal.needed)
    return plans


def _quick_exact_seconds(request: Request) -> float | None:
    """Return the time of the exact fit if it is short, which for so many rows takes a tree."""
    with suppress(InputError):
        settings = request.settings.replace(solver="cg", summation="tree")
        seconds = _fitting(dataclasses.replace(request, settings=settings))[0].cost.seconds
        return seconds if seconds < _QUICK_SECONDS else None
    return None


def choose(request: Request) -> list[Plan]:
    """Return the plans that give the model asked for, the best first. With little memory they use fewer threads."""
    while True:
        try:
            plans = _fitting(request)
            break
        except TooSmallError:
            if request.budget.threads == 1:
                raise
        fewer_threads = dataclasses.replace(request.budget, threads=request.budget.threads // 2)
        request = dataclasses.replace(request, budget=fewer_threads)
    if plans[0].cost.disk > request.free_disk and request.settings.tile_dir is None:
        fix = "Use tiles='recompute', or put" if plans[0].tiles == "zarr" else "Put"
        raise BudgetError(
            f"The {plans[0].method.name} solver needs {size_text(plans[0].cost.disk)} of scratch disk, but "
            f"{size_text(request.free_disk)} is free. {fix} work_dir on a larger disk."
        )
    if _why_local(request):
        with suppress(InputError):  # the others follow for a fit that an earlier release began on one of them
            plans += _fitting(request, _without_local(request))
    elif plans[0].method.approximate and request.settings.solver not in METHODS:
        seconds = _quick_exact_seconds(request)
        return [dataclasses.replace(plan, exact_seconds=seconds) for plan in plans]
    return plans

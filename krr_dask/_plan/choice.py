"""Which solver. Whether to approximate depends on n and d alone; the budget picks only the route."""

import dataclasses
import math

from krr_dask._data.sizes import size_text
from krr_dask._plan.exact import plan_cg, plan_dense
from krr_dask._plan.features import plan_features
from krr_dask._plan.sizes import Plan, Shape
from krr_dask._runtime.budget import Budget
from krr_dask._settings import Settings
from krr_dask.errors import BudgetError, InputError
from krr_dask.kernels import Kernel
from krr_dask.kernels._distance import DistanceKernel
from krr_dask.kernels._named import Precomputed

SOLVERS = ("dense", "cg", "primal", "nystrom", "random_features")
DENSE_ROWS = 3000
PRIMAL_FEATURES = 8192
_EXACT_WORK = 4e12


def exact_rows(features: float) -> int:
    """The most rows that ``auto`` solves exactly."""
    return int(math.sqrt(_EXACT_WORK / (features + 32)))


def default_components(rows: int) -> int:
    return int(min(4000, max(500, 100 * round(4 * math.sqrt(rows) / 100))))


def _unusable(solver: str, kernel: Kernel, settings: Settings, shape: Shape) -> str | None:
    name = settings.kernel if isinstance(settings.kernel, str) else type(kernel).__name__
    if solver == "primal" and shape.map_width is None:
        return f"The primal solver needs the linear kernel or a FeatureMap, not {name!r}. Use solver='exact'."
    if solver == "random_features" and not isinstance(kernel, DistanceKernel):
        return (
            f"The kernel {name!r} has no spectrum to draw random features from; rbf, laplacian and matern do. "
            "Use solver='nystrom'."
        )
    if solver == "nystrom" and isinstance(kernel, Precomputed):
        return "The nystrom solver needs features, not a precomputed kernel. Use solver='exact'."
    if solver in ("cg", "nystrom") and not kernel.positive_definite:
        return f"The kernel {name!r} is not positive definite, which the {solver} solver needs. Use solver='dense'."
    if not kernel.positive_definite and not settings.is_ridge:
        return f"The kernel {name!r} is not positive definite, so only the squared loss has a solution with it."
    return None


def plan_solver(
    solver: str, kernel: Kernel, settings: Settings, shape: Shape, budget: Budget, free_disk: float
) -> Plan:
    if problem := _unusable(solver, kernel, settings, shape):
        raise InputError(problem)
    if solver == "dense":
        return plan_dense(shape, settings, budget)
    if solver == "cg":
        return plan_cg(shape, settings, budget, free_disk, kernel._gains_from_float32())
    components = settings.n_components or default_components(shape.rows)
    if solver == "primal":
        components = shape.map_width or 0
    elif solver == "nystrom":
        components = min(components, shape.rows) if isinstance(settings.centers, str) else settings.centers.shape[0]
    return plan_features(solver, shape, settings, budget, components)


def _candidates(kernel: Kernel, settings: Settings, shape: Shape) -> list[tuple[str, str]]:
    """Solvers in order of preference, with the reason for each. All in one list give the same model."""
    n, width = shape.rows, shape.map_width
    if settings.solver not in ("auto", "exact"):
        return [(settings.solver, "it was asked for")]
    if not kernel.positive_definite:
        return [("dense", "the kernel is not positive definite")]
    limit = exact_rows(shape.row_bytes / 8 if shape.row_bytes < 8 * shape.features else shape.features)
    exact = settings.solver == "exact" or n <= limit or isinstance(kernel, Precomputed)
    found = []
    if width is not None and width < n and width <= PRIMAL_FEATURES:
        found.append(("primal", f"there are fewer features ({width:,}) than rows"))
    elif not exact:
        return [("nystrom", f"{n:,} rows are past the {limit:,} that auto solves exactly at this width")]
    elif n <= DENSE_ROWS:
        found.append(("dense", f"{n:,} rows are few enough to factorise"))
    elif 0 in (settings.alpha, settings.lam):
        found.append(("dense", "without a penalty the system may be singular"))
    if exact:
        why = f"{n:,} rows are too many to factorise quickly, and few enough to solve exactly"
        found.append(("cg", f"the {found[0][0]} solver does not fit in memory" if found else why))
    return found


def choose(kernel: Kernel, settings: Settings, shape: Shape, budget: Budget, free_disk: float) -> Plan:
    if budget.driver <= 0:
        budget = dataclasses.replace(budget, threads=1)
    *preferred, (solver, reason) = _candidates(kernel, settings, shape)
    for earlier, why in preferred:
        try:
            return dataclasses.replace(plan_solver(earlier, kernel, settings, shape, budget, free_disk), reason=why)
        except BudgetError:
            continue
    plan = plan_solver(solver, kernel, settings, shape, budget, free_disk)
    if plan.disk > free_disk and settings.tile_dir is None:
        raise BudgetError(
            f"The {solver} solver needs {size_text(plan.disk)} of scratch disk, but {size_text(free_disk)} is free. "
            "Use tiles='recompute', or put work_dir on a larger disk."
        )
    return dataclasses.replace(plan, reason=reason)

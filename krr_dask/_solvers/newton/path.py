"""Newton's method for each target and penalty."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from krr_dask._data.rows import Block, Rows
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sample
from krr_dask._runtime.stages import once
from krr_dask._settings import Settings
from krr_dask._solvers.base import Solution, Solver
from krr_dask._solvers.newton.method import Newton
from krr_dask._solvers.newton.rowwise import robust_spread
from krr_dask._solvers.newton.softmax import Softmax
from krr_dask._types import Array

_SAMPLE_ROWS, _SAMPLE_VALUES = 20_000, 1_000_000


def _one_target(block: Block, column: int) -> Block:
    return block.replace(y=block.y[:, column : column + 1])


def _spreads(context: Context, rows: Rows) -> list[float]:
    """Return each target's robust spread on a sample of the rows."""
    labels = sample(context, rows.map(Block.without_features), min(_SAMPLE_ROWS, _SAMPLE_VALUES // rows.targets), 0)
    return [robust_spread(y, labels.w) for y in labels.y.T]


def _joined(solutions: Sequence[Solution]) -> Solution:
    """Return the solutions side by side, with the history of the one that took the most steps."""
    names = ("coefficients", "intercept", "residual", "gap", "converged", "signal")
    columns = {name: np.concatenate([getattr(solution, name) for solution in solutions], axis=-1) for name in names}
    return max(solutions, key=lambda solution: solution.steps).replace(**columns)


def _minimised(
    context: Context,
    solver: Solver,
    rows: Rows,
    settings: Settings,
    alphas: Array,
    newton: Callable[[Context], Solution],
) -> Solution:
    """Return the solver's direct answer, or Newton's if that method has begun already or the solver has none."""
    found = solver.minimise_directly(context, rows, settings, alphas) if context.load("newton") is None else None
    return found or newton(context)


def newton_path(
    context: Context, settings: Settings, solver: Solver, rows: Rows, alphas: Array, start: Array | None = None
) -> Solution:
    """Solve for every penalty and target: each target alone, or a softmax's together.

    Penalties go from the largest down, each warm-starting the next. ``start`` has coefficients and then an intercept
    for each target.
    """
    whole = solver.minimise_all(context, rows, settings, alphas)
    if whole is not None:
        return whole
    found = {}
    joint = settings.is_joint(rows.targets)
    spreads = [] if joint else _spreads(context, rows)
    for target in range(1 if joint else rows.targets):
        target_rows = rows if joint else rows.map(partial(_one_target, column=target), targets=1)
        warm = None if start is None else start[:, target : target + target_rows.targets]
        for position in np.argsort(-alphas[:, target], kind="stable").tolist():
            method = (
                Softmax(solver, target_rows, settings, alphas[position])
                if joint
                else Newton(solver, target_rows, settings, alphas[position, target], spreads[target])
            )
            penalties = alphas[position] if joint else alphas[position, target : target + 1]
            newton = partial(method.run, warm=warm)
            run = partial(
                _minimised, solver=solver, rows=target_rows, settings=settings, alphas=penalties, newton=newton
            )
            solution = once(context, f"target{target}-penalty{position}", Solution, run)
            found[position, target] = solution
            warm = np.vstack([solution.coefficients, solution.intercept])
    return _joined([found[key] for key in sorted(found)])

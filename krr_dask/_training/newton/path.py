"""Newton's method for each target and penalty."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from krr_dask._data.rows import Block, Rows
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sample
from krr_dask._runtime.stages import once
from krr_dask._settings import Settings
from krr_dask._solvers.base import Solution, Solver
from krr_dask._training.newton.method import Newton
from krr_dask._training.newton.rowwise import robust_spread
from krr_dask._types import Array

_SAMPLE_ROWS, _SAMPLE_VALUES = 20_000, 1_000_000


def _one_target(block: Block, column: int) -> Block:
    return block.replace(y=block.y[:, column : column + 1])


def _joined(solutions: Sequence[Solution]) -> Solution:
    names = ("coefficients", "intercept", "residual", "gap", "converged", "signal")
    columns = {name: np.concatenate([getattr(solution, name) for solution in solutions], axis=-1) for name in names}
    return max(solutions, key=lambda solution: solution.steps).replace(**columns)


def newton_path(context: Context, settings: Settings, solver: Solver, rows: Rows, alphas: Array) -> Solution:
    """Each target alone, its penalties from the largest down, each warm-starting the next."""
    labels = sample(context, rows.map(Block.without_features), min(_SAMPLE_ROWS, _SAMPLE_VALUES // rows.targets), 0)
    found = {}
    for target in range(rows.targets):
        own, warm = rows.map(partial(_one_target, column=target), targets=1), None
        spread = robust_spread(labels.y[:, target], labels.w)
        for position in np.argsort(-alphas[:, target], kind="stable").tolist():
            newton = Newton(solver, own, settings, alphas[position, target], spread)
            work = partial(newton.run, warm=warm)
            warm = found[position, target] = once(context, f"target{target}-penalty{position}", Solution, work)
    return _joined([found[key] for key in sorted(found)])

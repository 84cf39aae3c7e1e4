"""Trying kernels and penalties on a few cells, before a stage is solved for all the rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from krr_dask._data.shuffle import mix
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._solvers.local.cell_solvers import CellSolver
from krr_dask._solvers.local.records import HELD_OUT
from krr_dask._solvers.local.validated import ValidatedRidge
from krr_dask._types import Array

#: Without leave-one-out, one row in this many is held out of a trial.
_ONE_IN = 4
#: Penalties are tried in steps of this factor, so many times each way at most, while a step gains this share.
_PENALTY_STEP, _MOST_PENALTY_STEPS, _LEAST_GAIN = 10**0.5, 8, 3e-4


@dataclass(frozen=True)
class Penalties(Record):
    """The penalties that were tried, in rising order, and their scores by penalty and target."""

    alphas: Array = stored("alphas")
    scores: Array = stored("scores")
    #: Each target's mean square, which is the squared error of no model.
    unexplained: Array = stored("unexplained")


def _losses(solver: CellSolver, records: Array) -> tuple[Array, float]:
    """Return each target's summed loss on the rows that can be left out, and their weight."""
    w = records[:, solver.layout.w]
    if not isinstance(solver, ValidatedRidge):
        records = records[np.argsort(mix(np.arange(len(records)), 0))]
        records[-max(1, len(records) // _ONE_IN) :, HELD_OUT] = 1
        w = records[:, solver.layout.w] * records[:, HELD_OUT]
    left_out = solver(records).left_out
    assert left_out is not None
    return w @ solver.losses(records[:, solver.layout.y], left_out), w.sum()


def trial_scores(context: Context, solver: CellSolver, cells: list[Array]) -> Array:
    """Return each target's mean loss when rows of these cells are left out. None of them is held out."""
    losses, weights = zip(*context.runner.local.map(_losses, ((solver, cell) for cell in cells)), strict=True)
    return np.sum(losses, axis=0) / sum(weights)


def searched(score: Callable[[float], Array], total: Callable[[Array], float], centre: float) -> dict[float, Array]:
    """Walk down, or else up, from a penalty while the ``total`` of its scores improves. Return all that were tried."""
    found = {centre: score(centre)}
    best = centre
    for factor in (1 / _PENALTY_STEP, _PENALTY_STEP):
        for _ in range(_MOST_PENALTY_STEPS):
            alpha = best * factor
            found[alpha] = score(alpha)
            if not total(found[best]) - total(found[alpha]) > _LEAST_GAIN * abs(total(found[best])):
                break
            best = alpha
        if best != centre:
            break
    return found

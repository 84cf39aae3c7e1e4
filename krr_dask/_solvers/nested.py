"""Plans for nested training sets, as of a learning curve, in which each set takes over the arithmetic of the last.

Each row's key is its rank, and a set is the rows below some rank. ``Solver.solve_first`` solves one.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from krr_dask._plan.shape import Work
from krr_dask._settings import Settings
from krr_dask._solvers.exact.leading_blocks import LeadingBlocksPlan
from krr_dask._solvers.growth import Planner
from krr_dask._solvers.method import Plan
from krr_dask.errors import BudgetError

#: Sets that double are together about one more fit, and need room for one more summary.
_WORK = Work(folds=1, share=0.5, divided=True)


def _one_factor(plan: Planner, settings: Settings, reason: str) -> Plan:
    dense = plan(settings.replace(solver="dense"), Work())[0]
    return LeadingBlocksPlan(**vars(replace(dense, reason=reason)))


def nested_plans(plan: Planner, settings: Settings) -> list[Plan]:
    """Return the plans for the largest set, the best first. All give the models that a fit of each set would."""
    one_shift = settings.is_ridge and settings.lam is None and len(np.unique(settings.alpha or 1.0)) == 1
    if one_shift and settings.solver == "dense":
        return [_one_factor(plan, settings, "it was asked for")]
    plans = plan(settings, _WORK)
    if one_shift and settings.solver != "cg" and plans[0].method.model_kind.is_dual:
        with suppress(BudgetError):
            factor = _one_factor(plan, settings, "one factorisation serves every size")
            is_quicker = plans[0].method is factor.method or factor.cost.seconds < plans[0].cost.seconds
            others = [other for other in plans if other.method is not factor.method]
            return [factor, *others] if is_quicker else [*others, factor]
    return plans

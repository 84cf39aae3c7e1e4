"""What a user is told of a fit: its solver, settings without effect, and an answer that falls short."""

import logging
import math
import warnings
from collections.abc import Iterable

import numpy as np
from scipy.linalg import LinAlgWarning

from krr_dask._data.rows import Block, Rows
from krr_dask._loss_traits import LOSSES
from krr_dask._model.posterior import MOST_COMPONENTS
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import over_blocks
from krr_dask._settings import OPERATIONAL, Settings
from krr_dask._solvers.base import Solution
from krr_dask._solvers.capabilities import Capability
from krr_dask._solvers.choice import METHODS
from krr_dask._solvers.method import Plan
from krr_dask._types import Matrix
from krr_dask.errors import ApproximationWarning, DataWarning, SettingWarning
from krr_dask.kernels._bound import BoundKernel
from krr_dask.kernels._named import ARGUMENTS, warn_of_idle_arguments

_log = logging.getLogger("krr_dask")


def _is_set(settings: Settings, name: str) -> bool:
    value = getattr(settings, name)
    return not (np.isscalar(value) or value is None) or value != Settings.model_fields[name].default


def _warn_of_idle_settings(settings: Settings, plan: Plan, refits: bool) -> None:
    """Warn of each setting that was given and has no effect on this fit.

    With a fitted model's settings, only the operational settings count. The rest did their work in the first fit.
    """
    if not refits:
        warn_of_idle_arguments(settings.kernel, {name: getattr(settings, name) for name in ARGUMENTS})
    solver = f"the {plan.method.name} solver, which was chosen because {plan.reason}"
    idle = dict[str, str]()
    for name in dict.fromkeys(name for method in METHODS.values() for name in method.takes):
        if name not in plan.method.takes_with(settings):
            takers = " or ".join(repr(method.name) for method in METHODS.values() if name in method.takes)
            idle[name] = f"{solver}. Set solver to {takers}, or leave it out"
    if settings.is_ridge and not plan.iterates:
        idle["max_iter"] = f"{solver}, and does not iterate here. Leave it out"
    for loss, traits in LOSSES.items():
        if traits.parameter and traits.parameter != settings.loss_traits.parameter:
            idle[traits.parameter] = f"the loss {settings.loss!r}. Set loss to {loss!r}, or leave it out"
    if not settings.family.learned:
        for name in ("effort", "time_limit"):
            idle[name] = "a kernel that is given. Set kernel to 'learned', or leave it out"
    elif not plan.keeps_time and plan.cost.seconds > settings.seconds_allowed:
        idle["time_limit"] = f"{solver}, and will take about {plan.cost.seconds:,.0f} s. Set solver to 'local'"
    for name, why in idle.items():
        if _is_set(settings, name) and (name in OPERATIONAL or not refits):
            warnings.warn(f"{name} has no effect with {why}.", SettingWarning, stacklevel=2)


def _head(blocks: Iterable[Block], count: int) -> Matrix:
    return next(iter(blocks)).X[:count].copy()


def _ends(context: Context, rows: Rows, count: int) -> list[Matrix]:
    """Return the first rows of the first and of the last block. Tasks read lazy input, which only workers may see."""
    ends = [
        rows.replace(parts=rows.parts[at : at + 1], offsets=rows.offsets[at : at + 2])
        for at in (0, len(rows.parts) - 1)
    ]
    if rows.in_memory:
        return [end.block(0).X[:count] for end in ends]
    return [next(over_blocks(context, end, _head, count))[1] for end in ends]


def warn_of_unsuited_width(context: Context, rows: Rows, kernel: BoundKernel, settings: Settings) -> None:
    """Warn if each row is unlike all the others, or if all look the same, judging by a few of them."""
    geometry = kernel.traits.geometry
    if geometry is None or rows.count < 50:
        return
    first, last = _ends(context, rows, max(64, min(2048, int(1e-4 / kernel.traits.entry_seconds))))
    samples = (end[:: math.ceil(end.shape[0] / 16)] for end in (first, last))
    near, far = (kernel.tile(sample, first).matrix() / kernel.traits.variance for sample in samples)
    nearest = np.median(np.sort(near, axis=1)[:, -2:][:, 0])
    # Among all the rows the nearest is closer, and the logarithm of the kernel falls as a square at most.
    closer = (first.shape[0] / rows.count) ** (2 / len(geometry.columns))
    negligible = max(1e-6 ** (1 / closer), 1e-100 if closer > 0.1 else 0)
    if first.shape[0] >= 16 and nearest < negligible:
        seen, fix = "narrow that no row is like another, and predictions will be nearly constant", "Raise"
    elif 1 - 1e-7 < min(near.min(), far.min()) < 1:
        seen, fix = "wide that all the rows look alike", "Lower"
    else:
        return
    scaling = "" if settings.standardize or settings.coordinates else ", or set standardize=True"
    message = f"The kernel is so {seen}. {fix} length_scale, or tune it{scaling}."
    warnings.warn(message, SettingWarning, stacklevel=2)


def warn_of_asymmetry(context: Context, rows: Rows, kernel: BoundKernel) -> None:
    """Warn if a precomputed matrix is not symmetric, judging by its first rows."""
    first = _ends(context, rows, 64)[0]
    corner = kernel.tile(first, first).matrix()
    if np.abs(corner - corner.T).max() > 1e-4 * np.abs(corner).max():
        message = "The precomputed kernel is not symmetric, so the fit means little. Give the whole matrix of k(x, z)."
        warnings.warn(message, DataWarning, stacklevel=2)


def _log_lost_deviations(plan: Plan, settings: Settings) -> None:
    """Say so if a want of memory has put the fit on a route that gives up ``predict_std``."""
    could_have_them = settings.route == "auto" and not settings.classifies and (plan.components or 0) <= MOST_COMPONENTS
    other_routes_do = any(Capability.DEVIATIONS in route.supports for route in plan.method.routes)
    if could_have_them and other_routes_do and not plan.method.supports(plan.route, Capability.DEVIATIONS):
        cause = Capability.DEVIATIONS.refusal.format(subject="that route")
        _log.info("Only the %s route fits in memory. %s Raise memory_limit to have them.", plan.route, cause)


def announce(plan: Plan, settings: Settings, refits: bool = False) -> None:
    """Log the solver, and warn of an approximation that was not asked for and of settings without effect."""
    size = f" ({plan.approximation})" if plan.method.approximate else ""
    _log.info("Solver: %s%s, because %s.", plan.method.name, size, plan.reason)
    _log_lost_deviations(plan, settings)
    if plan.method.approximate and settings.solver not in METHODS:
        quick = ""
        if (seconds := plan.exact_seconds) is not None:
            quick = f", which in so few dimensions is quick (about {math.ceil(seconds / 60)} min)"
        warnings.warn(
            f"The model is {plan.approximation}, because {plan.reason}. Set solver='exact' for the exact "
            f"answer{quick}, or solver={plan.method.name!r} to accept this one.",
            ApproximationWarning,
            stacklevel=2,
        )
    _warn_of_idle_settings(settings, plan, refits)


def report(solution: Solution, plan: Plan, settings: Settings) -> None:
    """Warn if the system was singular, or if the solver did not converge."""
    if solution.least_squares:
        message = (
            "The system is singular or indefinite, so it was solved by least squares. A larger penalty avoids that."
        )
        warnings.warn(message, LinAlgWarning, stacklevel=2)
    if not solution.converged.all():
        from sklearn.exceptions import ConvergenceWarning

        measure, advice = (
            ("residual", plan.advice) if settings.is_ridge else ("gap", "Raise the penalty, tol or max_iter")
        )
        stage = f"after {solution.steps} iterations" if plan.iterates or not settings.is_ridge else "through rounding"
        warnings.warn(
            f"The {plan.method.name} solver did not converge: {stage} the relative {measure} is "
            f"{solution.residual.max():.1e}, above tol={settings.tol:g}. {advice}.",
            ConvergenceWarning,
            stacklevel=2,
        )

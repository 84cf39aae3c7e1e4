"""What the scores of the candidates come to: the best of them, their table, and warnings about the search."""

import dataclasses
import logging
import warnings
from typing import Any

import numpy as np

from krr_dask._training.problem import Problem
from krr_dask._tuning.path import Path
from krr_dask._types import Array
from krr_dask.errors import InputError, TuningWarning

_log = logging.getLogger("krr_dask")


def warn(message: str) -> None:
    warnings.warn(message, TuningWarning, stacklevel=3)


def warn_of_edge(name: str, chosen: Any, grid: Any) -> None:
    """Warn if the chosen value lies at an end of its grid."""
    if np.ndim(grid[0]) == 0 and len(grid) > 1:
        for side, edge in (("smallest", min(grid)), ("largest", max(grid))):
            if edge > 0 and np.any(np.asarray(chosen) == edge):
                warn(
                    f"The best {name}, {edge:.3g}, is the {side} in its grid, so a better one may lie beyond. "
                    "Widen the grid."
                )


def warn_of_failures(paths: list[Path]) -> None:
    """Warn of the penalties that could not be scored."""
    failed = sorted({alpha for path in paths for alpha in path.alphas[~path.converged.all(axis=1)]})
    if failed:
        warn(
            "Left out the penalties at which the system was singular or did not converge: "
            f"{', '.join(f'{alpha:.3g}' for alpha in failed)}."
        )


def best_of(paths: list[Path], per_target: bool) -> tuple[int, Array]:
    """Return the best path's position, and each target's penalty in it.

    NaN and unconverged scores never win, and ties go to the larger penalty.
    """
    choices = []
    for path in paths:
        usable = np.where(path.converged, np.nan_to_num(path.scores.mean(axis=0), nan=np.inf, posinf=np.inf), np.inf)
        usable = usable if per_target else np.broadcast_to(usable.mean(axis=1, keepdims=True), usable.shape)
        order = np.argsort(-path.alphas, kind="stable")
        choices.append((usable.min(axis=0).mean(), order[usable[order].argmin(axis=0)]))
    best = int(np.argmin([score for score, _ in choices]))
    if not np.isfinite(choices[best][0]):
        raise InputError("The solver converged for none of the penalties. Add larger ones, or raise tol or max_iter.")
    return best, paths[best].alphas[choices[best][1]]


def with_penalties(problem: Problem, alphas: Array, per_target: bool) -> Problem:
    """Return the problem with the chosen penalties in its settings."""
    _log.info("Chose alpha %s.", ", ".join(f"{alpha:.3g}" for alpha in np.unique(alphas)))
    alpha = alphas.tolist() if per_target else float(alphas[0])
    return dataclasses.replace(problem, settings=problem.settings.replace(lam=None, alpha=alpha))


def results_table(paths: list[Path], widths: list[dict[str, Any]], metric: str, weight: float) -> dict[str, list[Any]]:
    """Return the columns of ``cv_results_``, with an entry for each width and penalty."""
    table: dict[str, list[Any]] = {}
    for path, width in zip(paths, widths, strict=True):
        for position, alpha in enumerate(path.alphas.tolist()):
            scores = path.scores[:, position]
            row = {
                "alpha": alpha,
                "lam": alpha / weight,
                **width,
                metric: float(scores.mean()),
                f"{metric}_std": float(scores.mean(axis=1).std()),
                f"{metric}_per_target": scores.mean(axis=0).tolist(),
                "converged": bool(path.converged[position].all()),
            }
            for name, value in row.items():
                table.setdefault(name, []).append(value)
    return table

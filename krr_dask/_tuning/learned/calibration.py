"""What a model with the learned kernel gets after its fit: its columns' importances, and its intervals."""

from dataclasses import replace

import numpy as np

from krr_dask._data.rows import Block, dense
from krr_dask._model.basis import KernelBasis
from krr_dask._model.conformal import ConformalScale
from krr_dask._model.effects import affordable_rows, importances, shuffled
from krr_dask._model.model import Model
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sample
from krr_dask._training.problem import Problem
from krr_dask._tuning import outcome
from krr_dask._tuning.learned.design import Design
from krr_dask._tuning.repeats import effective_rows
from krr_dask._types import Array

#: With fewer held-out groups, the largest of their errors bounds less than nine tenths of new groups'.
_FEWEST_GROUPS = 9


def column_importances(context: Context, problem: Problem, model: Model, columns: list[list[int]] | None) -> Array:
    """Return each input column's importance under the problem's kernel. A nugget would respond to them all."""
    if model.settings.kernel is not problem.settings.kernel:
        assert isinstance(model.basis, KernelBasis)
        model = replace(model, basis=replace(model.basis, kernel=problem.kernel))
    columns = columns or [[feature] for feature in range(model.features)]
    rows = shuffled(sample(context, problem.rows, affordable_rows(model, len(columns)), 1))
    return importances(context, model, rows, columns)


def _not_crowding(units: Array) -> Array:
    """Tell which rows are among the first of their unit, up to twice the usual size, so that no unit rules."""
    order = np.argsort(units, kind="stable")
    _, starts, sizes = np.unique(units[order], return_index=True, return_counts=True)
    places = np.empty(len(units), np.intp)
    places[order] = np.arange(len(units)) - np.repeat(starts, sizes)
    return places < 2 * np.median(sizes)


def conformal_scale(context: Context, design: Design, model: Model, held: Block, f: Array) -> ConformalScale:
    """Return what the intervals need, from held-out rows and their values ``f``."""
    with context.progress.stage("intervals"):
        errors = np.abs(held.y - model.settings.make_loss().prediction(f))
        X = dense(held.X)
        units = design.units(held)
        if units is None:
            return ConformalScale.fitted(model.kernel, X, f, errors, None, context.budget)
        group_count = len(np.unique(units))
        if design.grouped and group_count < _FEWEST_GROUPS:
            outcome.warn(
                f"Only {group_count} group(s) were held out to calibrate the intervals, so these may be too narrow "
                "for a new group. Give more groups, or finer ones."
            )
        kept = _not_crowding(units)
        scale = ConformalScale.fitted(model.kernel, X[kept], f[kept], errors[kept], units[kept], context.budget)
        return scale.worth(round(effective_rows(X[kept], units[kept])))

"""Which rows a staged fit holds out: those of one fold, which must be many enough, and like the rest."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from krr_dask._data.rows import Block
from krr_dask._runtime.context import Context
from krr_dask._settings import Search, Settings
from krr_dask._solvers.local.scores import has_link
from krr_dask._training.problem import Problem
from krr_dask._tuning import folds, outcome
from krr_dask._tuning.learned.design import Design, make_design
from krr_dask._tuning.learned.penalty import gathered
from krr_dask._tuning.staged.schedule import HELD_OUT_ROWS, held_out_share
from krr_dask._types import Array
from krr_dask.errors import InputError

#: Held-out rows cannot calibrate a model if a class's share of them, or their mean count, is off by this factor. Rare
#: classes are passed over.
_MOST_MISMATCH, _RARE_SHARE = 2.0, 0.05


def _design(context: Context, problem: Problem, search: Search, scheme: folds.Scheme) -> Design:
    """Return a design whose last fold is the one that is held out."""
    share = held_out_share(problem.rows.count)
    if search.cv is None:
        search = search.model_copy(update={"cv": share})
        scheme = scheme.with_hold_out(share, problem.rows.count)
    design = make_design(context, problem, search, scheme)
    given = design.folds
    count = math.floor(share * len(given.train))
    if count < 2:
        return design
    last = folds.merged(replace(given, train=given.train[-count:], test=given.test[-count:]), count)
    last = replace(last, description=f"the last {count} of {given.description}")
    return replace(design, folds=last, held_out=share * problem.survey.active)


def _rows_of(context: Context, design: Design) -> Block:
    expected = design.held_out / (len(design.folds.test) if design.small_pool else 1)
    rows = design.rows.map(partial(folds.thinned, share=1.1 * HELD_OUT_ROWS / max(expected, 1)))
    block = gathered(context, rows.map(design.folds.test[-1]))
    if len(block) == 0:
        raise InputError("No held-out row has weight. Remove the rows of weight zero, or use another cv.")
    return block


def _by_class(values: Array) -> Array:
    """Return shares or indicators with a column for every class, where two classes have only the second's."""
    return np.concatenate([1 - values, values], axis=-1) if values.shape[-1] == 1 else values


def _are_typical(rows: Block, settings: Settings, means: Array) -> bool:
    """Tell whether the rows' classes or counts are about as common as in the table, which has these ``means``."""
    if settings.classifies:
        found, means = np.average(_by_class(1.0 * (rows.y > 0)), axis=0, weights=rows.w), _by_class(means)
        is_judged = np.maximum(found, means) > _RARE_SHARE
    else:
        found = np.average(rows.y, axis=0, weights=rows.w)
        is_judged = np.maximum(found, means) * len(rows) > 100
    return not np.any(is_judged & (np.maximum(found, means) > _MOST_MISMATCH * np.minimum(found, means)))


def in_proportion(rows: Block, settings: Settings, means: Array) -> Block:
    """Return held-out rows with the weights that give each class its share of the table."""
    if not settings.classifies:
        return rows
    indicators = _by_class(1.0 * (rows.y > 0))
    totals = rows.w @ indicators
    factors = np.divide(_by_class(means) * rows.w.sum(), totals, out=np.zeros(len(totals)), where=totals > 0)
    return rows.replace(w=rows.w * (indicators @ factors))


def split(
    context: Context, problem: Problem, search: Search, scheme: folds.Scheme, means: Array
) -> tuple[Design, Block]:
    """Return the design and its held-out rows. ``means`` are the table's shares of the classes, or mean targets."""
    design = _design(context, problem, search, scheme)
    rows = _rows_of(context, design)
    if not has_link(problem.settings) or _are_typical(rows, problem.settings, means):
        return design, rows
    outcome.warn(
        f"The {'classes' if problem.settings.classifies else 'counts'} of the held-out rows "
        f"({design.folds.description}) are unlike the table's, so random rows calibrate the model in their place. It "
        "may be too confident on new groups or later times. Shuffle the folds, or give more groups."
    )
    share = held_out_share(problem.rows.count)
    at_random = folds.random_hold_out(share, problem.rows.count, scheme.seed)
    design = replace(design, folds=at_random, held_out=share * problem.survey.active)
    return design, _rows_of(context, design)

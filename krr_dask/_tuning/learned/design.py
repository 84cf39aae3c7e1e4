"""Which rows the learned kernel holds out, and whether they are few enough to need a cautious learner."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from krr_dask._data.rows import Block, Rows, Step
from krr_dask._data.shuffle import mix
from krr_dask._model.model import class_codes
from krr_dask._records import Record, stored
from krr_dask._runtime.context import Context
from krr_dask._runtime.passes import sample
from krr_dask._runtime.stages import once
from krr_dask._settings import Search
from krr_dask._training.problem import Problem
from krr_dask._tuning import folds
from krr_dask._tuning.learned import descent
from krr_dask._tuning.learned.pool import Pool, pool_rows
from krr_dask._tuning.near_copies import near_copy_share
from krr_dask._tuning.outcome import warn
from krr_dask._tuning.repeats import LEAKING_SHARE, Repeats, find_repeats
from krr_dask._types import Array

#: A table that is worth at most this many independent rows is small.
FEW_ROWS = 3000
#: A small table is cut into this many folds. As many are used as hold out about so many rows.
MOST_FOLDS, _HELD_OUT_ROWS = 5, 400
#: Up to so many rows, ridge divides each of those folds again. Its fits then lack few rows, so their errors are
#: hardly larger than the last fit's.
_FINELY_FOLDED_ROWS, _FOLDS_PER_KERNEL = 1000, 3


def fold_count(worth: float) -> int:
    """Return how many of a small table's folds are used."""
    return min(MOST_FOLDS, math.ceil(MOST_FOLDS * _HELD_OUT_ROWS / worth))


@dataclass(frozen=True)
class _Origin(Record):
    #: Whether the work was begun by a release that took every table for a large one of independent rows.
    earlier: bool = stored("earlier")


@dataclass(frozen=True, kw_only=True)
class Design:
    #: The problem's rows. Each has its group or its unit of repeats as its key, where the folds need one.
    rows: Rows
    folds: folds.Folds
    repeats: Repeats | None
    grouped: bool
    #: About how many rows with weight calibrate the intervals, before any are thinned out.
    held_out: float
    #: For a small table, the pool of all its rows.
    small_pool: Pool | None = None
    #: A small table's folds have kernels of their own, each learned without this many folds in a row.
    folds_per_kernel: int = 1

    def fold_pools(self, context: Context, problem: Problem) -> Iterator[Pool]:
        """Yield the pool of training rows for each of the folds' kernels."""
        size = self.folds_per_kernel
        for train in (folds.merged(self.folds, size) if size > 1 else self.folds).train:
            drawn = _drawn(context, problem, self.rows.map(train))
            yield Pool.of(drawn, problem.settings, self.repeats, self.grouped)

    def units(self, block: Block) -> Array | None:
        """Return a key for each of these rows, which is equal where they depend on each other."""
        if self.grouped:
            return block.key
        return self.repeats.units(block) if self.repeats else None


def _drawn(context: Context, problem: Problem, rows: Rows) -> Block:
    """Return the sample that pools are made from. It has the same rows for every view of the problem's."""
    return sample(context, rows, pool_rows(rows.count, rows.features), problem.seed + 1)


def _weights(context: Context, problem: Problem, rows: Rows, step: Step) -> Array:
    """Return the weights that a fold's step leaves to the rows of that sample."""
    return _drawn(context, problem, rows.map(step).map(Block.without_features)).w


def _each_alone(block: Block) -> Block:
    return block.replace(key=mix(block.index, 2))


def _of_known_class(block: Block, test: Step, known: Array) -> Block:
    block = test(block)
    return block.replace(w=block.w * np.isin(class_codes(block.y), known))


def _few_enough(context: Context, problem: Problem, design: Design, drawn: Block) -> folds.Folds:
    """Return the design's folds, merged if they are many and small, since each will learn a kernel."""
    given = design.folds
    tested = _weights(context, problem, design.rows, given.test[0])[drawn.w > 0] > 0
    room = int(1.1 / MOST_FOLDS / max(float(tested.mean()), 1e-9))
    size = min(room, math.ceil(len(given.train) / MOST_FOLDS))
    return folds.merged(given, size) if size > 1 else given


def _with_scorable_folds(context: Context, problem: Problem, design: Design, drawn: Block, count: int) -> Design:
    """Return the design with only its first ``count`` folds that have rows to score.

    A class that a fold does not train on is left out of its score, since no penalty could predict it.
    """
    given, trains, tests, share = design.folds, [], [], 0.0
    for train, test in zip(given.train, given.test, strict=True):
        tested = _weights(context, problem, design.rows, test) > 0
        if problem.classes is not None:
            classes = class_codes(drawn.y)
            known = np.unique(classes[_weights(context, problem, design.rows, train) > 0])
            test = partial(_of_known_class, test=test, known=known)
            tested &= np.isin(classes, known) & (len(known) > 1)
        if tested.any():
            trains.append(train)
            tests.append(test)
            share += tested[drawn.w > 0].mean()
        if len(trains) == count:
            break
    if not trains:  # there are hardly any rows, and the first fold will have to do
        return replace(design, folds=replace(given, train=given.train[:1], test=given.test[:1], parts=None))
    description = given.description if len(trains) == len(given.train) else f"{len(trains)} of {given.description}"
    kept = folds.Folds(trains, tests, None, description)
    return replace(design, folds=kept, held_out=share * problem.survey.active)


def _warn_of_leaks(context: Context, problem: Problem, design: Design, drawn: Block, repeats: Repeats) -> None:
    units = repeats.units(drawn)
    trained = _weights(context, problem, design.rows, design.folds.train[0]) > 0
    tested = _weights(context, problem, design.rows, design.folds.test[0]) > 0
    share = np.isin(units[tested], units[trained], kind="sort").sum() / max(tested.sum(), 1)
    if share > LEAKING_SHARE:
        warn(
            f"With these folds, {share:.0%} of the held-out rows repeat a training row, so the scores and intervals "
            "are too good for new rows. Drop the repeats, or use the default folds, which keep them together."
        )


def _warn_of_near_copies(sample: Block) -> None:
    share = near_copy_share(sample)
    if share > LEAKING_SHARE:
        warn(
            f"About {share:.0%} of the rows have the target of another row, and nearly its features. If they are "
            "copies, the scores and intervals are too good for new rows. Drop them, leave out any column that only "
            "numbers the rows, or hold them out together as groups."
        )


def _by_unit(context: Context, problem: Problem, design: Design, cv: Any, seed: int) -> Design:
    """Return the design with random folds that keep its groups, or else its repeats, together."""
    rows = design.rows
    if not design.grouped:
        rows = rows.map(design.repeats.keyed if design.repeats else _each_alone)
    keys = _drawn(context, problem, rows.map(Block.without_features)).relevant().key
    assert keys is not None
    return replace(design, rows=rows, folds=folds.by_unit(cv, keys, seed))


def _begun_earlier(context: Context) -> bool:
    def judged(_: Context) -> _Origin:
        return _Origin(context.load(descent.STAGE) is not None)

    return bool(once(context, "origin", _Origin, judged).earlier)


def make_design(context: Context, problem: Problem, search: Search, scheme: folds.Scheme) -> Design:
    """Decide from a sample of the rows."""
    rows, active = problem.rows.map(scheme.grouping) if scheme.grouping else problem.rows, problem.survey.active
    drawn = _drawn(context, problem, rows)
    weighted = drawn.relevant()
    repeats = find_repeats(weighted, active) if len(weighted) else None
    pool = Pool.of(weighted, problem.settings, repeats, scheme.grouped)
    worth = pool.worth * active / len(weighted)
    small, random = worth <= FEW_ROWS, scheme.split in ("random", "group")
    design = Design(
        rows=rows,
        folds=scheme.folds(context, rows),
        repeats=repeats,
        grouped=scheme.grouped,
        held_out=active * (1 - scheme.share),
    )
    if _begun_earlier(context):
        if small or repeats or scheme.grouped:
            warn(
                "An earlier release began this fit, and it is finished as begun. On few, repeated or grouped rows, "
                "a new fit will have a better model and truer intervals."
            )
        return replace(design, rows=problem.rows, repeats=None, grouped=False)
    if small and random and search.cv is None:
        size = _FOLDS_PER_KERNEL if problem.settings.is_ridge and active <= _FINELY_FOLDED_ROWS else 1
        design = _by_unit(context, problem, design, MOST_FOLDS * size, scheme.seed)
        size = math.ceil(len(design.folds.train) / MOST_FOLDS)  # few units make fewer folds than were asked for
        design = replace(design, small_pool=pool, folds_per_kernel=size)
        design = _with_scorable_folds(context, problem, design, drawn, fold_count(worth) * size)
    else:
        if repeats and scheme.split == "random":
            design = _by_unit(context, problem, design, search.held_out(problem.settings, rows.count), scheme.seed)
        if small:
            design = replace(design, small_pool=pool, folds=_few_enough(context, problem, design, drawn))
            design = _with_scorable_folds(context, problem, design, drawn, MOST_FOLDS)
    if repeats and scheme.split != "random":
        _warn_of_leaks(context, problem, design, drawn, repeats)
    if not repeats and scheme.split == "random" and not scheme.grouped and problem.classes is None:
        _warn_of_near_copies(weighted)
    return design
